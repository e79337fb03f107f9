//! One container's way to its target. This weighs its cgroup, the runtime's record and what is in flight together.

use super::cgroup::{CgroupState, Drift, DriftCause, Presence};
use super::in_flight::{InFlight, LastUpdate};
use super::known::{KnownValues, same_cpus};
use super::record::RecordState;
use super::{MovedBy, workload_cgroup};
use crate::engine::model::{
    CgroupPath, Change, Container, ContainerId, CpuSet, Isolation, Kind, Notice, Phase, QuotaTarget, Resources,
    Subject, Target, Time,
};

#[derive(Debug)]
pub(super) struct ContainerState {
    pub id: ContainerId,
    pub subject: Subject,
    pub moved_by: MovedBy,
    pub path: Option<CgroupPath>,
    pub is_in_detected_sandbox: bool,
    pub may_swap: bool,
    /// `None` until the first pass, and while corepin stands by.
    pub target: Option<Target>,
    pub phase: Phase,
    pub cgroup: CgroupState,
    pub record: RecordState,
    pub in_flight: InFlight,
}

impl ContainerState {
    pub fn new(container: &Container, phase: Phase) -> Self {
        Self {
            id: container.id.clone(),
            subject: container.subject(),
            moved_by: MovedBy::of(container),
            path: workload_cgroup(container).cloned(),
            is_in_detected_sandbox: container.pod.isolation == Isolation::Detected,
            may_swap: container.resources.may_swap,
            target: None,
            phase,
            cgroup: CgroupState::new(KnownValues::reported(&container.resources)),
            record: RecordState::new(KnownValues::reported(&container.resources)),
            in_flight: InFlight::default(),
        }
    }

    /// Whether the container runs, and the runtime is doing nothing to it.
    pub fn is_steady(&self) -> bool {
        self.phase == Phase::Running && !self.in_flight.is_resizing
    }

    /// Whether only the runtime can move the container, because its cgroup cannot be found or written.
    pub fn needs_runtime(&self) -> bool {
        self.moved_by == MovedBy::UpdatesOnly
            || self.cgroup.write_error.is_some()
            || (self.phase == Phase::Running && self.cgroup.presence == Presence::NotSeen)
    }

    pub fn set_target(&mut self, target: Option<&Target>) {
        // A cgroup that differs from the report is normal after direct writes. It is drift only if the report
        // was right, and the container could run where it should not.
        if let Some(Drift { found, cause: DriftCause::DiffersFromReport }) = &self.cgroup.drift
            && self.target.is_none()
        {
            let report_was_right = |target: &Target| self.record.values.cpus.as_ref() == Some(&target.cpus);
            let was_too_wide = |target: &Target| found.is_empty() || !found.is_subset(&target.cpus);
            if !target.is_some_and(|target| report_was_right(target) && was_too_wide(target)) {
                self.cgroup.drift = None;
            }
        }
        self.target = target.cloned();
    }

    // What the runtime's events say.

    pub fn begin_resize(&mut self, asked: &Resources, keep_quota_on_record: bool, now: Time) {
        self.in_flight.is_resizing = true;
        self.in_flight.resize_update = None;
        self.record.begin_resize(asked, keep_quota_on_record, now);
        if asked.quota.is_some() {
            self.cgroup.values.unlimited = Some(false);
        }
    }

    /// The container has started or been resized, so updates reach it again. The runtime has `reported` on record.
    pub fn recheck_lost_update(&mut self, reported: &Resources) {
        if self.in_flight.is_resizing || !self.in_flight.may_have_lost_update() {
            return;
        }
        self.record.values = KnownValues::reported(reported);
        // containerd puts an update on record even if it never reached the cgroup or systemd, so it is sent again.
        if self.in_flight.last_update == LastUpdate::Lost || self.cgroup.presence == Presence::NotSeen {
            self.record.values.cpus = None;
        }
        self.in_flight.last_update = LastUpdate::Settled;
    }

    /// What was sent may or may not have been applied, so everything is sent or written again.
    pub fn forget_values(&mut self) {
        self.record.values = KnownValues::default();
        self.cgroup.values = KnownValues::default();
        self.in_flight.last_update = LastUpdate::Settled;
    }

    // What the cgroup says.

