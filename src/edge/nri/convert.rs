//! From protobuf messages to the engine's types. Nothing here can fail: what cannot be read counts as not given.

use std::borrow::Cow;

use super::{CPUS_VARIABLE, devices, notes, wire};
use crate::engine::ListedContainer;
use crate::engine::model::{
    Annotations, CgroupPath, Container, KubeVirt, MemoryNeed, Mount, ORDINARY, Phase, Pod, Resources, SandboxId,
};
use crate::engine::outputs::mounts::concerns_corepin;
use crate::util::text;

const CONTAINER_CREATED: i32 = 1;

pub fn string(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

pub fn name(bytes: &[u8]) -> String {
    text::name(&string(bytes))
}

/// A pod with those of its annotations that are meant for corepin.
#[derive(Default)]
pub struct Sandbox {
    pub pod: Pod,
    annotations: Vec<(String, String)>,
}

pub fn sandbox(pod: &wire::PodSandbox) -> Sandbox {
    let cgroup = CgroupPath::parse(&string(&pod.linux.cgroup_parent));
    let ours = pod.annotations.iter().filter(|annotation| Annotations::concerns_corepin(&string(&annotation.key)));
    let source = pod.annotations.iter().find(|annotation| annotation.key == b"kubernetes.io/config.source");
    Sandbox {
        annotations: ours
            .map(|annotation| (string(&annotation.key).into(), string(&annotation.value).into()))
            .collect(),
        pod: Pod {
            sandbox: pod.id.as_str().into(),
            uid: name(if pod.uid.is_empty() { pod.id.as_bytes() } else { &pod.uid }).into(),
            namespace: name(&pod.namespace),
            name: name(&pod.name),
            qos: cgroup.as_ref().and_then(CgroupPath::pod_class).map(|(qos, _)| qos),
            cgroup,
            request: resources(&pod.linux.pod_resources).request(),
            overhead: resources(&pod.linux.pod_overhead).request(),
            handler: name(&pod.runtime_handler),
            pause_cgroup: CgroupPath::parse(&string(&pod.linux.cgroups_path)),
            kubevirt: kubevirt(pod),
            is_static: source.is_some_and(|source| source.value != b"api"),
            ..Pod::default()
        },
    }
}

fn kubevirt(pod: &wire::PodSandbox) -> Option<KubeVirt> {
    let label = pod.labels.iter().find(|label| label.key == b"kubevirt.io")?;
    match label.value.as_slice() {
        b"virt-handler" => Some(KubeVirt::Handler),
        b"virt-launcher" => Some(KubeVirt::Launcher),
        _ => None,
    }
}

/// A container whose pod is not known yet: in a Synchronize the pod may come in a later part.
pub struct UnmatchedContainer {
    pub sandbox: SandboxId,
    found: ListedContainer,
}

impl UnmatchedContainer {
    pub fn new(container: &wire::Container) -> Self {
        let restarts =
            container.annotations.iter().find(|annotation| annotation.key == b"io.kubernetes.container.restartCount");
        let converted = Container {
            id: container.id.as_str().into(),
            name: name(if container.name.is_empty() { container.id.as_bytes() } else { &container.name }),
            cgroup: CgroupPath::parse(&string(&container.linux.cgroups_path)),
            resources: resources(&container.linux.resources),
            restarts: restarts.and_then(|annotation| string(&annotation.value).parse().ok()).unwrap_or(0),
            has_hook_devices: has_hook_devices(container),
            devices: devices::of(container),
            cpus_variable: variable(container, CPUS_VARIABLE).and_then(|list| list.parse().ok()),
            noted_requester: notes::requester(container),
            noted_claims: notes::claims(container),
            mounts: mounts(container),
            ..Container::default()
        };
        let phase = if container.state == CONTAINER_CREATED { Phase::Created } else { Phase::Running };
        Self {
            sandbox: container.pod_sandbox_id.as_str().into(),
            found: ListedContainer { container: converted, phase, created_at: container.created_at },
        }
    }

    /// A container whose pod is not listed counts as a pod of its own, of unknown class.
    pub fn with_pod(self, sandbox: Option<&Sandbox>) -> ListedContainer {
        let mut found = self.found;
        let container = &mut found.container;
        match sandbox.filter(|sandbox| !sandbox.pod.uid.is_empty()) {
            Some(sandbox) => {
                let annotations = sandbox.annotations.iter().map(|(key, value)| (key.as_str(), value.as_str()));
                container.annotations = Annotations::parse(annotations, &container.name);
                container.pod = sandbox.pod.clone();
            }
            None => {
                let uid: &str = if self.sandbox.is_empty() { &container.id } else { &self.sandbox };
                container.pod = Pod { uid: text::name(uid).into(), sandbox: self.sandbox, ..Pod::default() };
            }
        }
        found
    }
}

pub fn container(pod: &wire::PodSandbox, container: &wire::Container) -> Container {
    UnmatchedContainer::new(container).with_pod(Some(&sandbox(pod))).container
}

/// Only the few that bear on corepin's own.
fn mounts(container: &wire::Container) -> Vec<Mount> {
    let convert = |mount: &wire::Mount| Mount {
        source: string(&mount.source).into(),
        destination: string(&mount.destination).into(),
        options: mount.options.iter().map(|option| string(option).into()).collect(),
    };
    container.mounts.iter().filter(|mount| concerns_corepin(&string(&mount.destination))).map(convert).collect()
}

pub fn resources(resources: &wire::LinuxResources) -> Resources {
    let cpu = &resources.cpu;
    let ordinary = MemoryNeed { page_bytes: ORDINARY, bytes: u64::try_from(resources.memory.limit.value).unwrap_or(0) };
    let huge = resources.hugepage_limits.iter().take(16).filter_map(|limit| {
        Some(MemoryNeed { page_bytes: page_bytes(&string(&limit.page_size))?, bytes: limit.limit })
    });
    Resources {
        shares: cpu.shares.value,
        quota: u64::try_from(cpu.quota.value).ok().filter(|quota| *quota > 0),
        quota_removed: cpu.quota.value < 0,
        period: cpu.period.value,
        memory: [ordinary].into_iter().chain(huge).filter(|need| need.bytes > 0).collect(),
        may_swap: resources.memory.swap.value < 0 || resources.memory.swap.value > resources.memory.limit.value,
        cpus: string(&cpu.cpus).parse().unwrap_or_default(),
        mems: string(&cpu.mems).parse().unwrap_or_default(),
    }
}

/// cgroups spell page sizes as `2MB`, and mean powers of two.
fn page_bytes(size: &str) -> Option<u64> {
    let units = [("KB", 1 << 10), ("MB", 1 << 20), ("GB", 1 << 30)];
    units.into_iter().find_map(|(unit, bytes)| size.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(bytes))
}

/// NVIDIA's toolkit opens the GPUs that this variable names, by default in a hook. With CDI, or if the device plugin
/// passes them, their device nodes are in the container's spec instead.
fn has_hook_devices(container: &wire::Container) -> bool {
    const NVIDIA_MAJOR: i64 = 195;
    let asks_for_gpus =
        variable(container, "NVIDIA_VISIBLE_DEVICES").is_some_and(|gpus| !matches!(&*gpus, "" | "void"));
    asks_for_gpus && !container.linux.devices.iter().any(|device| device.major == NVIDIA_MAJOR)
}

/// The value of one of the container's environment variables.
pub fn variable<'a>(container: &'a wire::Container, name: &str) -> Option<Cow<'a, str>> {
    let value = |entry: &'a Vec<u8>| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=");
    container.env.iter().rev().find_map(value).map(string)
}
