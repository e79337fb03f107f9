//! The shape of `status -o json`, which every other view is drawn from. Its keys are public: add to them, never
//! rename them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Method;
use crate::engine::model::policy::{Fences, Lend, Partitions, Pool, SharedLocality};
use crate::engine::model::{CpuSet, NodeSet, Notice, Subject, Time, Topology};
use crate::engine::placement::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Active,
    Connecting,
    Standby,
    Unpinned,
    /// Only in a CpuMap, after corepin was told to stop.
    Stopped,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ContainerState {
    Creating,
    #[default]
    Running,
    Resizing,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub version: String,
    pub node: String,
    /// corepin's own pod, if it knows its name.
    pub pod: Option<String>,
    pub state: State,
    /// Whether the runtime is connected and has listed its containers.
    pub synchronized: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubelet: Option<KubeletReport>,
    pub runtime: Option<String>,
    /// How a change of the shared pool would be made now.
    pub enforcement: Method,
    pub partitions: Partitions,
    /// The fences that there are while a container is pinned.
    pub fences: Fences,
    /// Why those are fewer than the setting asks for, if they are.
    pub fences_limited_by: Option<String>,
    /// Why pods can start unpinned after a reboot, if they can.
    pub unguarded_at_boot: Option<String>,
    pub capabilities: Vec<String>,
    pub config: Option<PathBuf>,
    pub cgroup_root: PathBuf,
    /// Unix seconds.
    pub time: u64,
    pub troubles: Vec<Item>,
    pub pools: Pools,
    pub map: Vec<MapNode>,
    pub containers: Vec<ContainerReport>,
    /// Containers that were refused and will ask again, in the order in which they are served.
    pub waiting: Vec<WaitingReport>,
    /// The DRA claims that kubelet has had prepared.
    pub claims: Vec<ClaimReport>,
    /// The most CPUs that one more container could get on a single NUMA node.
    pub largest_single_node_request: usize,
    /// The setting `shared.locality`.
    pub locality: SharedLocality,
    /// The CPU time that borrowers have had on lent CPUs since corepin started. It is an estimate.
    pub reclaimed_cpu_seconds: f64,
    /// Containers whose cgroup is right while the runtime's record of them still lags.
    pub stale_records: usize,
    /// Oldest first.
    pub history: Vec<Item>,
}

