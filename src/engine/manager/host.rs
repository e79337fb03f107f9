//! What does not come from the runtime: hotplug, settings, kubelet, and the passing of time.

use super::enforce::Ride;
use super::{Cgroups, Manager};
use crate::engine::ledger::{Mode, Reservation};
use crate::engine::model::policy::Policy;
use crate::engine::model::{CgroupPath, Container, CpuSet, Kind, Notice, Time, Topology};

impl Manager {
    pub(super) fn find_pods_root(&mut self, container: &Container, kernel: &mut dyn Cgroups) {
        let root = container.pod.cgroup.as_ref().and_then(CgroupPath::pod_class).map(|(_, root)| root);
        if root.is_some() && root != self.pods_root {
            self.pods_root = root;
            self.read_machine(None, kernel);
        }
    }

    fn read_machine(&mut self, topology: Option<Topology>, kernel: &mut dyn Cgroups) {
        let before = self.ledger.machine().clone();
        let limit = self.pods_root.as_ref().and_then(|root| kernel.cpus(root).ok()).and_then(CpuSet::non_empty);
        self.ledger.set_machine(topology, limit.as_ref());
        let managing = self.ledger.mode() != Mode::Standby;
        if let Some(root) = self.pods_root.as_ref().filter(|_| managing && !self.ledger.machine().is_subset(&before)) {
            kernel.widen_pods(root, self.ledger.machine());
        }
    }

    /// CPUs went offline or came online.
    pub fn set_topology(&mut self, now: Time, topology: Topology, kernel: &mut dyn Cgroups) {
        self.advance(now);
        self.read_machine(Some(topology), kernel);
        self.look_at_all(kernel);
        self.enforce_now(kernel);
    }

    /// Applies `policy` wholly or not at all.
    pub fn set_policy(&mut self, now: Time, policy: Policy, kernel: &mut dyn Cgroups) -> Result<(), String> {
        self.advance(now);
        if self.ledger.policy().reserved != policy.reserved {
            // Grants may move, and must not land where a neighbour still is.
            self.look_at_all(kernel);
        }
        let outcome = self.ledger.set_policy(policy);
        self.enforce_now(kernel);
        outcome
    }

    /// What kubelet's files say: its reservation, and whether its policy is `static`, if there is a kubelet.
    pub fn set_kubelet(
        &mut self,
        now: Time,
        reservation: Option<Reservation>,
        is_static: Option<bool>,
        kernel: &mut dyn Cgroups,
    ) {
        self.advance(now);
        self.under_kubelet = is_static.is_some();
        self.ledger.set_inferred_reservation(reservation);
        match (self.ledger.mode(), is_static == Some(true)) {
            (Mode::Active | Mode::Released, true) => {
                self.ledger.withdraw(Mode::Standby);
                self.enforce_partitions(true, true, kernel);
            }
            (Mode::Standby, false) => {
                self.ledger.activate();
                self.ledger
                    .announce(Notice::node(Kind::TookOver, "kubelet's policy is none; corepin manages the CPUs"));
                if self.synchronized {
                    self.synchronize(self.ledger.as_found(), kernel);
                }
            }
            _ => {}
        }
        self.enforce_now(kernel);
    }

    /// Gives every container all CPUs and its quota back, and pins nothing from here on.
    pub fn unpin_all(&mut self, now: Time, kernel: &mut dyn Cgroups) {
        self.advance(now);
        if self.ledger.mode() != Mode::Standby {
            self.ledger.withdraw(Mode::Released);
            self.partitioned = true;
            self.enforce_now(kernel);
        }
    }

    /// When `tick` has work to do.
    pub fn next_deadline(&self) -> Option<Time> {
        self.synchronized.then(|| self.next_audit.max(self.busy_until))
    }

    pub fn tick(&mut self, now: Time, kernel: &mut dyn Cgroups) {
        self.advance(now);
        if self.next_deadline().is_some_and(|deadline| now >= deadline) {
            self.audit(kernel);
        }
    }

    /// Compares every cgroup with the ledger and repairs it, and ends what has expired.
    pub(super) fn audit(&mut self, kernel: &mut dyn Cgroups) {
        self.next_audit = self.now + self.audit_interval;
        self.read_machine(None, kernel);
        for id in self.ledger.overdue_resizes() {
            self.resolve_resize(&id, None, kernel);
        }
        self.ledger.expire();
        self.look_at_all(kernel);
        self.enforce(Ride::None, kernel);
        self.enforce_partitions(true, true, kernel);
        self.review_pod_quotas(None, kernel);
    }

    /// What is wrong on the node right now.
    pub fn troubles(&self, kernel: &dyn Cgroups) -> Vec<Notice> {
        match self.ledger.mode() {
            Mode::Standby => {
                let message = "kubelet's CPU manager policy is static, so corepin changes nothing; set cpuManagerPolicy to \
                               none, delete cpu_manager_state and restart kubelet";
                return vec![Notice::node(Kind::Standby, message)];
            }
            Mode::Released => {
                return vec![Notice::node(
                    Kind::Unpinned,
                    "unpin-all was run; nothing is pinned until corepin restarts",
                )];
            }
            Mode::Active => {}
        }
        let mut troubles = self.ledger.pool_troubles();
        if let Some(why) = kernel.obstacle().or(self.write_trouble.as_deref()) {
            let message =
                format!("{why}; containers are moved only by updates, and a lost update waits for the next reply");
            troubles.push(Notice::node(Kind::CgroupsUnavailable, message));
        }
        if let Some(why) = &self.partition_trouble {
            troubles.push(Notice::node(Kind::PartitionsUnavailable, format!("{why}; carrying on without")));
        }
        troubles
    }
}
