//! The load on each NUMA node or cache, and the search for the best home among them.
//!
//! A container's request and its use are taken to be spread evenly over the shared CPUs of its home.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::engine::model::policy::SharedLocality;
use crate::engine::model::{CpuSet, Millicores, Topology};

/// Loads are in millionths of a CPU, for each shared CPU.
const FULL: u64 = 1_000_000;
/// A home is busy from this use on, and has room up to the lower one. The gap keeps containers from flapping.
const BUSY: u64 = FULL * 85 / 100;
const HAS_ROOM: u64 = FULL * 70 / 100;
/// A home of several parts is grown from this many of the best single ones, so that the work does not grow with the
/// square of the machine's size.
const MOST_SEEDS: usize = 8;

/// What a home has to hold for one container.
pub struct Resident {
    /// The fewest shared CPUs that will do.
    pub cpus: usize,
    pub request: Millicores,
    /// What it has used lately.
    pub used_millis: u64,
    /// The CPUs of the nodes that its memory is bound to, unless empty.
    pub near_memory: CpuSet,
    /// The CPUs of the nodes that its devices are on.
    pub near_devices: CpuSet,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HomeSearch {
    /// Any home whose CPUs cover the requests in it.
    ByRequests,
    /// One that is also not busy.
    WithRoom,
    /// One that is not busy and includes the present home.
    WiderWithRoom,
}

/// What a resident would like its home to be near.
#[derive(Clone, Copy)]
pub struct Ties<'a> {
    /// The home that it had, or empty.
    pub present: &'a CpuSet,
    /// Where the other containers of its pod run.
    pub pod: &'a CpuSet,
}

/// A NUMA node or a cache.
struct Part {
    cpus: CpuSet,
    shared: usize,
    /// A position in `Topology::nodes`.
    node: Option<usize>,
    requested: u64,
    used: u64,
}

/// The load on each part of the machine.
pub struct Loads {
    online: CpuSet,
    parts: Vec<Part>,
    /// By CPU: a position in `parts`.
    part_of: BTreeMap<usize, usize>,
    shared: usize,
    /// What all containers with a home request together.
    pub request: Millicores,
}

/// Compared field by field, and the lowest wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    parts: usize,
    nodes: usize,
    away_from_devices: bool,
    away_from_pod: bool,
    /// Its memory stays behind when it leaves a node.
    leaves_its_node: bool,
    load: u64,
}

fn per_cpu(millis: u64, cpus: usize) -> u64 {
    // The cap is far above any real load, and keeps sums from overflowing.
    (millis.saturating_mul(1000) / cpus.max(1) as u64).min(u64::from(u32::MAX))
}

impl Loads {
    pub fn new(topology: &Topology, locality: SharedLocality, shared: &CpuSet) -> Self {
        let mut groups: Vec<CpuSet> = if locality == SharedLocality::Cache && !topology.llcs.is_empty() {
            topology.llcs.clone()
        } else {
            topology.cpus_by_node().into_iter().map(|(_, cpus)| cpus).collect()
        };
        groups.extend((&topology.online - &groups.iter().collect()).non_empty());
        let part = |cpus: CpuSet| Part {
            shared: (&cpus & shared).len(),
            node: topology.nodes.iter().position(|node| node.cpus.intersects(&cpus)),
            requested: 0,
            used: 0,
            cpus,
        };
        let positions = groups.iter().enumerate();
        Self {
            online: topology.online.clone(),
            part_of: positions.flat_map(|(position, cpus)| cpus.iter().map(move |cpu| (cpu, position))).collect(),
            parts: groups.into_iter().map(part).collect(),
            shared: shared.len(),
            request: Millicores::ZERO,
        }
    }

    /// A part with more requests than this is crowded.
    fn most_requested(&self) -> u64 {
        // When the whole pool is nearly full, no part can be expected to do much better than the average.
        let average = per_cpu(self.request.0, self.shared);
        FULL.max(average + average / 10)
    }

    fn is_crowded(&self, part: &Part) -> bool {
        part.shared > 0 && part.requested > self.most_requested()
    }

    pub fn is_crowded_anywhere(&self) -> bool {
        self.parts.iter().any(|part| self.is_crowded(part))
    }

    /// All CPUs of the parts that `cpus` touch.
    pub fn around(&self, cpus: &CpuSet) -> CpuSet {
        self.parts_of(cpus).map(|part| &part.cpus).collect()
    }

    fn parts_of(&self, home: &CpuSet) -> impl Iterator<Item = &Part> {
        self.positions(home).into_iter().map(|position| &self.parts[position])
    }

    fn positions(&self, home: &CpuSet) -> Vec<usize> {
        let mut positions = Vec::new();
        let mut left = home & &self.online;
        while let Some(&position) = left.first().and_then(|cpu| self.part_of.get(&cpu)) {
            positions.push(position);
            left = &left - &self.parts[position].cpus;
        }
        positions
    }

    fn shared_in(&self, home: &CpuSet) -> usize {
        self.parts_of(home).map(|part| part.shared).sum()
    }

    pub fn add(&mut self, home: &CpuSet, resident: &Resident) {
        self.count(home, resident, u64::saturating_add);
    }

    pub fn remove(&mut self, home: &CpuSet, resident: &Resident) {
        self.count(home, resident, u64::saturating_sub);
    }

