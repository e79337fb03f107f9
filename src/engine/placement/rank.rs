//! The ranking. A candidate is a set of nodes, a kind of core and some caches; the lowest `Rank` wins.

use std::cmp::Reverse;
use std::ops::{Add, Sub};

use super::layout::Layout;
use super::{Request, cores, nodes};
use crate::engine::model::CpuSet;
use crate::engine::model::policy::{CoreKind, NodeOrder, Smt};

/// How many of a candidate's caches are each compared against all the unchosen ones.
const CACHE_SWAPS: usize = 4;

/// Compared field by field. The number of nodes is absent because only the smallest sets are ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    memory_short: bool,
    distance: u32,
    /// 0 for the preferred kind of core, and the most for a mix.
    kind: usize,
    caches: usize,
    /// CPUs that cannot come from whole cores (when spreading: from cores of their own).
    off_core: usize,
    /// CPUs that are not the pod's own parked ones.
    not_preferred: usize,
    /// CPUs that other containers expect to grow onto.
    growth_taken: usize,
    /// How many of the CPUs that the rest of its pod may ask for would not fit on the nodes.
    pod_overflow: usize,
    away_from_pod: bool,
    /// Nodes with an accelerator, whose CPUs are left to the containers that have one.
    accelerator_nodes: usize,
    /// Free CPUs left on the nodes; negated to balance.
    node_leftover: isize,
    fit: Fit,
    lowest_cell: usize,
}

/// What a choice of caches leaves for later requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    untouched_caches_used: usize,
    breaks_a_core: bool,
    cache_leftover: usize,
}

/// Counts of the CPUs on offer in a cell, a cache, or several caches.
#[derive(Clone, Copy, Debug, Default)]
struct Stock {
    free: usize,
    /// Those in cores that are wholly on offer.
    whole: usize,
    /// Cores with any on offer.
    cores: usize,
    kept: usize,
    preferred: usize,
    growth: usize,
    /// Those of `whole` in cores with a growth CPU.
    whole_growth: usize,
    /// Cells that are wholly on offer.
    untouched: usize,
}

impl Stock {
    fn zip(self, other: Self, op: fn(usize, usize) -> usize) -> Self {
        Self {
            free: op(self.free, other.free),
            whole: op(self.whole, other.whole),
            cores: op(self.cores, other.cores),
            kept: op(self.kept, other.kept),
            preferred: op(self.preferred, other.preferred),
            growth: op(self.growth, other.growth),
            whole_growth: op(self.whole_growth, other.whole_growth),
            untouched: op(self.untouched, other.untouched),
        }
    }
}

impl Add for Stock {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, usize::add)
    }
}

impl Sub for Stock {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip(other, usize::sub)
    }
}

/// One cache's part of a candidate.
#[derive(Clone, Copy)]
struct Cache {
    id: usize,
    first_cell: usize,
    stock: Stock,
}

/// A search for `count` CPUs out of `pool`, among them all of `keep`.
pub(super) struct Search<'a> {
    layout: &'a Layout,
    request: &'a Request<'a>,
    pool: &'a CpuSet,
    keep: &'a CpuSet,
    count: usize,
    stock: Vec<Stock>,
    /// CPUs on offer in each domain.
    pub room: Vec<usize>,
}

impl<'a> Search<'a> {
    pub fn new(layout: &'a Layout, request: &'a Request<'a>, pool: &'a CpuSet, keep: &'a CpuSet, count: usize) -> Self {
        let mut room = vec![0; layout.domains.len()];
        let marked = !(keep.is_empty() && request.preferred.is_empty() && request.growth.is_empty());
        let stock = layout.cells.iter().map(|cell| {
            let mut stock = Stock::default();
            for core in &layout.cores[cell.cores.clone()] {
                let offered = || core.cpus.iter().filter(|&&cpu| pool.contains(cpu));
                let free = offered().count();
                stock.free += free;
                stock.whole += if free == core.cpus.len() { free } else { 0 };
                stock.cores += usize::from(free > 0);
                if marked && free > 0 {
                    stock.kept += offered().filter(|&&cpu| keep.contains(cpu)).count();
                    stock.preferred += offered().filter(|&&cpu| request.preferred.contains(cpu)).count();
                    let growth = offered().filter(|&&cpu| request.growth.contains(cpu)).count();
                    stock.growth += growth;
                    stock.whole_growth += if growth > 0 && free == core.cpus.len() { free } else { 0 };
                }
            }
            stock.untouched = usize::from(stock.free == cell.size);
            room[cell.domain] += stock.free;
            stock
        });
        Self { layout, request, pool, keep, count, stock: stock.collect(), room }
    }

