//! A pod's manifest, reduced to what kubelet would tell the runtime.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::resources::{self, Amount, LimitRange};
use crate::engine::model::{
    DEFAULT_PERIOD, Locality, MemoryNeed, Millicores, ORDINARY, Qos, Quota, Resources, shares_of,
};
use crate::util::{quantity, text, yaml};

#[derive(Clone, Debug)]
pub struct PodSpec {
    pub namespace: String,
    pub name: String,
    /// The name of the object that it comes from, such as its Deployment.
    pub workload: String,
    pub annotations: BTreeMap<String, String>,
    pub qos: Qos,
    /// The pod's effective CPU request.
    pub millis: u64,
    /// Its effective requests for memory and for huge pages, in bytes, by page size.
    pub memory: BTreeMap<u64, u64>,
    /// Of its RuntimeClass; empty for the default runtime.
    pub handler: String,
    /// In the order in which they start.
    pub containers: Vec<ContainerSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Init,
    Sidecar,
    App,
}

#[derive(Clone, Debug)]
pub struct ContainerSpec {
    pub name: String,
    pub role: Role,
    pub resources: Resources,
    pub asks_for_devices: bool,
    pub asks_for_gpus: bool,
    /// No manifest says where its devices are; the user does.
    pub locality: Locality,
}

/// A container with its defaults filled in.
struct Defaulted<'a> {
    name: String,
    role: Role,
    resources: &'a Value,
    cpu: Amount,
    memory: Amount,
    huge_pages: Vec<MemoryNeed>,
}

/// What kubelet sends for this CPU request and limit.
pub fn cpu_resources(request: u64, limit: u64) -> Resources {
    let quota = Quota::of_limit(Millicores(limit), DEFAULT_PERIOD).micros.filter(|_| limit > 0);
    Resources { shares: shares_of(Millicores(request)), quota, period: DEFAULT_PERIOD, ..Resources::default() }
}

/// A scalar as text, whether or not it was quoted.
pub fn word(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text::name(text)).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// As a runtime would hand it over. Whatever quotes it escapes it.
fn annotation_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        _ => word(value).unwrap_or_default(),
    }
}

/// Most unknown keys do not matter here, but a misspelling of one of `keys` would change the result.
pub fn check_spelling(object: &Value, keys: &[&str]) -> Result<()> {
    match keys.iter().find_map(|key| Some((yaml::misspelling(object, key)?, key))) {
        Some((typed, key)) => Err(anyhow!("unknown key \"{}\"; did you mean \"{key}\"?", text::excerpt(typed))),
        None => Ok(()),
    }
}

impl PodSpec {
    /// `template` is a Pod or a pod template.
    pub fn read(template: &Value, namespace: &str, workload: &str, ranges: &[&LimitRange]) -> Result<Self> {
        let spec = &template["spec"];
        check_spelling(spec, &["containers", "initContainers", "resources", "runtimeClassName"])?;
        check_spelling(&template["metadata"], &["annotations"])?;
        let containers = containers(spec, ranges)?;
        let requested_cpu = together(&containers, |container| container.cpu.request);
        let requested_memory = together(&containers, |container| container.memory.request);

        resources::check_keys(&spec["resources"])?;
        let pod_cpu = Amount::of_pod(&spec["resources"], "cpu", requested_cpu)?;
        let pod_memory = Amount::of_pod(&spec["resources"], "memory", requested_memory)?;
        let qos = if pod_cpu.is_set() || pod_memory.is_set() {
            qos(&[pod_cpu, pod_memory])
        } else {
            qos(&containers.iter().flat_map(|container| [container.cpu, container.memory]).collect::<Vec<_>>())
        };
        let mut memory = BTreeMap::from([(ORDINARY, pod_memory.request.or(requested_memory).unwrap_or(0) / 1000)]);
        for page_bytes in containers.iter().flat_map(|container| &container.huge_pages).map(|need| need.page_bytes) {
            let bytes = |container: &Defaulted| {
                container.huge_pages.iter().find(|need| need.page_bytes == page_bytes).map(|need| need.bytes)
            };
            memory.insert(page_bytes, together(&containers, bytes).unwrap_or(0));
        }
        let annotations = template["metadata"]["annotations"].as_object().into_iter().flatten();
        Ok(Self {
            namespace: namespace.into(),
            name: workload.into(),
            workload: workload.into(),
            annotations: annotations.map(|(key, value)| (text::name(key), annotation_value(value))).collect(),
            qos,
            millis: pod_cpu.request.or(requested_cpu).unwrap_or(0),
            memory,
            handler: String::new(),
            containers: containers.into_iter().map(|container| container.in_pod(pod_cpu, pod_memory)).collect(),
        })
    }

