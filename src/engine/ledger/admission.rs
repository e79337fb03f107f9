//! How a container enters the ledger: by its creation, which may be refused, or by being found later.

use super::allocator::Outcome;
use super::{Cause, End, Entry, Existing, Ledger, LedgerEvent, MAX_CONTAINERS, PreparedClaim, Reason, Refusal};
use crate::engine::model::policy::OnShortage;
use crate::engine::model::{Container, ContainerId, CpuSet, Phase, Requester};
use crate::engine::placement::Obstacle;

/// The answer to a creation that is not refused.
#[derive(Debug, PartialEq)]
pub enum Admission {
    Entered,
    /// The ledger is full, and will not know the container.
    PastTheLimit,
}

impl Ledger {
    /// Admits a container that the runtime is about to create.
    pub fn create(&mut self, container: Container) -> Result<Admission, Refusal> {
        let id = container.id.clone();
        if self.containers.get(&id).is_some() {
            return Ok(Admission::Entered);
        }
        self.stopped.remove(&id);
        let requester = self.requester_of(&container);
        let mut entry = Entry::new(container, requester, &self.policy, self.now);
        entry.is_restart |= self.replace_earlier_instance(&entry.container);
        entry.is_restart |= self.parking.get(&entry.container).is_some();
        if self.containers.count() >= MAX_CONTAINERS {
            return self.admit_past_the_limit(&entry);
        }

        self.follow_growth_of_pod(&entry);
        let may_refuse = self.may_refuse(&entry);
        let outcome =
            if may_refuse { self.allocator().choose_in_turn(&entry) } else { self.allocator().choose(&entry) };
        if let Outcome::Short(shortage) = &outcome
            && may_refuse
        {
            let has_lost_a_race = match shortage.obstacle {
                Obstacle::Claimed { .. } => true,
                // With a whole claim it is the size that is wrong, and would be on any node.
                Obstacle::WholeCores { .. } => {
                    self.claims.of_pod(&entry.container.pod.uid).any(PreparedClaim::is_short)
                }
                _ => self.claims.of_pod(&entry.container.pod.uid).next().is_some(),
            };
            self.queue.refused(&entry.container, shortage.wanted, has_lost_a_race, self.now);
            return Err(self.refuse(&entry.container, Refusal::Shortage(shortage.clone())));
        }
        let cause = if entry.is_restart { Cause::Restarted } else { Cause::Created };
        if !entry.is_restart {
            self.pods.add_if_new(&entry.container.pod, self.now);
        }
        self.insert(entry);
        self.assign(&id, outcome);
        self.announce(&id, cause);
        Ok(Admission::Entered)
    }

    /// Fixes `COREPIN_CPUS` for a container that is being created. Call it after `rebalance`, which can still change
    /// the grant.
    pub fn set_environment(&mut self, id: &ContainerId) {
        let cpus = self.containers.get(id).and_then(|entry| self.cpus_in_use(entry).non_empty());
        self.containers.update(id, |entry| entry.container.cpus_variable = cpus);
    }

    /// Admits a container whose creation was missed or has expired. It exists, so it cannot be refused.
    pub fn admit_existing(&mut self, existing: Existing) {
        let id = existing.container.id.clone();
        if self.containers.get(&id).is_some() || self.stopped.contains(&id) || self.containers.count() >= MAX_CONTAINERS
        {
            return;
        }
        let live_instance = self.containers.earlier_instance(&existing.container);
        if live_instance.is_some_and(|live| live.container.restarts > existing.container.restarts) {
            // This is a late event about an instance that has been replaced already.
            return;
        }
        self.replace_earlier_instance(&existing.container);

        let requester = self.requester_of(&existing.container);
        let entry = Entry::existing(existing, requester, &self.policy, self.now);
        let has: &CpuSet = match &entry.container.cpus_variable {
            // A mixed container's cpuset has shared CPUs in it too.
            Some(cpus) if entry.container.asks_to_be_mixed() => cpus,
            _ => &entry.container.resources.cpus,
        };
        let cores = entry.grant_behind(has, self.pools.topology());
        let has = cores.as_ref().unwrap_or(has);
        let allocator = self.allocator();
        let is_parked_for_others = self.parking.keeps_for_other_pods(&entry.container.pod.uid, has);
        let can_keep_them = allocator.cpus_due(&entry) == Ok(has.len())
            && has.is_subset(&allocator.unheld())
            && !is_parked_for_others
            && self.containers.grant_of(&entry.holder()).is_none();
        let outcome = if can_keep_them {
            let decision = allocator.decision_for(&entry, has.clone()).because(Reason::Adopted);
            let was_given_every_thread = cores.is_none() && entry.container.cpus_variable.is_some();
            Outcome::Pinned(if was_given_every_thread { decision } else { decision.by_the_rules_of(&entry) })
        } else {
            allocator.choose(&entry)
        };
        self.insert(entry);
        self.assign(&id, outcome);
        self.announce(&id, Cause::Found);
        self.events.push(LedgerEvent::TurnedUp(id));
    }

