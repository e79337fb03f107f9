//! The operations with which `recovery` fills the ledger anew after a Synchronize.

use std::collections::{BTreeMap, BTreeSet};

use super::pools::Displace;
use super::{Assignment, Containers, Entry, Existing, Ledger, Park, Parking, Reason, Seniority, eligibility};
use crate::engine::model::{CpuSet, Id, Kind, Phase, Pod, Qos, Requester};

impl Ledger {
    pub fn parks(&self) -> impl Iterator<Item = &Park> {
        self.parking.iter()
    }

    /// What was decided of each container, running or not, in the pods that can have exclusive CPUs.
    pub fn requesters(&self) -> impl Iterator<Item = (Id, BTreeMap<String, Requester>)> {
        let matters = |pod: &Pod| {
            pod.qos == Some(Qos::Guaranteed)
                || self.containers.of_pod(&pod.uid).any(|one| one.container.may_be_pinned())
        };
        let decided = self.pods.requesters().filter(move |(pod, names)| !names.is_empty() && matters(pod));
        decided.map(|(pod, names)| (pod.uid.clone(), names.clone()))
    }

    pub fn restore_requester(&mut self, uid: &str, name: &str, requester: Requester) {
        self.pods.set_requester(uid, name, requester);
    }

    pub fn has_stopped(&self, id: &str) -> bool {
        self.stopped.contains(id)
    }

    /// Ends the containers that the runtime no longer lists.
    pub fn stop_unlisted(&mut self, listed: &BTreeSet<Id>) {
        for id in self.containers.ids(|entry| !listed.contains(&entry.container.id)) {
            if self.containers.get(&id).is_some_and(|entry| entry.phase == Phase::Creating) {
                // Some runtimes leave out a container that they are still creating, so it may yet turn up.
                self.release(&id, Kind::Stopped, "was not listed by the runtime");
            } else {
                self.stop(&id, "exited while corepin was not connected");
            }
        }
    }

    /// Empties the ledger, and puts in the `parks` and the `pods` that have no live container but may get one.
    /// Pods whose UID is not `listed` are forgotten.
    pub fn reset(&mut self, listed: &BTreeSet<Id>, pods: &[Pod], parks: Vec<Park>) {
        self.containers = Containers::default();
        self.parking = Parking::default();
        self.queue.remove_pods(|pod| !listed.contains(&pod.uid));
        self.loans.recall_all();
        self.pods.forget_resizes();
        self.pods.remove_where(&self.containers, |pod| !listed.contains(&pod.uid));
        for pod in pods {
            self.pods.touch(pod, self.now);
        }
        for park in parks {
            self.parking.insert(park);
        }
    }

    /// Adds a container without a grant. `adopt` or else `rebalance` gives it one.
    pub fn restore(&mut self, existing: Existing, requester: Requester, is_new: bool) {
        let mut entry = Entry::existing(existing, requester, self.now);
        let id = entry.container.id.clone();
        entry.is_restart |= self.parking.get(&entry.container).is_some();
        // A container without a cpuset was created while corepin was away.
        let missed_first_start = is_new && !entry.is_restart && entry.container.resources.cpus.is_empty();
        match self.requested_cpus(&entry.container) {
            Ok(_) if missed_first_start => self.parking.remove_pod(&entry.container.pod.uid),
            Ok(_) => {}
            Err(why) => {
                self.parking.remove(&entry.container);
                entry.assignment = Assignment::Shared(why);
            }
        }
        self.insert(entry);
        if is_new {
            self.report_ignored_annotations(&id);
        }
    }

    /// Whether the container is due exclusive CPUs, given what the others in its pod hold.
    pub fn is_due_cpus(&self, entry: &Entry) -> bool {
        self.allocator().cpus_due(entry).is_ok()
    }

    /// How many CPUs the container can have at most, by what it shows and whatever the policy says.
    pub fn largest_grant(entry: &Entry) -> Option<usize> {
        let millis =
            if entry.is_pod_level() { entry.container.shown_millis() } else { entry.container.resources.millis() };
        let count = eligibility::whole_cpus(millis, entry.container.asks_to_be_mixed()).ok();
        count.filter(|_| !entry.container.pod.isolation.is_in_pod_cgroup())
    }

    /// How many CPUs the containers of its pod with requests of their own ask for.
    pub fn requested_by_siblings(&self, entry: &Entry) -> usize {
        let own = self.containers.of_pod(&entry.container.pod.uid).filter(|other| !other.is_pod_level());
        own.filter_map(|other| self.allocator().cpus_due(other).ok()).sum()
    }

    /// Whether `cpus` are in no grant, or are the pod-level grant that the container would share.
    pub fn can_adopt(&self, entry: &Entry, cpus: &CpuSet) -> bool {
        match self.containers.pod_level_grants(&entry.container.pod.uid).next() {
            Some(grant) if entry.is_pod_level() => grant.cpus == *cpus,
            _ => !cpus.intersects(self.exclusive()),
        }
    }

    /// Grants a container the CPUs that it was found on. `saved_reasons` are given if the state file has that grant.
    pub fn adopt(&mut self, id: &str, cpus: CpuSet, saved_reasons: Option<&[Reason]>) {
        let Some(entry) = self.containers.get(id) else { return };
        let decision = self.allocator().decision_for(entry, cpus);
        match saved_reasons {
            Some(reasons) => self.pin(id, decision.with_history(reasons)),
            None => {
                self.pin(id, decision.because(Reason::Adopted));
                self.announce(Kind::Pinned, id, "was found");
            }
        }
    }

    /// `groups` are the CPUs that an adopted container has held longest, oldest first.
    pub fn restore_seniority(&mut self, id: &str, groups: &[CpuSet]) {
        self.containers.update(id, |entry| entry.seniority = Seniority::new(groups, &entry.held()));
    }

    /// Chooses the reserved CPUs around the grants that were adopted.
    pub fn finish_restore(&mut self) {
        self.reserve(Displace::Nobody);
    }
}
