//! The live containers, and the grants that they run on.

use std::collections::{BTreeMap, BTreeSet};

use super::{Assignment, Entry, Grant, Holder};
use crate::engine::model::{Container, ContainerId, CpuSet, PodUid};
use crate::engine::placement::MemoryRoom;

/// Invariant: a holder has a grant exactly while one of its containers is pinned, no CPU has two holders, and
/// `exclusive` is all that is held.
#[derive(Clone, Default)]
pub struct Containers {
    entries: BTreeMap<ContainerId, Entry>,
    by_pod: BTreeMap<PodUid, Vec<ContainerId>>,
    grants: BTreeMap<Holder, Grant>,
    exclusive: CpuSet,
    memory_room: MemoryRoom,
    /// The pods in which something has changed. `rebalance` and `sharing` can skip the others.
    changed_pods: BTreeSet<PodUid>,
}

impl Containers {
    pub fn exclusive(&self) -> &CpuSet {
        &self.exclusive
    }

    /// What the grants have claimed of each NUMA node's memory.
    pub fn memory_room(&self) -> &MemoryRoom {
        &self.memory_room
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, id: &ContainerId) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn of_pod<'a>(&'a self, uid: &PodUid) -> impl Iterator<Item = &'a Entry> + use<'a> {
        self.by_pod.get(uid).into_iter().flatten().filter_map(|id| self.get(id))
    }

    /// The containers that run on the holder's grant, or would if they were pinned.
    pub fn of_holder<'a>(&'a self, holder: &Holder) -> Vec<&'a Entry> {
        match holder {
            Holder::Container(id) => self.get(id).into_iter().collect(),
            Holder::Pod(uid) => self.of_pod(uid).filter(|entry| entry.requester.is_pod_level()).collect(),
        }
    }

    pub fn has_pod(&self, uid: &PodUid) -> bool {
        self.by_pod.contains_key(uid)
    }

    /// Each pinned container with its grant, in the order of the holders.
    pub fn pinned(&self) -> impl Iterator<Item = (&Entry, &Grant)> {
        self.grants.iter().flat_map(|(holder, grant)| {
            self.of_holder(holder).into_iter().filter(|entry| entry.is_pinned()).map(move |entry| (entry, grant))
        })
    }

    pub fn grant_of(&self, holder: &Holder) -> Option<&Grant> {
        self.grants.get(holder)
    }

    /// The grant that the container runs on.
    pub fn grant(&self, entry: &Entry) -> Option<&Grant> {
        if entry.is_pinned() { self.grant_of(&entry.holder()) } else { None }
    }

    /// The CPUs of that grant. A shared container has none.
    pub fn granted(&self, entry: &Entry) -> CpuSet {
        self.grant(entry).map(|grant| grant.cpus.clone()).unwrap_or_default()
    }

    /// The grant without a resize that the runtime has yet to confirm.
    pub fn confirmed_grant<'a>(&'a self, entry: &'a Entry) -> Option<&'a Grant> {
        entry.resize.as_ref().map_or_else(|| self.grant(entry), |resize| resize.old_grant.as_ref())
    }

    /// The CPUs that no other holder may have. During a resize these are both the old and the new ones.
    pub fn held(&self, entry: &Entry) -> CpuSet {
        [self.grant(entry), self.confirmed_grant(entry)].into_iter().flatten().map(|grant| &grant.cpus).collect()
    }

    pub fn held_by<'a>(&self, entries: impl IntoIterator<Item = &'a Entry>) -> CpuSet {
        entries.into_iter().fold(CpuSet::new(), |all, entry| &all | &self.held(entry))
    }

    /// Whether other containers of its pod are on the same exclusive CPUs.
    pub fn shares_grant(&self, entry: &Entry) -> bool {
        self.of_holder(&entry.holder()).into_iter().filter(|other| !self.held(other).is_empty()).count() > 1
    }

    /// The live instance with the same pod and name, which `container` is a restart of.
    pub(super) fn earlier_instance(&self, container: &Container) -> Option<&Entry> {
        self.of_pod(&container.pod.uid).find(|other| other.container.name == container.name)
    }

    /// The ids of the containers that are `wanted`, for a loop that goes on to change them.
    pub(super) fn ids(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<ContainerId> {
        self.iter().filter(|entry| wanted(entry)).map(|entry| entry.container.id.clone()).collect()
    }

    pub(super) fn changed_pods(&self) -> &BTreeSet<PodUid> {
        &self.changed_pods
    }

    pub(super) fn take_changed_pods(&mut self) -> BTreeSet<PodUid> {
        std::mem::take(&mut self.changed_pods)
    }

    /// Takes an entry that is not pinned.
    pub(super) fn insert(&mut self, entry: Entry) {
        let (id, uid) = (entry.container.id.clone(), entry.container.pod.uid.clone());
        self.changed_pods.insert(uid.clone());
        self.by_pod.entry(uid).or_default().push(id.clone());
        self.entries.insert(id, entry);
    }

    pub(super) fn remove(&mut self, id: &ContainerId) -> Option<Entry> {
        let held = self.held(self.get(id)?);
        let entry = self.entries.remove(id)?;
        let uid = &entry.container.pod.uid;
        if let Some(members) = self.by_pod.get_mut(uid) {
            members.retain(|member| member != id);
            if members.is_empty() {
                self.by_pod.remove(uid);
            }
        }
        self.settle(uid, &entry.holder(), &held);
        Some(entry)
    }

    pub(super) fn clear(&mut self) {
        self.changed_pods.extend(self.by_pod.keys().cloned());
        *self = Self { changed_pods: self.take_changed_pods(), ..Self::default() };
    }

    /// Changes an entry in any way but to pin it.
    pub(super) fn update(&mut self, id: &ContainerId, change: impl FnOnce(&mut Entry)) {
        let Some(held) = self.get(id).map(|entry| self.held(entry)) else { return };
        let Some(entry) = self.entries.get_mut(id) else { return };
        change(entry);
        let (uid, holder) = (entry.container.pod.uid.clone(), entry.holder());
        self.settle(&uid, &holder, &held);
    }

    pub(super) fn update_all(&mut self, change: impl Fn(&mut Entry)) {
        for id in self.ids(|_| true) {
            self.update(&id, &change);
        }
    }

    /// Pins the container, and makes `grant` that of its holder.
    pub(super) fn pin(&mut self, id: &ContainerId, grant: Grant) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        entry.assignment = Assignment::Pinned;
        let (uid, holder) = (entry.container.pod.uid.clone(), entry.holder());
        let old_cpus = self.remove_grant(&holder);
        self.memory_room.claim(&grant.charges);
        self.exclusive |= &grant.cpus;
        self.grants.insert(holder.clone(), grant);
        self.settle(&uid, &holder, &old_cpus);
    }

    fn remove_grant(&mut self, holder: &Holder) -> CpuSet {
        let Some(grant) = self.grants.remove(holder) else { return CpuSet::new() };
        self.memory_room.release(&grant.charges);
        grant.cpus
    }

    /// Restores the invariant after a change to a holder that `had` these CPUs.
    fn settle(&mut self, uid: &PodUid, holder: &Holder, had: &CpuSet) {
        self.changed_pods.insert(uid.clone());
        if had.is_empty() {
            return;
        }
        if !self.of_holder(holder).into_iter().any(Entry::is_pinned) {
            self.remove_grant(holder);
        }
        self.exclusive = &(&self.exclusive - had) | &self.held_by(self.of_pod(uid));
    }

    pub(super) fn check_invariant(&self) {
        let mut all = CpuSet::new();
        let holders: BTreeSet<Holder> =
            self.iter().filter(|one| one.is_pinned() || one.is_resizing()).map(Entry::holder).collect();
        for holder in &holders {
            let members = self.of_holder(holder);
            debug_assert_eq!(members.iter().any(|one| one.is_pinned()), self.grants.contains_key(holder), "{holder:?}");
            let held = self.held_by(members);
            debug_assert!(!held.intersects(&all), "some of CPUs {held} have two holders");
            all |= &held;
        }
        debug_assert!(self.grants.keys().all(|holder| holders.contains(holder)), "a grant has no container");
        debug_assert_eq!(all, self.exclusive, "the exclusive pool is not what the containers hold");
    }
}
