//! In-place resize. A container holds both its old and its new CPUs until the runtime confirms the resize.

use std::time::Duration;

use super::entry::Resize;
use super::{Decision, Entry, Ledger, Mode, Reason, Refusal, WhyShared};
use crate::engine::model::policy::OnShortage;
use crate::engine::model::{Kind, Resources};
use crate::engine::placement::Shortage;

/// How long to wait for the confirmation. A resize that fails sends no event.
const RESIZE_EXPIRY: Duration = Duration::from_secs(30);

/// What a resize does to a container's assignment.
enum Resized {
    Pinned(Decision),
    Shared(WhyShared),
    /// It was shared, and stays so for the same reason.
    Unchanged,
}

impl Ledger {
    /// Begins a resize to `asked`. An earlier one must have been ended.
    pub fn begin_resize(&mut self, id: &str, asked: &Resources) -> Result<(), Refusal> {
        let Some(entry) = self.containers.get(id) else { return Ok(()) };
        let mut resized = entry.clone();
        resized.container.resources = entry.container.resources.updated(asked);
        if self.mode == Mode::Standby {
            self.containers.update(id, |entry| *entry = resized);
            return Ok(());
        }
        let outcome = match self.choose_resized(entry, &resized) {
            Ok(outcome) => outcome,
            Err(shortage) => return Err(self.refuse(&resized.container, Refusal::Shortage(shortage))),
        };
        resized.resize = Some(Box::new(Resize {
            old_assignment: entry.assignment.clone(),
            old_resources: entry.container.resources.clone(),
            since: self.now,
        }));
        self.containers.update(id, |entry| *entry = resized);
        match outcome {
            Resized::Pinned(decision) => self.pin(id, decision),
            Resized::Shared(why) => self.share(id, why),
            Resized::Unchanged => {}
        }
        Ok(())
    }

    fn choose_resized(&self, entry: &Entry, resized: &Entry) -> Result<Resized, Shortage> {
        let allocator = self.allocator();
        let current = &entry.assignment.cpus() & self.machine();
        let keep_current = || match entry.grant() {
            // It is described anew because its memory limit may have changed.
            Some(grant) => {
                Resized::Pinned(allocator.decision_for(resized, grant.cpus.clone()).with_history(&grant.reasons))
            }
            None => Resized::Unchanged,
        };
        let old_millis = entry.container.shown_millis();
        let new_millis = resized.container.shown_millis();
        if new_millis == old_millis {
            return Ok(keep_current());
        }
        let count = match allocator.cpus_due(resized) {
            Ok(count) if count == current.len() => return Ok(keep_current()),
            Ok(count) => count,
            Err(why) => return Ok(Resized::Shared(why)),
        };
        let joins_a_grant =
            entry.is_pod_level() && self.containers.pod_level_grants(&entry.container.pod.uid).count() > 0;
        if current.is_empty() && joins_a_grant {
            // `rebalance` lets it join, and fits the grant to its new size.
            return Ok(Resized::Unchanged);
        }
        let shortage = match allocator.place(resized, count, &current) {
            Ok(decision) => return Ok(Resized::Pinned(decision.because(Reason::Resized))),
            Err(shortage) => shortage,
        };

        // A container that already has less than it asked for may always ask for less.
        let asks_for_less = new_millis < old_millis;
        // Only the limit that it has from its pod differs, which a resize of its memory can be the first to show.
        let same_request = resized.container.resources.shares == entry.container.resources.shares;
        let cannot_be_refused = same_request && entry.is_pod_level();
        if current.is_empty() {
            let may_wait = self.policy.on_shortage == OnShortage::Share || (entry.is_waiting() && asks_for_less);
            if may_wait || cannot_be_refused {
                return Ok(Resized::Shared(WhyShared::Waiting(shortage.to_string())));
            }
        } else if (asks_for_less || cannot_be_refused) && count > current.len() {
            return Ok(keep_current());
        }
        Err(shortage)
    }

    /// The runtime says that a resize is done, and that the container now has `reported`.
    pub fn confirm_resize(&mut self, id: &str, reported: &Resources) {
        let Some(entry) = self.containers.get(id) else { return };
        if entry.is_resizing() {
            self.end_resize(id, true);
        } else if reported.shares != 0 {
            // The resize had expired, or its beginning was missed. `rebalance` fits the grant to the new size.
            self.containers.update(id, |entry| entry.container.resources = entry.container.resources.updated(reported));
        }
    }

    /// The runtime is resizing the pod itself. `rebalance` shrinks a pod-level grant that is now too large; it grows
    /// when kubelet goes on to raise its containers' limits.
    pub fn resize_pod(&mut self, uid: &str, millis: u64) {
        self.pods.set_resized_millis(uid, millis);
    }

    /// The containers whose resize has not been confirmed in time.
    pub fn overdue_resizes(&self) -> impl Iterator<Item = &Entry> {
        let is_overdue = |resize: &Resize| self.now.saturating_sub(resize.since) >= RESIZE_EXPIRY;
        self.containers.iter().filter(move |entry| entry.resize.as_deref().is_some_and(is_overdue))
    }

    /// Ends a resize. If the runtime has not `applied` it, the container gets back what it had.
    pub fn end_resize(&mut self, id: &str, applied: bool) {
        let Some(entry) = self.containers.get(id) else { return };
        let from = entry.confirmed_resources().millis();
        let to = entry.container.resources.millis();
        self.containers.update(id, |entry| {
            if let Some(resize) = entry.resize.take()
                && !applied
            {
                entry.assignment = resize.old_assignment;
                entry.container.resources = resize.old_resources;
            }
        });
        if from == to {
            return;
        }
        if applied {
            // Whoever resizes a container in place knows that its environment stays as it is.
            self.announce_assignment(Kind::Resized, id, &format!("resized from {from}m to {to}m, now"));
        } else {
            self.notify(Kind::Expired, id, format!("the runtime never confirmed its resize to {to}m, which is undone"));
        }
    }
}