    fn count(&mut self, home: &CpuSet, resident: &Resident, change: fn(u64, u64) -> u64) {
        let cpus = self.shared_in(home);
        for position in self.positions(home) {
            let part = &mut self.parts[position];
            part.requested = change(part.requested, per_cpu(resident.request.0, cpus));
            part.used = change(part.used, per_cpu(resident.used_millis, cpus));
        }
    }

    /// Whether the home has too few CPUs for the resident, or for the requests of all that run there.
    /// The whole pool is never too small, since there is nothing larger.
    pub fn is_too_small(&self, home: &CpuSet, resident: &Resident) -> bool {
        let cpus = self.shared_in(home);
        let is_crowded = self.parts_of(home).any(|part| self.is_crowded(part));
        cpus < self.shared && (cpus < resident.cpus || is_crowded)
    }

    pub fn is_busy(&self, home: &CpuSet) -> bool {
        let used: u64 = self.parts_of(home).map(|part| part.used * part.shared as u64).sum();
        used >= BUSY * self.shared_in(home) as u64
    }

    pub fn has_room_outside(&self, home: &CpuSet) -> bool {
        self.parts.iter().any(|part| !part.cpus.intersects(home) && part.shared > 0 && part.used < HAS_ROOM)
    }

    /// The best home for a resident that is not counted in.
    pub fn choose(
        &self,
        topology: &Topology,
        resident: &Resident,
        ties: Ties<'_>,
        search: HomeSearch,
    ) -> Option<CpuSet> {
        let is_near_memory =
            |part: &Part| resident.near_memory.is_empty() || part.cpus.intersects(&resident.near_memory);
        let usable: Vec<&Part> = self.parts.iter().filter(|part| part.shared > 0 && is_near_memory(part)).collect();
        let present_nodes: BTreeSet<usize> = self.parts_of(ties.present).filter_map(|part| part.node).collect();
        let rank = |parts: &[&Part]| rank(parts, resident, ties.pod, &present_nodes, search);
        let mut seeds: Vec<Vec<&Part>> = if search == HomeSearch::WiderWithRoom {
            vec![self.parts_of(ties.present).collect()]
        } else {
            usable.iter().map(|part| vec![*part]).collect()
        };
        seeds.sort_by_cached_key(|seed| rank(seed));
        let best = match seeds.iter().position(|seed| self.holds(seed, resident, search)) {
            Some(position) => seeds.swap_remove(position),
            None => {
                let widened = seeds
                    .into_iter()
                    .take(MOST_SEEDS)
                    .filter_map(|seed| self.widen(topology, seed, &usable, resident, search));
                widened.min_by_key(|parts| rank(parts))?
            }
        };
        Some(best.into_iter().map(|part| &part.cpus).collect())
    }

    /// Adds the nearest parts, and of those the emptiest, until they hold the resident.
    fn widen<'p>(
        &self,
        topology: &Topology,
        mut parts: Vec<&'p Part>,
        usable: &[&'p Part],
        resident: &Resident,
        search: HomeSearch,
    ) -> Option<Vec<&'p Part>> {
        let seed: CpuSet = parts.iter().map(|part| &part.cpus).collect();
        let from = parts.first()?.node;
        let room = |part: &Part| {
            let left = match search {
                HomeSearch::ByRequests => self.most_requested().saturating_sub(part.requested),
                _ => HAS_ROOM.saturating_sub(part.used),
            };
            left * part.shared as u64
        };
        let mut others: Vec<&Part> =
            usable.iter().copied().filter(|part| !part.cpus.intersects(&seed) && room(part) > 0).collect();
        others.sort_by_cached_key(|part| {
            let distance = from.zip(part.node).map_or(u32::MAX, |(from, to)| topology.distance(from, to));
            (distance, Reverse(room(part)))
        });
        for other in others {
            parts.push(other);
            if self.holds(&parts, resident, search) {
                return Some(parts);
            }
        }
        None
    }

    fn holds(&self, parts: &[&Part], resident: &Resident, search: HomeSearch) -> bool {
        let (requested, used) = highest_loads(parts, resident);
        let cpus: usize = parts.iter().map(|part| part.shared).sum();
        let has_room = search == HomeSearch::ByRequests || used <= HAS_ROOM;
        cpus >= resident.cpus && requested <= self.most_requested() && has_room
    }
}

fn rank(
    parts: &[&Part],
    resident: &Resident,
    pod: &CpuSet,
    present_nodes: &BTreeSet<usize>,
    search: HomeSearch,
) -> Rank {
    let nodes: BTreeSet<usize> = parts.iter().filter_map(|part| part.node).collect();
    let is_away_from = |cpus: &CpuSet| !parts.iter().any(|part| part.cpus.intersects(cpus));
    let (requested, used) = highest_loads(parts, resident);
    Rank {
        parts: parts.len(),
        nodes: nodes.len(),
        away_from_devices: is_away_from(&resident.near_devices),
        away_from_pod: is_away_from(pod),
        leaves_its_node: nodes.is_disjoint(present_nodes),
        load: if search == HomeSearch::ByRequests { requested } else { used },
    }
}

/// The highest requests and the highest use on any of `parts`, if the resident moved in.
fn highest_loads(parts: &[&Part], resident: &Resident) -> (u64, u64) {
    let cpus = parts.iter().map(|part| part.shared).sum();
    let with_cpus = || parts.iter().filter(|part| part.shared > 0);
    let requested = with_cpus().map(|part| part.requested).max().unwrap_or(0);
    let used = with_cpus().map(|part| part.used).max().unwrap_or(0);
    (requested + per_cpu(resident.request.0, cpus), used + per_cpu(resident.used_millis, cpus))
}
