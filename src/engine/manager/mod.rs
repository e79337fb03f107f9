//! The core's one entrance: takes an event and the time, and returns what to tell the runtime.
//!
//! For each event the manager looks at the kernel where it has to, lets the ledger decide, and then
//! enforces the decision. It reaches the kernel only through the `Cgroups` that it is handed, so the
//! daemon, `corepin simulate` and the simulation all run this same code.

mod enforce;
mod host;
mod inspect;
mod kernel;
mod partitions;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::time::Duration;

use enforce::Ride;
pub use kernel::{CgroupError, Cgroups, NoCgroups, Partition};

use crate::engine::ledger::{Adjustment, Change, Ledger, ListedContainer, Mode, Observed, Phase, Refusal};
use crate::engine::model::{CgroupPath, Container, Id, Kind, Notice, Resources, Time};

/// kubelet lowers a pod's quota only after the containers have been resized.
const SECOND_LOOK: Duration = Duration::from_secs(1);

pub enum Event {
    Synchronize(Vec<ListedContainer>),
    Create(Container),
    PostCreate(Container),
    Start(Container),
    PostStart(Container),
    /// The container as it is, and what kubelet asks for.
    Resize(Container, Box<Resources>),
    PostResize(Container),
    Stop(Id),
    Remove(Id),
    /// By sandbox id; also sent for a pod's removal.
    StopPod(Id),
}

#[derive(Debug, Default)]
pub struct Reply {
    pub adjustment: Option<Adjustment>,
    pub updates: Vec<Change>,
}

/// How the connected runtime behaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runtime {
    /// CRI-O applies only the fields it is sent, forgets them when it restarts, and stalls on an
    /// update to a terminating container.
    pub is_crio: bool,
    /// Updates outside a reply do not deadlock it.
    pub takes_pushes: bool,
}

pub struct Manager {
    ledger: Ledger,
    runtime: Runtime,
    synchronized: bool,
    /// kubelet copies a container's limit from the runtime's record into the pod's status.
    under_kubelet: bool,
    pods_root: Option<CgroupPath>,
    /// Partitions may exist, made by this process or an earlier one.
    partitioned: bool,
    /// `None` until this process has set the partitions once.
    partitions: Option<Vec<Partition>>,
    partition_trouble: Option<String>,
    write_trouble: Option<String>,
    audit_interval: Duration,
    next_audit: Time,
    /// The runtime may still be applying the last reply's updates.
    busy_until: Time,
    /// The containers in an unsolicited call that has not returned.
    pushed: Option<Vec<Change>>,
    /// Something was enforced while that call was in flight.
    push_overtaken: bool,
    /// The pod of a create whose cgroup writes wait for `replied`.
    unwritten: Option<Id>,
    now: Time,
}

