//! `shared.locality`: which shared containers have a home, and when it changes. `placement/homes.rs` chooses it.
//!
//! A home changes in two cases only: it has become too small, or its container has been waiting for CPU there while
//! there is room elsewhere. So containers do not move back when a grant ends.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::{Entry, Ledger, Mode};
use crate::engine::model::policy::{Pool, SharedLocality};
use crate::engine::model::{CpuSet, Id, Kind, Qos, Time};
use crate::engine::placement::{HomeSearch, Homes, Resident, Ties};

/// A container counts as waiting from this share of the time on, in thousandths.
const WAITS_FROM: u64 = 100;
const MOVES_AFTER_WAITING: Duration = Duration::from_secs(25);
/// For this long after a change, waiting can only widen a home.
const STAYS_FOR: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq)]
pub struct Home {
    /// All CPUs of its NUMA nodes or caches. The container runs on those that are shared.
    pub cpus: CpuSet,
    changed_at: Option<Time>,
    waiting_since: Option<Time>,
}

impl Home {
    fn new(cpus: CpuSet, changed_at: Option<Time>) -> Self {
        Self { cpus, changed_at, waiting_since: None }
    }
}

/// A container that should have a home.
struct Member {
    id: Id,
    pod_uid: Id,
    resident: Resident,
    /// Empty while it has none.
    home: CpuSet,
}

impl Ledger {
    fn homes_on(&self) -> bool {
        self.mode == Mode::Active && self.policy.shared.locality != SharedLocality::None
    }

    /// `None` for a container that keeps the whole shared pool, or is not in it.
    fn resident(&self, entry: &Entry) -> Option<Resident> {
        let container = &entry.container;
        let is_plainly_shared = self.pool(entry) == Pool::Shared && entry.held().is_empty() && !entry.is_waiting();
        let has_class = matches!(container.pod.qos, Some(Qos::Guaranteed | Qos::Burstable));
        // The containers of a sandbox cannot be on different CPUs.
        if !self.homes_on() || !is_plainly_shared || !has_class || container.is_sandboxed() {
            return None;
        }
        Some(self.needs(entry)).filter(|resident| resident.cpus > 0)
    }

    fn needs(&self, entry: &Entry) -> Resident {
        let container = &entry.container;
        let request_millis = container.resources.millis();
        let most_millis = container.resources.limit().millis().unwrap_or(request_millis.saturating_mul(2));
        Resident {
            cpus: usize::try_from(most_millis.div_ceil(1000)).unwrap_or(usize::MAX),
            request_millis,
            used_millis: self.meters.load(&container.id).map_or(0, |load| load.used_millis),
            near_memory: self.topology().cpus_of(&container.resources.mems),
            near_devices: self.allocator().cpus_near_devices(container).unwrap_or_default(),
        }
    }

    /// The largest requests come first: they are the hardest to place, and moving one helps most.
    fn members(&self) -> (Vec<Member>, Homes<'_>) {
        let member = |entry: &Entry| {
            let home = entry.home.as_ref().map(|home| home.cpus.clone()).unwrap_or_default();
            Some(Member {
                id: entry.container.id.clone(),
                pod_uid: entry.container.pod.uid.clone(),
                resident: self.resident(entry)?,
                home,
            })
        };
        let mut members: Vec<Member> = self.entries().filter_map(member).collect();
        members.sort_by_key(|member| Reverse(member.resident.request_millis));
        let millis = members.iter().map(|member| member.resident.request_millis).fold(0, u64::saturating_add);
        let (shared, reserved) = (self.shared(), self.reserved_pool());
        let mut homes = Homes::new(self.topology(), self.policy.shared.locality, &shared, millis);
        // Unless the reservation is strict, the reserved CPUs are a part of some homes, and so is their load.
        if reserved.intersects(&shared) {
            for entry in self.entries().filter(|entry| self.pool(entry) == Pool::Reserved) {
                homes.add(&reserved, &self.needs(entry));
            }
        }
        for member in &members {
            homes.add(&member.home, &member.resident);
        }
        (members, homes)
    }

    /// Gives a home to each container that lacks one, and another to each whose home is too small.
    pub(super) fn settle_homes(&mut self) {
        for id in self.containers.ids(|entry| entry.home.is_some() && self.resident(entry).is_none()) {
            self.containers.update(&id, |entry| entry.home = None);
        }
        if !self.homes_on() {
            return;
        }
        let (mut members, mut homes) = self.members();
        // A move crowds no other home, except one to the whole pool, and that is final. So this ends.
        let mut is_settled = false;
        let mut chosen_now: BTreeMap<Id, CpuSet> = BTreeMap::new();
        while !is_settled {
            is_settled = true;
            for Member { id, pod_uid, resident, home } in &mut members {
                if homes.is_too_small(home, resident) {
                    homes.remove(home, resident);
                    let ties = Ties { present: home, pod: &self.cpus_of_siblings(id, pod_uid, &chosen_now) };
                    let chosen = homes.choose(resident, ties, HomeSearch::ByRequests);
                    *home = chosen.unwrap_or_else(|| self.topology().online.clone());
                    chosen_now.insert(id.clone(), home.clone());
                    homes.add(home, resident);
                    is_settled = false;
                }
            }
        }
        for member in &mut members {
            // This takes in CPUs that have come online.
            member.home = homes.around(&member.home);
        }
        for Member { id, home, .. } in members {
            self.set_home(&id, home, "its home had become too small");
        }
    }

