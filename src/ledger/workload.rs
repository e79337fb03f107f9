//! Pods and containers as the runtime describes them, in corepin's own terms.

use std::sync::Arc;

use super::Wishes;
use crate::placement::MemoryNeed;
use crate::topology::{CpuSet, NodeSet};

/// The runtime's id of a container or sandbox.
pub type Id = Arc<str>;

pub const DEFAULT_PERIOD: u64 = 100_000;
/// kubelet gives this many shares to 256 CPUs and to anything larger.
pub(super) const MAX_SHARES: u64 = 262_144;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qos {
    Guaranteed,
    Burstable,
    BestEffort,
}

/// A path below the root of a cgroup hierarchy, with no way out of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CgroupPath(Arc<str>);

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub sandbox: Id,
    pub uid: Id,
    pub namespace: String,
    pub name: String,
    pub qos: Option<Qos>,
    pub cgroup: Option<CgroupPath>,
    /// The whole pod's CPU shares when the sandbox was created; 0 if unknown.
    pub shares: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: Id,
    pub name: String,
    pub pod: Pod,
    pub cgroup: Option<CgroupPath>,
    pub resources: Resources,
    pub restarts: u32,
    pub wishes: Wishes,
    pub locality: Locality,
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
    pub cpus: CpuSet,
    pub mems: NodeSet,
}

/// A CFS bandwidth setting; no `micros` means no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub micros: Option<u64>,
    pub period: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Char { major: i64, minor: i64 },
    Block { major: i64, minor: i64 },
    IommuGroup(u32),
    Pci(String),
}

/// Where a container's devices are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Locality {
    pub nodes: NodeSet,
    /// It has a device whose node the kernel does not know.
    pub unknown: bool,
}

pub(super) fn millis_of_shares(shares: u64) -> u64 {
    if shares <= 2 { 0 } else { shares.saturating_mul(1000).div_ceil(1024) }
}

impl Quota {
    pub fn of_millis(millis: u64, period: u64) -> Self {
        Self { micros: Some((millis.saturating_mul(period) / 1000).max(1000)), period }
    }

    pub fn millis(&self) -> Option<u64> {
        Some(self.micros?.saturating_mul(1000) / self.period.max(1))
    }
}

impl Resources {
    pub fn limit(&self) -> Quota {
        Quota { micros: self.quota, period: if self.period == 0 { DEFAULT_PERIOD } else { self.period } }
    }

    /// The CPU request in thousandths of a CPU.
    pub fn millis(&self) -> u64 {
        let from_shares = millis_of_shares(self.shares);
        match self.limit().millis() {
            Some(limit) if self.shares == MAX_SHARES => limit.max(from_shares),
            _ => from_shares,
        }
    }

    pub fn whole_cpus(&self) -> Option<usize> {
        let millis = self.millis();
        let whole = millis > 0 && self.shares.is_multiple_of(1024) && millis.is_multiple_of(1000);
        whole.then(|| usize::try_from(millis / 1000).unwrap_or(usize::MAX))
    }

    /// These resources after an update that leaves alone what it does not give.
    pub(super) fn updated(&self, asked: &Self) -> Self {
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

impl CgroupPath {
    /// Reads the runtimes' notations: a plain path, a bare systemd slice, or `slice:prefix:name`.
    pub fn parse(raw: &str) -> Option<Self> {
        if raw.len() > 4096 || raw.chars().any(char::is_control) {
            return None;
        }
        let path = match raw.splitn(3, ':').collect::<Vec<_>>()[..] {
            [slice, prefix, name] => format!("{}/{prefix}-{name}.scope", expand_slice(slice)),
            _ => expand_slice(raw),
        };
        let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        let stays_inside = !parts.is_empty() && parts.iter().all(|part| !matches!(*part, "." | ".."));
        stays_inside.then(|| Self(parts.join("/").into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn parent(&self) -> Option<Self> {
        Some(Self(self.0.rsplit_once('/')?.0.into()))
    }

    /// For a pod's cgroup made by kubelet: its class, and the cgroup that holds all pods.
    pub fn pod_class(&self) -> Option<(Qos, Self)> {
        let last_word = |path: &Self| match path.name().strip_suffix(".slice") {
            Some(slice) => slice.rsplit('-').next().unwrap_or_default().to_owned(),
            None => path.name().to_owned(),
        };
        last_word(self).strip_prefix("pod").filter(|uid| !uid.is_empty())?;
        let parent = self.parent()?;
        let (qos, root) = match last_word(&parent).as_str() {
            "burstable" => (Qos::Burstable, parent.parent()?),
            "besteffort" => (Qos::BestEffort, parent.parent()?),
            _ => (Qos::Guaranteed, parent),
        };
        (last_word(&root) == "kubepods").then_some((qos, root))
    }
}

/// systemd keeps `a-b.slice` at `a.slice/a-b.slice`.
fn expand_slice(path: &str) -> String {
    match path.strip_suffix(".slice").filter(|_| !path.contains('/')) {
        Some(stem) => {
            let outer = stem.match_indices('-').map(|(end, _)| format!("{}.slice/", &stem[..end]));
            outer.chain([path.to_owned()]).collect()
        }
        None => path.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(parent: &str) -> Option<Qos> {
        Some(CgroupPath::parse(parent)?.pod_class()?.0)
    }

    #[test]
    fn the_class_comes_from_every_spelling_of_the_pod_cgroup() {
        for parent in [
            "/kubepods/pod12-34",
            "/custom/kubepods/pod12",
            "kubepods-pod12_34.slice",
            "/kubepods.slice/kubepods-pod12.slice",
            "kubelet-kubepods-pod12.slice",
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod12.slice",
        ] {
            assert_eq!(class(parent), Some(Qos::Guaranteed), "{parent}");
        }
        assert_eq!(class("/kubepods/burstable/pod1"), Some(Qos::Burstable));
        assert_eq!(class("kubepods-besteffort-pod1.slice"), Some(Qos::BestEffort));
        for parent in ["", "/", "/kubepods", "/kubepods/burstable", "/docker/pod1", "system.slice", "/k8s.io/x"] {
            assert_eq!(class(parent), None, "{parent}");
        }
    }

    #[test]
    fn systemd_notation_becomes_a_path() {
        let path = CgroupPath::parse("kubepods-burstable-pod1.slice:crio:abc").unwrap();
        assert_eq!(
            path.as_str(),
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice/crio-abc.scope"
        );
    }

    #[test]
    fn a_path_cannot_leave_the_hierarchy() {
        for raw in ["/kubepods/../../etc", "a.slice:b:c/../../../x", "..", "/a\0b"] {
            assert_eq!(CgroupPath::parse(raw), None, "{raw}");
        }
    }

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
            assert_eq!(millis_of_shares(millis * 1024 / 1000), millis);
        }
    }
}
