//! Closing the gap in the cgroups: what they were seen to hold, and what has to be written.

use super::{Belief, Change};
use crate::engine::ledger::{Entry, Ledger, Mode, Phase};
use crate::engine::model::{CpuSet, Kind};

impl Ledger {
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
        // If the cgroup has what was sent last, that update arrived, only late.
        delivery.resend |= surprise && lost && delivery.record.cpus.as_ref() != Some(&cpus);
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
}