    pub fn found_at_synchronize(&mut self, cpus: &CpuSet, unlimited: Option<bool>) {
        self.cgroup.found_cpus(cpus, None);
        self.cgroup.values.unlimited = unlimited.or(self.cgroup.values.unlimited);
        if self.record.values.cpus.as_ref().is_some_and(|reported| !reported.is_empty() && reported != cpus) {
            // The cgroup was written directly, and systemd may not have heard of it. Writing it again tells systemd.
            self.cgroup.values.cpus = None;
            self.cgroup.drift = Some(Drift { found: cpus.clone(), cause: DriftCause::DiffersFromReport });
        }
    }

    /// `runtime_is_busy` while the runtime may still be applying updates.
    pub fn found_cpus(&mut self, found: &CpuSet, machine: &CpuSet, runtime_is_busy: bool) {
        // Nothing that the runtime reports of the container says what its pod's cgroup holds.
        let is_first_look_at_pod = self.moved_by == MovedBy::PodCgroupOnly && self.cgroup.presence == Presence::NotSeen;
        let was_believed_right = self.cgroup_has_right_cpus(machine) && !is_first_look_at_pod;
        let found = self.cgroup.found_cpus(found, self.target.as_ref());
        let last_update = self.in_flight.last_update;
        let is_surprise = !self.cgroup_has_right_cpus(machine)
            && !self.in_flight.may_still_arrive(runtime_is_busy)
            && (was_believed_right || last_update == LastUpdate::MayBeLost);
        if is_surprise {
            // Whatever has undone its CPUs may have undone its memory nodes, which are not read.
            self.cgroup.values.mems = None;
            // If the cgroup has what was sent last, that update did arrive, after a newer write.
            if last_update == LastUpdate::Sent && self.record.values.cpus.as_ref() != Some(&found) {
                self.record.values.cpus = None;
            }
            let cause =
                if last_update == LastUpdate::Settled { DriftCause::SomethingElse } else { DriftCause::LostUpdate };
            self.cgroup.drift = Some(Drift { found, cause });
        }
        self.in_flight.cgroup_was_read(is_surprise, runtime_is_busy);
        // Whatever the cgroup holds now, the runtime or systemd may apply the resize's cpuset next.
        if self.in_flight.is_resizing
            && let Some(update) = &self.in_flight.resize_update
        {
            self.cgroup.values.may_get(update);
        }
    }

    /// Takes in whether the cgroup is without a quota. Returns true if a quota that was removed has come back.
    pub fn found_quota(&mut self, unlimited: bool, runtime_is_busy: bool) -> bool {
        if self.in_flight.is_resizing {
            // The runtime is about to write the quota.
            return false;
        }
        let should_be_unlimited = matches!(self.target, Some(Target { quota: QuotaTarget::Unlimited { .. }, .. }));
        let came_back = should_be_unlimited && !unlimited && self.cgroup.values.unlimited == Some(true);
        self.cgroup.values.unlimited = Some(unlimited);
        came_back && !self.in_flight.may_miss_resize && !runtime_is_busy && self.cgroup.write_error.is_none()
    }

    /// Call it when the cgroup has been read or written. If the cgroup is right now, any failure is over, and any
    /// drift has been repaired.
    pub fn take_repair(&mut self, machine: &CpuSet) -> Option<Notice> {
        if self.in_flight.is_resizing || self.due_write(machine).is_some() {
            return None;
        }
        self.cgroup.write_error = None;
        let Drift { found, cause } = self.cgroup.drift.take()?;
        // If the target has become what was found, nothing had to be repaired.
        let wanted = &self.target.as_ref().filter(|target| target.cpus != found)?.cpus;
        let found = if found.is_empty() { "all CPUs".to_owned() } else { format!("CPUs {found}") };
        let cause = match cause {
            DriftCause::LostUpdate => ": the runtime lost an update",
            DriftCause::SomethingElse => ": something else changed it",
            DriftCause::DiffersFromReport => "",
        };
        let message = format!("its cgroup had {found} instead of {wanted}{cause}");
        Some(Notice::about(self.subject.clone(), Kind::Repaired, message))
    }

