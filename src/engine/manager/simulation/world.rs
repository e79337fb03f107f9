//! The random life of a node: pods come, go and are resized, and everything fails now and then.

use std::collections::BTreeMap;
use std::time::Duration;

use super::kernel::ModelKernel;
use super::runtime::{Instance, Stage};
use crate::engine::ledger::{Change, Checkpoint, Ledger};
use crate::engine::manager::{Event, Manager, Runtime};
use crate::engine::model::policy::{Enforcement, OnShortage, Partitions, Policy, QuotaPolicy};
use crate::engine::model::{
    CgroupPath, Container, CpuSet, DEFAULT_PERIOD, Id, Pod, Qos, Resources, Shape, Time, Topology,
};

pub const AUDIT: Duration = Duration::from_secs(10);
const SHAPES: [&str; 4] = [
    "cores=4,threads=2",
    "sockets=2,cores=4,threads=2,siblings=split",
    "cores=4",
    "sockets=2,nodes=2,caches=2,cores=2",
];
const SIZES: [u64; 8] = [500, 1000, 1000, 1500, 2000, 2000, 3000, 4000];

pub struct World {
    rng: fastrand::Rng,
    tracing: bool,
    serial: usize,
    machine: Topology,
    pub offline: CpuSet,
    pub policy: Policy,
    pub runtime: Runtime,
    /// An exited container's cgroup stays until the container is removed.
    pub keeps_cgroups: bool,
    pub kernel: ModelKernel,
    pub instances: BTreeMap<Id, Instance>,
    pub manager: Option<Manager>,
    pub connected: bool,
    /// What the state file holds, which may be behind.
    pub saved: Checkpoint,
    push: Option<Vec<Change>>,
    /// A cgroup was changed where corepin could not see it, and no audit has run since.
    pub disturbed: bool,
    pub now: Time,
    pub events: u64,
    pub pinned_starts: u64,
}

fn resources(millis: u64) -> Resources {
    Resources {
        shares: millis * 1024 / 1000,
        quota: Some(millis * 100),
        period: DEFAULT_PERIOD,
        ..Resources::default()
    }
}

