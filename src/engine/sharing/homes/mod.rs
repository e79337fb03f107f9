//! `shared.locality` keeps each shared container on a *home*: the shared CPUs of a few NUMA nodes or caches.
//!
//! A home changes in two cases only: it has become too small, or its container has been waiting for CPU there while
//! there is room elsewhere. So containers do not move back when a grant ends.

mod loads;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use loads::{HomeSearch, Loads, Resident, Ties};

use super::{Meters, pool, reserved_pool, shared_pool};
use crate::engine::ledger::{Entry, Ledger, Mode};
use crate::engine::model::policy::{Pool, SharedLocality};
use crate::engine::model::{Container, ContainerId, CpuSet, PodUid, Qos, Time};

/// A container counts as waiting from this share of the time on, in thousandths.
const WAITS_FROM: u64 = 100;
const MOVES_AFTER_WAITING: Duration = Duration::from_secs(25);
/// For this long after a change, waiting can only widen a home.
const STAYS_FOR: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq)]
pub struct HomeChange {
    pub id: ContainerId,
    pub home: CpuSet,
    pub why: WhyMoved,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhyMoved {
    TooSmall,
    WaitedForCpu,
}

/// A container that counts in the load of some NUMA nodes or caches.
struct Member {
    needs: Resident,
    /// All CPUs of those nodes or caches. It is empty until one has been chosen.
    home: CpuSet,
    /// It runs on the reserved CPUs, which are a part of other containers' homes, and has no home of its own.
    is_on_reserved: bool,
    changed_at: Option<Time>,
    waiting_since: Option<Time>,
}

type Key = (PodUid, ContainerId);

#[derive(Default)]
pub struct Homes {
    locality: SharedLocality,
    members: BTreeMap<Key, Member>,
    /// With the online CPUs, the shared pool and the reserved pool for which they were added up.
    loads: Option<(Loads, [CpuSet; 3])>,
}

fn key(container: &Container) -> Key {
    (container.pod.uid.clone(), container.id.clone())
}

impl Homes {
    /// The container runs on those of these CPUs that are shared.
    pub fn of(&self, container: &Container) -> Option<&CpuSet> {
        self.members.get(&key(container)).filter(|member| !member.is_on_reserved).map(|member| &member.home)
    }

    /// After a restart: gives containers the homes that they had, by the state file or else by their `cpusets`.
    pub fn restore(
        &mut self,
        ledger: &Ledger,
        saved: &BTreeMap<ContainerId, CpuSet>,
        cpusets: &BTreeMap<ContainerId, CpuSet>,
    ) {
        *self = Self { locality: ledger.policy().shared.locality, ..Self::default() };
        let shared = shared_pool(ledger);
        let loads = Loads::new(ledger.pools.topology(), self.locality, &shared);
        // A cpuset shows a home if it is all the shared CPUs of some parts of the machine.
        let is_a_home = |cpus: &&CpuSet| **cpus != shared && &loads.around(cpus) & &shared == **cpus;
        for entry in ledger.containers.iter() {
            let id = &entry.container.id;
            if let Some(cpus) = saved.get(id).or(cpusets.get(id).filter(is_a_home)) {
                let member = Member::new(ledger, entry, &Meters::default(), loads.around(cpus));
                self.members.insert(key(&entry.container), member);
            }
        }
    }

    /// Gives a home to each container that lacks one, and another to each whose home is too small.
    pub(super) fn follow(
        &mut self,
        ledger: &Ledger,
        meters: &Meters,
        changed: &BTreeSet<PodUid>,
        now: Time,
    ) -> Vec<HomeChange> {
        let locality =
            if ledger.mode() == Mode::Active { ledger.policy().shared.locality } else { SharedLocality::None };
        if locality != self.locality || locality == SharedLocality::None {
            *self = Self { locality, ..Self::default() };
        }
        if locality == SharedLocality::None {
            return Vec::new();
        }
        let pools = [ledger.pools.topology().online.clone(), shared_pool(ledger), reserved_pool(ledger)];
        let (mut loads, mut to_check) = match self.loads.take() {
            Some((mut loads, counted_for)) if counted_for == pools => {
                let keys = changed.iter().flat_map(|uid| self.recount_pod(ledger, meters, uid, &mut loads)).collect();
                (loads, keys)
            }
            _ => (self.recount_all(ledger, meters), self.members.keys().cloned().collect()),
        };

        // A move crowds no other home, except a move to the whole pool, and that is final. So this ends.
        let mut homes_before = BTreeMap::new();
        let mut has_checked_all = false;
        loop {
            let mut has_moved = false;
            for key in self.largest_first(to_check) {
                if let Some(before) = self.move_if_too_small(ledger, &key, &mut loads) {
                    homes_before.entry(key).or_insert(before);
                    has_moved = true;
                }
            }
            if !loads.is_crowded_anywhere() || (has_checked_all && !has_moved) {
                break;
            }
            (to_check, has_checked_all) = (self.members.keys().cloned().collect(), true);
        }
        self.loads = Some((loads, pools));
        let changes = homes_before.into_iter();
        changes.filter_map(|(key, before)| self.note_move(ledger, key, &before, WhyMoved::TooSmall, now)).collect()
    }

