//! Decides who has exclusive CPUs. Where everyone else runs is the business of `sharing`.
//!
//! The ledger is made of parts that each guard one invariant, and that anyone may read. `Allocator` reads them to
//! choose CPUs. The files `admission`, `lifecycle`, `resize`, `settings` and `restore` hold the operations that change
//! several parts together, and `rebalance` follows each. What they did comes out as `LedgerEvent`s.

mod admission;
mod allocator;
mod claims;
mod containers;
mod entry;
mod events;
mod grant;
mod grants;
mod growth;
mod lifecycle;
mod parking;
mod pods;
mod pools;
mod queue;
mod rebalance;
mod resize;
mod restore;
mod seniority;
mod settings;
mod stopped;
#[cfg(test)]
pub(super) mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

pub use admission::Admission;
pub use allocator::Allocator;
use allocator::Decision;
use claims::Claims;
pub use claims::PreparedClaim;
pub use containers::Containers;
pub use entry::{Assignment, Entry, Existing, Wait};
pub use events::{Cause, End, LedgerEvent, Refusal};
pub use grant::{Grant, Holder, Reason};
use growth::Growth;
pub use parking::Park;
use parking::Parking;
use pods::Pods;
pub use pools::{Pools, Reservation, check_reservation};
use queue::Queue;
pub use queue::Waiting;
pub use restore::{Candidate, Contents};
pub use seniority::Seniority;
pub use settings::StuckGrant;
use stopped::Stopped;

use crate::engine::model::policy::Policy;
use crate::engine::model::{ContainerId, CpuSet, PodUid, Time, Topology, WhyShared};

/// Forty times what kubelet allows by default, at two containers a pod.
pub const MAX_CONTAINERS: usize = 10_000;
/// How long CPUs stay parked, and how long stopped containers and empty pods are remembered.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Active,
    /// kubelet manages the CPUs: watch, and change nothing.
    Standby,
    /// After `unpin-all`: every container gets every CPU.
    Unpinned,
}

impl Mode {
    /// Why nothing is pinned in this mode, if nothing is.
    pub fn allows_grants(self) -> Result<(), WhyShared> {
        match self {
            Self::Active => Ok(()),
            Self::Standby => Err(WhyShared::Standby),
            Self::Unpinned => Err(WhyShared::Unpinned),
        }
    }
}

/// The parts are public for reading. Their methods that change them are private to this module.
#[derive(Clone)]
pub struct Ledger {
    pub pools: Pools,
    pub containers: Containers,
    pub parking: Parking,
    pub pods: Pods,
    pub stopped: Stopped,
    pub queue: Queue,
    pub growth: Growth,
    pub claims: Claims,
    policy: Policy,
    mode: Mode,
    now: Time,
    /// The pods that `rebalance` looks at besides those that have just changed.
    unsettled: BTreeSet<PodUid>,
    events: Vec<LedgerEvent>,
}

impl Ledger {
    pub fn new(topology: Topology, policy: Policy) -> Self {
        Self {
            pools: Pools::new(topology, policy.reserved.clone()),
            containers: Containers::default(),
            parking: Parking::default(),
            pods: Pods::default(),
            stopped: Stopped::default(),
            queue: Queue::default(),
            growth: Growth::default(),
            claims: Claims::default(),
            policy,
            mode: Mode::Active,
            now: Time::ZERO,
            unsettled: BTreeSet::new(),
            events: Vec::new(),
        }
    }

    pub fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn allocator(&self) -> Allocator<'_> {
        Allocator { ledger: self, withheld: CpuSet::new() }
    }

    /// The exclusive CPUs that the container runs on. A shared container has none.
    pub fn cpus_in_use(&self, entry: &Entry) -> CpuSet {
        self.containers.grant(entry).map(|grant| grant.in_use(self.pools.topology())).unwrap_or_default()
    }

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<LedgerEvent> {
        std::mem::take(&mut self.events)
    }

    fn announce(&mut self, id: &ContainerId, cause: Cause) {
        self.events.push(LedgerEvent::Assigned { id: id.clone(), cause });
    }

    fn insert(&mut self, entry: Entry) {
        self.queue.remove(&entry.container);
        self.pods.touch(&entry.container.pod, self.now);
        self.pods.set_requester(&entry.container.pod.uid, &entry.container.name, entry.requester);
        self.containers.insert(entry);
    }
}
