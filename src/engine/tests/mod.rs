//! The ledger's invariants under any order of events, and the rules that take time.

mod homes;
mod lending;
pub(super) mod model_node;
mod pools;

use std::time::Duration;

use super::ledger::{Ledger, MAX_CONTAINERS};
use super::model::policy::{Choice, Placement};
use super::model::{
    Annotations, Container, CpuSet, Kind, KubeVirt, Locality, MemoryNeed, Millicores, Names, Notice, ORDINARY, Phase,
    Pod, Qos, Resources, Shape, node_set, set,
};
use super::sharing::shared_pool;
use super::*;

struct Node {
    engine: Engine,
    now: Time,
    notices: Vec<Notice>,
}

fn container(id: &str, pod: &str, millis: u64) -> Container {
    let pod =
        Pod { sandbox: pod.into(), uid: pod.into(), name: pod.into(), qos: Some(Qos::Guaranteed), ..Pod::default() };
    let resources = Resources { shares: millis * 1024 / 1000, quota: Some(millis * 100), ..Resources::default() };
    Container { id: id.into(), name: "app".into(), pod, resources, ..Container::default() }
}

pub(super) fn options() -> Options {
    Options {
        audit_interval: Duration::from_secs(10),
        reschedule_after: None,
        mounts: Default::default(),
        serves_claims: true,
    }
}

fn running(container: Container) -> ListedContainer {
    ListedContainer { container, phase: Phase::Running, created_at: 0 }
}

impl Node {
    fn new(topology: Topology, policy: Policy) -> Self {
        let engine = Engine::new(topology, policy, Checkpoint::default(), options());
        let mut node = Self { engine, now: Time::ZERO, notices: Vec::new() };
        node.send(Event::Synchronize(Listing::default())).unwrap();
        node
    }

    fn small() -> Self {
        Self::new(Shape { cores: 8, ..Shape::default() }.build(), Policy::default())
    }

    fn input(&mut self, input: Input) -> Result<Reply, Refused> {
        let output = self.engine.handle(self.now, input, &mut Unreachable, &Unreachable);
        self.notices.extend(output.notices);
        output.reply
    }

    fn send(&mut self, event: Event) -> Result<Reply, Refused> {
        self.input(Input::Event(event))
    }

    fn start(&mut self, container: Container) -> CpuSet {
        let reply = self.send(Event::Create(container.clone())).unwrap();
        self.send(Event::PostStart(container)).unwrap();
        reply.adjustment.unwrap().change.cpus.unwrap()
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.input(Input::Tick).unwrap();
    }

    fn ledger(&self) -> &Ledger {
        &self.engine.decider.ledger
    }
}

#[test]
fn parking_ends_after_ten_minutes() {
    let mut node = Node::small();
    let parked = node.start(container("a1", "a", 2000));
    node.send(Event::Stop("a1".into())).unwrap();
    node.wait(590);
    assert_eq!(node.ledger().allocator().parked(), parked);
    node.wait(20);
    assert_eq!(node.start(container("b1", "b", 2000)), parked);
}

#[test]
fn a_create_that_never_starts_expires_and_is_taken_in_if_it_starts_after_all() {
    let mut node = Node::small();
    let mut late = container("a1", "a", 2000);
    let grant = node.send(Event::Create(late.clone())).unwrap().adjustment.unwrap().change.cpus.unwrap();
    node.wait(50);
    assert_eq!(*node.ledger().containers.exclusive(), grant);
    node.wait(20);
    assert!(node.ledger().containers.exclusive().is_empty());
    assert!(node.notices.iter().any(|notice| notice.kind == Kind::Expired));
    late.resources.cpus = grant.clone();
    node.send(Event::Start(late)).unwrap();
    assert_eq!(*node.ledger().containers.exclusive(), grant);
}

/// Creates a container that then takes over a minute to start, and returns it as the runtime reports it.
fn create_slowly(node: &mut Node) -> Container {
    let mut slow = container("a1", "a", 2000);
    let adjustment = node.send(Event::Create(slow.clone())).unwrap().adjustment.unwrap();
    slow.resources.cpus = adjustment.change.cpus.clone().unwrap();
    slow.cpus_variable = adjustment.change.cpus;
    node.send(Event::PostCreate(slow.clone())).unwrap();
    node.wait(70);
    slow
}

