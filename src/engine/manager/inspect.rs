//! Reading the cgroups into the ledger, which is how lost updates and lost events come to light.

use super::{CgroupError, Cgroups, Manager, Runtime};
use crate::engine::ledger::{Entry, Ledger, ListedContainer, Observed, Phase};
use crate::engine::model::{Container, CpuSet, Id, Qos};

const VANISHED: &str = "exited: its cgroup is gone";

impl Manager {
    pub(super) fn look_at(&mut self, id: &Id, kernel: &mut dyn Cgroups) {
        self.look(id, &self.ledger.shared(), kernel);
        take_census(&mut self.ledger, |_| vec![id.clone()], self.runtime, kernel);
    }

    /// Reads every cgroup, and ends the containers that it shows to have exited.
    pub(super) fn look_at_all(&mut self, kernel: &mut dyn Cgroups) {
        self.read_all(kernel).iter().for_each(|id| self.ledger.retire(id, VANISHED));
        take_census(&mut self.ledger, claimants, self.runtime, kernel);
    }

    /// Returns the containers whose cgroup is gone.
    pub(super) fn read_all(&mut self, kernel: &mut dyn Cgroups) -> Vec<Id> {
        self.write_trouble = None;
        let shared = self.ledger.shared();
        self.ledger.ids(|_| true).into_iter().filter(|id| !self.look(id, &shared, kernel)).collect()
    }

    /// Reads one container's cgroup into the ledger. Returns false if it was there once and is gone.
    fn look(&mut self, id: &Id, shared: &CpuSet, kernel: &mut dyn Cgroups) -> bool {
        // Before the start hook a cgroup may be half made, and no workload runs in it.
        let Some(entry) = self.ledger.get(id).filter(|e| e.phase >= Phase::Starting || e.delivery.seen) else {
            return true;
        };
        let Some(cgroup) = &entry.container.cgroup else { return true };
        match kernel.cpus(cgroup) {
            Ok(cpus) => {
                let quota = self.ledger.minds_quota(entry).then(|| kernel.quota(cgroup)).flatten();
                self.ledger.observe(id, shared, cpus, quota.map(|quota| quota.micros.is_none()));
                true
            }
            Err(fault) => fault != CgroupError::Missing || !entry.delivery.seen,
        }
    }

    /// Each listed container, with what its cgroup holds if that is any evidence.
    pub(super) fn observe_listed(
        &self,
        found: Vec<ListedContainer>,
        kernel: &mut dyn Cgroups,
    ) -> Vec<(ListedContainer, Option<Observed>)> {
        let mut observe = |container: &Container| {
            let cgroup = container.cgroup.as_ref()?;
            let mut observed = Observed { cpus: kernel.cpus(cgroup).ok()?, quota: None, weight: None, populated: None };
            if container.pod.qos == Some(Qos::Guaranteed) || container.annotations.pool.is_some() {
                observed.quota = kernel.quota(cgroup);
                if self.runtime.is_crio {
                    (observed.weight, observed.populated) = (kernel.weight(cgroup), kernel.is_populated(cgroup));
                }
            }
            // The CPUs of one that has just exited may have gone to another.
            Some(observed).filter(|observed| observed.populated != Some(false))
        };
        let with_evidence = |found: ListedContainer| {
            let observed = observe(&found.container);
            (found, observed)
        };
        found.into_iter().map(with_evidence).collect()
    }
}

/// Ends the pinned containers that have exited. A stop event can be late, and must not make a request
/// fail or fall back.
pub(super) fn drop_exited(ledger: &mut Ledger, runtime: Runtime, kernel: &mut dyn Cgroups) {
    let holders = ledger.entries().filter(|entry| entry.delivery.seen && entry.settled_grant().is_some());
    let is_gone = |entry: &&Entry| entry.container.cgroup.as_ref().is_some_and(|cgroup| !kernel.exists(cgroup));
    let vanished: Vec<Id> = holders.filter(is_gone).map(|entry| entry.container.id.clone()).collect();
    vanished.iter().for_each(|id| ledger.retire(id, VANISHED));
    take_census(ledger, claimants, runtime, kernel);
}

fn claimants(ledger: &Ledger) -> Vec<Id> {
    ledger.ids(Entry::wants_cpus)
}

/// With the cgroupfs driver, CRI-O keeps an exited container's cgroup until the container is removed.
fn take_census(ledger: &mut Ledger, whom: impl FnOnce(&Ledger) -> Vec<Id>, runtime: Runtime, kernel: &mut dyn Cgroups) {
    if !runtime.is_crio {
        return;
    }
    for id in &whom(ledger) {
        let entry = ledger.get(id).filter(|entry| entry.delivery.seen || entry.delivery.populated);
        let cgroup = entry.and_then(|entry| entry.container.cgroup.as_ref());
        if let Some(populated) = cgroup.and_then(|cgroup| kernel.is_populated(cgroup)) {
            ledger.observe_population(id, populated);
        }
    }
}
