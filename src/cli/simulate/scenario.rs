//! The files that `simulate` takes, turned into a list of actions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::manifest::{self, PodSpec};
use crate::cli::config::read_text;
use crate::engine::model::CpuSet;
use crate::util::yaml::{self, Problem};
use crate::util::{quantity, text};

const MAX_INPUT_BYTES: usize = 16 << 20;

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
    pub skipped: Vec<String>,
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
#[serde(deny_unknown_fields)]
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
    pub fn read(&mut self, file: &Path) -> Result<()> {
        self.read_file(file, true)
    }

    fn read_file(&mut self, file: &Path, may_be_scenario: bool) -> Result<()> {
        let located = |problem: Problem| anyhow!(problem.in_file(file));
        let text = read_text(file, MAX_INPUT_BYTES)?;
        let documents = yaml::documents::<Value>(&text).map_err(located)?;
        let is_scenario = |document: &Value| {
            document["kind"] == "Scenario" || (document["kind"].is_null() && !document["steps"].is_null())
        };
        if !documents.iter().any(is_scenario) {
            return documents.iter().try_for_each(|document| self.start(document).map_err(located));
        }
        if documents.len() > 1 || !may_be_scenario {
            return Err(located(Problem::new("a Scenario stands alone in its file, and applies only manifests")));
        }
        for scenario in yaml::documents::<Scenario>(&text).map_err(located)? {
            self.shape = scenario.shape.or(self.shape.take());
            self.config = scenario.config.map(|config| (config.to_string(), file.to_owned())).or(self.config.take());
            for step in scenario.steps {
                match step {
                    Step::Start(start) => self.start(&start.manifest()).map_err(located)?,
                    Step::Apply(path) => self.read_file(&file.with_file_name("").join(path), false)?,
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

    fn start(&mut self, document: &Value) -> Result<(), Problem> {
        let pods = manifest::pods(document, &mut self.skipped).map_err(Problem::new)?;
        self.actions.extend((!pods.is_empty()).then_some(Action::Start(pods)));
        Ok(())
    }
}
