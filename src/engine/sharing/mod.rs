//! Decides where the containers without a grant run: the shared pool, a home in it, the reserved CPUs, whatever
//! they may borrow, and the fences around them and the host. It reads the ledger, and the ledger knows nothing of it.

mod fences;
mod homes;
mod lending;
mod meters;
mod pools;

use std::collections::BTreeSet;

pub use fences::fence_targets;
pub use homes::{HomeChange, Homes, WhyMoved};
pub use lending::Lending;
pub use meters::{Meters, Readings};
use pools::ReservedRequests;
pub use pools::{WhyReserved, has_own_shared_pool, pool, reserved_pool, shared_pool, why_reserved};

use super::ledger::{Entry, Ledger};
use super::model::policy::{Fences, Pool};
use super::model::{CpuSet, PodUid, Time};

#[derive(Default)]
pub struct Sharing {
    pub homes: Homes,
    pub lending: Lending,
    pub reserved_requests: ReservedRequests,
    meters: Meters,
    /// Before Linux 6.2 every change of a cpuset resets the affinity that threads have set for themselves.
    pub kernel_resets_affinity: bool,
}

impl Sharing {
    /// Call it after every change of the ledger. `changed` is what `Ledger::rebalance` has returned.
    pub fn follow(&mut self, ledger: &Ledger, changed: &BTreeSet<PodUid>, now: Time) -> Vec<HomeChange> {
        self.reserved_requests.follow(ledger, changed);
        self.lending.follow(ledger, now);
        self.homes.follow(ledger, &self.meters, changed, now)
    }

    /// The setting `fences`, as far as this kernel can bear it.
    pub fn fences(&self, ledger: &Ledger) -> Fences {
        fences::fences_in_force(ledger, self.kernel_resets_affinity)
    }

    /// Takes the counters of the containers in `Meters::wanted`, and acts on them.
    pub fn meter(&mut self, ledger: &Ledger, readings: &Readings, now: Time) -> Vec<HomeChange> {
        let Some(interval) = self.meters.update(readings, now) else { return Vec::new() };
        self.lending.estimate_reclaimed(ledger, &self.meters, interval);
        self.homes.relieve(ledger, &self.meters, now)
    }

    /// The CPUs that the container has beside its grant, or instead of one. `shared` is the shared pool, which the
    /// caller works out once for all containers.
    pub fn cpus(&self, ledger: &Ledger, entry: &Entry, shared: &CpuSet) -> CpuSet {
        match pool(ledger, entry) {
            Pool::Exclusive => CpuSet::new(),
            // The reserved CPUs stay put, so its cpuset is not rewritten whenever another container is pinned.
            Pool::Mixed if self.kernel_resets_affinity => reserved_pool(ledger),
            Pool::Mixed => shared.clone(),
            Pool::Reserved => reserved_pool(ledger),
            // It is being resized out of the exclusive pool, and nobody else may use its old CPUs yet.
            Pool::Shared if ledger.containers.confirmed_grant(entry).is_some() => {
                pools::shared_beside(ledger, &(ledger.containers.exclusive() - &ledger.containers.held(entry)))
            }
            Pool::Shared => {
                let at_home = self.homes.of(&entry.container).and_then(|home| (home & shared).non_empty());
                at_home.unwrap_or_else(|| shared.clone())
            }
        }
    }
}
