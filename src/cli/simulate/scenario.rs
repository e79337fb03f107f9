//! The files that `simulate` takes, turned into a list of actions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::devices::{self, NodeList};
use super::manifest::PodSpec;
use super::workloads::Workloads;
use crate::cli::config::read_text;
use crate::engine::model::CpuSet;
use crate::util::yaml::{self, Problem};
use crate::util::{quantity, text};

/// A pod from `kubectl get -o json` takes up to 30 KiB.
const MAX_INPUT_BYTES: usize = 128 << 20;

pub enum Action {
    Start(Vec<PodSpec>),
    Stop(String),
    Restart(String),
    Resize { pod: String, container: Option<String>, millis: u64 },
    Offline(CpuSet),
    Online(CpuSet),
}

#[derive(Default)]
pub struct Script {
    pub shape: Option<String>,
    /// As JSON text, and the file that it came from.
    pub config: Option<(String, PathBuf)>,
    pub actions: Vec<Action>,
    pub workloads: Workloads,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    #[serde(rename = "kind")]
    _kind: Option<IgnoredAny>,
    shape: Option<String>,
    config: Option<Value>,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
enum Step {
    Start(Start),
    /// A file of manifests, relative to the scenario.
    Apply(PathBuf),
    Stop(String),
    Restart(String),
    Resize {
        name: String,
        container: Option<String>,
        cpu: Value,
    },
    Offline(CpuSet),
    Online(CpuSet),
}

/// Shorthand for a pod with one container.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Start {
    name: String,
    namespace: Option<String>,
    cpu: Value,
    memory: Option<Value>,
    #[serde(default)]
    burstable: bool,
    replicas: Option<u64>,
    #[serde(default)]
    annotations: BTreeMap<String, Value>,
    /// The NUMA nodes of its devices.
    device_nodes: Option<NodeList>,
}

impl Start {
    fn manifest(self) -> Value {
        let amounts = json!({ "cpu": self.cpu, "memory": self.memory.unwrap_or(json!("128Mi")) });
        let side = if self.burstable { "requests" } else { "limits" };
        let mut pod = json!({
            "kind": "Pod",
            "metadata": { "name": self.name, "namespace": self.namespace, "annotations": self.annotations },
            "spec": { "containers": [{ "name": "app", "resources": { side: amounts } }] },
        });
        if let Some(replicas) = self.replicas {
            pod = json!({ "kind": "Deployment", "metadata": pod["metadata"], "spec": { "replicas": replicas, "template": pod } });
        }
        pod
    }
}

impl Script {
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let mut script = Self::default();
        files.iter().try_for_each(|file| script.read_file(file, true))?;
        script.start_workloads(None)?;
        Ok(script)
    }

    pub fn pods(&mut self) -> Vec<&mut PodSpec> {
        let mut all = Vec::new();
        for action in &mut self.actions {
            if let Action::Start(pods) = action {
                all.extend(pods);
            }
        }
        all
    }

    fn read_file(&mut self, file: &Path, may_be_scenario: bool) -> Result<()> {
        let located = |problem: Problem| problem.in_file(file);
        let text = read_text(file, MAX_INPUT_BYTES)?;
        let documents = yaml::documents::<Value>(&text).map_err(located)?;
        let is_scenario = |document: &Value| {
            document["kind"] == "Scenario" || (document["kind"].is_null() && !document["steps"].is_null())
        };
        if !documents.iter().any(is_scenario) {
            return documents.into_iter().try_for_each(|document| self.add(file, document));
        }
        if documents.len() > 1 || !may_be_scenario {
            return Err(located(Problem::new("a Scenario stands alone in its file, and applies only manifests")));
        }
        self.start_workloads(None)?;
        for scenario in yaml::documents::<Scenario>(&text).map_err(located)? {
            self.shape = scenario.shape.or(self.shape.take());
            self.config = scenario.config.map(|config| (config.to_string(), file.to_owned())).or(self.config.take());
            for step in scenario.steps {
                match step {
                    Step::Start(mut start) => {
                        let device_nodes = start.device_nodes.take();
                        self.add(file, start.manifest())?;
                        self.start_workloads(device_nodes.as_ref())?;
                    }
                    Step::Apply(path) => {
                        self.read_file(&file.with_file_name("").join(path), false)?;
                        self.start_workloads(None)?;
                    }
                    Step::Stop(pod) => self.actions.push(Action::Stop(text::name(&pod))),
                    Step::Restart(pod) => self.actions.push(Action::Restart(text::name(&pod))),
                    Step::Offline(cpus) => self.actions.push(Action::Offline(cpus)),
                    Step::Online(cpus) => self.actions.push(Action::Online(cpus)),
                    Step::Resize { name, container, cpu } => {
                        let wrong = || {
                            Problem::new(format!(
                                "resize {}: cpu is not a quantity such as 2 or 500m",
                                text::name(&name)
                            ))
                        };
                        let millis =
                            quantity::millis(&cpu).filter(|millis| *millis > 0).ok_or_else(wrong).map_err(located)?;
                        self.actions.push(Action::Resize { pod: text::name(&name), container, millis });
                    }
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, file: &Path, document: Value) -> Result<()> {
        self.workloads.add(file, document).map_err(|why| Problem::new(why).in_file(file))
    }

    /// Starts what was added, with a step for each document.
    fn start_workloads(&mut self, device_nodes: Option<&NodeList>) -> Result<()> {
        for mut pods in self.workloads.take_pods()? {
            if let Some(nodes) = device_nodes {
                pods.iter_mut().for_each(|pod| devices::give(pod, nodes));
            }
            self.actions.push(Action::Start(pods));
        }
        Ok(())
    }
}
