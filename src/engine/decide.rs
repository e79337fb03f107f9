//! Step 2: tells the ledger what was observed and what the input says, and lets `sharing` follow it.
//! No cgroup is read or written here.

use super::enforce::ReplyKind;
use super::ledger::{Admission, End, Ledger, LedgerEvent, Mode, Refusal, StuckGrant};
use super::model::policy::Policy;
use super::model::{Container, Phase, Resources, Time, Topology};
use super::recovery::{self, Survey};
use super::sharing::{HomeChange, Sharing};
use super::usable_cpus::UsableCpus;
use super::{Checkpoint, Event, Input, Kubelet, Observed, targets};

/// Everything that has been decided.
pub struct Decider {
    pub ledger: Ledger,
    pub sharing: Sharing,
    pub(super) kubelet: Kubelet,
    pub(super) usable_cpus: UsableCpus,
    /// The state file as it was read. It is emptied when the first Synchronize has accounted for it.
    pub(super) saved: Checkpoint,
    /// How many containers of the last Synchronize the ledger had no room for.
    pub(super) count_past_the_limit: usize,
    /// `unpin-all` was run, which holds until corepin restarts.
    is_unpinned: bool,
}

/// What one input has led to.
#[derive(Default)]
pub struct Decided {
    pub refused: Option<Refused>,
    pub(super) reply: ReplyKind,
    pub(super) events: Vec<LedgerEvent>,
    pub(super) home_changes: Vec<HomeChange>,
    pub(super) took_over: bool,
    /// The containers that the ledger has no room for.
    pub(super) past_the_limit: Vec<Container>,
    /// A sample after which every target is as it was.
    pub(super) is_idle: bool,
}

/// Why an input has had no effect.
#[derive(Clone, Debug, PartialEq)]
pub enum Refused {
    /// The creation or the resize of the container of this name.
    Container(String, Refusal),
    Reload(StuckGrant),
    UnpinOnStandby,
}

impl Decided {
    /// If so, enforcement has to check that the neighbours have left that container's new CPUs.
    pub(super) fn has_grown_a_running_container(&self) -> bool {
        self.events.iter().any(|event| matches!(event, LedgerEvent::GrewWhileRunning(_)))
    }
}

impl Decider {
    pub fn new(topology: Topology, policy: Policy, mut saved: Checkpoint) -> Self {
        let mut ledger = Ledger::new(topology, policy);
        // After a reboot the runtime lists no container, and the claims still hold.
        for prepared in std::mem::take(&mut saved.claims) {
            ledger.restore_claim(prepared);
        }
        Self {
            ledger,
            sharing: Sharing::default(),
            kubelet: Kubelet::new(saved.kubelet_static),
            usable_cpus: UsableCpus::new(&saved),
            saved,
            count_past_the_limit: 0,
            is_unpinned: false,
        }
    }

    pub fn decide(&mut self, now: Time, observed: &Observed) -> Decided {
        let mut decided = Decided::default();
        let lent_before = self.sharing.lending.lent().clone();
        if let Some(readings) = &observed.lender_usage {
            self.sharing.lending.sample(readings, now);
        }
        if matches!(observed.input, Input::Sample) && !observed.is_audit {
            // These come ten times a second, and can change nothing but the loans.
            decided.is_idle = *self.sharing.lending.lent() == lent_before;
            return decided;
        }

        self.ledger.set_time(now);
        self.take_in(now, observed);
        decided.refused = self.apply(&observed.input, &mut decided).err();
        if let Some(uid) = &observed.new_sandbox {
            self.ledger.mark_sandboxed(uid);
        }
        if let Some(survey) = &observed.survey {
            self.recover(now, survey, &mut decided);
        }
        if observed.is_audit {
            self.ledger.expire();
        }

        let changed = self.ledger.rebalance();
        if let ReplyKind::Create { id, .. } = &decided.reply {
            self.ledger.set_environment(id);
        }
        if let Some(readings) = &observed.shared_usage {
            decided.home_changes = self.sharing.meter(&self.ledger, readings, now);
        }
        decided.home_changes.extend(self.sharing.follow(&self.ledger, &changed, now));
        decided.events = self.ledger.take_events();
        decided
    }

