//! The model's cgroups and devices.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::engine::model::{
    CgroupPath, Change, ContainerId, CpuSet, DEFAULT_PERIOD, Device, Locality, NodeSet, Partition, Quota, SavedFences,
    Usage, Weight,
};
use crate::engine::{CgroupError, Cgroups, Devices};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cgroup {
    /// Empty means all.
    pub cpus: CpuSet,
    pub mems: NodeSet,
    pub quota: Option<u64>,
    pub shares: u64,
}

#[derive(Default)]
pub struct ModelCgroups {
    /// Those of containers, of pods, and of the pods' parents.
    pub files: BTreeMap<CgroupPath, Cgroup>,
    /// Cgroups that are still there after their container's exit.
    pub emptied: BTreeSet<CgroupPath>,
    /// Cgroups that only the runtime can change: corepin's writes fail.
    pub unwritable: BTreeSet<CgroupPath>,
    pub partitions: Vec<Partition>,
    /// A cgroup without an entry has used nothing.
    pub usage: BTreeMap<CgroupPath, Usage>,
    pub is_old_kernel: bool,
    pub weights: Weights,
    pub has_systemd: bool,
    /// The writes that systemd has yet to be told of.
    pub for_systemd: BTreeMap<CgroupPath, Change>,
    /// Cgroups with devices that systemd does not know of, and would close.
    pub with_hook_devices: BTreeSet<CgroupPath>,
    pub can_fence: bool,
    /// As on Linux 6.12, a cgroup with processes cannot go back to having no cpuset.
    pub refuses_empty_cpusets: bool,
    /// It outlives corepin and its state file.
    pub saved_fences: SavedFences,
    /// The `AllowedCPUs` that systemd has for each unit.
    pub properties: BTreeMap<CgroupPath, CpuSet>,
    pub writes: usize,
    /// How often a cpuset has been read.
    pub reads: Cell<usize>,
}

/// How CPU shares show in a cgroup. On v2, kubelet always gives a pod its weight by the linear formula.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Weights {
    #[default]
    V1,
    Linear,
    /// Newer versions of runc and crun use this formula for containers.
    Quadratic,
}

impl Cgroup {
    pub fn apply(&mut self, change: &Change) {
        if let Some(cpus) = &change.cpus {
            self.cpus = cpus.clone();
        }
        if let Some(mems) = &change.mems {
            self.mems = mems.clone();
        }
        if let Some(quota) = change.quota {
            self.quota = quota.micros;
        }
    }
}

impl ModelCgroups {
    pub fn set_by_systemd(&mut self, cgroup: &CgroupPath, cpus: CpuSet) {
        if let Some(files) = self.files.get_mut(cgroup).filter(|_| !(cpus.is_empty() && self.refuses_empty_cpusets)) {
            files.cpus = cpus.clone();
            self.properties.insert(cgroup.clone(), cpus);
        } else {
            self.properties.remove(cgroup);
        }
    }

    pub fn remove(&mut self, cgroup: &CgroupPath) {
        self.files.remove(cgroup);
        self.emptied.remove(cgroup);
        self.usage.remove(cgroup);
        self.properties.remove(cgroup);
        self.with_hook_devices.remove(cgroup);
        self.unwritable.remove(cgroup);
        self.partitions.retain(|partition| partition.cgroup != *cgroup);
    }
}

impl Cgroups for ModelCgroups {
    fn obstacle(&self) -> Option<&str> {
        None
    }

    fn keeps_affinity(&self) -> bool {
        !self.is_old_kernel
    }

    fn usage(&self, cgroup: &CgroupPath) -> Option<Usage> {
        self.files.contains_key(cgroup).then(|| self.usage.get(cgroup).copied().unwrap_or_default())
    }

    fn is_populated(&self, cgroup: &CgroupPath) -> Option<bool> {
        self.files.contains_key(cgroup).then(|| !self.emptied.contains(cgroup))
    }

    fn cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, CgroupError> {
        self.reads.set(self.reads.get() + 1);
        self.files.get(cgroup).map(|cgroup| cgroup.cpus.clone()).ok_or(CgroupError::Missing)
    }

    fn quota(&self, cgroup: &CgroupPath) -> Option<Quota> {
        Some(Quota { micros: self.files.get(cgroup)?.quota, period: DEFAULT_PERIOD })
    }