#[test]
fn a_slow_start_keeps_its_cpus_while_they_are_parked_and_else_is_told_that_its_variable_is_wrong() {
    let stale = |node: &Node| node.notices.iter().filter(|notice| notice.kind == Kind::StaleEnvironment).count();
    let mut node = Node::small();
    let slow = create_slowly(&mut node);
    assert_eq!(node.start(container("b1", "b", 2000)), set("3-4"));
    node.send(Event::Start(slow)).unwrap();
    assert_eq!((node.ledger().containers.exclusive(), stale(&node)), (&set("1-4"), 0));

    let mut node = Node::small();
    let slow = create_slowly(&mut node);
    node.start(container("b1", "b", 5000));
    node.send(Event::Create(container("c0", "c", 2000))).unwrap_err();
    node.wait(610);
    node.start(container("c1", "c", 2000));
    node.send(Event::Stop("b1".into())).unwrap();
    node.send(Event::StopPod("b".into(), "b".into())).unwrap();
    node.send(Event::Start(slow)).unwrap();
    assert_eq!(stale(&node), 1);
}

#[test]
fn after_a_restart_an_expired_creation_does_not_take_back_cpus_that_are_parked_for_another_pod() {
    let mut node = Node::small();
    let slow = create_slowly(&mut node);
    node.wait(610);
    let other = container("b1", "b", 7000);
    let parked = node.start(other.clone());
    assert!(slow.resources.cpus.is_subset(&parked));
    node.send(Event::Stop("b1".into())).unwrap();

    let (machine, saved) = (node.ledger().pools.topology().clone(), node.engine.checkpoint());
    node.engine = Engine::new(machine, Policy::default(), saved, options());
    let pods = vec![slow.pod.clone(), other.pod];
    let containers = vec![ListedContainer { phase: Phase::Created, ..running(slow) }];
    node.send(Event::Synchronize(Listing { pods, containers })).unwrap();
    assert_eq!(node.start(container("b2", "b", 7000)), parked);
}

#[test]
fn neither_a_stream_of_events_nor_a_large_reply_puts_the_audit_off() {
    let policy = Policy { enforcement: Enforcement::Updates, ..Policy::default() };
    let mut node = Node::new(Shape { cores: 8, ..Shape::default() }.build(), policy);
    for index in 0..250 {
        node.start(container(&format!("c{index}"), &format!("p{index}"), 100));
    }
    node.wait(1);
    let mut audits = Vec::new();
    for second in 2..=31 {
        node.now = Duration::from_secs(second);
        // Each of these has 250 updates in its reply.
        let event = if second % 2 == 0 { Event::Create(container("a", "a", 1000)) } else { Event::Stop("a".into()) };
        if node.engine.handle(node.now, Input::Event(event), &mut Unreachable, &Unreachable).audited {
            audits.push(second);
        }
    }
    assert_eq!(audits, [11, 21, 31]);
    assert_eq!(node.engine.next_audit(), Some(Duration::from_secs(41)));
}

#[test]
fn a_resize_that_is_never_confirmed_is_undone() {
    let mut node = Node::small();
    let before = node.start(container("a1", "a", 2000));
    node.send(Event::Resize(container("a1", "a", 2000), Box::new(container("", "", 4000).resources))).unwrap();
    assert_eq!(node.ledger().containers.exclusive().len(), 4);
    node.wait(40);
    assert_eq!(*node.ledger().containers.exclusive(), before);
}

#[test]
fn past_the_container_limit_pins_are_refused_and_shared_containers_confined() {
    let mut node = Node::small();
    let found = |index: usize| running(container(&format!("c{index}"), &format!("p{index}"), 100));
    node.send(Event::Synchronize(Listing { pods: Vec::new(), containers: (0..MAX_CONTAINERS).map(found).collect() }))
        .unwrap();
    let refused = node.send(Event::Create(container("x", "x", 1000))).unwrap_err();
    assert!(refused.to_string().contains("corepin's limit"), "{refused}");
    assert_eq!(node.start(container("y", "y", 100)), set("0"));
    assert_eq!(node.ledger().containers.iter().count(), MAX_CONTAINERS);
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
    policy.shared.locality = any(rng);
    policy.kubevirt = rng.bool();
    policy.trusted_namespaces = if rng.bool() { Names::of(&[""]) } else { Names::default() };
    policy.reserved.namespaces = if rng.u8(..4) == 0 { Names::of(&[""]) } else { Names::default() };
    policy
}

