//! The live containers, and what their grants add up to.

use std::collections::BTreeMap;

use super::Entry;
use crate::engine::model::{Container, CpuSet, Id};
use crate::engine::placement::MemoryRoom;

/// Invariant: no CPU is held by two containers, unless they share their pod's pod-level grant, and `exclusive` is
/// the union of what they hold.
#[derive(Clone, Default)]
pub(super) struct Containers {
    entries: BTreeMap<Id, Entry>,
    /// Container ids by pod UID.
    by_pod: BTreeMap<Id, Vec<Id>>,
    exclusive: CpuSet,
    memory_room: MemoryRoom,
}

impl Containers {
    pub fn exclusive(&self) -> &CpuSet {
        &self.exclusive
    }

    pub fn memory_room(&self) -> &MemoryRoom {
        &self.memory_room
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, id: &str) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The ids of the containers that are `wanted`, for a loop that goes on to change them.
    pub fn ids(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Id> {
        self.iter().filter(|entry| wanted(entry)).map(|entry| entry.container.id.clone()).collect()
    }

    pub fn of_pod(&self, uid: &str) -> impl Iterator<Item = &Entry> {
        self.by_pod.get(uid).into_iter().flatten().filter_map(|id| self.get(id))
    }

    pub fn has_pod(&self, uid: &str) -> bool {
        self.by_pod.contains_key(uid)
    }

    /// The live instance with the same pod and name, which `container` is a restart of.
    pub fn earlier_instance(&self, container: &Container) -> Option<&Entry> {
        self.of_pod(&container.pod.uid).find(|other| other.container.name == container.name)
    }

    pub fn insert(&mut self, entry: Entry) {
        let id = entry.container.id.clone();
        self.by_pod.entry(entry.container.pod.uid.clone()).or_default().push(id.clone());
        self.count_in(&entry);
        self.entries.insert(id, entry);
    }

    pub fn remove(&mut self, id: &str) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        let uid = &entry.container.pod.uid;
        if let Some(members) = self.by_pod.get_mut(uid) {
            members.retain(|member| **member != *id);
            if members.is_empty() {
                self.by_pod.remove(uid);
            }
        }
        self.count_out(&entry);
        Some(entry)
    }

    /// The only way to change an entry, so that the totals stay right.
    pub fn update(&mut self, id: &str, change: impl FnOnce(&mut Entry)) {
        let Some((id, mut entry)) = self.entries.remove_entry(id) else { return };
        self.count_out(&entry);
        change(&mut entry);
        self.count_in(&entry);
        self.entries.insert(id, entry);
    }

    fn count_in(&mut self, entry: &Entry) {
        self.exclusive |= &entry.held();
        if let Some(grant) = entry.grant() {
            self.memory_room.claim(&grant.charges);
        }
    }

    fn count_out(&mut self, entry: &Entry) {
        let mut freed = entry.held();
        for sibling in self.of_pod(&entry.container.pod.uid) {
            freed = &freed - &sibling.held();
        }
        self.exclusive = &self.exclusive - &freed;
        if let Some(grant) = entry.grant() {
            self.memory_room.release(&grant.charges);
        }
    }

    pub fn check_invariant(&self) {
        let mut all = CpuSet::new();
        for uid in self.by_pod.keys() {
            let pod_level: Vec<CpuSet> = self.pod_level(uid).map(Entry::held).collect();
            let own = self.of_pod(uid).filter(|entry| !entry.is_pod_level()).map(Entry::held);
            for held in own.chain([pod_level.iter().collect()]) {
                debug_assert!(!held.intersects(&all), "two containers hold some of CPUs {held}");
                all |= &held;
            }
        }
        debug_assert_eq!(all, self.exclusive, "the exclusive pool is not what the containers hold");
    }
}
