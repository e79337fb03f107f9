//! One of corepin's DaemonSets, and how it becomes one that cleans its nodes.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::cli::fleet::kubectl::{Kubectl, scope};
use crate::cli::fleet::plugin_pods::SELECTOR;

/// The init container that cleans the node. So a pod that has it is Ready once its node is clean.
pub const CLEANER: &str = "uninstall";

pub struct DaemonSet(Value);

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl DaemonSet {
    pub fn list(kubectl: &Kubectl) -> Result<Vec<Self>> {
        let list = kubectl.json(&["get", "daemonsets", "--all-namespaces", SELECTOR, "--output=json"])?;
        Ok(list["items"].as_array().into_iter().flatten().cloned().map(Self).collect())
    }

    pub fn name(&self) -> &str {
        text(&self.0["metadata"]["name"])
    }

    pub fn namespace(&self) -> &str {
        text(&self.0["metadata"]["namespace"])
    }

    pub fn release(&self) -> &str {
        text(&self.0["metadata"]["labels"]["app.kubernetes.io/instance"])
    }

    pub fn is_helms(&self) -> bool {
        self.0["metadata"]["annotations"]["meta.helm.sh/release-name"].is_string()
    }

    fn pod_spec(&self) -> &Value {
        &self.0["spec"]["template"]["spec"]
    }

    fn container(&self, list: &str, name: &str) -> Option<&Value> {
        self.pod_spec()[list].as_array()?.iter().find(|container| container["name"] == name)
    }

    /// The key of the start-up taint.
    pub fn startup_taint(&self) -> Option<&str> {
        let container = self.container("initContainers", CLEANER).or(self.container("containers", "corepin"))?;
        container["args"].as_array()?.iter().find_map(|argument| text(argument).strip_prefix("--startup-taint="))
    }

    /// Whether each node that should have a pod has been cleaned by it.
    pub fn has_cleaned(&self) -> bool {
        let status = &self.0["status"];
        let is_all = |key: &str| status[key].as_u64().unwrap_or(0) == status["desiredNumberScheduled"];
        self.container("initContainers", CLEANER).is_some()
            && status["observedGeneration"] == self.0["metadata"]["generation"]
            && is_all("updatedNumberScheduled")
            && is_all("numberReady")
    }

    pub fn start_cleaning(&self, kubectl: &Kubectl) -> Result<()> {
        if self.container("initContainers", CLEANER).is_some() {
            return Ok(());
        }
        let patch = self.cleaning_patch().with_context(|| {
            format!("the DaemonSet {} has no container corepin whose first argument is run", self.name())
        })?;
        let in_namespace = scope(Some(self.namespace()));
        kubectl.text(&[
            "patch",
            "daemonset",
            self.name(),
            &in_namespace,
            "--type=merge",
            &format!("--patch={patch}"),
        ])?;
        Ok(())
    }

    fn cleaning_patch(&self) -> Option<Value> {
        let plugin = self.container("containers", "corepin").filter(|container| container["args"][0] == "run")?;
        let mut cleaner = plugin.clone();
        cleaner["name"] = CLEANER.into();
        cleaner["args"][0] = "uninstall".into();
        cleaner["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
        cleaner.as_object_mut()?.retain(|key, _| !key.ends_with("Probe") && key != "ports" && key != "lifecycle");
        // A DaemonSet's pod has to keep running.
        let idler = json!({
            "name": "corepin",
            "image": plugin["image"],
            "imagePullPolicy": plugin["imagePullPolicy"],
            "resources": plugin["resources"],
            "args": ["idle"],
        });
        Some(json!({ "spec": {
            // A node that is down must not hold up the others.
            "updateStrategy": { "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 0, "maxUnavailable": "100%" } },
            "minReadySeconds": 0,
            "template": { "spec": { "initContainers": [cleaner], "containers": [idler] } },
        } }))
    }
}
