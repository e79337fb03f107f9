//! What has been decided, and enforcement brings about. This is all that deciding and enforcing know of each other.

use std::collections::BTreeMap;

use super::{CgroupPath, ContainerId, CpuSet, FenceTargets, Millicores, NodeSet, PodUid, Quota};

#[derive(Debug)]
pub struct Targets {
    /// The CPUs that pods can use. A container without a cpuset runs on these.
    pub machine: CpuSet,
    /// kubelet manages the CPUs, so no container and no pod may be changed.
    pub standby: bool,
    /// Every live container.
    pub containers: BTreeMap<ContainerId, Target>,
    pub pods: BTreeMap<PodUid, PodTarget>,
    /// The cgroup of each pause container, and its CPUs.
    pub pause_containers: BTreeMap<PodUid, (CgroupPath, CpuSet)>,
    /// Whether the policy asks for partitions at all.
    pub partitions_on: bool,
    /// A partition on any other container is not corepin's.
    pub partitions: BTreeMap<ContainerId, Partition>,
    pub fences: FenceTargets,
}

/// What one container's cgroup should hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// Never empty: to a runtime, an empty cpuset means "no change".
    pub cpus: CpuSet,
    /// CPUs that it has besides, for the moment. They change often, so only its cgroup's files get them.
    pub borrowed: CpuSet,
    /// `None` leaves `cpuset.mems` alone.
    pub mems: Option<NodeSet>,
    pub quota: QuotaTarget,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuotaTarget {
    /// The quota is kubelet's business alone.
    Untouched,
    /// It should have no quota.
    Unlimited { period: u64 },
    /// It should have a quota, and gets this one if it has none. A quota that it has is never replaced.
    Limited(Quota),
}

/// The CFS quota on a pod's own cgroup, which would throttle a pinned container that has lost its own.
///
/// kubelet sets that quota and NRI does not report it, so the target is a rule for whatever value is found.
#[derive(Clone, Debug, PartialEq)]
pub struct PodTarget {
    pub cgroup: CgroupPath,
    pub quota: PodQuota,
    /// What kubelet most likely set, for when the quota is gone and was not saved.
    pub assumed_limit: Option<Millicores>,
    /// Whether the pod's weight agrees with `assumed_limit`. That then outranks a saved quota which is far from it.
    pub weight_agrees: bool,
    /// A quota that is put back is at least this. The saved one may be from before a resize.
    pub least_limit: Millicores,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodQuota {
    /// It stays as it is, with or without a quota.
    Unchanged,
    /// It should have none, provided that kubelet's quota is at least this large.
    UnlimitedIfAtLeast(Millicores),
    /// It should have kubelet's quota.
    Limited,
}

/// A container's cgroup as a cpuset partition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub cgroup: CgroupPath,
    /// Empty if it should not be a partition.
    pub cpus: CpuSet,
    pub isolated: bool,
}
