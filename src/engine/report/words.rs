//! The sentences for the ledger's values.

use std::fmt::{self, Display};

use super::ClaimReport;
use crate::engine::Refused;
use crate::engine::ledger::{Assignment, End, MAX_CONTAINERS, Reason, Refusal, StuckGrant, Wait};
use crate::engine::model::{Millicores, WhyShared};
use crate::engine::sharing::WhyReserved;
use crate::util::text;

/// The metrics' label for a refusal at the limit of containers.
pub const LIMIT_LABEL: &str = "too_many_containers";

impl Display for Reason {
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
            Self::OneThread => "under smt: one-thread it runs on one thread of each core, and the others stay idle",
            Self::LostOldCpus => "the CPUs of its previous instance were taken",
        })
    }
}

impl Display for WhyShared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Burstable => "the pod is Burstable",
            Self::BestEffort => "the pod is BestEffort",
            Self::UnknownClass => "the pod's QoS class cannot be told from its cgroup",
            Self::Fractional(Millicores::ZERO) => "it requests no CPU",
            Self::Fractional(request) => return write!(f, "{request} is not whole"),
            Self::OptedOut => "it opted out by annotation",
            Self::LimitAboveRequest => "its CPU limit is above its request",
            Self::NothingLeftInPod => "the pod's other containers hold all the CPUs that it requested",
            Self::NoRequest => "it has no CPU request of its own, and shows the pod's limit",
            Self::Gvisor => "gVisor runs the whole pod as one process, outside the container's cgroup",
            Self::OutsideItsCgroup => "its runtime runs it in a sandbox, outside the container's cgroup",
            Self::PartOfVirtualMachine => {
                "it is a part of a virtual machine, which runs on the CPUs of all its containers"
            }
            Self::Standby => "corepin stands by while kubelet's policy is static or unknown",
            Self::Unpinned => "corepin unpin-all was run",
        })
    }
}

/// Why a container is not pinned.
impl Display for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shared(why) => why.fmt(f),
            Self::Waiting(Wait::Shortage(shortage)) => write!(f, "it waits for CPUs: it {shortage}"),
            Self::Waiting(Wait::LostCpus(cpus)) => write!(f, "it waits for CPUs: it lost CPUs {cpus}"),
            Self::Undecided | Self::Pinned => f.write_str("corepin has only just found it"),
        }
    }
}

/// What would have to change for the container to be pinned.
pub(super) fn remedy(assignment: &Assignment) -> Option<&'static str> {
    let why = match assignment {
        Assignment::Shared(why) => why,
        Assignment::Waiting(_) => return Some("nothing: it is pinned as soon as the CPUs come free"),
        Assignment::Pinned | Assignment::Undecided => return None,
    };
    Some(match why {
        WhyShared::Burstable | WhyShared::BestEffort => {
            "give every container of the pod equal requests and limits for CPU and memory, and this one a whole \
             number of CPUs"
        }
        WhyShared::UnknownClass => "run the pod under kubelet with cgroupsPerQOS on",
        WhyShared::Fractional(_) => "request a whole number of CPUs; an in-place resize is enough",
        WhyShared::OptedOut => "remove the pool.corepin.nri annotation",
        WhyShared::LimitAboveRequest => "make its CPU limit equal to its request",
        WhyShared::NothingLeftInPod => "raise the pod's CPU request above what its other containers request",
        WhyShared::NoRequest => "give the container a CPU request of its own",
        WhyShared::Gvisor => "run the pod without gVisor",
        WhyShared::OutsideItsCgroup => {
            "run the pod without a sandbox; if it is Kata, list its handler in sandboxHandlers"
        }
        WhyShared::PartOfVirtualMachine => "make it the pod's only container, or request CPUs only for the whole pod",
        WhyShared::Standby => "set kubelet's cpuManagerPolicy to none",
        WhyShared::Unpinned => "restart corepin",
    })
}

impl Display for WhyReserved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Namespace => "its namespace is in reserved.namespaces",
            Self::Annotation => "it has the annotation pool: reserved",
        })
    }
}

impl Display for ClaimReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {} on NUMA node {}", self.name, text::count(self.size, "CPU"), self.nodes)?;
        if !self.cpus.is_empty() {
            write!(f, ", holding {}", self.cpus)?;
        }
        if self.cpus.len() < self.size {
            write!(f, ", waiting for {} to come free there", self.size - self.cpus.len())?;
        }
        Ok(())
    }
}

impl Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stopped => "stopped",
            Self::PodStopped => "stopped with its pod",
            Self::Replaced => "was replaced by a new instance",
            Self::CgroupGone => "exited: its cgroup is gone",
            Self::CgroupEmpty => "exited: its cgroup is empty",
            Self::ExitedWhileDisconnected => "exited while corepin was not connected",
            Self::NotListed => "was not listed by the runtime",
            Self::NeverStarted => "was created but never started",
        })
    }
}

pub(super) fn label(refusal: &Refusal) -> &'static str {
    match refusal {
        Refusal::Shortage(shortage) => shortage.obstacle.label(),
        Refusal::TooManyContainers => LIMIT_LABEL,
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shortage(shortage) => shortage.fmt(f),
            Self::TooManyContainers => write!(
                f,
                "asked for exclusive CPUs on a node with {MAX_CONTAINERS} containers, which is corepin's limit; run fewer"
            ),
        }
    }
}

impl Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Container(name, refusal) => write!(f, "container {name} {refusal}"),
            Self::Reload(StuckGrant { subject, cpus, is_virtual_machine }) => {
                let (why, remedy) = if *is_virtual_machine {
                    ("a virtual machine cannot be moved", "stop it")
                } else {
                    ("too few are free to move it", "stop a pinned pod")
                };
                write!(f, "it reserves CPUs {cpus}, which {subject} holds, and {why}; reserve other CPUs or {remedy}")
            }
            Self::UnpinOnStandby => {
                f.write_str("kubelet's policy is static or unknown, so the CPUs are not corepin's to unpin")
            }
        }
    }
}

impl std::error::Error for Refused {}
