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
    StaleEnvironment,
    AnnotationIgnored,
    ManagerConflict,
    ConfigApplied,
    ConfigRejected,
    MachineChanged,
    Standby,
    KubeletUnknown,
    MetricsUnavailable,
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
    Rescheduled,
    NotRescheduled,
    ClusterUnavailable,
    HomeChanged,
    ReservedPoolOverloaded,
    CpuFilesUnavailable,
    PodResourcesUnavailable,
    KubeVirtUnavailable,
    WorkqueuesUnavailable,
    WakeLatencyUnavailable,
    LendingUnavailable,
}

impl Kind {
    /// Spelt out, so that renaming a variant does not change a released name.
    pub fn name(self) -> String {
        let name = match self {
            Self::Pinned => "Pinned",
            Self::Shared => "Shared",
            Self::Stopped => "Stopped",
            Self::Resized => "Resized",
            Self::Moved => "Moved",
            Self::Refused(_) => "Refused",
            Self::Degraded => "Degraded",
            Self::Repaired => "Repaired",
            Self::Expired => "Expired",
            Self::StaleEnvironment => "StaleEnvironment",
            Self::AnnotationIgnored => "AnnotationIgnored",
            Self::ManagerConflict => "ManagerConflict",
            Self::ConfigApplied => "ConfigApplied",
            Self::ConfigRejected => "ConfigRejected",
            Self::MachineChanged => "MachineChanged",
            Self::Standby => "Standby",
            Self::KubeletUnknown => "KubeletUnknown",
            Self::MetricsUnavailable => "MetricsUnavailable",
            Self::TookOver => "TookOver",
            Self::Unpinned => "Unpinned",
            Self::Disconnected => "Disconnected",
            Self::SharedPoolEmpty => "SharedPoolEmpty",
            Self::ReservationUnmet => "ReservationUnmet",
            Self::CpusUnavailable => "CpusUnavailable",
            Self::CgroupsUnavailable => "CgroupsUnavailable",
            Self::PartitionsUnavailable => "PartitionsUnavailable",
            Self::SystemdUnavailable => "SystemdUnavailable",
            Self::InterruptsUnavailable => "InterruptsUnavailable",
            Self::StateUnavailable => "StateUnavailable",
            Self::StateSetAside => "StateSetAside",
            Self::TooManyContainers => "TooManyContainers",
            Self::Rescheduled => "Rescheduled",
            Self::NotRescheduled => "NotRescheduled",
            Self::ClusterUnavailable => "ClusterUnavailable",
            Self::HomeChanged => "HomeChanged",
            Self::ReservedPoolOverloaded => "ReservedPoolOverloaded",
            Self::CpuFilesUnavailable => "CpuFilesUnavailable",
            Self::PodResourcesUnavailable => "PodResourcesUnavailable",
            Self::KubeVirtUnavailable => "KubeVirtUnavailable",
            Self::WorkqueuesUnavailable => "WorkqueuesUnavailable",
            Self::WakeLatencyUnavailable => "WakeLatencyUnavailable",
            Self::LendingUnavailable => "LendingUnavailable",
        };
        name.to_owned()
    }

    pub fn is_warning(self) -> bool {
        use Kind::*;
        !matches!(self, Pinned | Shared | Stopped | Resized | ConfigApplied | MachineChanged | TookOver | HomeChanged)
    }

    /// Too frequent for an Event, so it goes only to the log and the history.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Shared | Self::Stopped | Self::HomeChanged)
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

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.namespace, self.pod, self.container)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Alerts and dashboards match on these.
    #[test]
    fn released_names_stay() {
        let released = [
            (Kind::Pinned, "Pinned"),
            (Kind::Shared, "Shared"),
            (Kind::Stopped, "Stopped"),
            (Kind::Resized, "Resized"),
            (Kind::Moved, "Moved"),
            (Kind::Refused("whole_cores"), "Refused"),
            (Kind::Degraded, "Degraded"),
            (Kind::Repaired, "Repaired"),
            (Kind::Expired, "Expired"),
            (Kind::StaleEnvironment, "StaleEnvironment"),
            (Kind::AnnotationIgnored, "AnnotationIgnored"),
            (Kind::ManagerConflict, "ManagerConflict"),
            (Kind::ConfigApplied, "ConfigApplied"),
            (Kind::ConfigRejected, "ConfigRejected"),
            (Kind::MachineChanged, "MachineChanged"),
            (Kind::Standby, "Standby"),
            (Kind::KubeletUnknown, "KubeletUnknown"),
            (Kind::MetricsUnavailable, "MetricsUnavailable"),
            (Kind::TookOver, "TookOver"),
            (Kind::Unpinned, "Unpinned"),
            (Kind::Disconnected, "Disconnected"),
            (Kind::SharedPoolEmpty, "SharedPoolEmpty"),
            (Kind::ReservationUnmet, "ReservationUnmet"),
            (Kind::CpusUnavailable, "CpusUnavailable"),
            (Kind::CgroupsUnavailable, "CgroupsUnavailable"),
            (Kind::PartitionsUnavailable, "PartitionsUnavailable"),
            (Kind::SystemdUnavailable, "SystemdUnavailable"),
            (Kind::InterruptsUnavailable, "InterruptsUnavailable"),
            (Kind::StateUnavailable, "StateUnavailable"),
            (Kind::StateSetAside, "StateSetAside"),
            (Kind::TooManyContainers, "TooManyContainers"),
        ];
        for (kind, name) in released {
            assert_eq!(kind.name(), name);
        }
    }
}
