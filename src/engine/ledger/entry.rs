//! What the ledger knows of one container.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Home, Seniority};
use crate::engine::model::{Container, CpuSet, NodeSet, Phase, Requester, Resources, Time};
use crate::engine::placement::Charge;

#[derive(Clone, Debug)]
pub struct Entry {
    /// Its `resources` are what kubelet asked for last, not what corepin made of them.
    pub container: Container,
    pub assignment: Assignment,
    pub phase: Phase,
    /// The `cpuset.mems` that corepin set.
    pub bound_mems: Option<NodeSet>,
    pub requester: Requester,
    /// Its CPU shares before any resize.
    pub created_shares: u64,
    /// corepin has taken its quota away at some time, and so has to give it back when it is not pinned.
    pub quota_was_removed: bool,
    /// With `shared.locality`, where in the shared pool it runs.
    pub home: Option<Home>,
    pub seniority: Seniority,
    /// When it reached its phase.
    pub(super) since: Time,
    /// An earlier instance has run, so this one is never refused.
    pub(super) is_restart: bool,
    pub(super) resize: Option<Box<Resize>>,
}

/// A container that the runtime already has, with what corepin did to it earlier.
pub struct Existing {
    pub container: Container,
    pub phase: Phase,
    pub bound_mems: Option<NodeSet>,
    pub created_shares: u64,
    pub quota_was_removed: bool,
}

/// The pool that a container is in.
#[derive(Clone, Debug)]
pub enum Assignment {
    Shared(WhyShared),
    Pinned(Grant),
}

/// The exclusive CPUs of a container, and why it has these.
#[derive(Clone, Debug)]
pub struct Grant {
    pub cpus: CpuSet,
    pub reasons: Vec<Reason>,
    /// The memory that it is counted for on each node.
    pub charges: Vec<Charge>,
}

/// A resize that the runtime has not confirmed yet, with what to go back to if it fails.
#[derive(Clone, Debug)]
pub(super) struct Resize {
    pub old_assignment: Assignment,
    pub old_resources: Resources,
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WhyShared {
    Burstable,
    BestEffort,
    UnknownClass,
    Fractional {
        millis: u64,
    },
    OptedOut,
    /// In a pod with pod-level resources, its own limit is above its own request.
    LimitAboveRequest,
    /// It shows its pod's request, and the pod's other containers hold all of that.
    NothingLeftInPod,
    /// See `Requester::BurstablePod`.
    NoRequest,
    Gvisor,
    /// See `Isolation::Detected`.
    OutsideItsCgroup,
    /// It is one of several containers in a virtual machine.
    PartOfVirtualMachine,
    /// kubelet confines its pod to the CPUs of `systemPartition`.
    SystemPartition,
    /// It should be pinned. Holds the shortage that prevents it.
    Waiting(String),
    /// It is new to the ledger. This never outlasts the input that brought it.
    Undecided,
    Standby,
    Unpinned,
}

/// Stored in the state file by name: add to these, never rename them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    BestFit,
    SameAsBefore,
    Adopted,
    Resized,
    Replaced,
    PodScope,
    NearDevice,
    SpreadOverDevices,
    AwayFromDevice,
    DeviceUnknown,
    TookParked,
    Isolated,
    MemoryWidened,
    RulesWaived,
    LostOldCpus,
    PodLevel,
    RoomToGrow,
}

impl Assignment {
    pub fn grant(&self) -> Option<&Grant> {
        match self {
            Self::Pinned(grant) => Some(grant),
            Self::Shared(_) => None,
        }
    }

    /// Its exclusive CPUs. A shared container has none.
    pub(super) fn cpus(&self) -> CpuSet {
        self.grant().map(|grant| grant.cpus.clone()).unwrap_or_default()
    }
}

impl Entry {
    pub(super) fn new(container: Container, requester: Requester, phase: Phase, now: Time) -> Self {
        Self {
            assignment: Assignment::Shared(WhyShared::Undecided),
            phase,
            bound_mems: None,
            requester,
            created_shares: container.resources.shares,
            quota_was_removed: false,
            home: None,
            seniority: Seniority::default(),
            since: now,
            is_restart: container.restarts > 0,
            resize: None,
            container,
        }
    }

    pub(super) fn existing(existing: Existing, requester: Requester, now: Time) -> Self {
        let Existing { container, phase, bound_mems, created_shares, quota_was_removed } = existing;
        Self { bound_mems, created_shares, quota_was_removed, ..Self::new(container, requester, phase, now) }
    }

    pub fn grant(&self) -> Option<&Grant> {
        self.assignment.grant()
    }

    /// The grant without a resize that the runtime has yet to confirm.
    pub fn confirmed_grant(&self) -> Option<&Grant> {
        match &self.resize {
            Some(resize) => resize.old_assignment.grant(),
            None => self.grant(),
        }
    }

    /// The resources without a resize that the runtime has yet to confirm.
    pub fn confirmed_resources(&self) -> &Resources {
        match &self.resize {
            Some(resize) => &resize.old_resources,
            None => &self.container.resources,
        }
    }

