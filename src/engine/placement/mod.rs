//! Chooses CPUs for one request. Pure: the same request on the same layout gets the same answer.
//!
//! What outranks the shape of a grant (hard rules, CPUs that others expect, devices) narrows the
//! pool here. Within a pool, `rank` decides.

mod alignment;
mod cores;
mod devices;
mod layout;
mod memory;
mod nodes;
mod rank;
mod shortage;
#[cfg(test)]
mod tests;

pub use alignment::Alignment;
pub use layout::{Capacity, Layout, Span};
pub use memory::{Charge, MemoryRoom};
use rank::Search;
pub use shortage::{Obstacle, Shortage};

use crate::engine::model::policy::{Isolcpus, Numa, Placement};
use crate::engine::model::{CpuSet, Locality, MemoryNeed, NodeSet};

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub count: usize,
    pub rules: Placement,
    /// CPUs that nobody holds.
    pub free: &'a CpuSet,
    /// CPUs that would be free on an empty machine.
    pub grantable: &'a CpuSet,
    /// What the container has now. The answer is a superset or a subset of it, unless it leaves isolcpus behind.
    pub current: &'a CpuSet,
    /// Free CPUs that other containers expect to get. They are taken only if nothing else meets the request.
    pub expected: &'a CpuSet,
    /// Free CPUs that win a tie.
    pub preferred: &'a CpuSet,
    /// Free CPUs that lose a tie, because other containers expect to grow onto them.
    pub growth: &'a CpuSet,
    pub pod: RestOfPod<'a>,
    /// Nodes that the answer must stay on, unless empty.
    pub bound_nodes: &'a NodeSet,
    /// Nodes that the answer should be on, unless empty.
    pub near_nodes: &'a NodeSet,
    /// If they are on several nodes, the answer follows them in proportion.
    pub devices: &'a Locality,
    pub memory: &'a [MemoryNeed],
    pub memory_room: &'a MemoryRoom,
}

/// The other containers of the request's pod.
#[derive(Clone, Copy)]
pub struct RestOfPod<'a> {
    /// The CPUs that they have.
    pub cpus: &'a CpuSet,
    /// How many more they may come to ask for.
    pub to_come: usize,
}

pub fn place(layout: &Layout, request: &Request<'_>) -> Result<CpuSet, Shortage> {
    // The kernel balances no load between isolcpus. A container that grows leaves them unless it has asked for them.
    let isolated = &layout.topology.isolated;
    let grows = request.count > request.current.len();
    if grows && request.current.intersects(isolated) && request.rules.isolcpus != Isolcpus::Prefer {
        let (free, current) = (request.free - isolated, request.current - isolated);
        if let Ok(cpus) = place_around_current(layout, &Request { free: &free, current: &current, ..*request }) {
            return Ok(cpus);
        }
    }
    place_around_current(layout, request)
}

