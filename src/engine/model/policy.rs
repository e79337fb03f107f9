//! The administrator's settings. The doc comments here become the JSON Schema's descriptions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::engine::model::{CgroupName, CpuSet, Names, SandboxHandlers};

/// corepin's configuration. Every key is optional.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(title = "corepin configuration")]
pub struct Policy {
    /// The version of this format: 1.
    #[schemars(range(min = 1, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// CPUs that are never granted. Default: what kubelet reserves, else the lowest CPU.
    #[serde(deserialize_with = "or_default")]
    pub reserved: Reserved,
    /// Where shared containers run.
    #[serde(deserialize_with = "or_default")]
    pub shared: Shared,
    /// How exclusive CPUs are chosen.
    #[serde(deserialize_with = "or_default")]
    pub placement: Placement,
    /// Whether a pinned container's memory is bound to the NUMA nodes of its CPUs.
    pub memory: Memory,
    /// What happens to the CFS quota of a pinned container and of its pod.
    pub quota: QuotaPolicy,
    /// What happens to a new container when too few CPUs are free.
    pub on_shortage: OnShortage,
    /// How running containers are moved.
    pub enforcement: Enforcement,
    /// Which cgroups are kept off exclusive CPUs as a whole, also while corepin is down (cgroup v2).
    pub fences: Fences,
    /// Children of the root cgroup that get no fence, such as dpdk.slice.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Option<Vec<CgroupName>>")]
    pub unfenced: Vec<CgroupName>,
    /// Whether pinned containers become cpuset partitions (cgroup v2, Linux 6.11).
    pub partitions: Partitions,
    /// Whether movable interrupts are kept off exclusive CPUs.
    pub interrupts: Interrupts,
    /// Whether unbound kernel workqueues are kept off exclusive CPUs.
    pub workqueues: Workqueues,
    /// Whether pinned containers lend idle CPUs to BestEffort containers.
    pub lending: Lending,
    /// Whether KubeVirt sees a CPU manager on this node.
    pub kubevirt: bool,
    /// Which RuntimeClass handlers run pods in a sandbox.
    #[serde(deserialize_with = "or_default")]
    pub sandbox_handlers: SandboxHandlers,
    /// Namespaces whose pods may use the annotations that cost other pods something, such as pool: mixed. A name that
    /// ends in * is a prefix.
    #[serde(deserialize_with = "namespaces")]
    #[schemars(extend("not" = { "type": "array", "contains": { "const": "" } }))]
    pub trusted_namespaces: Names,
}

/// A key whose contents are all commented out is null.
fn or_default<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(value: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(value)?.unwrap_or_default())
}

fn namespaces<'de, D: serde::Deserializer<'de>>(value: D) -> Result<Names, D::Error> {
    let names: Names = or_default(value)?;
    if names.has_empty_name() {
        return Err(serde::de::Error::custom("no namespace has an empty name; remove that entry"));
    }
    Ok(names)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reserved {
    /// A CPU list such as "0-1". Not together with count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<CpuSet>,
    /// How many CPUs to reserve, lowest cores first.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub count: Option<usize>,
    /// Keep shared containers off the reserved CPUs too.
    pub strict: bool,
    /// Shared containers of these namespaces run on the reserved CPUs only. A name that ends in * is a prefix.
    #[serde(deserialize_with = "namespaces", skip_serializing_if = "Names::is_empty")]
    #[schemars(extend("not" = { "type": "array", "contains": { "const": "" } }))]
    pub namespaces: Names,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Shared {
    /// Whether each shared container is kept on a few NUMA nodes or caches.
    pub locality: SharedLocality,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Placement {
    /// How many NUMA nodes a grant may span.
    pub numa: Numa,
    /// Whether nodes are chosen for each container or once for the pod.
    pub scope: Scope,
    /// Of the nodes that fit, pack takes the fullest and balance the emptiest.
    pub node_order: NodeOrder,
    /// Split a grant evenly when it needs several nodes, if the free CPUs allow.
    pub distribute: bool,
    /// How the threads of a core are handed out.
    pub smt: Smt,
    /// Which cores of a hybrid processor are preferred.
    pub core_kind: CoreKind,
    /// When CPUs named by the kernel's isolcpus are granted.
    pub isolcpus: Isolcpus,
    /// Place a container on the NUMA node of its devices.
    pub follow_devices: bool,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            numa: Numa::default(),
            scope: Scope::default(),
            node_order: NodeOrder::default(),
            distribute: false,
            smt: Smt::default(),
            core_kind: CoreKind::default(),
            isolcpus: Isolcpus::default(),
            follow_devices: true,
        }
    }
}

impl Smt {
    /// Whether it is the hard rule that a grant has no part of a core.
    pub fn needs_whole_cores(self) -> bool {
        matches!(self, Self::WholeCores | Self::OneThread)
    }
}

/// A setting that is one of a few words.
pub trait Choice: Copy + 'static {
    const WORDS: &'static [(&'static str, Self)];
}

