//! Works out, from a Synchronize, the cgroups and the state file, what the ledger should hold. It changes nothing.
//!
//! The Synchronize says which containers exist. Which CPUs they have is taken from three sources that can disagree:
//! the cgroup, the state file and the runtime's report. `survey` reads the cgroups, `requested` works out what
//! kubelet asked for, `requesters` whether that is the container's or its pod's, and `candidates` who has which CPUs.

mod candidates;
mod checkpoint;
mod mixed;
mod requested;
mod requesters;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

pub use candidates::candidates;
pub use checkpoint::{Checkpoint, SavedContainer};
pub use requested::found_late;
use requested::{Found, Sources};
pub use survey::{Survey, survey};

use super::enforce::Listed;
use super::ledger::{Contents, Ledger, Park};
use super::model::{CpuSet, Pod, PodUid, Qos, Time};

/// `saved` is the state file, with what the ledger has decided since.
pub fn contents(survey: &Survey, ledger: &Ledger, saved: &Checkpoint, now: Time) -> Contents {
    let pods_of_containers = survey.containers().map(|container| &container.pod);
    let listed_pods = survey.pods.iter().chain(pods_of_containers).map(|pod| pod.uid.clone()).collect();
    let parks = parks(survey, &listed_pods, saved, now);
    let may_get_a_container = |pod: &&Pod| {
        let uid = &pod.uid;
        parks.iter().any(|park| park.pod_uid == *uid)
            || survey.listed.pod_quotas.contains_key(uid)
            || saved.requesters.contains_key(uid)
    };
    let remembered_pods = survey.pods.iter().filter(may_get_a_container).cloned().collect();
    let mut contents =
        Contents { listed_pods, remembered_pods, parks, requesters: saved.requesters.clone(), ..Contents::default() };

    let shared_pool = cpus_of_shared_containers(survey, ledger.pools.machine());
    let mut by_pod: BTreeMap<&PodUid, Vec<Found>> = BTreeMap::new();
    for Listed { container, phase, cgroup, .. } in &survey.listed.containers {
        let sources = Sources {
            saved: saved.containers.get(&container.id),
            saved_requester: saved
                .requesters
                .get(&container.pod.uid)
                .and_then(|names| names.get(&container.name))
                .copied(),
            cgroup: cgroup.as_ref(),
            report_may_be_stale: survey.reports_may_be_stale,
            was_known: ledger.containers.get(&container.id).is_some(),
            shared_pool: Some(&shared_pool),
        };
        if sources.saved.is_none() && !sources.was_known {
            contents.new.insert(container.id.clone());
        }
        by_pod.entry(&container.pod.uid).or_default().push(requested::find(
            container.clone(),
            *phase,
            &sources,
            ledger,
        ));
    }
    for mut pod in by_pod.into_values() {
        let requesters = requesters::settle(&mut pod, ledger.pools.machine());
        contents.containers.extend(pod.into_iter().map(|found| found.existing).zip(requesters));
    }
    contents
}

/// The parked CPUs of the pods that still exist, and those of the pinned containers that have exited meanwhile.
fn parks(survey: &Survey, listed_pods: &BTreeSet<PodUid>, saved: &Checkpoint, now: Time) -> Vec<Park> {
    let live = survey.live_ids();
    let mut parks = Vec::new();
    for park in saved.parks.iter().filter(|park| listed_pods.contains(&park.pod_uid)) {
        let was_running = saved.containers.contains_key(&park.instance);
        if !was_running {
            parks.push(Park { since: park.since.min(now), ..park.clone() });
        } else if !live.contains(&park.instance) {
            parks.push(Park { since: now, ..park.clone() });
        }
    }
    parks
}

/// Leaves out the containers that nobody has confined, and those that may have borrowed CPUs.
fn cpus_of_shared_containers(survey: &Survey, machine: &CpuSet) -> CpuSet {
    let mut shared_pool = CpuSet::new();
    for Listed { container, cgroup, .. } in &survey.listed.containers {
        let cpus = cgroup.as_ref().map_or(&container.resources.cpus, |cgroup| &cgroup.cpus);
        if container.pod.qos == Some(Qos::Burstable) && !container.may_be_pinned() && !machine.is_subset(cpus) {
            shared_pool |= cpus;
        }
    }
    shared_pool
}
