//! The topology, indexed for placement.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::engine::model::{CpuSet, NodeSet, Topology};

#[derive(Debug)]
pub struct Layout {
    pub topology: Topology,
    pub(super) domains: Vec<Domain>,
    pub(super) cells: Vec<Cell>,
    pub(super) cores: Vec<Core>,
    pub(super) cache_count: usize,
    /// Threads in the largest core.
    pub threads: usize,
    /// Whether some cores have fewer threads than others.
    pub(super) uneven: bool,
    distances: Vec<u32>,
    /// Each CPU's position in `cores`.
    core_of: Vec<usize>,
}

/// The CPUs of one NUMA node, or those that belong to none.
#[derive(Debug)]
pub(super) struct Domain {
    /// Its position in `Topology::nodes`.
    pub node: Option<usize>,
    /// The position of the node that serves its memory: itself, or the nearest with normal memory.
    pub memory_node: Option<usize>,
    pub cpus: CpuSet,
    pub cells: Range<usize>,
    /// All domains, nearest first.
    pub nearest: Vec<usize>,
}

/// Cores that share a node, a cache and a kind. Caches can span nodes, so neither nests in the other.
#[derive(Debug)]
pub(super) struct Cell {
    pub domain: usize,
    pub cache: usize,
    pub kind: usize,
    pub cores: Range<usize>,
    pub size: usize,
}

#[derive(Debug)]
pub(super) struct Core {
    pub cpus: SmallVec<[usize; 4]>,
    pub cell: usize,
}

/// What a set of CPUs spans, beside the least that its size requires.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    pub nodes: NodeSet,
    pub node_count: usize,
    pub fewest_nodes: usize,
    pub caches: usize,
    pub fewest_caches: usize,
    pub sockets: usize,
    /// Cores of which the set holds only some threads.
    pub split_cores: usize,
}

/// How many CPUs of some set each node and each cache holds.
#[derive(Clone, Debug, Default)]
pub struct Capacity {
    by_node: Vec<usize>,
    by_cache: Vec<usize>,
}

impl Layout {
    pub fn new(topology: Topology) -> Self {
        let ceiling = topology.online.iter().last().map_or(0, |cpu| cpu + 1);
        // CPUs that no group names form one more group.
        let index = |groups: &mut dyn Iterator<Item = &CpuSet>, count: usize| {
            let mut group_of = vec![count; ceiling];
            for (position, group) in groups.enumerate() {
                group.iter().filter(|cpu| *cpu < ceiling).for_each(|cpu| group_of[cpu] = position);
            }
            group_of
        };
        let index_of = |groups: &[CpuSet]| index(&mut groups.iter(), groups.len());
        // Without cache information a package is the best guess at one.
        let caches = if topology.llcs.is_empty() { &topology.packages } else { &topology.llcs };
        let node_of = index(&mut topology.nodes.iter().map(|node| &node.cpus), topology.nodes.len());
        let (cache_of, kind_of, sibling_of) = (index_of(caches), index_of(&topology.kinds), index_of(&topology.cores));
        let package_of = index_of(&topology.packages);

        let mut cpus: Vec<usize> = topology.online.iter().collect();
        cpus.sort_by_key(|&cpu| (node_of[cpu], cache_of[cpu], kind_of[cpu], sibling_of[cpu]));
        let (mut domains, mut cells, mut cores) = (Vec::new(), Vec::new(), Vec::new());
        let mut core_of = vec![0; ceiling];
        for in_node in cpus.chunk_by(|&a, &b| node_of[a] == node_of[b]) {
            let first_cell = cells.len();
            for in_cell in in_node.chunk_by(|&a, &b| (cache_of[a], kind_of[a]) == (cache_of[b], kind_of[b])) {
                let first_core = cores.len();
                for siblings in in_cell.chunk_by(|&a, &b| sibling_of[a] == sibling_of[b]) {
                    siblings.iter().for_each(|&cpu| core_of[cpu] = cores.len());
                    cores.push(Core { cpus: siblings.into(), cell: cells.len() });
                }
                cells.push(Cell {
                    domain: domains.len(),
                    cache: cache_of[in_cell[0]],
                    kind: kind_of[in_cell[0]],
                    cores: first_core..cores.len(),
                    size: in_cell.len(),
                });
            }
            let node = Some(node_of[in_node[0]]).filter(|node| *node < topology.nodes.len());
            domains.push(Domain {
                node,
                memory_node: node.and_then(|node| nearest_memory(&topology, node)),
                cpus: in_node.iter().copied().collect(),
                cells: first_cell..cells.len(),
                nearest: Vec::new(),
            });
        }

        let package = |domain: &Domain| domain.cpus.first().map(|cpu| package_of[cpu]);
        let distance = |a: &Domain, b: &Domain| {
            let reported = a.node.zip(b.node).map_or(255, |(a, b)| topology.distance(a, b).min(255));
            // Where firmware reports equal distances, the same socket is still nearer.
            reported * 2 + u32::from(package(a) != package(b))
        };
        let distances: Vec<u32> = domains.iter().flat_map(|a| domains.iter().map(|b| distance(a, b))).collect();
        let count = domains.len();
        for (from, domain) in domains.iter_mut().enumerate() {
            domain.nearest = (0..count).collect();
            domain.nearest.sort_by_key(|&to| (to != from, distances[from * count + to], to.abs_diff(from)));
        }
        let threads = cores.iter().map(|core| core.cpus.len()).max().unwrap_or(1);
        Self {
            cache_count: caches.len() + 1,
            uneven: cores.iter().any(|core| core.cpus.len() != threads),
            threads,
            topology,
            domains,
            cells,
            cores,
            distances,
            core_of,
        }
    }

