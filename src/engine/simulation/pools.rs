//! Homes, the reserved pool, mixed containers, room to grow and lending: what asks for them, and what must hold.

use std::time::Duration;

use super::areas::{Area, Sight};
use super::runtime::{Instance, Stage};
use super::sandboxes::{is_virtual_machine, runs_in_pod_cgroup};
use super::world::World;
use crate::engine::ledger::{Entry, Ledger, Reason};
use crate::engine::model::policy::{Choice, Lend, Lending, Partitions, Policy, Pool, SharedLocality};
use crate::engine::model::{Annotations, Container, ContainerId, CpuSet, Names, Pod, Qos, Topology};
use crate::engine::sharing::{pool, shared_pool};

pub const TRUSTED: &str = "trusted";
const SYSTEM: &str = "system";

/// How many exclusive CPUs a container with a request of its own asks for.
pub fn wanted_cpus(spec: &Container) -> Option<usize> {
    match (spec.pod.qos, spec.annotations.pool) {
        _ if runs_in_pod_cgroup(spec) => None,
        (Some(Qos::Guaranteed), None) => spec.resources.whole_cpus(),
        (Some(Qos::Guaranteed), Some(Pool::Mixed)) => {
            Some(spec.resources.request().0 as usize / 1000).filter(|count| *count > 0)
        }
        _ => None,
    }
}

/// The CPUs of `grant` that the container runs on. `one_thread` is the machine, if it has that setting.
fn in_use(spec: &Container, grant: &CpuSet, one_thread: Option<&Topology>) -> CpuSet {
    match one_thread.filter(|_| !spec.asks_to_be_mixed() && !is_virtual_machine(spec)) {
        Some(machine) => machine.cores.iter().filter_map(|core| (core & grant).first()).collect(),
        None => grant.clone(),
    }
}

/// Whether a container on `cpuset` is on `grant`.
pub fn shows_grant(spec: &Container, cpuset: &CpuSet, grant: &CpuSet, one_thread: Option<&Topology>) -> bool {
    if spec.asks_to_be_mixed() { grant.is_subset(cpuset) } else { *cpuset == in_use(spec, grant, one_thread) }
}

fn was_adopted_whole(ledger: &Ledger, id: &ContainerId) -> bool {
    let grant = ledger.containers.get(id).and_then(|entry| ledger.containers.grant(entry));
    grant.is_some_and(|grant| grant.reasons.contains(&Reason::Adopted) && !grant.reasons.contains(&Reason::OneThread))
}

/// The others have no more threads than CPUs.
pub fn waits_when_busy(instance: &Instance) -> bool {
    instance.spec.name == "sidecar"
}

impl World {
    pub fn one_thread(&self) -> Option<&Topology> {
        self.has(Area::OneThread).then_some(&self.machine)
    }

    pub fn in_use(&self, spec: &Container, grant: &CpuSet) -> CpuSet {
        // Without the state file, a container that is found on every thread of its cores keeps them.
        let has_every_thread = self.ledger().is_some_and(|ledger| was_adopted_whole(ledger, &spec.id));
        in_use(spec, grant, self.one_thread().filter(|_| !has_every_thread))
    }

    pub fn any<T: Choice>(&mut self) -> T {
        self.rng.choice(T::WORDS).unwrap().1
    }

    pub fn add_pools_to(&mut self, policy: &mut Policy) {
        policy.trusted_namespaces = Names::of(&[TRUSTED]);
        policy.shared.locality = self.any();
        policy.lending = self.any();
        if self.chance(60) {
            policy.reserved.namespaces = Names::of(&[SYSTEM]);
        }
    }

    pub fn random_namespace(&mut self) -> String {
        self.rng.choice(["default", "default", TRUSTED, TRUSTED, SYSTEM]).unwrap().into()
    }

