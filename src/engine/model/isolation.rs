//! Sandboxing runtimes, which run a pod in a kernel of its own. Its containers' cgroups are then not where it runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Names;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Isolation {
    /// Ordinary containers, under runc, crun or a wrapper such as NVIDIA's.
    #[default]
    None,
    /// One process runs the whole pod, in the pod's cgroup. The containers' cgroups stay empty.
    Gvisor,
    /// A virtual machine, which the runtime sizes by the containers' quotas and confines to their cpusets.
    Kata,
    /// Its handler is not listed, but its workload was found not to be in its containers' cgroups.
    Detected,
}

impl Isolation {
    /// Whether only the pod's cgroup confines the workload. Such a pod is never pinned.
    pub fn is_in_pod_cgroup(self) -> bool {
        matches!(self, Self::Gvisor | Self::Detected)
    }
}

/// The `handler` names of the RuntimeClasses that run pods in a sandbox. A name that ends in `*` is a prefix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxHandlers {
    /// Handlers that run gVisor. Their pods are never pinned.
    pub gvisor: Names,
    /// Handlers that run Kata Containers, or another virtual machine. Their pods keep their quotas.
    pub kata: Names,
}

impl Default for SandboxHandlers {
    fn default() -> Self {
        Self { gvisor: Names::of(&["runsc*", "gvisor*"]), kata: Names::of(&["kata*"]) }
    }
}

impl SandboxHandlers {
    pub fn isolation(&self, handler: &str) -> Isolation {
        if self.gvisor.matches(handler) {
            Isolation::Gvisor
        } else if self.kata.matches(handler) {
            Isolation::Kata
        } else {
            Isolation::None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_handlers_are_sandboxes() {
        let handlers = SandboxHandlers::default();
        assert_eq!(["runsc", "runsc-kvm", "gvisor"].map(|name| handlers.isolation(name)), [Isolation::Gvisor; 3]);
        assert_eq!(["kata", "kata-qemu"].map(|name| handlers.isolation(name)), [Isolation::Kata; 2]);
        assert_eq!(["", "runc", "crun", "nvidia"].map(|name| handlers.isolation(name)), [Isolation::None; 4]);
        let the_default_runtime = SandboxHandlers { gvisor: Names::of(&[""]), kata: Names::default() };
        assert_eq!(["", "runc"].map(|name| the_default_runtime.isolation(name)), [Isolation::Gvisor, Isolation::None]);
    }
}
