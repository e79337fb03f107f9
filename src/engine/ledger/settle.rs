//! After any change: mends grants that no longer fit, and pins those who waited.

use super::{Ledger, Mode, Reason, Seat, WhyShared};
use crate::engine::model::policy::Memory;
use crate::engine::model::{CpuSet, Kind};

impl Ledger {
    pub fn settle(&mut self) {
        if self.mode == Mode::Standby {
            return;
        }
        // A rolled-back resize can bring back a grant on the last reserved CPU.
        if self.reserved.is_subset(&self.exclusive) || (self.reservation_deficit() > 0 && !self.free().is_empty()) {
            self.resolve_reservation();
        }
        self.refit_grants();
        self.promote();
        self.unbind_memory();
    }

    pub(super) fn refit_grants(&mut self) {
        let misfits = self.ids(|entry| {
            entry.seat.grant().is_some_and(|grant| {
                let wrong_size = entry.container.resources.whole_cpus() != Some(grant.cpus.len());
                wrong_size || !self.forbidden(&grant.cpus).is_empty()
            })
        });
        for id in misfits {
            let entry = &self.entries[&id];
            let had = entry.seat.cpus();
            let Some(count) = entry.container.resources.whole_cpus() else {
                let why = WhyShared::Fractional { millis: entry.container.resources.millis() };
                self.edit(&id, |entry| entry.seat = Seat::Shared(why));
                self.tell_seat(Kind::Resized, &id, "resized, now");
                continue;
            };
            let allowed = &had - &self.forbidden(&had);
            match self.insist(entry, count, &allowed) {
                Ok(decision) => {
                    let (reason, kind, verb) = match allowed == had {
                        true => (Reason::Resized, Kind::Resized, format!("went from CPUs {had} to its full request,")),
                        false => (Reason::Replaced, Kind::Moved, format!("lost CPUs {}, and is now", &had - &allowed)),
                    };
                    self.pin(&id, decision.because(reason), false);
                    self.tell_seat(kind, &id, &verb);
                }
                // With nowhere to go it stays on reserved CPUs, but it cannot stay on absent ones.
                Err(_) => self.revoke(&(&had - &self.machine)),
            }
        }
    }

    /// Takes `cpus` out of whichever grants hold them.
    pub(super) fn revoke(&mut self, cpus: &CpuSet) {
        for id in self.ids(|entry| entry.held().intersects(cpus)) {
            let entry = &self.entries[&id];
            let without = |seat: &Seat| match seat.grant().map(|grant| (grant, &grant.cpus - cpus)) {
                None => seat.clone(),
                Some((_, rest)) if rest.is_empty() => Seat::Shared(WhyShared::Waiting(format!("lost CPUs {cpus}"))),
                Some((grant, rest)) => {
                    let span = self.layout.span(&rest, &self.grantable());
                    Seat::Pinned(Box::new(super::entry::Grant { cpus: rest, span, ..grant.clone() }))
                }
            };
            let (seat, before) = (without(&entry.seat), entry.resize.as_ref().map(|resize| without(&resize.seat)));
            let lost = &entry.held() & cpus;
            self.edit(&id, |entry| {
                entry.seat = seat;
                if let Some((resize, before)) = entry.resize.as_mut().zip(before) {
                    resize.seat = before;
                }
            });
            self.tell_seat(Kind::Moved, &id, &format!("lost CPUs {lost}, and is now"));
        }
    }

    /// Pins shared containers that have come to qualify, the longest waiting first.
    fn promote(&mut self) {
        let mut candidates = self.ids(|entry| match &entry.seat {
            Seat::Shared(why) if entry.resize.is_none() => self.own_claim(entry).err().as_ref() != Some(why),
            _ => false,
        });
        candidates.sort_by_key(|id| self.entries[id].since);
        let mut free = self.free().len();
        for id in candidates {
            let entry = &self.entries[&id];
            let waited = matches!(entry.seat, Seat::Shared(WhyShared::Waiting(_)));
            let count = match self.claim(entry) {
                Ok(count) if waited && count > free => continue,
                Ok(count) => count,
                Err(why) => {
                    self.edit(&id, |entry| entry.seat = Seat::Shared(why));
                    continue;
                }
            };
            let none = CpuSet::new();
            match if entry.restart { self.insist(entry, count, &none) } else { self.decide(entry, count, &none) } {
                Ok(decision) => {
                    free -= count;
                    self.pin(&id, decision.because(Reason::BestFit), false);
                }
                Err(_) if waited => continue,
                Err(shortage) => {
                    self.edit(&id, |entry| entry.seat = Seat::Shared(WhyShared::Waiting(shortage.to_string())))
                }
            }
            self.tell_seat(Kind::Pinned, &id, "is now");
        }
    }

    /// A binding cannot be removed, only widened to every node.
    fn unbind_memory(&mut self) {
        let unbound = self.ids(|entry| {
            let stays_bound = || entry.seat.grant().is_some() && self.rules(entry).memory == Memory::Local;
            entry.bound_mems.is_some() && !stays_bound()
        });
        for id in unbound {
            let all = self.topology().memory_nodes();
            self.edit(&id, |entry| entry.bound_mems.iter_mut().for_each(|mems| *mems |= &all));
        }
    }
}
