//! Who has which CPU, and why. No I/O and no clock: the caller supplies the time and what it saw.
//!
//! The ledger is level-triggered. Events change what each container should have; `delivery`
//! works out the difference from what the runtime and the kernel are believed to hold.

mod admission;
mod adopt;
mod delivery;
mod entry;
mod grant;
mod lifecycle;
mod pod_quota;
mod pools;
mod recollection;
mod recover;
mod resize;
mod settle;

use crate::engine::model::{Container, CpuSet, Id, Kind, NodeSet, Notice, Pod, Quota, Subject, Time, Topology};
use std::collections::BTreeMap;

pub use admission::{Adjustment, MAX_CONTAINERS, Refusal};
pub use delivery::{Change, Delivery};
pub use entry::{Entry, Phase, Reason, Seat, WhyShared};
pub use pools::{Reservation, check_reservation};
pub use recollection::{Checkpoint, SavedContainer, SavedPark};
pub use recover::{ListedContainer, Observed};

use crate::engine::model::policy::Policy;
use crate::engine::placement::Layout;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Active,
    /// kubelet manages the CPUs: watch, and change nothing.
    Standby,
    /// After `unpin-all`: everyone gets everything.
    Released,
}

pub struct Ledger {
    layout: Layout,
    /// The CPUs that pods can be given.
    machine: CpuSet,
    policy: Policy,
    /// Used when the policy names no reservation.
    inferred: Option<Reservation>,
    reserved: CpuSet,
    /// The union of what the entries hold. Only `insert`, `take` and `edit` change it.
    exclusive: CpuSet,
    mode: Mode,
    now: Time,
    /// Boxed, because a tree moves its values about and keeps room for more.
    entries: BTreeMap<Id, Box<Entry>>,
    pods: BTreeMap<Id, PodRecord>,
    /// By pod UID and container name.
    parks: BTreeMap<(Id, String), Park>,
    /// Containers that have stopped, so that a late event does not bring them back.
    departed: BTreeMap<Id, Time>,
    /// From the state file, until the first Synchronize.
    restored: Checkpoint,
    notices: Vec<Notice>,
}

#[derive(Default)]
struct PodRecord {
    pod: Pod,
    members: Vec<Id>,
    last_seen: Time,
    /// With `scope: pod`: the CPUs picked out for the whole pod, and their nodes.
    plan: Option<Plan>,
    /// The pod's own quota, while corepin has it lifted.
    lifted_quota: Option<Quota>,
}

#[derive(Clone)]
struct Plan {
    cpus: CpuSet,
    nodes: NodeSet,
    since: Time,
}

/// CPUs that a stopped container hopes to get back. They are in the shared pool meanwhile.
#[derive(Clone)]
struct Park {
    cpus: CpuSet,
    instance: Id,
    sandbox: Id,
    since: Time,
}

impl Ledger {
    pub fn new(topology: Topology, policy: Policy, restored: Checkpoint) -> Self {
        let mut ledger = Self {
            machine: topology.online.clone(),
            layout: Layout::new(topology),
            policy,
            inferred: None,
            reserved: CpuSet::new(),
            exclusive: CpuSet::new(),
            mode: Mode::Active,
            now: Time::ZERO,
            entries: BTreeMap::new(),
            pods: BTreeMap::new(),
            parks: BTreeMap::new(),
            departed: BTreeMap::new(),
            restored,
            notices: Vec::new(),
        };
        ledger.resolve_reservation();
        ledger
    }

    pub fn advance(&mut self, now: Time) {
        self.now = now;
    }

    pub fn topology(&self) -> &Topology {
        &self.layout.topology
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn get(&self, id: &str) -> Option<&Entry> {
        self.entries.get(id).map(Box::as_ref)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(Box::as_ref)
    }

    /// Pods with a live container, or one that may be about to restart.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(|record| &record.pod)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn announce(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    pub fn tell(&mut self, kind: Kind, id: &str, message: String) {
        let subject = self.entries.get(id).map(|entry| subject(&entry.container));
        self.notices.push(Notice { kind, subject, message });
    }

    pub fn ids(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Id> {
        self.entries().filter(|entry| wanted(entry)).map(|entry| entry.container.id.clone()).collect()
    }

    fn members(&self, uid: &str) -> impl Iterator<Item = &Entry> {
        self.pods.get(uid).into_iter().flat_map(|pod| &pod.members).filter_map(|id| self.get(id))
    }

    fn insert(&mut self, entry: Entry) {
        let container = &entry.container;
        let record = self.pods.entry(container.pod.uid.clone()).or_default();
        record.pod = container.pod.clone();
        record.members.push(container.id.clone());
        self.exclusive |= &entry.held();
        self.entries.insert(container.id.clone(), Box::new(entry));
    }

    fn take(&mut self, id: &str) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        if let Some(record) = self.pods.get_mut(&entry.container.pod.uid) {
            record.members.retain(|member| **member != *id);
            record.last_seen = self.now;
        }
        self.exclusive = &self.exclusive - &entry.held();
        Some(*entry)
    }

    fn edit(&mut self, id: &str, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(id) {
            let others = &self.exclusive - &entry.held();
            change(entry);
            self.exclusive = &others | &entry.held();
        }
    }
}

pub fn subject(container: &Container) -> Subject {
    Subject {
        namespace: container.pod.namespace.clone(),
        pod: container.pod.name.clone(),
        uid: container.pod.uid.to_string(),
        container: container.name.clone(),
    }
}
