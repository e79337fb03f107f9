//! Parked CPUs: those that a stopped container had, and that its restart should get back.
//! They are in the shared pool meanwhile, but no other pod is granted them: the scheduler still counts them as
//! this pod's.

use std::collections::BTreeMap;

use super::{Containers, REMEMBERED_FOR};
use crate::engine::model::{Container, ContainerId, CpuSet, PodUid, SandboxId, Time};

#[derive(Clone, Debug, PartialEq)]
pub struct Park {
    pub pod_uid: PodUid,
    /// The container's name.
    pub container: String,
    /// The id of the instance that had the CPUs.
    pub instance: ContainerId,
    pub sandbox: SandboxId,
    pub cpus: CpuSet,
    pub since: Time,
}

impl Park {
    pub fn new(container: &Container, cpus: CpuSet, since: Time) -> Self {
        Self {
            pod_uid: container.pod.uid.clone(),
            container: container.name.clone(),
            instance: container.id.clone(),
            sandbox: container.pod.sandbox.clone(),
            cpus,
            since,
        }
    }
}

/// Invariant: a container has at most one park, and none while it is pinned.
#[derive(Clone, Default)]
pub struct Parking {
    by_pod: BTreeMap<PodUid, Vec<Park>>,
}

impl Parking {
    pub fn iter(&self) -> impl Iterator<Item = &Park> {
        self.by_pod.values().flatten()
    }

    pub fn cpus(&self) -> CpuSet {
        self.iter().map(|park| &park.cpus).collect()
    }

    /// Whether any of `cpus` is parked for a container of another pod than `uid`.
    pub fn keeps_for_other_pods(&self, uid: &PodUid, cpus: &CpuSet) -> bool {
        self.iter().any(|park| park.pod_uid != *uid && park.cpus.intersects(cpus))
    }

    pub fn of_pod(&self, uid: &PodUid) -> &[Park] {
        self.by_pod.get(uid).map_or(&[], Vec::as_slice)
    }

    /// The park that an earlier instance of `container` left.
    pub fn get(&self, container: &Container) -> Option<&Park> {
        self.of_pod(&container.pod.uid).iter().find(|park| park.container == container.name)
    }

    pub(super) fn insert(&mut self, park: Park) {
        let parks = self.by_pod.entry(park.pod_uid.clone()).or_default();
        parks.retain(|other| other.container != park.container);
        parks.push(park);
    }

    pub(super) fn remove(&mut self, container: &Container) {
        self.remove_in_pod(&container.pod.uid, |park| park.container == container.name);
    }

    pub(super) fn remove_in_pod(&mut self, uid: &PodUid, ends: impl Fn(&Park) -> bool) {
        let Some(parks) = self.by_pod.get_mut(uid) else { return };
        parks.retain(|park| !ends(park));
        if parks.is_empty() {
            self.by_pod.remove(uid);
        }
    }

    pub(super) fn expire(&mut self, now: Time) {
        self.by_pod.retain(|_, parks| {
            parks.retain(|park| now.saturating_sub(park.since) < REMEMBERED_FOR);
            !parks.is_empty()
        });
    }

    pub(super) fn check_invariant(&self, containers: &Containers) {
        for entry in containers.iter().filter(|entry| entry.is_pinned()) {
            debug_assert!(self.get(&entry.container).is_none(), "{} is pinned and parked", entry.container.id);
        }
    }
}
