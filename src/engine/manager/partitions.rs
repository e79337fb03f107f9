//! Which cgroups should be cpuset partitions, and when.

use super::{Cgroups, Manager, Partition};
use crate::engine::ledger::{Entry, Mode};
use crate::engine::model::policy::Partitions;

impl Manager {
    /// Without `grow`, partitions only give CPUs up: that must come before anyone else gets those CPUs,
    /// and growing must come after the others have left.
    pub(super) fn enforce_partitions(&mut self, grow: bool, recheck: bool, kernel: &mut dyn Cgroups) {
        let kind = self.ledger.policy().partitions;
        // On standby any partitions are another manager's, once corepin's own are gone.
        let kind = if self.ledger.mode() == Mode::Active { kind } else { Partitions::None };
        // Before the first Synchronize, an empty ledger does not mean that nobody is pinned.
        let Some(root) =
            self.pods_root.clone().filter(|_| self.synchronized && (self.partitioned || kind != Partitions::None))
        else {
            return;
        };
        let holders = self.ledger.entries().filter(|entry| kind != Partitions::None && entry.delivery.seen);
        let partition = |entry: &Entry| {
            let cpus = entry.settled_grant()?.cpus.clone();
            // The kernel lets isolcpus into no other kind.
            let isolated = kind == Partitions::Isolated || cpus.intersects(&self.ledger.topology().isolated);
            Some(Partition { cgroup: entry.container.cgroup.clone()?, cpus, isolated })
        };
        let mut plan: Vec<Partition> = holders.filter_map(partition).collect();
        plan.sort();
        if let Some(made) = self.partitions.as_ref().filter(|_| !grow) {
            plan.retain_mut(|partition| {
                let index = made.binary_search_by(|other| other.cgroup.cmp(&partition.cgroup));
                partition.cpus = index.map(|index| &made[index].cpus & &partition.cpus).unwrap_or_default();
                !partition.cpus.is_empty()
            });
        }
        if recheck || self.partitions.as_ref() != Some(&plan) {
            let recheck = recheck || self.partitions.is_none();
            let outcome = kernel.partition(&root, &plan, recheck);
            self.partitioned = kind != Partitions::None || outcome.is_err();
            // Only a full pass can show that an earlier failure is over.
            let before = self.partition_trouble.take().filter(|_| !recheck && self.partitioned);
            self.partition_trouble = outcome.err().or(before);
            self.partitions = Some(plan);
        }
    }
}
