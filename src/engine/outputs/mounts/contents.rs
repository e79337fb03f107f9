//! What the mounted files say.

use std::collections::BTreeMap;

use crate::engine::Decider;
use crate::engine::ledger::{Entry, Mode};
use crate::engine::model::{ContainerId, CpuSet, NodeSet};

/// Every source that should exist.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    /// The directory of any other container is to be removed.
    pub cpu_files: BTreeMap<ContainerId, CpuLists>,
    /// Whether a container asks for the podresources directory.
    pub pod_resources: bool,
    /// What virt-handler is to conclude. `None` where none is told anything.
    pub has_cpu_manager: Option<bool>,
}

/// Where one container may run. A pinned container is not told the shared pool, which would show it others' grants.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuLists {
    pub exclusive: CpuSet,
    /// The CPUs that it has in common with other pods. Borrowed ones are left out, as they can go at any moment.
    pub shared: CpuSet,
    /// Those of its exclusive CPUs, or of its shared ones if it has no others.
    pub numa_nodes: NodeSet,
}

impl CpuLists {
    pub(super) fn of(Decider { ledger, sharing, .. }: &Decider, entry: &Entry, shared_pool: &CpuSet) -> Self {
        if ledger.mode() == Mode::Standby {
            // kubelet decides, and corepin does not know what.
            return Self::default();
        }
        let granted = ledger.cpus_in_use(entry);
        let shared = sharing.cpus(ledger, entry, shared_pool);
        // A thread cannot be pinned to a CPU outside its cgroup. So during a resize a CPU leaves the list before it
        // leaves the cgroup, and joins the list only after the runtime has confirmed it.
        let confirmed = ledger.containers.confirmed_grant(entry).map(|grant| grant.in_use(ledger.pools.topology()));
        let kept = confirmed.and_then(|confirmed| (&confirmed & &granted).non_empty());
        let exclusive = kept.unwrap_or(granted);
        let numa_nodes = ledger.pools.topology().nodes_of(if exclusive.is_empty() { &shared } else { &exclusive });
        Self { exclusive, shared, numa_nodes }
    }
}
