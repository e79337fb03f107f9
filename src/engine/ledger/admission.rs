//! A container's way into the ledger: by its create, which may be refused, or by turning up.

use super::grant::Decision;
use super::{Change, Entry, Ledger, Mode, Phase, Reason, Seat, WhyShared, subject};
use crate::engine::model::policy::{OnShortage, Scope};
use crate::engine::model::{Container, CpuSet, Id, Kind, NodeSet, Notice};
use crate::engine::placement::Shortage;

/// Forty times what kubelet allows by default, at two containers a pod.
pub const MAX_CONTAINERS: usize = 10_000;

/// What a container is created with.
#[derive(Clone, Debug, PartialEq)]
pub struct Adjustment {
    pub change: Change,
    /// The nodes of its exclusive CPUs, if it has any.
    pub pinned_nodes: Option<NodeSet>,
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

impl Ledger {
    /// Whether the container would ask for exclusive CPUs.
    pub fn would_claim(&self, container: &Container) -> bool {
        self.own_claim(&Entry::new(container.clone(), Phase::Creating, self.now)).is_ok()
    }

    /// Returns no adjustment while standing by. `drop_exited` is called where a late stop event could
    /// change the outcome.
    pub fn create(
        &mut self,
        container: Container,
        drop_exited: impl FnOnce(&mut Self),
    ) -> Result<Option<Adjustment>, Refusal> {
        let id = container.id.clone();
        self.departed.remove(&id);
        if !self.entries.contains_key(&id) {
            let mut entry = Entry::new(container, Phase::Creating, self.now);
            let replaced = self.namesake(&entry.container);
            let park_key = (entry.container.pod.uid.clone(), entry.container.name.clone());
            entry.restart |= replaced.is_some() || self.parks.contains_key(&park_key);
            if let Some(old) = replaced {
                self.retire(&old, "was replaced by a new instance");
            } else if self.entries.len() >= MAX_CONTAINERS {
                return self.overflow(&entry);
            }
            if !entry.container.resources.cpus.is_empty() && self.mode == Mode::Active {
                self.report_rival(&entry.container, &entry.container.resources.cpus);
            }
            let outcome = match self.first_seat_despite_late_stops(&entry, drop_exited) {
                Err(WhyNot::Short(shortage)) if !entry.restart && self.policy.on_shortage == OnShortage::Refuse => {
                    return Err(self.refuse(&entry.container, Refusal::Shortage(shortage)));
                }
                outcome => outcome,
            };
            let verb = if entry.restart { "restarted" } else { "created" };
            self.enter(entry, outcome, verb);
        }
        Ok(self.adjustment(&id))
    }

    fn namesake(&self, container: &Container) -> Option<Id> {
        let found = self.members(&container.pod.uid).find(|other| other.container.name == container.name);
        found.map(|other| other.container.id.clone())
    }

    /// Past the limit nothing is tracked, so a shared container goes where no grant will ever be.
    fn overflow(&mut self, entry: &Entry) -> Result<Option<Adjustment>, Refusal> {
        if self.own_claim(entry).is_ok() && !entry.restart {
            return Err(self.refuse(&entry.container, Refusal::TooManyContainers));
        }
        let cpus = &self.reserved - &self.exclusive;
        let message =
            format!("is past the limit of {MAX_CONTAINERS} containers, so it runs on the reserved CPUs {cpus}");
        self.announce(Notice { kind: Kind::TooManyContainers, subject: Some(subject(&entry.container)), message });
        let change = Change { id: entry.container.id.clone(), cpus: Some(cpus), mems: None, quota: None };
        Ok((self.mode == Mode::Active).then_some(Adjustment { change, pinned_nodes: None }))
    }

    pub(super) fn refuse(&mut self, container: &Container, refusal: Refusal) -> Refusal {
        let (kind, message) = (Kind::Refused(refusal.label()), refusal.to_string());
        self.announce(Notice { kind, subject: Some(subject(container)), message });
        refusal
    }

    pub(super) fn report_rival(&mut self, container: &Container, cpus: &CpuSet) {
        let message = format!(
            "another manager set its cpuset to {cpus}, which corepin overrides; set kubelet's cpuManagerPolicy to \
             none and remove other CPU plugins"
        );
        self.announce(Notice { kind: Kind::ManagerConflict, subject: Some(subject(container)), message });
    }

