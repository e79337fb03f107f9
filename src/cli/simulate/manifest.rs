//! Kubernetes manifests, reduced to what kubelet would tell the runtime.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::engine::ledger::MAX_CONTAINERS;
use crate::engine::model::{DEFAULT_PERIOD, MemoryNeed, ORDINARY, Qos, Quota, Resources, shares_of_millis};
use crate::util::{quantity, text};

#[derive(Clone, Debug)]
pub struct PodSpec {
    pub namespace: String,
    pub name: String,
    pub annotations: BTreeMap<String, String>,
    pub qos: Qos,
    /// The pod's effective CPU request.
    pub millis: u64,
    /// In the order in which they start.
    pub containers: Vec<ContainerSpec>,
}

#[derive(Clone, Debug)]
pub struct ContainerSpec {
    pub name: String,
    /// An init container that is no sidecar.
    pub exits: bool,
    pub resources: Resources,
}

/// In thousandths. A limit without a request is the request too.
#[derive(Clone, Copy, Default)]
struct Amount {
    request: u64,
    limit: u64,
}

impl Amount {
    fn read(resources: &Value, name: &str) -> Result<Self, String> {
        let read = |side: &str| match &resources[side][name] {
            Value::Null => Ok(None),
            value => quantity::millis(value).map(Some).ok_or_else(|| {
                let example = if name == "cpu" { "2 or 500m" } else { "512Mi or 2Gi" };
                format!(
                    "{side}.{} is {}, which is not a quantity; write it like {example}",
                    text::excerpt(name),
                    text::excerpt(&value.to_string())
                )
            }),
        };
        let (request, limit) = (read("requests")?, read("limits")?);
        if request.zip(limit).is_some_and(|(request, limit)| request > limit) {
            return Err(format!("requests.{name} is above limits.{name}; lower the one or raise the other"));
        }
        Ok(Self { request: request.or(limit).unwrap_or(0), limit: limit.unwrap_or(0) })
    }

    fn is_set(self) -> bool {
        self.request > 0 || self.limit > 0
    }
}

/// What kubelet sends for this CPU request and limit.
pub fn cpu_resources(request: u64, limit: u64) -> Resources {
    let quota = Quota::of_millis(limit, DEFAULT_PERIOD).micros.filter(|_| limit > 0);
    Resources { shares: shares_of_millis(request), quota, period: DEFAULT_PERIOD, ..Resources::default() }
}

/// The pods that `object` stands for. Kinds that make none are added to `skipped`.
pub fn pods(object: &Value, skipped: &mut Vec<String>) -> Result<Vec<PodSpec>, String> {
    if let Some(items) = object.as_array().or_else(|| object["items"].as_array()) {
        let implied = object["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).unwrap_or_default();
        let mut all = Vec::new();
        for mut item in items.iter().cloned() {
            // The API server's own lists leave the kind off their items.
            if item.is_object() && item["kind"].is_null() {
                item["kind"] = implied.into();
            }
            all.extend(pods(&item, skipped)?);
            if all.len() > MAX_CONTAINERS {
                return Err(format!("it lists more than {MAX_CONTAINERS} pods; simulate one node's worth"));
            }
        }
        return Ok(all);
    }
    let kind = object["kind"]
        .as_str()
        .filter(|kind| !kind.is_empty())
        .ok_or("a document has no kind; give Kubernetes manifests or a Scenario")?;
    let metadata = &object["metadata"];
    let name = word(&metadata["name"]).or_else(|| word(&metadata["generateName"])).unwrap_or("unnamed".into());
    let spec = &object["spec"];
    let (template, copies) = match kind {
        "Pod" if !matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) => (object, None),
        "DaemonSet" => (&spec["template"], None),
        "Deployment" | "StatefulSet" | "ReplicaSet" | "ReplicationController" => {
            (&spec["template"], Some(&spec["replicas"]))
        }
        "Job" => (&spec["template"], Some(&spec["parallelism"])),
        "CronJob" => (&spec["jobTemplate"]["spec"]["template"], Some(&spec["jobTemplate"]["spec"]["parallelism"])),
        _ => {
            skipped.push(format!("{} {name}", text::excerpt(kind)));
            return Ok(Vec::new());
        }
    };
    let namespace = word(&metadata["namespace"]).unwrap_or("default".into());
    let pod = pod(template, namespace, &name).map_err(|why| format!("{kind} {name}: {why}"))?;
    let Some(copies) = copies else { return Ok(vec![pod]) };
    let copies = if copies.is_null() { Some(1) } else { word(copies).and_then(|number| number.parse::<usize>().ok()) };
    let copies = copies
        .filter(|copies| *copies <= MAX_CONTAINERS)
        .ok_or(format!("{kind} {name}: the number of pods must be from 0 to {MAX_CONTAINERS}"))?;
    Ok((0..copies).map(|index| PodSpec { name: format!("{name}-{index}"), ..pod.clone() }).collect())
}

