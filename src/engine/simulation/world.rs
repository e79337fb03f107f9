//! The random life of a node: pods come, go and are resized, and everything fails now and then.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::areas::{Area, Sight};
use super::kubelet::ModelPod;
use super::node::{Cgroup, ModelCgroups, ModelDevices, Weights};
use super::outputs::{Api, RESCHEDULE_AFTER};
use super::pools::shows_grant;
use super::runtime::{Instance, Stage};
use super::sandboxes::{is_virtual_machine, runs_in_pod_cgroup};
use crate::engine::ledger::Entry;
use crate::engine::model::policy::{Enforcement, OnShortage, Partitions, Policy, QuotaPolicy};
use crate::engine::model::{
    CgroupPath, Change, ContainerId, CpuSet, Phase, Pod, PodUid, Quirks, Shape, Time, Topology,
};
use crate::engine::tests::options;
use crate::engine::{
    Checkpoint, Engine, Input, KubeletConfig, KubeletReserved, KubeletSettings, Options, Reading, Refused, Reply,
};

pub const AUDIT: Duration = Duration::from_secs(10);
const SHAPES: [&str; 4] = [
    "cores=4,threads=2",
    "sockets=2,cores=4,threads=2,siblings=split",
    "cores=4",
    "sockets=2,nodes=2,caches=2,cores=2",
];

#[derive(Clone, Copy, Debug)]
enum Step {
    Start,
    Advance,
    Exit,
    FailCreation,
    /// The stop event of an exited container, which thus comes late, repeatedly or never.
    SendStop,
    Remove,
    DeletePod,
    BeginResize,
    FinishResize,
    Wait,
    Crash,
    StopCleanly,
    RestartRuntime,
    Reload,
    /// kubelet is restarted with other reserved CPUs.
    ReserveInKubelet,
    Tamper,
    ChangeTheHost,
    BreakOrMendWrites,
    Hotplug,
    TurnBusyOrIdle,
    /// Some seconds without an event, in which idle lenders begin to lend.
    Calm,
    Nothing,
}

/// How many of a thousand steps are of each kind.
const STEPS: [(Step, u16); 22] = [
    (Step::Start, 140),
    (Step::Advance, 406),
    (Step::ChangeTheHost, 10),
    (Step::Exit, 40),
    (Step::FailCreation, 10),
    (Step::SendStop, 90),
    (Step::Remove, 20),
    (Step::DeletePod, 40),
    (Step::BeginResize, 50),
    (Step::FinishResize, 80),
    (Step::Wait, 10),
    (Step::Crash, 8),
    (Step::StopCleanly, 4),
    (Step::RestartRuntime, 7),
    (Step::Reload, 15),
    (Step::Tamper, 10),
    (Step::BreakOrMendWrites, 10),
    (Step::Hotplug, 10),
    (Step::TurnBusyOrIdle, 15),
    (Step::Calm, 15),
    (Step::ReserveInKubelet, 8),
    (Step::Nothing, 2),
];

pub struct World {
    pub rng: fastrand::Rng,
    tracing: bool,
    pub serial: usize,
    pub machine: Topology,
    pub offline: CpuSet,
    pub policy: Policy,
    pub quirks: Quirks,
    pub is_crio: bool,
    /// An exited container's cgroup stays until the container is removed.
    pub keeps_cgroups: bool,
    /// Without corepin's notes, containers are as an earlier release created them.
    pub keeps_notes: bool,
    pub cgroups: ModelCgroups,
    /// By slot.
    pub pods: BTreeMap<usize, ModelPod>,
    /// Deleted pods that the runtime still lists.
    pub stopped_pods: Vec<Pod>,
    /// By UID: pods whose cgroup kubelet has left as it was before a container's resize.
    pub outdated_pods: BTreeSet<PodUid>,
    /// By pod UID and name: the containers that corepin has seen being created since it last crashed or waited long.
    pub remembered: BTreeSet<(PodUid, String)>,
    pub kubelet: KubeletSettings,
    pub instances: BTreeMap<ContainerId, Instance>,
    /// By pod UID and container name: the CPUs that a restart has to get back, and since when.
    pub expected_restarts: BTreeMap<(PodUid, String), (CpuSet, Time)>,
    /// `None` while corepin is down.
    pub engine: Option<Engine>,
    pub connected: bool,
    /// What the state file holds, which may be behind.
    pub saved: Checkpoint,
    /// The updates of an UpdateContainers call that has not returned.
    call: Option<Vec<Change>>,
    /// A cgroup was changed where corepin could not see it, and no audit has run since.
    pub disturbed: bool,
    /// The `AllowedCPUs` that the administrator has given `user.slice`.
    pub allowed_to_users: CpuSet,
    /// The host's cgroups were changed, and corepin may not have looked at them since.
    pub host_is_disturbed: bool,
    areas: BTreeSet<Area>,
    pub sights: BTreeSet<Sight>,
    pub api: Api,
    pub now: Time,
    pub events: u64,
    pub pinned_starts: u64,
}

