//! Finds the pods that run in a sandbox although their handler is not listed in `sandboxHandlers`.
//!
//! From its start event on, an ordinary container has a process in its cgroup. A sandbox runs it somewhere else, and
//! leaves that cgroup empty or never makes it.

use std::collections::{BTreeMap, BTreeSet};

use crate::engine::ledger::End;
use crate::engine::model::{Container, Isolation, Phase, PodUid};
use crate::engine::{Cgroups, Checkpoint, ListedContainer};

/// These leave a cgroup empty or missing only when its container has exited. The first is the runtime's default.
const PLAIN_HANDLERS: [&str; 3] = ["", "runc", "crun"];

pub(super) fn has_plain_handler(container: &Container) -> bool {
    PLAIN_HANDLERS.contains(&container.pod.handler.as_str())
}

enum CgroupState {
    Populated,
    Empty,
    Missing,
}

/// `None` if that cannot be told. Where the pod's cgroup is missing too, it is all cgroups that are out of reach.
fn cgroup_state(container: &Container, cgroups: &dyn Cgroups) -> Option<CgroupState> {
    let (cgroup, pod_cgroup) = (container.cgroup.as_ref()?, container.pod.cgroup.as_ref()?);
    match cgroups.is_populated(cgroup) {
        Some(true) => Some(CgroupState::Populated),
        Some(false) => Some(CgroupState::Empty),
        None if !cgroups.exists(cgroup) && cgroups.exists(pod_cgroup) => Some(CgroupState::Missing),
        None => None,
    }
}

/// Whether a container that has started is outside its cgroup. `None` if that cannot be told.
fn is_outside_its_cgroup(container: &Container, cgroups: &dyn Cgroups) -> Option<bool> {
    match cgroup_state(container, cgroups)? {
        CgroupState::Populated => Some(false),
        CgroupState::Missing if has_plain_handler(container) => None,
        CgroupState::Empty | CgroupState::Missing => Some(true),
    }
}

/// How a container has ended that has started, and that corepin has never seen in its cgroup. `None` if it may run.
pub(super) fn end_of_unseen(container: &Container, cgroups: &dyn Cgroups) -> Option<End> {
    if container.is_sandboxed() || !has_plain_handler(container) {
        return None;
    }
    match cgroup_state(container, cgroups)? {
        CgroupState::Populated => None,
        CgroupState::Empty => Some(End::CgroupEmpty),
        CgroupState::Missing => Some(End::CgroupGone),
    }
}

/// At a container's start event. `siblings` are the pod's other live containers.
pub(super) fn starts_in_sandbox(container: &Container, siblings: &[&Container], cgroups: &dyn Cgroups) -> bool {
    !container.is_sandboxed()
        && is_outside_its_cgroup(container, cgroups) == Some(true)
        && !siblings.iter().any(|other| is_outside_its_cgroup(other, cgroups) == Some(false))
}

/// At a Synchronize: marks the containers of each such pod, and returns them.
pub(super) fn mark_listed(
    containers: &mut [ListedContainer],
    saved: &Checkpoint,
    cgroups: &dyn Cgroups,
) -> Vec<Container> {
    let mut outside: BTreeMap<PodUid, &str> = BTreeMap::new();
    let mut ordinary_handlers = BTreeSet::new();
    for ListedContainer { container, .. } in containers.iter().filter(|listed| listed.phase >= Phase::Starting) {
        let handler = container.pod.handler.as_str();
        if container.is_sandboxed() || ordinary_handlers.contains(handler) {
            continue;
        }
        // A sandbox that was pinned until its start is saved too, but without CPUs.
        let was_pinned = saved.pinned(&container.id).is_some();
        let was_in_its_cgroup = (has_plain_handler(container) && was_pinned) || saved.shows_exit_of(&container.id);
        match is_outside_its_cgroup(container, cgroups) {
            Some(true) if !was_in_its_cgroup => drop(outside.insert(container.pod.uid.clone(), handler)),
            Some(_) => drop(ordinary_handlers.insert(handler)),
            None => {}
        }
    }
    // The runtime can still list a container that has only just exited. Then others of its handler are in their cgroups.
    outside.retain(|_, handler| !ordinary_handlers.contains(handler));
    let sandboxed: BTreeSet<PodUid> = outside.into_keys().collect();
    let mut marked = Vec::new();
    for listed in containers.iter_mut().filter(|listed| sandboxed.contains(&listed.container.pod.uid)) {
        listed.container.pod.isolation = Isolation::Detected;
        marked.push(listed.container.clone());
    }
    marked
}