/// What corepin knows of kubelet. `None` is unknown.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletReport {
    /// Of its CPU manager: `none` or `static`.
    pub policy: Option<String>,
    pub policy_source: Option<KubeletSource>,
    /// By its files, which it may not have been restarted with.
    pub configured_policy: Option<String>,
    pub reserved_millis: Option<u64>,
    /// Also `None` if it reserves only an amount.
    pub reserved_cpus: Option<CpuSet>,
    pub reserved_source: Option<KubeletSource>,
    /// Why a source gives no answer.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum KubeletSource {
    Configz,
    StateFile,
    Node,
    NodeAndFiles,
    Files,
    LastKnown,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pools {
    pub machine: CpuSet,
    pub reserved: CpuSet,
    pub exclusive: CpuSet,
    pub shared: CpuSet,
    /// What can still be granted.
    pub free: CpuSet,
    pub parked: CpuSet,
    pub isolated: CpuSet,
    /// The exclusive CPUs that BestEffort containers may use right now.
    pub lent: CpuSet,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WaitingReport {
    #[serde(flatten)]
    pub subject: Subject,
    /// How many it asks for.
    pub cpus: usize,
    /// When it first asked, in Unix seconds.
    pub since: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimReport {
    pub namespace: String,
    pub name: String,
    pub pod: String,
    /// How many CPUs it is for, and on which NUMA nodes.
    pub size: usize,
    pub nodes: NodeSet,
    /// Those that it holds. They are fewer than `size` while it waits for some.
    pub cpus: CpuSet,
    /// Those of `cpus` that are in no grant, and so in the shared pool.
    pub unused: CpuSet,
}

/// The part of the shared pool that a shared container is kept on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HomeReport {
    pub nodes: NodeSet,
    /// How many last-level caches it has CPUs of.
    pub caches: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MapNode {
    pub id: Option<usize>,
    /// Each cache's cores.
    pub caches: Vec<Vec<CpuSet>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerReport {
    pub id: String,
    #[serde(flatten)]
    pub subject: Subject,
    pub pool: Pool,
    /// All that it may run on right now, which includes `borrowed`. Empty on standby, when only kubelet knows.
    pub cpus: CpuSet,
    /// Its grant. A mixed container's other `cpus` are shared.
    pub exclusive_cpus: CpuSet,
    /// The threads of its grant that it does not run on, under `smt: one-thread`.
    pub idle_threads: CpuSet,
    pub home: Option<HomeReport>,
    /// The size that it expects to be resized to.
    pub grow_to: Option<usize>,
    /// The free CPUs that it would grow onto, and that other pods take last.
    pub growth_cpus: CpuSet,
    /// Whether it asked for the directory `/run/corepin`.
    pub cpu_files: bool,
    /// What it lends when it is idle, if anything.
    pub lends: Option<Lend>,
    /// Those of its exclusive CPUs that BestEffort containers may use right now.
    pub lent: CpuSet,
    /// The exclusive CPUs of others that it may use right now.
    pub borrowed: CpuSet,
    /// Only where corepin set `cpuset.mems`.
    pub mems: Option<NodeSet>,
    pub request_millis: u64,
    pub restarts: u32,
    pub state: ContainerState,
    pub quota_removed: bool,
    pub span: Option<Span>,
    pub reasons: Vec<String>,
    /// What would get a shared container pinned.
    pub remedy: Option<String>,
    pub degraded: Option<String>,
    /// Why each annotation that has no effect is ignored.
    pub ignored_annotations: Vec<String>,
    /// Why `COREPIN_CPUS` in a pinned container does not name its CPUs, if it does not.
    pub stale_environment: Option<String>,
    /// It qualifies for exclusive CPUs, and runs in the shared pool for want of them.
    pub should_be_pinned: bool,
    /// It is pinned, and has no `COREPIN_CPUS`.
    pub lacks_variables: bool,
    /// Where it lacks a mount of corepin's that a restart would give it.
    pub missing_mounts: Vec<String>,
    /// It has devices that systemd does not know of, and would close at a `daemon-reload`.
    pub has_unlisted_devices: bool,
    pub cgroup: Option<String>,
    /// Read by the client, so that the daemon need not.
    pub throttled_periods: Option<u64>,
    /// The same for the pod's own quota, which stops all its containers.
    pub pod_throttled_periods: Option<u64>,
    pub pod_cgroup: Option<String>,
}

/// A notice: a present trouble, or a line of history.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Item {
    pub time: u64,
    /// Text, since the history and a CpuMap can come from a release that has other kinds.
    pub kind: String,
    pub warning: bool,
    pub subject: Option<Subject>,
    pub message: String,
    /// How often it has happened.
    pub count: u64,
}

impl Item {
    pub fn new(now: Time, notice: &Notice) -> Self {
        let (subject, message) = (notice.subject.clone(), notice.message.clone());
        Self {
            time: now.as_secs(),
            kind: notice.kind.name().into(),
            warning: notice.kind.is_warning(),
            subject,
            message,
            count: 1,
        }
    }
}

impl ContainerReport {
    pub fn is_pinned(&self) -> bool {
        self.span.is_some()
    }

    /// Whether it lacks variables or mounts that it would get at a restart.
    pub fn is_incomplete(&self) -> bool {
        self.lacks_variables || !self.missing_mounts.is_empty()
    }
}

impl Report {
    pub fn is_standby(&self) -> bool {
        self.state == State::Standby
    }

    pub fn is_healthy(&self) -> bool {
        self.state == State::Active && self.troubles.is_empty()
    }

    pub fn unpinned_containers(&self) -> usize {
        self.containers.iter().filter(|container| container.should_be_pinned).count()
    }

    pub fn incomplete_containers(&self) -> usize {
        self.containers.iter().filter(|container| container.is_incomplete()).count()
    }

    /// Pinned containers by their CPUs, and then shared ones by name.
    pub fn sort_containers(&mut self) {
        self.containers.sort_by_cached_key(|c| (!c.is_pinned(), c.exclusive_cpus.first(), c.subject.to_string()));
    }
}

pub fn map(topology: &Topology) -> Vec<MapNode> {
    let within = |groups: &[CpuSet], outer: &CpuSet| -> Vec<CpuSet> {
        groups.iter().filter(|group| group.intersects(outer)).map(|group| group & outer).collect()
    };
    let node = |(id, cpus): (Option<usize>, CpuSet)| {
        let caches = if topology.llcs.is_empty() { vec![cpus] } else { within(&topology.llcs, &cpus) };
        MapNode { id, caches: caches.iter().map(|cache| within(&topology.cores, cache)).collect() }
    };
    topology.cpus_by_node().into_iter().map(node).collect()
}
