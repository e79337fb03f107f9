//! The ways in which a container can be changed. Most can be by both; for some, one way is useless or does harm.

use crate::engine::model::{CgroupPath, Container, Isolation};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reach {
    WritesAndUpdates,
    /// It is in a virtual machine, which only the runtime can move.
    UpdatesOnly,
    /// It runs in its pod's cgroup, of which the runtime's updates and adjustments know nothing.
    PodCgroupOnly,
    /// A hook has opened devices for it that neither the runtime nor systemd knows of. If either applies the
    /// container's settings again, it closes them. So the files are written, and nobody is told.
    /// Only its own resize carries an update, since the runtime applies its settings then in any case.
    FilesOnly,
}

impl Reach {
    pub fn of(container: &Container) -> Self {
        match container.pod.isolation {
            Isolation::Kata => Self::UpdatesOnly,
            Isolation::Gvisor => Self::PodCgroupOnly,
            Isolation::None if container.has_hook_devices => Self::FilesOnly,
            Isolation::None => Self::WritesAndUpdates,
        }
    }

    pub fn takes_updates(self) -> bool {
        matches!(self, Self::WritesAndUpdates | Self::UpdatesOnly)
    }
}

/// The cgroup that confines the container's workload, if corepin can reach one.
pub fn workload_cgroup(container: &Container) -> Option<&CgroupPath> {
    match Reach::of(container) {
        Reach::UpdatesOnly => None,
        Reach::PodCgroupOnly => container.pod.cgroup.as_ref(),
        Reach::WritesAndUpdates | Reach::FilesOnly => container.cgroup.as_ref(),
    }
}
