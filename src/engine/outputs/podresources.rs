//! The CPUs that corepin adds to the answers of kubelet's podresources API.

use std::collections::BTreeMap;

use crate::engine::ledger::{Ledger, Mode};
use crate::engine::model::{CpuSet, MemoryNeed, Node, ORDINARY, Requester};
use crate::engine::placement::Charge;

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
    sizes.filter_map(|page_bytes| {
        Some(Charge { node: node.id, need: MemoryNeed { page_bytes, bytes: node.capacity(page_bytes)? } })
    })
}

pub(crate) fn cpu_ids(ledger: &Ledger) -> CpuIds {
    if ledger.mode() != Mode::Active {
        return CpuIds::FromKubelet;
    }
    let mut pods: BTreeMap<_, PodCpus> = BTreeMap::new();
    for entry in ledger.containers.iter() {
        let Some(cpus) = ledger.containers.held(entry).non_empty() else { continue };
        let container = &entry.container;
        let pod = pods.entry((container.pod.namespace.clone(), container.pod.name.clone())).or_default();
        // The memory of a pod-level grant is counted once.
        let is_counted =
            entry.requester.is_pod_level() && pod.containers.values().any(|other| other.requester.is_pod_level());
        let grant = ledger.containers.grant(entry).filter(|_| !is_counted);
        let memory = grant.map(|grant| grant.charges.clone()).unwrap_or_default();
        // A pod that was deleted by force can still be running beside its successor of the same name.
        let new = ContainerCpus { cpus: CpuSet::new(), memory, requester: entry.requester };
        pod.containers.entry(container.name.clone()).or_insert(new).cpus |= &cpus;
    }
    let memory = ledger.pools.topology().nodes.iter().flat_map(memory_of).collect();
    CpuIds::Managed { allocatable: ledger.pools.grantable(), memory, pods }
}
