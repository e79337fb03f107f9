//! A pretend kubelet and runtime that drive the engine's real decisions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};

use super::annotations;
use super::manifest::{self, PodSpec, Role};
use super::scenario::Action;
use super::summary::MemoryRoom;
use crate::engine::model::policy::Policy;
use crate::engine::model::{
    Annotations, Container, CpuSet, Millicores, ORDINARY, Pod, Qos, Resources, Time, Topology, memory_resource,
};
use crate::engine::report::{self, Item, Report};
use crate::engine::{Checkpoint, Decider, Event, Input, Observed};
use crate::util::text;

pub struct Node {
    decider: Decider,
    /// What has happened since `take_history`.
    history: Vec<Item>,
    now: Time,
    machine: Topology,
    offline: CpuSet,
    /// By `namespace/name`.
    pods: BTreeMap<String, BoundPod>,
    /// The namespaces that have had a pod.
    namespaces: BTreeSet<String>,
    /// Numbers the containers.
    serial: usize,
}

#[derive(Default)]
struct BoundPod {
    running: Vec<Container>,
    /// Its CPU request, which the scheduler counts whether or not it runs.
    millis: u64,
    /// As in `PodSpec`.
    memory: BTreeMap<u64, u64>,
    /// The containers that have yet to start, because they or one before them were refused.
    pending: Vec<(Container, Role)>,
}

impl Node {
    pub fn new(machine: Topology, policy: Policy) -> Self {
        Self {
            decider: Decider::new(machine.clone(), policy, Checkpoint::default()),
            history: Vec::new(),
            now: Time::ZERO,
            machine,
            offline: CpuSet::new(),
            pods: BTreeMap::new(),
            namespaces: BTreeSet::new(),
            serial: 0,
        }
    }

    /// Returns false for a refusal.
    fn handle(&mut self, input: Input) -> bool {
        self.now += Duration::from_millis(1);
        let decided = self.decider.decide(self.now, &Observed::nothing_but(input));
        self.history.extend(report::notices(&self.decider, &decided).iter().map(|notice| Item::new(self.now, notice)));
        decided.refused.is_none()
    }

    fn free(&self) -> CpuSet {
        self.decider.ledger.allocator().free()
    }

    fn send(&mut self, event: Event) -> bool {
        self.handle(Input::Event(event))
    }

    pub fn take_history(&mut self) -> Vec<Item> {
        std::mem::take(&mut self.history)
    }

    pub fn troubles(&self) -> Vec<Item> {
        report::troubles(&self.decider, None).iter().map(|trouble| Item::new(self.now, &trouble.notice())).collect()
    }

    /// Without history. It lists every container, so it is costly on a full node.
    pub fn report(&self) -> Report {
        Report { troubles: self.troubles(), ..report::describe(&self.decider) }
    }

    /// The pods that have all their containers.
    pub fn whole_pods(&self) -> usize {
        self.pods.values().filter(|pod| pod.pending.is_empty()).count()
    }

    pub fn requested_millis(&self) -> u64 {
        self.pods.values().map(|pod| pod.millis).fold(0, u64::saturating_add)
    }

    /// What the pods request of each size of page, and what the machine has of it.
    pub fn memory_room(&self) -> Vec<MemoryRoom> {
        let mut requested = BTreeMap::from([(ORDINARY, 0u64)]);
        for (page_bytes, bytes) in self.pods.values().flat_map(|pod| &pod.memory) {
            let sum = requested.entry(*page_bytes).or_default();
            *sum = sum.saturating_add(*bytes);
        }
        let room = |(page_bytes, requested_bytes)| MemoryRoom {
            resource: memory_resource(page_bytes),
            requested_bytes,
            machine_bytes: self
                .machine
                .nodes
                .iter()
                .map(|node| node.capacity(page_bytes))
                .reduce(|sum, more| Some(sum? + more?))
                .flatten(),
        };
        requested.into_iter().map(room).collect()
    }

