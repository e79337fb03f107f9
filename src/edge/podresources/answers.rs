//! The API's methods, and how corepin's CPUs get into kubelet's answer to each.

use bytes::Bytes;
use protobuf::Message;

use super::wire;
use crate::engine::model::{CpuSet, Requester, memory_resource};
use crate::engine::outputs::podresources::{ContainerCpus, CpuIds, PodCpus};
use crate::engine::placement::Charge;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    List,
    Get,
    GetAllocatableResources,
}

impl Method {
    pub fn from_path(path: &str) -> Option<Self> {
        let all = [Self::List, Self::Get, Self::GetAllocatableResources];
        all.into_iter().find(|method| method.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::List => "/v1.PodResourcesLister/List",
            Self::Get => "/v1.PodResourcesLister/Get",
            Self::GetAllocatableResources => "/v1.PodResourcesLister/GetAllocatableResources",
        }
    }
}

pub fn fill_in(method: Method, answer: Bytes, cpu_ids: &CpuIds) -> protobuf::Result<Bytes> {
    let CpuIds::Managed { allocatable, memory, pods } = cpu_ids else { return Ok(answer) };
    let filled = match method {
        Method::List | Method::Get => {
            let mut answer = wire::Pods::parse_from_bytes(&answer)?;
            for pod in &mut answer.pods {
                let key = (string(&pod.namespace), string(&pod.name));
                fill_in_pod(pod, pods.get(&key).unwrap_or(&PodCpus::default()));
            }
            answer.write_to_bytes()?
        }
        Method::GetAllocatableResources => {
            let mut answer = wire::Allocatable::parse_from_bytes(&answer)?;
            answer.cpu_ids = ids(allocatable);
            fill_in_memory(&mut answer.memory, memory);
            answer.write_to_bytes()?
        }
    };
    Ok(filled.into())
}

/// As kubelet does, it lists a pod-level grant for the pod alone, together with all the pod's other CPUs.
fn fill_in_pod(pod: &mut wire::Pod, granted: &PodCpus) {
    // The only container of an ordinary pod shows its pod's request too.
    let has_several = pod.containers.len() > 1;
    let is_pod_level = |cpus: &ContainerCpus| {
        cpus.requester == Requester::PodLimit || (cpus.requester == Requester::Pod && has_several)
    };
    let mut has_pod_level_grant = false;
    for container in &mut pod.containers {
        container.cpu_ids.clear();
        match granted.containers.get(&string(&container.name)) {
            Some(cpus) if is_pod_level(cpus) => has_pod_level_grant = true,
            Some(own) => {
                container.cpu_ids = ids(&own.cpus);
                fill_in_memory(&mut container.memory, &own.memory);
            }
            None => {}
        }
    }
    pod.cpu_ids.clear();
    if has_pod_level_grant {
        pod.cpu_ids = ids(&granted.containers.values().map(|container| &container.cpus).collect());
        let memory: Vec<Charge> = granted.containers.values().flat_map(|container| container.memory.clone()).collect();
        fill_in_memory(&mut pod.memory, &memory);
    }
}

/// kubelet lists memory only if its memory manager is on. A scheduler takes a NUMA node without any for a full one.
fn fill_in_memory(listed: &mut Vec<wire::Memory>, charges: &[Charge]) {
    if !listed.is_empty() {
        return;
    }
    for Charge { node, need } in charges {
        let mut memory = wire::Memory::new();
        memory.memory_type = memory_resource(need.page_bytes).into();
        memory.size = need.bytes;
        memory.topology.mut_or_insert_default().nodes.push(wire::NumaNode { id: *node as i64, ..Default::default() });
        listed.push(memory);
    }
}

fn ids(cpus: &CpuSet) -> Vec<i64> {
    cpus.iter().map(|cpu| cpu as i64).collect()
}

fn string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