    /// Call it when the meters have been read. Moves the containers that have waited for CPU in a busy home.
    pub(super) fn relieve(&mut self, ledger: &Ledger, meters: &Meters, now: Time) -> Vec<HomeChange> {
        if self.loads.take().is_none() {
            return Vec::new();
        }
        let mut loads = self.recount_all(ledger, meters);
        let mut changes = Vec::new();
        let mut relieved = CpuSet::new();
        for key in self.largest_first(self.members.keys().cloned().collect()) {
            let siblings = self.cpus_of_siblings(ledger, &key);
            let Some(member) = self.members.get_mut(&key).filter(|member| !member.home.is_empty()) else { continue };
            // The kernel also counts the time that a container is throttled as waiting, so its home has to be busy
            // too. Where the kernel does not measure waiting, a busy home is the only sign.
            let waits =
                meters.load(&key.1).is_some_and(|load| load.waited_millis.unwrap_or(load.used_millis) >= WAITS_FROM);
            member.waiting_since = (waits && loads.is_busy(&member.home)).then(|| member.waiting_since.unwrap_or(now));
            let has_waited_long =
                member.waiting_since.is_some_and(|since| now.saturating_sub(since) >= MOVES_AFTER_WAITING);
            // One container leaves a home at a time, and the next reading shows whether that was enough.
            if !has_waited_long || member.home.intersects(&relieved) {
                continue;
            }
            let must_stay = member.changed_at.is_some_and(|time| now.saturating_sub(time) < STAYS_FOR);
            let search = if must_stay { HomeSearch::WiderWithRoom } else { HomeSearch::WithRoom };
            let (before, topology) = (member.home.clone(), ledger.pools.topology());
            loads.remove(&before, &member.needs);
            let chosen = loads.choose(topology, &member.needs, Ties { present: &before, pod: &siblings }, search);
            if let Some(home) = chosen.or_else(|| loads.has_room_outside(&before).then(|| topology.online.clone())) {
                member.home = home;
                relieved |= &before;
            }
            loads.add(&member.home, &member.needs);
            changes.extend(self.note_move(ledger, key, &before, WhyMoved::WaitedForCpu, now));
        }
        changes
    }

    fn recount_all(&mut self, ledger: &Ledger, meters: &Meters) -> Loads {
        let mut loads = Loads::new(ledger.pools.topology(), self.locality, &shared_pool(ledger));
        let mut before = std::mem::take(&mut self.members);
        for entry in ledger.containers.iter() {
            self.count_in(ledger, entry, meters, before.remove(&key(&entry.container)), &mut loads);
        }
        loads
    }

    /// Returns the pod's members.
    fn recount_pod(&mut self, ledger: &Ledger, meters: &Meters, uid: &PodUid, loads: &mut Loads) -> Vec<Key> {
        let keys: Vec<Key> = self.of_pod(uid).map(|(key, _)| key.clone()).collect();
        let mut before: BTreeMap<Key, Member> = keys.iter().filter_map(|key| self.members.remove_entry(key)).collect();
        for member in before.values() {
            loads.remove(&member.home, &member.needs);
            if !member.is_on_reserved {
                loads.request = loads.request - member.needs.request;
            }
        }
        for entry in ledger.containers.of_pod(uid) {
            self.count_in(ledger, entry, meters, before.remove(&key(&entry.container)), loads);
        }
        self.of_pod(uid).map(|(key, _)| key.clone()).collect()
    }

