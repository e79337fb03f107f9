//! Things worth telling an operator. Each goes to the log, the metrics, `status` and, most of them, an Event.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub kind: Kind,
    /// The node itself if `None`.
    pub subject: Option<Subject>,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub namespace: String,
    pub pod: String,
    pub uid: String,
    pub container: String,
}

/// The names are public: they are Event reasons, metric labels and JSON values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pinned,
    Shared,
    Stopped,
    Resized,
    Moved,
    /// With the reason's metric label.
    Refused(&'static str),
    Degraded,
    Repaired,
    Expired,
    AnnotationIgnored,
    ManagerConflict,
    ConfigApplied,
    ConfigRejected,
    MachineChanged,
    Standby,
    TookOver,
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
    StateSetAside,
    TooManyContainers,
}

impl Kind {
    pub fn name(self) -> String {
        match self {
            Self::Refused(_) => "Refused".into(),
            other => format!("{other:?}"),
        }
    }

    pub fn is_warning(self) -> bool {
        use Kind::*;
        !matches!(self, Pinned | Shared | Stopped | Resized | ConfigApplied | MachineChanged | TookOver)
    }

    /// Happens to every container, so it is history but no Event.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Shared | Self::Stopped)
    }
}

impl Notice {
    pub fn node(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, subject: None, message: message.into() }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.namespace, self.pod, self.container)
    }
}
