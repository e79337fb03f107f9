//! How a container enters the ledger: by its creation, which may be refused, or by being found later.

use super::{Decision, Entry, Existing, Ledger, MAX_CONTAINERS, Reason, WhyShared};
use crate::engine::model::policy::OnShortage;
use crate::engine::model::{Container, CpuSet, Kind, Notice, Phase, Requester};
use crate::engine::placement::{Obstacle, Shortage};

/// The answer to a creation that is not refused.
pub enum Admission {
    /// The container is in the ledger, and has a target.
    Tracked,
    /// The ledger is full. The container should run on these CPUs, which will never be granted.
    Untracked(CpuSet),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Shortage(Shortage),
    #[error("asked for exclusive CPUs on a node with {MAX_CONTAINERS} containers, which is corepin's limit; run fewer")]
    TooManyContainers,
}

impl Refusal {
    pub const LIMIT_LABEL: &str = "too_many_containers";

    fn label(&self) -> &'static str {
        match self {
            Self::Shortage(shortage) => shortage.obstacle.label(),
            Self::TooManyContainers => Self::LIMIT_LABEL,
        }
    }
}

/// What the allocator found for a container that has no CPUs yet.
pub(super) enum Outcome {
    Pinned(Decision),
    Shared(WhyShared),
    Short(Shortage),
}

impl Ledger {
    /// Admits a container that the runtime is about to create.
    pub fn create(&mut self, container: Container) -> Result<Admission, Refusal> {
        let id = container.id.clone();
        if self.containers.get(&id).is_some() {
            return Ok(Admission::Tracked);
        }
        self.stopped.remove(&id);
        let requester = self.requester_of(&container);
        let mut entry = Entry::new(container, requester, Phase::Creating, self.now);
        entry.is_restart |= self.replace_earlier_instance(&entry.container);
        entry.is_restart |= self.parking.get(&entry.container).is_some();
        if self.containers.len() >= MAX_CONTAINERS {
            return self.admit_past_the_limit(&entry);
        }

        let outcome = if self.may_refuse(&entry) { self.choose_in_turn(&entry) } else { self.choose(&entry) };
        if let Outcome::Short(shortage) = &outcome
            && self.may_refuse(&entry)
        {
            self.queue.refused(&entry.container, shortage.wanted, self.now);
            return Err(self.refuse(&entry.container, Refusal::Shortage(shortage.clone())));
        }
        let verb = if entry.is_restart { "restarted" } else { "created" };
        let uid = entry.container.pod.uid.clone();
        let is_new_pod = !self.pods.contains(&uid) && !entry.is_restart;
        self.insert(entry);
        if is_new_pod {
            self.pods.set_new(&uid);
        }
        self.unanswered = Some(id.clone());
        self.assign(&id, outcome);
        self.announce(Kind::Pinned, &id, verb);
        self.report_ignored_annotations(&id);
        Ok(Admission::Tracked)
    }

    fn may_refuse(&self, entry: &Entry) -> bool {
        // It has no request of its own and joins a pod that already runs, as a debug container does.
        let is_latecomer = entry.is_pod_level() && self.containers.has_pod(&entry.container.pod.uid);
        let may_start_shared =
            self.policy.on_shortage == OnShortage::Share && !self.is_virtual_machine(&entry.container);
        !may_start_shared && !entry.is_restart && !is_latecomer
    }

    /// As `choose`, but leaves their CPUs to the containers that were refused earlier and would fit now.
    fn choose_in_turn(&self, entry: &Entry) -> Outcome {
        let outcome = self.choose(entry);
        let Outcome::Pinned(decision) = &outcome else { return outcome };
        // A pod that has had its turn keeps it for its other containers, as after an init container.
        let uid = &entry.container.pod.uid;
        if !self.parking.of_pod(uid).is_empty() || self.containers.of_pod(uid).any(|other| other.grant().is_some()) {
            return outcome;
        }
        let mut allocator = self.allocator();
        for waiting in self.queue.ahead_of(&entry.container, self.now) {
            if waiting.count > allocator.free().len() {
                continue;
            }
            let earlier = Entry::new(waiting.container.clone(), Requester::Container, Phase::Creating, self.now);
            if let Ok(decision) = allocator.place(&earlier, waiting.count, &CpuSet::new()) {
                allocator.withheld |= &decision.grant.cpus;
            }
        }
        if !decision.grant.cpus.intersects(&allocator.withheld) {
            return outcome;
        }
        match allocator.place_new(entry, decision.grant.cpus.len()) {
            Ok(decision) => Outcome::Pinned(decision),
            Err(shortage) => {
                let obstacle = Obstacle::EarlierRequests { kept: allocator.withheld.len() };
                Outcome::Short(Shortage { obstacle, ..shortage })
            }
        }
    }

