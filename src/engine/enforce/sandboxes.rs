//! A pod that turns out to run in a sandbox is confined by its own cgroup from then on, and not by its containers'.

use super::{ContainerState, Enforcer};
use crate::engine::model::{CgroupPath, Change, Container, ContainerId, Isolation, Quota, Time};
use crate::engine::node::Cgroups;

impl Enforcer {
    /// Undoes what was done to the container, and to its pause container, while it was taken for an ordinary one.
    pub(super) fn release_from_own_cgroup(&mut self, container: &Container, now: Time, cgroups: &mut dyn Cgroups) {
        // The sandbox may be in the pause container's cgroup.
        if let Some(pause) = &container.pod.pause_cgroup {
            self.give_all_cpus(pause, cgroups);
        }
        let quota = container.resources.cfs_quota();
        if let Some(cgroup) = &container.cgroup
            && quota.micros.is_some()
            && matches!(cgroups.quota(cgroup), Some(Quota { micros: None, .. }))
        {
            let _ = cgroups.write(cgroup, &Change::of_quota(container.id.clone(), quota));
        }
        let Some(phase) = self.containers.get(&container.id).map(|state| state.phase) else { return };
        let mut sandboxed = container.clone();
        sandboxed.pod.isolation = Isolation::Detected;
        let state = ContainerState::new(&sandboxed, phase);
        let reading = self.read_values(&state, phase, cgroups);
        self.containers.insert(container.id.clone(), state);
        if let Some(reading) = reading {
            self.take_in_reading(&container.id, &reading, now);
        }
    }

    /// A failure is harmless: the cgroup is missing, or its parent confines it.
    pub(super) fn give_all_cpus(&self, cgroup: &CgroupPath, cgroups: &mut dyn Cgroups) {
        // On cgroup v2 nothing widens it when a CPU comes online, but it may list those that are offline.
        let cpus = if cgroups.can_fence() { &self.possible_cpus } else { &self.machine };
        let _ = cgroups.write(cgroup, &Change::of_cpus(ContainerId::default(), cpus.clone()));
    }
}
