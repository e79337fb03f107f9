//! The ledger's invariants under any order of events, and the rules that take time.

use std::time::Duration;

use super::*;
use crate::engine::ledger::MAX_CONTAINERS;
use crate::engine::model::policy::{Choice, Placement, Policy};
use crate::engine::model::{Annotations, CpuSet, Locality, MemoryNeed, ORDINARY, Pod, Qos, Shape, Topology, set};

struct Node {
    manager: Manager,
    now: Time,
}

fn container(id: &str, pod: &str, millis: u64) -> Container {
    let pod =
        Pod { sandbox: pod.into(), uid: pod.into(), name: pod.into(), qos: Some(Qos::Guaranteed), ..Pod::default() };
    let resources = Resources { shares: millis * 1024 / 1000, quota: Some(millis * 100), ..Resources::default() };
    Container { id: id.into(), name: "app".into(), pod, resources, ..Container::default() }
}

impl Node {
    fn new(topology: Topology, policy: Policy) -> Self {
        let manager = Manager::new(Ledger::new(topology, policy, Default::default()), false, Duration::from_secs(10));
        let mut node = Self { manager, now: Time::ZERO };
        node.send(Event::Synchronize(Vec::new())).unwrap();
        node
    }

    fn small() -> Self {
        Self::new(Shape { cores: 8, ..Shape::default() }.build(), Policy::default())
    }

    fn send(&mut self, event: Event) -> Result<Reply, Refusal> {
        self.manager.handle(self.now, event, &mut NoCgroups)
    }

    fn start(&mut self, container: Container) -> CpuSet {
        let reply = self.send(Event::Create(container.clone())).unwrap();
        self.send(Event::PostStart(container)).unwrap();
        reply.adjustment.unwrap().change.cpus.unwrap()
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.manager.tick(self.now, &mut NoCgroups);
    }

    fn ledger(&self) -> &Ledger {
        self.manager.ledger()
    }
}

#[test]
fn parking_ends_after_ten_minutes() {
    let mut node = Node::small();
    let parked = node.start(container("a1", "a", 2000));
    node.send(Event::Stop("a1".into())).unwrap();
    node.wait(590);
    assert_eq!(node.ledger().parked(None), parked);
    node.wait(20);
    assert_eq!(node.start(container("b1", "b", 2000)), parked);
}

#[test]
fn a_create_that_never_starts_expires_and_is_taken_in_if_it_starts_after_all() {
    let mut node = Node::small();
    let mut late = container("a1", "a", 2000);
    let grant = node.send(Event::Create(late.clone())).unwrap().adjustment.unwrap().change.cpus.unwrap();
    node.wait(50);
    assert_eq!(*node.ledger().exclusive(), grant);
    node.wait(20);
    assert!(node.ledger().exclusive().is_empty());
    assert!(node.manager.take_notices().iter().any(|notice| notice.kind == Kind::Expired));
    late.resources.cpus = grant.clone();
    node.send(Event::Start(late)).unwrap();
    assert_eq!(*node.ledger().exclusive(), grant);
}

#[test]
fn a_resize_that_is_never_confirmed_is_undone() {
    let mut node = Node::small();
    let before = node.start(container("a1", "a", 2000));
    node.send(Event::Resize(container("a1", "a", 2000), Box::new(container("", "", 4000).resources))).unwrap();
    assert_eq!(node.ledger().exclusive().len(), 4);
    node.wait(40);
    assert_eq!(*node.ledger().exclusive(), before);
}

#[test]
fn past_the_container_limit_pins_are_refused_and_shared_containers_confined() {
    let mut node = Node::small();
    let found = |index: usize| ListedContainer {
        container: container(&format!("c{index}"), &format!("p{index}"), 100),
        phase: Phase::Running,
        created_at: 0,
    };
    node.send(Event::Synchronize((0..MAX_CONTAINERS).map(found).collect())).unwrap();
    assert_eq!(node.send(Event::Create(container("x", "x", 1000))).unwrap_err(), Refusal::TooManyContainers);
    assert_eq!(node.start(container("y", "y", 100)), set("0"));
    assert_eq!(node.ledger().entries().count(), MAX_CONTAINERS);
}

fn any<T: Choice>(rng: &mut fastrand::Rng) -> T {
    T::WORDS[rng.usize(..T::WORDS.len())].1
}

fn any_policy(rng: &mut fastrand::Rng) -> Policy {
    let placement = Placement {
        numa: any(rng),
        scope: any(rng),
        node_order: any(rng),
        distribute: any(rng),
        smt: any(rng),
        core_kind: any(rng),
        isolcpus: any(rng),
        follow_devices: any(rng),
    };
    let mut policy =
        Policy { placement, memory: any(rng), quota: any(rng), on_shortage: any(rng), ..Policy::default() };
    (policy.reserved.strict, policy.reserved.count) = (rng.bool(), rng.bool().then(|| rng.usize(1..4)));
    policy
}

