//! The part of step 1 that is about the machine and not about containers: the pods' cpusets and the huge pages.

use super::model::policy::Partitions;
use super::model::{CgroupPath, Container, CpuSet, Time, Topology};
use super::observe::Observed;
use super::recovery::Survey;
use super::{Cgroups, Devices, Engine, Event, Input};

impl Engine {
    /// The new topology, after CPU hotplug or a change in the huge pages or accelerators.
    pub(super) fn observe_topology(
        &self,
        input: &Input,
        observed: &Observed,
        devices: &dyn Devices,
    ) -> Option<Topology> {
        let may_place = match input {
            Input::Hotplug(topology) => return Some(topology.clone()),
            Input::Event(Event::Create(container) | Event::Resize(container, _)) => container.may_be_pinned(),
            _ => observed.survey.is_some(),
        };
        if !may_place && !observed.is_audit {
            return None;
        }
        // Huge pages are often allocated after boot, and no event says so. This reads one number for each pool.
        let known = self.ledger.topology();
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

    /// The cpuset of kubelet's system partition. It is read with the pods' own, and when a pod turns up in it.
    pub(super) fn observe_system_partition(
        &self,
        input: &Input,
        observed: &Observed,
        cgroups: &mut dyn Cgroups,
    ) -> Option<CpuSet> {
        let has_system_pod = matches!(input, Input::Event(Event::Create(new)) if new.pod.is_in_system_partition());
        if observed.pods_cpuset.is_none() && !has_system_pod {
            return None;
        }
        Some(cgroups.cpus(&self.pods_root.as_ref()?.system_partition()).unwrap_or_default())
    }

    /// The CPUs that pods can use.
    pub(super) fn observe_pods_cpuset(&mut self, now: Time, observed: &Observed, cgroups: &mut dyn Cgroups) -> CpuSet {
        let Some(root) = &self.pods_root else { return CpuSet::new() };
        let cpuset = cgroups.pods_cpuset(root);
        let online = &observed.topology.as_ref().unwrap_or(self.ledger.topology()).online;

        // Right after a restart the ledger is still empty, and only the survey knows the containers.
        let surveyed = observed.survey.iter().flat_map(Survey::containers);
        let containers: Vec<&Container> = self.ledger.entries().map(|entry| &entry.container).chain(surveyed).collect();
        let makes_partitions =
            self.ledger.policy().partitions != Partitions::None || self.enforcer.may_have_partitions();
        let is_own = |cgroup: &CgroupPath| {
            if let Some(container) = containers.iter().find(|container| container.cgroup.as_ref() == Some(cgroup)) {
                // CRI-O can make a partition of a pinned container too. Its CPUs are still that container's grant.
                return container.may_be_pinned() && (makes_partitions || container.resources.whole_cpus().is_some());
            }
            // One that an exited container has left behind is about to be removed.
            let is_in_a_pod = cgroup.parent().is_some_and(|parent| parent.pod_class().is_some());
            makes_partitions && is_in_a_pod && cgroups.is_populated(cgroup) == Some(false)
        };
        let usable = self.machine.update(now, online, &cpuset, is_own);
        if let Some(time) = self.machine.recheck_at() {
            self.audit_by(time);
        }
        usable
    }
}