    fn weight(&self, cgroup: &CgroupPath) -> Option<Weight> {
        let shares = self.files.get(cgroup)?.shares.max(2);
        let log = (shares as f64).log2();
        Some(match self.weights {
            Weights::V1 => Weight::V1(shares),
            Weights::Quadratic if cgroup.pod_class().is_none() => {
                Weight::V2((10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil() as u64)
            }
            _ => Weight::V2(1 + (shares - 2) * 9999 / 262_142),
        })
    }

    fn write(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError> {
        self.write_files(cgroup, change)?;
        if self.has_systemd {
            assert!(!self.with_hook_devices.contains(cgroup), "promise 6: systemd closes the GPU of {cgroup:?}");
            let earlier = self.for_systemd.remove(cgroup).unwrap_or_else(|| change.clone());
            self.for_systemd.insert(cgroup.clone(), change.clone().or(earlier));
        }
        Ok(())
    }

    fn has_pending_writes(&self) -> bool {
        !self.for_systemd.is_empty()
    }

    fn supersede(&mut self, cgroup: &CgroupPath, change: &Change) {
        if let Some(earlier) = self.for_systemd.get_mut(cgroup) {
            *earlier = change.clone().or(earlier.clone());
        }
    }

    fn write_files(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError> {
        self.writes += 1;
        assert!(change.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty()), "promise 6: an empty cpuset was written");
        let was_never_pinned = ["burstable", "besteffort"].iter().any(|class| cgroup.as_str().contains(class));
        assert!(change.quota.is_none() || !was_never_pinned, "the quota of {cgroup:?} is not corepin's to write");
        if self.unwritable.contains(cgroup) {
            return Err(CgroupError::Failed(format!("cannot write {}", cgroup.as_str())));
        }
        self.files.get_mut(cgroup).ok_or(CgroupError::Missing)?.apply(change);
        Ok(())
    }

    fn widen_pods(&mut self, _: &CgroupPath, _: &CpuSet) {}

    fn set_partitions(&mut self, _: &CgroupPath, plan: &[Partition]) -> Result<()> {
        let is_made = |partition: &&Partition| !partition.cpus.is_empty() && self.files.contains_key(&partition.cgroup);
        self.partitions = plan.iter().filter(is_made).cloned().collect();
        Ok(())
    }

    fn can_fence(&self) -> bool {
        self.can_fence
    }

    fn children(&self, parent: Option<&CgroupPath>) -> Vec<CgroupPath> {
        self.files.keys().filter(|cgroup| cgroup.parent().as_ref() == parent).cloned().collect()
    }

    fn bound_below(&self, cgroup: &CgroupPath) -> Vec<(CgroupPath, CpuSet)> {
        self.children(Some(cgroup)).into_iter().map(|child| (child.clone(), self.files[&child].cpus.clone())).collect()
    }

    fn saved_fences(&self) -> SavedFences {
        self.saved_fences.clone()
    }

    fn save_fences(&mut self, fences: &SavedFences) -> Result<()> {
        self.saved_fences = fences.clone();
        Ok(())
    }

    fn write_fence(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> Result<(), CgroupError> {
        self.writes += 1;
        assert!(self.saved_fences.contains_key(cgroup), "{cgroup:?} is fenced before its own cpuset is saved");
        if cpus.is_empty() && self.refuses_empty_cpusets {
            return Err(CgroupError::Failed("No space left on device".into()));
        }
        self.files.get_mut(cgroup).ok_or(CgroupError::Missing)?.cpus = cpus.clone();
        Ok(())
    }

    fn tell_systemd_of_fence(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) {
        if self.has_systemd {
            self.for_systemd.insert(cgroup.clone(), Change::of_cpus(ContainerId::default(), cpus.clone()));
        }
    }
}

/// A device in the model is an IOMMU group, and is attached to the NUMA node with the group's number.
pub struct ModelDevices;

impl Devices for ModelDevices {
    fn locate(&self, devices: &[Device]) -> Locality {
        let node = |device: &Device| if let Device::IommuGroup(group) = device { *group as usize } else { 0 };
        Locality::on(devices.iter().map(node))
    }
}
