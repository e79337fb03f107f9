//! The first half of recovery: reads the cgroup of each container that the runtime lists.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Checkpoint;
use crate::engine::enforce::{AllListed, CgroupValues, Enforcer, Listed, Presence, workload_cgroup};
use crate::engine::input::{ListedContainer, Listing};
use crate::engine::ledger::{End, Ledger, MAX_CONTAINERS};
use crate::engine::model::{Container, ContainerId, CpuSet, Phase, Pod, Qos, Quirks};
use crate::engine::node::{CgroupError, Cgroups};

/// A Synchronize, checked against the cgroups.
pub struct Survey {
    pub(super) pods: Vec<Pod>,
    /// The live containers.
    pub listed: AllListed,
    /// The containers that are listed, but have exited or been replaced.
    exited: Vec<ContainerId>,
    /// The containers that were left out because of the limit.
    pub past_the_limit: Vec<Container>,
    pub(super) reports_may_be_stale: bool,
}

impl Survey {
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.listed.containers.iter().map(|listed| &listed.container)
    }

    pub(super) fn live_ids(&self) -> BTreeSet<&ContainerId> {
        self.containers().map(|container| &container.id).collect()
    }

    /// The cpusets that could be read.
    pub fn cpusets(&self) -> BTreeMap<ContainerId, CpuSet> {
        let cpuset = |listed: &Listed| Some((listed.container.id.clone(), listed.cgroup.as_ref()?.cpus.clone()));
        self.listed.containers.iter().filter_map(cpuset).collect()
    }

    /// The containers that are no longer live, and how each has ended.
    pub fn ended(&self, ledger: &Ledger) -> Vec<(ContainerId, End)> {
        let live = self.live_ids();
        let mut ended: Vec<_> = self.exited.iter().map(|id| (id.clone(), End::ExitedWhileDisconnected)).collect();
        for entry in ledger.containers.iter().filter(|entry| !live.contains(&entry.container.id)) {
            // Some runtimes leave out a container that they are still creating, so it may yet turn up.
            let end = if entry.phase == Phase::Creating { End::NotListed } else { End::ExitedWhileDisconnected };
            ended.push((entry.container.id.clone(), end));
        }
        ended
    }
}

enum Reading {
    Values(CgroupValues),
    Missing,
    /// It has no process, so its CPUs may have gone to another container since.
    Empty,
    Unreadable,
}

/// `saved` is what the state file holds.
pub fn survey(
    listing: Listing,
    saved: &Checkpoint,
    ledger: &Ledger,
    enforcer: &Enforcer,
    cgroups: &dyn Cgroups,
) -> Survey {
    let quirks = enforcer.quirks();
    let (mut listed, mut exited) = newest_instances(listing.containers);
    let mut past_the_limit = Vec::new();
    if listed.len() > MAX_CONTAINERS {
        listed.sort_by_key(|listed| listed.container.pod.qos != Some(Qos::Guaranteed));
        past_the_limit = listed.drain(MAX_CONTAINERS..).map(|listed| listed.container).collect();
    }

    let readings: Vec<Reading> = listed.iter().map(|listed| read(&listed.container, quirks, cgroups)).collect();
    // If none can be read, it is the cgroups that are missing and not the containers.
    let can_read_cgroups = readings.iter().any(|reading| matches!(reading, Reading::Values(_)));
    let mut pod_quotas = saved.pod_quotas.clone();
    pod_quotas.extend(enforcer.removed_pod_quotas());

    let parked_by: BTreeSet<&ContainerId> =
        saved.parks.iter().map(|park| &park.instance).filter(|id| !saved.containers.contains_key(*id)).collect();

    let mut containers = Vec::new();
    for (listed, reading) in listed.into_iter().zip(readings) {
        let id = &listed.container.id;
        let mut presence = enforcer.presence(id);
        if can_read_cgroups && saved.containers.get(id).is_some_and(|saved| saved.cgroup_seen) {
            presence = presence.max(Presence::Seen);
        }
        // The runtime can still list a container that has only just exited.
        let had_stopped = ledger.stopped.contains(id) || (listed.phase == Phase::Running && parked_by.contains(id));
        let has_exited = match reading {
            Reading::Missing => presence >= Presence::Seen || had_stopped,
            // A sandbox leaves its cgroup empty too, but `read` does not ask that of one that is known to be a sandbox.
            Reading::Empty => presence == Presence::Populated || had_stopped || listed.phase == Phase::Running,
            Reading::Values(_) | Reading::Unreadable => false,
        };
        if has_exited {
            exited.push(id.clone());
            continue;
        }
        let cgroup = if let Reading::Values(values) = reading { Some(values) } else { None };
        containers.push(Listed { container: listed.container, phase: listed.phase, presence, cgroup });
    }
    let (listed, reports_may_be_stale) = (AllListed { containers, pod_quotas }, quirks.reports_go_stale);
    Survey { pods: listing.pods, listed, exited, past_the_limit, reports_may_be_stale }
}

fn read(container: &Container, quirks: Quirks, cgroups: &dyn Cgroups) -> Reading {
    let Some(path) = workload_cgroup(container) else { return Reading::Unreadable };
    let cpus = match cgroups.cpus(path) {
        Ok(cpus) => cpus,
        Err(CgroupError::Missing) => return Reading::Missing,
        Err(CgroupError::Failed(_)) => return Reading::Unreadable,
    };
    let mut values = CgroupValues { cpus, quota: None, weight: None, populated: None };
    // A shared container's size matters for its home, so it is read too where the report can be out of date.
    if (container.may_be_pinned() || quirks.reports_go_stale) && !container.is_sandboxed() {
        values.quota = cgroups.quota(path);
        if quirks.reports_go_stale {
            values.weight = cgroups.weight(path);
        }
        if quirks.keeps_empty_cgroups && container.may_be_pinned() {
            values.populated = cgroups.is_populated(path);
        }
    }
    if values.populated == Some(false) { Reading::Empty } else { Reading::Values(values) }
}

/// A Synchronize can list a container beside its own restart. Returns the newest instances, and the others' ids.
fn newest_instances(mut listed: Vec<ListedContainer>) -> (Vec<ListedContainer>, Vec<ContainerId>) {
    // Of two that tell nothing else, the one that has not started yet is the newer.
    listed.sort_by_key(|listed| (Reverse(listed.container.restarts), Reverse(listed.created_at), listed.phase));
    let mut ids = BTreeSet::new();
    let mut names = BTreeSet::new();
    let mut newest = Vec::new();
    let mut replaced = Vec::new();
    for listed in listed {
        let container = &listed.container;
        if !ids.insert(container.id.clone()) {
            continue;
        }
        if names.insert((container.pod.uid.clone(), container.name.clone())) {
            newest.push(listed);
        } else {
            replaced.push(container.id.clone());
        }
    }
    (newest, replaced)
}
