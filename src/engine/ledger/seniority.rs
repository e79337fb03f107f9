//! Which CPUs of a grant its holder has had longest. Its threads, caches and memory are most likely to be there, so a
//! shrink keeps those unless others are better aligned.

use super::{Allocator, Entry};
use crate::engine::model::CpuSet;
use crate::engine::placement::{self, Request, Shortage};

/// A container's CPUs, in the groups in which it got them, oldest first. No CPU is in two groups.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seniority(Vec<CpuSet>);

impl Seniority {
    /// Takes the CPUs of `held` in the order of `groups`. Any others count as the newest.
    pub fn new(groups: &[CpuSet], held: &CpuSet) -> Self {
        let mut left = held.clone();
        let mut kept = Vec::new();
        for group in groups.iter().chain([held]) {
            kept.extend((group & &left).non_empty());
            left = &left - group;
        }
        Self(kept)
    }

    pub fn groups(&self) -> &[CpuSet] {
        &self.0
    }

    /// The seniority of `cpus`, of which those that are not here yet are the newest.
    pub fn updated_for(&self, cpus: &CpuSet) -> Self {
        Self::new(&self.0, cpus)
    }
}

impl Allocator<'_> {
    /// Answers a request for fewer CPUs than the container has.
    pub(super) fn shrink(&self, entry: &Entry, request: &Request<'_>) -> Result<CpuSet, Shortage> {
        let layout = self.ledger.pools.layout();
        let of_grant = self.ledger.containers.grant(entry).map(|grant| grant.seniority.clone());
        let seniority = of_grant.unwrap_or_default().updated_for(request.current);
        let mut oldest = CpuSet::new();
        let mut next = CpuSet::new();
        for group in seniority.groups() {
            if oldest.len() + group.len() > request.count {
                next = group.clone();
                break;
            }
            oldest |= group;
        }
        // Where the ranking has to choose otherwise, the CPUs that it began with still win a tie.
        let first = seniority.groups().first().unwrap_or(request.current);
        let best = placement::place(layout, &Request { preferred: first, ..*request })?;
        let by_age = placement::place(layout, &Request { free: &next, current: &oldest, ..*request });
        Ok(by_age.ok().filter(|cpus| self.is_as_good(cpus, &best, request)).unwrap_or(best))
    }
}
