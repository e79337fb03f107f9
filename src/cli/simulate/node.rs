//! A pretend kubelet and runtime that drive the real engine.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};

use super::annotations;
use super::manifest::{self, PodSpec, Role};
use super::scenario::Action;
use super::shared_pods::SharedPods;
use super::summary::MemoryRoom;
use crate::engine::model::policy::{Policy, SharedLocality};
use crate::engine::model::{
    Annotations, Container, CpuSet, ORDINARY, Pod, Qos, Resources, Time, Topology, memory_resource,
};
use crate::engine::report::{Item, Report};
use crate::engine::{Checkpoint, Engine, Event, Input, Listing, Unreachable};
use crate::util::text;

pub struct Node {
    engine: Engine,
    /// What has happened since `take_history`.
    history: Vec<Item>,
    now: Time,
    machine: Topology,
    offline: CpuSet,
    /// By `namespace/name`.
    pods: BTreeMap<String, BoundPod>,
    /// Numbers the containers, also those of `shared_pods`.
    serial: Rc<Cell<usize>>,
    /// If given, the pods that ask for no exclusive CPUs are played there.
    shared_pods: Option<Box<SharedPods>>,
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
        let mut node = Self {
            engine: Engine::new(machine.clone(), policy, Checkpoint::default(), Duration::from_secs(3600)),
            history: Vec::new(),
            now: Time::ZERO,
            machine,
            offline: CpuSet::new(),
            pods: BTreeMap::new(),
            serial: Rc::default(),
            shared_pods: None,
        };
        node.send(Event::Synchronize(Listing::default()));
        node
    }

    /// For a run in which no pod is stopped, restarted or resized.
    pub fn play_shared_pods_apart(&mut self) {
        if self.engine.ledger().policy().shared.locality != SharedLocality::None {
            return;
        }
        let mut empty_node = Self::new(self.machine.clone(), self.engine.ledger().policy().clone());
        empty_node.serial = self.serial.clone();
        self.shared_pods = Some(Box::new(SharedPods::new(empty_node)));
    }

    /// Returns false for a refusal.
    fn handle(&mut self, input: Input) -> bool {
        self.now += Duration::from_millis(1);
        let output = self.engine.handle(self.now, input, &mut Unreachable, &Unreachable);
        self.history.extend(output.notices.iter().map(|notice| Item::new(self.now, notice)));
        output.reply.is_ok()
    }

    fn send(&mut self, event: Event) -> bool {
        self.handle(Input::Event(event))
    }

    pub fn take_history(&mut self) -> Vec<Item> {
        std::mem::take(&mut self.history)
    }

    pub fn troubles(&self) -> Vec<Item> {
        self.engine.ledger().troubles().iter().map(|trouble| Item::new(self.now, trouble)).collect()
    }

    /// Without history. It lists every container, so it is costly on a full node.
    pub fn report(&self) -> Report {
        let mut report =
            Report { troubles: self.troubles(), state: "active".into(), ..Report::of(self.engine.ledger()) };
        if let Some(shared_pods) = &self.shared_pods {
            shared_pods.add_to(&mut report);
        }
        report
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
        let free_before = self.engine.ledger().free();
        let title = self.act(action)?;
        if !self.engine.ledger().free().is_subset(&free_before) {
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
        let matching: Vec<&String> = self
            .pods
            .keys()
            .filter(|key| *key == name || key.split_once('/').is_some_and(|(_, pod)| pod == name))
            .collect();
        match matching[..] {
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

    pub fn stop(&mut self, key: &str) {
        for container in self.pods.remove(key).unwrap_or_default().running {
            self.send(Event::Stop(container.id));
        }
        self.send(Event::StopPod(key.into()));
    }

    pub fn start(&mut self, spec: &PodSpec) -> Result<()> {
        let key = spec.key();
        if self.pods.contains_key(&key) {
            bail!("the pod {key} is started twice; stop it first, or rename one");
        }
        let mut bound = BoundPod {
            millis: spec.millis,
            memory: spec.memory.clone(),
            pending: containers_of(spec),
            running: Vec::new(),
        };
        let asks_for_cpus =
            bound.pending.iter().any(|(container, _)| self.engine.ledger().requested_cpus(container).is_ok());
        let serial = self.serial.get();
        if !asks_for_cpus
            && let Some(shared_pods) = &mut self.shared_pods
            && let Some(history) = shared_pods.start(spec)?
        {
            self.history.extend(history);
            bound.pending.clear();
        } else {
            // A trial on the empty node must not use up ids.
            self.serial.set(serial);
            if let Some((first, _)) = bound.pending.first() {
                let notices = annotations::for_unknown_containers(spec, &first.subject());
                self.history.extend(notices.iter().map(|notice| Item::new(self.now, notice)));
            }
            self.start_pending(&mut bound);
        }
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
        let waiting: Vec<_> = self.engine.ledger().waiting().map(|it| (it.container.subject(), it.count)).collect();
        let first_new = self.history.len();
        for (subject, count) in &waiting {
            if *count <= self.engine.ledger().free().len()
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
        self.serial.set(self.serial.get() + 1);
        container.id = format!("simulated-{}", self.serial.get()).into();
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
            old.resources.limit().millis().map_or(0, |limit| limit.max(millis))
        };
        let resources = Resources { memory: old.resources.memory.clone(), ..manifest::cpu_resources(millis, limit) };
        if self.send(Event::Resize(old.clone(), Box::new(resources.clone()))) {
            let resized = Container { resources, ..old.clone() };
            self.send(Event::PostResize(resized.clone()));
            let bound = self.pods.entry(pod.to_owned()).or_default();
            bound.millis = bound.millis.saturating_sub(old.resources.millis()).saturating_add(millis);
            bound.running[position] = resized;
        }
        Ok(())
    }
}

/// A pod's containers as the runtime would describe them, in the order of their starts.
fn containers_of(spec: &PodSpec) -> Vec<(Container, Role)> {
    let key = spec.key();
    let pod = Pod {
        sandbox: key.as_str().into(),
        uid: key.as_str().into(),
        namespace: spec.namespace.clone(),
        name: spec.name.clone(),
        qos: Some(spec.qos),
        millis: spec.millis,
        handler: spec.handler.clone(),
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
