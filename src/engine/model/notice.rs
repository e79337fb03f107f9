//! What an operator is told. A notice is something that happened, and a trouble is a fault of the node that lasts.
//! Both go to the log, the metrics, `status` and Kubernetes Events.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub kind: Kind,
    /// `None` for the node.
    pub subject: Option<Subject>,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trouble {
    pub kind: TroubleKind,
    pub message: String,
}

/// A container, by the names that an operator knows. Without a container it is the whole pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub namespace: String,
    pub pod: String,
    pub uid: String,
    pub container: String,
}

/// The variants' names are public: they are Event reasons, metric labels and JSON values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantNames)]
pub enum Kind {
    Pinned,
    Shared,
    Stopped,
    Resized,
    Moved,
    /// With the metric's label for the cause.
    Refused(&'static str),
    Degraded,
    Repaired,
    Expired,
    StaleEnvironment,
    AnnotationIgnored,
    ConfigApplied,
    MachineChanged,
    TookOver,
    StateSetAside,
    Rescheduled,
    NotRescheduled,
    HomeChanged,
    ClaimPrepared,
    ClaimReleased,
    ClaimRejected,
    /// A trouble has begun, or has affected a container. The notice has the trouble's name.
    Trouble(TroubleKind),
}

/// These names are public too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantNames)]
pub enum TroubleKind {
    ManagerConflict,
    ConfigRejected,
    Standby,
    KubeletUnknown,
    MetricsUnavailable,
    Unpinned,
    Disconnected,
    SharedPoolEmpty,
    ReservationUnmet,
    CpusUnavailable,
    CgroupsUnavailable,
    PartitionsUnavailable,
    SystemdUnavailable,
    InterruptsUnavailable,
    StateUnavailable,
    TooManyContainers,
    ClusterUnavailable,
    ReservedPoolOverloaded,
    CpuFilesUnavailable,
    PodResourcesUnavailable,
    KubeVirtUnavailable,
    WorkqueuesUnavailable,
    WakeLatencyUnavailable,
    LendingUnavailable,
    FencesUnavailable,
    FenceIncomplete,
    DraUnavailable,
}

impl Kind {
    pub fn name(self) -> &'static str {
        if let Self::Trouble(kind) = self { kind.name() } else { self.into() }
    }

    pub fn is_warning(self) -> bool {
        use Kind::*;
        !self.is_routine() && !matches!(self, Pinned | Resized | ConfigApplied | MachineChanged | TookOver)
    }

    /// Too frequent for an Event, so it goes only to the log and the history.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Shared | Self::Stopped | Self::HomeChanged | Self::ClaimPrepared | Self::ClaimReleased)
    }
}

impl TroubleKind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Notice {
    pub fn about(subject: Subject, kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, subject: Some(subject), message: message.into() }
    }

    pub fn node(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, subject: None, message: message.into() }
    }
}

impl Trouble {
    pub fn new(kind: TroubleKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn notice(&self) -> Notice {
        Notice::node(Kind::Trouble(self.kind), &self.message)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.pod)?;
        if self.container.is_empty() { Ok(()) } else { write!(f, "/{}", self.container) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Alerts and dashboards match on these names, so a renamed variant has to fail a test.
    #[test]
    fn the_manual_has_every_name() {
        let manual = include_str!("../../../docs/reference/events.md");
        for name in Kind::VARIANTS.iter().chain(TroubleKind::VARIANTS).filter(|name| **name != "Trouble") {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
