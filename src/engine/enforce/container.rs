//! One container's way to its target: what its cgroup and the runtime's record hold, and what is due for each.

use std::time::Duration;

use super::known::{Known, same_cpus};
use super::{Reach, workload_cgroup};
use crate::engine::model::{
    CgroupPath, Change, Container, CpuSet, Id, Isolation, Kind, Notice, Phase, QuotaTarget, Resources, Subject, Target,
    Time,
};

/// Long enough for kubelet to copy a new limit from the runtime's record into the pod's status.
const QUOTA_STAYS_ON_RECORD_FOR: Duration = Duration::from_secs(60);

/// What has been seen of a container's cgroup. This says what counts as a sign that the container has exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// It may not be made yet, or be out of reach inside a virtual machine. Its absence says nothing.
    NotSeen,
    /// If it goes, the container has exited.
    Seen,
    /// It had processes, so if it is empty, the container has exited.
    Populated,
}

/// How a container's cpuset changes. Changes are made in this order, so that containers leave a CPU before another
/// arrives on it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Direction {
    Loses,
    Both,
    Gains,
}

/// What became of the last update. The runtime reports success even for one that it has lost.
#[derive(Clone, Copy, Debug, PartialEq)]
enum LastUpdate {
    /// There was none, or the cgroup has been read since.
    Settled,
    /// It went to a running container, which normally works.
    Sent,
    /// It went to a container that was being created, started or resized, which is when runtimes lose them.
    InDoubt,
    /// It was in doubt, and the cgroup was found without it.
    Lost,
}

/// A cpuset that was found to be wrong. It is reported once it has been put right, and not before.
#[derive(Clone, Debug)]
struct Drift {
    found: CpuSet,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    LostUpdate,
    SomethingElse,
    /// At a Synchronize the cgroup differed from the runtime's report.
    DiffersFromReport,
}

#[derive(Debug)]
pub(super) struct Tracked {
    id: Id,
    subject: Subject,
    reach: Reach,
    is_in_detected_sandbox: bool,
    may_swap: bool,
    path: Option<CgroupPath>,
    /// `None` until the ledger has decided, and while corepin stands by.
    target: Option<Target>,
    phase: Phase,
    /// The runtime is applying kubelet's new resources.
    is_resizing: bool,
    /// corepin has lost the runtime, so it would not hear of a resize. A Synchronize replaces the whole `Tracked`.
    may_miss_resize: bool,
    record: Known,
    /// Without what is `borrowed`.
    cgroup: Known,
    /// The borrowed CPUs that its cgroup may have.
    borrowed: CpuSet,
    presence: Presence,
    last_update: LastUpdate,
    drift: Option<Drift>,
    /// Why the last write to its cgroup failed.
    write_error: Option<String>,
    /// Until then the record may keep a quota that the cgroup has lost.
    quota_on_record_until: Time,
}