    /// The best CPUs. `room` is this search's own, or a smaller one that caps each node's share.
    pub fn best(&self, room: &[usize]) -> Option<CpuSet> {
        let layout = self.layout;
        let holds_kept = |domain: &usize| layout.domains[*domain].cells.clone().any(|cell| self.stock[cell].kept > 0);
        let forced: Vec<usize> = (0..room.len()).filter(holds_kept).collect();
        let memory = self.request.memory_room.by_domain(layout, self.request.memory);
        let kind_count = layout.topology.kinds.len();
        // With cores of unequal size, counts alone do not show that whole cores add up to the request.
        let try_first = self.request.rules.smt.needs_whole_cores() && layout.uneven;
        let mut caches = Vec::new();
        let mut slots = vec![usize::MAX; layout.cache_count];
        let mut best: Option<(Rank, Vec<usize>)> = None;

        nodes::smallest_sets(layout, room, &forced, self.count, &mut |set| {
            let memory_short = !memory.fits(set);
            let distance = set.iter().map(|&a| set.iter().map(|&b| layout.distance(a, b)).sum::<u32>()).sum::<u32>()
                - set.iter().map(|&a| layout.distance(a, a)).sum::<u32>();
            if best.as_ref().is_some_and(|(rank, _)| (rank.memory_short, rank.distance) < (memory_short, distance)) {
                return;
            }
            let node_free = set.iter().map(|&domain| self.room[domain]).sum::<usize>();
            let pod = self.request.pod;
            let pod_overflow = self.count.saturating_add(pod.to_come).saturating_sub(node_free);
            let away_from_pod = !set.iter().any(|&domain| layout.domains[domain].cpus.intersects(pod.cpus));
            let accelerator_nodes = self.accelerators_in_the_way(set);
            let node_free = node_free as isize;
            for kind in (0..kind_count).map(Some).chain([None]) {
                let cells = || {
                    let all = set.iter().flat_map(|&domain| layout.domains[domain].cells.clone());
                    all.filter(move |&cell| kind.is_none_or(|kind| layout.cells[cell].kind == kind))
                };
                self.gather(cells(), &mut caches, &mut slots);
                let Some(stock) = self.choose_caches(&mut caches) else { continue };
                let (off_core, not_preferred, growth_taken, fit) = self.judge(stock);
                let rank = Rank {
                    memory_short,
                    distance,
                    kind: kind_rank(kind, self.layout.topology.kinds.len(), self.request.rules.core_kind),
                    caches: caches.len(),
                    off_core,
                    not_preferred,
                    growth_taken,
                    pod_overflow,
                    away_from_pod,
                    accelerator_nodes,
                    node_leftover: if self.request.rules.node_order == NodeOrder::Pack {
                        node_free
                    } else {
                        -node_free
                    },
                    fit,
                    lowest_cell: caches.iter().map(|cache| cache.first_cell).min().unwrap_or(0),
                };
                if best.as_ref().is_none_or(|(best, _)| rank < *best) {
                    caches.iter().for_each(|cache| slots[cache.id] = 0);
                    let chosen: Vec<usize> = cells().filter(|&cell| slots[layout.cells[cell].cache] == 0).collect();
                    caches.iter().for_each(|cache| slots[cache.id] = usize::MAX);
                    if !try_first || self.pick(chosen.clone()).is_some() {
                        best = Some((rank, chosen));
                    }
                }
            }
        });
        self.pick(best?.1)
    }

    fn accelerators_in_the_way(&self, domains: &[usize]) -> usize {
        if !self.request.rules.follow_devices || !self.request.devices.nodes.is_empty() {
            return 0;
        }
        let nodes = domains.iter().filter_map(|&domain| self.layout.domains[domain].node);
        nodes.filter(|&node| self.layout.topology.nodes[node].has_accelerator).count()
    }

