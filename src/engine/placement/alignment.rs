//! How well aligned a given set of CPUs is. The ledger uses this to tell whether a set that it would like for some
//! other reason costs anything against the ranking's own choice.

use super::{Layout, Request};
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Smt;

/// Compared field by field, in the order of the ranking. Lower is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Alignment {
    expected_taken: usize,
    mixes_isolcpus: bool,
    away_from_devices: usize,
    device_nodes_left_out: usize,
    nodes: usize,
    memory_short: bool,
    distance: u32,
    /// 0 for the preferred kind of core, and the most for a mix.
    kind: usize,
    caches: usize,
    /// Negated when spreading.
    split_cores: isize,
}

impl Alignment {
    pub fn of(layout: &Layout, cpus: &CpuSet, request: &Request<'_>) -> Self {
        let topology = &layout.topology;
        let span = layout.span(cpus, request.grantable);
        let domains: Vec<usize> =
            (0..layout.domains.len()).filter(|&domain| layout.domains[domain].cpus.intersects(cpus)).collect();
        let near = topology.cpus_of(request.near_nodes);
        let only_kind = topology.kinds.iter().position(|kind| cpus.is_subset(kind));
        let kind = super::rank::kind_rank(only_kind, topology.kinds.len(), request.rules.core_kind);
        let split_cores = span.split_cores as isize;
        Self {
            expected_taken: (&(cpus - request.current) & request.expected).len(),
            mixes_isolcpus: cpus.intersects(&topology.isolated) && !cpus.is_subset(&topology.isolated),
            away_from_devices: if near.is_empty() { 0 } else { (cpus - &near).len() },
            device_nodes_left_out: (&request.devices.common_nodes - &span.nodes).len(),
            nodes: span.node_count,
            memory_short: !request.memory_room.by_domain(layout, request.memory).fits(&domains),
            distance: domains.iter().flat_map(|&a| domains.iter().map(move |&b| layout.distance(a, b))).sum(),
            kind,
            caches: span.caches,
            split_cores: if request.rules.smt == Smt::Spread { -split_cores } else { split_cores },
        }
    }
}
