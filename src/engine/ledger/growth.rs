//! Room to grow. A container with `grow-to: "4"` and 2 CPUs is placed where 4 fit. The other 2 are its *spare* CPUs:
//! they stay in the shared pool, and other grants take them last among equally good choices.

use std::collections::BTreeMap;

use super::{Allocator, Entry, Ledger};
use crate::engine::model::{CpuSet, Id};
use crate::engine::placement::{self, Request};

/// Invariant: no spare CPU is in a grant.
#[derive(Clone, Default)]
pub(super) struct Growth {
    spare: BTreeMap<Id, CpuSet>,
}

impl Growth {
    pub fn of(&self, id: &str) -> CpuSet {
        self.spare.get(id).cloned().unwrap_or_default()
    }

    pub fn check_invariant(&self, exclusive: &CpuSet) {
        debug_assert!(self.spare.values().all(|spare| !spare.intersects(exclusive)), "a spare CPU is granted");
    }
}

impl Allocator<'_> {
    /// The spare CPUs of all but `entry` and those that share its grant.
    pub fn spare_of_others(&self, entry: &Entry) -> CpuSet {
        let is_same_grant = |other: &Entry| {
            let in_same_pod = other.container.pod.uid == entry.container.pod.uid;
            other.container.id == entry.container.id || (in_same_pod && other.is_pod_level() && entry.is_pod_level())
        };
        let of_others = self
            .growth
            .spare
            .iter()
            .filter(|(id, _)| self.containers.get(id).is_some_and(|other| !is_same_grant(other)));
        of_others.map(|(_, spare)| spare).collect()
    }

    /// For a container without CPUs: an answer to `request` that lies within a grant of its `grow-to` size.
    pub fn with_room_to_grow(&self, entry: &Entry, request: &Request<'_>) -> Option<CpuSet> {
        let grow_to = entry.container.annotations.grow_to?;
        if grow_to <= request.count || !request.current.is_empty() {
            return None;
        }
        let unexpected = request.free - request.expected;
        let room =
            placement::place(self.pools.layout(), &Request { count: grow_to, free: &unexpected, ..*request }).ok()?;
        placement::place(self.pools.layout(), &Request { free: &room, ..*request }).ok()
    }
}

impl Ledger {
    /// The free CPUs that the container would grow onto.
    pub fn spare_cpus(&self, entry: &Entry) -> CpuSet {
        self.growth.of(&entry.container.id)
    }

    /// Finds spare CPUs for the containers that have none, or have lost some.
    pub(super) fn find_room_to_grow(&mut self) {
        let mut lacking: BTreeMap<Id, usize> = BTreeMap::new();
        for entry in self.containers.iter() {
            if let (Some(grow_to), Some(grant)) = (entry.container.annotations.grow_to, entry.grant())
                && grow_to > grant.cpus.len()
            {
                lacking.insert(entry.container.id.clone(), grow_to - grant.cpus.len());
            }
        }
        let free = self.free();
        self.growth.spare.retain(|id, spare| lacking.get(id) == Some(&spare.len()) && spare.is_subset(&free));
        for (id, count) in lacking {
            if self.growth.spare.contains_key(&id) || count > free.len() {
                continue;
            }
            let Some(entry) = self.containers.get(&id) else { continue };
            let has = entry.assignment.cpus();
            if let Ok(grown) = self.allocator().place(entry, has.len() + count, &(&has & self.machine())) {
                self.growth.spare.insert(id, &grown.grant.cpus & &free);
            }
        }
    }
}