impl World {
    pub fn new(seed: u64, tracing: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut world = Self {
            machine: rng.choice(SHAPES).unwrap().parse::<Shape>().unwrap().build(),
            runtime: Runtime { is_crio: rng.u8(..3) == 0, takes_pushes: rng.u8(..4) == 0 },
            keeps_cgroups: false,
            rng,
            tracing,
            serial: 0,
            offline: CpuSet::new(),
            policy: Policy::default(),
            kernel: ModelKernel::default(),
            instances: BTreeMap::new(),
            manager: None,
            connected: false,
            saved: Checkpoint::default(),
            push: None,
            disturbed: false,
            now: Duration::from_secs(1000),
            events: 0,
            pinned_starts: 0,
        };
        world.keeps_cgroups = world.runtime.is_crio && world.chance(50);
        world.policy = world.random_policy();
        world.trace(|| format!("{:?} on {} with {:?}", world.runtime, world.machine.online, world.policy));
        world.connect();
        world
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.tracing {
            println!("{}", line());
        }
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub fn online(&self) -> CpuSet {
        &self.machine.online - &self.offline
    }

    pub fn ids(&self, wanted: impl Fn(&Instance) -> bool) -> Vec<Id> {
        self.instances.values().filter(|instance| wanted(instance)).map(|instance| instance.spec.id.clone()).collect()
    }

    pub fn pick(&mut self, wanted: impl Fn(&Instance) -> bool) -> Option<Id> {
        let ids = self.ids(wanted);
        self.rng.choice(ids)
    }

    pub fn doubt_everyone(&mut self) {
        self.instances.values_mut().for_each(|instance| instance.uncertain = true);
    }

    fn random_cpu(&mut self) -> CpuSet {
        let online: Vec<usize> = self.online().iter().collect();
        self.rng.choice(online).into_iter().collect()
    }

    fn random_policy(&mut self) -> Policy {
        let mut policy = Policy::default();
        match self.rng.u8(..4) {
            0 => policy.reserved.cpus = Some(self.random_cpu()),
            1 => policy.reserved.count = Some(self.rng.usize(1..3)),
            _ => {}
        }
        policy.reserved.strict = self.chance(25);
        policy.on_shortage = if self.chance(40) { OnShortage::Share } else { OnShortage::Refuse };
        policy.quota = if self.chance(15) { QuotaPolicy::Keep } else { QuotaPolicy::Remove };
        policy.partitions = if self.chance(30) { Partitions::Root } else { Partitions::None };
        policy.enforcement = self.rng.choice([Enforcement::Auto, Enforcement::Updates, Enforcement::Direct]).unwrap();
        policy
    }

    pub fn connect(&mut self) {
        if self.manager.is_none() {
            let ledger = Ledger::new(self.machine.without(&self.offline), self.policy.clone(), self.saved.clone());
            let mut manager = Manager::new(ledger, true, AUDIT);
            manager.set_kubelet(self.now, None, self.chance(50).then_some(false), &mut self.kernel);
            self.manager = Some(manager);
        }
        if !self.connected {
            self.synchronize();
        }
    }

    fn disconnect(&mut self) {
        (self.connected, self.push) = (false, None);
        self.manager.iter_mut().for_each(Manager::disconnected);
        for instance in self.instances.values_mut() {
            // With its cgroup tampered with or in mid-resize, there may be no witness left.
            instance.owns.take_if(|cpus| {
                self.kernel.cgroups[instance.spec.cgroup.as_ref().unwrap()].cpus != *cpus || self.disturbed
            });
        }
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        if let Some(manager) =
            self.manager.as_mut().filter(|manager| manager.next_deadline().is_some_and(|due| due <= self.now))
        {
            manager.tick(self.now, &mut self.kernel);
            self.events += 1;
            self.disturbed &= manager.ledger().entries().any(|entry| entry.is_resizing());
            self.trace(|| "  audit".into());
        }
    }

    /// Starts a container in one of a few slots, as kubelet would: only once its predecessor has exited.
    fn start_something(&mut self) {
        let (number, name) = (self.rng.usize(..7), ["app", "sidecar"][usize::from(self.chance(25))]);
        let in_slot =
            |instance: &&Instance| *instance.spec.pod.uid == format!("pod{number}") && instance.spec.name == name;
        if self.instances.values().filter(in_slot).any(|instance| instance.stage != Stage::Exited) {
            return;
        }
        let earlier = self
            .instances
            .values()
            .filter(in_slot)
            .max_by_key(|instance| instance.spec.restarts)
            .map(|instance| instance.spec.clone());
        let (qos, parent) =
            if number < 5 { (Qos::Guaranteed, "kubepods") } else { (Qos::Burstable, "kubepods/burstable") };
        let uid: Id = format!("pod{number}").into();
        let cgroup = CgroupPath::parse(&format!("/{parent}/{uid}"));
        self.serial += 1;
        let id = format!("c{}", self.serial);
        let spec = Container {
            cgroup: CgroupPath::parse(&format!("/{parent}/{uid}/{id}")),
            id: id.into(),
            name: name.into(),
            resources: earlier
                .as_ref()
                .map_or_else(|| resources(self.rng.choice(SIZES).unwrap()), |earlier| earlier.resources.clone()),
            restarts: earlier.as_ref().map_or(0, |earlier| earlier.restarts + 1),
            pod: Pod { sandbox: uid.clone(), name: uid.to_string(), uid, qos: Some(qos), cgroup, ..Pod::default() },
            ..Container::default()
        };
        self.trace(|| format!("{} is {}/{name}, {qos:?}, {}m", spec.id, spec.pod.uid, spec.resources.millis()));
        let must_succeed = earlier.is_some() || qos == Qos::Burstable || spec.resources.whole_cpus().is_none();
        self.create(spec, must_succeed);
    }

    pub fn remove(&mut self, id: &Id) {
        self.instances.remove(id).iter().for_each(|instance| self.kernel.remove(instance.cgroup()));
        self.hook("remove", id, Event::Remove(id.clone()));
    }

    fn delete_pod(&mut self, member: &Id) {
        let uid = self.instance(member).spec.pod.uid.clone();
        for id in self.ids(|instance| instance.spec.pod.uid == uid) {
            self.exit(&id);
            self.send_stop(&id);
            self.remove(&id);
        }
        // containerd forgets pods when it restarts.
        if self.chance(70) {
            self.hook("stop-pod", &uid, Event::StopPod(uid.clone()));
        }
    }

    fn reload(&mut self) {
        let policy = self.random_policy();
        self.trace(|| format!("reload {policy:?}"));
        if self
            .manager
            .as_mut()
            .is_none_or(|manager| manager.set_policy(self.now, policy.clone(), &mut self.kernel).is_ok())
        {
            self.policy = policy;
        }
        assert!(
            self.manager.as_ref().is_none_or(|manager| *manager.ledger().policy() == self.policy),
            "a rejected file is in force"
        );
    }

    fn hotplug(&mut self) {
        let goes = self.offline.len() < 2 && self.chance(55);
        self.offline = if goes { &self.random_cpu() | &self.offline } else { CpuSet::new() };
        self.trace(|| format!("offline {:?}", self.offline));
        if let Some(manager) = &mut self.manager {
            manager.set_topology(self.now, self.machine.without(&self.offline), &mut self.kernel);
        }
    }

    /// An unsolicited call is applied late, but before the runtime's next request but one.
    pub fn finish_push(&mut self) {
        if let Some(updates) = self.push.take() {
            let succeeded = !self.chance(10);
            self.trace(|| format!("  push {succeeded} {updates:?}"));
            self.doubt_everyone();
            let (offline, connected) =
                (std::mem::take(&mut self.offline), std::mem::replace(&mut self.connected, false));
            self.apply(if succeeded { &updates } else { &[] });
            (self.offline, self.connected) = (offline, connected);
            self.manager.as_mut().unwrap().push_returned(self.now, succeeded, &mut self.kernel);
        }
    }

    pub fn step(&mut self) {
        let in_flight = self.push.is_some();
        let is_running = |instance: &Instance| instance.stage == Stage::Running;
        let is_exited = |instance: &Instance| instance.stage == Stage::Exited;
        let pause = Duration::from_millis(self.rng.u64(..300));
        self.pass(pause);
        let roll = self.rng.u16(..1000);
        let subject = match roll {
            140..560 => self.pick(|instance| instance.stage < Stage::Running || instance.post_start_owed),
            560..600 | 760..810 | 960..970 => self.pick(|instance| is_running(instance) && instance.resize.is_none()),
            600..610 => self.pick(|instance| instance.stage < Stage::StartHooked),
            610..720 => self.pick(is_exited),
            720..760 => self.pick(|_| true),
            810..890 => self.pick(|instance| instance.resize.is_some()),
            _ => None,
        };
        self.trace(|| format!("{:?} roll {roll} {subject:?}", self.now));
        match (roll, subject) {
            (..140, _) => self.start_something(),
            (140..560, Some(id)) => self.advance(&id),
            (560..610, Some(id)) => self.exit(&id),
            // Late, repeated, or never.
            (610..700, Some(id)) => self.send_stop(&id),
            (700..720, Some(id)) => self.remove(&id),
            (720..760, Some(id)) => self.delete_pod(&id),
            (760..810, Some(id)) => {
                let asked = if self.chance(20) {
                    self.instance(&id).spec.resources.clone()
                } else {
                    resources(self.rng.choice(SIZES).unwrap())
                };
                self.begin_resize(&id, asked);
            }
            (810..890, Some(id)) => {
                let succeeds = !self.chance(15);
                self.finish_resize(&id, succeeds);
            }
            (890..900, _) => {
                // Long enough for creates to expire, which a start or a resize in flight never lasts.
                self.ids(|instance| instance.stage == Stage::StartHooked).iter().for_each(|id| self.advance(id));
                self.ids(|instance| instance.resize.is_some()).iter().for_each(|id| self.finish_resize(id, true));
                self.doubt_everyone();
                let long = Duration::from_secs(self.rng.u64(5..90));
                self.pass(long);
            }
            (900..908, _) => {
                self.disconnect();
                self.manager = None;
                self.trace(|| "crash".into());
                if self.chance(30) {
                    self.saved = Checkpoint::default();
                }
            }
            (908..915, _) => {
                self.disconnect();
                if self.runtime.is_crio && self.chance(60) {
                    self.instances
                        .values_mut()
                        .for_each(|instance| instance.record = instance.record_at_creation.clone());
                }
            }
            (915..945, _) if self.connected => {}
            (945..960, _) => self.reload(),
            (960..970, Some(id)) if self.connected => {
                let path = self.instance(&id).cgroup().clone();
                self.kernel.cgroups.get_mut(&path).unwrap().cpus =
                    if self.chance(50) { self.online() } else { self.random_cpu() };
                self.instance(&id).uncertain = true;
                self.disturbed = true;
            }
            (970..980, _) => self.hotplug(),
            _ => {}
        }
        if in_flight {
            self.finish_push();
        }
        if !self.connected && self.chance(15) {
            self.connect();
        }
        let saves = self.chance(70);
        if let Some(manager) = &mut self.manager {
            self.push = self.push.take().or_else(|| manager.take_push(&self.kernel));
            assert!(
                self.push.is_none() || self.runtime.takes_pushes,
                "promise 6: an unsolicited update would deadlock this runtime"
            );
            if saves {
                self.saved = manager.ledger().checkpoint();
            }
            let notices = manager.take_notices();
            if notices.iter().any(|notice| notice.message.contains("never started")) {
                // For all corepin knows, the updates that rode on that create were discarded.
                self.doubt_everyone();
            }
            notices.iter().for_each(|notice| {
                self.trace(|| {
                    format!("  {:?} {:?}: {}", notice.kind, notice.subject.as_ref().map(|s| &s.pod), notice.message)
                })
            });
        }
    }
}
