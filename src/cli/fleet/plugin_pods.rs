//! Finds corepin's pods, and runs a command in one.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;

use anyhow::{Result, bail};

use super::Source;
use super::kubectl::{Kubectl, scope};
use crate::util::text;

pub const SELECTOR: &str = "--selector=app.kubernetes.io/name=corepin";

pub struct PluginPod {
    namespace: String,
    name: String,
    pub node: String,
    /// Whether its container runs and is to go on. A pod in a crash loop is `Running` to Kubernetes, but not here.
    pub is_running: bool,
}

/// The ones that have a node.
pub fn list(kubectl: &Kubectl, namespace: Option<&str>, node: Option<&str>) -> Result<Vec<PluginPod>> {
    let on_node = node.map_or("spec.nodeName!=".into(), |node| format!("spec.nodeName={node}"));
    let arguments = ["pods", &scope(namespace), SELECTOR, &format!("--field-selector={on_node}")];
    let waits = ".status.containerStatuses[0].state.waiting.reason";
    let ended = ".status.containerStatuses[0].state.terminated.reason";
    let columns = [
        ".metadata.namespace",
        ".metadata.name",
        ".spec.nodeName",
        ".status.phase",
        waits,
        ended,
        ".metadata.deletionTimestamp",
    ];
    let pod = |[namespace, name, node, phase, waits, ended, deleted]: [String; 7]| PluginPod {
        namespace,
        name,
        node,
        is_running: phase == "Running" && waits.is_empty() && ended.is_empty() && deleted.is_empty(),
    };
    Ok(kubectl.rows(&arguments, columns)?.into_iter().map(pod).collect())
}

/// `None` if the answer is to come from CpuMaps alone.
pub fn list_for(
    source: Source,
    kubectl: &Kubectl,
    namespace: Option<&str>,
    node: Option<&str>,
) -> Result<Option<Vec<PluginPod>>> {
    let asks_pod = match source {
        Source::Auto => kubectl.may(&["list", "pods", &scope(namespace)])?,
        Source::Pod => true,
        Source::Cpumap => false,
    };
    if !asks_pod {
        return Ok(None);
    }
    let pods = list(kubectl, namespace, node)?;
    // The namespace may just be the one in which this user works.
    let is_elsewhere = source == Source::Auto && namespace.is_some() && pods.is_empty();
    Ok((!is_elsewhere).then_some(pods))
}

pub fn only_one(mut pods: Vec<PluginPod>, command: &str, node: Option<&str>) -> Result<PluginPod> {
    if pods.iter().any(|pod| pod.node != pods[0].node) {
        bail!("corepin runs on several nodes; name one: kubectl corepin {command} NODE");
    }
    pods.retain(|pod| pod.is_running);
    let Some(pod) = pods.pop() else {
        let on_node = node.map(|node| format!(" on {}", text::name(node))).unwrap_or_default();
        bail!("no corepin pod is running{on_node}; see kubectl get pods -A -l app.kubernetes.io/name=corepin -o wide");
    };
    // During an upgrade a node has two, and a command in either reaches the corepin that manages it.
    if pods.iter().any(|other| other.namespace != pod.namespace) {
        bail!("several corepin pods run on {}; choose one with -n NAMESPACE", text::name(&pod.node));
    }
    Ok(pod)
}

impl PluginPod {
    /// Whether the answer is to come from this pod.
    pub fn answers(&self, source: Source, kubectl: &Kubectl) -> Result<bool> {
        Ok(source == Source::Pod
            || kubectl.may(&["create", "pods", "--subresource=exec", &scope(Some(&self.namespace))])?)
    }

    /// Becomes `kubectl exec`, whose exit code is the command's. Returns only if that fails.
    pub fn exec(&self, kubectl: &Kubectl, command: &str, arguments: &[String]) -> anyhow::Error {
        let mut exec = kubectl.command();
        exec.arg("exec");
        // With a terminal, corepin knows its width and uses colour.
        let wants_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        if io::stdin().is_terminal() && io::stdout().is_terminal() && wants_colour {
            exec.arg("-it");
        }
        exec.args([&scope(Some(&self.namespace)), &self.name, "--container=corepin", "--", "corepin", command]);
        anyhow::Error::new(exec.args(arguments).exec()).context("cannot run kubectl")
    }
}