fn any_container(rng: &mut fastrand::Rng) -> Container {
    let number = rng.usize(..24);
    let millis = rng.choice([0, 500, 1000, 1000, 2000, 2000, 3000, 4000, 7000, 300_000]).unwrap();
    let mut container = container(&format!("c{number}"), &format!("p{}", number % 6), millis);
    container.name = format!("n{}", number % 4);
    container.pod.shares = 2048;
    container.restarts = rng.u32(..8) / 7;
    container.resources.memory =
        vec![MemoryNeed { page_bytes: ORDINARY, bytes: rng.choice([1 << 30, 90 << 30, u64::MAX]).unwrap() }];
    container.resources.mems = set(rng.choice(["", "", "", "0", "1-2", "77"]).unwrap());
    container.resources.cpus = set(rng.choice(["", "", "1-2", "0-15", "900"]).unwrap());
    container.locality = Locality { nodes: set(rng.choice(["", "", "1", "0,3", "9"]).unwrap()), unknown: false };
    container.annotations = Annotations::parse(
        rng.choice([("pool.corepin.nri", "shared"), ("numa.corepin.nri", "restricted"), ("", ""), ("", "")]),
        "",
    );
    container
}

/// Events come in no sensible order here; the simulation has the sensible ones.
#[test]
fn no_sequence_of_events_breaks_the_invariants() {
    for seed in 0..120 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut machine = Shape { sockets: 2, nodes: 2, cores: 2, threads: 2, ..Shape::default() }.build();
        machine.isolated = set(rng.choice(["", "", "6-9"]).unwrap());
        machine.kinds = if rng.bool() { vec![set("0-9"), set("10-15")] } else { Vec::new() };
        let mut node = Node::new(machine.clone(), any_policy(rng));
        for step in 0..250 {
            let (container, context) = (any_container(rng), format!("seed {seed}, step {step}"));
            let (id, before) = (container.id.clone(), node.ledger().checkpoint());
            let creates = rng.u8(..3) == 0;
            let outcome = match rng.u8(..14) {
                _ if creates => node.send(Event::Create(container)),
                0..3 => node.send(Event::PostStart(container)),
                3..5 => node.send(Event::Stop(id.clone())),
                5 => node.send(Event::Remove(id.clone())),
                6 => node.send(Event::StopPod(container.pod.sandbox)),
                7..9 => node.send(Event::Resize(container, Box::new(any_container(rng).resources))),
                9 => node.send(Event::PostResize(container)),
                10 => {
                    let mut found = node.ledger().as_found();
                    found.push(ListedContainer { container, phase: Phase::Running, created_at: 0 });
                    node.send(Event::Synchronize(found))
                }
                other => {
                    match other {
                        11 => node.wait(rng.u64(..100)),
                        12 => drop(node.manager.set_policy(node.now, any_policy(rng), &mut NoCgroups)),
                        _ => node.manager.set_topology(
                            node.now,
                            machine.without(&(0..rng.usize(..5)).map(|_| rng.usize(..16)).collect()),
                            &mut NoCgroups,
                        ),
                    }
                    Ok(Reply::default())
                }
            };

            let ledger = node.ledger();
            let mut held = CpuSet::new();
            for entry in ledger.entries() {
                assert!(!entry.held().intersects(&held), "{context}: grants overlap");
                held |= &entry.held();
                assert!(
                    entry
                        .seat
                        .grant()
                        .is_none_or(|grant| !grant.cpus.is_empty() && grant.cpus.is_subset(ledger.machine())),
                    "{context}"
                );
                assert!(entry.bound_mems.as_ref().is_none_or(|mems| !mems.is_empty()), "{context}");
            }
            assert_eq!(*ledger.exclusive(), held, "{context}");
            assert!(!ledger.shared().is_empty() && !ledger.shared().intersects(&held), "{context}: the shared pool");
            match outcome {
                Err(_) if creates => {
                    assert_eq!(ledger.checkpoint(), before, "{context}: a refusal changed the ledger")
                }
                Err(_) => {}
                Ok(reply) => {
                    let mut named = std::collections::BTreeSet::new();
                    for change in
                        reply.updates.iter().chain(reply.adjustment.iter().map(|adjustment| &adjustment.change))
                    {
                        assert!(named.insert(&change.id), "{context}: {} is named twice", change.id);
                        assert!(
                            change
                                .cpus
                                .as_ref()
                                .is_none_or(|cpus| !cpus.is_empty() && cpus.is_subset(ledger.machine())),
                            "{context}"
                        );
                    }
                }
            }
        }
    }
}
