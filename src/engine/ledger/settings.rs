//! Changes of the machine, the policy and the mode, which all take effect on running containers.

use super::pools::Displace;
use super::{Assignment, Ledger, Mode, Parking, Reservation, WhyShared};
use crate::engine::model::policy::Policy;
use crate::engine::model::{CpuSet, Kind, Notice, Topology};

impl Ledger {
    /// `topology` is given when it has changed. `limit` is the CPUs that pods can use, or empty for all.
    pub fn set_machine(&mut self, topology: Option<Topology>, limit: &CpuSet) {
        let before = self.machine().clone();
        if let Some(topology) = topology {
            // A lent core may have gained a thread, which is not the owner's.
            self.loans.recall_all();
            self.pools.set_topology(topology);
        }
        if self.pools.limit_machine(limit) {
            let message = format!("pods can now use CPUs {}, where they had {before}", self.machine());
            self.notices.push(Notice::node(Kind::MachineChanged, message));
            self.reserve(Displace::Nobody);
        }
    }

    /// `cpus` is the cpuset of kubelet's system partition, or empty.
    pub fn set_system_partition(&mut self, cpus: &CpuSet) {
        self.pools.set_system(cpus);
    }

    pub fn set_kernel_keeps_affinity(&mut self, keeps: bool) {
        self.kernel_keeps_affinity = keeps;
    }

    pub fn set_inferred_reservation(&mut self, inferred: Option<Reservation>) {
        if self.pools.set_inferred(inferred) {
            self.reserve(Displace::Nobody);
        }
    }

    /// Applies `policy` wholly, or not at all if a grant on newly reserved CPUs has nowhere to go.
    pub fn set_policy(&mut self, policy: Policy) -> Result<(), String> {
        let mut trial = self.clone();
        trial.policy = policy;
        if trial.pools.configure(trial.policy.reserved.clone()) {
            trial.reserve(Displace::Grants);
            trial.refit_grants();
            self.check_that_grants_could_move(&trial)?;
        }
        if trial.policy.shared != self.policy.shared {
            trial.forget_homes();
        }
        trial.loans.recall_all();
        *self = trial;
        for id in self.containers.ids(|entry| !entry.held().is_empty() && self.may_remove_quota(&entry.container)) {
            self.containers.update(&id, |entry| entry.quota_was_removed = true);
        }
        Ok(())
    }

    fn check_that_grants_could_move(&self, trial: &Self) -> Result<(), String> {
        for (before, after) in self.containers.iter().zip(trial.containers.iter()) {
            let had = before.assignment.cpus();
            let has = after.assignment.cpus();
            let now_reserved = &had & trial.reserved();
            let is_stuck = has.len() < had.len() || trial.pools.forbidden(&has).intersects(&had);
            if is_stuck && !now_reserved.is_empty() {
                let (why, remedy) = if trial.is_virtual_machine(&after.container) {
                    ("a virtual machine cannot be moved", "stop it")
                } else {
                    ("too few are free to move it", "stop a pinned pod")
                };
                return Err(format!(
                    "it reserves CPUs {now_reserved}, which {} holds, and {why}; reserve other CPUs or {remedy}",
                    before.container.subject()
                ));
            }
        }
        Ok(())
    }

    /// In any mode but `Active`, every grant ends.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        let why = match mode {
            Mode::Active => return,
            Mode::Standby => WhyShared::Standby,
            Mode::Unpinned => WhyShared::Unpinned,
        };
        for id in self.containers.ids(|_| true) {
            self.containers.update(&id, |entry| {
                entry.assignment = Assignment::Shared(why.clone());
                if let Some(resize) = &mut entry.resize {
                    resize.old_assignment = Assignment::Shared(why.clone());
                }
            });
        }
        self.parking = Parking::default();
        self.reserve(Displace::Nobody);
    }
}
