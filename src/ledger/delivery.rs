//! The gap between what a container should have and what the runtime and the kernel are believed to hold.

use std::borrow::Cow;
use std::time::Duration;

use super::{Adjustment, Entry, Id, Ledger, Mode, Phase, Quota, Resources, Time};
use crate::notice::Kind;
use crate::policy::QuotaPolicy;
use crate::topology::{CpuSet, NodeSet};

/// Below ttrpc's 4 MiB for a message. What does not fit is written directly and rides on the next reply.
const REPLY_BYTES: usize = 3 << 20;
/// Long enough for kubelet to copy a new limit into the pod's status.
const QUOTA_SHOWN_FOR: Duration = Duration::from_secs(60);

/// New values for one container. `None` leaves a value alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub id: Id,
    pub cpus: Option<CpuSet>,
    pub mems: Option<NodeSet>,
    pub quota: Option<Quota>,
}

/// `None` is "not known". Empty `cpus` are "all".
#[derive(Clone, Debug, Default)]
struct Belief {
    cpus: Option<CpuSet>,
    mems: Option<NodeSet>,
    quota_off: Option<bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Delivery {
    /// The runtime's record of the container.
    record: Belief,
    cgroup: Belief,
    /// An update was sent, and the cgroup has not been seen to match since.
    unconfirmed: bool,
    /// An update was sent in one of the windows in which runtimes lose them.
    in_doubt: bool,
    /// Send the cpuset again even though the record looks right.
    resend: bool,
    /// Until then, the record may keep a quota that the cgroup has lost.
    quota_shown_until: Time,
    /// corepin has taken its quota away at some time, and so owes it back.
    pub(super) quota_touched: bool,
    /// Its cgroup has been seen, so its absence means that the container is gone.
    pub seen: bool,
    /// Its cgroup has been seen with processes, which under a sandboxing runtime it may never have.
    pub populated: bool,
    /// A write to its cgroup has worked.
    pub written: bool,
    pub write_failed: bool,
}

impl Change {
    pub fn is_empty(&self) -> bool {
        self.cpus.is_none() && self.mems.is_none() && self.quota.is_none()
    }
}

impl Belief {
    fn apply(&mut self, change: &Change) {
        for (held, new) in [(&mut self.cpus, &change.cpus), (&mut self.mems, &change.mems)] {
            if new.is_some() {
                held.clone_from(new);
            }
        }
        self.quota_off = change.quota.map(|quota| quota.micros.is_none()).or(self.quota_off);
    }
}

impl Delivery {
    pub(super) fn reported(resources: &Resources) -> Self {
        let belief = Belief {
            cpus: Some(resources.cpus.clone()),
            mems: Some(resources.mems.clone()),
            quota_off: Some(resources.quota_removed),
        };
        Self { record: belief.clone(), cgroup: belief, ..Self::default() }
    }

    /// Adds what the cgroup held at a Synchronize.
    pub(super) fn observed(&mut self, cpus: &CpuSet, quota_off: Option<bool>) {
        self.seen = true;
        if self.record.cpus.as_ref() != Some(cpus) && !self.record.cpus.as_ref().is_some_and(CpuSet::is_empty) {
            // One of the two missed a change, and so may have systemd.
            (self.cgroup.cpus, self.resend) = (None, true);
        } else {
            self.cgroup.cpus = Some(cpus.clone());
        }
        self.cgroup.quota_off = quota_off.or(self.cgroup.quota_off);
    }

    /// kubelet's request is about to pass through.
    pub(super) fn overwritten_by(&mut self, asked: &Resources) {
        for belief in [&mut self.record, &mut self.cgroup] {
            belief.cpus = asked.cpus.clone().non_empty().or(belief.cpus.take());
            belief.quota_off = asked.quota.map(|_| false).or(belief.quota_off);
        }
        self.quota_shown_until = Time::ZERO;
    }

    /// The container has left a window in which updates get lost, with `reported` on record.
    pub(super) fn confirmed_by(&mut self, reported: &Resources) {
        if std::mem::take(&mut self.in_doubt) {
            self.record = Self::reported(reported).record;
            self.resend |= !self.seen;
        }
    }

    pub(super) fn forget(&mut self) {
        let unknown = Belief { quota_off: (!self.quota_touched).then_some(false), ..Belief::default() };
        (self.record, self.cgroup, self.in_doubt) = (unknown.clone(), unknown, false);
    }

