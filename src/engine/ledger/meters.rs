//! How much the shared containers have used and waited between the last two audits.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Entry, Ledger, Mode};
use crate::engine::model::policy::{Lending, SharedLocality};
use crate::engine::model::{Id, Phase, Time, Usage};

/// An audit can follow another at once, and so short a time says little.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

/// The counters that could be read, by container id.
pub type Readings = BTreeMap<Id, Usage>;

/// Averages over a time, in thousandths of a CPU and of that time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Load {
    pub used_millis: u64,
    pub waited_millis: Option<u64>,
}

impl Load {
    /// `None` if a counter has run backwards.
    pub fn between(earlier: &Usage, later: &Usage, interval: Duration) -> Option<Self> {
        let rate = |time: Duration| {
            let millis = time.as_micros() * 1000 / interval.as_micros().max(1);
            u64::from(u32::try_from(millis).unwrap_or(u32::MAX))
        };
        let waited_millis = match (earlier.waited, later.waited) {
            (Some(earlier), Some(later)) => Some(rate(later.checked_sub(earlier)?)),
            _ => None,
        };
        Some(Self { used_millis: rate(later.used.checked_sub(earlier.used)?), waited_millis })
    }
}

#[derive(Clone, Default)]
pub(super) struct Meters {
    read_at: Time,
    readings: Readings,
    loads: BTreeMap<Id, Load>,
}

impl Meters {
    pub fn load(&self, id: &str) -> Option<Load> {
        self.loads.get(id).copied()
    }
}

impl Ledger {
    /// The containers whose counters an audit should read. There are none unless a setting needs them.
    pub fn to_meter(&self) -> impl Iterator<Item = &Entry> {
        let is_needed = self.policy.shared.locality != SharedLocality::None || self.policy.lending != Lending::None;
        let is_needed = is_needed && self.mode == Mode::Active;
        self.entries().filter(move |entry| is_needed && entry.phase == Phase::Running && entry.grant().is_none())
    }

    /// Takes an audit's readings, and acts on them.
    pub fn meter(&mut self, readings: Readings) {
        let interval = self.now.saturating_sub(self.meters.read_at);
        if interval < SHORTEST_INTERVAL {
            return;
        }
        let load = |(id, later): (&Id, &Usage)| {
            Some((id.clone(), Load::between(self.meters.readings.get(id)?, later, interval)?))
        };
        self.meters = Meters { loads: readings.iter().filter_map(load).collect(), readings, read_at: self.now };
        self.move_from_busy_homes();
        self.estimate_reclaimed(interval);
    }
}
