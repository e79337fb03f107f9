//! What the engine needs of the node. The daemon passes the real one; the tests pass models.

use std::collections::BTreeMap;

use anyhow::Result;

use super::model::{
    CgroupPath, Change, CpuSet, Device, Locality, NodeSet, Partition, PodsCpuset, Quota, SavedFences, Usage, Weight,
};

#[derive(Debug, PartialEq)]
pub enum CgroupError {
    /// The cgroup does not exist.
    Missing,
    Failed(String),
}

pub trait Cgroups {
    /// Why no cgroup can be written, if none can.
    fn obstacle(&self) -> Option<&str>;

    /// Whether threads keep the affinity that they set for themselves when their cpuset changes.
    fn keeps_affinity(&self) -> bool {
        true
    }

    /// False only if it is known to be missing.
    fn exists(&self, cgroup: &CgroupPath) -> bool {
        self.cpus(cgroup) != Err(CgroupError::Missing)
    }

    /// Whether any process is in it or below it, if that can be told.
    fn is_populated(&self, _cgroup: &CgroupPath) -> Option<bool> {
        None
    }

    /// Whether it has child cgroups with cpusets that the kernel does not adjust by itself, as on cgroup v1.
    fn has_children_to_move(&self, _cgroup: &CgroupPath) -> bool {
        false
    }

    /// The configured cpuset; empty where there is none.
    fn cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, CgroupError>;

    /// What limits the CPUs of `root`, the cgroup that holds all pods.
    fn pods_cpuset(&self, root: &CgroupPath) -> PodsCpuset {
        PodsCpuset { configured: self.cpus(root).unwrap_or_default(), ..PodsCpuset::default() }
    }

    fn quota(&self, cgroup: &CgroupPath) -> Option<Quota>;

    fn weight(&self, cgroup: &CgroupPath) -> Option<Weight>;

    /// Its CPU counters, if they can be read.
    fn usage(&self, _cgroup: &CgroupPath) -> Option<Usage> {
        None
    }

    /// Writes the files and, if the cgroup is a systemd unit's, has systemd told. It would undo the write otherwise.
    fn write(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError>;

    /// As `write`, without a word to systemd.
    fn write_files(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError> {
        self.write(cgroup, change)
    }

    /// Whether some writes have yet to be repeated to systemd.
    fn has_pending_writes(&self) -> bool {
        false
    }

    /// The runtime is about to apply `change`. An earlier write that reaches systemd late must not undo it.
    fn supersede(&mut self, _cgroup: &CgroupPath, _change: &Change) {}

    /// Lets the pods' own cgroups below `root` use `cpus`, after these have come online.
    fn widen_pods(&mut self, root: &CgroupPath, cpus: &CpuSet);

    /// Makes each cgroup of `plan` a partition of its CPUs, or no partition if it has none, and removes the
    /// partitions of containers that have exited. Any other partition is somebody else's, and stays.
    fn set_partitions(&mut self, root: &CgroupPath, plan: &[Partition]) -> Result<()>;

    /// Whether a cpuset confines all cgroups below it, as on v2. If not, the methods below are never called.
    fn can_fence(&self) -> bool {
        false
    }

    /// The cgroups that can hold processes, in `parent` or else in the root.
    fn children(&self, _parent: Option<&CgroupPath>) -> Vec<CgroupPath> {
        Vec::new()
    }

    /// The CPUs that the cgroups below it, or their main processes, are confined to.
    fn bound_below(&self, _cgroup: &CgroupPath) -> Vec<(CgroupPath, CpuSet)> {
        Vec::new()
    }

    /// What `save_fences` was given last since the node started, by any process.
    fn saved_fences(&self) -> SavedFences {
        SavedFences::new()
    }

    fn save_fences(&mut self, _fences: &SavedFences) -> Result<()> {
        Ok(())
    }

    /// Writes only the file. An empty set takes the cpuset away.
    fn write_fence(&mut self, _cgroup: &CgroupPath, _cpus: &CpuSet) -> Result<(), CgroupError> {
        Err(CgroupError::Missing)
    }

    fn tell_systemd_of_fence(&mut self, _cgroup: &CgroupPath, _cpus: &CpuSet) {}
}

pub trait Devices {
    /// Finds the NUMA nodes that a container's devices are attached to.
    fn locate(&self, devices: &[Device]) -> Locality;

    /// The NUMA nodes with a GPU or another accelerator, if that can be told.
    fn accelerator_nodes(&self) -> Option<NodeSet> {
        None
    }

    /// What a NUMA node has set aside as huge pages right now, by page size, if that can be told.
    fn hugepage_bytes(&self, _node: usize) -> Option<BTreeMap<u64, u64>> {
        None
    }
}

/// A node whose cgroups and devices are out of reach.
#[cfg(test)]
pub struct Unreachable;

#[cfg(test)]
impl Cgroups for Unreachable {
    fn obstacle(&self) -> Option<&str> {
        Some("there are no cgroups")
    }

    fn cpus(&self, _: &CgroupPath) -> Result<CpuSet, CgroupError> {
        Err(CgroupError::Missing)
    }

    fn quota(&self, _: &CgroupPath) -> Option<Quota> {
        None
    }

    fn weight(&self, _: &CgroupPath) -> Option<Weight> {
        None
    }

    fn write(&mut self, _: &CgroupPath, _: &Change) -> Result<(), CgroupError> {
        Err(CgroupError::Missing)
    }

    fn widen_pods(&mut self, _: &CgroupPath, _: &CpuSet) {}

    fn set_partitions(&mut self, _: &CgroupPath, _: &[Partition]) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
impl Devices for Unreachable {
    fn locate(&self, _: &[Device]) -> Locality {
        Locality { unknown: true, ..Locality::default() }
    }
}
