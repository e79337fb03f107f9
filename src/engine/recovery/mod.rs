//! Turns a Synchronize, the cgroups and the state file into a ledger.
//!
//! The Synchronize says which containers exist. Which CPUs they have is taken from three sources that can disagree:
//! the cgroup, the state file and the runtime's report. `survey` reads the cgroups, `requested` works out what
//! kubelet asked for, and `adopt` settles who keeps which CPUs.

mod adopt;
mod checkpoint;
mod homes;
mod mixed;
mod requested;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

pub use checkpoint::{Checkpoint, SavedContainer};
use requested::Sources;
pub use requested::found_late;
pub use survey::{Survey, survey};

use super::ledger::{Ledger, MAX_CONTAINERS, Mode, Park};
use super::model::{CpuSet, Id, Kind, Notice, Phase, Pod, Time};

impl Survey {
    /// The first step of recovery. It ends the ledger's containers that are no longer live, which parks their CPUs.
    pub fn stop_exited(&self, ledger: &mut Ledger) {
        for id in &self.ended {
            ledger.stop(id, "exited while corepin was not connected");
        }
        ledger.stop_unlisted(&self.live_ids());
    }

    /// Replaces the ledger's containers with those that were found. `saved` is the state file, or on a
    /// reconnection the ledger's own checkpoint. Returns a notice if some containers had to be left out.
    pub fn rebuild(self, ledger: &mut Ledger, saved: &Checkpoint, now: Time) -> Option<Notice> {
        let known: BTreeSet<Id> = ledger.entries().map(|entry| entry.container.id.clone()).collect();
        self.restore_parking(ledger, saved, now);

        let shared_cpusets = self.shared_cpusets();
        let mut cpusets = BTreeMap::new();
        for (listed, cgroup) in self.containers {
            let id = listed.container.id.clone();
            let sources = Sources {
                saved: saved.containers.get(&id),
                cgroup: cgroup.as_ref(),
                report_may_be_stale: self.quirks.reports_go_stale,
                was_known: known.contains(&id),
                shared_cpusets: &shared_cpusets,
            };
            let is_new = sources.saved.is_none() && !sources.was_known;
            ledger.restore(requested::existing(listed.container, listed.phase, &sources, ledger), is_new);
            if let Some(cgroup) = cgroup {
                cpusets.insert(id, cgroup.cpus);
            }
        }
        if ledger.mode() == Mode::Active {
            adopt::adopt(ledger, &adopt::Evidence { cpusets: &cpusets, saved });
        }
        ledger.finish_restore();
        homes::restore(ledger, &cpusets, saved);

        (self.over_limit > 0).then(|| {
            let count = MAX_CONTAINERS + self.over_limit;
            let message = format!("{count} containers run here; those past {MAX_CONTAINERS} are left as they are");
            Notice::node(Kind::TooManyContainers, message)
        })
    }

    fn live_ids(&self) -> BTreeSet<Id> {
        self.containers.iter().map(|(listed, _)| listed.container.id.clone()).collect()
    }

    /// The different cpusets of the running containers that cannot be pinned.
    fn shared_cpusets(&self) -> Vec<CpuSet> {
        let mut cpusets = BTreeSet::new();
        for (listed, cgroup) in &self.containers {
            let cpus = cgroup.as_ref().map_or(&listed.container.resources.cpus, |cgroup| &cgroup.cpus);
            if listed.phase == Phase::Running && !listed.container.may_be_pinned() && !cpus.is_empty() {
                cpusets.insert(cpus);
            }
        }
        cpusets.into_iter().cloned().collect()
    }

    /// Keeps the parked CPUs of the pods that still exist.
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
        let may_get_a_container =
            |pod: &&Pod| parked_pods.contains(&pod.uid) || saved.pod_quotas.contains_key(&pod.uid);
        let pods: Vec<Pod> = self.pods.iter().filter(may_get_a_container).cloned().collect();
        ledger.reset(&listed_pods, &pods, parks);
    }
}