    /// Whether the runtime would put the container back on CPUs, nodes or a quota that it has lost.
    pub fn record_is_harmful(&self, change: &Change) -> bool {
        let too_wide =
            |wanted: &CpuSet| !self.record.cpus.as_ref().is_some_and(|r| !r.is_empty() && r.is_subset(wanted));
        change.cpus.as_ref().is_some_and(too_wide) || change.mems.is_some() || change.quota.is_some()
    }
}

impl Ledger {
    pub fn wanted_cpus<'a>(&self, entry: &'a Entry, shared: &'a CpuSet) -> Cow<'a, CpuSet> {
        match entry.seat.grant() {
            Some(grant) => Cow::Borrowed(&grant.cpus),
            // On its way out of the exclusive pool it may have what it is about to give up.
            None if entry.is_resizing() => Cow::Owned(self.shared_without(&(&self.exclusive - &entry.held()))),
            None => Cow::Borrowed(shared),
        }
    }

    pub fn wants_quota_off(&self, entry: &Entry) -> bool {
        self.policy.quota == QuotaPolicy::Remove && entry.seat.grant().is_some()
    }

    /// Whether corepin has any business with the container's quota.
    pub fn minds_quota(&self, entry: &Entry) -> bool {
        entry.container.resources.quota.is_some() && (entry.delivery.quota_touched || self.wants_quota_off(entry))
    }

    /// No cpuset at all is as good as one with every CPU.
    pub fn same_cpus(&self, held: &CpuSet, wanted: &CpuSet) -> bool {
        held == wanted || (held.is_empty() && *wanted == self.machine)
    }

    fn gap(&self, entry: &Entry, belief: &Belief, shared: &CpuSet, force_cpus: bool) -> Option<Change> {
        if self.mode == Mode::Standby {
            return None;
        }
        let wanted = self.wanted_cpus(entry, shared);
        let cpus_right = !force_cpus && belief.cpus.as_ref().is_some_and(|held| self.same_cpus(held, &wanted));
        let mems = entry.bound_mems.as_ref().filter(|mems| belief.mems.as_ref() != Some(mems));
        let quota_off = self.wants_quota_off(entry);
        let quota = (self.minds_quota(entry) && belief.quota_off != Some(quota_off)).then(|| {
            let limit = entry.container.resources.limit();
            Quota { micros: limit.micros.filter(|_| !quota_off), ..limit }
        });
        (!cpus_right || mems.is_some() || quota.is_some()).then(|| Change {
            id: entry.container.id.clone(),
            cpus: (!cpus_right).then(|| wanted.into_owned()),
            mems: mems.cloned(),
            quota,
        })
    }

    fn record_gap(&self, entry: &Entry, shared: &CpuSet) -> Option<Change> {
        let delivery = &entry.delivery;
        let mut change = self.gap(entry, &delivery.record, shared, delivery.resend && entry.phase == Phase::Running)?;
        let only_quota = change.cpus.is_none() && change.mems.is_none();
        // containerd answers any update by writing its whole record, which in mid-resize is the old one.
        let must_wait = entry.is_resizing() && change.cpus.is_none();
        let shows_quota = only_quota && self.now < delivery.quota_shown_until;
        // For the same reason every update has the cpuset: the record may have missed one.
        change.cpus.get_or_insert_with(|| self.wanted_cpus(entry, shared).into_owned());
        change.quota.take_if(|_| entry.is_resizing());
        (!must_wait && !shows_quota).then_some(change)
    }

    pub(super) fn adjustment(&mut self, id: &str) -> Option<Adjustment> {
        let entry = self.entries.get(id)?;
        let change = self.gap(entry, &Belief::default(), &self.shared(), true)?;
        let pinned_nodes = entry.seat.grant().map(|grant| grant.span.nodes.clone());
        let delivery = &mut self.entries.get_mut(id)?.delivery;
        delivery.record.apply(&change);
        delivery.cgroup.apply(&change);
        delivery.quota_touched |= change.quota.is_some();
        Some(Adjustment { change, pinned_nodes })
    }

    /// Leaves kubelet's new quota on record for a while, because kubelet takes the limit in the pod's
    /// status from there. The cgroup loses it when the resize is confirmed.
    pub fn show_quota(&mut self, id: &str) {
        let until = self.now + QUOTA_SHOWN_FOR;
        self.edit(id, |entry| entry.delivery.quota_shown_until = until);
    }

