//! Decides who has which CPUs, and why. The result is a `Target` for each container.
//!
//! The ledger knows nothing of cgroups, updates or the runtime's records. It is made of parts that each guard one
//! invariant: `Pools`, `Containers`, `Parking`, `Pods`, `Stopped`, `Queue`, `Growth` and `Loans`. `Allocator` reads
//! them to choose CPUs. The other files hold the operations that change several parts together.

mod admission;
mod allocator;
mod containers;
mod describe;
mod eligibility;
mod entry;
mod grants;
mod growth;
mod hardware;
mod homes;
mod lending;
mod lifecycle;
mod meters;
mod parking;
mod pod_level;
mod pods;
mod pools;
mod queue;
mod rebalance;
mod resize;
mod restore;
mod seniority;
mod settings;
mod sharing;
mod stopped;
mod targets;

use std::time::Duration;

pub use admission::{Admission, Refusal};
use allocator::{Allocator, Decision};
use containers::Containers;
pub use entry::{Assignment, Entry, Existing, Grant, Reason, WhyShared};
use growth::Growth;
pub use homes::Home;
use lending::Loans;
use meters::Meters;
pub use meters::Readings;
pub use parking::Park;
use parking::Parking;
use pods::Pods;
use pools::Pools;
pub use pools::{Reservation, check_reservation};
use queue::Queue;
pub use queue::Waiting;
pub use seniority::Seniority;
use stopped::Stopped;

use crate::engine::model::policy::{Memory, Policy};
use crate::engine::model::{Container, CpuSet, Id, Kind, Notice, Pod, Requester, Time, Topology};
use crate::engine::placement::MemoryRoom;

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

#[derive(Clone)]
pub struct Ledger {
    policy: Policy,
    mode: Mode,
    now: Time,
    pools: Pools,
    containers: Containers,
    parking: Parking,
    pods: Pods,
    stopped: Stopped,
    queue: Queue,
    growth: Growth,
    loans: Loans,
    meters: Meters,
    /// Before Linux 6.2 every change of a cpuset resets the affinity that threads have set for themselves.
    kernel_keeps_affinity: bool,
    /// The container whose creation is being answered, so that its environment is still open.
    unanswered: Option<Id>,
    /// Whether a container that has started has been granted further CPUs since this was last asked.
    started_container_grew: bool,
    notices: Vec<Notice>,
}

