//! Turns a Synchronize, the cgroups and the state file into a ledger.
//!
//! The Synchronize says which containers exist. Which CPUs they have is taken from three sources that can disagree:
//! the cgroup, the state file and the runtime's report. `survey` reads the cgroups, `requested` works out what
//! kubelet asked for, `requesters` whether that is the container's or its pod's, and `adopt` settles who keeps which CPUs.

mod adopt;
mod checkpoint;
mod homes;
mod mixed;
mod requested;
mod requesters;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

pub use checkpoint::{Checkpoint, SavedContainer};
pub use requested::found_late;
use requested::{Found, Sources};
pub use survey::{Survey, survey};

use super::ListedContainer;
use super::ledger::{Ledger, Mode, Park};
use super::model::{Container, CpuSet, Id, Pod, Qos, Time};

impl Survey {
    /// The first step of recovery. It ends the ledger's containers that are no longer live, which parks their CPUs.
    pub fn stop_exited(&self, ledger: &mut Ledger) {
        for id in &self.ended {
            ledger.stop(id, "exited while corepin was not connected");
        }
        ledger.stop_unlisted(&self.live_ids());
    }

    /// Replaces the ledger's containers with those that were found. `saved` is the state file, or on a
    /// reconnection the ledger's own checkpoint. Returns the containers that had to be left out.
    pub fn rebuild(self, ledger: &mut Ledger, saved: &Checkpoint, now: Time) -> Vec<Container> {
        let known: BTreeSet<Id> = ledger.entries().map(|entry| entry.container.id.clone()).collect();
        self.restore_parking(ledger, saved, now);

        let shared_pool = self.cpus_of_shared_containers(ledger.machine());
        let mut cpusets = BTreeMap::new();
        let mut by_pod: BTreeMap<Id, Vec<Found>> = BTreeMap::new();
        for (listed, cgroup) in self.containers {
            let (id, uid) = (listed.container.id.clone(), listed.container.pod.uid.clone());
            let sources = Sources {
                saved: saved.containers.get(&id),
                saved_requester: saved
                    .requesters
                    .get(&uid)
                    .and_then(|names| names.get(&listed.container.name))
                    .copied(),
                cgroup: cgroup.as_ref(),
                report_may_be_stale: self.quirks.reports_go_stale,
                was_known: known.contains(&id),
                shared_pool: Some(&shared_pool),
            };
            by_pod.entry(uid).or_default().push(requested::find(listed.container, listed.phase, &sources, ledger));
            if let Some(cgroup) = cgroup {
                cpusets.insert(id, cgroup.cpus);
            }
        }
        for mut pod in by_pod.into_values() {
            let requesters = requesters::settle(&mut pod, ledger.machine());
            for (Found { existing, .. }, requester) in pod.into_iter().zip(requesters) {
                let id = &existing.container.id;
                let is_new = !saved.containers.contains_key(id) && !known.contains(id);
                ledger.restore(existing, requester, is_new);
            }
        }
        if ledger.mode() == Mode::Active {
            adopt::adopt(ledger, &adopt::Evidence { cpusets: &cpusets, saved });
        }
        ledger.finish_restore();
        homes::restore(ledger, &cpusets, saved);
        self.over_limit
    }

    /// Leaves out the containers that nobody has confined, and those that may have borrowed CPUs.
    fn cpus_of_shared_containers(&self, machine: &CpuSet) -> CpuSet {
        let mut shared_pool = CpuSet::new();
        for (ListedContainer { container, .. }, cgroup) in &self.containers {
            let cpus = cgroup.as_ref().map_or(&container.resources.cpus, |cgroup| &cgroup.cpus);
            if container.pod.qos == Some(Qos::Burstable) && !container.may_be_pinned() && !machine.is_subset(cpus) {
                shared_pool |= cpus;
            }
        }
        shared_pool
    }

    fn live_ids(&self) -> BTreeSet<Id> {
        self.containers.iter().map(|(listed, _)| listed.container.id.clone()).collect()
    }

    /// Keeps the parked CPUs of the pods that still exist, and what was decided of their containers.
    fn restore_parking(&self, ledger: &mut Ledger, saved: &Checkpoint, now: Time) {
        let live = self.live_ids();
        let pods_of_containers = self.containers.iter().map(|(listed, _)| &listed.container.pod);
        let listed_pods: BTreeSet<Id> = self.pods.iter().chain(pods_of_containers).map(|pod| pod.uid.clone()).collect();

        let mut parks: Vec<Park> = Vec::new();
        for park in saved.parks.iter().filter(|park| listed_pods.contains(&park.pod_uid)) {
            let was_running = saved.containers.contains_key(&park.instance);
            if !was_running {
                parks.push(Park { since: park.since.min(now), ..park.clone() });
            } else if !live.contains(&park.instance) {
                parks.push(Park { since: now, ..park.clone() });
            }
        }
        let parked_pods: BTreeSet<&Id> = parks.iter().map(|park| &park.pod_uid).collect();
        let may_get_a_container = |pod: &&Pod| {
            let uid = &pod.uid;
            parked_pods.contains(uid) || saved.pod_quotas.contains_key(uid) || saved.requesters.contains_key(uid)
        };
        let pods: Vec<Pod> = self.pods.iter().filter(may_get_a_container).cloned().collect();
        ledger.reset(&listed_pods, &pods, parks);
        for (uid, names) in &saved.requesters {
            for (name, requester) in names {
                ledger.restore_requester(uid, name, *requester);
            }
        }
    }
}