impl World {
    pub fn new(seed: u64, tracing: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let is_crio = rng.u8(..3) == 0;
        let mut quirks = if is_crio { Quirks::CRI_O } else { Quirks::CONTAINERD };
        quirks.unsolicited_updates_deadlock = rng.u8(..4) > 0;
        let mut world = Self {
            machine: rng.choice(SHAPES).unwrap().parse::<Shape>().unwrap().build(),
            keeps_cgroups: is_crio && rng.bool(),
            keeps_notes: rng.u8(..4) > 0,
            areas: Area::random(&mut rng),
            sights: BTreeSet::new(),
            api: Api::default(),
            quirks,
            is_crio,
            rng,
            tracing,
            serial: 0,
            offline: CpuSet::new(),
            policy: Policy::default(),
            cgroups: ModelCgroups::default(),
            pods: BTreeMap::new(),
            stopped_pods: Vec::new(),
            outdated_pods: BTreeSet::new(),
            remembered: BTreeSet::new(),
            kubelet: KubeletSettings::default(),
            instances: BTreeMap::new(),
            expected_restarts: BTreeMap::new(),
            engine: None,
            connected: false,
            saved: Checkpoint::default(),
            call: None,
            disturbed: false,
            allowed_to_users: CpuSet::new(),
            host_is_disturbed: false,
            now: Duration::from_secs(1000),
            events: 0,
            pinned_starts: 0,
        };
        for parent in ["/kubepods", "/kubepods/burstable", "/kubepods/besteffort"] {
            world.cgroups.files.insert(CgroupPath::parse(parent).unwrap(), Cgroup::default());
        }
        world.cgroups.is_old_kernel = world.chance(25);
        world.cgroups.weights = world.rng.choice([Weights::V1, Weights::Linear, Weights::Quadratic]).unwrap();
        world.cgroups.has_systemd = world.has(Area::Systemd);
        world.kubelet.runs_static =
            if world.has(Area::Takeover) { Some(true) } else { world.chance(50).then_some(false) };
        if world.has(Area::Isolcpus) {
            world.isolate_cpus();
        }
        // No release had one thread without the notes.
        world.keeps_notes |= world.has(Area::OneThread);
        world.make_host_cgroups();
        world.policy = world.random_policy();
        world.trace(|| {
            let (areas, notes, weights) = (&world.areas, world.keeps_notes, world.cgroups.weights);
            format!(
                "{areas:?} notes {notes} {weights:?} {:?} on {} with {:?}",
                world.quirks, world.machine.online, world.policy
            )
        });
        world
    }

