//! What is known of a container's cgroup.

use super::known::KnownValues;
use crate::engine::model::{Change, CpuSet, Target};

/// What has been seen of a container's cgroup. This says what counts as a sign that the container has exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// The cgroup may not be made yet, or be out of reach inside a virtual machine. Its absence says nothing.
    NotSeen,
    /// If the cgroup goes, the container has exited.
    Seen,
    /// The cgroup had processes, so if it is empty, the container has exited.
    Populated,
}

/// A cpuset that was found to be wrong. It is reported once it has been put right, and not before.
#[derive(Clone, Debug)]
pub(super) struct Drift {
    pub found: CpuSet,
    pub cause: DriftCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DriftCause {
    LostUpdate,
    SomethingElse,
    /// At a Synchronize the cgroup differed from the runtime's report.
    DiffersFromReport,
}

/// How a container's cpuset changes. Changes are made in this order, so that containers leave a CPU before another
/// arrives on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Direction {
    Loses,
    Both,
    Gains,
}

#[derive(Debug)]
pub(super) struct CgroupState {
    /// Without what is `borrowed`.
    pub values: KnownValues,
    /// The borrowed CPUs that the cgroup may have.
    pub borrowed: CpuSet,
    pub presence: Presence,
    pub drift: Option<Drift>,
    /// Why the last write failed.
    pub write_error: Option<String>,
}

impl CgroupState {
    pub fn new(values: KnownValues) -> Self {
        Self { values, borrowed: CpuSet::new(), presence: Presence::NotSeen, drift: None, write_error: None }
    }

    pub fn saw(&mut self, presence: Presence) {
        self.presence = self.presence.max(presence);
    }

    pub fn is_writable(&self) -> bool {
        self.presence >= Presence::Seen && self.write_error.is_none()
    }

    /// Takes in the cpuset that was `found`, and returns it without the borrowed CPUs.
    pub fn found_cpus(&mut self, found: &CpuSet, target: Option<&Target>) -> CpuSet {
        self.borrowed = &self.borrowed & found;
        let own = target.map_or(found, |target| &target.cpus);
        let found = (found - &(&self.borrowed - own)).non_empty().unwrap_or_else(|| found.clone());
        self.saw(Presence::Seen);
        self.values.cpus = Some(found.clone());
        found
    }

    pub fn direction(&self, target: Option<&Target>) -> Direction {
        match target {
            Some(target) if self.values.includes(&target.cpus) => Direction::Loses,
            Some(target) if self.values.is_within(&target.cpus) => Direction::Gains,
            _ => Direction::Both,
        }
    }

    /// If borrowed CPUs have to go back: the container's own CPUs, and the borrowed ones that it keeps.
    pub fn due_recall(&self, target: Option<&Target>) -> Option<(CpuSet, CpuSet)> {
        let none = CpuSet::new();
        let may_keep = target.map_or(&none, |target| &target.borrowed);
        if self.borrowed.is_subset(may_keep) {
            return None;
        }
        // Any change of its own CPUs goes the usual way afterwards.
        let own = match (&self.values.cpus, target) {
            (Some(has), Some(target)) => (has & &target.cpus).non_empty().unwrap_or_else(|| target.cpus.clone()),
            (None, Some(target)) => target.cpus.clone(),
            (has, None) => has.clone()?,
        };
        Some((own, &self.borrowed & may_keep))
    }

    pub fn wrote(&mut self, change: &Change) {
        self.values.apply(change);
        if change.cpus.is_some() {
            self.borrowed = CpuSet::new();
        }
    }

    pub fn wrote_loan(&mut self, own: CpuSet, borrowed: CpuSet) {
        // If this write took some of the container's own CPUs away, systemd still has them. The usual write follows.
        self.values.cpus = self.values.cpus.take().filter(|had| *had == own);
        self.borrowed = borrowed;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::{QuotaTarget, set};

    #[test]
    fn borrowed_cpus_are_no_drift_and_go_back_before_any_other_change() {
        let target = |cpus, borrowed| Target {
            cpus: set(cpus),
            borrowed: set(borrowed),
            mems: None,
            quota: QuotaTarget::Untouched,
        };
        let mut cgroup = CgroupState::new(KnownValues { cpus: Some(set("0-3")), ..KnownValues::default() });
        cgroup.wrote_loan(set("0-3"), set("4-7"));
        assert_eq!(cgroup.found_cpus(&set("0-7"), Some(&target("0-3", "4-7"))), set("0-3"));
        assert_eq!(cgroup.due_recall(Some(&target("0-3", "4-7"))), None);
        assert_eq!(cgroup.due_recall(Some(&target("0-1,8", "6-7"))), Some((set("0-1"), set("6-7"))));
    }
}