    /// When the CPUs that pods can use should be read again.
    pub(super) fn recheck_at(&self) -> Option<Time> {
        self.usable_cpus.recheck_at()
    }

    /// What the node shows, and no event has said.
    fn take_in(&mut self, now: Time, observed: &Observed) {
        self.sharing.kernel_resets_affinity = observed.kernel_resets_affinity;
        self.sharing.lending.is_possible = observed.can_write_cgroups && observed.is_synchronized;
        if observed.topology.is_some() {
            // A lent core may have gained a thread, which is not the lender's.
            self.sharing.lending.recall_all();
        }
        if observed.topology.is_some() || observed.pods_cpuset.is_some() {
            let online = &observed.topology.as_ref().unwrap_or(self.ledger.pools.topology()).online;
            let usable = observed.pods_cpuset.as_ref().map(|cpuset| self.usable_cpus.update(now, online, cpuset));
            self.ledger.set_machine(observed.topology.as_ref(), &usable.unwrap_or_default());
        }
        for (id, applied) in &observed.seen.unconfirmed_resizes {
            self.ledger.end_resize(id, *applied);
        }
        for (id, end) in &observed.exits {
            self.ledger.end(id, *end);
        }
        for uid in &observed.deleted_pods {
            self.ledger.forget_pod(uid);
        }
    }

    fn apply(&mut self, input: &Input, decided: &mut Decided) -> Result<(), Refused> {
        match input {
            Input::Event(event) => self.apply_event(event, decided)?,
            Input::Reload(policy) => {
                self.ledger.set_policy(policy.clone()).map_err(Refused::Reload)?;
                self.sharing.lending.recall_all();
            }
            Input::Kubelet(settings) => {
                self.kubelet.update(settings);
                decided.took_over = self.apply_kubelets_settings();
            }
            Input::Prepare(claim) => self.ledger.prepare(claim.clone()),
            Input::Unprepare(uid) => self.ledger.unprepare(uid),
            Input::UnpinAll if self.ledger.mode() == Mode::Standby => return Err(Refused::UnpinOnStandby),
            Input::UnpinAll => {
                self.is_unpinned = true;
                self.ledger.set_mode(Mode::Unpinned);
            }
            // These say nothing about who has which CPUs, beyond what was observed with them.
            Input::Hotplug(_)
            | Input::Tick
            | Input::Sample
            | Input::Stopping
            | Input::Connected(_)
            | Input::Disconnected
            | Input::CallReturned { .. }
            | Input::TaskDone(_)
            | Input::MountFailed { .. } => {}
        }
        Ok(())
    }

    fn apply_event(&mut self, event: &Event, decided: &mut Decided) -> Result<(), Refused> {
        match event {
            Event::Create(container) => self.create(container, decided)?,
            Event::PostCreate(container) => self.advance(container, Phase::Created),
            Event::Start(container) => self.advance(container, Phase::Starting),
            Event::PostStart(container) => self.advance(container, Phase::Running),
            Event::Resize(container, asked) => decided.reply = self.resize(container, asked)?,
            Event::PostResize(container) => {
                self.admit_if_new(container, Phase::Running);
                self.ledger.confirm_resize(&container.id, &container.resources);
            }
            Event::ResizePod(uid, request) => self.ledger.resize_pod(uid, *request),
            Event::PostResizePod(_) => {}
            Event::Stop(id) => {
                self.ledger.end(id, End::Stopped);
                decided.reply = ReplyKind::Updates;
            }
            // Its CPUs stay parked, because kubelet can remove all containers of a pod in order to restart them.
            Event::Remove(id) => self.ledger.end(id, End::Stopped),
            Event::StopPod(uid, sandbox) => self.ledger.stop_pod(uid, sandbox),
            Event::Synchronize(_) => decided.reply = ReplyKind::Updates,
        }
        Ok(())
    }

