//! Step 2: tells the ledger what was observed and what the input says. No cgroup is read or written here.

use std::time::Duration;

use super::enforce::{Recheck, ReplyKind};
use super::ledger::{Admission, Assignment, Mode, WhyShared};
use super::model::{Change, Container, Kind, Notice, Phase, Resources, Time};
use super::observe::Observed;
use super::recovery::{self, Survey};
use super::{Checkpoint, Engine, Event, Input, Pinning};

/// How soon an audit follows a change that others finish after the reply. kubelet, for one, lowers a pod's quota
/// only after its containers have been resized.
const AUDIT_SOON: Duration = Duration::from_secs(1);

/// What the later steps need to know of the input.
pub(super) struct Decided {
    pub reply_kind: ReplyKind,
    pub recheck: Recheck,
    pub refusal: Option<String>,
    /// The adjustment for a container that the ledger has no room for.
    pub untracked: Option<Change>,
    /// The listed containers that the ledger has no room for.
    pub past_the_limit: Vec<Container>,
    /// A container is about to run on further exclusive CPUs, and not every cgroup has been read for this input.
    pub must_check_neighbours: bool,
    pub pinning: Option<Pinning>,
    pub audited: bool,
    /// A sample after which every target is as it was.
    pub is_idle: bool,
}

impl Engine {
    pub(super) fn decide(&mut self, now: Time, input: Input, observed: Observed) -> Decided {
        let mut decided = Decided {
            reply_kind: ReplyKind::None,
            recheck: recheck(&input, &observed),
            refusal: None,
            untracked: None,
            past_the_limit: Vec::new(),
            must_check_neighbours: false,
            pinning: None,
            audited: observed.is_audit,
            is_idle: false,
        };

        let lent_before = self.ledger.lent().clone();
        if let Some(readings) = &observed.owner_usage {
            self.ledger.sample_owners(readings);
        }
        if matches!(input, Input::Sample) && !observed.is_audit {
            // These come ten times a second, and can change nothing but the loans.
            decided.is_idle = *self.ledger.lent() == lent_before && !self.enforcer.has_due_loans();
            return decided;
        }

        self.ledger.set_kernel_keeps_affinity(observed.kernel_keeps_affinity);
        self.ledger.set_lending_possible(observed.can_write_cgroups && self.is_synchronized);
        if let Some(cpuset) = &observed.pods_cpuset {
            self.ledger.set_machine(observed.topology, cpuset);
        }
        if let Some(cpuset) = &observed.system_cpuset {
            self.ledger.set_system_partition(cpuset);
        }
        for (id, applied) in &observed.unconfirmed_resizes {
            self.ledger.end_resize(id, *applied);
        }
        for exit in &observed.exits {
            self.ledger.stop(&exit.id, exit.sign);
        }
        self.ledger.forget_pods(&observed.deleted_pods);

        match input {
            Input::Event(event) => self.decide_event(now, event, &mut decided),
            Input::Reload(policy) => decided.refusal = self.ledger.set_policy(policy).err(),
            Input::Kubelet(_) => self.follow_kubelet(),
            Input::UnpinAll if self.ledger.mode() == Mode::Standby => {
                decided.refusal =
                    Some("kubelet's policy is static or unknown, so the CPUs are not corepin's to unpin".into());
            }
            Input::UnpinAll => {
                self.is_unpinned = true;
                self.ledger.set_mode(Mode::Unpinned);
            }
            // `observe` has already handled these inputs.
            Input::Hotplug(_)
            | Input::Tick
            | Input::Sample
            | Input::Stopping
            | Input::Connected(_)
            | Input::Disconnected
            | Input::CallReturned { .. } => {}
        }

        if let Some(uid) = &observed.new_sandbox {
            self.ledger.mark_sandboxed(uid);
        }
        let has_read_all_cgroups = observed.has_read_all_cgroups || observed.survey.is_some();
        if let Some(survey) = observed.survey {
            decided.past_the_limit = self.recover(now, survey);
        }
        if observed.is_audit {
            self.ledger.expire();
        }
        if let Some(readings) = observed.shared_usage {
            self.ledger.meter(readings);
        }
        self.ledger.rebalance();
        decided.must_check_neighbours = self.ledger.take_started_container_grew() && !has_read_all_cgroups;
        decided
    }

    fn decide_event(&mut self, now: Time, event: Event, decided: &mut Decided) {
        match event {
            Event::Create(container) => self.create(container, decided),
            Event::PostCreate(container) => self.advance(container, Phase::Created),
            Event::Start(container) => self.advance(container, Phase::Starting),
            Event::PostStart(container) => self.advance(container, Phase::Running),
            Event::Resize(container, asked) => self.resize(container, asked, decided),
            Event::PostResize(container) => {
                self.track_if_new(&container, Phase::Running);
                self.ledger.confirm_resize(&container.id, &container.resources);
                self.audit_by(now + AUDIT_SOON);
            }
            Event::ResizePod(uid, millis) => self.ledger.resize_pod(&uid, millis),
            // kubelet may write the pod's quota only after this event.
            Event::PostResizePod(_) => self.audit_by(now + AUDIT_SOON),
            Event::Stop(id) => {
                self.ledger.stop(&id, "stopped");
                decided.reply_kind = ReplyKind::Updates;
            }
            // Its CPUs stay parked, because kubelet can remove all containers of a pod in order to restart them.
            Event::Remove(id) => self.ledger.stop(&id, "stopped"),
            Event::StopPod(sandbox) => self.ledger.stop_pod(&sandbox),
            Event::Synchronize(_) => decided.reply_kind = ReplyKind::Updates,
        }
    }

