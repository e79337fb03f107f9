//! The ids of containers that have stopped. Events can come out of order, and a late one must not bring one back.

use std::collections::BTreeMap;

use super::{MAX_CONTAINERS, REMEMBERED_FOR};
use crate::engine::model::{ContainerId, Time};

/// Invariant: it holds at most `MAX_CONTAINERS` ids.
#[derive(Clone, Default)]
pub struct Stopped {
    since: BTreeMap<ContainerId, Time>,
}

impl Stopped {
    pub fn contains(&self, id: &ContainerId) -> bool {
        self.since.contains_key(id)
    }

    pub(super) fn insert(&mut self, id: ContainerId, now: Time) {
        if self.since.len() >= MAX_CONTAINERS {
            self.forget_older_half();
        }
        self.since.insert(id, now);
        debug_assert!(self.since.len() <= MAX_CONTAINERS);
    }

    pub(super) fn remove(&mut self, id: &ContainerId) {
        self.since.remove(id);
    }

    pub(super) fn expire(&mut self, now: Time) {
        self.since.retain(|_, since| now.saturating_sub(*since) < REMEMBERED_FOR);
    }

    fn forget_older_half(&mut self) {
        let mut times: Vec<Time> = self.since.values().copied().collect();
        times.sort_unstable();
        let median = times[times.len() / 2];
        self.since.retain(|_, since| *since > median);
    }
}
