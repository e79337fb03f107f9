//! What the ledger has to remember across a restart, because the runtime cannot tell it.

use std::collections::BTreeMap;

use super::{Ledger, Mode, Reason};
use crate::engine::model::{CpuSet, Id, NodeSet, Quota, Time};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    pub containers: BTreeMap<Id, SavedContainer>,
    pub parks: Vec<SavedPark>,
    /// The quotas of pods that have them lifted, by UID.
    pub pod_quotas: BTreeMap<Id, Quota>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SavedContainer {
    /// Empty for a shared container.
    pub cpus: CpuSet,
    pub reasons: Vec<Reason>,
    pub bound_mems: Option<NodeSet>,
    pub shares: u64,
    pub created_shares: u64,
    pub quota: Option<u64>,
    pub cgroup_seen: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SavedPark {
    pub pod_uid: Id,
    pub container: String,
    pub instance: Id,
    pub sandbox: Id,
    pub cpus: CpuSet,
    pub since: Time,
}

impl Ledger {
    pub fn checkpoint(&self) -> Checkpoint {
        let mut memory = self.restored.clone();
        for entry in self.entries().filter(|_| self.mode != Mode::Standby) {
            let resources = entry.resize.as_ref().map_or(&entry.container.resources, |resize| &resize.resources);
            let (grant, delivery) = (entry.settled_grant(), &entry.delivery);
            if grant.is_some()
                || delivery.quota_touched
                || entry.bound_mems.is_some()
                || entry.created_shares != resources.shares
            {
                let remembered = SavedContainer {
                    cpus: grant.map(|grant| grant.cpus.clone()).unwrap_or_default(),
                    reasons: grant.map(|grant| grant.reasons.clone()).unwrap_or_default(),
                    bound_mems: entry.bound_mems.clone(),
                    shares: resources.shares,
                    created_shares: entry.created_shares,
                    quota: resources.quota,
                    cgroup_seen: delivery.seen,
                };
                memory.containers.insert(entry.container.id.clone(), remembered);
            }
        }
        memory.parks.extend(self.parks.iter().map(|((uid, name), park)| SavedPark {
            pod_uid: uid.clone(),
            container: name.clone(),
            instance: park.instance.clone(),
            sandbox: park.sandbox.clone(),
            cpus: park.cpus.clone(),
            since: park.since,
        }));
        memory.pod_quotas.extend(self.pods.iter().filter_map(|(uid, pod)| Some((uid.clone(), pod.lifted_quota?))));
        memory
    }

    /// Whether the state file names containers that no Synchronize has accounted for yet.
    pub fn awaits_recovery(&self) -> bool {
        !self.restored.containers.is_empty()
    }
}
