//! What goes into the engine, and what comes out.

use super::Refused;
use super::model::policy::Policy;
use super::model::{
    Change, Claim, ClaimUid, Container, ContainerId, CpuSet, Millicores, NodeSet, Notice, Phase, Pod, PodUid, Quirks,
    Requester, Resources, SandboxId, Topology,
};
use super::outputs::mounts::{PlannedMount, Source};
use super::outputs::reschedule::{Outcome, Task};
use super::placement::Span;

#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "nearly every input is an event, and only one exists at a time")]
pub enum Input {
    /// A request of the runtime, which waits for the reply.
    Event(Event),
    /// The runtime has accepted corepin's registration. A Synchronize follows.
    Connected(Quirks),
    Disconnected,
    /// The UpdateContainers call with `Output::unsolicited` has returned.
    CallReturned {
        succeeded: bool,
    },
    /// The time has come that `Engine::next_audit` named.
    #[default]
    Tick,
    /// The time has come that `Engine::next_sample` named.
    Sample,
    /// corepin is about to exit, so every loan ends.
    Stopping,
    /// A new configuration, to be applied wholly or not at all.
    Reload(Policy),
    /// CPUs went offline or came online.
    Hotplug(Topology),
    Kubelet(KubeletSettings),
    /// kubelet is about to start the pod of a DRA claim.
    Prepare(Claim),
    /// That pod has ended.
    Unprepare(ClaimUid),
    /// Give every container all CPUs and its quota back, and pin nothing from here on.
    UnpinAll,
    /// The API server has done `Output::task`.
    TaskDone(Outcome),
    /// The source of one of `Reply::mounts` could not be written, so the container was created without that mount.
    MountFailed {
        id: ContainerId,
        source: Source,
        why: String,
    },
}

/// The NRI events that corepin subscribes to.
pub enum Event {
    Synchronize(Listing),
    Create(Container),
    PostCreate(Container),
    Start(Container),
    PostStart(Container),
    /// NRI's UpdateContainer: the container as it is, and what kubelet asks for.
    Resize(Container, Box<Resources>),
    PostResize(Container),
    Stop(ContainerId),
    Remove(ContainerId),
    /// NRI's UpdatePodSandbox, with the pod's new CPU request.
    ResizePod(PodUid, Millicores),
    /// kubelet has written the pod's cgroup.
    PostResizePod(PodUid),
    /// A pod's removal is taken for a stop too.
    StopPod(PodUid, SandboxId),
}

/// Everything that the runtime has.
#[derive(Default)]
pub struct Listing {
    /// Stopped pods are listed too, and nothing marks them.
    pub pods: Vec<Pod>,
    pub containers: Vec<ListedContainer>,
}

#[derive(Clone, Debug)]
pub struct ListedContainer {
    pub container: Container,
    pub phase: Phase,
    /// Unix nanoseconds; 0 on runtimes that do not say.
    pub created_at: i64,
}

/// What each source says of kubelet right now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubeletSettings {
    /// Whether corepin was given a node name, so that there has to be a kubelet.
    pub is_kubernetes_node: bool,
    /// Whether its CPU manager policy is `static` by its state file. `None` while that is missing.
    pub runs_static: Option<bool>,
    /// What it runs with, by its own account.
    pub configz: Reading<KubeletConfig>,
    /// The Node's capacity less its allocatable CPU.
    pub node_millis: Reading<u64>,
    /// Its configuration, drop-ins and flags, which it may not have been restarted with.
    pub files: Reading<KubeletConfig>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reading<T> {
    /// There is no such source, or it is not asked.
    #[default]
    Absent,
    Pending,
    Known(T),
    /// The source refuses to tell, and why.
    Closed(String),
    /// The source is down or broken, and why.
    Failed(String),
}

impl<T> Reading<T> {
    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Closed(why) | Self::Failed(why) => Some(why),
            Self::Absent | Self::Pending | Self::Known(_) => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubeletConfig {
    pub is_static: bool,
    pub reserved: KubeletReserved,
}

/// What kubelet keeps back from the node's allocatable CPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubeletReserved {
    pub millis: u64,
    /// Its `reservedSystemCPUs`.
    pub cpus: Option<CpuSet>,
}

#[derive(Debug)]
pub struct Output {
    pub reply: Result<Reply, Refused>,
    /// Updates to send in an UpdateContainers call. Its end must come back as `Input::CallReturned`.
    pub unsolicited: Vec<Change>,
    /// Work for the API server. Its end must come back as `Input::TaskDone`.
    pub task: Option<Task>,
    pub notices: Vec<Notice>,
    /// Given when a new container has asked for exclusive CPUs.
    pub pinning: Option<Pinning>,
    /// Whether this input was also the occasion of an audit.
    pub audited: bool,
    /// A sample that changed nothing, so that there is nothing to save or publish.
    pub is_idle: bool,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub adjustment: Option<Adjustment>,
    pub updates: Vec<Change>,
    /// For the container that is being created. Their sources have to exist before the reply is sent.
    pub mounts: Vec<PlannedMount>,
    /// Whether `Engine::mounted_files` has to be written before the reply is sent.
    pub awaits_mounted_files: bool,
}

/// What a container is created with.
#[derive(Clone, Debug, PartialEq)]
pub struct Adjustment {
    pub change: Change,
    /// What its environment is to say, if it is pinned.
    pub environment: Option<Environment>,
    /// To be noted on the container, where it outlives the state file.
    pub requester: Option<Requester>,
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Environment {
    pub exclusive: CpuSet,
    pub nodes: NodeSet,
    /// For a mixed container: those of its CPUs that are not exclusive.
    pub shared: Option<CpuSet>,
}

#[derive(Debug)]
pub enum Pinning {
    Granted(Span),
    /// It was refused, or has to wait in the shared pool.
    Failed,
}

impl Event {
    /// The container that the event describes in full, if there is one.
    pub fn container(&self) -> Option<&Container> {
        match self {
            Self::Create(container)
            | Self::PostCreate(container)
            | Self::Start(container)
            | Self::PostStart(container)
            | Self::Resize(container, _)
            | Self::PostResize(container) => Some(container),
            _ => None,
        }
    }

    pub(super) fn container_mut(&mut self) -> Option<&mut Container> {
        match self {
            Self::Create(container)
            | Self::PostCreate(container)
            | Self::Start(container)
            | Self::PostStart(container)
            | Self::Resize(container, _)
            | Self::PostResize(container) => Some(container),
            _ => None,
        }
    }

    /// The phase that the event shows its container to have reached. A resize shows none.
    pub(super) fn phase(&self) -> Option<Phase> {
        match self {
            Self::Create(_) => Some(Phase::Creating),
            Self::PostCreate(_) => Some(Phase::Created),
            Self::Start(_) => Some(Phase::Starting),
            Self::PostStart(_) => Some(Phase::Running),
            _ => None,
        }
    }
}
