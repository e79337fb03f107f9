//! What the ledger knows of one container.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Delivery;
use crate::engine::model::{Container, CpuSet, Id, NodeSet, Resources, Time};
use crate::engine::placement::{Charge, Span};

#[derive(Clone, Debug)]
pub struct Entry {
    /// Its `resources` are what kubelet asked for last, not what corepin made of them.
    pub container: Container,
    pub seat: Seat,
    pub phase: Phase,
    pub delivery: Delivery,
    /// The `cpuset.mems` that corepin set.
    pub bound_mems: Option<NodeSet>,
    pub(super) since: Time,
    pub(super) created_shares: u64,
    /// An earlier instance has run, so this one is never refused.
    pub(super) restart: bool,
    pub(super) resize: Option<Box<Resize>>,
    /// Whose updates rode on this container's create or resize. They are void if that fails.
    pub(super) carried: Vec<Id>,
}

/// The last hook seen for a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Creating,
    Created,
    Starting,
    Running,
}

#[derive(Clone, Debug)]
pub enum Seat {
    Shared(WhyShared),
    Pinned(Box<Grant>),
}

/// A decision: which CPUs, what they span, and why.
#[derive(Clone, Debug)]
pub struct Grant {
    pub cpus: CpuSet,
    pub span: Span,
    pub reasons: Vec<Reason>,
    pub(super) charges: Vec<Charge>,
}

/// A resize that the runtime has not confirmed, with what to go back to.
#[derive(Clone, Debug)]
pub(super) struct Resize {
    pub seat: Seat,
    pub resources: Resources,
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
    /// The pod has pod-level resources, and another of its containers holds them.
    Inherited,
    /// It should be pinned; holds the shortage that prevents it.
    Waiting(String),
    Standby,
    Released,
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
    AwayFromDevice,
    DeviceUnknown,
    TookParked,
    Isolated,
    MemoryWidened,
    RulesWaived,
    LostOldCpus,
}

impl Seat {
    pub fn grant(&self) -> Option<&Grant> {
        match self {
            Self::Pinned(grant) => Some(grant),
            Self::Shared(_) => None,
        }
    }

    pub(super) fn cpus(&self) -> CpuSet {
        self.grant().map(|grant| grant.cpus.clone()).unwrap_or_default()
    }
}

impl Entry {
    pub(super) fn new(container: Container, phase: Phase, now: Time) -> Self {
        Self {
            seat: Seat::Shared(WhyShared::Standby),
            phase,
            delivery: Delivery::reported(&container.resources),
            bound_mems: None,
            since: now,
            created_shares: container.resources.shares,
            restart: container.restarts > 0,
            resize: None,
            carried: Vec::new(),
            container,
        }
    }

    /// The CPUs that nobody else may have: during a resize, both the old and the new.
    pub fn held(&self) -> CpuSet {
        match &self.resize {
            Some(resize) => &resize.seat.cpus() | &self.seat.cpus(),
            None => self.seat.cpus(),
        }
    }

    /// The grant as the runtime has confirmed it.
    pub fn settled_grant(&self) -> Option<&Grant> {
        self.resize.as_ref().map_or(&self.seat, |resize| &resize.seat).grant()
    }

    /// Whether it has exclusive CPUs, or is in line for some.
    pub fn wants_cpus(&self) -> bool {
        self.settled_grant().is_some()
            || matches!(self.seat, Seat::Pinned(_) | Seat::Shared(WhyShared::Waiting(_) | WhyShared::Inherited))
    }

    pub fn is_resizing(&self) -> bool {
        self.resize.is_some()
    }

    /// With pod-level resources, each container shows the pod's request as its own.
    pub(super) fn inherits(&self) -> bool {
        self.created_shares == self.container.pod.shares
    }
}

impl Reason {
    pub(super) fn is_degraded(self) -> bool {
        matches!(self, Self::AwayFromDevice | Self::RulesWaived | Self::LostOldCpus)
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
            Self::AwayFromDevice => "the NUMA node of its devices had no room",
            Self::DeviceUnknown => "the NUMA node of a device is unknown, so it had no say",
            Self::TookParked => "it needed CPUs that were parked for another pod",
            Self::Isolated => "it has isolated CPUs, on which the kernel does not balance load",
            Self::MemoryWidened => "its memory limit does not fit on the nodes of its CPUs",
            Self::RulesWaived => "the hard placement rules could not be met, and it cannot be refused",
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
            Self::Inherited => "give the container a CPU request and limit of its own",
            Self::Waiting(_) => "nothing: it is pinned as soon as the CPUs come free",
            Self::Standby => "set kubelet's cpuManagerPolicy to none",
            Self::Released => "restart corepin",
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
            Self::Inherited => f.write_str("another container holds the CPUs of the pod-level request"),
            Self::Waiting(shortage) => write!(f, "it waits for CPUs: it {shortage}"),
            Self::Standby => f.write_str("corepin stands by while kubelet's policy is static"),
            Self::Released => f.write_str("corepin unpin-all was run"),
        }
    }
}