    /// Makes the container a member if it should be one, with the home that it had `before`.
    fn count_in(&mut self, ledger: &Ledger, entry: &Entry, meters: &Meters, before: Option<Member>, loads: &mut Loads) {
        let mut member = Member::new(ledger, entry, meters, CpuSet::new());
        if pool(ledger, entry) == Pool::Reserved && !ledger.policy().reserved.strict {
            member.is_on_reserved = true;
            member.home = reserved_pool(ledger);
        } else if should_have_home(ledger, entry) && member.needs.cpus > 0 {
            loads.request = loads.request + member.needs.request;
            if let Some(before) = before.filter(|before| !before.is_on_reserved) {
                // This takes in CPUs that have come online.
                member = Member { needs: member.needs, home: loads.around(&before.home), ..before };
            }
        } else {
            return;
        }
        loads.add(&member.home, &member.needs);
        self.members.insert(key(&entry.container), member);
    }

    fn of_pod(&self, uid: &PodUid) -> impl Iterator<Item = (&Key, &Member)> {
        self.members.range((uid.clone(), ContainerId::default())..).take_while(move |((pod, _), _)| pod == uid)
    }

    /// The largest requests are the hardest to place, and moving one helps most.
    fn largest_first(&self, mut keys: Vec<Key>) -> Vec<Key> {
        keys.retain(|key| !self.members[key].is_on_reserved);
        keys.sort_by_cached_key(|key| (Reverse(self.members[key].needs.request), key.1.clone()));
        keys
    }

    /// If it moves the container, it returns the home that the container had.
    fn move_if_too_small(&mut self, ledger: &Ledger, key: &Key, loads: &mut Loads) -> Option<CpuSet> {
        self.members.get(key).filter(|member| loads.is_too_small(&member.home, &member.needs))?;
        let siblings = self.cpus_of_siblings(ledger, key);
        let (member, topology) = (self.members.get_mut(key)?, ledger.pools.topology());
        loads.remove(&member.home, &member.needs);
        let ties = Ties { present: &member.home, pod: &siblings };
        let chosen = loads.choose(topology, &member.needs, ties, HomeSearch::ByRequests);
        let before = std::mem::replace(&mut member.home, chosen.unwrap_or_else(|| topology.online.clone()));
        loads.add(&member.home, &member.needs);
        Some(before)
    }

    /// The grants and homes of the pod's other containers.
    fn cpus_of_siblings(&self, ledger: &Ledger, key: &Key) -> CpuSet {
        let others = self.of_pod(&key.0).filter(|(other, member)| *other != key && !member.is_on_reserved);
        let homes: CpuSet = others.map(|(_, member)| &member.home).collect();
        &homes | &ledger.containers.held_by(ledger.containers.of_pod(&key.0))
    }

    /// Returns the change, unless this is the container's first home or it stays on the same CPUs.
    fn note_move(
        &mut self,
        ledger: &Ledger,
        key: Key,
        before: &CpuSet,
        why: WhyMoved,
        now: Time,
    ) -> Option<HomeChange> {
        let member = self.members.get_mut(&key).filter(|member| !before.is_empty() && member.home != *before)?;
        member.changed_at = Some(now);
        member.waiting_since = None;
        let shared = shared_pool(ledger);
        (before & &shared != &member.home & &shared).then(|| HomeChange { id: key.1, home: member.home.clone(), why })
    }
}

fn should_have_home(ledger: &Ledger, entry: &Entry) -> bool {
    let is_plainly_shared =
        pool(ledger, entry) == Pool::Shared && ledger.containers.held(entry).is_empty() && !entry.is_waiting();
    let has_class = matches!(entry.container.pod.qos, Some(Qos::Guaranteed | Qos::Burstable));
    // The containers of a sandbox cannot be on different CPUs.
    is_plainly_shared && has_class && !entry.container.is_sandboxed()
}

impl Member {
    fn new(ledger: &Ledger, Entry { container, .. }: &Entry, meters: &Meters, home: CpuSet) -> Self {
        let request = container.resources.request();
        let needs = Resident {
            cpus: container.resources.cfs_quota().limit().unwrap_or(request + request).cpus_rounded_up(),
            request,
            used_millis: meters.load(&container.id).map_or(0, |load| load.used_millis),
            near_memory: ledger.pools.topology().cpus_of(&container.resources.mems),
            near_devices: ledger.allocator().cpus_near_devices(container).unwrap_or_default(),
        };
        Self { needs, home, is_on_reserved: false, changed_at: None, waiting_since: None }
    }
}
