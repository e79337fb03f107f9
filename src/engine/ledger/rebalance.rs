//! What follows every change: grants that no longer fit are mended, and containers that waited are pinned.

use super::admission::Outcome;
use super::pools::Displace;
use super::{Assignment, Entry, Grant, Ledger, Mode, Reason, WhyShared};
use crate::engine::model::{CpuSet, Kind};

impl Ledger {
    pub fn rebalance(&mut self) {
        if self.mode != Mode::Standby {
            let can_reserve_more = self.pools.reserves_too_few() && !self.free().is_empty();
            if can_reserve_more || self.reserved().is_subset(self.exclusive()) {
                self.reserve(Displace::Nobody);
            }
            self.refit_grants();
            self.pin_waiting();
            self.unbind_memory();
        }
        self.check_invariants();
    }

    /// Whether `rebalance` might give more CPUs to a container, if some came free.
    pub fn has_unmet_requests(&self) -> bool {
        self.containers.iter().any(|entry| match &entry.assignment {
            Assignment::Shared(why) => matches!(why, WhyShared::Waiting(_) | WhyShared::Inherited),
            Assignment::Pinned(grant) => !self.fits(entry, grant),
        })
    }

    fn fits(&self, entry: &Entry, grant: &Grant) -> bool {
        entry.container.resources.whole_cpus() == Some(grant.cpus.len()) && self.pools.forbidden(&grant.cpus).is_empty()
    }

    pub(super) fn reserve(&mut self, displace: Displace) {
        if let Some(cpu) = self.pools.reserve(self.containers.exclusive(), displace) {
            self.revoke(&CpuSet::from_iter([cpu]));
        }
    }

    /// Mends the grants that have the wrong size, or CPUs that went offline or were reserved.
    pub(super) fn refit_grants(&mut self) {
        for id in self.containers.ids(|entry| entry.grant().is_some_and(|grant| !self.fits(entry, grant))) {
            let Some(entry) = self.containers.get(&id) else { continue };
            let had = entry.assignment.cpus();
            let lost = self.pools.forbidden(&had);
            let Some(count) = entry.container.resources.whole_cpus() else {
                self.share(&id, WhyShared::Fractional { millis: entry.container.resources.millis() });
                self.announce(Kind::Resized, &id, "resized, now");
                continue;
            };
            // With nowhere else to go, it stays where it is.
            let Ok(decision) = self.allocator().place_relaxed(entry, count, &(&had - &lost)) else { continue };
            if lost.is_empty() {
                self.pin(&id, decision.because(Reason::Resized));
                self.announce(Kind::Resized, &id, &format!("went from CPUs {had} to its full request,"));
            } else {
                self.pin(&id, decision.because(Reason::Replaced));
                self.announce(Kind::Moved, &id, &format!("lost CPUs {lost}, and is now"));
            }
        }
        // A grant can stay on reserved CPUs, but not on CPUs that are gone.
        if let Some(gone) = (self.exclusive() - self.machine()).non_empty() {
            self.revoke(&gone);
        }
    }

    /// Takes `cpus` out of whichever grants hold them.
    fn revoke(&mut self, cpus: &CpuSet) {
        let take_from = |assignment: &mut Assignment| {
            if let Assignment::Pinned(grant) = assignment {
                let lost = &grant.cpus & cpus;
                grant.cpus = &grant.cpus - cpus;
                if grant.cpus.is_empty() {
                    *assignment = Assignment::Shared(WhyShared::Waiting(format!("lost CPUs {lost}")));
                }
            }
        };
        for id in self.containers.ids(|entry| entry.held().intersects(cpus)) {
            let mut lost = CpuSet::new();
            self.containers.update(&id, |entry| {
                lost = &entry.assignment.cpus() & cpus;
                take_from(&mut entry.assignment);
                if let Some(resize) = &mut entry.resize {
                    take_from(&mut resize.old_assignment);
                }
            });
            if !lost.is_empty() {
                self.announce(Kind::Moved, &id, &format!("lost CPUs {lost}, and is now"));
            }
        }
    }

    /// Looks again at each shared container that asks for exclusive CPUs, or that is shared for a new reason.
    fn pin_waiting(&mut self) {
        let mut candidates = self.containers.ids(|entry| match &entry.assignment {
            Assignment::Shared(why) if !entry.is_resizing() => {
                self.requested_cpus(&entry.container) != Err(why.clone())
            }
            _ => false,
        });
        // Restarts get their parked CPUs first. The others are served in the order in which they came.
        candidates.sort_by_cached_key(|id| {
            self.containers.get(id).map(|entry| (self.parking.get(&entry.container).is_none(), entry.since))
        });
        for id in candidates {
            let Some(entry) = self.containers.get(&id) else { continue };
            let was_waiting = entry.is_waiting();
            let cannot_fit = self.allocator().cpus_due(entry).is_ok_and(|count| count > self.free().len());
            if was_waiting && cannot_fit {
                continue;
            }
            match self.choose(entry) {
                Outcome::Short(_) if was_waiting => {}
                outcome @ Outcome::Shared(_) => self.assign(&id, outcome),
                outcome => {
                    self.assign(&id, outcome);
                    self.announce(Kind::Pinned, &id, "is now");
                }
            }
        }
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
