//! Room to grow. A container with `grow-to: "4"` and 2 CPUs is placed where 4 fit. The other 2 are its *growth CPUs*:
//! they stay in the shared pool, and other grants take them last among equally good choices.

use std::collections::BTreeMap;

use super::{Allocator, Entry, Holder, Ledger};
use crate::engine::model::CpuSet;
use crate::engine::placement::{self, Request};

/// Invariant: no growth CPU is in a grant.
#[derive(Clone, Default)]
pub struct Growth(BTreeMap<Holder, CpuSet>);

impl Growth {
    /// The free CPUs that the container would grow onto.
    pub fn of(&self, entry: &Entry) -> CpuSet {
        self.0.get(&entry.holder()).cloned().unwrap_or_default()
    }

    pub(super) fn cpus(&self) -> CpuSet {
        self.0.values().collect()
    }

    pub(super) fn of_others(&self, entry: &Entry) -> CpuSet {
        let own = entry.holder();
        self.0.iter().filter(|(holder, _)| **holder != own).map(|(_, cpus)| cpus).collect()
    }

    pub(super) fn check_invariant(&self, exclusive: &CpuSet) {
        debug_assert!(self.0.values().all(|cpus| !cpus.intersects(exclusive)), "a growth CPU is granted");
    }
}

impl Allocator<'_> {
    /// For a container without CPUs: an answer to `request` that lies within a grant of its `grow-to` size.
    pub(super) fn with_room_to_grow(&self, entry: &Entry, request: &Request<'_>) -> Option<CpuSet> {
        let grow_to = entry.container.annotations.grow_to?;
        if grow_to <= request.count || !request.current.is_empty() {
            return None;
        }
        let layout = self.ledger.pools.layout();
        let unexpected = request.free - request.expected;
        let room = placement::place(layout, &Request { count: grow_to, free: &unexpected, ..*request }).ok()?;
        placement::place(layout, &Request { free: &room, ..*request }).ok()
    }
}

impl Ledger {
    /// Finds growth CPUs for the grants that have none, or have lost some.
    pub(super) fn find_room_to_grow(&mut self) {
        let mut lacking = BTreeMap::new();
        for (entry, grant) in self.containers.pinned() {
            if let Some(grow_to) = entry.container.annotations.grow_to.filter(|size| *size > grant.cpus.len()) {
                lacking.insert(entry.holder(), (entry, grow_to - grant.cpus.len()));
            }
        }
        let free = self.allocator().free();
        let is_still_right =
            |holder: &Holder, cpus: &CpuSet| lacking.get(holder).is_some_and(|(_, count)| *count == cpus.len());
        self.growth.0.retain(|holder, cpus| is_still_right(holder, cpus) && cpus.is_subset(&free));
        for (holder, (entry, count)) in lacking {
            if self.growth.0.contains_key(&holder) || count > free.len() {
                continue;
            }
            let has = self.containers.granted(entry);
            if let Ok(grown) = self.allocator().place(entry, has.len() + count, &(&has & self.pools.machine())) {
                self.growth.0.insert(holder, &grown.grant.cpus & &free);
            }
        }
    }
}
