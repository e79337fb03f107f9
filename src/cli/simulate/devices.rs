//! The NUMA nodes of a pod's devices. kubelet picks the devices on the node, so no manifest has them.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde_json::Value;

use super::manifest::PodSpec;
use crate::engine::model::{DeviceKind, Locality, NodeSet, Topology};
use crate::util::text;

const MAX_DEVICES: usize = 1024;

/// The node of each device, so a node can be repeated: `0,0,1` is two devices on node 0 and one on node 1.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct NodeList(Vec<usize>);

impl FromStr for NodeList {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut nodes = Vec::new();
        if list.trim().is_empty() {
            return Ok(Self(nodes));
        }
        for part in list.split(',') {
            let wrong = || anyhow!("\"{}\" is not a NUMA node; write a list such as 0,0,1 or 0-3", text::excerpt(part));
            let range = part.parse().ok().and_then(NodeSet::non_empty).ok_or_else(wrong)?;
            nodes.extend(range.iter());
            if nodes.len() > MAX_DEVICES {
                bail!("a pod can be given at most {MAX_DEVICES} devices; name fewer NUMA nodes");
            }
        }
        Ok(Self(nodes))
    }
}

/// A scenario can have `1`, `"0,0,1"` or `[0, 0, 1]`.
impl TryFrom<Value> for NodeList {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        let as_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match &value {
            Value::Array(items) => items.iter().map(as_text).collect::<Vec<_>>().join(",").parse(),
            single => as_text(single).parse(),
        }
    }
}

/// `[NAMESPACE/]NAME=NODES`, where the name is a pod's or its workload's.
#[derive(Clone)]
pub struct DeviceNodes {
    name: String,
    nodes: NodeList,
}

impl FromStr for DeviceNodes {
    type Err = anyhow::Error;

    fn from_str(typed: &str) -> Result<Self> {
        let usage = "write a pod's name and NUMA nodes, like trainer=1 or ml/trainer=0-1";
        let (name, nodes) = typed.split_once('=').context(usage)?;
        let nodes: NodeList = nodes.parse()?;
        if nodes.0.is_empty() {
            bail!(usage);
        }
        Ok(Self { name: text::name(name.trim()), nodes })
    }
}

impl DeviceNodes {
    pub fn apply(&self, pods: &mut [&mut PodSpec]) -> Result<()> {
        let mut matched = false;
        for pod in pods.iter_mut().filter(|pod| self.names(pod)) {
            give(pod, &self.nodes);
            matched = true;
        }
        if !matched {
            let guess = text::nearest(&self.name, pods.iter().map(|pod| pod.workload.as_str()));
            let guess = guess.map(|guess| format!("; did you mean {guess}?")).unwrap_or_default();
            bail!("--device-nodes: no pod or workload is named {}{guess}", self.name);
        }
        Ok(())
    }

    fn names(&self, pod: &PodSpec) -> bool {
        let (namespace, name) = self.name.split_once('/').unwrap_or((&pod.namespace, &self.name));
        namespace == pod.namespace && (name == pod.name || name == pod.workload)
    }
}

/// To the containers that ask for devices, or to all if none does.
pub fn give(pod: &mut PodSpec, nodes: &NodeList) {
    let any_asks = pod.containers.iter().any(|container| container.asks_for_devices);
    for container in pod.containers.iter_mut().filter(|container| container.asks_for_devices || !any_asks) {
        let kind = if container.asks_for_gpus { DeviceKind::Gpu } else { DeviceKind::Other };
        container.locality = Locality::of(nodes.0.iter().map(|node| (kind, *node)));
    }
}

/// A real node knows where its GPUs are before any pod asks for one, and places other pods elsewhere.
pub fn add_gpus(pod: &PodSpec, machine: &mut Topology) {
    for container in pod.containers.iter().filter(|container| container.asks_for_gpus) {
        for node in &mut machine.nodes {
            node.has_accelerator |= container.locality.nodes.contains(node.id);
        }
    }
}

pub fn are_unplaced(pod: &PodSpec) -> bool {
    pod.containers.iter().any(|container| container.asks_for_devices && container.locality.nodes.is_empty())
}

pub fn check(pod: &PodSpec, machine: &Topology) -> Result<()> {
    let present: NodeSet = machine.nodes.iter().map(|node| node.id).collect();
    let named: NodeSet = pod.containers.iter().map(|container| &container.locality.nodes).collect();
    if !named.is_subset(&present) {
        let present = if present.is_empty() { "none".into() } else { present.to_string() };
        bail!("{} has devices on NUMA nodes {named}, but the machine has {present}", pod.key());
    }
    Ok(())
}
