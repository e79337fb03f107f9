//! A set of exclusive CPUs, who holds it, and why it has these CPUs.

use serde::{Deserialize, Serialize};

use super::Seniority;
use crate::engine::model::{ContainerId, CpuSet, PodUid, Topology};
use crate::engine::placement::Charge;

/// Containers sort first. A pod's grant is what its containers' own grants leave over, so it is mended after them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Container(ContainerId),
    /// The *pod-level grant*: the pod's request, less what its containers hold for themselves. Those of its containers
    /// that have no resources of their own all run on it.
    Pod(PodUid),
}

#[derive(Clone, Debug)]
pub struct Grant {
    pub cpus: CpuSet,
    pub reasons: Vec<Reason>,
    /// The memory that the holder is counted for on each NUMA node.
    pub charges: Vec<Charge>,
    pub seniority: Seniority,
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
    OneThread,
}

impl Grant {
    /// The CPUs that its containers run on. That is all of them, unless it was made under `smt: one-thread`.
    pub fn in_use(&self, topology: &Topology) -> CpuSet {
        if !self.reasons.contains(&Reason::OneThread) {
            return self.cpus.clone();
        }
        topology.first_threads(&self.cpus).non_empty().unwrap_or_else(|| self.cpus.clone())
    }
}

impl Reason {
    /// Whether it says how the CPUs were chosen. The others say where they are, and are worked out anew each time.
    pub(super) fn is_history(self) -> bool {
        use Reason::*;
        !matches!(
            self,
            PodLevel | NearDevice | SpreadOverDevices | AwayFromDevice | DeviceUnknown | Isolated | MemoryWidened
        )
    }
}
