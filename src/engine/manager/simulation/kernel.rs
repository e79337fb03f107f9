//! The model's cgroups.

use std::collections::{BTreeMap, BTreeSet};

use crate::engine::ledger::Change;
use crate::engine::manager::{CgroupError, Cgroups, Partition};
use crate::engine::model::{CgroupPath, CpuSet, DEFAULT_PERIOD, Quota, Weight};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cgroup {
    /// Empty means all.
    pub cpus: CpuSet,
    pub quota: Option<u64>,
    pub shares: u64,
}

#[derive(Default)]
pub struct ModelKernel {
    pub cgroups: BTreeMap<CgroupPath, Cgroup>,
    /// CgroupFs that are still there after their container's exit.
    pub deserted: BTreeSet<CgroupPath>,
    pub partitions: Vec<Partition>,
}

impl Cgroup {
    pub fn apply(&mut self, change: &Change) {
        self.cpus = change.cpus.clone().unwrap_or(self.cpus.clone());
        self.quota = change.quota.map_or(self.quota, |quota| quota.micros);
    }
}

impl ModelKernel {
    pub fn remove(&mut self, cgroup: &CgroupPath) {
        self.cgroups.remove(cgroup);
        self.deserted.remove(cgroup);
        self.partitions.retain(|partition| partition.cgroup != *cgroup);
    }
}

impl Cgroups for ModelKernel {
    fn obstacle(&self) -> Option<&str> {
        None
    }

    fn is_populated(&mut self, cgroup: &CgroupPath) -> Option<bool> {
        self.cgroups.contains_key(cgroup).then(|| !self.deserted.contains(cgroup))
    }

    fn cpus(&mut self, cgroup: &CgroupPath) -> Result<CpuSet, CgroupError> {
        self.cgroups.get(cgroup).map(|cgroup| cgroup.cpus.clone()).ok_or(CgroupError::Missing)
    }

    fn quota(&mut self, cgroup: &CgroupPath) -> Option<Quota> {
        Some(Quota { micros: self.cgroups.get(cgroup)?.quota, period: DEFAULT_PERIOD })
    }

    fn weight(&mut self, cgroup: &CgroupPath) -> Option<Weight> {
        Some(Weight::V1(self.cgroups.get(cgroup)?.shares))
    }

    fn write(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError> {
        assert!(change.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty()), "promise 6: an empty cpuset was written");
        self.cgroups.get_mut(cgroup).ok_or(CgroupError::Missing).map(|cgroup| cgroup.apply(change))
    }

    fn widen_pods(&mut self, _: &CgroupPath, _: &CpuSet) {}

    fn partition(&mut self, _: &CgroupPath, plan: &[Partition], _: bool) -> Result<(), String> {
        self.partitions =
            plan.iter().filter(|partition| self.cgroups.contains_key(&partition.cgroup)).cloned().collect();
        Ok(())
    }
}