    /// Whose request a new container has. For a restart it is as for the first instance.
    fn requester_of(&self, container: &Container) -> Requester {
        if let Some(decided) = container.noted_requester.or(self.pods.requester(container)) {
            return decided;
        }
        let uid = &container.pod.uid;
        // A pod's resize shows in the containers that have its request, also where the runtime does not announce it.
        let pod_level = self.containers.of_pod(uid).filter(|other| other.requester.is_pod_level());
        let of_a_sibling = pod_level.map(|other| other.container.effective_request()).max();
        let pod_request = self.pods.resized_to(uid).or(of_a_sibling).unwrap_or(container.pod.request);
        // A sibling's growth may fail unheard, and the requests would then seem to add up to more than the pod's.
        let at_smaller_size = |other: &Entry| {
            let resources =
                std::cmp::min_by_key(&other.container.resources, other.confirmed_resources(), |it| it.shares);
            Container { resources: resources.clone(), ..other.container.clone() }
        };
        let siblings: Vec<Container> = self.containers.of_pod(uid).map(at_smaller_size).collect();
        Requester::infer(container, &Vec::from_iter(&siblings), pod_request)
    }

    /// A pod can grow unannounced while its container is stopped. The next instance then shows the new size.
    fn follow_growth_of_pod(&mut self, entry: &Entry) {
        let (uid, shown) = (&entry.container.pod.uid, entry.container.effective_request());
        if entry.requester.is_pod_level() && self.pods.resized_to(uid).is_some_and(|announced| announced < shown) {
            self.pods.set_resized_to(uid, shown);
        }
    }

    fn may_refuse(&self, entry: &Entry) -> bool {
        // A debug container has no request of its own, and joins a pod that already runs.
        let joins_its_pod = entry.requester.is_pod_level() && self.containers.has_pod(&entry.container.pod.uid);
        let may_start_shared = self.policy.on_shortage == OnShortage::Share && !entry.rules.is_virtual_machine;
        !may_start_shared && !entry.is_restart && !joins_its_pod
    }

    /// The stop of an instance can arrive after the creation of the next. Returns whether this is a restart, which
    /// a second attempt at a first creation is not.
    fn replace_earlier_instance(&mut self, container: &Container) -> bool {
        let Some(earlier) = self.containers.earlier_instance(container) else { return false };
        let (id, is_restart) = (earlier.container.id.clone(), earlier.is_restart || earlier.phase > Phase::Creating);
        self.end(&id, End::Replaced);
        is_restart
    }

    fn admit_past_the_limit(&mut self, entry: &Entry) -> Result<Admission, Refusal> {
        if self.mode.allows_grants().and(entry.requested_cpus()).is_ok() && !entry.is_restart {
            return Err(self.refuse(&entry.container, Refusal::TooManyContainers));
        }
        self.events.push(LedgerEvent::PastTheLimit(entry.container.subject()));
        Ok(Admission::PastTheLimit)
    }

    pub(super) fn refuse(&mut self, container: &Container, refusal: Refusal) -> Refusal {
        self.events.push(LedgerEvent::Refused { subject: container.subject(), refusal: refusal.clone() });
        refusal
    }
}
