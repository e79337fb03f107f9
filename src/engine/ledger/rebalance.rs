//! What follows every change: grants that no longer fit are mended, and containers that waited are pinned.

use super::admission::Outcome;
use super::pools::Displace;
use super::{Assignment, Entry, Grant, Ledger, Mode, Reason};
use crate::engine::model::{CpuSet, Kind};

impl Ledger {
    pub fn rebalance(&mut self) {
        if self.mode != Mode::Standby {
            self.reserve_if_needed();
            self.refit_grants();
            if self.pin_waiting() {
                // What they were given may have come out of a pod-level grant, or have made that too large.
                self.refit_grants();
            }
            self.unbind_memory();
        }
        self.find_room_to_grow();
        self.settle_homes();
        self.settle_loans();
        self.check_invariants();
    }

    fn fits(&self, entry: &Entry, grant: &Grant) -> bool {
        let is_shared_alike = !entry.is_pod_level()
            || self.containers.pod_level_grants(&entry.container.pod.uid).all(|other| other.cpus == grant.cpus);
        is_shared_alike
            && self.allocator().grant_size(entry) == Ok(grant.cpus.len())
            && self.must_give_up(entry, &grant.cpus).is_empty()
    }

    /// A virtual machine stays on CPUs that were reserved while corepin was down.
    fn must_give_up(&self, entry: &Entry, cpus: &CpuSet) -> CpuSet {
        if self.is_virtual_machine(&entry.container) { cpus - self.machine() } else { self.pools.forbidden(cpus) }
    }

    pub(super) fn reserve(&mut self, displace: Displace) {
        if let Some(cpu) = self.pools.reserve(self.containers.exclusive(), &self.parked(), displace) {
            self.revoke(&CpuSet::from_iter([cpu]));
        }
    }

    fn reserve_if_needed(&mut self) {
        if self.pools.needs_reserving(self.exclusive(), !self.free().is_empty()) {
            self.reserve(Displace::Nobody);
        }
    }

    /// Mends the grants that have the wrong size, or CPUs that went offline or were reserved.
    pub(super) fn refit_grants(&mut self) {
        // A pod-level grant is what the pod's other grants leave over, so it comes after them.
        for pod_level in [false, true] {
            let is_unfit = |entry: &Entry| entry.grant().is_some_and(|grant| !self.fits(entry, grant));
            for id in self.containers.ids(|entry| entry.is_pod_level() == pod_level && is_unfit(entry)) {
                self.refit_grant(&id);
            }
        }
        // A grant can stay on reserved CPUs, but not on CPUs that are gone.
        if let Some(gone) = (self.exclusive() - self.machine()).non_empty() {
            self.revoke(&gone);
        }
    }

    fn refit_grant(&mut self, id: &str) {
        let Some(entry) = self.containers.get(id) else { return };
        // A pod-level grant may have been mended along with a sibling's.
        let Some(grant) = entry.grant().filter(|grant| !self.fits(entry, grant)) else { return };
        let had = grant.cpus.clone();
        let lost = self.must_give_up(entry, &had);
        let count = match self.allocator().grant_size(entry) {
            Ok(count) => count,
            Err(why) => {
                self.share(id, why);
                self.announce(Kind::Resized, id, &format!("gave up CPUs {had}, and is now"));
                return;
            }
        };
        let placed = self.allocator().place_relaxed(entry, count, &(&had - &lost));
        match placed {
            Ok(decision) if lost.is_empty() && count != had.len() => {
                self.pin(id, decision.because(Reason::Resized));
                self.announce(Kind::Resized, id, &format!("went from CPUs {had} to what it is due,"));
            }
            Ok(decision) if !lost.is_empty() => {
                self.pin(id, decision.because(Reason::Replaced));
                self.reserve_if_needed();
                self.announce(Kind::Moved, id, &format!("lost CPUs {lost}, and is now"));
            }
            // It stays where it is. Containers that share the grant, and that a failed resize has left elsewhere, join it.
            _ if entry.is_pod_level() => {
                let decision = self.allocator().decision_for(entry, had).with_history(&grant.reasons);
                self.pin(id, decision);
            }
            _ => {}
        }
    }

    /// Looks again at each shared container that asks for exclusive CPUs, or that is shared for a new reason.
    /// Returns whether there was any.
    fn pin_waiting(&mut self) -> bool {
        let mut candidates = self.containers.ids(|entry| match &entry.assignment {
            Assignment::Shared(why) if !entry.is_resizing() => self.allocator().cpus_due(entry) != Err(why.clone()),
            _ => false,
        });
        // Restarts get their parked CPUs first. The others are served in the order in which they came.
        candidates.sort_by_cached_key(|id| {
            self.containers.get(id).map(|entry| (self.parking.get(&entry.container).is_none(), entry.since))
        });
        for id in &candidates {
            let Some(entry) = self.containers.get(id) else { continue };
            let was_waiting = entry.is_waiting();
            let available = self.allocator().available_to(entry).len();
            let cannot_fit =
                !entry.is_pod_level() && self.allocator().cpus_due(entry).is_ok_and(|count| count > available);
            if was_waiting && cannot_fit {
                continue;
            }
            match self.choose(entry) {
                Outcome::Short(_) if was_waiting => {}
                outcome @ Outcome::Shared(_) => self.assign(id, outcome),
                outcome => {
                    self.assign(id, outcome);
                    self.announce(Kind::Pinned, id, "is now");
                }
            }
        }
        !candidates.is_empty()
    }

    /// A memory binding cannot be removed from a running container, only widened to every node.
    fn unbind_memory(&mut self) {
        let stays_bound = |entry: &Entry| entry.grant().is_some() && self.binds_memory(&entry.container);
        for id in self.containers.ids(|entry| entry.bound_mems.is_some() && !stays_bound(entry)) {
            let all_nodes = self.topology().memory_nodes();
            self.containers.update(&id, |entry| {
                if let Some(mems) = &mut entry.bound_mems {
                    *mems |= &all_nodes;
                }
            });
        }
    }
}
