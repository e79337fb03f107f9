//! New values for a cgroup.

use super::{ContainerId, CpuSet, NodeSet, Quota};

/// It is written to the cgroup, or sent to the runtime as an adjustment or an update. `None` leaves a value alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// Empty for a cgroup that is no container's.
    pub id: ContainerId,
    pub cpus: Option<CpuSet>,
    pub mems: Option<NodeSet>,
    pub quota: Option<Quota>,
}

impl Change {
    pub fn nothing(id: ContainerId) -> Self {
        Self { id, cpus: None, mems: None, quota: None }
    }

    pub fn of_cpus(id: ContainerId, cpus: CpuSet) -> Self {
        Self { cpus: Some(cpus), ..Self::nothing(id) }
    }

    pub fn of_quota(id: ContainerId, quota: Quota) -> Self {
        Self { quota: Some(quota), ..Self::nothing(id) }
    }

    pub fn is_empty(&self) -> bool {
        self.cpus.is_none() && self.mems.is_none() && self.quota.is_none()
    }

    /// This change, with whatever only `other` sets.
    pub fn or(self, other: Self) -> Self {
        Self {
            id: self.id,
            cpus: self.cpus.or(other.cpus),
            mems: self.mems.or(other.mems),
            quota: self.quota.or(other.quota),
        }
    }
}
