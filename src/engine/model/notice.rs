//! What an operator is told. A notice is something that happened, and a trouble is a fault of the node that lasts.
//! Both go to the log, the metrics, `status` and Kubernetes Events.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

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

/// The variants' names are public: they are Event reasons, metric labels and JSON values. Their comments become
/// `docs/reference/events.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[cfg_attr(test, derive(strum::EnumIter, strum::EnumMessage))]
pub enum Kind {
    /// A container got exclusive CPUs.
    Pinned,
    /// A container runs without exclusive CPUs.
    Shared,
    /// A container has stopped.
    Stopped,
    /// A container was resized in place, or its pod-level grant changed.
    Resized,
    /// One of a container's CPUs went offline or was reserved.
    Moved,
    /// A creation or a resize cannot be met.
    Refused(&'static str), // The metric's label for the cause.
    /// A container has less than it asked for, or is placed worse.
    Degraded,
    /// A container's cgroup was wrong, and has been put right. If it keeps blaming "something else", another program
    /// writes cpusets.
    Repaired,
    /// A pinned container never started, or a resize was never confirmed.
    Expired,
    /// [`COREPIN_CPUS`](annotations.md#the-containers-environment) is missing or wrong.
    StaleEnvironment,
    /// An annotation is [misspelt, malformed or not allowed](annotations.md#one-that-has-no-effect).
    AnnotationIgnored,
    /// A new configuration is in force.
    ConfigApplied,
    /// The CPUs that pods can use have changed.
    MachineChanged,
    /// corepin has left standby.
    TookOver,
    /// The state file or the history file is damaged, unreadable or from a newer release.
    StateSetAside,
    /// A pod was refused, and has been deleted so that its controller makes another.
    Rescheduled,
    /// Why a pod that was to be handed back stays on the node, or waits longer.
    NotRescheduled,
    /// A shared container has another [home](pools.md#homes).
    HomeChanged,
    /// CPUs are kept for a pod's claim.
    ClaimPrepared,
    /// A claim has ended.
    ClaimReleased,
    /// kubelet named a [claim](../dra.md) that is malformed, gone or not this node's.
    ClaimRejected,
    /// A trouble has begun, or has affected a container. The notice has the trouble's name.
    #[cfg_attr(test, strum(disabled))]
    Trouble(TroubleKind),
}

/// These names are public too. Each comment has the meaning, and then the remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[cfg_attr(test, derive(strum::EnumIter, strum::EnumMessage))]
pub enum TroubleKind {
    /// Another manager sets cpusets.
    ///
    /// [Remove it](runtimes.md#another-plugin-sets-cpusets).
    ManagerConflict,
    /// The configuration file has a fault, so the last good one stays in force.
    ///
    /// Correct the line that the message names.
    ConfigRejected,
    /// kubelet's policy is `static`, so corepin changes nothing.
    ///
    /// Run [`corepin migrate`](../migrate.md) on the node.
    Standby,
    /// kubelet's policy or reservation cannot be found out, or one of its files is broken. With an unknown policy,
    /// corepin may stand by.
    ///
    /// Set the [paths for your distribution](kubelet.md#values-for-each-distribution); the message says why each source
    /// failed.
    KubeletUnknown,
    /// The metrics port is taken, or the address is missing; pinning goes on.
    ///
    /// Free the port, or set `http.port`. Without an address, restart corepin once the node has one.
    MetricsUnavailable,
    /// `unpin-all` was run.
    ///
    /// Restart corepin to pin again.
    Unpinned,
    /// The runtime is down, or NRI is off.
    ///
    /// See the message; corepin reconnects by itself.
    Disconnected,
    /// Every other CPU is granted, so shared containers run on the reserved CPUs in spite of `reserved.strict`.
    ///
    /// Pin less, or reserve more in kubelet.
    SharedPoolEmpty,
    /// Reserved CPUs are offline, or too few are free for `count`.
    ///
    /// Bring them back, or reserve others.
    ReservationUnmet,
    /// Pods cannot use some online CPUs: their root cgroup or a cgroup above it lacks them, or somebody else's
    /// partition has them.
    ///
    /// As the message says: restart kubelet, widen that cpuset, or end that partition.
    CpusUnavailable,
    /// Some or all cgroups cannot be written; those containers are moved by updates.
    ///
    /// Mount the host's at `--cgroup-root`.
    CgroupsUnavailable,
    /// The kernel refuses to make partitions; pinning goes on without them.
    ///
    /// Use cgroup v2 and Linux 6.11 or later, on a node that is not itself a container.
    PartitionsUnavailable,
    /// systemd cannot be reached or refuses a unit's properties, so a `daemon-reload` would undo cgroup writes until
    /// the next audit. corepin keeps trying.
    ///
    /// Mount `/run/systemd`, or read the journal of the unit that the message names.
    SystemdUnavailable,
    /// An interrupt cannot be moved, or [irqbalance](quiet-cpus.md#irqbalance) cannot be told, and corepin keeps
    /// trying. Per-CPU and kernel-managed ones never move, and are not reported.
    ///
    /// Make `/proc/irq` and the state directory writable. "No space left on device" for an interrupt means that the
    /// other CPUs have no free vectors: pin fewer.
    InterruptsUnavailable,
    /// The state file or the history cannot be saved. After a restart, grants are still found in the cgroups.
    ///
    /// Free the disk, or make it writable.
    StateUnavailable,
    /// The runtime has listed more containers than the [limit](limits.md#limits). The rest run on the reserved CPUs.
    ///
    /// Run fewer, and restart corepin.
    TooManyContainers,
    /// corepin cannot publish the node's CpuMap or ResourceSlices, set its condition, remove its taint, hand a pod back
    /// or watch its ConfigMap; pinning goes on.
    ///
    /// As the message says. If the API server denies the request, turn the feature on in the chart, which grants the
    /// right.
    ClusterUnavailable,
    /// The containers that run only on the reserved CPUs request more than those CPUs.
    ///
    /// Reserve more CPUs, or take a namespace out of `reserved.namespaces`.
    ReservedPoolOverloaded,
    /// The files for a container's `/run/corepin` cannot be written, or writing them is too slow. A container that
    /// starts meanwhile lacks the directory.
    ///
    /// Make the directory of the NRI socket writable, on a tmpfs with room. Then restart the pods that have an Event of
    /// this name.
    CpuFilesUnavailable,
    /// The [podresources socket](podresources.md#limits-and-failures) cannot be served, or kubelet's cannot be reached;
    /// pinning goes on.
    ///
    /// Check the path that the message names, and `--kubelet-dir`.
    PodResourcesUnavailable,
    /// The file that [shows KubeVirt a CPU manager](kubevirt.md#what-virt-handler-sees) cannot be written.
    ///
    /// Make the directory of the NRI socket writable, and restart virt-handler.
    KubeVirtUnavailable,
    /// The kernel's background work cannot be kept off exclusive CPUs.
    ///
    /// Make `/sys` and the state directory writable.
    WorkqueuesUnavailable,
    /// The limit that a pod's `wake-latency` asks for cannot be set.
    ///
    /// Make `/sys` and the state directory writable. The kernel needs `CONFIG_PM`.
    WakeLatencyUnavailable,
    /// `lending` is on, but nothing can be lent: cgroups cannot be written, or `partitions` is on too.
    ///
    /// Mount the host's cgroups at `--cgroup-root`, or set `lending` or `partitions` to `none`.
    LendingUnavailable,
    /// A [fence](../fences.md) cannot be written, or what it replaces cannot be saved.
    ///
    /// Enable the cpuset controller for that cgroup, or make the directory of the NRI socket writable.
    FencesUnavailable,
    /// The host may run on some exclusive CPUs, because it would have fewer than two others, or a service is bound to
    /// them.
    ///
    /// [Reserve two CPUs, or that service's](../fences.md#when-a-fence-gives-way).
    FenceIncomplete,
    /// The sockets of the [DRA driver](../dra.md) cannot be served, or kubelet refuses the driver. Pods with a claim do
    /// not start.
    ///
    /// Check `paths.kubeletDir`, and kubelet's version.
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
    use strum::{EnumMessage, IntoEnumIterator};

    use super::*;
    use crate::util::manual::assert_table;

    /// Alerts and dashboards match on these names, so a renamed variant has to fail a test.
    #[test]
    fn the_reference_is_current() {
        let event = |kind: Kind| {
            let severity = match kind {
                _ if kind.is_routine() => "No Event",
                _ if kind.is_warning() => "Warning",
                _ => "Normal",
            };
            vec![format!("`{}`", kind.name()), severity.into(), kind.get_documentation().unwrap().trim().into()]
        };
        assert_table("events.md", "events", &["Reason", "Type", "Meaning"], &Vec::from_iter(Kind::iter().map(event)));

        let trouble = |kind: TroubleKind| {
            let (meaning, remedy) = kind.get_documentation().unwrap().trim().split_once("\n\n").unwrap();
            vec![format!("`{}`", kind.name()), meaning.into(), remedy.into()]
        };
        let mut troubles = Vec::from_iter(TroubleKind::iter().map(trouble));
        troubles.sort();
        assert_table("events.md", "troubles", &["Trouble", "Meaning", "Remedy"], &troubles);
    }
}