    pub fn random_annotations(&mut self, pod: &Pod, is_pod_level: bool) -> Annotations {
        let mut annotations = Annotations::default();
        if pod.namespace == TRUSTED && !is_pod_level {
            let mixed = (pod.qos == Some(Qos::Guaranteed)).then_some(Pool::Mixed);
            annotations.pool = self.rng.choice([None, None, mixed, mixed, mixed, Some(Pool::Reserved)]).unwrap();
        }
        annotations.grow_to = self.chance(25).then(|| self.rng.usize(2..6));
        annotations.lend = self.chance(40).then(|| self.any());
        annotations
    }

    /// Advances the counters of the busy containers.
    pub fn use_cpus(&mut self, time: Duration) {
        let busy = self.running().filter(|instance| instance.busy_since.is_some());
        let used: Vec<_> = busy.map(|one| (one.cgroup().clone(), time * self.runs_on(one).len() as u32)).collect();
        for (cgroup, used) in used {
            self.cgroups.usage.entry(cgroup).or_default().used += used;
        }
        if self.has(Area::Pressure) {
            let waits = |one: &Instance| one.busy_since.is_some() && waits_when_busy(one);
            let waited: Vec<_> = self.running().map(|one| (one.cgroup().clone(), waits(one))).collect();
            for (cgroup, has_waited) in waited {
                let total = self.cgroups.usage.entry(cgroup).or_default().waited.get_or_insert_default();
                *total += if has_waited { time / 2 } else { Duration::ZERO };
            }
        }
        // One that was kept off a part of its grant could not show how busy it is.
        let is_confined =
            |one: &Instance| self.grant_of(&one.spec.id).is_some_and(|grant| !grant.is_subset(&self.runs_on(one)));
        for id in self.ids(|one| one.stage == Stage::Running && one.busy_since.is_some() && is_confined(one)) {
            self.instance(&id).busy_since = Some(self.now);
        }
    }

    pub fn turn_busy_or_idle(&mut self, id: &ContainerId) {
        let now = self.now;
        let since = &mut self.instance(id).busy_since;
        *since = since.xor(Some(now));
    }

    pub fn calm(&mut self) {
        self.finish_starts_and_resizes();
        for _ in 0..8 {
            self.finish_call();
            self.pass(Duration::from_secs(1));
            self.check();
        }
    }

    /// Lets loans begin, and then has their lenders turn busy. Random steps seldom do both in time.
    pub fn make_lenders_busy(&mut self) {
        if self.policy.lending == Lending::None {
            return;
        }
        self.instances.values_mut().for_each(|instance| instance.busy_since = None);
        self.calm();
        for id in self.ids(|one| self.grant_of(&one.spec.id).is_some()) {
            self.turn_busy_or_idle(&id);
        }
        self.calm();
    }

    /// The exclusive CPUs that promise 1 lets the container run on: those of lenders that have agreed, and lend now.
    pub fn may_borrow(&self, borrower: &Instance) -> CpuSet {
        let Some(ledger) = self.ledger().filter(|_| borrower.spec.pod.qos == Some(Qos::BestEffort)) else {
            return CpuSet::new();
        };
        let has_agreed = |spec: &Container| match (self.policy.lending, spec.annotations.lend) {
            (Lending::None, _) | (Lending::OptIn, None) | (_, Some(Lend::None)) => false,
            _ => self.policy.partitions == Partitions::None && !spec.asks_to_be_mixed(),
        };
        let mut cpus = CpuSet::new();
        // A lender that has exited is lent from until corepin hears of that.
        for entry in ledger.containers.iter().filter(|entry| has_agreed(&entry.container)) {
            cpus |= &ledger.containers.held(entry);
        }
        &cpus & self.sharing().lending.lent()
    }