    /// The update for the container whose resize is being answered, if it needs one.
    pub fn take_own_update(&mut self, id: &str, record_matters: bool) -> Option<Change> {
        let entry = self.entries.get(id)?;
        let belief = if record_matters { &entry.delivery.record } else { &entry.delivery.cgroup };
        let moves = entry.settled_grant().map(|grant| &grant.cpus) != entry.seat.grant().map(|grant| &grant.cpus);
        let mut change = self.gap(entry, belief, &self.shared(), moves)?;
        if self.now < entry.delivery.quota_shown_until {
            change.quota = None;
        }
        let in_shared_pool =
            !entry.delivery.cgroup.cpus.as_ref().is_some_and(|cpus| !cpus.is_empty() && cpus.is_subset(&entry.held()));
        let delivery = &mut self.entries.get_mut(id)?.delivery;
        delivery.record.apply(&change);
        // The runtime applies this update last, or not at all. In the shared pool that would leave the
        // container on CPUs that others are granted meanwhile, so there the write stays due.
        delivery.cgroup.apply(&Change { cpus: change.cpus.clone().filter(|_| !in_shared_pool), ..change.clone() });
        delivery.quota_touched |= change.quota.is_some();
        delivery.unconfirmed = true;
        delivery.resend &= change.cpus.is_none();
        (!change.is_empty()).then_some(change)
    }

    /// The updates of the `chosen` containers that are `wanted`, which from now on count as sent. Shared
    /// containers come first, so that they have left a CPU before a pinned one arrives on it.
    pub fn take_updates(
        &mut self,
        chosen: impl Fn(&Entry) -> bool,
        mut wanted: impl FnMut(&Entry, &Change) -> bool,
    ) -> Vec<Change> {
        let shared = self.shared();
        let most = REPLY_BYTES / (200 + shared.to_string().len());
        let (mut updates, mut for_pinned) = (Vec::with_capacity(self.entries.len()), Vec::new());
        for entry in self.entries().filter(|entry| chosen(entry)) {
            if let Some(change) = self.record_gap(entry, &shared).filter(|change| wanted(entry, change)) {
                if entry.seat.grant().is_some() { &mut for_pinned } else { &mut updates }.push(change);
            }
        }
        updates.truncate(most);
        for_pinned.truncate(most - updates.len());
        self.count_as_sent(&updates);
        self.count_as_sent(&for_pinned);
        updates.append(&mut for_pinned);
        updates
    }

    /// `updates` are in the order of the entries, which saves looking each one up.
    fn count_as_sent(&mut self, updates: &[Change]) {
        let mut entries = self.entries.values_mut();
        for change in updates {
            let Some(entry) = entries.find(|entry| Id::ptr_eq(&entry.container.id, &change.id)) else { return };
            let may_be_lost = entry.phase < Phase::Running || entry.resize.is_some();
            let delivery = &mut entry.delivery;
            delivery.record.apply(change);
            delivery.quota_touched |= change.quota.is_some();
            delivery.unconfirmed = true;
            delivery.in_doubt |= may_be_lost;
            if entry.phase == Phase::Running {
                delivery.cgroup.apply(change);
                delivery.resend = false;
            }
        }
    }