    fn create(&mut self, container: &Container, decided: &mut Decided) -> Result<(), Refused> {
        let admission = self.ledger.create(container.clone());
        match admission.map_err(|refusal| Refused::Container(container.name.clone(), refusal))? {
            Admission::Entered => {
                let given_cpus = container.resources.cpus.clone();
                decided.reply = ReplyKind::Create { id: container.id.clone(), given_cpus };
            }
            // If another plugin has set a cpuset, a second one would fail the creation.
            Admission::PastTheLimit if self.ledger.mode() == Mode::Active && container.resources.cpus.is_empty() => {
                decided.reply = ReplyKind::CreatePastTheLimit(container.id.clone());
            }
            Admission::PastTheLimit => {}
        }
        Ok(())
    }

    fn advance(&mut self, container: &Container, phase: Phase) {
        // It enters as only created, so that the ledger sees its first start.
        self.admit_if_new(container, Phase::Created);
        self.ledger.advance(&container.id, phase);
    }

    /// Any event may be the first that is heard of a container, since some runtimes report none that is being
    /// created while a plugin registers.
    fn admit_if_new(&mut self, container: &Container, phase: Phase) {
        if self.ledger.containers.get(&container.id).is_none() {
            self.ledger.admit_existing(recovery::found_late(container.clone(), phase, &self.ledger));
        }
    }

    fn resize(&mut self, container: &Container, asked: &Resources) -> Result<ReplyKind, Refused> {
        self.admit_if_new(container, Phase::Running);
        let begun = self.ledger.begin_resize(&container.id, asked);
        begun.map_err(|refusal| Refused::Container(container.name.clone(), refusal))?;
        // kubelet copies a container's limit from the runtime's record into the pod's status.
        let shows_new_limit = self.kubelet.is_static().is_some()
            && self.ledger.containers.get(&container.id).is_some_and(|entry| {
                let has_new_limit = entry.confirmed_resources().quota != entry.container.resources.quota;
                has_new_limit && targets::removes_quota(&self.ledger, entry)
            });
        Ok(ReplyKind::Resize { id: container.id.clone(), asked: Box::new(asked.clone()), shows_new_limit })
    }

    /// Returns whether corepin has taken over from kubelet.
    fn apply_kubelets_settings(&mut self) -> bool {
        self.ledger.set_kubelets_reservation(self.kubelet.reservation());
        let before = self.ledger.mode();
        let mode = if self.kubelet.requires_standby() {
            Mode::Standby
        } else if self.is_unpinned {
            Mode::Unpinned
        } else {
            Mode::Active
        };
        if mode != before {
            self.ledger.set_mode(mode);
        }
        (before, mode) == (Mode::Standby, Mode::Active)
    }

    fn recover(&mut self, now: Time, survey: &Survey, decided: &mut Decided) {
        for (id, end) in survey.ended(&self.ledger) {
            self.ledger.end(&id, end);
        }
        // After a reconnection the decisions themselves are a better record than any file.
        let mut saved = std::mem::take(&mut self.saved);
        saved.add_decisions(&self.ledger, &self.sharing);

        self.ledger.restore(recovery::contents(survey, &self.ledger, &saved, now));
        self.ledger.adopt(recovery::candidates(survey, &self.ledger, &saved));
        for claim in survey.containers().flat_map(|container| &container.noted_claims) {
            self.ledger.prepare(claim.clone());
        }
        self.sharing.lending.recall_all();
        if saved.homes.is_empty() || saved.locality == self.ledger.policy().shared.locality {
            self.sharing.homes.restore(&self.ledger, &saved.homes, &survey.cpusets());
        }
        self.count_past_the_limit = survey.past_the_limit.len();
        if self.ledger.mode() == Mode::Active {
            decided.past_the_limit = survey.past_the_limit.clone();
        }
    }
}