fn place_around_current(layout: &Layout, request: &Request<'_>) -> Result<CpuSet, Shortage> {
    let topology = &layout.topology;
    let none = CpuSet::new();
    let (offered, keep) = match request.count < request.current.len() {
        true => (request.current.clone(), &none),
        false => (request.free | request.current, request.current),
    };
    let usable = match request.rules.isolcpus {
        Isolcpus::Never => &(&offered - &topology.isolated) | request.current,
        _ => offered,
    };
    let refuse = |obstacle| {
        let (counts, _) = layout.counts(&(request.free & &(&usable | request.current)));
        let ids = layout.domains.iter().map(|domain| domain.node.map(|node| topology.nodes[node].id));
        Shortage { wanted: request.count, free: ids.zip(counts).collect(), obstacle }
    };

    let mut pool = usable.clone();
    let mut narrow = |to: Option<CpuSet>, obstacle: &dyn Fn() -> Obstacle| {
        if let Some(to) = to {
            pool = &(&pool & &to) | keep;
        }
        if pool.len() < request.count { Err(refuse(obstacle())) } else { Ok(()) }
    };
    narrow(None, &|| Obstacle::TooFewCpus)?;
    // Nodes with memory only say nothing about CPUs.
    narrow(topology.cpus_of(request.bound_nodes).non_empty(), &|| Obstacle::Nodes(request.bound_nodes.clone()))?;
    let by_devices = cpus_by_devices_rule(layout, request, keep);
    let on_device_nodes = || Obstacle::DeviceNodes(request.devices.nodes.clone());
    // Only a request that those nodes could never hold may go beyond them.
    let holds_it =
        |cpus: &CpuSet| request.rules.numa == Numa::SingleNode || (cpus & request.grantable).len() >= request.count;
    narrow(by_devices.clone().filter(holds_it), &on_device_nodes)?;
    let whole_cores = request.rules.smt.needs_whole_cores();
    let in_whole_cores = || Obstacle::WholeCores { threads: layout.threads };
    narrow(whole_cores.then(|| layout.whole_cores(&usable)), &in_whole_cores)?;
    if whole_cores && !layout.uneven && !request.count.is_multiple_of(layout.threads) {
        return Err(refuse(in_whole_cores()));
    }

    let nodes_by_rule = match request.rules.numa {
        Numa::BestEffort => usize::MAX,
        Numa::Restricted => nodes_on_empty_machine(layout, request, keep),
        Numa::SingleNode => 1,
    };
    // Shrinking never spreads a grant further, so the rule has nothing to refuse.
    let most_nodes = if request.count < request.current.len() { usize::MAX } else { nodes_by_rule };
    let near = topology.cpus_of(request.near_nodes);
    let mut too_spread = false;
    for pool in pools(layout, request, &pool, keep) {
        let mixes_isolcpus = pool.intersects(&topology.isolated) && !pool.is_subset(&topology.isolated);
        if mixes_isolcpus && too_spread && request.rules.numa == Numa::Restricted {
            // The request has been found to need more nodes than on an empty machine. Mixing in isolcpus, on which
            // the kernel does not balance load, would only hide that.
            break;
        }
        if let Some(cpus) = devices::follow(layout, request, &pool, keep, nodes_by_rule.max(1)) {
            return Ok(cpus);
        }
        let nearby = &(&pool & &near) | keep;
        // On the near nodes alone, or all of them and the rest close by, or anywhere.
        let close = match nearby.len() {
            _ if near.is_empty() => None,
            size if size >= request.count => Some((&nearby, keep)),
            _ => Some((&pool, &nearby)),
        };
        for (pool, keep) in close.into_iter().chain([(&pool, keep)]) {
            match within(layout, request, pool, keep, most_nodes) {
                Some(cpus) if by_devices.as_ref().is_some_and(|near| !near.intersects(&cpus)) => too_spread = true,
                Some(cpus) if spread(layout, &cpus) <= most_nodes => return Ok(cpus),
                Some(_) => too_spread = true,
                None => {}
            }
        }
    }
    Err(refuse(if too_spread { Obstacle::Numa { most_nodes } } else { in_whole_cores() }))
}

/// As in kubelet, a hard `numa` rule covers the devices too. Returns the CPUs of their nodes if it applies.
fn cpus_by_devices_rule(layout: &Layout, request: &Request<'_>, keep: &CpuSet) -> Option<CpuSet> {
    let cpus = layout.topology.cpus_of(&request.devices.nodes).non_empty()?;
    // A container that is elsewhere already cannot be brought there by a resize.
    let can_be_there = request.current.is_empty() || keep.intersects(&cpus);
    (request.rules.numa != Numa::BestEffort && can_be_there).then_some(cpus)
}

