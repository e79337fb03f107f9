//! What each NUMA node has left, for a topology-aware scheduler.

use crate::engine::ledger::Ledger;
use crate::engine::model::policy::Placement;
use crate::engine::model::{ORDINARY, memory_resource};

pub struct Zones {
    pub zones: Vec<Zone>,
    pub placement: Placement,
    /// The namespace and name of each pod that the figures account for.
    pub pods: Vec<(String, String)>,
}

/// One NUMA node.
pub struct Zone {
    pub id: usize,
    pub resources: Vec<Resource>,
    /// To each zone, in the order of `Zones::zones`.
    pub distances: Vec<u32>,
}

pub struct Resource {
    pub name: String,
    pub capacity: u64,
    pub allocatable: u64,
    pub available: u64,
}

pub(crate) fn zones(ledger: &Ledger) -> Zones {
    let topology = ledger.pools.topology();
    let (grantable, free) = (ledger.pools.grantable(), ledger.allocator().free());
    let mut zones = Vec::new();
    for (position, node) in topology.nodes.iter().enumerate() {
        let [capacity, allocatable, available] =
            [&node.cpus, &grantable, &free].map(|cpus| (cpus & &node.cpus).len() as u64);
        let mut resources = vec![Resource { name: "cpu".into(), capacity, allocatable, available }];
        if let Some(total) = node.memory_bytes {
            for page_bytes in [ORDINARY].into_iter().chain(node.hugepage_bytes.keys().copied()) {
                let allocatable = node.capacity(page_bytes).unwrap_or(0);
                let capacity = if page_bytes == ORDINARY { total } else { allocatable };
                let available = ledger.containers.memory_room().left(node, page_bytes);
                resources.push(Resource { name: memory_resource(page_bytes), capacity, allocatable, available });
            }
        }
        let distances = (0..topology.nodes.len()).map(|other| topology.distance(position, other)).collect();
        zones.push(Zone { id: node.id, resources, distances });
    }
    let pods = ledger.pods.iter().map(|pod| (pod.namespace.clone(), pod.name.clone())).collect();
    Zones { zones, placement: ledger.policy().placement, pods }
}
