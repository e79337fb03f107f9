//! The *pod-level grant*: the CPUs that a pod's containers without resources of their own share. It is the pod's
//! request, less what its other containers hold for themselves. `Requester` says which containers these are.

use super::{Containers, Entry, Grant, Ledger};
use crate::engine::model::CpuSet;

impl Containers {
    /// The pod's containers that show its request.
    pub fn pod_level(&self, uid: &str) -> impl Iterator<Item = &Entry> {
        self.of_pod(uid).filter(|entry| entry.is_pod_level())
    }

    /// The pod-level grant, as each of the containers that share it has it.
    pub fn pod_level_grants(&self, uid: &str) -> impl Iterator<Item = &Grant> {
        self.pod_level(uid).filter_map(Entry::grant)
    }

    /// What the pod's other containers hold for themselves.
    pub fn held_by_own_requests(&self, uid: &str) -> CpuSet {
        let held: Vec<CpuSet> = self.of_pod(uid).filter(|entry| !entry.is_pod_level()).map(Entry::held).collect();
        held.iter().collect()
    }
}

impl Ledger {
    /// Whether other containers of its pod have the same CPUs.
    pub(super) fn shares_grant(&self, entry: &Entry) -> bool {
        let sharers = self.containers.pod_level(&entry.container.pod.uid).filter(|other| !other.held().is_empty());
        entry.is_pod_level() && sharers.count() > 1
    }
}