    /// Plays one action and returns its title.
    pub fn play(&mut self, action: &Action) -> Result<String> {
        let free_before = self.free();
        let title = self.act(action)?;
        if !self.free().is_subset(&free_before) {
            self.retry_refused();
        }
        Ok(title)
    }

    fn act(&mut self, action: &Action) -> Result<String> {
        Ok(match action {
            Action::Start(pods) => {
                pods.iter().try_for_each(|pod| self.start(pod))?;
                let names: Vec<String> = pods.iter().take(3).map(PodSpec::key).collect();
                let more = if pods.len() > 3 { format!(" and {} more", pods.len() - 3) } else { String::new() };
                format!("start {}{more}", names.join(", "))
            }
            Action::Stop(name) => {
                let name = self.find(name)?;
                self.stop(&name);
                format!("stop {name}")
            }
            Action::Restart(name) => {
                let name = self.find(name)?;
                for old in std::mem::take(&mut self.pods.entry(name.clone()).or_default().running) {
                    self.send(Event::Stop(old.id.clone()));
                    let restarted = self.run(Container { restarts: old.restarts + 1, ..old });
                    self.pods.entry(name.clone()).or_default().running.extend(restarted);
                }
                format!("restart {name}")
            }
            Action::Resize { pod, container, millis } => {
                let name = self.find(pod)?;
                self.resize(&name, container.as_deref(), *millis)?;
                format!("resize {name} to {millis}m")
            }
            Action::Offline(cpus) | Action::Online(cpus) => {
                let goes_offline = matches!(action, Action::Offline(_));
                self.offline = if goes_offline { &self.offline | cpus } else { &self.offline - cpus };
                if self.machine.online.is_subset(&self.offline) || !cpus.is_subset(&self.machine.online) {
                    bail!(
                        "cannot switch CPUs {cpus}: the machine has {}, and one must stay online",
                        self.machine.online
                    );
                }
                self.handle(Input::Hotplug(self.machine.without(&self.offline)));
                format!("CPUs {cpus} {}", if goes_offline { "go offline" } else { "come online" })
            }
        })
    }

    fn find(&self, name: &str) -> Result<String> {
        let candidates = self.namespaces.iter().map(|namespace| format!("{namespace}/{name}")).chain([name.to_owned()]);
        let matching: Vec<String> = candidates.filter(|key| self.pods.contains_key(key)).collect();
        match &matching[..] {
            [only] => Ok(only.clone()),
            [] => {
                let guess = text::nearest(name, self.pods.keys().filter_map(|key| Some(key.split_once('/')?.1)));
                bail!(
                    "no pod named {name} has been started{}",
                    guess.map(|guess| format!("; did you mean {guess}?")).unwrap_or_default()
                )
            }
            _ => bail!("several namespaces have a pod named {name}; write NAMESPACE/{name}"),
        }
    }

    fn stop(&mut self, key: &str) {
        for container in self.pods.remove(key).unwrap_or_default().running {
            self.send(Event::Stop(container.id));
        }
        self.send(Event::StopPod(key.into(), key.into()));
    }

    fn start(&mut self, spec: &PodSpec) -> Result<()> {
        let key = spec.key();
        if self.pods.contains_key(&key) {
            bail!("the pod {key} is started twice; stop it first, or rename one");
        }
        let pending = containers_of(spec, self.decider.ledger.policy());
        if let Some((first, _)) = pending.first() {
            let notices = annotations::for_unknown_containers(spec, &first.subject());
            self.history.extend(notices.iter().map(|notice| Item::new(self.now, notice)));
        }
        let mut bound = BoundPod { millis: spec.millis, memory: spec.memory.clone(), pending, running: Vec::new() };
        self.start_pending(&mut bound);
        self.namespaces.insert(spec.namespace.clone());
        self.pods.insert(key, bound);
        Ok(())
    }