    /// The grants and homes of the pod's other containers. `chosen_now` has the homes that are not entered yet.
    fn cpus_of_siblings(&self, id: &Id, pod_uid: &str, chosen_now: &BTreeMap<Id, CpuSet>) -> CpuSet {
        let mut cpus = CpuSet::new();
        for other in self.containers.of_pod(pod_uid).filter(|other| other.container.id != *id) {
            let home = chosen_now.get(&other.container.id).or(other.home.as_ref().map(|home| &home.cpus));
            cpus |= home.unwrap_or(&other.held());
        }
        cpus
    }

    /// Call it when the meters have been read.
    pub(super) fn move_from_busy_homes(&mut self) {
        if !self.homes_on() {
            return;
        }
        let (members, mut homes) = self.members();
        let mut waiting = BTreeMap::new();
        let mut moves = Vec::new();
        let mut relieved = CpuSet::new();
        for Member { id, pod_uid, resident, home } in &members {
            let Some(state) = self.get(id).and_then(|entry| entry.home.as_ref()) else { continue };
            let Some(load) = self.meters.load(id) else { continue };
            // The kernel also counts the time that a container is throttled as waiting, so its home has to be busy
            // too. Where the kernel does not measure waiting, that is the only sign.
            let waits = load.waited_millis.map_or(load.used_millis >= WAITS_FROM, |waited| waited >= WAITS_FROM);
            if !waits || !homes.is_busy(home) {
                continue;
            }
            let since = state.waiting_since.unwrap_or(self.now);
            waiting.insert(id.clone(), since);
            // One container leaves a home at a time, and the next reading shows whether that was enough.
            if self.now.saturating_sub(since) < MOVES_AFTER_WAITING || home.intersects(&relieved) {
                continue;
            }
            let must_stay = state.changed_at.is_some_and(|time| self.now.saturating_sub(time) < STAYS_FOR);
            let search = if must_stay { HomeSearch::WiderWithRoom } else { HomeSearch::WithRoom };
            homes.remove(home, resident);
            let ties = Ties { present: home, pod: &self.cpus_of_siblings(id, pod_uid, &BTreeMap::new()) };
            let mut chosen = homes.choose(resident, ties, search);
            if chosen.is_none() && homes.has_room_outside(home) {
                chosen = Some(self.topology().online.clone());
            }
            homes.add(chosen.as_ref().unwrap_or(home), resident);
            if let Some(chosen) = chosen {
                relieved |= home;
                moves.push((id.clone(), chosen));
            }
        }

        for Member { id, .. } in &members {
            self.containers.update(id, |entry| {
                if let Some(home) = &mut entry.home {
                    home.waiting_since = waiting.get(id).copied();
                }
            });
        }
        for (id, home) in moves {
            self.set_home(&id, home, "it was waiting for CPU");
        }
    }

    fn set_home(&mut self, id: &str, cpus: CpuSet, why: &str) {
        let Some(entry) = self.containers.get(id) else { return };
        let before = entry.home.as_ref().map(|home| &home.cpus);
        if before == Some(&cpus) {
            return;
        }
        let changed_at = before.map(|_| self.now);
        let shared = self.shared();
        if before.is_some_and(|before| before & &shared != &cpus & &shared) {
            let nodes = self.topology().nodes_of(&cpus);
            let message = format!("now runs on the shared CPUs among {cpus}, NUMA node {nodes}, because {why}");
            self.notify(Kind::HomeChanged, id, message);
        }
        self.containers.update(id, |entry| entry.home = Some(Home::new(cpus, changed_at)));
    }

    pub(super) fn forget_homes(&mut self) {
        for id in self.containers.ids(|entry| entry.home.is_some()) {
            self.containers.update(&id, |entry| entry.home = None);
        }
    }

    /// After a restart: gives containers the homes that they had. `home_of` names some of a home's CPUs.
    pub fn restore_homes(&mut self, home_of: impl Fn(&Entry, &Homes<'_>) -> Option<CpuSet>) {
        if !self.homes_on() {
            return;
        }
        let homes = Homes::new(self.topology(), self.policy.shared.locality, &self.shared(), 0);
        let found =
            |entry: &Entry| Some((entry.container.id.clone(), homes.around(&home_of(entry, &homes)?).non_empty()?));
        for (id, cpus) in self.entries().filter_map(found).collect::<Vec<_>>() {
            self.containers.update(&id, |entry| entry.home = Some(Home::new(cpus, None)));
        }
    }
}
