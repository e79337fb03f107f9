//! The node's containers as the kernel shows them, before a migration and after.

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::cli::node::doctor::findings::{Findings, Level};
use crate::cli::node::processes;
use crate::edge::cgroup::CgroupFs;
use crate::edge::kubelet::checkpoints;
use crate::engine::Cgroups;
use crate::engine::model::{CgroupPath, CpuSet, Subject};
use crate::engine::report::{ContainerState, Report};
use crate::paths::Paths;
use crate::util::files;
use crate::util::text::{self, count};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    id: String,
    subject: Subject,
    /// By kubelet or by corepin.
    is_pinned: bool,
    /// `None` if its cgroup cannot be read.
    cpus: Option<CpuSet>,
    /// The id and start time of its oldest process, if that can be seen.
    process: Option<(u32, u64)>,
    /// The NUMA nodes whose memory that process may use.
    mems: Option<String>,
}

/// The report says only which containers run, and where their cgroups are.
pub fn read(report: &Report, plan: &Plan, paths: &Paths) -> Vec<Container> {
    let proc_root = &paths.proc.proc_root;
    let (processes, grants) = (processes::list(proc_root), checkpoints::grants(&plan.root));
    let cgroups = CgroupFs::new(&paths.cgroup_root);
    let mems = |pid| {
        let status = files::read_value(&proc_root.join(format!("{pid}/status"))).ok()?;
        status.lines().find_map(|line| Some(text::excerpt(line.strip_prefix("Mems_allowed_list:")?.trim())))
    };
    let mut containers = Vec::new();
    for container in report.containers.iter().filter(|container| container.state != ContainerState::Creating) {
        let subject = container.subject.clone();
        let cgroup = container.cgroup.as_deref().and_then(CgroupPath::parse);
        let inside = processes.iter().filter(|process| cgroup.as_ref().is_some_and(|cgroup| process.is_in(cgroup)));
        let oldest = inside.min_by_key(|process| (process.started, process.pid));
        let has_kubelets_grant = grants.iter().any(|(uid, name, _)| *uid == subject.uid && *name == subject.container);
        containers.push(Container {
            id: container.id.clone(),
            subject,
            is_pinned: has_kubelets_grant || container.is_pinned(),
            cpus: cgroup.and_then(|cgroup| cgroups.cpus(&cgroup).ok()),
            process: oldest.map(|process| (process.pid, process.started)),
            mems: oldest.and_then(|process| mems(process.pid)),
        });
    }
    containers
}

pub fn compare(before: &[Container], after: &[Container]) -> Findings {
    let mut found = Findings::default();
    let (mut pinned, mut shared, mut resized) = (0, 0, 0);
    for old in before {
        let who = &old.subject;
        let describe = format!("kubectl describe pod -n {} {} says why", who.namespace, who.pod);
        let explain = format!("corepin explain {}/{} says why", who.namespace, who.pod);
        let Some(new) = after.iter().find(|new| new.id == old.id && new.process == old.process) else {
            if after.iter().any(|new| new.id != old.id && new.subject == old.subject) {
                found.add(Level::Fail, "restarted", who.to_string(), describe);
            } else {
                // On a busy node some job always finishes meanwhile.
                let level = if old.is_pinned { Level::Fail } else { Level::Warn };
                found.add(level, "ended", who.to_string(), describe);
            }
            continue;
        };
        let (Some(had), Some(has)) = (&old.cpus, &new.cpus) else {
            let level = if old.is_pinned { Level::Fail } else { Level::Warn };
            found.add(level, "unchecked", format!("{who}: its cgroup cannot be read"), "check --cgroup-root");
            continue;
        };
        if !old.is_pinned {
            shared += 1;
            resized += usize::from(had != has && !had.is_empty());
        } else if had != has {
            found.add(Level::Fail, "moved", format!("{who}: from CPUs {had} to {has}"), explain);
        } else if !new.is_pinned {
            found.add(Level::Fail, "unpinned", format!("{who}: corepin has not adopted its CPUs {had}"), explain);
        } else if let Some((had, has)) = old.mems.as_ref().zip(new.mems.as_ref()).filter(|(had, has)| had != has) {
            found.add(Level::Fail, "moved", format!("{who}: from memory nodes {had} to {has}"), explain);
        } else {
            pinned += 1;
        }
    }
    if resized > 0 {
        let message = format!("the shared pool has changed for {}", count(resized, "container"));
        found.add(Level::Note, "shared", message, "corepin status shows the pools");
    }
    if !found.has_failed() {
        found.ok("containers", format!("none moved or restarted: {pinned} pinned, {shared} shared"));
    }
    found
}
