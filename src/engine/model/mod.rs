//! Plain data that every other part shares: the machine, pods and containers, the policy and notices.

mod annotations;
mod cgroup_path;
mod change;
mod cpuset;
pub mod crio_annotations;
mod device;
mod isolation;
mod names;
mod notice;
mod pods_cpuset;
pub mod policy;
mod quirks;
mod requester;
mod shape;
mod target;
mod topology;
mod usage;
mod weight;
mod workload;

pub use annotations::{Annotations, Rules};
pub use cgroup_path::CgroupPath;
pub use change::Change;
#[cfg(test)]
pub use cpuset::set;
pub use cpuset::{CpuSet, MAX_CPUS, NodeSet};
pub use crio_annotations::CrioAnnotations;
pub use device::{Device, DeviceKind, Locality};
pub use isolation::{Isolation, SandboxHandlers};
pub use names::Names;
pub use notice::{Kind, Notice, Subject};
pub use pods_cpuset::PodsCpuset;
pub use quirks::Quirks;
pub use requester::Requester;
pub use shape::Shape;
pub use target::{Partition, PodQuota, PodTarget, QuotaTarget, Target, Targets};
pub use topology::{Node, Topology};
pub use usage::Usage;
pub use weight::Weight;
pub use workload::{
    Container, DEFAULT_PERIOD, Id, KubeVirt, MAX_SHARES, MemoryNeed, Mount, ORDINARY, Phase, Pod, Qos, Quota,
    Resources, memory_resource, shares_of_millis,
};

/// The time since the Unix epoch. Within one process it never runs backwards.
pub type Time = std::time::Duration;