    pub(super) fn distance(&self, from: usize, to: usize) -> u32 {
        self.distances[from * self.domains.len() + to]
    }

    /// What `cpus` span, and the least that as many CPUs out of `grantable` could.
    pub fn span(&self, cpus: &CpuSet, grantable: &CpuSet) -> Span {
        self.span_within(cpus, &self.capacity(&(grantable | cpus)))
    }

    pub fn capacity(&self, cpus: &CpuSet) -> Capacity {
        let (by_node, by_cache) = self.counts(&(cpus & &self.topology.online));
        Capacity { by_node, by_cache }
    }

    /// As `span`, where `capacity` was taken of a set that includes `cpus`.
    pub fn span_within(&self, cpus: &CpuSet, capacity: &Capacity) -> Span {
        let cpus = cpus & &self.topology.online;
        let (by_node, by_cache) = self.counts(&cpus);
        let used = |counts: &[usize]| counts.iter().filter(|count| **count > 0).count();
        let mut split: Vec<usize> = cpus.iter().map(|cpu| self.core_of[cpu]).collect();
        split.retain(|&core| !self.cores[core].cpus.iter().all(|&cpu| cpus.contains(cpu)));
        split.sort_unstable();
        split.dedup();
        Span {
            nodes: self.topology.nodes_of(&cpus),
            node_count: used(&by_node),
            fewest_nodes: fewest(capacity.by_node.clone(), cpus.len()),
            caches: used(&by_cache),
            fewest_caches: fewest(capacity.by_cache.clone(), cpus.len()),
            sockets: self.topology.packages.iter().filter(|package| package.intersects(&cpus)).count(),
            split_cores: split.len(),
        }
    }

    /// How many of `cpus` each domain and each cache holds.
    pub(super) fn counts(&self, cpus: &CpuSet) -> (Vec<usize>, Vec<usize>) {
        let (mut by_node, mut by_cache) = (vec![0; self.domains.len()], vec![0; self.cache_count]);
        for core in cpus.iter().filter_map(|cpu| self.core_of.get(cpu)) {
            let cell = &self.cells[self.cores[*core].cell];
            by_node[cell.domain] += 1;
            by_cache[cell.cache] += 1;
        }
        (by_node, by_cache)
    }

    /// The CPUs of those cores that lie wholly in `cpus`.
    pub(super) fn whole_cores(&self, cpus: &CpuSet) -> CpuSet {
        let whole = self.cores.iter().filter(|core| core.cpus.iter().all(|&cpu| cpus.contains(cpu)));
        whole.flat_map(|core| core.cpus.iter().copied()).collect()
    }
}

/// How many of the largest `sizes` it takes to reach `need`.
pub(super) fn fewest(mut sizes: Vec<usize>, need: usize) -> usize {
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let mut total = 0;
    for (count, size) in sizes.iter().enumerate() {
        if total >= need {
            return count;
        }
        total += size;
    }
    sizes.len()
}

fn nearest_memory(topology: &Topology, from: usize) -> Option<usize> {
    if topology.nodes[from].has_memory == Some(true) { Some(from) } else { nearest_normal_memory(topology, from) }
}

/// The position of the nearest node whose memory is not only movable.
pub(super) fn nearest_normal_memory(topology: &Topology, from: usize) -> Option<usize> {
    let with_memory = (0..topology.nodes.len()).filter(|&node| topology.nodes[node].has_memory == Some(true));
    with_memory
        .min_by_key(|&to| (topology.nodes[to].has_only_movable_memory(), to != from, topology.distance(from, to)))
}