impl Choice for bool {
    const WORDS: &'static [(&'static str, Self)] = &[("true", true), ("false", false)];
}

macro_rules! choices {
    ($($(#[$about:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $word:literal,)+ })+) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        pub enum $name { $($(#[$meta])* #[serde(rename = $word)] $variant,)+ }

        impl Choice for $name {
            const WORDS: &'static [(&'static str, Self)] = &[$(($word, Self::$variant),)+];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)+ })
            }
        }
    )+};
}

choices! {
    /// From the loosest rule to the strictest.
    Numa {
        /// As few nodes as the free CPUs allow.
        #[default] BestEffort = "best-effort",
        /// No more nodes than a request of this size needs on an empty machine.
        Restricted = "restricted",
        /// One node.
        SingleNode = "single-numa-node",
    }
    Scope {
        /// Each container on its own.
        #[default] Container = "container",
        /// The nodes are chosen once, for the pod's whole request.
        Pod = "pod",
    }
    NodeOrder {
        /// The fullest node that fits.
        #[default] Pack = "pack",
        /// The emptiest node that fits.
        Balance = "balance",
    }
    Smt {
        /// Whole cores where possible.
        #[default] Pack = "pack",
        /// Never half a core.
        WholeCores = "whole-cores",
        /// One thread of each core first.
        Spread = "spread",
        /// Whole cores, of which the container runs on one thread each. The others stay idle.
        OneThread = "one-thread",
    }
    CoreKind {
        /// The fastest cores.
        #[default] Performance = "performance",
        /// The slowest cores.
        Efficiency = "efficiency",
        /// Either, but one kind for each grant where possible.
        Any = "any",
    }
    /// From the least use of isolated CPUs to the most.
    Isolcpus {
        /// Not at all.
        Never = "never",
        /// Preferred for one-CPU requests, else a last resort.
        #[default] Single = "single",
        /// Preferred for every request.
        Prefer = "prefer",
    }
    Memory {
        /// cpuset.mems is left alone.
        #[default] Unbound = "unbound",
        /// cpuset.mems is set to the grant's nodes.
        Local = "local",
    }
    QuotaPolicy {
        /// Pinned containers are never throttled.
        #[default] Remove = "remove",
        /// Quotas are left alone.
        Keep = "keep",
    }
    OnShortage {
        /// Its creation fails, and kubelet retries.
        #[default] Refuse = "refuse",
        /// It runs in the shared pool, and is pinned when CPUs come free.
        Share = "share",
        /// As refuse, and after a wait its pod is deleted, so that its controller makes another.
        Reschedule = "reschedule",
    }
    SharedLocality {
        /// Every shared container has the whole shared pool.
        #[default] None = "none",
        /// Each has the shared CPUs of a few NUMA nodes.
        Numa = "numa",
        /// Each has the shared CPUs of a few last-level caches.
        Cache = "cache",
    }
    Workqueues {
        /// Workqueues are left alone.
        #[default] Leave = "leave",
        /// Unbound workqueues are steered away from exclusive CPUs, and given back afterwards.
        Steer = "steer",
    }
    Lending {
        /// Nothing is lent.
        #[default] None = "none",
        /// Only pods with the lend annotation lend.
        OptIn = "opt-in",
        /// Pods lend the cores beyond their recent peak, unless they opt out.
        Spare = "spare",
        /// Pods lend all their cores while they are mostly idle, unless they opt out.
        All = "all",
    }
    /// The values of the `lend` annotation.
    Lend {
        #[default] None = "none",
        Spare = "spare",
        All = "all",
    }
    Enforcement {
        /// On containerd, updates for a change of at most four containers. Otherwise direct.
        #[default] Auto = "auto",
        /// Through the runtime, in replies.
        Updates = "updates",
        /// By writing cgroup files.
        Direct = "direct",
    }
    Fences {
        /// The host's cgroups, and kubelet's for Burstable and BestEffort pods.
        #[default] All = "all",
        /// Only kubelet's two.
        Pods = "pods",
        /// No fences.
        None = "none",
    }
    Partitions {
        /// No partitions.
        #[default] None = "none",
        /// The kernel keeps everything else off exclusive CPUs.
        Root = "root",
        /// As root, and without load balancing.
        Isolated = "isolated",
    }
    Interrupts {
        /// Interrupts are left alone.
        #[default] Leave = "leave",
        /// Movable interrupts are steered away from exclusive CPUs, and given back afterwards.
        Steer = "steer",
    }
    /// The values of the `pool` annotation.
    Pool {
        #[default] Shared = "shared",
        Exclusive = "exclusive",
        Mixed = "mixed",
        Reserved = "reserved",
    }
}