    /// Admits a container whose creation was missed or has expired. It exists, so it cannot be refused.
    pub fn track(&mut self, existing: Existing) {
        let id = existing.container.id.clone();
        if self.containers.get(&id).is_some() || self.stopped.contains(&id) || self.containers.len() >= MAX_CONTAINERS {
            return;
        }
        let live_instance = self.containers.earlier_instance(&existing.container);
        if live_instance.is_some_and(|live| live.container.restarts > existing.container.restarts) {
            // This is a late event about an instance that has been replaced already.
            return;
        }
        self.replace_earlier_instance(&existing.container);

        let requester = self.requester_of(&existing.container);
        let entry = Entry::existing(existing, requester, self.now);
        let has = match &entry.container.cpus_variable {
            // Its cpuset has shared CPUs in it too.
            Some(cpus) if entry.container.asks_to_be_mixed() => cpus,
            _ => &entry.container.resources.cpus,
        };
        let joins_a_grant =
            entry.is_pod_level() && self.containers.pod_level_grants(&entry.container.pod.uid).count() > 0;
        let can_keep_them =
            self.allocator().cpus_due(&entry) == Ok(has.len()) && has.is_subset(&self.allocator().unheld());
        let outcome = if can_keep_them && !joins_a_grant {
            Outcome::Pinned(self.allocator().decision_for(&entry, has.clone()).because(Reason::Adopted))
        } else {
            self.choose(&entry)
        };
        self.insert(entry);
        self.assign(&id, outcome);
        self.announce(Kind::Pinned, &id, "was found");
        self.report_ignored_annotations(&id);
    }

    /// Notes what the reply to a creation puts in `COREPIN_CPUS`. The grant can change until the reply is made.
    pub fn answer_creation(&mut self, id: &str, cpus_variable: Option<CpuSet>) {
        self.unanswered = None;
        self.containers.update(id, |entry| entry.container.cpus_variable = cpus_variable);
        self.report_stale_environment(id);
    }

    /// The stop of an instance can arrive after the creation of the next. Returns whether there was one.
    fn replace_earlier_instance(&mut self, container: &Container) -> bool {
        let Some(earlier) = self.containers.earlier_instance(container) else { return false };
        let id = earlier.container.id.clone();
        self.stop(&id, "was replaced by a new instance");
        true
    }

    fn admit_past_the_limit(&mut self, entry: &Entry) -> Result<Admission, Refusal> {
        if self.requested_cpus(&entry.container).is_ok() && !entry.is_restart {
            return Err(self.refuse(&entry.container, Refusal::TooManyContainers));
        }
        let cpus = self.reserved_pool();
        let message =
            format!("is past the limit of {MAX_CONTAINERS} containers, so it runs on the reserved CPUs {cpus}");
        self.notices.push(Notice::about(entry.container.subject(), Kind::TooManyContainers, message));
        Ok(Admission::Untracked(cpus))
    }

    pub(super) fn refuse(&mut self, container: &Container, refusal: Refusal) -> Refusal {
        self.notices.push(Notice::about(container.subject(), Kind::Refused(refusal.label()), refusal.to_string()));
        refusal
    }

    pub(super) fn choose(&self, entry: &Entry) -> Outcome {
        let allocator = self.allocator();
        let count = match allocator.cpus_due(entry) {
            Ok(count) => count,
            Err(why) => return Outcome::Shared(why),
        };
        match allocator.place_new(entry, count) {
            Ok(decision) => Outcome::Pinned(decision),
            Err(shortage) => Outcome::Short(shortage),
        }
    }

    /// Enters what `choose` found. A container that has to wait for more CPUs keeps its parked ones meanwhile.
    pub(super) fn assign(&mut self, id: &str, outcome: Outcome) {
        let Some(entry) = self.containers.get(id) else { return };
        if !matches!(outcome, Outcome::Short(_)) {
            self.parking.remove(&entry.container);
        }
        match outcome {
            Outcome::Pinned(decision) => {
                if entry.is_restart && entry.is_pod_level() {
                    // These may have been parked for the sibling that had the pod-level grant last.
                    self.parking.remove_in_pod(&entry.container.pod.uid, |park| park.cpus == decision.grant.cpus);
                }
                self.pin(id, decision);
            }
            Outcome::Short(shortage) => self.share(id, WhyShared::Waiting(shortage.to_string())),
            Outcome::Shared(why) => self.share(id, why),
        }
    }
}
