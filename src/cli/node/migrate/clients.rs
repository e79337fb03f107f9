//! The pods that rely on kubelet's static policy, or that a step of the migration would harm.

use super::plan::Plan;
use crate::cli::node::doctor::findings::{Findings, Level};
use crate::cli::node::processes;
use crate::edge::kubelet::checkpoints;
use crate::engine::model::CgroupPath;
use crate::engine::outputs::mounts::{CPU_MANAGER_STATE, POD_RESOURCES, VIRT_HANDLER};
use crate::engine::report::{ContainerReport, Report};
use crate::paths::Paths;
use crate::util::text;

fn names<'a>(containers: impl Iterator<Item = &'a ContainerReport>) -> Option<String> {
    let mut pods: Vec<String> =
        containers.map(|one| format!("{}/{}", one.subject.namespace, one.subject.pod)).collect();
    pods.dedup();
    (!pods.is_empty()).then(|| text::bounded(&pods.join(", "), 1000))
}

/// The pods that still ask kubelet's podresources socket, which will list no CPUs.
pub fn to_restart_first(report: &Report) -> Option<String> {
    names(
        report.containers.iter().filter(|container| container.missing_mounts.iter().any(|path| path == POD_RESOURCES)),
    )
}

/// The virt-handlers that see no CPU manager. Removing kubelet's state file takes corepin's mount on it away, so a
/// restart before the migration does not help them.
pub fn to_restart_afterwards(report: &Report, paths: &Paths) -> Option<String> {
    let proc_root = &paths.proc.proc_root;
    let processes = processes::list(proc_root);
    let sees_no_manager = |container: &&ContainerReport| {
        let Some(cgroup) = container.cgroup.as_deref().and_then(CgroupPath::parse) else { return false };
        let Some(process) = processes.iter().find(|process| process.is_in(&cgroup)) else { return false };
        checkpoints::is_static(&proc_root.join(format!("{}/root{CPU_MANAGER_STATE}", process.pid))) == Some(false)
    };
    names(virt_handlers(report).filter(sees_no_manager))
}

fn virt_handlers(report: &Report) -> impl Iterator<Item = &ContainerReport> {
    report.containers.iter().filter(|container| container.subject.container == VIRT_HANDLER)
}

pub fn check(found: &mut Findings, report: &Report, plan: &Plan, serves_kubevirt: bool) {
    if let Some(pods) = to_restart_first(report) {
        let message =
            format!("these were created without corepin's podresources socket, and would see no CPUs: {pods}");
        found.add(Level::Fail, "clients", message, "restart them first; --apply waits for that");
    }
    if let Some(pods) = names(virt_handlers(report)) {
        let message =
            format!("{pods} will see no CPU manager, and then kubelet's next restart ends its pinned machines");
        if serves_kubevirt {
            found.add(
                Level::Warn,
                "KubeVirt",
                message,
                "restart that pod once corepin has taken over; --apply waits for that",
            );
        } else {
            found.add(
                Level::Fail,
                "KubeVirt",
                message,
                "set kubevirt: true, and list its namespace in trustedNamespaces",
            );
        }
    }
    let would_lose_devices = |container: &&ContainerReport| {
        container.has_unlisted_devices && container.cgroup.as_ref().is_some_and(|cgroup| cgroup.ends_with(".scope"))
    };
    if let Some(pods) = names(report.containers.iter().filter(would_lose_devices)).filter(|_| plan.needs_reload()) {
        let message = format!(
            "kubelet's unit has to change, and the daemon-reload for that would close the GPUs or disks of {pods}"
        );
        found.add(Level::Fail, "devices", message, "move those pods off the node first");
    }
}
