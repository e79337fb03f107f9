//! An engine with model cgroups and a runtime that never fails, for rules that depend on time or on counters.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{options, running};
use crate::engine::model::policy::Policy;
use crate::engine::model::{
    Annotations, CgroupPath, Container, CpuSet, Kind, Millicores, Notice, Pod, Qos, Resources, Shape, Time,
    TroubleKind, shares_of,
};
use crate::engine::simulation::node::{Cgroup, ModelCgroups};
use crate::engine::{Checkpoint, Engine, Event, Input, Listing, Refused, Reply, Unreachable};

const STEP: Duration = Duration::from_millis(100);

pub struct ModelNode {
    pub engine: Engine,
    pub cgroups: ModelCgroups,
    pub notices: Vec<Notice>,
    pub updates: usize,
    /// By name: how many CPUs a container uses, and for what share of the time it waits.
    pub loads: BTreeMap<&'static str, (f64, f64)>,
    /// As the runtime reports them.
    containers: BTreeMap<String, Container>,
    now: Time,
}

/// A pod of one container, whose id is the pod's name. `limit` is 0 for none.
pub fn pod(name: &str, qos: Qos, request: u64, limit: u64) -> Container {
    let class = ["", "/burstable", "/besteffort"][qos as usize];
    let parent = format!("/kubepods{class}/pod{name}");
    let pod = Pod {
        sandbox: name.into(),
        uid: name.into(),
        name: name.into(),
        namespace: "default".into(),
        qos: Some(qos),
        cgroup: CgroupPath::parse(&parent),
        ..Pod::default()
    };
    let quota = (limit > 0).then_some(limit * 100);
    let resources = Resources { shares: shares_of(Millicores(request)), quota, ..Resources::default() };
    let cgroup = CgroupPath::parse(&format!("{parent}/{name}"));
    Container { id: name.into(), name: "app".into(), pod, cgroup, resources, ..Container::default() }
}

pub fn guaranteed(name: &str, millis: u64) -> Container {
    pod(name, Qos::Guaranteed, millis, millis)
}

pub fn annotated(container: Container, key: &str, value: &str) -> Container {
    Container { annotations: Annotations::parse([(key, value)], "app"), ..container }
}

pub fn policy(yaml: &str) -> Policy {
    serde_saphyr::from_str(yaml).unwrap()
}

impl ModelNode {
    pub fn new(shape: &str, config: &str) -> Self {
        let topology = shape.parse::<Shape>().unwrap().build();
        let mut node = Self {
            engine: Engine::new(topology, policy(config), Checkpoint::default(), options()),
            cgroups: ModelCgroups::default(),
            notices: Vec::new(),
            updates: 0,
            loads: BTreeMap::new(),
            containers: BTreeMap::new(),
            now: Time::ZERO,
        };
        node.send(Event::Synchronize(Listing::default())).unwrap();
        node
    }

    pub fn input(&mut self, input: Input) -> Result<Reply, Refused> {
        let output = self.engine.handle(self.now, input, &mut self.cgroups, &Unreachable);
        self.notices.extend(output.notices);
        for update in output.reply.iter().flat_map(|reply| &reply.updates) {
            self.updates += 1;
            let container = self.containers.get_mut(&*update.id).unwrap();
            container.resources.cpus = update.cpus.clone().unwrap_or(container.resources.cpus.clone());
            self.cgroups.files.get_mut(container.cgroup.as_ref().unwrap()).unwrap().apply(update);
        }
        output.reply
    }

    pub fn send(&mut self, event: Event) -> Result<Reply, Refused> {
        self.input(Input::Event(event))
    }

    pub fn try_start(&mut self, mut container: Container) -> Result<String, Refused> {
        let change = self.send(Event::Create(container.clone()))?.adjustment.unwrap().change;
        let name = container.id.to_string();
        let mut cgroup =
            Cgroup { quota: container.resources.quota, shares: container.resources.shares, ..Cgroup::default() };
        cgroup.apply(&change);
        container.resources.cpus = cgroup.cpus.clone();
        container.cpus_variable =
            self.engine.decider.ledger.containers.get(&container.id).unwrap().container.cpus_variable.clone();
        self.cgroups.files.insert(container.cgroup.clone().unwrap(), cgroup);
        self.containers.insert(name.clone(), container.clone());
        self.send(Event::Start(container.clone()))?;
        self.send(Event::PostStart(container))?;
        Ok(self.cpus(&name))
    }

    #[track_caller]
    pub fn start(&mut self, container: Container) -> String {
        self.try_start(container).unwrap()
    }

    pub fn delete(&mut self, name: &str) {
        let container = self.containers.remove(name).unwrap();
        self.cgroups.remove(container.cgroup.as_ref().unwrap());
        self.send(Event::Stop(container.id)).unwrap();
        self.send(Event::StopPod(container.pod.uid, container.pod.sandbox)).unwrap();
    }

    pub fn resize(&mut self, name: &str, millis: u64) -> String {
        let asked = guaranteed(name, millis).resources;
        self.send(Event::Resize(self.containers[name].clone(), Box::new(asked.clone()))).unwrap();
        let container = self.containers.get_mut(name).unwrap();
        container.resources = container.resources.updated(&asked);
        let event = Event::PostResize(container.clone());
        self.send(event).unwrap();
        self.cpus(name)
    }

    /// Kills corepin and starts it again.
    pub fn restart(&mut self, keeps_state: bool) {
        let saved = if keeps_state { self.engine.checkpoint() } else { Checkpoint::default() };
        let ledger = &self.engine.decider.ledger;
        self.engine = Engine::new(ledger.pools.topology().clone(), ledger.policy().clone(), saved, options());
        let containers = self.containers.values().cloned().map(running).collect();
        self.send(Event::Synchronize(Listing { pods: Vec::new(), containers })).unwrap();
    }

    /// Lets time pass, as the daemon's timer would.
    pub fn wait(&mut self, seconds: f64) {
        for _ in 0..(seconds * 10.0).round() as u32 {
            self.now += STEP;
            for (name, (used, waited)) in &self.loads {
                let usage = self.cgroups.usage.entry(self.containers[*name].cgroup.clone().unwrap()).or_default();
                usage.used += STEP.mul_f64(*used);
                usage.waited = Some(usage.waited.unwrap_or_default() + STEP.mul_f64(*waited));
            }
            if self.engine.next_audit().is_some_and(|due| due <= self.now) {
                self.input(Input::Tick).unwrap();
            }
            if self.engine.next_sample().is_some_and(|due| due <= self.now) {
                self.input(Input::Sample).unwrap();
            }
        }
    }

    /// By its cgroup.
    pub fn cpuset(&self, name: &str) -> CpuSet {
        self.cgroups.files[self.containers[name].cgroup.as_ref().unwrap()].cpus.clone()
    }

    pub fn cpus(&self, name: &str) -> String {
        self.cpuset(name).to_string()
    }

    pub fn told(&self, kind: Kind) -> Vec<&str> {
        self.notices.iter().filter(|notice| notice.kind == kind).map(|notice| notice.message.as_str()).collect()
    }

    pub fn trouble(&self, kind: TroubleKind) -> Option<String> {
        self.engine
            .troubles(&self.cgroups)
            .into_iter()
            .find(|trouble| trouble.kind == kind)
            .map(|trouble| trouble.message)
    }
}