impl Tracked {
    pub fn new(container: &Container, phase: Phase) -> Self {
        Self {
            id: container.id.clone(),
            subject: container.subject(),
            reach: Reach::of(container),
            is_in_detected_sandbox: container.pod.isolation == Isolation::Detected,
            may_swap: container.resources.may_swap,
            path: workload_cgroup(container).cloned(),
            target: None,
            phase,
            is_resizing: false,
            may_miss_resize: false,
            record: Known::reported(&container.resources),
            cgroup: Known::reported(&container.resources),
            borrowed: CpuSet::new(),
            presence: Presence::NotSeen,
            last_update: LastUpdate::Settled,
            drift: None,
            write_error: None,
            quota_on_record_until: Time::ZERO,
        }
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    pub fn reach(&self) -> Reach {
        self.reach
    }

    pub fn is_in_detected_sandbox(&self) -> bool {
        self.is_in_detected_sandbox
    }

    pub fn may_swap(&self) -> bool {
        self.may_swap
    }

    pub fn path(&self) -> Option<&CgroupPath> {
        self.path.as_ref()
    }

    pub fn target(&self) -> Option<&Target> {
        self.target.as_ref()
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn presence(&self) -> Presence {
        self.presence
    }

    pub fn write_error(&self) -> Option<&str> {
        self.write_error.as_deref()
    }

    /// Whether it runs, and the runtime is doing nothing to it.
    pub fn is_steady(&self) -> bool {
        self.phase == Phase::Running && !self.is_resizing
    }

    /// Whether only the runtime can move it, because its cgroup cannot be found or written.
    pub fn needs_runtime(&self) -> bool {
        self.reach == Reach::UpdatesOnly
            || self.write_error.is_some()
            || (self.phase == Phase::Running && self.presence == Presence::NotSeen)
    }

    /// Before the start event a cgroup may be half made, and no workload runs in it.
    pub fn is_readable(&self) -> bool {
        self.phase >= Phase::Starting || self.presence >= Presence::Seen
    }

    pub fn manages_quota(&self) -> bool {
        self.target.as_ref().is_some_and(|target| target.quota != QuotaTarget::Untouched)
    }

    pub fn set_target(&mut self, target: Option<&Target>) {
        // A cgroup that differs from the report is normal after direct writes. It is drift only if the report
        // was right, and the container could run where it should not.
        if let Some(Drift { found, cause: Cause::DiffersFromReport }) = &self.drift
            && self.target.is_none()
        {
            let report_was_right = |target: &Target| self.record.cpus.as_ref() == Some(&target.cpus);
            let was_too_wide = |target: &Target| found.is_empty() || !found.is_subset(&target.cpus);
            if !target.is_some_and(|target| report_was_right(target) && was_too_wide(target)) {
                self.drift = None;
            }
        }
        self.target = target.cloned();
    }

    // What the runtime's events say.

    pub fn advance(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
    }

    /// kubelet's request is about to overwrite the record and the cgroup. With `keep_quota_on_record`, the quota
    /// in it is taken from the cgroup alone for a while, because kubelet shows the record's in the pod's status.
    pub fn begin_resize(&mut self, asked: &Resources, keep_quota_on_record: bool, now: Time) {
        self.is_resizing = true;
        if !asked.cpus.is_empty() {
            self.record.cpus = Some(asked.cpus.clone());
        }
        if asked.quota.is_some() {
            self.record.unlimited = Some(false);
            self.cgroup.unlimited = Some(false);
        }
        self.quota_on_record_until = if keep_quota_on_record { now + QUOTA_STAYS_ON_RECORD_FOR } else { Time::ZERO };
    }

    pub fn disconnected(&mut self) {
        self.may_miss_resize = true;
    }

    /// Returns whether it was being resized.
    pub fn end_resize(&mut self) -> bool {
        std::mem::take(&mut self.is_resizing)
    }

    /// The container has started or been resized, so updates reach it again. The runtime has `reported` on record.
    pub fn settle_doubt(&mut self, reported: &Resources) {
        if self.is_resizing || !self.is_in_doubt() {
            return;
        }
        self.record = Known::reported(reported);
        // containerd puts an update on record even if it never reached the cgroup or systemd, so it is sent again.
        if self.last_update == LastUpdate::Lost || self.presence == Presence::NotSeen {
            self.record.cpus = None;
        }
        self.last_update = LastUpdate::Settled;
    }

    pub fn set_record(&mut self, reported: &Resources) {
        self.record = Known::reported(reported);
    }

    pub fn is_in_doubt(&self) -> bool {
        matches!(self.last_update, LastUpdate::InDoubt | LastUpdate::Lost)
    }

    /// What was sent may or may not have been applied, so everything is sent or written again.
    pub fn forget_values(&mut self) {
        self.record = Known::default();
        self.cgroup = Known::default();
        self.last_update = LastUpdate::Settled;
    }

    // What its cgroup says.

    pub fn saw_cgroup(&mut self, presence: Presence) {
        self.presence = self.presence.max(presence);
    }

    /// What the cgroup held at a Synchronize.
    pub fn found_at_synchronize(&mut self, cpus: &CpuSet, unlimited: Option<bool>) {
        self.saw_cgroup(Presence::Seen);
        self.cgroup.cpus = Some(cpus.clone());
        self.cgroup.unlimited = unlimited.or(self.cgroup.unlimited);
        if self.record.cpus.as_ref().is_some_and(|reported| !reported.is_empty() && reported != cpus) {
            // The cgroup was written directly, and systemd may not have heard of it. Writing it again tells systemd.
            self.cgroup.cpus = None;
            self.drift = Some(Drift { found: cpus.clone(), cause: Cause::DiffersFromReport });
        }
    }

    /// Takes in the cgroup's cpuset. `runtime_is_busy` while the runtime may still be applying updates.
    pub fn found_cpus(&mut self, found: CpuSet, machine: &CpuSet, runtime_is_busy: bool) {
        self.borrowed = &self.borrowed & &found;
        let own = self.target.as_ref().map_or(&found, |target| &target.cpus);
        let found = (&found - &(&self.borrowed - own)).non_empty().unwrap_or(found);
        // Nothing that the runtime reports of the container says what its pod's cgroup holds.
        let is_first_look_at_pod = self.reach == Reach::PodCgroupOnly && self.presence == Presence::NotSeen;
        self.saw_cgroup(Presence::Seen);
        let was_believed_right = self.cgroup_has_right_cpus(machine) && !is_first_look_at_pod;
        self.cgroup.cpus = Some(found.clone());
        let may_still_arrive = self.last_update == LastUpdate::Sent && runtime_is_busy;
        let is_surprise = !self.cgroup_has_right_cpus(machine)
            && !may_still_arrive
            && (was_believed_right || self.last_update == LastUpdate::InDoubt);

        if is_surprise {
            let cause = if self.last_update == LastUpdate::Settled { Cause::SomethingElse } else { Cause::LostUpdate };
            match self.last_update {
                LastUpdate::InDoubt => self.last_update = LastUpdate::Lost,
                // If the cgroup has what was sent last, that update did arrive, after a newer write.
                LastUpdate::Sent if self.record.cpus.as_ref() != Some(&found) => self.record.cpus = None,
                _ => {}
            }
            self.drift = Some(Drift { found, cause });
        }
        if self.last_update == LastUpdate::Sent && !runtime_is_busy && !self.is_resizing {
            self.last_update = LastUpdate::Settled;
        }
    }

    /// Takes in whether the cgroup is without a quota. Returns true if a quota that was removed has come back.
    pub fn found_quota(&mut self, unlimited: bool, runtime_is_busy: bool) -> bool {
        if self.is_resizing {
            // The runtime is about to write the quota.
            return false;
        }
        let should_be_unlimited = matches!(self.target, Some(Target { quota: QuotaTarget::Unlimited { .. }, .. }));
        let came_back = should_be_unlimited && !unlimited && self.cgroup.unlimited == Some(true);
        self.cgroup.unlimited = Some(unlimited);
        came_back && !self.may_miss_resize && !runtime_is_busy && self.write_error.is_none()
    }

    /// Call it when the cgroup has been read or written. If that shows it to be right, any failure is over, and
    /// any drift has been repaired.
    pub fn take_repair(&mut self, machine: &CpuSet) -> Option<Notice> {
        if self.is_resizing || self.due_write(machine).is_some() {
            return None;
        }
        self.write_error = None;
        let Drift { found, cause } = self.drift.take()?;
        let found = if found.is_empty() { "all CPUs".to_owned() } else { format!("CPUs {found}") };
        let cause = match cause {
            Cause::LostUpdate => ": the runtime lost an update",
            Cause::SomethingElse => ": something else changed it",
            Cause::DiffersFromReport => "",
        };
        let message = format!("its cgroup had {found} instead of {}{cause}", self.target.as_ref()?.cpus);
        Some(Notice::about(self.subject.clone(), Kind::Repaired, message))
    }

    fn cgroup_has_right_cpus(&self, machine: &CpuSet) -> bool {
        let Some(target) = &self.target else { return true };
        // In a resize it is the runtime that adds CPUs, after it has moved the neighbours. Until then fewer will do.
        if self.is_resizing && self.reach != Reach::PodCgroupOnly && self.cgroup.is_within(&target.cpus) {
            return true;
        }
        self.cgroup.cpus.as_ref().is_some_and(|has| same_cpus(has, &target.cpus, machine))
    }

    // What is due.

    pub fn due_write(&self, machine: &CpuSet) -> Option<Change> {
        if self.presence == Presence::NotSeen {
            return None;
        }
        let mut change = self.cgroup.gap(&self.id, self.target.as_ref()?, machine);
        if self.cgroup_has_right_cpus(machine) {
            change.cpus = None;
        }
        // A quota in the cgroup may be the only trace of a new limit, which removing it would lose.
        let removes_quota = change.quota.is_some_and(|quota| quota.micros.is_none());
        if self.is_resizing || (removes_quota && self.may_miss_resize) {
            change.quota = None;
        }
        (!change.is_empty()).then_some(change)
    }

    /// If it has borrowed CPUs that it must give back: the CPUs of its own, and the borrowed ones, that it keeps.
    pub fn due_recall(&self) -> Option<(CpuSet, CpuSet)> {
        let none = CpuSet::new();
        let may_keep = self.target.as_ref().map_or(&none, |target| &target.borrowed);
        if self.borrowed.is_subset(may_keep) {
            return None;
        }
        // Any change of its own CPUs goes the usual way afterwards.
        let own = match (&self.cgroup.cpus, &self.target) {
            (Some(has), Some(target)) => (has & &target.cpus).non_empty().unwrap_or_else(|| target.cpus.clone()),
            (None, Some(target)) => target.cpus.clone(),
            (has, None) => has.clone()?,
        };
        Some((own, &self.borrowed & may_keep))
    }

    /// If it may borrow more than it has: its own CPUs, and all that it may borrow.
    pub fn due_loan(&self, machine: &CpuSet) -> Option<(CpuSet, CpuSet)> {
        let target = self.target.as_ref().filter(|target| !target.borrowed.is_subset(&self.borrowed))?;
        // Nothing is lent that could not be taken back at once.
        let is_settled = self.is_steady() && !self.is_in_doubt() && self.cgroup_has_right_cpus(machine);
        (is_settled && !self.needs_runtime()).then(|| (target.cpus.clone(), target.borrowed.clone()))
    }

    pub fn change_to(&self, cpus: CpuSet) -> Change {
        Change { id: self.id.clone(), cpus: Some(cpus), mems: None, quota: None }
    }

    /// The update that would put the record right, in a reply that is about another container.
    pub fn due_update(&self, machine: &CpuSet, now: Time) -> Option<Change> {
        let target = self.target.as_ref().filter(|_| self.reach.takes_updates())?;
        let mut change = self.record.gap(&self.id, target, machine);
        if self.is_resizing {
            // An update would have containerd write its old record over the resize. Only a new cpuset cannot wait.
            change.quota = None;
            return change.cpus.is_some().then_some(change);
        }
        let only_quota = change.cpus.is_none() && change.mems.is_none();
        if change.is_empty() || (only_quota && now < self.quota_on_record_until) {
            return None;
        }
        // Every update has the cpuset, because containerd writes the record's, and that may have missed one.
        change.cpus = Some(target.cpus.clone());
        Some(change)
    }

    /// The update for the reply to its own resize. The runtime lays it over kubelet's request.
    pub fn due_resize_update(&self, record_matters: bool, machine: &CpuSet, now: Time) -> Option<Change> {
        let target = self.target.as_ref().filter(|_| self.reach != Reach::PodCgroupOnly)?;
        let mut change = self.cgroup.gap(&self.id, target, machine);
        if record_matters {
            change = change.or(self.record.gap(&self.id, target, machine));
        }
        if now < self.quota_on_record_until {
            change.quota = None;
        }
        (!change.is_empty()).then_some(change)
    }

    /// Everything that it should be created with.
    pub fn take_adjustment(&mut self, machine: &CpuSet) -> Option<Change> {
        let change = Known::default().gap(&self.id, self.target.as_ref()?, machine);
        self.record.apply(&change);
        self.cgroup.apply(&change);
        Some(change)
    }

    /// Whether an earlier `update` still agrees with the target.
    pub fn still_wants(&self, update: &Change, machine: &CpuSet) -> bool {
        let mut after = self.record.clone();
        after.apply(update);
        self.target.as_ref().is_none_or(|target| after.gap(&self.id, target, machine).is_empty())
    }

    /// Whether the record would put the container back on CPUs that it has lost, or undo more than its cpuset.
    pub fn record_is_harmful(&self, update: &Change) -> bool {
        let is_too_wide = update.cpus.as_ref().is_some_and(|cpus| !self.record.is_within(cpus));
        is_too_wide || update.mems.is_some() || update.quota.is_some()
    }

    pub fn direction(&self) -> Direction {
        match &self.target {
            Some(target) if self.cgroup.includes(&target.cpus) => Direction::Loses,
            Some(target) if self.cgroup.is_within(&target.cpus) => Direction::Gains,
            _ => Direction::Both,
        }
    }

    // What was done.

    pub fn wrote(&mut self, change: &Change) {
        self.cgroup.apply(change);
        if change.cpus.is_some() {
            self.borrowed = CpuSet::new();
        }
    }

    pub fn wrote_loan(&mut self, own: CpuSet, borrowed: CpuSet) {
        // CPUs of its own that this has taken away are still in systemd's copy, so the usual write has to follow.
        self.cgroup.cpus = self.cgroup.cpus.take().filter(|had| *had == own);
        self.borrowed = borrowed;
    }

    pub fn loan_failed(&mut self, change: &Change, why: String) {
        self.cgroup.cpus = None;
        self.write_failed(change, why);
    }

    /// The runtime has to do it instead, even if its record looks right.
    pub fn write_failed(&mut self, change: &Change, why: String) {
        self.write_error = Some(why);
        if change.cpus.is_some() || change.mems.is_some() {
            self.record.cpus = None;
        }
        if change.quota.is_some() {
            self.record.unlimited = None;
            self.quota_on_record_until = Time::ZERO;
        }
    }

    pub fn sent(&mut self, update: &Change) {
        self.record.apply(update);
        if self.is_steady() {
            self.cgroup.apply(update);
            self.last_update = LastUpdate::Sent;
            return;
        }
        if self.is_resizing {
            self.cgroup.may_get(update);
        }
        if !self.is_in_doubt() {
            self.last_update = LastUpdate::InDoubt;
        }
    }

    /// The runtime applies this update last, or not at all.
    pub fn sent_with_own_resize(&mut self, update: &Change) {
        self.record.apply(update);
        self.cgroup.may_get(update);
        if !self.is_in_doubt() {
            self.last_update = LastUpdate::Sent;
        }
    }
}