    fn cgroup_has_right_cpus(&self, machine: &CpuSet) -> bool {
        let Some(target) = &self.target else { return true };
        // In a resize it is the runtime that adds CPUs, after it has moved the neighbours. Until then fewer will do.
        let runtime_adds_cpus = self.in_flight.is_resizing && self.moved_by != MovedBy::PodCgroupOnly;
        (runtime_adds_cpus && self.cgroup.values.is_within(&target.cpus))
            || self.cgroup.values.cpus.as_ref().is_some_and(|has| same_cpus(has, &target.cpus, machine))
    }

    // What is due.

    pub fn due_write(&self, machine: &CpuSet) -> Option<Change> {
        if self.cgroup.presence == Presence::NotSeen {
            return None;
        }
        let mut change = self.cgroup.values.gap(&self.id, self.target.as_ref()?, machine);
        if self.cgroup_has_right_cpus(machine) {
            change.cpus = None;
        }
        // A quota in the cgroup may be the only trace of a new limit, which removing the quota would lose.
        let removes_quota = change.quota.is_some_and(|quota| quota.micros.is_none());
        if self.in_flight.is_resizing || (removes_quota && self.in_flight.may_miss_resize) {
            change.quota = None;
        }
        (!change.is_empty()).then_some(change)
    }

    /// If the container may borrow more than it has: its own CPUs, and all that it may borrow.
    pub fn due_loan(&self, machine: &CpuSet) -> Option<(CpuSet, CpuSet)> {
        let target = self.target.as_ref().filter(|target| !target.borrowed.is_subset(&self.cgroup.borrowed))?;
        // Nothing is lent that could not be taken back at once.
        let is_settled =
            self.is_steady() && !self.in_flight.may_have_lost_update() && self.cgroup_has_right_cpus(machine);
        (is_settled && !self.needs_runtime()).then(|| (target.cpus.clone(), target.borrowed.clone()))
    }

    /// The update that would put the record right, in a reply that is about another container.
    pub fn due_update(&self, machine: &CpuSet, now: Time) -> Option<Change> {
        let target = self.target.as_ref().filter(|_| self.moved_by.takes_updates())?;
        if !self.in_flight.is_resizing {
            return self.record.due_update(&self.id, target, machine, now);
        }
        // An update would have containerd write its old record over the resize. Only a new cpuset cannot wait.
        let change = Change { quota: None, ..self.record.values.gap(&self.id, target, machine) };
        change.cpus.is_some().then_some(change)
    }

    /// The update for the reply to the container's own resize. The runtime lays it over kubelet's request.
    pub fn due_resize_update(&self, record_matters: bool, machine: &CpuSet, now: Time) -> Option<Change> {
        let target = self.target.as_ref().filter(|_| self.moved_by != MovedBy::PodCgroupOnly)?;
        let mut change = self.cgroup.values.gap(&self.id, target, machine);
        if record_matters {
            change = change.or(self.record.values.gap(&self.id, target, machine));
        }
        if self.record.keeps_quota(now) {
            change.quota = None;
        }
        (!change.is_empty()).then_some(change)
    }

    /// Whether an earlier `update` still agrees with the target.
    pub fn still_wants(&self, update: &Change, machine: &CpuSet) -> bool {
        let mut after = self.record.values.clone();
        after.apply(update);
        self.target.as_ref().is_none_or(|target| after.gap(&self.id, target, machine).is_empty())
    }

    // What was done.

    /// Everything that the container should be created with.
    pub fn take_adjustment(&mut self, machine: &CpuSet) -> Option<Change> {
        let change = KnownValues::default().gap(&self.id, self.target.as_ref()?, machine);
        self.record.values.apply(&change);
        self.cgroup.values.apply(&change);
        Some(change)
    }

    pub fn write_failed(&mut self, change: &Change, why: String) {
        self.cgroup.write_error = Some(why);
        self.record.must_send(change);
    }

    pub fn sent(&mut self, update: &Change) {
        self.record.values.apply(update);
        if self.is_steady() {
            self.cgroup.values.apply(update);
            self.in_flight.last_update = LastUpdate::Sent;
            return;
        }
        if self.in_flight.is_resizing {
            self.cgroup.values.may_get(update);
        }
        self.in_flight.sent(false);
    }

    /// The runtime applies this update last, or not at all.
    pub fn sent_with_own_resize(&mut self, update: &Change) {
        self.record.values.apply(update);
        self.cgroup.values.may_get(update);
        self.in_flight.resize_update = Some(update.clone());
        self.in_flight.sent(true);
    }
}