    fn first_seat_despite_late_stops(
        &mut self,
        entry: &Entry,
        drop_exited: impl FnOnce(&mut Self),
    ) -> Result<Decision, WhyNot> {
        // Another pod's CPUs would only become parked, and a first start takes those only as a last resort.
        let is_alone = !entry.restart
            && self.policy.placement.scope == Scope::Container
            && self.members(&entry.container.pod.uid).next().is_none();
        if is_alone || self.own_claim(entry).is_err() {
            match self.first_seat(entry) {
                Err(WhyNot::Short(_)) => {}
                Ok(decision) if decision.may_be_a_fallback() => {}
                outcome => return outcome,
            }
        }
        drop_exited(self);
        self.first_seat(entry)
    }

    fn first_seat(&self, entry: &Entry) -> Result<Decision, WhyNot> {
        let count = self.claim(entry).map_err(WhyNot::Shared)?;
        let none = CpuSet::new();
        if !entry.restart {
            return Ok(self.decide(entry, count, &none)?.because(Reason::BestFit));
        }
        let Some(park) = self.parks.get(&(entry.container.pod.uid.clone(), entry.container.name.clone())) else {
            return Ok(self.insist(entry, count, &none)?.because(Reason::BestFit));
        };
        let bound = self.topology().cpus_of(&entry.container.resources.mems);
        if !park.cpus.is_subset(&self.free()) {
            return Ok(self.insist(entry, count, &none)?.because(Reason::LostOldCpus));
        }
        if bound.is_empty() || park.cpus.is_subset(&bound) {
            if park.cpus.len() == count {
                return Ok(self.describe(entry, park.cpus.clone()).because(Reason::SameAsBefore));
            }
            // A resize with the RestartContainer policy.
            if let Ok(decision) = self.decide(entry, count, &park.cpus) {
                return Ok(decision.because(Reason::SameAsBefore));
            }
        }
        Ok(self.insist(entry, count, &none)?.because(Reason::BestFit))
    }

    fn enter(&mut self, mut entry: Entry, outcome: Result<Decision, WhyNot>, verb: &str) {
        let (id, at_creation) = (entry.container.id.clone(), entry.phase == Phase::Creating);
        let had_park = self.parks.remove(&(entry.container.pod.uid.clone(), entry.container.name.clone())).is_some();
        match outcome {
            Ok(decision) => {
                if entry.inherits() && entry.restart && !had_park {
                    // It now holds the pod-level request, which a parked sibling must not get a second time.
                    self.end_parking(&entry.container.pod.uid);
                }
                self.insert(entry);
                self.pin(&id, decision, at_creation);
            }
            Err(why) => {
                entry.seat = Seat::Shared(match why {
                    WhyNot::Shared(why) => why,
                    WhyNot::Short(shortage) => WhyShared::Waiting(shortage.to_string()),
                });
                self.insert(entry);
            }
        }
        self.tell_seat(Kind::Pinned, &id, verb);
        self.report_ignored_annotations(&id);
    }

    /// Takes in a container whose create was missed or has expired. It exists, so it cannot be refused.
    pub fn ensure(&mut self, container: &Container, phase: Phase) {
        let known = self.entries.contains_key(&container.id) || self.departed.contains_key(&container.id);
        if known || self.entries.len() >= MAX_CONTAINERS {
            return;
        }
        if let Some(old) = self.namesake(container) {
            if self.entries[&old].container.restarts > container.restarts {
                return;
            }
            self.retire(&old, "was replaced by a new instance");
        }
        let mut entry = Entry::new(container.clone(), phase, self.now);
        self.recall_settings(&mut entry, None, true);
        // Its cgroup may be from an adjustment that the record no longer shows.
        entry.delivery.quota_touched |= self.own_claim(&entry).is_ok();
        let reported = &container.resources.cpus;
        let outcome = match self.claim(&entry) {
            Ok(count) if count == reported.len() && reported.is_subset(&self.free()) => {
                Ok(self.describe(&entry, reported.clone()).because(Reason::Adopted))
            }
            _ => self.first_seat(&entry),
        };
        self.enter(entry, outcome, "was found");
    }
}

enum WhyNot {
    Shared(WhyShared),
    Short(Shortage),
}

impl From<Shortage> for WhyNot {
    fn from(shortage: Shortage) -> Self {
        Self::Short(shortage)
    }
}