    /// Notes that `updates` rode on the create or resize of `id`.
    pub fn carried_by(&mut self, id: &str, updates: &[Change]) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.carried.extend(updates.iter().map(|update| update.id.clone()));
        }
    }

    /// Updates that were sent may not have been applied.
    pub fn void_updates(&mut self, ids: &[Id]) {
        for id in ids {
            self.entries.get_mut(id).into_iter().for_each(|entry| entry.delivery.forget());
        }
    }

    /// Containers whose runtime record lags behind.
    pub fn stale_records(&self) -> usize {
        let shared = self.shared();
        self.entries().filter(|entry| self.record_gap(entry, &shared).is_some()).count()
    }

    /// The cgroup writes that are known to be due among the `chosen` containers, shared ones first.
    pub fn due_writes(&self, chosen: impl Fn(&Entry) -> bool) -> Vec<Change> {
        let shared = self.shared();
        let (mut due, mut for_pinned) = (Vec::new(), Vec::new());
        for entry in self.entries().filter(|entry| entry.delivery.seen && !entry.delivery.write_failed && chosen(entry))
        {
            let Some(mut change) = self.gap(entry, &entry.delivery.cgroup, &shared, false) else { continue };
            // The runtime is about to write the quota.
            change.quota.take_if(|_| entry.is_resizing());
            if !change.is_empty() {
                if entry.seat.grant().is_some() { &mut for_pinned } else { &mut due }.push(change);
            }
        }
        due.append(&mut for_pinned);
        due
    }

    pub fn wrote(&mut self, change: &Change, succeeded: bool) {
        let Some(entry) = self.entries.get_mut(&change.id) else { return };
        let delivery = &mut entry.delivery;
        (delivery.written, delivery.write_failed) = (succeeded, !succeeded);
        if succeeded {
            delivery.cgroup.apply(change);
            delivery.quota_touched |= change.quota.is_some();
            // The runtime may have believed an update that never reached the cgroup.
            delivery.resend |= delivery.in_doubt && change.cpus.is_some();
        } else {
            delivery.resend |= change.cpus.is_some();
            delivery.record.quota_off = delivery.record.quota_off.filter(|_| change.quota.is_none());
        }
    }

    /// Takes in whether a container's cgroup has processes. One that has lost them all has exited.
    pub fn observe_population(&mut self, id: &str, populated: bool) {
        match self.entries.get_mut(id) {
            Some(entry) if populated => entry.delivery.populated = true,
            Some(entry) if entry.delivery.populated => self.retire(id, "exited: its cgroup is empty"),
            _ => {}
        }
    }

    /// Takes in what a container's cgroup holds. A mismatch becomes a due write.
    pub fn observe(&mut self, id: &str, shared: &CpuSet, cpus: CpuSet, quota_off: Option<bool>) {
        let Some(entry) = self.entries.get(id) else { return };
        let wanted = self.wanted_cpus(entry, shared).into_owned();
        let right = self.same_cpus(&cpus, &wanted);
        // During a resize the cgroup has either size.
        let before = || entry.settled_grant().map_or(shared, |grant| &grant.cpus);
        let tolerated = entry.is_resizing() && !cpus.is_empty() && cpus.is_subset(&(&wanted | before()));
        let believed_right = entry.delivery.cgroup.cpus.as_ref().is_some_and(|held| self.same_cpus(held, &wanted));
        let surprise = !right && !tolerated && (believed_right || entry.delivery.in_doubt);
        let quota_came_back = quota_off == Some(false) && entry.delivery.cgroup.quota_off == Some(true);
        if self.mode != Mode::Standby && !entry.delivery.write_failed && !entry.is_resizing() && quota_came_back {
            self.tell(Kind::Repaired, id, "its cgroup had a CFS quota again, which is removed".into());
        }
        let Some(entry) = self.entries.get_mut(id) else { return };
        let (resizing, running) = (entry.resize.is_some(), entry.phase == Phase::Running);
        let delivery = &mut entry.delivery;
        let lost = delivery.unconfirmed;
        let reported_before = std::mem::take(&mut delivery.write_failed);
        delivery.seen = true;
        delivery.resend |= surprise && lost;
        delivery.unconfirmed &= !running || resizing;
        if !resizing {
            delivery.cgroup.quota_off = quota_off.or(delivery.cgroup.quota_off);
        }
        if surprise && !reported_before && self.mode != Mode::Standby {
            let cause = if lost { "the runtime lost an update" } else { "something else changed it" };
            let found = if cpus.is_empty() { "all CPUs".to_owned() } else { format!("CPUs {cpus}") };
            self.tell(Kind::Repaired, id, format!("its cgroup had {found} instead of {wanted}: {cause}"));
        }
        // A write that is due stays due even if the file looks right: systemd has not heard of it.
        let keep_due = |belief: &Belief| belief.cpus.is_none();
        if let Some(entry) = self.entries.get_mut(id).filter(|entry| !keep_due(&entry.delivery.cgroup))
            && (right || !tolerated)
        {
            entry.delivery.cgroup.cpus = Some(cpus);
        }
    }

    /// The workload runs. `reported` is the runtime's record, if the post-start event came.
    pub fn started(&mut self, id: &str, reported: Option<&Resources>) {
        self.reach(id, Phase::Running);
        self.edit(id, |entry| match reported {
            // The report is about to be overwritten; the resize's confirmation settles the doubt.
            _ if entry.is_resizing() => {}
            Some(reported) => entry.delivery.confirmed_by(reported),
            None if entry.delivery.in_doubt => entry.delivery.forget(),
            None => {}
        });
    }
}
