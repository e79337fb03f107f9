//! The ways in which a container can be changed. Most can be by both; for some, one way is useless or does harm.

use crate::engine::model::{CgroupPath, Change, Container, Isolation};
use crate::engine::node::{CgroupError, Cgroups};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MovedBy {
    WritesAndUpdates,
    /// It is in a virtual machine, which only the runtime can move.
    UpdatesOnly,
    /// It runs in its pod's cgroup, of which the runtime's updates and adjustments know nothing.
    PodCgroupOnly,
    /// It has unlisted devices, which the runtime or systemd would close. So the files are written, and nobody is told.
    /// Only its own resize carries an update, since the runtime applies its settings then in any case.
    FilesOnly,
}

impl MovedBy {
    pub fn of(container: &Container) -> Self {
        match container.pod.isolation {
            Isolation::Kata => Self::UpdatesOnly,
            Isolation::Gvisor | Isolation::Detected => Self::PodCgroupOnly,
            Isolation::None if container.has_unlisted_devices() => Self::FilesOnly,
            Isolation::None => Self::WritesAndUpdates,
        }
    }

    pub fn write(self, cgroup: &CgroupPath, change: &Change, cgroups: &mut dyn Cgroups) -> Result<(), CgroupError> {
        if self == Self::FilesOnly { cgroups.write_files(cgroup, change) } else { cgroups.write(cgroup, change) }
    }

    pub fn takes_updates(self) -> bool {
        matches!(self, Self::WritesAndUpdates | Self::UpdatesOnly)
    }
}

/// The cgroup that confines the container's workload, if corepin can reach one.
pub fn workload_cgroup(container: &Container) -> Option<&CgroupPath> {
    match MovedBy::of(container) {
        MovedBy::UpdatesOnly => None,
        MovedBy::PodCgroupOnly => container.pod.cgroup.as_ref(),
        MovedBy::WritesAndUpdates | MovedBy::FilesOnly => container.cgroup.as_ref(),
    }
}
