//! Containers that the ledger has no room for. They are put on CPUs that are never granted, and then left alone.

use super::{Actions, Reach, workload_cgroup};
use crate::engine::model::{Change, Container, CpuSet};
use crate::engine::node::Cgroups;

/// Keeps the reply within the size of a message.
const MOST_UPDATES: usize = 10_000;

pub fn confine_untracked(containers: &[Container], cpus: &CpuSet, actions: &mut Actions, cgroups: &mut dyn Cgroups) {
    for container in containers {
        let change = Change { id: container.id.clone(), cpus: Some(cpus.clone()), mems: None, quota: None };
        let reach = Reach::of(container);
        let is_written = workload_cgroup(container).is_some_and(|path| reach.write(path, &change, cgroups).is_ok());
        if !is_written && reach.takes_updates() && actions.updates.len() < MOST_UPDATES {
            actions.updates.push(change);
        }
    }
}
