//! Closing the gap through the runtime: adjustments and updates.

use std::time::Duration;

use super::{Belief, Change};
use crate::engine::ledger::{Adjustment, Entry, Ledger, Phase};
use crate::engine::model::{CpuSet, Id};

/// Below ttrpc's 4 MiB for a message. What does not fit is written directly and rides on the next reply.
const REPLY_BYTES: usize = 3 << 20;
/// Long enough for kubelet to copy a new limit into the pod's status.
const QUOTA_SHOWN_FOR: Duration = Duration::from_secs(60);

impl Ledger {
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

    pub(in crate::engine::ledger) fn adjustment(&mut self, id: &str) -> Option<Adjustment> {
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
}
