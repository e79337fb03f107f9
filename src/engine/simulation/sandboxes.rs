//! Workloads that cannot be moved in the usual ways: sandboxes, GPUs from a hook, and pause containers.

use super::areas::{Area, Sight};
use super::node::Cgroup;
use super::runtime::Instance;
use super::world::World;
use crate::engine::model::{CgroupPath, Change, Container, Pod, Qos};
use crate::engine::sharing::reserved_pool;

const GVISOR: &str = "runsc";
/// It works as gVisor does, under a name that corepin does not know.
const UNLISTED: &str = "untrusted";
const KATA: &str = "kata";

/// Whether the workload runs in its pod's cgroup, and its container's cgroup stays empty.
pub fn runs_in_pod_cgroup(spec: &Container) -> bool {
    [GVISOR, UNLISTED].contains(&spec.pod.handler.as_str())
}

/// Only the runtime can move such a container, so the model treats its cgroup as one that corepin cannot write.
pub fn is_virtual_machine(spec: &Container) -> bool {
    spec.pod.handler == KATA
}

impl Instance {
    /// The cgroup whose cpuset confines it.
    pub fn workload_cgroup(&self) -> &CgroupPath {
        if runs_in_pod_cgroup(&self.spec) { self.spec.pod.cgroup.as_ref().unwrap() } else { self.cgroup() }
    }
}

impl World {
    /// Chooses a new pod's handler, or gives it a pause container.
    pub fn choose_runtime(&mut self, pod: &mut Pod, is_pod_level: bool, containers: usize) {
        if self.has(Area::Sandboxes) && !is_pod_level && self.chance(35) {
            // Until its start, a pod under an unlisted handler passes for an ordinary one, and could be pinned.
            let other = match pod.qos {
                Some(Qos::Guaranteed) if containers == 1 => KATA,
                Some(Qos::Guaranteed) => GVISOR,
                _ => UNLISTED,
            };
            pod.handler = if self.chance(40) { GVISOR } else { other }.into();
        } else if self.has(Area::PauseContainers) {
            pod.pause_cgroup = CgroupPath::parse(&format!("/{}/pause", pod.cgroup.as_ref().unwrap().as_str()));
            self.cgroups.files.insert(pod.pause_cgroup.clone().unwrap(), Cgroup::default());
        }
    }

    /// Call it when a container's cgroup has been made.
    pub fn prepare_cgroup(&mut self, spec: &Container) {
        let cgroup = spec.cgroup.clone().unwrap();
        if runs_in_pod_cgroup(spec) {
            self.cgroups.emptied.insert(cgroup.clone());
            self.sights.insert(if spec.pod.handler == GVISOR { Sight::Gvisor } else { Sight::DetectedSandbox });
        }
        if is_virtual_machine(spec) && self.grant_of(&spec.id).is_some() {
            self.sights.insert(Sight::PinnedVirtualMachine);
        }
        if spec.has_hook_devices {
            self.cgroups.with_hook_devices.insert(cgroup);
            self.sights.insert(Sight::HookGpu);
        }
    }

    /// corepin cannot read what a virtual machine runs on. So it cannot notice an update that was lost just before a
    /// Synchronize, and the model lets that one arrive.
    pub fn trust_records_of_virtual_machines(&mut self) {
        for instance in self.instances.values().filter(|instance| is_virtual_machine(&instance.spec)) {
            if let Some(cgroup) = self.cgroups.files.get_mut(instance.cgroup()).filter(|_| !self.is_crio) {
                *cgroup = instance.record.clone();
            }
        }
    }

    /// The runtime would apply its own list of devices again, which closes a GPU that a hook has opened.
    pub fn check_update_keeps_devices(&self, update: &Change) {
        let has_hook_devices = self.instances.get(&update.id).is_some_and(|one| one.spec.has_hook_devices);
        assert!(!has_hook_devices, "promise 6: {update:?} closes a GPU");
    }

    pub fn check_pause_containers_at_rest(&mut self) {
        let reserved = reserved_pool(self.ledger().unwrap());
        let cgroups: Vec<_> = self.running().filter_map(|instance| instance.spec.pod.pause_cgroup.clone()).collect();
        for cgroup in cgroups {
            assert_eq!(self.cgroups.files[&cgroup].cpus, reserved, "promise 1: the pause container {cgroup:?}");
            self.sights.insert(Sight::PauseContainerMoved);
        }
    }
}