impl Manager {
    pub fn new(ledger: Ledger, partitioned: bool, audit_interval: Duration) -> Self {
        Self {
            ledger,
            runtime: Runtime::default(),
            synchronized: false,
            under_kubelet: false,
            pods_root: None,
            partitioned,
            partitions: None,
            partition_trouble: None,
            write_trouble: None,
            audit_interval,
            next_audit: Time::ZERO,
            busy_until: Time::ZERO,
            pushed: None,
            push_overtaken: false,
            unwritten: None,
            now: Time::ZERO,
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.ledger.take_notices()
    }

    pub fn is_synchronized(&self) -> bool {
        self.synchronized
    }

    pub fn is_partitioned(&self) -> bool {
        self.partitioned
    }

    pub fn connected(&mut self, runtime: Runtime) {
        self.runtime = runtime;
    }

    pub fn disconnected(&mut self) {
        (self.synchronized, self.pushed) = (false, None);
    }

    fn advance(&mut self, now: Time) {
        self.now = now;
        self.ledger.advance(now);
    }

    pub fn handle(&mut self, now: Time, event: Event, kernel: &mut dyn Cgroups) -> Result<Reply, Refusal> {
        self.replied(kernel);
        self.advance(now);
        // The runtime sends one request at a time, so it has finished with the last reply.
        self.busy_until = now;
        if now >= self.next_audit + self.audit_interval && !matches!(event, Event::Synchronize(_)) {
            // A busy node leaves the timer no quiet moment.
            self.audit(kernel);
        }
        let mut reply = Reply::default();
        let (ride, pod) = match event {
            Event::Synchronize(found) => {
                self.synchronize(found, kernel);
                (Ride::Reply, None)
            }
            Event::Create(container) => {
                let (id, pod) = (container.id.clone(), container.pod.uid.clone());
                self.find_pods_root(&container, kernel);
                let created =
                    self.ledger.create(container, |ledger| inspect::drop_exited(ledger, self.runtime, kernel));
                reply.adjustment = created.inspect_err(|_| drop(self.enforce(Ride::None, kernel)))?;
                self.unwritten = Some(pod);
                (Ride::Create(id), None)
            }
            Event::PostCreate(container) => {
                self.take_in(&container, Phase::Created, kernel);
                self.ledger.reach(&container.id, Phase::Created);
                (Ride::None, None)
            }
            Event::Start(container) => {
                self.take_in(&container, Phase::Created, kernel);
                self.ledger.reach(&container.id, Phase::Starting);
                match self.ledger.get(&container.id).is_some_and(|entry| entry.seat.grant().is_some()) {
                    // The last moment before its first instruction: trust nothing that was sent.
                    true => self.look_at_all(kernel),
                    false => self.look_at(&container.id, kernel),
                }
                (Ride::None, Some(container.pod.uid))
            }
            Event::PostStart(container) => {
                self.take_in(&container, Phase::Running, kernel);
                self.look_at(&container.id, kernel);
                // Repair while it still counts as in doubt, so that its update is sent again.
                self.write_due(kernel);
                self.ledger.started(&container.id, Some(&container.resources));
                (Ride::None, None)
            }
            Event::Resize(container, asked) => {
                reply.updates.extend(self.resize(&container, &asked, kernel)?);
                self.supersede(&reply.updates, kernel);
                (Ride::Resize(container.id), Some(container.pod.uid))
            }
            Event::PostResize(container) => {
                self.take_in(&container, Phase::Running, kernel);
                self.ledger.confirm_resize(&container.id, &container.resources);
                self.look_at(&container.id, kernel);
                self.next_audit = self.next_audit.min(now + SECOND_LOOK);
                (Ride::None, Some(container.pod.uid))
            }
            Event::Stop(id) => {
                let pod = self.ledger.get(&id).map(|entry| entry.container.pod.uid.clone());
                self.ledger.stop(&id);
                (Ride::Reply, pod)
            }
            Event::Remove(id) => {
                self.ledger.remove(&id);
                (Ride::None, None)
            }
            Event::StopPod(sandbox) => {
                self.ledger.stop_pod(&sandbox);
                (Ride::None, None)
            }
        };
        reply.updates.splice(0..0, self.enforce(ride, kernel));
        if let Some(pod) = pod {
            self.review_pod_quotas(Some(&pod), kernel);
        }
        Ok(reply)
    }

    /// Does what a create left until the runtime had its reply. The container cannot start before this
    /// is done, because its start is an event too.
    pub fn replied(&mut self, kernel: &mut dyn Cgroups) {
        if let Some(pod) = self.unwritten.take() {
            self.write_due(kernel);
            self.review_pod_quotas(Some(&pod), kernel);
        }
    }

    /// For any event but a create, which may be the first that is heard of a container.
    fn take_in(&mut self, container: &Container, phase: Phase, kernel: &mut dyn Cgroups) {
        if self.ledger.get(&container.id).is_none() {
            self.find_pods_root(container, kernel);
            self.ledger.ensure(container, phase);
        }
    }

    fn resize(
        &mut self,
        container: &Container,
        asked: &Resources,
        kernel: &mut dyn Cgroups,
    ) -> Result<Option<Change>, Refusal> {
        let id = &container.id;
        self.take_in(container, Phase::Running, kernel);
        self.resolve_resize(id, Some(container.resources.shares), kernel);
        // Growing onto a CPU is as much a first instruction as starting on it.
        if self.ledger.mode() == Mode::Active {
            self.look_at_all(kernel);
        }
        // An undone resize may have brought back CPUs that have gone since.
        self.ledger.settle();
        let before = self.ledger.get(id).map(|entry| entry.container.resources.millis());
        self.ledger.resize(id, asked).inspect_err(|_| drop(self.enforce(Ride::None, kernel)))?;
        // Whoever is pinned as a result must be out of the pool before this container is given it.
        self.ledger.settle();
        let Some(entry) = self.ledger.get(id) else { return Ok(None) };
        let can_write = kernel.obstacle().is_none() && entry.delivery.seen && !entry.delivery.write_failed;
        let new_limit = before != Some(entry.container.resources.millis());
        if self.under_kubelet && can_write && new_limit && self.ledger.wants_quota_off(entry) {
            self.ledger.show_quota(id);
        }
        Ok(self.ledger.take_own_update(id, !(self.runtime.is_crio && can_write)))
    }

    /// Ends a resize whose confirmation never came, by the cgroup's word or else the runtime's.
    fn resolve_resize(&mut self, id: &str, reported_shares: Option<u64>, kernel: &mut dyn Cgroups) {
        let Some(entry) = self.ledger.get(id).filter(|entry| entry.is_resizing()) else { return };
        let weight = entry.container.cgroup.as_ref().and_then(|cgroup| kernel.weight(cgroup));
        self.ledger
            .resolve_resize(id, |shares| weight.map_or(reported_shares == Some(shares), |weight| weight.fits(shares)));
    }

    fn synchronize(&mut self, found: Vec<ListedContainer>, kernel: &mut dyn Cgroups) {
        if let Some(known) = found.iter().find(|found| found.container.pod.qos.is_some()) {
            self.find_pods_root(&known.container, kernel);
        }
        let found = self.observe_listed(found, kernel);
        let disagrees = |(found, observed): &(ListedContainer, Option<Observed>)| {
            let (container, actual) = (&found.container, &observed.as_ref()?.cpus);
            (*actual != container.resources.cpus && !container.resources.cpus.is_empty())
                .then(|| (container.id.clone(), container.resources.cpus.clone(), actual.clone()))
        };
        let disagreements: Vec<_> = found.iter().filter_map(disagrees).collect();
        self.ledger.recover(found, self.runtime.is_crio);
        self.synchronized = true;
        let managing = self.ledger.mode() != Mode::Standby;
        inspect::drop_exited(&mut self.ledger, self.runtime, kernel);
        self.ledger.settle();
        let shared = self.ledger.shared();
        for (id, reported, actual) in disagreements.into_iter().filter(|_| managing) {
            if self.ledger.get(&id).is_some_and(|entry| *self.ledger.wanted_cpus(entry, &shared) == reported) {
                self.ledger.tell(Kind::Repaired, &id, format!("its cgroup had CPUs {actual} instead of {reported}"));
            }
        }
        self.review_pod_quotas(None, kernel);
        self.next_audit = self.now + SECOND_LOOK.min(self.audit_interval);
    }
}
