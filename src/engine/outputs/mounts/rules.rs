//! Who asks for a mount, and when it is safe to add. A mount that the runtime cannot make fails the container.

use std::path::{Path, PathBuf};

use super::Source;
use crate::engine::Decider;
use crate::engine::ledger::Entry;
use crate::engine::model::policy::Policy;
use crate::engine::model::rules::UNTRUSTED;
use crate::engine::model::{Container, KubeVirt, Mount};
use crate::util::text;

pub const CPU_FILES: &str = "/run/corepin";
pub const POD_RESOURCES: &str = "/var/lib/kubelet/pod-resources";
pub const CPU_MANAGER_STATE: &str = "/var/lib/kubelet/cpu_manager_state";
pub const VIRT_HANDLER: &str = "virt-handler";
const KUBELET_DIR: &str = "/var/lib/kubelet";
/// `/run` has the last three, and a user namespace may not take them away.
const OPTIONS: [&str; 6] = ["bind", "ro", "rprivate", "nosuid", "nodev", "noexec"];

/// What the rules need to know of corepin's flags.
#[derive(Clone, Default)]
pub struct Setup {
    /// The directory on the host that holds all sources.
    pub root: String,
    pub kubelet_dir: PathBuf,
    pub serves_podresources: bool,
}

/// Whether a container's mount at this path bears on one of corepin's.
pub fn concerns_corepin(destination: &str) -> bool {
    let theirs = resolved(destination);
    let overlaps = |ours: &str| theirs.starts_with(ours) || Path::new(ours).starts_with(&theirs);
    [CPU_FILES, POD_RESOURCES, CPU_MANAGER_STATE].into_iter().any(overlaps)
}

/// In most images `/var/run` is a link to `/run`.
fn resolved(destination: &str) -> PathBuf {
    let path = Path::new("/").join(destination);
    path.strip_prefix("/var/run").map_or_else(|_| path.clone(), |rest| Path::new("/run").join(rest))
}

pub fn requests(container: &Container, policy: &Policy) -> Vec<Source> {
    let mut sources = Vec::new();
    if container.annotations.cpu_files == Some(true) {
        sources.push(Source::CpuFiles(container.id.clone()));
    }
    if container.annotations.podresources == Some(true) {
        sources.push(Source::PodResources);
    }
    if policy.kubevirt && is_virt_handler(container) {
        sources.push(Source::CpuManagerState);
    }
    sources
}

/// The label is on the pod, so the container's name is checked too.
pub fn is_virt_handler(container: &Container) -> bool {
    container.pod.kubevirt == Some(KubeVirt::Handler) && container.name == VIRT_HANDLER
}

pub fn keeps_cpu_files(container: &Container) -> bool {
    container.annotations.cpu_files == Some(true) && may_have_cpu_files(container).is_ok()
}

fn may_have_cpu_files(container: &Container) -> Result<(), String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    if container.id.len() > 128 || !container.id.bytes().all(is_plain) {
        return Err(format!("the container's id \"{}\" cannot name a directory", text::excerpt(&container.id)));
    }
    if container.is_sandboxed() {
        return Err("CPUs have other numbers inside a sandbox; remove the annotation".into());
    }
    Ok(())
}

impl Setup {
    fn host_path(&self, source: &Source) -> String {
        format!("{}/{}", self.root, source.path())
    }

    /// By the runtime's word, which includes corepin's mounts only after the creation.
    pub(super) fn is_mounted(&self, container: &Container, source: &Source) -> bool {
        let host_path = self.host_path(source);
        container.mounts.iter().any(|mount| mount.destination == source.destination() && mount.source == host_path)
    }

    /// The error says why the container cannot have the mount.
    pub(super) fn check(&self, decider: &Decider, entry: &Entry, source: &Source) -> Result<(), String> {
        let container = &entry.container;
        match source {
            Source::CpuFiles(_) => may_have_cpu_files(container)?,
            _ if !entry.rules.may_see_the_node => return Err(UNTRUSTED.into()),
            Source::PodResources if !self.serves_podresources => {
                return Err("corepin runs without --podresources-socket".into());
            }
            Source::PodResources => {}
            Source::CpuManagerState if enclosing_mount(container, source).is_none() => {
                return Err(format!("the container does not mount {KUBELET_DIR}; KubeVirt does so from version 1.5"));
            }
            // The runtime would make an empty file to mount on, and kubelet would not start with that.
            Source::CpuManagerState if !decider.kubelet.has_state_file() => {
                let dir = self.kubelet_dir.display();
                return Err(format!("{dir} has no cpu_manager_state; check --kubelet-dir, and restart the pod"));
            }
            Source::CpuManagerState => {}
        }
        self.check_own_mounts(container, source)
    }

    fn check_own_mounts(&self, container: &Container, source: &Source) -> Result<(), String> {
        // The podresources directory is meant to take the place of kubelet's.
        let is_replaced = |mount: &Mount| *source == Source::PodResources && mount.destination == POD_RESOURCES;
        let in_the_way =
            |mount: &&Mount| resolved(&mount.destination).starts_with(source.destination()) && !is_replaced(mount);
        if let Some(mount) = container.mounts.iter().find(in_the_way) {
            return Err(format!("the container has a volume at {}; remove that", text::name(&mount.destination)));
        }
        let Some(enclosing) = enclosing_mount(container, source) else { return Ok(()) };
        let volume = text::name(&enclosing.destination);
        if reaches_host(enclosing) && *source != Source::CpuManagerState {
            return Err(format!(
                "the volume at {volume} is Bidirectional, so the mount would show on the host; make it HostToContainer"
            ));
        }
        // In kubelet's directory there is something to mount on. Elsewhere the runtime has to make it.
        let is_kubelets = Path::new(&enclosing.destination) == KUBELET_DIR && enclosing.source == self.kubelet_dir;
        if enclosing.options.iter().any(|option| option == "ro" || option == "rro") && !is_kubelets {
            return Err(format!("the volume at {volume} is read-only; mount it elsewhere"));
        }
        Ok(())
    }

    /// The mounts that give the container a source that `check` has allowed.
    pub(super) fn mounts(&self, container: &Container, source: &Source) -> Vec<Mount> {
        let mut mounts = Vec::new();
        // Up to KubeVirt 1.8 virt-handler's mount of kubelet's directory is Bidirectional. Through that, corepin's file
        // would cover the real one on the host. So it becomes HostToContainer, as KubeVirt itself has it from 1.9.
        if let Some(enclosing) = enclosing_mount(container, source).filter(|mount| reaches_host(mount)) {
            let mut one_way = enclosing.clone();
            one_way.options.retain(|option| !is_shared(option));
            one_way.options.push("rslave".into());
            mounts.push(one_way);
        }
        mounts.push(Mount {
            source: self.host_path(source),
            destination: source.destination().into(),
            options: OPTIONS.map(String::from).into(),
        });
        mounts
    }
}

/// The container's deepest mount above the source's destination.
fn enclosing_mount<'a>(container: &'a Container, source: &Source) -> Option<&'a Mount> {
    let mut above = Path::new(source.destination()).ancestors().skip(1);
    above.find_map(|dir| container.mounts.iter().rfind(|mount| resolved(&mount.destination) == dir))
}

/// Whether a mount below this one would appear on the host too.
fn reaches_host(mount: &Mount) -> bool {
    mount.options.iter().any(|option| is_shared(option))
}

fn is_shared(option: &str) -> bool {
    option == "rshared" || option == "shared"
}
