//! How much of each NUMA node's memory and huge pages pinned containers have claimed.

use std::collections::BTreeMap;

use super::layout::{Layout, nearest_normal_memory};
use crate::engine::model::{CpuSet, MemoryNeed, Node, NodeSet};

/// The part of a need that is counted against one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    pub node: usize,
    pub need: MemoryNeed,
}

/// Bytes claimed, by node id and page size.
#[derive(Clone, Debug, Default)]
pub struct MemoryRoom(BTreeMap<(usize, u64), u128>);

pub(super) struct DomainRoom {
    /// For each need, its bytes and what each domain has left.
    needs: Vec<(u64, Vec<u64>)>,
    /// By domain. One without memory uses another's.
    memory_nodes: Vec<Option<usize>>,
}

impl DomainRoom {
    pub fn fits(&self, domains: &[usize]) -> bool {
        let has_the_same_memory = |one: usize, other: usize| self.memory_nodes[one] == self.memory_nodes[other];
        self.needs.iter().all(|(bytes, left)| {
            let mut sum: u64 = 0;
            for (position, &domain) in domains.iter().enumerate() {
                if !domains[..position].iter().any(|&earlier| has_the_same_memory(earlier, domain)) {
                    sum = sum.saturating_add(left[domain]);
                }
            }
            sum >= *bytes
        })
    }
}

impl MemoryRoom {
    pub fn claim(&mut self, charges: &[Charge]) {
        for charge in charges {
            *self.0.entry((charge.node, charge.need.page_bytes)).or_default() += u128::from(charge.need.bytes);
        }
    }

    /// Undoes an earlier `claim`.
    pub fn release(&mut self, charges: &[Charge]) {
        for charge in charges {
            if let Some(claimed) = self.0.get_mut(&(charge.node, charge.need.page_bytes)) {
                *claimed = claimed.saturating_sub(u128::from(charge.need.bytes));
            }
        }
    }

    /// A node of unknown size has room for anything.
    pub fn left(&self, node: &Node, page_bytes: u64) -> u64 {
        if node.memory_bytes.is_none() {
            return u64::MAX;
        }
        let size = node.capacity(page_bytes).unwrap_or(0);
        let claimed = self.0.get(&(node.id, page_bytes)).copied().unwrap_or(0);
        size.saturating_sub(u64::try_from(claimed).unwrap_or(u64::MAX))
    }

    pub(super) fn by_domain(&self, layout: &Layout, needs: &[MemoryNeed]) -> DomainRoom {
        let left = |need: &MemoryNeed| {
            let of = |node: usize| self.left(&layout.topology.nodes[node], need.page_bytes);
            layout.domains.iter().map(|domain| domain.memory_node.map_or(u64::MAX, of)).collect()
        };
        DomainRoom {
            needs: needs.iter().map(|need| (need.bytes, left(need))).collect(),
            memory_nodes: layout.domains.iter().map(|domain| domain.memory_node).collect(),
        }
    }

    /// Counts `needs` against the nodes of `cpus`, and what does not fit there against the nearest others.
    /// Returns the charges and the nodes to bind to, all of which have memory.
    pub fn charge(&self, layout: &Layout, cpus: &CpuSet, needs: &[MemoryNeed]) -> (Vec<Charge>, NodeSet) {
        let topology = &layout.topology;
        let touched = layout.domains.iter().filter(|domain| domain.cpus.intersects(cpus));
        let local: NodeSet = touched.filter_map(|domain| domain.memory_node).collect();
        let mut order: Vec<usize> = (0..topology.nodes.len()).collect();
        order.retain(|&node| !local.is_empty() && topology.nodes[node].has_memory == Some(true));
        order.sort_by_cached_key(|&to| {
            // At equal distance, memory beside CPUs goes before persistent and device memory.
            let distance = local.iter().map(|from| topology.distance(from, to)).min();
            (!local.contains(to), distance, topology.nodes[to].cpus.is_empty())
        });

        let mut charges = Vec::new();
        let mut nodes: NodeSet = local.iter().map(|node| topology.nodes[node].id).collect();
        for need in needs {
            let mut left: Vec<u64> = order.iter().map(|&n| self.left(&topology.nodes[n], need.page_bytes)).collect();
            let mut rest = need.bytes;
            let even = need.bytes.div_ceil(local.len().max(1) as u64);
            let even_shares = (0..local.len()).map(|position| (position, even));
            for (position, most) in even_shares.chain((0..order.len()).map(|position| (position, u64::MAX))) {
                let bytes = rest.min(most).min(left[position]);
                if bytes > 0 {
                    let node = topology.nodes[order[position]].id;
                    charges.push(Charge { node, need: MemoryNeed { bytes, ..*need } });
                    nodes.insert(node);
                    left[position] -= bytes;
                    rest -= bytes;
                }
            }
            if rest > 0 && !local.is_empty() {
                // Nothing holds it all, and a binding that is too tight kills the container.
                nodes = topology.memory_nodes();
            }
        }
        let only_movable =
            topology.nodes.iter().filter(|node| nodes.contains(node.id)).all(Node::has_only_movable_memory);
        if only_movable && let Some(normal) = local.first().and_then(|node| nearest_normal_memory(topology, node)) {
            nodes.insert(topology.nodes[normal].id);
        }
        (charges, nodes)
    }
}
