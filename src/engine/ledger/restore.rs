//! Fills the ledger anew after a Synchronize, from the values that `recovery` has worked out.

use std::collections::{BTreeMap, BTreeSet};

use super::pools::Displace;
use super::{Assignment, Cause, Entry, Existing, Ledger, LedgerEvent, Park, Parking, Reason, Seniority};
use crate::engine::model::{ContainerId, CpuSet, Pod, PodUid, Requester};

/// Everything but the grants.
#[derive(Default)]
pub struct Contents {
    /// The pods that the runtime lists. Any other is forgotten.
    pub listed_pods: BTreeSet<PodUid>,
    /// Those that may have no live container, but get one.
    pub remembered_pods: Vec<Pod>,
    pub parks: Vec<Park>,
    /// By pod and container name, also of containers that are not live.
    pub requesters: BTreeMap<PodUid, BTreeMap<String, Requester>>,
    pub containers: Vec<(Existing, Requester)>,
    /// Those of `containers` that corepin knew nothing of.
    pub new: BTreeSet<ContainerId>,
}

/// One source's word that a container has these CPUs.
pub struct Candidate {
    pub id: ContainerId,
    pub cpus: CpuSet,
    /// The container runs on one thread of each of their cores.
    pub is_one_thread: bool,
    /// The state file has it, and so has the cgroup unless that is inside a virtual machine.
    pub is_certain: bool,
    /// So little speaks for it that it counts only if the container is due a grant in any case.
    pub is_weak: bool,
    /// Why it got these CPUs, if the state file has this grant.
    pub saved_reasons: Option<Vec<Reason>>,
    /// The CPUs that it has held longest, oldest first.
    pub oldest_first: Vec<CpuSet>,
}

impl Ledger {
    /// Leaves every container without a grant. `adopt`, or else `rebalance`, gives it one.
    pub fn restore(&mut self, contents: Contents) {
        self.containers.clear();
        self.parking = Parking::default();
        self.queue.remove_pods(|pod| !contents.listed_pods.contains(&pod.uid));
        self.pods.keep_listed(&contents.listed_pods);
        for pod in &contents.remembered_pods {
            self.pods.touch(pod, self.now);
        }
        for park in contents.parks {
            self.parking.insert(park);
        }
        for (uid, names) in &contents.requesters {
            for (name, requester) in names {
                self.pods.set_requester(uid, name, *requester);
            }
        }
        for (existing, requester) in contents.containers {
            let is_new = contents.new.contains(&existing.container.id);
            let mut entry = Entry::existing(existing, requester, &self.policy, self.now);
            entry.is_restart |= self.parking.get(&entry.container).is_some();
            // A container without a cpuset was created while corepin was away.
            let missed_first_start = is_new && !entry.is_restart && entry.container.resources.cpus.is_empty();
            if let Err(why) = self.mode.allows_grants().and(entry.requested_cpus()) {
                self.parking.remove(&entry.container);
                entry.assignment = Assignment::Shared(why);
            } else if missed_first_start {
                self.parking.remove_in_pod(&entry.container.pod.uid, |_| true);
            }
            if is_new {
                self.events.push(LedgerEvent::TurnedUp(entry.container.id.clone()));
            }
            self.insert(entry);
        }
    }

    /// Grants each candidate, best first, unless an earlier one has taken its container or its CPUs.
    pub fn adopt(&mut self, candidates: Vec<Candidate>) {
        let certain: CpuSet =
            candidates.iter().filter(|candidate| candidate.is_certain).map(|candidate| &candidate.cpus).collect();
        for candidate in candidates {
            let Some(entry) = self.containers.get(&candidate.id).filter(|entry| !entry.is_pinned()) else { continue };
            let exclusive = self.containers.exclusive();
            let is_available = match self.containers.grant_of(&entry.holder()) {
                Some(of_its_pod) => of_its_pod.cpus == candidate.cpus,
                None => !candidate.cpus.intersects(exclusive),
            };
            // At least one CPU was in no grant, so a candidate that would take the last one must be wrong.
            let takes_the_last_cpu = self.pools.machine().is_subset(&(&(exclusive | &certain) | &candidate.cpus));
            let is_implausible = (takes_the_last_cpu && !candidate.is_certain)
                || (candidate.is_weak && self.allocator().cpus_due(entry).is_err());
            if !is_available || is_implausible {
                continue;
            }
            let mut decision = self.allocator().decision_for(entry, candidate.cpus);
            if candidate.is_one_thread {
                decision = decision.because(Reason::OneThread);
            }
            decision.grant.seniority = Seniority::new(&candidate.oldest_first, &decision.grant.cpus);
            match candidate.saved_reasons {
                Some(reasons) => self.pin(&candidate.id, decision.with_history(&reasons)),
                None => {
                    self.pin(&candidate.id, decision.because(Reason::Adopted));
                    self.announce(&candidate.id, Cause::Found);
                }
            }
        }
        // So far corepin knew of no parked CPUs, so it may have reserved one.
        self.reserve_beside(&self.parking.cpus(), Displace::Nobody);
    }
}