fn any_container(rng: &mut fastrand::Rng) -> Container {
    let number = rng.usize(..24);
    let millis = rng.choice([0, 500, 1000, 1000, 2000, 2500, 2000, 3000, 4000, 7000, 300_000]).unwrap();
    let mut container = container(&format!("c{number}"), &format!("p{}", number % 6), millis);
    container.name = format!("n{}", number % 4);
    container.pod.request = Millicores(2000);
    container.restarts = rng.u32(..8) / 7;
    container.resources.memory =
        vec![MemoryNeed { page_bytes: ORDINARY, bytes: rng.choice([1 << 30, 90 << 30, u64::MAX]).unwrap() }];
    container.resources.mems = node_set(rng.choice(["", "", "", "0", "1-2", "77"]).unwrap());
    container.resources.cpus = set(rng.choice(["", "", "1-2", "0-15", "900"]).unwrap());
    container.locality = Locality::on(set(rng.choice(["", "", "1", "0,3", "9"]).unwrap()).iter());
    container.annotations = Annotations::parse(
        rng.choice([
            ("pool.corepin.nri", "shared"),
            ("pool.corepin.nri", "mixed"),
            ("pool.corepin.nri", "reserved"),
            ("numa.corepin.nri", "restricted"),
            ("grow-to.corepin.nri", "4"),
            ("", ""),
            ("", ""),
        ]),
        "",
    );
    container.pod.kubevirt = number.is_multiple_of(6).then_some(KubeVirt::Launcher);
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
            let creates = rng.u8(..3) == 0;
            if creates {
                // An earlier change can take a second `rebalance` to settle. That is not a refusal's doing.
                node.input(Input::Tick).unwrap();
            }
            let (id, before) = (container.id.clone(), node.engine.checkpoint());
            // A second attempt ends the first, even if it is refused.
            let is_same = |entry: &ledger::Entry| entry.container.name == container.name;
            let is_second_attempt = node.ledger().containers.of_pod(&container.pod.uid).any(is_same);
            let outcome = match rng.u8(..14) {
                _ if creates => node.send(Event::Create(container)),
                0..3 => node.send(Event::PostStart(container)),
                3..5 => node.send(Event::Stop(id.clone())),
                5 => node.send(Event::Remove(id.clone())),
                6 => node.send(Event::StopPod(container.pod.uid, container.pod.sandbox)),
                7..9 => node.send(Event::Resize(container, Box::new(any_container(rng).resources))),
                9 => node.send(Event::PostResize(container)),
                10 => {
                    let known = node.ledger().containers.iter().map(|entry| (entry.container.clone(), entry.phase));
                    let listed = known.chain([(container, Phase::Running)]);
                    let containers =
                        listed.map(|(container, phase)| ListedContainer { container, phase, created_at: 0 });
                    node.send(Event::Synchronize(Listing { pods: Vec::new(), containers: containers.collect() }))
                }
                11 => {
                    node.now += Duration::from_secs(rng.u64(..100));
                    node.input(Input::Tick)
                }
                12 => node.input(Input::Reload(any_policy(rng))),
                _ => {
                    let offline = (0..rng.usize(..5)).map(|_| rng.usize(..16)).collect();
                    node.input(Input::Hotplug(machine.without(&offline)))
                }
            };

            let ledger = node.ledger();
            let mut held = CpuSet::new();
            for entry in ledger.containers.iter() {
                for other in ledger.containers.iter().filter(|other| other.container.id != entry.container.id) {
                    let same_pod = other.container.pod.uid == entry.container.pod.uid;
                    let may_share = same_pod && entry.requester.is_pod_level() && other.requester.is_pod_level();
                    assert!(
                        may_share || !ledger.containers.held(entry).intersects(&ledger.containers.held(other)),
                        "{context}: grants overlap"
                    );
                }
                held |= &ledger.containers.held(entry);
                assert!(
                    ledger
                        .containers
                        .grant(entry)
                        .is_none_or(|grant| !grant.cpus.is_empty() && grant.cpus.is_subset(ledger.pools.machine())),
                    "{context}"
                );
                assert!(entry.bound_mems.as_ref().is_none_or(|mems| !mems.is_empty()), "{context}");
            }
            assert_eq!(*ledger.containers.exclusive(), held, "{context}");
            assert!(
                !shared_pool(ledger).is_empty() && !shared_pool(ledger).intersects(&held),
                "{context}: the shared pool"
            );
            match outcome {
                Err(_) if creates && !is_second_attempt => {
                    assert_eq!(node.engine.checkpoint(), before, "{context}: a refusal changed the ledger")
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
                                .is_none_or(|cpus| !cpus.is_empty() && cpus.is_subset(ledger.pools.machine())),
                            "{context}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn a_limit_that_changes_while_the_runtime_is_not_connected_is_not_overwritten() {
    for last in [Input::Reload(model_node::policy("quota: keep")), Input::UnpinAll] {
        let mut node = model_node::ModelNode::new("cores=8", "{}");
        let db = model_node::guaranteed("db", 2000);
        let cgroups = [db.cgroup.clone().unwrap(), db.pod.cgroup.clone().unwrap()];
        node.cgroups.files.entry(cgroups[1].clone()).or_default().quota = Some(200_000);
        node.start(db);
        node.input(Input::Disconnected).unwrap();
        for cgroup in &cgroups {
            assert_eq!(node.cgroups.files.get_mut(cgroup).unwrap().quota.replace(100_000), None);
        }
        node.input(Input::Reload(model_node::policy("onShortage: share"))).unwrap();
        node.input(last).unwrap();
        assert_eq!(cgroups.map(|cgroup| node.cgroups.files[&cgroup].quota), [Some(100_000); 2]);
        assert_eq!(node.told(Kind::Repaired), [""; 0]);
    }
}

#[test]
fn unpin_all_outlasts_a_time_on_standby() {
    let mut node = Node::small();
    node.input(Input::UnpinAll).unwrap();
    for (runs_static, mode) in [(true, Mode::Standby), (false, Mode::Unpinned)] {
        let settings = KubeletSettings { runs_static: Some(runs_static), ..KubeletSettings::default() };
        node.input(Input::Kubelet(settings)).unwrap();
        assert_eq!(node.engine.decider.ledger.mode(), mode);
    }
}

#[test]
fn a_late_exit_in_a_pods_old_sandbox_does_not_bring_that_sandbox_back() {
    let mut node = Node::small();
    node.start(container("old", "db", 1000));
    let mut new = Container { name: "sidecar".into(), ..container("new", "db", 1000) };
    new.pod.sandbox = "second".into();
    node.start(new);
    node.send(Event::Stop("old".into())).unwrap();
    assert_eq!(node.engine.decider.ledger.pods.iter().map(|pod| &*pod.sandbox).collect::<Vec<_>>(), ["second"]);
}

#[test]
fn a_container_that_makes_up_for_a_lost_cpu_does_not_take_its_pod_past_its_request() {
    let machine = Shape { sockets: 2, cores: 5, ..Shape::default() }.build();
    let mut node = Node::new(machine.clone(), Policy::default());
    let mut containers = Vec::new();
    // The app's device is on another node than the pod-level grant, so it does not take CPUs from that.
    for (id, millis, device_node) in [("app", 3000, 0), ("agent", 4000, 1)] {
        let mut container = Container { name: id.into(), ..container(id, "db", millis) };
        container.pod.request = Millicores(4000);
        container.locality = Locality::on([device_node]);
        container.resources.cpus = node.start(container.clone());
        containers.push(running(container));
    }
    let grants = |node: &Node| {
        let containers = &node.ledger().containers;
        ["app", "agent"].map(|id| containers.held(containers.get(&id.into()).unwrap()).to_string())
    };
    assert_eq!(grants(&node), ["1-3", "5"]);

    let saved = node.engine.checkpoint();
    node.engine = Engine::new(machine.without(&set("3")), Policy::default(), saved, options());
    node.send(Event::Synchronize(Listing { pods: Vec::new(), containers })).unwrap();
    assert_eq!(grants(&node), ["1-2,4", "5"]);
}

#[test]
fn without_the_state_file_a_shared_pool_is_not_taken_for_a_pod_level_grant() {
    // `db` has lost its quota and runs on as many CPUs as its pod requests. Only its neighbour tells why.
    for (neighbours_cpus, due) in [("2-6", 2), ("2-3", 2), ("0-1,7", 5)] {
        let mut db = container("db", "db", 2000);
        db.pod.request = Millicores(5000);
        db.resources = Resources { quota: None, quota_removed: true, cpus: set("2-6"), ..db.resources };
        let mut web = container("web", "web", 500);
        web.pod.qos = Some(Qos::Burstable);
        web.resources.cpus = set(neighbours_cpus);
        let mut node = Node::small();
        node.send(Event::Synchronize(Listing { pods: Vec::new(), containers: vec![running(db), running(web)] }))
            .unwrap();
        assert_eq!(node.ledger().containers.exclusive().len(), due, "beside a container on {neighbours_cpus}");
    }
}

#[test]
fn a_second_attempt_at_a_failed_creation_can_be_refused() {
    let mut node = Node::small();
    node.send(Event::Create(container("a1", "a", 2000))).unwrap();
    node.send(Event::Create(container("a2", "a", 9000))).unwrap_err();
    assert!(node.ledger().containers.exclusive().is_empty());
}
