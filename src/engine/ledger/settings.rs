//! Changes of the machine, the policy and the mode, which all take effect on running containers.

use super::pools::Displace;
use super::{Assignment, Ledger, LedgerEvent, Mode, Parking, Reservation};
use crate::engine::model::policy::Policy;
use crate::engine::model::{CpuSet, Rules, Subject, Topology};

/// Why a policy cannot be applied: it reserves CPUs of a grant that cannot move.
#[derive(Clone, Debug, PartialEq)]
pub struct StuckGrant {
    pub subject: Subject,
    pub cpus: CpuSet,
    pub is_virtual_machine: bool,
}

impl Ledger {
    /// `topology` is given when it has changed. `usable` is the CPUs that pods can use, or empty for all.
    pub fn set_machine(&mut self, topology: Option<&Topology>, usable: &CpuSet) {
        let before = self.pools.machine().clone();
        if let Some(topology) = topology {
            self.pools.set_topology(topology.clone());
            self.unsettled.extend(self.pods.iter().map(|pod| pod.uid.clone()));
        }
        if self.pools.limit_machine(usable) {
            self.events.push(LedgerEvent::MachineChanged { before });
            self.reserve(Displace::Nobody);
        }
    }

    pub fn set_kubelets_reservation(&mut self, reservation: Option<Reservation>) {
        if self.pools.set_inferred(reservation) {
            self.reserve(Displace::Nobody);
        }
    }

    /// Applies `policy` wholly, or not at all.
    pub fn set_policy(&mut self, policy: Policy) -> Result<(), StuckGrant> {
        let mut trial = self.clone();
        trial.containers.update_all(|entry| entry.rules = Rules::of(&entry.container, &policy));
        trial.policy = policy;
        if trial.pools.configure(trial.policy.reserved.clone()) {
            trial.reserve(Displace::Grants);
            trial.refit_grants();
            self.check_that_grants_could_move(&trial)?;
        }
        *self = trial;
        for id in self.containers.ids(|entry| entry.rules.removes_quota && !self.containers.held(entry).is_empty()) {
            self.containers.update(&id, |entry| entry.quota_was_removed = true);
        }
        Ok(())
    }

    fn check_that_grants_could_move(&self, trial: &Self) -> Result<(), StuckGrant> {
        for (before, after) in self.containers.iter().zip(trial.containers.iter()) {
            let (had, has) = (self.containers.granted(before), trial.containers.granted(after));
            let is_stuck = has.len() < had.len() || trial.pools.forbidden(&has).intersects(&had);
            if let Some(cpus) = (&had & trial.pools.reserved()).non_empty().filter(|_| is_stuck) {
                let is_virtual_machine = after.rules.is_virtual_machine;
                return Err(StuckGrant { subject: before.container.subject(), cpus, is_virtual_machine });
            }
        }
        Ok(())
    }

    /// In any mode but `Active`, every grant ends.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        self.unsettled.extend(self.pods.iter().map(|pod| pod.uid.clone()));
        let Err(why) = mode.allows_grants() else { return };
        self.containers.update_all(|entry| {
            entry.assignment = Assignment::Shared(why);
            if let Some(resize) = &mut entry.resize {
                resize.old_assignment = Assignment::Shared(why);
                resize.old_grant = None;
            }
        });
        self.parking = Parking::default();
        self.reserve(Displace::Nobody);
    }
}