impl Ledger {
    pub fn new(topology: Topology, policy: Policy) -> Self {
        Self {
            pools: Pools::new(topology, policy.reserved.clone()),
            policy,
            mode: Mode::Active,
            now: Time::ZERO,
            containers: Containers::default(),
            parking: Parking::default(),
            pods: Pods::default(),
            stopped: Stopped::default(),
            queue: Queue::default(),
            growth: Growth::default(),
            loans: Loans::default(),
            meters: Meters::default(),
            kernel_keeps_affinity: true,
            unanswered: None,
            started_container_grew: false,
            notices: Vec::new(),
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

    pub fn topology(&self) -> &Topology {
        self.pools.topology()
    }

    /// The CPUs that pods can use.
    pub fn machine(&self) -> &CpuSet {
        self.pools.machine()
    }

    pub fn reserved(&self) -> &CpuSet {
        self.pools.reserved()
    }

    pub fn exclusive(&self) -> &CpuSet {
        self.containers.exclusive()
    }

    /// The CPUs that could be granted if nothing were.
    pub fn grantable(&self) -> CpuSet {
        self.pools.grantable()
    }

    /// The CPUs that can still be granted.
    pub fn free(&self) -> CpuSet {
        self.allocator().free()
    }

    pub fn shared(&self) -> CpuSet {
        self.shared_without(self.exclusive())
    }

    /// The CPUs that are kept for stopped containers.
    pub fn parked(&self) -> CpuSet {
        &self.parking.cpus() & &self.allocator().unheld()
    }

    /// What pinned containers have claimed of each node's memory.
    pub fn memory_room(&self) -> &MemoryRoom {
        self.containers.memory_room()
    }

    pub fn get(&self, id: &str) -> Option<&Entry> {
        self.containers.get(id)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.containers.iter()
    }

    pub fn entries_of_pod(&self, uid: &str) -> impl Iterator<Item = &Entry> {
        self.containers.of_pod(uid)
    }

    /// The pods with a live container, or with one that may be about to restart.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter()
    }

    /// The containers that were refused and are still asking, in the order in which they first asked.
    pub fn waiting(&self) -> impl Iterator<Item = &Waiting> {
        self.queue.iter()
    }

    /// The most CPUs that one more container could get on a single NUMA node.
    pub fn largest_single_node_request(&self) -> usize {
        self.allocator().largest_single_node_request()
    }

    /// Whether the container's namespace is in `trustedNamespaces`.
    pub fn is_trusted(&self, container: &Container) -> bool {
        eligibility::is_trusted(container, &self.policy)
    }

    /// How many exclusive CPUs the container asks for, leaving aside what is free and the rest of its pod.
    pub fn requested_cpus(&self, container: &Container) -> Result<usize, WhyShared> {
        eligibility::requested_cpus(container, &self.policy, self.mode)
    }

    fn is_virtual_machine(&self, container: &Container) -> bool {
        eligibility::is_virtual_machine(container, &self.policy)
    }

    pub fn take_started_container_grew(&mut self) -> bool {
        std::mem::take(&mut self.started_container_grew)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    fn shared_without(&self, exclusive: &CpuSet) -> CpuSet {
        if self.mode == Mode::Unpinned { self.machine().clone() } else { self.pools.shared(exclusive) }
    }

    fn allocator(&self) -> Allocator<'_> {
        Allocator {
            policy: &self.policy,
            mode: self.mode,
            now: self.now,
            pools: &self.pools,
            containers: &self.containers,
            parking: &self.parking,
            pods: &self.pods,
            growth: &self.growth,
            withheld: CpuSet::new(),
        }
    }

    fn notify(&mut self, kind: Kind, id: &str, message: String) {
        if let Some(entry) = self.containers.get(id) {
            self.notices.push(Notice::about(entry.container.subject(), kind, message));
        }
    }

    fn insert(&mut self, entry: Entry) {
        self.queue.remove(&entry.container);
        self.pods.touch(&entry.container.pod, self.now);
        self.pods.set_requester(&entry.container.pod.uid, &entry.container.name, entry.requester);
        self.containers.insert(entry);
    }

    /// Whose request a container shows that is new to the ledger. A restart shows the same as its first instance.
    fn requester_of(&self, container: &Container) -> Requester {
        if let Some(decided) = container.noted_requester.or(self.pods.requester(container)) {
            return decided;
        }
        let uid = &container.pod.uid;
        // A pod's resize shows in its live pod-level containers, also where the runtime does not announce it.
        let shown_by_sibling = self.containers.pod_level(uid).map(|other| other.container.shown_millis()).max();
        let pod_millis = self.pods.resized_millis(uid).or(shown_by_sibling).unwrap_or(container.pod.millis);
        let siblings: Vec<&Container> = self.containers.of_pod(uid).map(|other| &other.container).collect();
        Requester::infer(container, &siblings, pod_millis)
    }

    /// Whether the policy and the container's annotations ask for its memory to be bound.
    pub fn binds_memory(&self, container: &Container) -> bool {
        eligibility::rules(container, &self.policy).memory == Memory::Local
    }

    /// The rules that hold between any two inputs. In a release build this does nothing.
    fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        self.containers.check_invariant();
        self.pools.check_invariant(self.exclusive());
        self.parking.check_invariant(&self.containers);
        self.pods.check_invariant(&self.containers);
        self.growth.check_invariant(self.exclusive());
        self.loans.check_invariant(&self.containers);
    }
}