    fn start_pending(&mut self, pod: &mut BoundPod) {
        let mut to_start = std::mem::take(&mut pod.pending).into_iter();
        while let Some((container, role)) = to_start.next() {
            match self.run(container.clone()) {
                Some(started) if role == Role::Init => drop(self.send(Event::Stop(started.id))),
                Some(started) => pod.running.push(started),
                None => {
                    pod.pending.push((container, role));
                    // kubelet goes no further while an init container or a sidecar cannot be created.
                    if role != Role::App {
                        pod.pending.extend(to_start.by_ref());
                    }
                }
            }
        }
    }

    /// kubelet tries a refused container again every few seconds. Only a try after CPUs have come free can succeed.
    fn retry_refused(&mut self) {
        let waiting: Vec<_> = self.decider.ledger.queue.iter().map(|it| (it.container.subject(), it.count)).collect();
        let first_new = self.history.len();
        for (subject, count) in &waiting {
            if *count <= self.free().len()
                && let Some(mut pod) = self.pods.remove(&subject.uid)
            {
                self.start_pending(&mut pod);
                self.pods.insert(subject.uid.clone(), pod);
            }
        }
        // A container that is refused once more is no news.
        let was_waiting = |item: &Item| waiting.iter().any(|(subject, _)| item.subject.as_ref() == Some(subject));
        let new = self.history.split_off(first_new);
        self.history.extend(new.into_iter().filter(|item| item.kind != "Refused" || !was_waiting(item)));
    }

    /// Creates and starts a new instance, unless it is refused.
    fn run(&mut self, mut container: Container) -> Option<Container> {
        self.serial += 1;
        container.id = format!("simulated-{}", self.serial).into();
        if !self.send(Event::Create(container.clone())) {
            return None;
        }
        self.send(Event::PostStart(container.clone()));
        Some(container)
    }

    fn resize(&mut self, pod: &str, name: Option<&str>, millis: u64) -> Result<()> {
        let containers = self.pods.get(pod).map(|bound| bound.running.clone()).unwrap_or_default();
        let position =
            containers.iter().position(|container| name.map_or(containers.len() == 1, |name| container.name == name));
        let Some(position) = position else {
            let names: Vec<&str> = containers.iter().map(|container| container.name.as_str()).collect();
            bail!(
                "cannot tell which container of {pod} to resize; set container to one that runs: [{}]",
                names.join(", ")
            );
        };
        let old = &containers[position];
        let limit = if old.pod.qos == Some(Qos::Guaranteed) {
            millis
        } else {
            old.resources.cfs_quota().limit().map_or(0, |limit| limit.0.max(millis))
        };
        let resources = Resources { memory: old.resources.memory.clone(), ..manifest::cpu_resources(millis, limit) };
        if self.send(Event::Resize(old.clone(), Box::new(resources.clone()))) {
            let resized = Container { resources, ..old.clone() };
            self.send(Event::PostResize(resized.clone()));
            let bound = self.pods.entry(pod.to_owned()).or_default();
            bound.millis = bound.millis.saturating_sub(old.resources.request().0).saturating_add(millis);
            bound.running[position] = resized;
        }
        Ok(())
    }
}

/// A pod's containers as the runtime would describe them, in the order of their starts.
fn containers_of(spec: &PodSpec, policy: &Policy) -> Vec<(Container, Role)> {
    let key = spec.key();
    let pod = Pod {
        sandbox: key.as_str().into(),
        uid: key.as_str().into(),
        namespace: spec.namespace.clone(),
        name: spec.name.clone(),
        qos: Some(spec.qos),
        request: Millicores(spec.millis),
        isolation: policy.sandbox_handlers.isolation(&spec.handler),
        ..Pod::default()
    };
    let mut containers = Vec::new();
    for given in &spec.containers {
        let annotations = spec.annotations.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let container = Container {
            name: given.name.clone(),
            pod: pod.clone(),
            resources: given.resources.clone(),
            annotations: Annotations::parse(annotations, &given.name),
            locality: given.locality.clone(),
            ..Container::default()
        };
        containers.push((container, given.role));
    }
    containers
}
