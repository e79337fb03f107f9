//! Splits a request over the NUMA nodes of the container's devices, in proportion to the devices on each.
//!
//! With three GPUs on node 0 and one on node 1, 16 CPUs become 12 and 4. What a node has no room for goes to the others.

use std::cmp::Reverse;

use super::rank::Search;
use super::{Layout, Request, spread, within};
use crate::engine::model::policy::Smt;
use crate::engine::model::{CpuSet, NodeSet};

/// One node's part of the request.
struct Share<'a> {
    /// In `Topology::nodes`.
    position: usize,
    node_cpus: &'a CpuSet,
    devices: usize,
    /// CPUs on offer there, kept ones included.
    room: usize,
    /// It starts at the CPUs that the container keeps there.
    count: usize,
}

/// `None` if the devices are not on several nodes, or if those nodes cannot hold the request.
pub(super) fn follow(
    layout: &Layout,
    request: &Request<'_>,
    pool: &CpuSet,
    keep: &CpuSet,
    most_nodes: usize,
) -> Option<CpuSet> {
    let locality = request.devices;
    if locality.nodes.len() < 2 {
        return None;
    }
    [&locality.common_nodes, &locality.nodes].into_iter().find_map(|nodes| {
        let shares = shares(layout, request, pool, keep, nodes);
        let cpus = if most_nodes == 1 || request.count < shares.len() {
            together(layout, request, pool, keep, shares, most_nodes)
        } else {
            in_proportion(layout, request, pool, keep, shares, most_nodes)
        };
        cpus.filter(|cpus| spread(layout, cpus) <= most_nodes)
    })
}

/// A share for each of `nodes` that has CPUs on offer.
fn shares<'a>(
    layout: &'a Layout,
    request: &Request<'_>,
    pool: &CpuSet,
    keep: &CpuSet,
    nodes: &NodeSet,
) -> Vec<Share<'a>> {
    let on_offer = layout
        .topology
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| nodes.contains(node.id) && node.cpus.intersects(pool));
    let shares = on_offer.map(|(position, node)| Share {
        position,
        node_cpus: &node.cpus,
        devices: request.devices.counts.get(&node.id).copied().unwrap_or(1),
        room: (pool & &node.cpus).len(),
        count: (keep & &node.cpus).len(),
    });
    shares.collect()
}

/// A request that cannot reach every node is not scattered. It goes to a node with the most devices that holds it.
fn together(
    layout: &Layout,
    request: &Request<'_>,
    pool: &CpuSet,
    keep: &CpuSet,
    mut shares: Vec<Share<'_>>,
    most_nodes: usize,
) -> Option<CpuSet> {
    shares.sort_by_key(|share| Reverse(share.devices));
    shares.chunk_by(|a, b| a.devices == b.devices).find_map(|equals| {
        let on_these: CpuSet = equals.iter().map(|share| share.node_cpus).collect();
        let cpus = within(layout, request, &(&(pool & &on_these) | keep), keep, most_nodes)?;
        (spread(layout, &cpus) == 1).then_some(cpus)
    })
}

fn in_proportion(
    layout: &Layout,
    request: &Request<'_>,
    pool: &CpuSet,
    keep: &CpuSet,
    mut shares: Vec<Share<'_>>,
    most_nodes: usize,
) -> Option<CpuSet> {
    if shares.len() > most_nodes {
        // The numa rule outranks devices, so some nodes go without.
        shares = nearest_together(layout, shares, most_nodes, request.count.div_ceil(most_nodes));
    }
    let step = match request.rules.smt {
        Smt::WholeCores | Smt::OneThread => layout.threads,
        // Cores are split only where a node would otherwise get nothing.
        Smt::Pack if request.count.div_ceil(layout.threads) >= shares.len() => layout.threads,
        Smt::Pack | Smt::Spread => 1,
    };
    apportion(&mut shares, request.count.checked_sub(keep.len())?, step)?;

    let mut cpus = keep.clone();
    for share in shares.iter().filter(|share| share.count > 0) {
        let (pool, keep) = (pool & share.node_cpus, keep & share.node_cpus);
        let search = Search::new(layout, request, &pool, &keep, share.count);
        cpus |= &search.best(&search.room)?;
    }
    Some(cpus)
}

/// Chooses `count` of the shares: those that have kept CPUs, room for `even_share` and the most devices, and of such
/// the ones that are nearest to one another.
fn nearest_together<'a>(
    layout: &Layout,
    mut shares: Vec<Share<'a>>,
    count: usize,
    even_share: usize,
) -> Vec<Share<'a>> {
    let merit = |share: &Share<'_>| (share.count == 0, share.room < even_share, Reverse(share.devices));
    let distance = |from: &Share<'_>, to: &Share<'_>| layout.topology.distance(from.position, to.position);
    let around = |seed: &Share<'_>| {
        let mut chosen: Vec<&Share<'_>> = shares.iter().collect();
        chosen.sort_by_key(|share| (merit(share), distance(seed, share), Reverse(share.room)));
        chosen.truncate(count);
        let spread: u64 = chosen.iter().flat_map(|a| chosen.iter().map(|b| u64::from(distance(a, b)))).sum();
        let room: usize = chosen.iter().map(|share| share.room).sum();
        (spread, Reverse(room), chosen.iter().map(|share| share.position).collect::<Vec<_>>())
    };
    let (_, _, positions) = shares.iter().map(around).min().unwrap_or_default();
    shares.retain(|share| positions.contains(&share.position));
    shares
}

/// Hands out `left` CPUs, `step` at a time, always to the node that has the fewest for each of its devices.
/// A grant that grows therefore ends in the same proportions as one that was created at that size.
fn apportion(shares: &mut [Share<'_>], mut left: usize, step: usize) -> Option<()> {
    while left > 0 {
        let neediest = shares.iter_mut().filter(|share| share.count < share.room).min_by(|a, b| {
            let by_cpus_per_device = (a.count * b.devices).cmp(&(b.count * a.devices));
            by_cpus_per_device.then(b.devices.cmp(&a.devices))
        })?;
        let to_next_step = step - neediest.count % step;
        let dealt = to_next_step.min(left).min(neediest.room - neediest.count);
        neediest.count += dealt;
        left -= dealt;
    }
    Some(())
}
