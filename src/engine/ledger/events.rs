//! What the ledger has done, as values. `report` puts them into words.

use crate::engine::model::{Claim, ClaimUid, ContainerId, CpuSet, Millicores, PodUid, Subject};
use crate::engine::placement::Shortage;

#[derive(Clone, Debug, PartialEq)]
pub enum LedgerEvent {
    /// A container has entered the ledger, or its CPUs have changed. The ledger says what it has now.
    Assigned {
        id: ContainerId,
        cause: Cause,
    },
    /// A container that corepin did not know has turned up, other than by its creation.
    TurnedUp(ContainerId),
    /// A container that has started has been granted CPUs that it did not hold.
    GrewWhileRunning(ContainerId),
    /// The runtime never confirmed a resize to this size.
    ResizeUndone {
        id: ContainerId,
        to: Millicores,
    },
    Ended {
        subject: Subject,
        end: End,
        was_pinned: bool,
        freed: CpuSet,
    },
    Refused {
        subject: Subject,
        refusal: Refusal,
    },
    /// The ledger had no room for a container, which cannot be refused.
    PastTheLimit(Subject),
    /// No container of a new pod has come for a while, so the pod probably has them all.
    PodSettled(PodUid),
    ClaimPrepared(ClaimUid),
    /// It has lost CPUs, and none were free to replace them.
    ClaimShrank(ClaimUid),
    ClaimReleased(Claim),
    MachineChanged {
        before: CpuSet,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Created,
    Restarted,
    /// It existed before corepin heard of it.
    Found,
    /// It has been given CPUs, or has begun to wait for them, some time after its creation.
    Reconsidered,
    Resized {
        from: Millicores,
        to: Millicores,
    },
    /// Its grant had the wrong size.
    Refitted {
        from: CpuSet,
    },
    /// It is due no exclusive CPUs any more.
    GaveUp(CpuSet),
    /// The CPUs went offline, or were reserved.
    Lost(CpuSet),
    /// The container of this name has taken its own CPUs out of the pod-level grant.
    LostToSibling(CpuSet, String),
    /// The pod-level grant has changed for the container of this name.
    FollowedSibling(String),
    /// Its pod has turned out to run in a sandbox.
    Sandboxed,
}

/// How a container has left the ledger.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Stopped,
    PodStopped,
    Replaced,
    CgroupGone,
    CgroupEmpty,
    ExitedWhileDisconnected,
    /// It was being created, and a Synchronize lacked it.
    NotListed,
    NeverStarted,
}

impl End {
    /// After the others, a later event can bring the container back.
    pub(super) fn is_final(self) -> bool {
        !matches!(self, Self::NotListed | Self::NeverStarted)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    Shortage(Shortage),
    TooManyContainers,
}
