//! The optional areas of the engine. Each life has a random few, so that they meet in every combination and still
//! leave room for the defaults.

use std::collections::BTreeSet;

use strum::VariantArray;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Area {
    /// Homes, the reserved pool, mixed containers, room to grow and lending.
    MorePools,
    /// The life begins under kubelet's static policy.
    Takeover,
    /// The life ends with `unpin-all`.
    UnpinAll,
    /// The runtime tells of a resize of the pod's own cgroup.
    PodResizes,
    Sandboxes,
    HookGpus,
    PauseContainers,
    BoundMemory,
    Isolcpus,
    PlacementSettings,
    Systemd,
    /// The kernel measures how long containers wait for a CPU.
    Pressure,
    Mounts,
    Rescheduling,
    QuietCpus,
    /// The node has cgroup v2.
    Fences,
    /// The node has `smt: one-thread` all its life.
    OneThread,
    /// Guaranteed pods come with DRA claims.
    Claims,
}

impl Area {
    pub fn random(rng: &mut fastrand::Rng) -> BTreeSet<Self> {
        let percent = |area: &Self| match area {
            Self::MorePools | Self::Fences => 66,
            Self::OneThread => 10,
            _ => 25,
        };
        let mut areas: BTreeSet<Self> =
            Self::VARIANTS.iter().copied().filter(|area| rng.u8(..100) < percent(area)).collect();
        if areas.contains(&Self::Takeover) {
            // kubelet's grants keep all their threads, which the checks for one thread do not expect.
            areas.remove(&Self::OneThread);
        }
        areas
    }
}

/// A run in which one of these never came about has not tested it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Sight {
    BorrowedCpus,
    Home,
    MixedContainer,
    ReservedPool,
    RoomToGrow,
    KubeletsGrantKept,
    Unpinned,
    PodQuotaRemovedAgain,
    Gvisor,
    DetectedSandbox,
    PinnedVirtualMachine,
    HookGpu,
    PauseContainerMoved,
    BoundMemory,
    GrantOnIsolcpus,
    HardRule,
    LateWriteBySystemd,
    CpuFiles,
    PodDeleted,
    QuietCpus,
    Fence,
    GapInAFence,
    IdleThreads,
    Claim,
    ShortClaim,
}
