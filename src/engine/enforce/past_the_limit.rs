//! Containers that the ledger has no room for. They are put on CPUs that are never granted, and then left alone.

use super::{Actions, MovedBy, workload_cgroup};
use crate::engine::model::{Change, Container, CpuSet};
use crate::engine::node::Cgroups;

/// Keeps the reply within the size of a message.
const MOST_UPDATES: usize = 10_000;

pub(super) fn confine_past_the_limit(
    containers: &[Container],
    cpus: &CpuSet,
    actions: &mut Actions,
    cgroups: &mut dyn Cgroups,
) {
    for container in containers {
        let change = Change::of_cpus(container.id.clone(), cpus.clone());
        let moved_by = MovedBy::of(container);
        let is_written = workload_cgroup(container).is_some_and(|path| moved_by.write(path, &change, cgroups).is_ok());
        if !is_written && moved_by.takes_updates() && actions.updates.len() < MOST_UPDATES {
            actions.updates.push(change);
        }
    }
}