/// How many nodes the request would get on an empty machine, where isolcpus are mixed in only if they have to be.
fn nodes_on_empty_machine(layout: &Layout, request: &Request<'_>, keep: &CpuSet) -> usize {
    let isolated = &layout.topology.isolated;
    let mut all = request.grantable | keep;
    if request.rules.isolcpus == Isolcpus::Never {
        all = &(&all - isolated) | keep;
    }
    let fewest = |pool: &CpuSet| layout::fewest(layout.counts(pool).0, request.count);
    let unmixed = [&all - isolated, &all & isolated];
    let sufficient = unmixed.iter().filter(|pool| pool.len() >= request.count && keep.is_subset(pool));
    sufficient.map(fewest).min().unwrap_or_else(|| fewest(&all))
}

/// The pools to try in turn: ordinary and isolated CPUs apart before mixed, and without the expected ones first.
fn pools(layout: &Layout, request: &Request<'_>, all: &CpuSet, keep: &CpuSet) -> Vec<CpuSet> {
    let (ordinary, isolated) = (all - &layout.topology.isolated, all & &layout.topology.isolated);
    let unexpected = |pool: &CpuSet| pool - &(request.expected - request.current);
    let apart = if request.rules.isolcpus == Isolcpus::Prefer || request.count == 1 {
        [unexpected(&isolated), unexpected(&ordinary), isolated, ordinary]
    } else {
        [unexpected(&ordinary), ordinary, unexpected(&isolated), isolated]
    };
    let mut pools: Vec<CpuSet> = Vec::new();
    for pool in apart.into_iter().chain([unexpected(all), all.clone()]) {
        if pool.len() >= request.count && keep.is_subset(&pool) && !pools.contains(&pool) {
            pools.push(pool);
        }
    }
    pools
}

fn within(layout: &Layout, request: &Request<'_>, pool: &CpuSet, keep: &CpuSet, most_nodes: usize) -> Option<CpuSet> {
    let search = Search::new(layout, request, pool, keep, request.count);
    let packed = search.best(&search.room)?;
    if !request.rules.distribute {
        return Some(packed);
    }
    let fewest = spread(layout, &packed);
    if fewest <= 1 {
        return Some(packed);
    }
    let mut node_counts = fewest..=most_nodes.min(layout.domains.len());
    node_counts.find_map(|nodes| evenly(layout, request, pool, keep, &search, nodes)).or(Some(packed))
}

/// Splits the request over `nodes` nodes, whose shares differ by at most one CPU (or one core).
fn evenly(
    layout: &Layout,
    request: &Request<'_>,
    pool: &CpuSet,
    keep: &CpuSet,
    search: &Search<'_>,
    nodes: usize,
) -> Option<CpuSet> {
    let unit = if request.rules.smt.needs_whole_cores() { layout.threads } else { 1 };
    let (low, high) = (request.count / unit / nodes * unit, (request.count / unit).div_ceil(nodes) * unit);
    let capped: Vec<usize> = search.room.iter().map(|&room| if room < low { 0 } else { room.min(high) }).collect();
    let (used, _) = layout.counts(&search.best(&capped)?);
    // The search may leave a chosen node unused; top the set up with the nearest that have room.
    let seed = used.iter().position(|count| *count > 0)?;
    let mut chosen = layout.domains[seed].nearest.clone();
    chosen.retain(|&domain| capped[domain] > 0);
    chosen.sort_by_key(|&domain| used[domain] == 0);
    chosen.truncate(nodes);
    let (kept, _) = layout.counts(keep);
    chosen.sort_by_key(|&domain| (kept[domain] <= low, capped[domain] < high, domain));

    let mut extra = request.count - low * nodes;
    let mut cpus = CpuSet::new();
    for domain in chosen {
        let share = low + extra.min(high - low);
        extra -= share - low;
        let here = &layout.domains[domain].cpus;
        let (pool, keep) = (pool & here, keep & here);
        if keep.len() > share {
            return None;
        }
        let search = Search::new(layout, request, &pool, &keep, share);
        cpus |= &search.best(&search.room)?;
    }
    (cpus.len() == request.count && keep.is_subset(&cpus)).then_some(cpus)
}

fn spread(layout: &Layout, cpus: &CpuSet) -> usize {
    layout.domains.iter().filter(|domain| domain.cpus.intersects(cpus)).count()
}