    pub fn check_loans(&self) {
        let Some(ledger) = self.ledger() else { return };
        let lent = self.sharing().lending.lent();
        for core in &ledger.pools.topology().cores {
            assert!(!core.intersects(lent) || core.is_subset(lent), "a part of core {core} is lent");
        }
        for lender in self.running().filter(|_| !self.disturbed) {
            let has_been_busy = lender.busy_since.is_some_and(|since| self.now - since > Duration::from_secs(1));
            let grant =
                self.grant_of(&lender.spec.id).filter(|grant| *grant == self.runs_on(lender)).unwrap_or_default();
            assert!(!has_been_busy || !grant.intersects(lent), "{} is busy, and {lent} are lent", lender.spec.id);
        }
    }

    pub fn note_features(&mut self) {
        let Some(ledger) = self.ledger() else { return };
        let any = |has: &dyn Fn(&Entry) -> bool| ledger.containers.iter().any(has);
        let is_narrow = |home: &CpuSet| !shared_pool(ledger).is_subset(home);
        let present = [
            (Sight::BorrowedCpus, self.running().any(|one| self.runs_on(one).intersects(&self.may_borrow(one)))),
            (Sight::Home, any(&|entry| self.sharing().homes.of(&entry.container).is_some_and(is_narrow))),
            (Sight::MixedContainer, any(&|entry| pool(ledger, entry) == Pool::Mixed)),
            (Sight::ReservedPool, any(&|entry| pool(ledger, entry) == Pool::Reserved)),
            (Sight::IdleThreads, any(&|entry| ledger.cpus_in_use(entry) != ledger.containers.granted(entry))),
            (Sight::RoomToGrow, any(&|entry| !ledger.growth.of(entry).is_empty())),
        ];
        self.sights.extend(present.into_iter().filter(|(_, is_present)| *is_present).map(|(sight, _)| sight));
    }

    /// Promise 5: the container's cgroup has the CPUs of its pool.
    pub fn check_cpus_at_rest(&self, instance: &Instance, ledger: &Ledger) {
        let (spec, id) = (&instance.spec, &instance.spec.id);
        let cpus = &self.runs_on(instance) - &self.may_borrow(instance);
        let (shared, reserved) = (shared_pool(ledger), ledger.pools.reserved() - ledger.containers.exclusive());
        let waits = ledger.containers.get(id).is_some_and(|entry| entry.is_waiting());
        let is_system_pod = self.policy.reserved.namespaces.matches(&spec.pod.namespace)
            || spec.annotations.pool == Some(Pool::Reserved);
        let expected = match self.grant_of(id) {
            Some(grant) if spec.asks_to_be_mixed() => {
                &grant | if self.cgroups.is_old_kernel { &reserved } else { &shared }
            }
            Some(grant) => self.in_use(spec, &grant),
            None if waits => shared,
            None if is_system_pod => reserved,
            None if self.policy.shared.locality == SharedLocality::None || spec.pod.qos == Some(Qos::BestEffort) => {
                shared
            }
            None => return self.check_home(spec, &cpus, &shared),
        };
        assert_eq!(cpus, expected, "promise 5: the cgroup of {id}");
    }

    /// A home is all the shared CPUs of some nodes or caches, and holds the container's limit if the pool does.
    fn check_home(&self, spec: &Container, cpus: &CpuSet, shared: &CpuSet) {
        let nodes: Vec<CpuSet> = self.machine.nodes.iter().map(|node| node.cpus.clone()).collect();
        let parts = if self.policy.shared.locality == SharedLocality::Cache { &self.machine.llcs } else { &nodes };
        let whole: CpuSet = parts.iter().filter(|part| part.intersects(cpus)).collect();
        assert_eq!(*cpus, &whole & shared, "promise 5: the home of {}", spec.id);
        // corepin may know only its request.
        let limit_is_lost = self.pods.values().any(|pod| pod.pod.uid == spec.pod.uid && pod.limit_is_lost);
        let limit = spec.resources.limit().map(|limit| limit.0).unwrap().div_ceil(1000) as usize;
        assert!(cpus.len() >= limit.min(shared.len()) || limit_is_lost, "the home {cpus} is too small for {}", spec.id);
    }
}
