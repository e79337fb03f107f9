//! The part of step 1 that reads CPU counters. It reads none unless homes or lending are on.

use std::time::Duration;

use super::enforce::workload_cgroup;
use super::ledger::{Entry, Readings};
use super::model::Time;
use super::observe::Observed;
use super::{Cgroups, Engine};

/// An owner that turns busy shows it in the next sample, or in the one after.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

impl Engine {
    /// When to send `Input::Sample`, unless another input comes first.
    pub fn next_sample(&self) -> Option<Time> {
        self.ledger.owners().next().map(|_| self.next_sample)
    }

    pub(super) fn observe_usage(&mut self, now: Time, observed: &mut Observed, cgroups: &dyn Cgroups) {
        if observed.is_audit {
            observed.shared_usage = Some(read(self.ledger.to_meter(), cgroups));
        }
        if self.next_sample().is_some_and(|due| now >= due) {
            self.next_sample = now + SAMPLE_INTERVAL;
            observed.owner_usage = Some(read(self.ledger.owners(), cgroups));
        }
    }
}

fn read<'a>(entries: impl Iterator<Item = &'a Entry>, cgroups: &dyn Cgroups) -> Readings {
    let reading =
        |entry: &Entry| Some((entry.container.id.clone(), cgroups.usage(workload_cgroup(&entry.container)?)?));
    entries.filter_map(reading).collect()
}
