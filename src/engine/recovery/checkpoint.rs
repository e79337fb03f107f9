//! What the engine has to remember across a restart, because neither the runtime nor the cgroups can tell it.

use std::collections::BTreeMap;

use crate::engine::enforce::{Enforcer, Presence};
use crate::engine::ledger::{Entry, Ledger, Mode, Park, PreparedClaim, Reason};
use crate::engine::model::policy::SharedLocality;
use crate::engine::model::{ContainerId, CpuSet, NodeSet, Phase, PodUid, Qos, Quota, Requester, Time};
use crate::engine::sharing::Sharing;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    /// Only the containers that corepin has done more to than set them on the shared pool.
    pub containers: BTreeMap<ContainerId, SavedContainer>,
    /// The CPUs of each running pinned container are here too, in case it exits while corepin is down.
    pub parks: Vec<Park>,
    /// By pod and container name.
    pub requesters: BTreeMap<PodUid, BTreeMap<String, Requester>>,
    /// kubelet's quota of each pod that is without it.
    pub pod_quotas: BTreeMap<PodUid, Quota>,
    /// The setting under which the `homes` were chosen.
    pub locality: SharedLocality,
    pub homes: BTreeMap<ContainerId, CpuSet>,
    /// Whether kubelet's policy was last known to be `static`, for while its own state file is missing.
    pub kubelet_static: Option<bool>,
    /// Whether corepin may have made partitions.
    pub partitioned: bool,
    pub claims: Vec<PreparedClaim>,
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
    /// The container, if it was saved with exclusive CPUs.
    pub fn pinned(&self, id: &ContainerId) -> Option<&SavedContainer> {
        self.containers.get(id).filter(|saved| !saved.cpus.is_empty())
    }

    /// Whether only its parked CPUs are left of the container.
    pub fn shows_exit_of(&self, id: &ContainerId) -> bool {
        !self.containers.contains_key(id) && self.parks.iter().any(|park| park.instance == *id)
    }

    pub fn add_decisions(&mut self, ledger: &Ledger, sharing: &Sharing) {
        self.parks.extend(ledger.parking.iter().cloned());
        self.claims.extend(ledger.claims.iter().cloned());
        for (pod, names) in ledger.pods.requesters().filter(|(_, names)| !names.is_empty()) {
            let opts_in = ledger.containers.of_pod(&pod.uid).any(|entry| entry.container.may_be_pinned());
            if pod.qos == Some(Qos::Guaranteed) || opts_in {
                self.requesters.insert(pod.uid.clone(), names.clone());
            }
        }
        if ledger.mode() == Mode::Standby {
            return;
        }
        for entry in ledger.containers.iter() {
            if let Some(home) = sharing.homes.of(&entry.container) {
                self.locality = ledger.policy().shared.locality;
                self.homes.insert(entry.container.id.clone(), home.clone());
            }
            self.add_container(ledger, entry);
        }
    }

    fn add_container(&mut self, ledger: &Ledger, entry: &Entry) {
        let (grant, resources) = (ledger.containers.confirmed_grant(entry), entry.confirmed_resources());
        let is_worth_saving = grant.is_some()
            || entry.quota_was_removed
            || entry.bound_mems.is_some()
            || entry.created_shares != resources.shares;
        if !is_worth_saving {
            return;
        }
        let groups = grant.map(|grant| grant.seniority.updated_for(&grant.cpus).groups().to_vec());
        // If a resize changes only the limit, nothing will show whether it was applied. It nearly always is.
        let latest = &entry.container.resources;
        let quota = if latest.shares == resources.shares { latest.quota } else { resources.quota };
        let saved = SavedContainer {
            cpus: grant.map(|grant| grant.cpus.clone()).unwrap_or_default(),
            oldest_first: groups.filter(|groups| groups.len() > 1).unwrap_or_default(),
            reasons: grant.map(|grant| grant.reasons.clone()).unwrap_or_default(),
            bound_mems: entry.bound_mems.clone(),
            shares: resources.shares,
            created_shares: entry.created_shares,
            quota: quota.filter(|_| entry.quota_was_removed),
            cgroup_seen: false,
        };
        self.containers.insert(entry.container.id.clone(), saved);
        // A first creation may yet fail, and its next attempt is no restart.
        let may_restart = entry.container.restarts > 0 || entry.phase > Phase::Creating;
        if let Some(grant) = grant.filter(|_| may_restart) {
            // It has not stopped, so there is no time to give. Recovery counts from when it finds the container gone.
            self.parks.push(Park::new(&entry.container, grant.cpus.clone(), Time::ZERO));
        }
    }

    pub fn add_enforcement(&mut self, enforcer: &Enforcer) {
        self.pod_quotas.extend(enforcer.removed_pod_quotas());
        self.partitioned = enforcer.may_have_partitions();
        for (id, saved) in &mut self.containers {
            saved.cgroup_seen |= enforcer.presence(id) >= Presence::Seen;
        }
    }
}