/// A scalar as text, whether or not it was quoted.
fn word(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text::name(text)).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn pod(template: &Value, namespace: String, name: &str) -> Result<PodSpec, String> {
    let spec = &template["spec"];
    let list = |key: &'static str| {
        spec[key].as_array().into_iter().flatten().map(move |container| (key == "initContainers", container))
    };
    if list("containers").next().is_none() {
        return Err("it has no containers; check the indentation under spec".into());
    }
    let of_pod = [Amount::read(&spec["resources"], "cpu")?, Amount::read(&spec["resources"], "memory")?];
    let (mut containers, mut amounts) = (Vec::<ContainerSpec>::new(), Vec::new());
    let (mut lasting, mut peak) = (0u64, 0);
    for (is_init, container) in list("initContainers").chain(list("containers")) {
        let name = word(&container["name"]).ok_or("a container has no name")?;
        if containers.iter().any(|other| other.name == name) {
            return Err(format!("two containers are named {name}; rename one"));
        }
        let amount = |resource: &str| {
            Amount::read(&container["resources"], resource).map_err(|why| format!("container {name}: {why}"))
        };
        let (cpu, memory) = (amount("cpu")?, amount("memory")?);
        amounts.extend([cpu, memory]);
        let exits = is_init && container["restartPolicy"] != "Always";
        peak = peak.max(lasting.saturating_add(cpu.request));
        lasting = lasting.saturating_add(if exits { 0 } else { cpu.request });

        // A container without a limit inherits the pod's, and without a request takes that from the limit.
        let limit = if cpu.limit > 0 { cpu.limit } else { of_pod[0].limit };
        let mut resources = cpu_resources(if cpu.request > 0 { cpu.request } else { limit }, limit);
        resources.memory.push(MemoryNeed { page_bytes: ORDINARY, bytes: memory.limit / 1000 });
        for key in container["resources"]["limits"].as_object().into_iter().flat_map(|limits| limits.keys()) {
            if let Some(page_millis) = key.strip_prefix("hugepages-").and_then(quantity::parse_millis) {
                resources.memory.push(MemoryNeed { page_bytes: page_millis / 1000, bytes: amount(key)?.limit / 1000 });
            }
        }
        containers.push(ContainerSpec { name, exits, resources });
    }
    let deciding = if of_pod.iter().any(|amount| amount.is_set()) { &of_pod[..] } else { &amounts };
    let qos = match deciding.iter().any(|amount| amount.is_set()) {
        false => Qos::BestEffort,
        true if deciding.iter().all(|amount| amount.limit > 0 && amount.request == amount.limit) => Qos::Guaranteed,
        true => Qos::Burstable,
    };
    let annotations = template["metadata"]["annotations"].as_object().into_iter().flatten();
    Ok(PodSpec {
        namespace,
        name: name.to_owned(),
        annotations: annotations.map(|(key, value)| (key.clone(), word(value).unwrap_or_default())).collect(),
        qos,
        millis: if of_pod[0].request > 0 { of_pod[0].request } else { peak },
        containers,
    })
}
