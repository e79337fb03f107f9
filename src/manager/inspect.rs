//! Reading the cgroups into the ledger, which is how lost updates and lost events come to light.

use super::{Fault, Kernel, Manager};
use crate::ledger::{Entry, Id, Phase};
use crate::topology::CpuSet;

const VANISHED: &str = "exited: its cgroup is gone";

impl Manager {
    pub(super) fn look_at(&mut self, id: &Id, kernel: &mut dyn Kernel) {
        self.look(id, &self.ledger.shared(), kernel);
    }

    /// Reads every cgroup, and ends the containers that it shows to have exited.
    pub(super) fn look_at_all(&mut self, kernel: &mut dyn Kernel) {
        self.read_all(kernel).iter().for_each(|id| self.ledger.retire(id, VANISHED));
        self.drop_deserted(kernel);
    }

    /// Returns the containers whose cgroup is gone.
    pub(super) fn read_all(&mut self, kernel: &mut dyn Kernel) -> Vec<Id> {
        self.write_trouble = None;
        let shared = self.ledger.shared();
        let ids: Vec<Id> = self.ledger.entries().map(|entry| entry.container.id.clone()).collect();
        ids.into_iter().filter(|id| !self.look(id, &shared, kernel)).collect()
    }

    /// Reads one container's cgroup into the ledger. Returns false if it was there once and is gone.
    fn look(&mut self, id: &Id, shared: &CpuSet, kernel: &mut dyn Kernel) -> bool {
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
            Err(fault) => fault != Fault::Missing || !entry.delivery.seen,
        }
    }

    /// A stop event can be late, and must not make a request fail or fall back.
    pub(super) fn drop_vanished_grants(&mut self, kernel: &mut dyn Kernel) {
        let holders = self.ledger.entries().filter(|entry| entry.delivery.seen && entry.settled_grant().is_some());
        let is_gone = |entry: &&Entry| entry.container.cgroup.as_ref().is_some_and(|cgroup| !kernel.exists(cgroup));
        let vanished: Vec<Id> = holders.filter(is_gone).map(|entry| entry.container.id.clone()).collect();
        vanished.iter().for_each(|id| self.ledger.retire(id, VANISHED));
        self.drop_deserted(kernel);
    }

    /// With the cgroupfs driver, CRI-O keeps an exited container's cgroup until the container is removed.
    fn drop_deserted(&mut self, kernel: &mut dyn Kernel) {
        if !self.runtime.is_crio {
            return;
        }
        let census = |entry: &Entry| {
            let cgroup = entry.container.cgroup.as_ref().filter(|_| entry.delivery.seen && entry.wants_cpus())?;
            Some((entry.container.id.clone(), kernel.is_populated(cgroup)?))
        };
        for (id, populated) in self.ledger.entries().filter_map(census).collect::<Vec<_>>() {
            self.ledger.observe_population(&id, populated);
        }
    }
}