    /// The CPUs that nobody else may have. During a resize these are both the old and the new ones.
    pub fn held(&self) -> CpuSet {
        match &self.resize {
            Some(resize) => &resize.old_assignment.cpus() | &self.assignment.cpus(),
            None => self.assignment.cpus(),
        }
    }

    pub fn is_resizing(&self) -> bool {
        self.resize.is_some()
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.assignment, Assignment::Shared(WhyShared::Waiting(_)))
    }

    /// Whether it shows its pod's request, and so shares the pod-level grant.
    pub fn is_pod_level(&self) -> bool {
        self.requester.is_pod_level()
    }
}

impl Reason {
    /// Whether it says how the CPUs were chosen. The others say where they are, and are worked out anew each time.
    pub(super) fn is_history(self) -> bool {
        !matches!(
            self,
            Self::PodLevel
                | Self::NearDevice
                | Self::SpreadOverDevices
                | Self::AwayFromDevice
                | Self::DeviceUnknown
                | Self::Isolated
                | Self::MemoryWidened
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BestFit => "they were the best fit among the free CPUs",
            Self::SameAsBefore => "its previous instance had them",
            Self::Adopted => "it was already running on them",
            Self::Resized => "it was resized in place",
            Self::Replaced => "some replace CPUs that went offline or were reserved",
            Self::PodScope => "the nodes were chosen for the whole pod",
            Self::NearDevice => "they are on the NUMA node of its devices",
            Self::SpreadOverDevices => "they are spread over the NUMA nodes of its devices",
            Self::AwayFromDevice => "the NUMA node of its devices had no room",
            Self::DeviceUnknown => "the NUMA node of a device is unknown, so it had no say",
            Self::TookParked => "it needed CPUs that another container was expected to get",
            Self::Isolated => "it has isolated CPUs, on which the kernel does not balance load",
            Self::MemoryWidened => {
                "its memory limit does not fit on the nodes of its CPUs, or they have only movable memory"
            }
            Self::RulesWaived => "the hard placement rules could not be met, and it cannot be refused",
            Self::PodLevel => "they are what is left of the pod's request, for its containers without one of their own",
            Self::RoomToGrow => "there was room beside them for the size in its grow-to annotation",
            Self::LostOldCpus => "the CPUs of its previous instance were taken",
        })
    }
}

impl WhyShared {
    /// What would have to change for the container to be pinned.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Burstable | Self::BestEffort => {
                "give every container of the pod equal requests and limits for CPU and memory, and this one a whole \
                 number of CPUs"
            }
            Self::UnknownClass => "run the pod under kubelet with cgroupsPerQOS on",
            Self::Fractional { .. } => "request a whole number of CPUs; an in-place resize is enough",
            Self::OptedOut => "remove the pool.corepin.nri annotation",
            Self::LimitAboveRequest => "make its CPU limit equal to its request",
            Self::NothingLeftInPod => "raise the pod's CPU request above what its other containers request",
            Self::NoRequest => "give the container a CPU request of its own",
            Self::Gvisor => "run the pod without gVisor",
            Self::OutsideItsCgroup => {
                "run the pod without a sandbox; if it is Kata, list its handler in sandboxHandlers"
            }
            Self::PartOfVirtualMachine => "make it the pod's only container, or request CPUs only for the whole pod",
            Self::SystemPartition => "run the pod in a namespace that kubelet's systemPartition does not list",
            Self::Waiting(_) => "nothing: it is pinned as soon as the CPUs come free",
            Self::Undecided => "nothing",
            Self::Standby => "set kubelet's cpuManagerPolicy to none",
            Self::Unpinned => "restart corepin",
        }
    }
}

impl fmt::Display for WhyShared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Burstable => f.write_str("the pod is Burstable"),
            Self::BestEffort => f.write_str("the pod is BestEffort"),
            Self::UnknownClass => f.write_str("the pod's QoS class cannot be told from its cgroup"),
            Self::Fractional { millis: 0 } => f.write_str("it requests no CPU"),
            Self::Fractional { millis } => write!(f, "{millis}m is not whole"),
            Self::OptedOut => f.write_str("it opted out by annotation"),
            Self::LimitAboveRequest => f.write_str("its CPU limit is above its request"),
            Self::NothingLeftInPod => f.write_str("the pod's other containers hold all the CPUs that it requested"),
            Self::NoRequest => f.write_str("it has no CPU request of its own, and shows the pod's limit"),
            Self::Gvisor => f.write_str("gVisor runs the whole pod as one process, outside the container's cgroup"),
            Self::OutsideItsCgroup => f.write_str("its runtime runs it in a sandbox, outside the container's cgroup"),
            Self::PartOfVirtualMachine => {
                f.write_str("it is a part of a virtual machine, which runs on the CPUs of all its containers")
            }
            Self::SystemPartition => f.write_str("its pod shares the CPUs of kubelet's system partition"),
            Self::Waiting(shortage) => write!(f, "it waits for CPUs: it {shortage}"),
            Self::Undecided => f.write_str("corepin has only just found it"),
            Self::Standby => f.write_str("corepin stands by while kubelet's policy is static or unknown"),
            Self::Unpinned => f.write_str("corepin unpin-all was run"),
        }
    }
}