    fn create(&mut self, container: Container, decided: &mut Decided) {
        let id = container.id.clone();
        let name = container.name.clone();
        let given_cpus = container.resources.cpus.clone();
        let asks_for_cpus = self.ledger.requested_cpus(&container).is_ok();
        match self.ledger.create(container) {
            Ok(Admission::Tracked) => decided.reply_kind = ReplyKind::Create { id: id.clone(), given_cpus },
            Ok(Admission::Untracked(cpus)) if self.ledger.mode() == Mode::Active => {
                decided.untracked = Some(Change { id: id.clone(), cpus: Some(cpus), mems: None, quota: None });
            }
            Ok(Admission::Untracked(_)) => {}
            Err(refusal) => decided.refusal = Some(format!("container {name} {refusal}")),
        }
        self.notices.extend(self.ignored_quiet_annotations(&id));
        if asks_for_cpus {
            decided.pinning = match self.ledger.get(&id).map(|entry| &entry.assignment) {
                Some(Assignment::Pinned(grant)) => Some(Pinning::Granted(self.ledger.span(grant))),
                Some(Assignment::Shared(WhyShared::Waiting(_))) | None => Some(Pinning::Failed),
                // What it seemed to ask for was its pod's request.
                Some(Assignment::Shared(_)) => None,
            };
        }
    }

    fn advance(&mut self, container: Container, phase: Phase) {
        // It enters as only created, so that the ledger sees its first start.
        self.track_if_new(&container, Phase::Created);
        self.ledger.advance(&container.id, phase);
    }

    /// Any event may be the first that is heard of a container, since some runtimes report none that is being
    /// created while a plugin registers.
    fn track_if_new(&mut self, container: &Container, phase: Phase) {
        if self.ledger.get(&container.id).is_none() {
            self.ledger.track(recovery::found_late(container.clone(), phase, &self.ledger));
        }
    }

    fn resize(&mut self, container: Container, asked: Box<Resources>, decided: &mut Decided) {
        self.track_if_new(&container, Phase::Running);
        if let Err(refusal) = self.ledger.begin_resize(&container.id, &asked) {
            decided.refusal = Some(format!("container {} {refusal}", container.name));
            return;
        }
        // kubelet copies a container's limit from the runtime's record into the pod's status.
        let shows_new_limit = self.kubelet.is_static().is_some()
            && self.ledger.get(&container.id).is_some_and(|entry| {
                self.ledger.removes_quota(entry) && entry.confirmed_resources().quota != entry.container.resources.quota
            });
        decided.reply_kind = ReplyKind::Resize { id: container.id, asked, shows_new_limit };
    }

    fn follow_kubelet(&mut self) {
        self.ledger.set_inferred_reservation(self.kubelet.reservation());
        let must_stand_by = self.kubelet.requires_standby();
        let stands_by = self.ledger.mode() == Mode::Standby;
        if must_stand_by && !stands_by {
            self.ledger.set_mode(Mode::Standby);
        } else if !must_stand_by && stands_by && self.is_unpinned {
            self.ledger.set_mode(Mode::Unpinned);
        } else if !must_stand_by && stands_by {
            self.ledger.set_mode(Mode::Active);
            self.notices.push(Notice::node(Kind::TookOver, "kubelet's policy is none; corepin manages the CPUs"));
        }
    }

    /// Returns the containers that the ledger has no room for.
    fn recover(&mut self, now: Time, survey: Survey) -> Vec<Container> {
        survey.stop_exited(&mut self.ledger);
        // After a reconnection the ledger itself is a better record than any file.
        let saved = self.checkpoint();
        self.saved = Checkpoint::default();
        self.next_audit = now + AUDIT_SOON.min(self.audit_interval);
        let left_out = survey.rebuild(&mut self.ledger, &saved, now);
        self.past_the_limit = left_out.len();
        left_out
    }
}

/// kubelet rewrites a pod's quota at times that corepin cannot see, so it is checked at each of the pod's events.
fn recheck(input: &Input, observed: &Observed) -> Recheck {
    if observed.is_audit || observed.survey.is_some() {
        return Recheck::Everything;
    }
    match input {
        Input::Event(Event::PostResizePod(uid)) => Recheck::Pod(uid.clone()),
        Input::Event(event) => event.container().map_or(Recheck::Nothing, |one| Recheck::Pod(one.pod.uid.clone())),
        Input::Reload(_) | Input::Hotplug(_) | Input::UnpinAll => Recheck::Everything,
        _ => Recheck::Nothing,
    }
}
