//! The CPUs that corepin adds to the answers of kubelet's podresources API.

use std::collections::BTreeMap;

use crate::engine::Engine;
use crate::engine::ledger::Mode;
use crate::engine::model::CpuSet;

#[derive(Debug, PartialEq)]
pub enum CpuIds {
    /// corepin does not manage the CPUs, so kubelet's answers are right as they are.
    FromKubelet,
    Managed {
        /// All that can ever be granted, as kubelet means it; not what is free.
        allocatable: CpuSet,
        /// By namespace and name, since the API has no UIDs.
        pods: BTreeMap<(String, String), PodCpus>,
    },
}

/// The exclusive CPUs of a pod.
#[derive(Debug, Default, PartialEq)]
pub struct PodCpus {
    /// By name. Shared containers are left out, as under kubelet's static policy.
    pub containers: BTreeMap<String, CpuSet>,
    /// Whether a container has a pod-level grant. kubelet then lists all the CPUs for the pod itself too.
    pub is_pod_level: bool,
}

impl Engine {
    /// `None` while the grants are not known.
    pub fn cpu_ids(&self) -> Option<CpuIds> {
        if self.ledger.mode() != Mode::Active {
            return Some(CpuIds::FromKubelet);
        }
        if !self.is_synchronized {
            return None;
        }
        let mut pods: BTreeMap<_, PodCpus> = BTreeMap::new();
        for entry in self.ledger.entries() {
            let Some(cpus) = entry.held().non_empty() else { continue };
            let container = &entry.container;
            let pod = pods.entry((container.pod.namespace.clone(), container.pod.name.clone())).or_default();
            pod.is_pod_level |= entry.is_pod_level();
            // A pod that was deleted by force can still be running beside its successor of the same name.
            *pod.containers.entry(container.name.clone()).or_default() |= &cpus;
        }
        Some(CpuIds::Managed { allocatable: self.ledger.grantable(), pods })
    }
}
