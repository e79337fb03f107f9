//! The API's methods, and how corepin's CPUs get into kubelet's answer to each.

use bytes::Bytes;
use protobuf::Message;

use super::wire;
use crate::engine::model::CpuSet;
use crate::engine::mounts::{CpuIds, PodCpus};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    List,
    Get,
    GetAllocatableResources,
    /// The `List` of v1alpha1, which kubelet serves on the same socket. It has no field for CPUs.
    OldList,
}

impl Method {
    pub fn from_path(path: &str) -> Option<Self> {
        let all = [Self::List, Self::Get, Self::GetAllocatableResources, Self::OldList];
        all.into_iter().find(|method| method.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::List => "/v1.PodResourcesLister/List",
            Self::Get => "/v1.PodResourcesLister/Get",
            Self::GetAllocatableResources => "/v1.PodResourcesLister/GetAllocatableResources",
            Self::OldList => "/v1alpha1.PodResourcesLister/List",
        }
    }
}

pub fn fill_in(method: Method, answer: Bytes, cpu_ids: &CpuIds) -> protobuf::Result<Bytes> {
    let CpuIds::Managed { allocatable, pods } = cpu_ids else { return Ok(answer) };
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
            answer.write_to_bytes()?
        }
        Method::OldList => return Ok(answer),
    };
    Ok(filled.into())
}

fn fill_in_pod(pod: &mut wire::Pod, cpus: &PodCpus) {
    for container in &mut pod.containers {
        container.cpu_ids = cpus.containers.get(&string(&container.name)).map(ids).unwrap_or_default();
    }
    pod.cpu_ids = if cpus.is_pod_level { ids(&cpus.containers.values().collect()) } else { Vec::new() };
}

fn ids(cpus: &CpuSet) -> Vec<i64> {
    cpus.iter().map(|cpu| cpu as i64).collect()
}

fn string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
