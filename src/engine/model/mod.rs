//! Plain data that every other part shares: the machine, pods and containers, the policy and notices.

mod annotations;
mod cgroup_path;
mod change;
mod claim;
mod cpuset;
mod device;
mod fence;
mod ids;
mod isolation;
mod millicores;
mod names;
mod notice;
mod pods_cpuset;
pub mod policy;
mod quirks;
mod requester;
pub mod rules;
mod shape;
mod target;
mod topology;
mod usage;
mod weight;
mod workload;

pub use annotations::Annotations;
pub use cgroup_path::{CgroupName, CgroupPath};
pub use change::Change;
pub use claim::{Claim, ClaimName, DRIVER};
pub use cpuset::{CpuSet, IdKind, IdSet, MAX_CPUS, NodeSet};
#[cfg(test)]
pub use cpuset::{node_set, set};
pub use device::{Device, DeviceKind, Locality};
pub use fence::{Fence, FenceTargets, SavedFence, SavedFences};
pub use ids::{ClaimUid, ContainerId, PodUid, SandboxId};
pub use isolation::{Isolation, SandboxHandlers};
pub use millicores::Millicores;
pub use names::Names;
pub use notice::{Kind, Notice, Subject, Trouble, TroubleKind};
pub use pods_cpuset::PodsCpuset;
pub use quirks::Quirks;
pub use requester::Requester;
pub use rules::{Rules, WhyShared};
pub use shape::Shape;
pub use target::{Partition, PodQuota, PodTarget, QuotaTarget, Target, Targets};
pub use topology::{Node, Topology};
pub use usage::Usage;
pub use weight::Weight;
pub use workload::{
    Container, DEFAULT_PERIOD, KubeVirt, MAX_SHARES, MemoryNeed, Mount, ORDINARY, Phase, Pod, Qos, Quota, Resources,
    memory_resource, shares_of,
};

/// The time since the Unix epoch. Within one process it never runs backwards.
pub type Time = std::time::Duration;
