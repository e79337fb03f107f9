//! The CPUs that corepin adds to the answers of kubelet's podresources API.

use std::collections::BTreeMap;

use crate::engine::Engine;
use crate::engine::ledger::Mode;
use crate::engine::model::{CpuSet, MemoryNeed, Node, ORDINARY, Requester};
use crate::engine::placement::{Charge, MemoryRoom};

#[derive(Debug, PartialEq)]
pub enum CpuIds {
    /// corepin does not manage the CPUs, so kubelet's answers are right as they are.
    FromKubelet,
    Managed {
        /// All that can ever be granted, as kubelet means it; not what is free.
        allocatable: CpuSet,
        /// What each NUMA node has in all, of each size of page.
        memory: Vec<Charge>,
        /// By namespace and name, since the API has no UIDs.
        pods: BTreeMap<(String, String), PodCpus>,
    },
}

/// The exclusive CPUs of a pod.
#[derive(Debug, Default, PartialEq)]
pub struct PodCpus {
    /// By name. Shared containers are left out, as under kubelet's static policy.
    pub containers: BTreeMap<String, ContainerCpus>,
}

#[derive(Debug, PartialEq)]
pub struct ContainerCpus {
    pub cpus: CpuSet,
    pub memory: Vec<Charge>,
    pub requester: Requester,
}

fn memory_of(node: &Node) -> impl Iterator<Item = Charge> {
    let sizes = [ORDINARY].into_iter().chain(node.hugepage_bytes.keys().copied());
    let need = |page_bytes| MemoryNeed { page_bytes, bytes: MemoryRoom::default().left(node, page_bytes) };
    sizes
        .filter(|_| node.memory_bytes.is_some())
        .map(move |page_bytes| Charge { node: node.id, need: need(page_bytes) })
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
            let memory = entry.grant().map(|grant| grant.charges.clone()).unwrap_or_default();
            // A pod that was deleted by force can still be running beside its successor of the same name.
            let new = ContainerCpus { cpus: CpuSet::new(), memory, requester: entry.requester };
            pod.containers.entry(container.name.clone()).or_insert(new).cpus |= &cpus;
        }
        let memory = self.ledger.topology().nodes.iter().flat_map(memory_of).collect();
        Some(CpuIds::Managed { allocatable: self.ledger.grantable(), memory, pods })
    }
}
