//! What the kernel says of the CPUs of the cgroup that holds all pods.

use super::{CgroupPath, CpuSet};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodsCpuset {
    /// `cpuset.cpus`, which kubelet sets when it starts. It is empty where there is none.
    pub configured: CpuSet,
    /// What the kernel really allows, if that can be read. It lacks the CPUs of every partition, corepin's too.
    pub effective: Option<CpuSet>,
    /// The cgroups above it that have a cpuset, nearest first.
    pub ancestors: Vec<(CgroupPath, CpuSet)>,
    /// The node's valid partitions, whoever made them.
    pub partitions: Vec<(CgroupPath, CpuSet)>,
    /// Observing moves corepin's own partitions out of `partitions`, and their CPUs to here.
    pub in_own_partitions: CpuSet,
}
