//! What is known of the runtime's record of a container.

use std::time::Duration;

use super::known::KnownValues;
use crate::engine::model::{Change, ContainerId, CpuSet, Resources, Target, Time};

/// Long enough for kubelet to copy a new limit from the runtime's record into the pod's status.
const QUOTA_STAYS_FOR: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct RecordState {
    pub values: KnownValues,
    /// Until then the record may keep a quota that the cgroup has lost.
    quota_stays_until: Time,
}

impl RecordState {
    pub fn new(values: KnownValues) -> Self {
        Self { values, quota_stays_until: Time::ZERO }
    }

    /// kubelet's request is about to overwrite the record. With `keep_quota`, corepin leaves the quota in it alone for
    /// a while, because kubelet shows that one in the pod's status.
    pub fn begin_resize(&mut self, asked: &Resources, keep_quota: bool, now: Time) {
        if !asked.cpus.is_empty() {
            self.values.cpus = Some(asked.cpus.clone());
        }
        if asked.quota.is_some() {
            self.values.unlimited = Some(false);
        }
        self.quota_stays_until = if keep_quota { now + QUOTA_STAYS_FOR } else { Time::ZERO };
    }

    pub fn keeps_quota(&self, now: Time) -> bool {
        now < self.quota_stays_until
    }

    /// The update that would put the record right.
    pub fn due_update(&self, id: &ContainerId, target: &Target, machine: &CpuSet, now: Time) -> Option<Change> {
        let change = self.values.gap(id, target, machine);
        let is_only_quota = change.cpus.is_none() && change.mems.is_none();
        if change.is_empty() || (is_only_quota && self.keeps_quota(now)) {
            return None;
        }
        // Every update has the cpuset, because containerd writes the record's, and the record may have missed one.
        Some(Change { cpus: Some(target.cpus.clone()), ..change })
    }

    /// Whether the record, without `update`, would put the container back on CPUs that it has lost, or undo more than
    /// its cpuset.
    pub fn is_harmful_without(&self, update: &Change) -> bool {
        let is_too_wide = update.cpus.as_ref().is_some_and(|cpus| !self.values.is_within(cpus));
        is_too_wide || update.mems.is_some() || update.quota.is_some()
    }

    /// The runtime has to make this change, even if the record seems to have it.
    pub fn must_send(&mut self, change: &Change) {
        if change.cpus.is_some() || change.mems.is_some() {
            self.values.cpus = None;
        }
        if change.quota.is_some() {
            self.values.unlimited = None;
            self.quota_stays_until = Time::ZERO;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::{QuotaTarget, set};

    #[test]
    fn a_new_limit_stays_on_record_for_a_minute_unless_the_cpuset_has_to_change() {
        let asked = Resources { cpus: set("2-3"), quota: Some(200_000), ..Resources::default() };
        let mut record = RecordState::new(KnownValues::default());
        record.begin_resize(&asked, true, Time::ZERO);
        let is_due = |cpus, second| {
            let quota = QuotaTarget::Unlimited { period: 100_000 };
            let target = Target { cpus: set(cpus), borrowed: set(""), mems: None, quota };
            record.due_update(&"db".into(), &target, &set("0-7"), Time::from_secs(second)).is_some()
        };
        assert_eq!([is_due("2-3", 59), is_due("2-3", 60), is_due("4-5", 1)], [false, true, true]);
    }
}
