//! What each NUMA node offers to DRA claims.

use std::collections::BTreeMap;

use crate::engine::ledger::{Ledger, Mode};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capacity {
    /// The CPUs that are free or in claims. The scheduler subtracts the claims itself, so they change nothing here.
    /// A node that can serve no claim is left out.
    pub cpus_by_node: BTreeMap<usize, usize>,
    /// A claim is rounded up to a multiple of this.
    pub step: usize,
}

pub(crate) fn capacity(ledger: &Ledger) -> Capacity {
    if ledger.mode() != Mode::Active {
        return Capacity::default();
    }
    let topology = ledger.pools.topology();
    let step = if ledger.policy().placement.smt.needs_whole_cores() { ledger.pools.layout().threads } else { 1 };
    let on_offer = &ledger.allocator().free_for_claims() | &ledger.claims.cpus();
    let nodes = topology.nodes_of(&topology.online).non_empty().unwrap_or_else(|| [0].into_iter().collect());
    let counts = nodes.iter().map(|node| (node, (&topology.cpus_of_node(node) & &on_offer).len()));
    Capacity { cpus_by_node: counts.filter(|(_, count)| *count >= step).collect(), step }
}
