//! Reads what is about the machine and not about containers: the pods' cpuset, huge pages and accelerators.

use super::Observed;
use crate::engine::model::policy::Partitions;
use crate::engine::model::{CgroupPath, Container, PodsCpuset, Topology};
use crate::engine::recovery::Survey;
use crate::engine::{Cgroups, Devices, Engine, Event, Input};

impl Engine {
    /// The new topology, after CPU hotplug or a change in the huge pages or accelerators.
    pub(super) fn observe_topology(&self, observed: &Observed, devices: &dyn Devices) -> Option<Topology> {
        let may_place = match &observed.input {
            Input::Hotplug(topology) => return Some(topology.clone()),
            Input::Event(Event::Create(container) | Event::Resize(container, _)) => container.may_be_pinned(),
            _ => observed.survey.is_some(),
        };
        if !may_place && !observed.is_audit {
            return None;
        }
        // Huge pages are often allocated after boot, and no event says so. This reads one number for each pool.
        let known = self.decider.ledger.pools.topology();
        let mut changed: Option<Topology> = None;
        let accelerators = if known.nodes.len() > 1 { devices.accelerator_nodes() } else { None };
        for (position, node) in known.nodes.iter().enumerate() {
            if accelerators.as_ref().is_some_and(|nodes| nodes.contains(node.id) != node.has_accelerator) {
                changed.get_or_insert_with(|| known.clone()).nodes[position].has_accelerator = !node.has_accelerator;
            }
            if let Some(pages) = devices.hugepage_bytes(node.id).filter(|pages| *pages != node.hugepage_bytes) {
                changed.get_or_insert_with(|| known.clone()).nodes[position].hugepage_bytes = pages;
            }
        }
        changed
    }

    /// `None` while the pods' root cgroup is not known.
    pub(super) fn observe_pods_cpuset(&self, observed: &Observed, cgroups: &dyn Cgroups) -> Option<PodsCpuset> {
        let mut cpuset = cgroups.pods_cpuset(observed.pods_root.as_ref()?);
        let ledger = &self.decider.ledger;
        // Right after a restart the ledger is still empty, and only the survey knows the containers.
        let surveyed = observed.survey.iter().flat_map(Survey::containers);
        let containers: Vec<&Container> =
            ledger.containers.iter().map(|entry| &entry.container).chain(surveyed).collect();
        let makes_partitions = ledger.policy().partitions != Partitions::None || self.enforcer.may_have_partitions();
        let is_own = |cgroup: &CgroupPath| {
            if let Some(container) = containers.iter().find(|container| container.cgroup.as_ref() == Some(cgroup)) {
                // CRI-O can make a partition of a pinned container too. Its CPUs are still that container's grant.
                return container.may_be_pinned() && (makes_partitions || container.resources.whole_cpus().is_some());
            }
            // One that an exited container has left behind is about to be removed.
            let is_in_a_pod = cgroup.parent().is_some_and(|parent| parent.pod_class().is_some());
            makes_partitions && is_in_a_pod && cgroups.is_populated(cgroup) == Some(false)
        };
        let (own, of_others): (Vec<_>, _) = cpuset.partitions.into_iter().partition(|(cgroup, _)| is_own(cgroup));
        cpuset.in_own_partitions = own.iter().map(|(_, cpus)| cpus).collect();
        cpuset.partitions = of_others;
        Some(cpuset)
    }
}