    fn pick(&self, mut cells: Vec<usize>) -> Option<CpuSet> {
        // A grant grows where it is. Otherwise, emptying the fuller caches first leaves the rest in one piece.
        cells.sort_by_cached_key(|&cell| {
            let on_own_node = self.layout.domains[self.layout.cells[cell].domain].cpus.intersects(self.keep);
            (self.stock[cell].kept == 0, !on_own_node, self.stock[cell].free, cell)
        });
        cores::pick(self.layout, &cells, self.pool, self.keep, self.count, self.request)
    }

    /// Adds up `cells` by cache. `slots` is scratch space, all `usize::MAX` before and after.
    fn gather(&self, cells: impl Iterator<Item = usize>, caches: &mut Vec<Cache>, slots: &mut [usize]) {
        caches.clear();
        for cell in cells.filter(|&cell| self.stock[cell].free > 0) {
            let (id, stock) = (self.layout.cells[cell].cache, self.stock[cell]);
            match caches.get_mut(slots[id]) {
                Some(cache) => cache.stock = cache.stock + stock,
                None => {
                    slots[id] = caches.len();
                    caches.push(Cache { id, first_cell: cell, stock });
                }
            }
        }
        caches.iter().for_each(|cache| slots[cache.id] = usize::MAX);
    }

    /// Cuts `caches` down to the fewest that hold the request, and of those to a well-fitting choice.
    fn choose_caches(&self, caches: &mut Vec<Cache>) -> Option<Stock> {
        caches.sort_unstable_by_key(|cache| (cache.stock.kept == 0, Reverse(cache.stock.free), cache.first_cell));
        let forced = caches.iter().take_while(|cache| cache.stock.kept > 0).count();
        let (mut total, mut taken) = (Stock::default(), 0);
        while total.free < self.count || taken < forced {
            total = total + caches.get(taken)?.stock;
            taken += 1;
        }
        if total.kept < self.keep.len() {
            return None;
        }
        for position in (forced..taken).take(CACHE_SWAPS) {
            let rest = total - caches[position].stock;
            let fitting = [position].into_iter().chain(taken..caches.len());
            let fitting = fitting.filter(|&other| rest.free + caches[other].stock.free >= self.count);
            let best =
                fitting.min_by_key(|&other| (self.judge(rest + caches[other].stock), caches[other].first_cell))?;
            caches.swap(position, best);
            total = rest + caches[position].stock;
        }
        caches.truncate(taken);
        Some(total)
    }

    /// The parts of the rank that depend on which caches are chosen.
    fn judge(&self, stock: Stock) -> (usize, usize, usize, Fit) {
        let odd = self.count % self.layout.threads;
        let off_core = match self.request.rules.smt {
            Smt::Spread => self.count.saturating_sub(stock.cores),
            _ => (self.count - odd).saturating_sub(stock.whole),
        };
        let fit = Fit {
            untouched_caches_used: stock.untouched,
            breaks_a_core: stock.free - stock.whole < odd,
            cache_leftover: stock.free - self.count,
        };
        // Whole cores are taken first, so stray threads that are not growth do not help with those.
        let from_whole_cores = (self.count - odd).min(stock.whole);
        let growth_in_whole_cores = from_whole_cores.saturating_sub(stock.whole - stock.whole_growth);
        let growth_taken = self.count.saturating_sub(stock.free - stock.growth).max(growth_in_whole_cores);
        (off_core, self.count.saturating_sub(stock.preferred), growth_taken, fit)
    }
}

/// Lower is better. `kind` is a position in the machine's kinds of core, or `None` for CPUs of several kinds.
pub(super) fn kind_rank(kind: Option<usize>, kinds: usize, wanted: CoreKind) -> usize {
    match (kind, wanted) {
        (None, _) => kinds,
        (Some(kind), CoreKind::Performance) => kind,
        (Some(kind), CoreKind::Efficiency) => kinds - 1 - kind,
        (Some(_), CoreKind::Any) => 0,
    }
}