    pub fn has(&self, area: Area) -> bool {
        self.areas.contains(&area)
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

    pub fn ids(&self, wanted: impl Fn(&Instance) -> bool) -> Vec<ContainerId> {
        self.instances.values().filter(|instance| wanted(instance)).map(|instance| instance.spec.id.clone()).collect()
    }

    pub fn pick(&mut self, wanted: impl Fn(&Instance) -> bool) -> Option<ContainerId> {
        let ids = self.ids(wanted);
        self.rng.choice(ids)
    }

    pub fn doubt_everyone(&mut self) {
        self.instances.values_mut().for_each(|instance| instance.uncertain = true);
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.engine.iter().flat_map(|engine| engine.decider.ledger.containers.iter())
    }

    fn known(&self) -> BTreeSet<ContainerId> {
        self.entries().map(|entry| entry.container.id.clone()).collect()
    }

    fn unstarted(&self) -> BTreeSet<ContainerId> {
        self.entries().filter(|entry| entry.phase < Phase::Running).map(|entry| entry.container.id.clone()).collect()
    }

    /// Hands an input to corepin, as the daemon would. `None` if it is down.
    pub fn send(&mut self, input: Input) -> Option<Result<Reply, Refused>> {
        let (unstarted, targets) = (self.unstarted(), self.unwritable_targets());
        let writes = self.cgroups.writes;
        let output = self.engine.as_mut()?.handle(self.now, input, &mut self.cgroups, &ModelDevices);
        if self.is_on_standby() {
            let has_changes =
                output.reply.as_ref().is_ok_and(|reply| reply.adjustment.is_some() || !reply.updates.is_empty());
            let has_acted = has_changes || output.reply.is_err() || !output.unsolicited.is_empty();
            assert!(!has_acted && self.cgroups.writes == writes, "corepin acts on standby: {output:?}");
        }
        if let Some(task) = output.task {
            self.take_task(task);
        }
        output.unsolicited.iter().for_each(|update| self.check_update_keeps_devices(update));
        self.events += 1;
        if !output.unsolicited.is_empty() {
            assert!(!self.quirks.unsolicited_updates_deadlock, "promise 6: this call would deadlock the runtime");
            assert!(self.call.replace(output.unsolicited).is_none(), "two calls are in flight");
        }
        for notice in &output.notices {
            self.trace(|| format!("  {:?} {:?}: {}", notice.kind, notice.subject, notice.message));
            self.check_notice(notice, &targets);
        }
        if output.audited && !unstarted.is_subset(&self.known()) {
            // A creation has expired. For all corepin knows, the updates in the reply to it were discarded.
            self.doubt_everyone();
            self.note_forgotten(|instance| instance.stage != Stage::Running);
            let known = self.known();
            for (_, instance) in self.instances.iter_mut().filter(|(id, _)| !known.contains(*id)) {
                instance.binding_is_lost = true;
            }
        }
        Some(output.reply)
    }

    pub fn random_cpu(&mut self) -> CpuSet {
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
        if self.has(Area::MorePools) {
            self.add_pools_to(&mut policy);
        }
        self.add_settings_to(&mut policy);
        self.add_outputs_to(&mut policy);
        self.add_fences_to(&mut policy);
        policy
    }

    pub fn connect(&mut self) {
        if self.engine.is_none() {
            // Partitions that a lost state file does not tell of are beyond what corepin promises.
            let saved = Checkpoint { partitioned: true, ..self.saved.clone() };
            let options = Options { reschedule_after: Some(RESCHEDULE_AFTER), ..options() };
            self.engine = Some(Engine::new(self.machine.without(&self.offline), self.policy.clone(), saved, options));
            self.send(Input::Kubelet(self.kubelet.clone()));
        }
        if !self.connected {
            self.synchronize();
        }
    }

    fn disconnect(&mut self) {
        self.connected = false;
        self.call = None;
        self.send(Input::Disconnected);
        let topology = self.machine.without(&self.offline);
        let one_thread = self.areas.contains(&Area::OneThread).then_some(&topology);
        for instance in self.instances.values_mut() {
            // If its cgroup was tampered with or is in mid-resize, no source may be left that knows its CPUs.
            let in_cgroup = self.cgroups.files.get(instance.cgroup()).map(|cgroup| &cgroup.cpus);
            let is_on =
                |owns: &CpuSet| in_cgroup.is_some_and(|cpus| shows_grant(&instance.spec, cpus, owns, one_thread));
            if self.disturbed || !instance.owns.as_ref().is_some_and(is_on) {
                instance.owns = None;
            }
        }
    }

    pub fn crash(&mut self) {
        if self.chance(30) {
            self.trace(|| "  the state file is lost".into());
            self.saved = Checkpoint::default();
        }
        self.exit_corepin();
    }

    pub fn exit_corepin(&mut self) {
        self.disconnect();
        self.engine = None;
        self.remembered.clear();
        self.cgroups.for_systemd.clear();
        self.api.task = None;
        self.api.deletions.clear();
        for (id, instance) in &mut self.instances {
            // One thread of each core does not show which of the others it holds, unless that is all of them.
            let is_saved = |cpus: &CpuSet| self.saved.containers.get(id).is_some_and(|saved| saved.cpus == *cpus);
            let is_partial = |cpus: &CpuSet| self.machine.cores_of(cpus) != *cpus;
            instance.owns.take_if(|cpus| self.areas.contains(&Area::OneThread) && is_partial(cpus) && !is_saved(cpus));
            instance.binding_is_lost |= self.saved.containers.get(id).is_none_or(|saved| saved.bound_mems.is_none());
        }
        for pod in self.pods.values_mut() {
            let saved = self.saved.pod_quotas.get(&pod.pod.uid).and_then(|quota| quota.micros);
            pod.quota_is_lost |= self.cgroups.files[pod.cgroup()].quota.is_none() && saved != Some(pod.quota);
        }
    }

    fn restart_runtime(&mut self) {
        self.disconnect();
        self.stopped_pods.clear();
        if self.quirks.reports_go_stale && self.chance(60) {
            for instance in self.instances.values_mut() {
                instance.record = instance.record_at_creation.clone();
            }
        }
    }

    pub fn pass(&mut self, time: Duration) {
        if time >= Duration::from_secs(1) {
            self.tell_systemd();
        }
        self.now += time;
        self.use_cpus(time);
        if self.engine.as_ref().and_then(Engine::next_audit).is_some_and(|due| due <= self.now) {
            self.trace(|| "  audit".into());
            self.send(Input::Tick);
            self.check_audit();
            self.disturbed &=
                self.engine.as_ref().unwrap().decider.ledger.containers.iter().any(|entry| entry.is_resizing());
        }
        if self.engine.as_ref().and_then(Engine::next_sample).is_some_and(|due| due <= self.now) {
            self.send(Input::Sample);
        }
    }

    /// Long enough for creations to expire, which a start or a resize in flight never lasts.
    fn wait(&mut self) {
        self.finish_starts_and_resizes();
        self.doubt_everyone();
        self.remembered.clear();
        let long = Duration::from_secs(self.rng.u64(5..90));
        self.pass(long);
    }

    pub fn finish_starts_and_resizes(&mut self) {
        for id in self.ids(|instance| instance.stage == Stage::StartHooked) {
            self.advance(&id);
        }
        for id in self.ids(|instance| instance.resize.is_some()) {
            self.finish_resize(&id, true);
        }
    }

    fn reload(&mut self) {
        let policy = self.random_policy();
        self.trace(|| format!("reload {policy:?}"));
        if self.send(Input::Reload(policy.clone())).is_none_or(|outcome| outcome.is_ok()) {
            self.policy = policy;
        }
        let in_force = self.engine.as_ref().map(|engine| engine.decider.ledger.policy());
        assert!(in_force.is_none_or(|policy| *policy == self.policy), "a rejected file is in force");
    }

    fn reserve_in_kubelet(&mut self) {
        let cpus = &self.random_cpu() | &self.random_cpu();
        self.trace(|| format!("kubelet reserves {cpus}"));
        let reserved = KubeletReserved { millis: cpus.len() as u64 * 1000, cpus: self.chance(70).then_some(cpus) };
        self.kubelet.files = Reading::Known(KubeletConfig { is_static: false, reserved });
        self.send(Input::Kubelet(self.kubelet.clone()));
    }

    fn hotplug(&mut self) {
        let goes = self.offline.len() < 2 && self.chance(55);
        self.offline = if goes { &self.random_cpu() | &self.offline } else { CpuSet::new() };
        self.trace(|| format!("offline {:?}", self.offline));
        self.send(Input::Hotplug(self.machine.without(&self.offline)));
    }

    fn tamper(&mut self, id: &ContainerId) {
        // corepin cannot read what a virtual machine runs on.
        if is_virtual_machine(&self.instances[id].spec) {
            return;
        }
        let cpus = if self.chance(50) { self.online() } else { self.random_cpu() };
        let path = self.instances[id].workload_cgroup().clone();
        self.cgroups.files.get_mut(&path).unwrap().cpus = cpus;
        self.instance(id).uncertain = true;
        self.disturbed = true;
    }

    fn break_or_mend_writes(&mut self, id: &ContainerId) {
        let instance = self.instances.get_mut(id).unwrap();
        // Only writes can move these, and the manual says so.
        if runs_in_pod_cgroup(&instance.spec) || instance.spec.has_hook_devices {
            return;
        }
        instance.uncertain = true;
        if self.cgroups.unwritable.remove(instance.cgroup()) {
            self.disturbed = true;
        } else {
            self.cgroups.unwritable.insert(instance.cgroup().clone());
        }
    }

    /// systemd writes each value that it is told to the cgroup once more.
    pub fn tell_systemd(&mut self) {
        for (path, change) in std::mem::take(&mut self.cgroups.for_systemd) {
            if let Some(cgroup) = self.cgroups.files.get_mut(&path) {
                cgroup.apply(&Change { cpus: None, ..change.clone() });
                self.sights.insert(Sight::LateWriteBySystemd);
            }
            if let Some(cpus) = change.cpus {
                self.cgroups.set_by_systemd(&path, cpus);
            }
        }
    }

    pub fn updates_in_call(&self, id: &ContainerId) -> impl Iterator<Item = &Change> {
        self.call.iter().flatten().filter(move |update| update.id == *id)
    }

    pub fn is_in_call(&self, id: &ContainerId) -> bool {
        self.updates_in_call(id).next().is_some()
    }

    /// An UpdateContainers call is applied late, but before the runtime's next request but one.
    pub fn finish_call(&mut self) {
        let Some(updates) = self.call.take() else { return };
        let succeeded = !self.chance(10);
        self.trace(|| format!("  call {succeeded} {updates:?}"));
        self.doubt_everyone();
        if succeeded {
            // They were right when they were sent, so they are not checked against today's machine.
            self.apply_unchecked(&updates);
        }
        self.send(Input::CallReturned { succeeded });
    }

    fn random_step(&mut self) -> Step {
        let mut roll = self.rng.u16(..1000);
        for (step, weight) in STEPS {
            if roll < weight {
                return step;
            }
            roll -= weight;
        }
        unreachable!("the weights add up to 1000")
    }

    pub fn step(&mut self) {
        let call_was_in_flight = self.call.is_some();
        let pause = Duration::from_millis(self.rng.u64(..300));
        self.pass(pause);
        let step = self.random_step();
        let subject = match step {
            Step::Advance => self.pick(|instance| instance.stage < Stage::Running || instance.post_start_owed),
            Step::Exit | Step::BeginResize | Step::Tamper | Step::BreakOrMendWrites | Step::TurnBusyOrIdle => {
                self.pick(|instance| instance.stage == Stage::Running && instance.resize.is_none())
            }
            Step::FailCreation => self.pick(|instance| instance.stage < Stage::StartHooked),
            Step::SendStop | Step::Remove => self.pick(|instance| instance.stage == Stage::Exited),
            Step::DeletePod => self.pick(|_| true),
            Step::FinishResize => self.pick(|instance| instance.resize.is_some()),
            _ => None,
        };
        self.trace(|| format!("{:?} {step:?} {subject:?}", self.now));
        match (step, subject) {
            (Step::Start, _) => self.start_something(),
            (Step::Advance, Some(id)) => self.advance(&id),
            (Step::Exit | Step::FailCreation, Some(id)) => self.exit(&id),
            (Step::SendStop, Some(id)) => self.send_stop(&id),
            (Step::Remove, Some(id)) => self.remove(&id),
            (Step::DeletePod, Some(id)) => self.delete_pod(self.slot_of(&id)),
            (Step::BeginResize, Some(id)) => self.resize_something(&id),
            (Step::FinishResize, Some(id)) => {
                let succeeds = !self.chance(15);
                self.finish_resize(&id, succeeds);
            }
            (Step::Wait, _) => self.wait(),
            (Step::Crash, _) => self.crash(),
            (Step::StopCleanly, _) => self.stop_cleanly(),
            (Step::RestartRuntime, _) => self.restart_runtime(),
            (Step::Reload, _) => self.reload(),
            (Step::ReserveInKubelet, _) => self.reserve_in_kubelet(),
            (Step::Tamper, Some(id)) if self.connected => self.tamper(&id),
            (Step::BreakOrMendWrites, Some(id)) if self.connected => self.break_or_mend_writes(&id),
            (Step::ChangeTheHost, _) if self.has(Area::Fences) => self.change_the_host(),
            (Step::Hotplug, _) => self.hotplug(),
            (Step::TurnBusyOrIdle, Some(id)) => self.turn_busy_or_idle(&id),
            (Step::Calm, _) if self.has(Area::MorePools) => self.calm(),
            _ => {}
        }
        if self.chance(40) {
            self.tell_systemd();
        }
        if call_was_in_flight {
            self.finish_call();
        }
        if self.chance(60) {
            self.finish_task();
        }
        if !self.connected && self.chance(15) {
            self.check();
            self.connect();
        }
        if self.chance(70)
            && let Some(engine) = &self.engine
        {
            self.saved = engine.checkpoint();
        }
    }
}
