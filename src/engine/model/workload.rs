//! Pods and containers as the runtime describes them, in corepin's own terms.

use std::ops::RangeInclusive;

use super::policy::Pool;
use super::{
    Annotations, CgroupPath, Claim, ContainerId, Device, Isolation, Locality, Millicores, PodUid, Requester, SandboxId,
    Subject, Weight,
};
use crate::engine::model::{CpuSet, NodeSet};

pub const DEFAULT_PERIOD: u64 = 100_000;
/// kubelet gives this many shares to 256 CPUs and to anything larger.
pub const MAX_SHARES: u64 = 262_144;
/// The kernel takes no smaller quota, so kubelet rounds a small limit up to this.
const MIN_QUOTA_MICROS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qos {
    Guaranteed,
    Burstable,
    BestEffort,
}

/// The pods of KubeVirt that corepin treats specially, by their label `kubevirt.io`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KubeVirt {
    /// virt-handler, the agent on each node.
    Handler,
    /// virt-launcher, which runs one virtual machine.
    Launcher,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub sandbox: SandboxId,
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
    pub qos: Option<Qos>,
    pub cgroup: Option<CgroupPath>,
    /// The whole pod's CPU request when it was created; 0 if unknown.
    pub request: Millicores,
    /// What its RuntimeClass adds to that in the pod's cgroup.
    pub overhead: Millicores,
    /// The `handler` of its RuntimeClass; empty for the default runtime.
    pub handler: String,
    /// What `handler` stands for. The engine looks this up when it first hears of a container, and `weight` too.
    pub isolation: Isolation,
    /// The CPU weight that kubelet has given the pod's cgroup.
    pub weight: Option<Weight>,
    /// The cgroup of its pause container, which only holds the pod's namespaces open.
    pub pause_cgroup: Option<CgroupPath>,
    pub kubevirt: Option<KubeVirt>,
    /// kubelet has it from a file or a URL, and not from the API server.
    pub is_static: bool,
}

impl Pod {
    /// Whether the pod requests `size` now, going by its weight. `None` if that is not known.
    pub fn has_size(&self, size: Millicores) -> Option<bool> {
        let weight = self.weight?;
        let fits = weight.pod_shares().contains(&shares_of(size + self.overhead));
        // The kernel's default is also the weight of a cgroup that kubelet has not sized.
        (fits || !weight.is_default()).then_some(fits)
    }

    /// What the pod can be requesting now, going by its weight. On cgroup v2 that is a range of about 26m.
    pub fn sizes(&self) -> Option<RangeInclusive<Millicores>> {
        let shares = self.weight.filter(|weight| !weight.is_default())?.pod_shares();
        let size = |shares: &u64| request_of(*shares) - self.overhead;
        Some(size(shares.start())..=size(shares.end()))
    }

    /// Its present request, as nearly as that can be told. Of the sizes that fit its weight, a whole one is likeliest.
    pub fn present_request(&self) -> Millicores {
        let Some(sizes) = self.sizes().filter(|_| self.has_size(self.request) == Some(false)) else {
            return self.request;
        };
        let whole = Millicores::of_cpus(sizes.end().whole_cpus());
        if sizes.contains(&whole) { whole } else { *sizes.start() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: ContainerId,
    pub name: String,
    pub pod: Pod,
    pub cgroup: Option<CgroupPath>,
    pub resources: Resources,
    pub restarts: u32,
    pub annotations: Annotations,
    pub devices: Vec<Device>,
    /// The NUMA nodes of `devices`. The engine looks them up when it first hears of the container.
    pub locality: Locality,
    /// It gets devices from an OCI hook, as NVIDIA's GPUs do by default, so the runtime does not know of them.
    pub has_hook_devices: bool,
    /// What `COREPIN_CPUS` says in its environment, which cannot change after its creation.
    pub cpus_variable: Option<CpuSet>,
    /// What corepin noted on it at its creation.
    pub noted_requester: Option<Requester>,
    pub noted_claims: Vec<Claim>,
    pub mounts: Vec<Mount>,
}

/// A host path that a container sees.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub source: String,
    pub destination: String,
    pub options: Vec<String>,
}

/// How far a container has come, by the last NRI event that was seen for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// After CreateContainer. The creation can still fail, and runtimes seldom say so.
    Creating,
    /// After PostCreateContainer.
    Created,
    /// After StartContainer. The cgroup exists, and the workload is about to run.
    Starting,
    /// After PostStartContainer.
    Running,
}

/// Zero, `None` and empty mean "not given".
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub shares: u64,
    /// Microseconds of CPU time in each period.
    pub quota: Option<u64>,
    /// The quota was given as -1.
    pub quota_removed: bool,
    pub period: u64,
    pub memory: Vec<MemoryNeed>,
    /// Its limit for memory and swap together is above that for memory.
    pub may_swap: bool,
    pub cpus: CpuSet,
    pub mems: NodeSet,
}

/// A CFS bandwidth setting; no `micros` means no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub micros: Option<u64>,
    pub period: u64,
}

/// The page size that stands for ordinary memory.
pub const ORDINARY: u64 = 0;

/// A container's limit for one size of page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryNeed {
    pub page_bytes: u64,
    pub bytes: u64,
}

