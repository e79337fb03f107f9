//! The NUMA nodes of a pod's devices. kubelet picks the devices on the node, so no manifest has them.

use std::str::FromStr;

use anyhow::{Result, bail};

use super::manifest::PodSpec;
use crate::engine::model::{NodeSet, Topology};
use crate::util::text;

/// `[NAMESPACE/]NAME=NODES`, where the name is a pod's or its workload's.
#[derive(Clone)]
pub struct DeviceNodes {
    name: String,
    nodes: NodeSet,
}

impl FromStr for DeviceNodes {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let usage = "write a pod's name and NUMA nodes, like trainer=1 or ml/trainer=0-1";
        let (name, nodes) = typed.split_once('=').ok_or(usage)?;
        let nodes = nodes.parse().ok().and_then(NodeSet::non_empty).ok_or(usage)?;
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
pub fn give(pod: &mut PodSpec, nodes: &NodeSet) {
    let any_asks = pod.containers.iter().any(|container| container.asks_for_devices);
    for container in pod.containers.iter_mut().filter(|container| container.asks_for_devices || !any_asks) {
        container.device_nodes = nodes.clone();
    }
}

pub fn are_unplaced(pod: &PodSpec) -> bool {
    pod.containers.iter().any(|container| container.asks_for_devices && container.device_nodes.is_empty())
}

pub fn check(pod: &PodSpec, machine: &Topology) -> Result<()> {
    let present: NodeSet = machine.nodes.iter().map(|node| node.id).collect();
    let named: NodeSet = pod.containers.iter().map(|container| &container.device_nodes).collect();
    if !named.is_subset(&present) {
        let present = if present.is_empty() { "none".into() } else { present.to_string() };
        bail!("{} has devices on NUMA nodes {named}, but the machine has {present}", pod.key());
    }
    Ok(())
}
