//! In-place resize. The old CPUs stay held until the runtime confirms that the container has left them.

use std::time::Duration;

use super::entry::Resize;
use super::{Ledger, Mode, Reason, Refusal, Seat, WhyShared};
use crate::engine::model::policy::OnShortage;
use crate::engine::model::{Id, Kind, Resources};

/// A failed resize sends no event.
const RESIZE_EXPIRY: Duration = Duration::from_secs(30);

impl Ledger {
    /// Begins a resize to `asked`. The previous one must have been finished.
    pub fn resize(&mut self, id: &str, asked: &Resources) -> Result<(), Refusal> {
        let Some(entry) = self.get(id) else { return Ok(()) };
        let mut resized = entry.clone();
        resized.container.resources = entry.container.resources.updated(asked);
        if self.mode == Mode::Standby {
            self.edit(id, |entry| *entry = resized);
            return Ok(());
        }
        let (before, after) = (&entry.container.resources, &resized.container.resources);
        let current = entry.seat.cpus();
        let asks_less = after.millis() < before.millis();
        let waits = matches!(entry.seat, Seat::Shared(WhyShared::Waiting(_)));
        let outcome = match self.claim(&resized) {
            _ if before.millis() == after.millis() && current.is_empty() => Err(None),
            _ if before.millis() == after.millis() => Ok(self.describe(&resized, current)),
            Err(why) => Err(Some(why)),
            Ok(count) if count == current.len() => Ok(self.describe(&resized, current)),
            Ok(count) => match self.decide(&resized, count, &current) {
                Ok(decision) => Ok(decision.because(Reason::Resized)),
                // One that already has less than it asked for may always ask for less.
                Err(_) if count > current.len() && !current.is_empty() && asks_less => {
                    Ok(self.describe(&resized, current))
                }
                Err(shortage)
                    if current.is_empty() && (self.policy.on_shortage == OnShortage::Share || (waits && asks_less)) =>
                {
                    Err(Some(WhyShared::Waiting(shortage.to_string())))
                }
                Err(shortage) => return Err(self.refuse(&resized.container, Refusal::Shortage(shortage))),
            },
        };

        let resize = Resize { seat: entry.seat.clone(), resources: before.clone(), since: self.now };
        let earlier_reasons = entry.seat.grant().map(|grant| grant.reasons.clone()).unwrap_or_default();
        let unmoved = outcome.as_ref().is_ok_and(|decision| *decision.cpus() == entry.seat.cpus());
        if !asked.cpus.is_empty() && self.mode == Mode::Active && asked.cpus != *self.wanted_cpus(entry, &self.shared())
        {
            self.report_rival(&resized.container, &asked.cpus);
        }
        self.edit(id, |entry| {
            entry.container.resources = resized.container.resources;
            entry.resize = Some(Box::new(resize));
            entry.delivery.overwritten_by(asked);
        });
        match outcome {
            Ok(decision) if unmoved => self.pin(id, decision.because_of(&earlier_reasons), false),
            Ok(decision) => self.pin(id, decision, false),
            Err(Some(why)) => self.edit(id, |entry| entry.seat = Seat::Shared(why)),
            Err(None) => {}
        }
        Ok(())
    }

    /// The runtime reports that a resize is done and that the container now has `reported`.
    pub fn confirm_resize(&mut self, id: &str, reported: &Resources) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        entry.delivery.confirmed_by(reported);
        if entry.resize.is_some() {
            self.finish_resize(id, true);
        } else if reported.shares != 0 && reported.shares != entry.container.resources.shares {
            // It came after its expiry, or its beginning was missed. `settle` fits the grant to it.
            entry.container.resources = entry.container.resources.updated(reported);
            entry.delivery.forget();
        }
    }

    /// Ends an unconfirmed resize. `has_shares` says whether the container is known to have so many shares.
    pub fn resolve_resize(&mut self, id: &str, has_shares: impl Fn(u64) -> bool) {
        let Some(entry) = self.entries.get(id) else { return };
        let Some(resize) = &entry.resize else { return };
        let applied = has_shares(entry.container.resources.shares) && !has_shares(resize.resources.shares);
        let carried = entry.carried.clone();
        self.void_updates(&carried);
        self.edit(id, |entry| entry.delivery.forget());
        self.finish_resize(id, applied);
    }

    pub fn overdue_resizes(&self) -> Vec<Id> {
        self.ids(|entry| entry.resize.as_ref().is_some_and(|r| self.now.saturating_sub(r.since) >= RESIZE_EXPIRY))
    }

    fn finish_resize(&mut self, id: &str, applied: bool) {
        let mut sizes = (0, 0);
        self.edit(id, |entry| {
            let Some(before) = entry.resize.take() else { return };
            entry.carried = Vec::new();
            sizes = (before.resources.millis(), entry.container.resources.millis());
            if !applied {
                (entry.seat, entry.container.resources) = (before.seat, before.resources);
            }
        });
        match sizes {
            (from, to) if from == to => {}
            (from, to) if applied => self.tell_seat(Kind::Resized, id, &format!("resized from {from}m to {to}m, now")),
            (_, to) => self.tell(
                Kind::Expired,
                id,
                format!("the runtime never confirmed its resize to {to}m, which is undone"),
            ),
        }
    }
}