/// Kubernetes' name for the memory with this size of page.
pub fn memory_resource(page_bytes: u64) -> String {
    if page_bytes == ORDINARY {
        return "memory".into();
    }
    let (shift, unit) =
        [(30, "Gi"), (20, "Mi")].into_iter().find(|(shift, _)| page_bytes >> shift > 0).unwrap_or((10, "Ki"));
    format!("hugepages-{}{unit}", page_bytes >> shift)
}

/// As kubelet turns a CPU request into shares.
pub fn shares_of(request: Millicores) -> u64 {
    (request.0.saturating_mul(1024) / 1000).clamp(2, MAX_SHARES)
}

fn request_of(shares: u64) -> Millicores {
    Millicores(if shares <= 2 { 0 } else { shares.saturating_mul(1000).div_ceil(1024) })
}

impl Container {
    pub fn subject(&self) -> Subject {
        Subject {
            namespace: self.pod.namespace.clone(),
            pod: self.pod.name.clone(),
            uid: self.pod.uid.to_string(),
            container: self.name.clone(),
        }
    }

    /// The container's request or, in a Guaranteed pod, its limit if that is larger. The two differ only under
    /// pod-level resources, where kubelet gives a container without a limit the pod's.
    pub fn effective_request(&self) -> Millicores {
        let request = self.resources.request();
        match self.resources.limit() {
            Some(limit) if self.pod.qos == Some(Qos::Guaranteed) => request.max(limit),
            _ => request,
        }
    }

    /// Whether it may have devices that neither the runtime nor systemd knows of: GPUs from a hook, or disks that
    /// KubeVirt has plugged in. If either applies the container's settings again, it closes them.
    pub fn has_unlisted_devices(&self) -> bool {
        self.has_hook_devices || self.pod.kubevirt == Some(KubeVirt::Launcher)
    }

    /// Whether a sandboxing runtime runs it.
    pub fn is_sandboxed(&self) -> bool {
        self.pod.isolation != Isolation::None
    }

    /// Whether its annotation says `pool: mixed`, which the policy may not allow.
    pub fn asks_to_be_mixed(&self) -> bool {
        self.annotations.pool == Some(Pool::Mixed)
    }

    /// False if no resize and no change of the policy could ever give it exclusive CPUs.
    pub fn may_be_pinned(&self) -> bool {
        self.pod.qos == Some(Qos::Guaranteed) || matches!(self.annotations.pool, Some(Pool::Exclusive | Pool::Mixed))
    }
}

impl Quota {
    pub fn of_limit(limit: Millicores, period: u64) -> Self {
        Self { micros: Some((limit.0.saturating_mul(period) / 1000).max(MIN_QUOTA_MICROS)), period }
    }

    pub fn limit(&self) -> Option<Millicores> {
        // kubelet rounds down when it turns a limit into a quota.
        Some(Millicores(self.micros?.saturating_mul(1000).div_ceil(self.period.max(1))))
    }
}

impl Resources {
    pub fn cfs_quota(&self) -> Quota {
        Quota { micros: self.quota, period: if self.period == 0 { DEFAULT_PERIOD } else { self.period } }
    }

    /// The CPU limit. One that kubelet may have rounded up to the smallest quota is taken to equal the request.
    pub fn limit(&self) -> Option<Millicores> {
        let limit = self.cfs_quota().limit()?;
        Some(if self.quota == Some(MIN_QUOTA_MICROS) { limit.min(self.request()) } else { limit })
    }

    /// The CPU request.
    pub fn request(&self) -> Millicores {
        let from_shares = request_of(self.shares);
        match self.cfs_quota().limit() {
            Some(limit) if self.shares == MAX_SHARES => limit.max(from_shares),
            _ => from_shares,
        }
    }

    pub fn whole_cpus(&self) -> Option<usize> {
        let request = self.request();
        let is_whole = request > Millicores::ZERO && self.shares.is_multiple_of(1024) && request.is_whole();
        is_whole.then(|| request.whole_cpus())
    }

    /// These resources after an update that leaves alone what it does not give.
    pub fn updated(&self, asked: &Self) -> Self {
        let given = |new: u64, old: u64| if new == 0 { old } else { new };
        Self {
            shares: given(asked.shares, self.shares),
            quota: asked.quota.or(self.quota),
            period: given(asked.period, self.period),
            memory: if asked.memory.is_empty() { &self.memory } else { &asked.memory }.clone(),
            cpus: asked.cpus.clone().non_empty().unwrap_or_else(|| self.cpus.clone()),
            ..self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_whole_by_its_shares_and_by_its_quota_past_the_clamp() {
        let whole = |shares, quota| Resources { shares, quota, ..Resources::default() }.whole_cpus();
        assert_eq!(whole(2048, None), Some(2));
        assert_eq!(whole(1536, Some(200_000)), None);
        assert_eq!(whole(2, None), None);
        assert_eq!(whole(0, Some(100_000)), None);
        assert_eq!(whole(MAX_SHARES, None), Some(256));
        assert_eq!(whole(MAX_SHARES, Some(30_000_000)), Some(300));
        assert_eq!(whole(MAX_SHARES, Some(30_050_000)), None);
        for millis in 3..256_000 {
            assert_eq!(request_of(millis * 1024 / 1000), Millicores(millis));
        }
    }
}
