//! What follows every change: grants that no longer fit are mended, and containers that waited are pinned.

use std::collections::BTreeSet;

use super::allocator::Outcome;
use super::pools::Displace;
use super::{Assignment, Cause, Entry, Ledger, Mode, Reason};
use crate::engine::model::{ContainerId, CpuSet, PodUid};

impl Ledger {
    /// Returns the pods in which anything has changed since the last call.
    pub fn rebalance(&mut self) -> BTreeSet<PodUid> {
        if self.mode != Mode::Standby {
            self.reserve_if_needed();
            self.refit_grants();
            self.refit_claims();
            if self.pin_waiting() {
                // What they were given may have come out of a pod-level grant, or have made that too large.
                self.refit_grants();
                self.refit_claims();
            }
            self.widen_memory_bindings();
        }
        self.find_room_to_grow();
        if cfg!(debug_assertions) {
            self.check_invariants();
        }
        let changed = self.containers.take_changed_pods();
        self.unsettled.retain(|uid| self.containers.of_pod(uid).any(Entry::is_waiting));
        self.unsettled.extend(changed.iter().cloned());
        changed
    }

    pub(super) fn reserve(&mut self, displace: Displace) {
        self.reserve_beside(&self.allocator().parked(), displace);
    }

    pub(super) fn reserve_beside(&mut self, parked: &CpuSet, displace: Displace) {
        let promised = parked | &self.claims.cpus();
        if let Some(cpu) = self.pools.reserve(self.containers.exclusive(), &promised, displace) {
            self.revoke(&CpuSet::from_iter([cpu]));
        }
    }

    fn reserve_if_needed(&mut self) {
        if self.pools.needs_reserving(self.containers.exclusive(), !self.allocator().free().is_empty()) {
            self.reserve(Displace::Nobody);
        }
    }

    /// Mends the grants that have the wrong size, or CPUs that went offline or were reserved.
    pub(super) fn refit_grants(&mut self) {
        for id in self.containers.pinned().map(|(entry, _)| entry.container.id.clone()).collect::<Vec<_>>() {
            self.refit_grant(&id);
        }
        // A grant can stay on reserved CPUs, but not on CPUs that are gone.
        if let Some(gone) = (self.containers.exclusive() - self.pools.machine()).non_empty() {
            self.revoke(&gone);
        }
    }

    fn refit_grant(&mut self, id: &ContainerId) {
        let Some(entry) = self.containers.get(id).filter(|entry| entry.is_pinned()) else { return };
        let had = self.containers.granted(entry);
        let count = match self.allocator().grant_size(entry) {
            Ok(count) => count,
            Err(why) => {
                self.containers.update(id, |entry| entry.assignment = Assignment::Shared(why));
                return self.announce(id, Cause::GaveUp(had));
            }
        };
        // A virtual machine stays on CPUs that were reserved while corepin was down.
        let lost =
            if entry.rules.is_virtual_machine { &had - self.pools.machine() } else { self.pools.forbidden(&had) };
        if lost.is_empty() && count == had.len() {
            return;
        }
        let Ok(decision) = self.allocator().place_relaxed(entry, count, &(&had - &lost)) else { return };
        if lost.is_empty() {
            self.pin(id, decision.because(Reason::Resized));
            self.announce(id, Cause::Refitted { from: had });
        } else {
            self.pin(id, decision.because(Reason::Replaced));
            self.reserve_if_needed();
            self.announce(id, Cause::Lost(lost));
        }
    }

    fn unsettled_entries(&self) -> impl Iterator<Item = &Entry> {
        self.unsettled.union(self.containers.changed_pods()).flat_map(|uid| self.containers.of_pod(uid))
    }

    /// Looks again at each container without a grant that asks for one, or that is shared for a new reason.
    /// Returns whether there was any.
    fn pin_waiting(&mut self) -> bool {
        let is_candidate = |entry: &&Entry| match entry.assignment {
            _ if entry.is_resizing() => false,
            Assignment::Pinned => false,
            Assignment::Shared(why) => self.allocator().cpus_due(entry) != Err(why),
            Assignment::Waiting(_) | Assignment::Undecided => true,
        };
        // Restarts get their parked CPUs first. The others are served in the order in which they came.
        let order =
            |entry: &Entry| (self.parking.get(&entry.container).is_none(), entry.since, entry.container.id.clone());
        let candidates: BTreeSet<_> = self.unsettled_entries().filter(is_candidate).map(order).collect();
        for (_, _, id) in &candidates {
            let Some(entry) = self.containers.get(id) else { continue };
            if entry.is_waiting() && self.allocator().cannot_fit(entry) {
                continue;
            }
            match self.allocator().choose(entry) {
                Outcome::Short(_) if entry.is_waiting() => {}
                outcome @ Outcome::Shared(_) => self.assign(id, outcome),
                outcome => {
                    self.assign(id, outcome);
                    self.announce(id, Cause::Reconsidered);
                }
            }
        }
        !candidates.is_empty()
    }

    /// A memory binding cannot be removed from a running container, only widened to every node.
    fn widen_memory_bindings(&mut self) {
        let all_nodes = self.pools.topology().memory_nodes();
        let must_widen = |entry: &&Entry| {
            let stays_bound = entry.is_pinned() && entry.rules.binds_memory;
            !stays_bound && entry.bound_mems.as_ref().is_some_and(|mems| !all_nodes.is_subset(mems))
        };
        for id in
            self.unsettled_entries().filter(must_widen).map(|entry| entry.container.id.clone()).collect::<Vec<_>>()
        {
            self.containers
                .update(&id, |entry| entry.bound_mems = entry.bound_mems.take().map(|mems| &mems | &all_nodes));
        }
    }

    fn check_invariants(&self) {
        self.containers.check_invariant();
        self.pools.check_invariant(self.containers.exclusive());
        self.parking.check_invariant(&self.containers);
        self.pods.check_invariant(&self.containers);
        self.claims.check_invariant(&self.containers);
        self.growth.check_invariant(self.containers.exclusive());
    }
}
