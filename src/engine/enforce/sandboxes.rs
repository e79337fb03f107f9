//! A pod that turns out to run in a sandbox is confined by its own cgroup from then on, and not by its containers'.

use super::{Enforcer, Tracked};
use crate::engine::model::{CgroupPath, Change, Container, Isolation, Quota};
use crate::engine::node::Cgroups;

impl Enforcer {
    /// Undoes what was done to the container, and to its pause container, while it was taken for an ordinary one.
    pub fn release_from_own_cgroup(&mut self, container: &Container, cgroups: &mut dyn Cgroups) {
        // That may be where the sandbox is.
        if let Some(pause) = &container.pod.pause_cgroup {
            self.give_all_cpus(pause, cgroups);
        }
        let limit = container.resources.limit();
        if let Some(cgroup) = &container.cgroup
            && limit.micros.is_some()
            && matches!(cgroups.quota(cgroup), Some(Quota { micros: None, .. }))
        {
            let _ =
                cgroups.write(cgroup, &Change { id: container.id.clone(), cpus: None, mems: None, quota: Some(limit) });
        }
        if let Some(tracked) = self.containers.get_mut(&container.id) {
            let mut sandboxed = container.clone();
            sandboxed.pod.isolation = Isolation::Detected;
            *tracked = Tracked::new(&sandboxed, tracked.phase());
        }
    }

    /// A failure is harmless: the cgroup is missing, or its parent confines it.
    pub(super) fn give_all_cpus(&self, cgroup: &CgroupPath, cgroups: &mut dyn Cgroups) {
        let _ =
            cgroups.write(cgroup, &Change { id: "".into(), cpus: Some(self.machine.clone()), mems: None, quota: None });
    }
}
