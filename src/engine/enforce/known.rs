//! What a cgroup, or the runtime's record of a container, is known to hold.

use crate::engine::model::{Change, ContainerId, CpuSet, NodeSet, Quota, QuotaTarget, Resources, Target};

/// `None` is "not known". Empty `cpus` mean that there is no cpuset, so the container runs on every CPU.
#[derive(Clone, Debug, Default)]
pub(super) struct KnownValues {
    pub cpus: Option<CpuSet>,
    pub mems: Option<NodeSet>,
    pub unlimited: Option<bool>,
}

/// Having no cpuset is as good as having one with the whole machine.
pub(super) fn same_cpus(has: &CpuSet, wanted: &CpuSet, machine: &CpuSet) -> bool {
    has == wanted || (has.is_empty() && wanted == machine)
}

impl KnownValues {
    pub fn reported(resources: &Resources) -> Self {
        Self {
            cpus: Some(resources.cpus.clone()),
            mems: Some(resources.mems.clone()),
            unlimited: Some(resources.quota_removed),
        }
    }

    pub fn apply(&mut self, change: &Change) {
        if let Some(cpus) = &change.cpus {
            self.cpus = Some(cpus.clone());
        }
        if let Some(mems) = &change.mems {
            self.mems = Some(mems.clone());
        }
        if let Some(quota) = change.quota {
            self.unlimited = Some(quota.micros.is_none());
        }
    }

    /// `change` may or may not be applied, so the container may be on its old CPUs or on the new ones.
    pub fn may_get(&mut self, change: &Change) {
        if let (Some(old), Some(new)) = (&mut self.cpus, &change.cpus)
            && !old.is_empty()
        {
            *old |= new;
        }
    }

    /// Whether the container is known to run on none but `cpus`.
    pub fn is_within(&self, cpus: &CpuSet) -> bool {
        self.cpus.as_ref().is_some_and(|has| !has.is_empty() && has.is_subset(cpus))
    }

    /// Whether the container is known to be able to run on all of `cpus`.
    pub fn includes(&self, cpus: &CpuSet) -> bool {
        self.cpus.as_ref().is_some_and(|has| has.is_empty() || cpus.is_subset(has))
    }

    /// What it takes to reach `target`. A value that is not known counts as wrong.
    pub fn gap(&self, id: &ContainerId, target: &Target, machine: &CpuSet) -> Change {
        let mut change = Change { id: id.clone(), cpus: None, mems: None, quota: None };
        if !self.cpus.as_ref().is_some_and(|has| same_cpus(has, &target.cpus, machine)) {
            change.cpus = Some(target.cpus.clone());
        }
        if self.mems != target.mems {
            change.mems = target.mems.clone();
        }
        change.quota = match target.quota {
            QuotaTarget::Unlimited { period } if self.unlimited != Some(true) => Some(Quota { micros: None, period }),
            QuotaTarget::Limited(quota) if self.unlimited != Some(false) => Some(quota),
            _ => None,
        };
        change
    }
}