    /// As `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

fn containers<'a>(spec: &'a Value, ranges: &[&LimitRange]) -> Result<Vec<Defaulted<'a>>> {
    let list = |key: &str| spec[key].as_array().map_or(&[][..], Vec::as_slice);
    if list("containers").is_empty() {
        bail!("it has no containers; check the indentation under spec");
    }
    let init_role = |init: &Value| if init["restartPolicy"] == "Always" { Role::Sidecar } else { Role::Init };
    let inits = list("initContainers").iter().map(|init| (init, init_role(init)));
    let mut all: Vec<Defaulted> = Vec::new();
    for (container, role) in inits.chain(list("containers").iter().map(|app| (app, Role::App))) {
        let name = word(&container["name"]).context("a container has no name")?;
        if all.iter().any(|other| other.name == name) {
            bail!("two containers are named {name}; rename one");
        }
        all.push(Defaulted::read(container, &name, role, ranges).map_err(|why| anyhow!("container {name}: {why}"))?);
    }
    Ok(all)
}

/// The most that is requested at one time, or `None` if no container has a request. An init container ends before
/// the next one starts.
fn together(containers: &[Defaulted], request_of: impl Fn(&Defaulted) -> Option<u64>) -> Option<u64> {
    let (mut lasting, mut peak) = (0u64, None);
    for container in containers {
        let Some(request) = request_of(container) else { continue };
        let with_this = lasting.saturating_add(request);
        peak = peak.max(Some(with_this));
        if container.role != Role::Init {
            lasting = with_this;
        }
    }
    peak
}

fn qos(amounts: &[Amount]) -> Qos {
    if amounts.iter().all(|amount| amount.is_guaranteed()) {
        Qos::Guaranteed
    } else if amounts.iter().any(|amount| amount.is_set()) {
        Qos::Burstable
    } else {
        Qos::BestEffort
    }
}

impl<'a> Defaulted<'a> {
    fn read(container: &'a Value, name: &str, role: Role, ranges: &[&LimitRange]) -> Result<Self> {
        check_spelling(container, &["resources"])?;
        if let Some(side) = ["limits", "requests"].into_iter().find(|side| container.get(side).is_some()) {
            bail!("{side} belongs under resources; check its indentation");
        }
        let resources = &container["resources"];
        resources::check_keys(resources)?;
        let amount = |resource: &str| Amount::of_container(resources, resource, ranges);
        let mut huge_pages = Vec::new();
        for key in resources["limits"].as_object().into_iter().flat_map(|limits| limits.keys()) {
            if let Some(page_millis) = key.strip_prefix("hugepages-").and_then(quantity::parse_millis) {
                let bytes = amount(key)?.limit.unwrap_or(0) / 1000;
                huge_pages.push(MemoryNeed { page_bytes: page_millis / 1000, bytes });
            }
        }
        Ok(Self { name: name.into(), role, resources, cpu: amount("cpu")?, memory: amount("memory")?, huge_pages })
    }

    /// kubelet gives a container without a limit the pod's, and one without a request the shares of that limit.
    fn in_pod(self, pod_cpu: Amount, pod_memory: Amount) -> ContainerSpec {
        let limit = |own: Amount, pod: Amount| own.limit.filter(|limit| *limit > 0).or(pod.limit).unwrap_or(0);
        let cpu_limit = limit(self.cpu, pod_cpu);
        let mut resources = cpu_resources(self.cpu.request.unwrap_or(cpu_limit), cpu_limit);
        resources.memory.push(MemoryNeed { page_bytes: ORDINARY, bytes: limit(self.memory, pod_memory) / 1000 });
        resources.memory.extend(self.huge_pages);
        ContainerSpec {
            name: self.name,
            role: self.role,
            resources,
            asks_for_devices: resources::asks_for_devices(self.resources),
            asks_for_gpus: resources::asks_for_gpus(self.resources),
            locality: Locality::default(),
        }
    }
}
