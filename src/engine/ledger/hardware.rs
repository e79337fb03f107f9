//! How a grant stands to the container's devices, and what corepin could not know when it chose the grant.

use super::{Entry, Grant, Ledger, Reason, eligibility};
use crate::engine::model::policy::Numa;
use crate::engine::model::{Container, DeviceKind, MAX_SHARES};
use crate::engine::placement::Span;

impl Ledger {
    /// What a grant spans. One that follows its devices over several nodes is judged node by node.
    pub fn span(&self, grant: &Grant) -> Span {
        let mut span = self.pools.span(&grant.cpus);
        if grant.reasons.contains(&Reason::SpreadOverDevices) {
            let parts = self.topology().nodes.iter().filter_map(|node| (&node.cpus & &grant.cpus).non_empty());
            let fewest_caches: usize = parts.map(|part| self.pools.span(&part).fewest_caches).sum();
            // A cache can serve two nodes, and is then counted twice.
            span.fewest_caches = fewest_caches.min(span.caches);
            span.fewest_nodes = span.node_count;
        }
        span
    }

    /// Says so if some of a grant is not on its devices' nodes, though those could hold it all.
    pub(super) fn cpus_away_from_devices(&self, entry: &Entry, grant: &Grant) -> Option<String> {
        let near = self.allocator().cpus_near_devices(&entry.container)?;
        let away = (&grant.cpus - &near).non_empty()?;
        if away != grant.cpus && (&near & &self.grantable()).len() < grant.cpus.len() {
            return None;
        }
        let locality = &entry.container.locality;
        let kind = match locality.kind {
            Some(DeviceKind::Gpu) => " (GPU)",
            Some(DeviceKind::Network) => " (NIC)",
            Some(DeviceKind::Other) | None => "",
        };
        let (nodes, away, all) = (&locality.nodes, away.len(), grant.cpus.len());
        Some(format!(
            "the NUMA node of its devices had no room: {away} of its {all} CPUs are not on node {nodes}{kind}"
        ))
    }

    /// Says so if a grant reaches only some of its devices' nodes, though it is large enough for all.
    pub(super) fn devices_left_out(&self, entry: &Entry, grant: &Grant) -> Option<String> {
        let rules = eligibility::rules(&entry.container, &self.policy).placement;
        // A hard rule keeps a grant on few nodes on purpose.
        if !rules.follow_devices || rules.numa != Numa::BestEffort {
            return None;
        }
        let topology = self.topology();
        let wanted = topology.nodes_of(&topology.cpus_of(&entry.container.locality.common_nodes)).non_empty()?;
        let threads = topology.cores.iter().map(|core| core.len()).max().unwrap_or(1);
        let has = topology.nodes_of(&grant.cpus);
        if !has.intersects(&wanted) || grant.cpus.len() < wanted.len() * threads {
            return None;
        }
        let left_out = (&wanted - &has).non_empty()?;
        Some(format!("it has no CPUs on NUMA node {left_out}, where some of its devices are"))
    }

    /// What a pinned container's notice has to admit. Each remark begins with a semicolon.
    pub(super) fn caveats(&self, container: &Container) -> String {
        let mut caveats = String::new();
        if container.locality.by_index && self.allocator().cpus_near_devices(container).is_some() {
            caveats += "; its GPU indices were taken to be in PCI order, and the device plugin's \
                        DEVICE_ID_STRATEGY=uuid would make that certain";
        }
        if container.resources.shares == MAX_SHARES && container.resources.quota.is_none() {
            caveats += "; whether it asked for more than 256 CPUs is unknown, because CPU shares stop there and it \
                        has no CFS quota; set cpuCFSQuota: true in kubelet if it did";
        }
        caveats
    }
}
