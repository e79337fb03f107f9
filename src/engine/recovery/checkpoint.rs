//! What the engine has to remember across a restart, because neither the runtime nor the cgroups can tell it.

use std::collections::BTreeMap;

use crate::engine::enforce::{Enforcer, Presence};
use crate::engine::ledger::{Entry, Ledger, Mode, Park, Reason, Seniority};
use crate::engine::model::policy::SharedLocality;
use crate::engine::model::{CpuSet, Id, NodeSet, Quota, Requester, Time};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    /// Only the containers that corepin has done more to than set them on the shared pool.
    pub containers: BTreeMap<Id, SavedContainer>,
    /// The CPUs of each running pinned container are here too, in case it exits while corepin is down.
    pub parks: Vec<Park>,
    /// By pod UID and container name.
    pub requesters: BTreeMap<Id, BTreeMap<String, Requester>>,
    /// By pod UID: kubelet's quota of each pod that is without it.
    pub pod_quotas: BTreeMap<Id, Quota>,
    /// The setting under which the `homes` were chosen.
    pub locality: SharedLocality,
    /// By container id.
    pub homes: BTreeMap<Id, CpuSet>,
    /// Whether kubelet's policy was last known to be `static`, for while its own state file is missing.
    pub kubelet_static: Option<bool>,
    /// Whether corepin may have made partitions.
    pub partitioned: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SavedContainer {
    /// Empty for a shared container.
    pub cpus: CpuSet,
    pub reasons: Vec<Reason>,
    /// For a grant that has grown: its CPUs in the groups in which it got them.
    pub oldest_first: Vec<CpuSet>,
    pub bound_mems: Option<NodeSet>,
    pub shares: u64,
    pub created_shares: u64,
    /// The quota that corepin took away.
    pub quota: Option<u64>,
    pub cgroup_seen: bool,
}

impl Checkpoint {
    /// Adds the present containers, parked CPUs and pod quotas.
    pub fn add(&mut self, ledger: &Ledger, enforcer: &Enforcer) {
        self.parks.extend(ledger.parks().cloned());
        self.requesters.extend(ledger.requesters());
        self.pod_quotas.extend(enforcer.removed_pod_quotas());
        if ledger.mode() == Mode::Standby {
            return;
        }
        for entry in ledger.entries() {
            if let Some(home) = &entry.home {
                self.locality = ledger.policy().shared.locality;
                self.homes.insert(entry.container.id.clone(), home.cpus.clone());
            }
        }
        for entry in ledger.entries().filter(|entry| is_worth_saving(entry)) {
            let container = &entry.container;
            let grant = entry.confirmed_grant();
            let resources = entry.confirmed_resources();
            let cpus = grant.map(|grant| grant.cpus.clone()).unwrap_or_default();
            let seniority = Seniority::new(entry.seniority.groups(), &cpus);
            let saved = SavedContainer {
                cpus,
                oldest_first: if seniority.groups().len() > 1 { seniority.groups().to_vec() } else { Vec::new() },
                reasons: grant.map(|grant| ledger.reasons(entry, grant)).unwrap_or_default(),
                bound_mems: entry.bound_mems.clone(),
                shares: resources.shares,
                created_shares: entry.created_shares,
                quota: resources.quota.filter(|_| entry.quota_was_removed),
                cgroup_seen: enforcer.presence(&container.id) >= Presence::Seen,
            };
            self.containers.insert(container.id.clone(), saved);
            if let Some(grant) = grant {
                // It has not stopped, so there is no time to give. Recovery counts from when it finds it gone.
                self.parks.push(Park::new(container, grant.cpus.clone(), Time::ZERO));
            }
        }
    }
}

fn is_worth_saving(entry: &Entry) -> bool {
    entry.confirmed_grant().is_some()
        || entry.quota_was_removed
        || entry.bound_mems.is_some()
        || entry.created_shares != entry.confirmed_resources().shares
}
