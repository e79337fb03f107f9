//! How much the shared containers have used and waited between the last two audits.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::engine::ledger::{Entry, Ledger, Mode};
use crate::engine::model::policy::{Lending, SharedLocality};
use crate::engine::model::{ContainerId, Phase, Time, Usage};

/// An audit can follow another at once, and so short a time says little.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

/// The counters that could be read.
pub type Readings = BTreeMap<ContainerId, Usage>;

/// Averages over a time, in thousandths of a CPU and of that time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Load {
    pub used_millis: u64,
    pub waited_millis: Option<u64>,
}

impl Load {
    /// `None` if the counters are not of the same cgroup.
    pub fn between(earlier: &Usage, later: &Usage, interval: Duration) -> Option<Self> {
        let rate = |time: Duration| {
            let millis = time.as_micros() * 1000 / interval.as_micros().max(1);
            u64::from(u32::try_from(millis).unwrap_or(u32::MAX))
        };
        let gained = later.since(earlier)?;
        Some(Self { used_millis: rate(gained.used), waited_millis: gained.waited.map(rate) })
    }
}

#[derive(Default)]
pub struct Meters {
    read_at: Time,
    readings: Readings,
    loads: BTreeMap<ContainerId, Load>,
}

impl Meters {
    /// The containers whose counters an audit should read. There are none unless a setting needs them.
    pub fn wanted(ledger: &Ledger) -> impl Iterator<Item = &Entry> {
        let policy = ledger.policy();
        let is_needed = policy.shared.locality != SharedLocality::None || policy.lending != Lending::None;
        let is_needed = is_needed && ledger.mode() == Mode::Active;
        ledger.containers.iter().filter(move |entry| is_needed && entry.phase == Phase::Running && !entry.is_pinned())
    }

    pub(super) fn load(&self, id: &ContainerId) -> Option<Load> {
        self.loads.get(id).copied()
    }

    /// Returns the time since the last readings, unless that is too short and these are dropped.
    pub(super) fn update(&mut self, readings: &Readings, now: Time) -> Option<Duration> {
        let interval = Some(now.saturating_sub(self.read_at)).filter(|interval| *interval >= SHORTEST_INTERVAL)?;
        let load = |(id, later): (&ContainerId, &Usage)| {
            Some((id.clone(), Load::between(self.readings.get(id)?, later, interval)?))
        };
        *self = Self { loads: readings.iter().filter_map(load).collect(), readings: readings.clone(), read_at: now };
        Some(interval)
    }
}
