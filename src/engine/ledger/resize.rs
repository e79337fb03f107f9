//! In-place resize. A container holds both its old and its new CPUs until the runtime confirms the resize.

use std::time::Duration;

use super::allocator::Outcome;
use super::entry::Resize;
use super::{Allocator, Cause, Entry, Ledger, LedgerEvent, Mode, Reason, Refusal};
use crate::engine::model::policy::OnShortage;
use crate::engine::model::{ContainerId, Millicores, PodUid, Resources, Time};
use crate::engine::placement::Shortage;

/// How long to wait for the confirmation. A resize that fails sends no event.
const RESIZE_EXPIRY: Duration = Duration::from_secs(30);

impl Entry {
    pub fn has_overdue_resize(&self, now: Time) -> bool {
        self.resize.as_ref().is_some_and(|resize| now.saturating_sub(resize.since) >= RESIZE_EXPIRY)
    }
}

impl Ledger {
    /// Begins a resize to `asked`. An earlier one must have been ended.
    pub fn begin_resize(&mut self, id: &ContainerId, asked: &Resources) -> Result<(), Refusal> {
        let Some(entry) = self.containers.get(id) else { return Ok(()) };
        let mut resized = entry.clone();
        resized.container.resources = entry.container.resources.updated(asked);
        if self.mode == Mode::Standby {
            self.containers.update(id, |entry| *entry = resized);
            return Ok(());
        }
        let outcome = match self.allocator().choose_resized(entry, &resized) {
            Ok(outcome) => outcome,
            Err(shortage) => return Err(self.refuse(&resized.container, Refusal::Shortage(shortage))),
        };
        resized.resize = Some(Box::new(Resize {
            old_assignment: entry.assignment.clone(),
            old_grant: self.containers.grant(entry).cloned(),
            old_resources: entry.container.resources.clone(),
            since: self.now,
        }));
        self.containers.update(id, |entry| *entry = resized);
        if let Some(outcome) = outcome {
            self.assign(id, outcome);
        }
        Ok(())
    }

    /// The runtime says that a resize is done, and that the container now has `reported`.
    pub fn confirm_resize(&mut self, id: &ContainerId, reported: &Resources) {
        let Some(entry) = self.containers.get(id) else { return };
        if entry.is_resizing() {
            self.end_resize(id, true);
        } else if reported.shares != 0 {
            // The resize had expired, or its beginning was missed. `rebalance` fits the grant to the new size.
            self.containers.update(id, |entry| entry.container.resources = entry.container.resources.updated(reported));
        }
    }

    /// The runtime is resizing the pod itself. `rebalance` shrinks a pod-level grant that is now too large. The grant
    /// grows only when kubelet goes on to raise the containers' limits.
    pub fn resize_pod(&mut self, uid: &PodUid, request: Millicores) {
        self.pods.set_resized_to(uid, request);
        self.unsettled.insert(uid.clone());
    }

    /// Ends a resize. If the runtime has not `applied` it, the container gets back what it had.
    pub fn end_resize(&mut self, id: &ContainerId, applied: bool) {
        let Some(entry) = self.containers.get(id) else { return };
        let Some(resize) = entry.resize.clone() else { return };
        let (from, to) = (resize.old_resources.request(), entry.container.resources.request());
        if applied {
            self.containers.update(id, |entry| entry.resize = None);
        } else {
            self.undo_resize(id, *resize);
        }
        if from != to && applied {
            self.announce(id, Cause::Resized { from, to });
        } else if from != to {
            self.events.push(LedgerEvent::ResizeUndone { id: id.clone(), to });
        }
    }

    fn undo_resize(&mut self, id: &ContainerId, Resize { old_assignment, old_grant, old_resources, .. }: Resize) {
        let Some(entry) = self.containers.get(id) else { return };
        let holder = entry.holder();
        let has_company =
            self.containers.of_holder(&holder).iter().any(|one| one.is_pinned() && one.container.id != *id);
        // Others on a pod-level grant that has grown stay where they are, and `rebalance` fits its size.
        let present = self.containers.grant_of(&holder).filter(|_| has_company);
        let grant =
            old_grant.map(|old| present.filter(|present| old.cpus.is_subset(&present.cpus)).cloned().unwrap_or(old));
        if let Some(grant) = grant {
            self.containers.pin(id, grant);
        }
        self.containers.update(id, |entry| {
            entry.resize = None;
            entry.assignment = old_assignment;
            entry.container.resources = old_resources;
        });
    }
}

impl Allocator<'_> {
    /// What a container gets when it becomes `resized`. `None` leaves it without a grant, for the same reason as before.
    fn choose_resized(&self, entry: &Entry, resized: &Entry) -> Result<Option<Outcome>, Shortage> {
        let containers = &self.ledger.containers;
        let current = &containers.granted(entry) & self.ledger.pools.machine();
        // The grant is described anew, because the memory limit may have changed.
        let keep_current = || {
            let grant = containers.grant(entry)?;
            Some(Outcome::Pinned(self.decision_for(resized, grant.cpus.clone()).with_history(&grant.reasons)))
        };
        let (old_request, new_request) = (entry.container.effective_request(), resized.container.effective_request());
        if new_request == old_request {
            return Ok(keep_current());
        }
        let count = match self.cpus_due(resized) {
            Ok(count) if count == current.len() => return Ok(keep_current()),
            Ok(count) => count,
            Err(why) => return Ok(Some(Outcome::Shared(why))),
        };
        if current.is_empty() && !entry.is_pinned() && containers.grant_of(&entry.holder()).is_some() {
            // `rebalance` lets it join its pod's grant, and fits that to the new size.
            return Ok(None);
        }
        let shortage = match self.place(resized, count, &current) {
            Ok(decision) => return Ok(Some(Outcome::Pinned(decision.because(Reason::Resized)))),
            Err(shortage) => shortage,
        };

        // A container that already has less than it asked for may always ask for less.
        let asks_for_less = new_request < old_request;
        // A resize of its memory can be the first to show a new limit that it has from its pod, and must not fail.
        let has_same_request = resized.container.resources.shares == entry.container.resources.shares;
        let cannot_be_refused = has_same_request && entry.requester.is_pod_level();
        if current.is_empty() {
            let may_wait = self.ledger.policy.on_shortage == OnShortage::Share || (entry.is_waiting() && asks_for_less);
            if may_wait || cannot_be_refused {
                return Ok(Some(Outcome::Short(shortage)));
            }
        } else if (asks_for_less || cannot_be_refused) && count > current.len() {
            return Ok(keep_current());
        }
        Err(shortage)
    }
}
