//! The CPUs that containers have borrowed. They are written to the cgroups' files, and neither the runtime nor
//! systemd is told. If either rewrites a cgroup, the loan is lost until the cgroup is next read, which harms nobody.

use super::{ContainerState, Enforcer};
use crate::engine::model::{Change, CpuSet, Time};
use crate::engine::node::{CgroupError, Cgroups};

impl Enforcer {
    /// This comes before all else, and never waits for a reply.
    pub(super) fn recall_loans(&mut self, cgroups: &mut dyn Cgroups) {
        for container in self.containers.values_mut() {
            if let Some((own, borrowed)) = container.cgroup.due_recall(container.target.as_ref()) {
                write(container, own, borrowed, cgroups);
            }
        }
    }

    pub(super) fn extend_loans(&mut self, now: Time, cgroups: &mut dyn Cgroups) {
        // What the runtime or systemd has yet to write would undo a loan.
        if self.runtime_is_busy(now) || cgroups.has_pending_writes() {
            return;
        }
        for container in self.containers.values_mut() {
            if let Some((own, borrowed)) = container.due_loan(&self.machine) {
                write(container, own, borrowed, cgroups);
            }
        }
    }

    /// Whether a pass would have a loan to write, although no target has changed.
    pub fn has_due_loans(&self) -> bool {
        self.containers.values().any(|container| container.due_loan(&self.machine).is_some())
    }
}

fn write(container: &mut ContainerState, own: CpuSet, borrowed: CpuSet, cgroups: &mut dyn Cgroups) {
    let Some(path) = container.path.as_ref() else { return };
    let change = Change::of_cpus(container.id.clone(), &own | &borrowed);
    match cgroups.write_files(path, &change) {
        Ok(()) | Err(CgroupError::Missing) => container.cgroup.wrote_loan(own, borrowed),
        Err(CgroupError::Failed(why)) => {
            container.cgroup.values.cpus = None;
            container.write_failed(&change, why);
        }
    }
}
