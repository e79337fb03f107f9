//! Reading the cgroups, which is how lost updates and lost stop events come to light.

use std::collections::BTreeMap;

use super::{Enforcer, Presence, Tracked};
use crate::engine::model::{Container, CpuSet, Id, Kind, Notice, Phase, Quota, Time, Weight};
use crate::engine::node::{CgroupError, Cgroups};

/// A container that has exited, although no event has said so.
pub struct Exit {
    pub id: Id,
    /// How that shows, in words for the container's history.
    pub sign: &'static str,
}

const CGROUP_IS_GONE: &str = "exited: its cgroup is gone";
const CGROUP_IS_EMPTY: &str = "exited: its cgroup is empty";

/// What a container's cgroup held at a Synchronize. `None` was not read, or could not be.
#[derive(Clone, Debug)]
pub struct CgroupValues {
    pub cpus: CpuSet,
    pub quota: Option<Quota>,
    pub weight: Option<Weight>,
    pub populated: Option<bool>,
}

impl Enforcer {
    pub fn read_all(&mut self, now: Time, cgroups: &mut dyn Cgroups) -> Vec<Exit> {
        let ids: Vec<Id> = self.containers.keys().cloned().collect();
        ids.iter().filter_map(|id| self.read_cgroup(id, now, cgroups)).collect()
    }

    /// Compares one container's cgroup with its target. Whatever is wrong becomes a due write.
    pub fn read_cgroup(&mut self, id: &Id, now: Time, cgroups: &mut dyn Cgroups) -> Option<Exit> {
        let runtime_is_busy = self.runtime_is_busy(now);
        let container = self.containers.get_mut(id).filter(|container| container.is_readable())?;
        let path = container.path()?.clone();
        match cgroups.cpus(&path) {
            Ok(cpus) => container.found_cpus(cpus, &self.machine, runtime_is_busy),
            Err(CgroupError::Missing) if container.presence() >= Presence::Seen => {
                return Some(Exit { id: id.clone(), sign: CGROUP_IS_GONE });
            }
            Err(_) => return None,
        }
        if container.manages_quota()
            && let Some(quota) = cgroups.quota(&path)
            && container.found_quota(quota.micros.is_none(), runtime_is_busy)
        {
            let message = "its cgroup had a CFS quota again, which is removed";
            self.notices.push(Notice::about(container.subject().clone(), Kind::Repaired, message));
        }
        self.notices.extend(container.take_repair(&self.machine));
        self.find_emptied(id, cgroups)
    }

    /// Looks only at whether a container has exited, which costs less than `read_cgroup`.
    pub fn find_exited(&mut self, id: &Id, cgroups: &mut dyn Cgroups) -> Option<Exit> {
        let container = self.containers.get(id).filter(|container| container.presence() >= Presence::Seen)?;
        if !cgroups.exists(container.path()?) {
            return Some(Exit { id: id.clone(), sign: CGROUP_IS_GONE });
        }
        self.find_emptied(id, cgroups)
    }

    fn find_emptied(&mut self, id: &Id, cgroups: &mut dyn Cgroups) -> Option<Exit> {
        if !self.quirks.keeps_empty_cgroups {
            return None;
        }
        let container = self.containers.get_mut(id)?;
        if cgroups.is_populated(container.path()?)? {
            container.saw_cgroup(Presence::Populated);
            return None;
        }
        // Under a sandboxing runtime the cgroup is empty all along, so only one that had processes says anything.
        (container.presence() == Presence::Populated).then(|| Exit { id: id.clone(), sign: CGROUP_IS_EMPTY })
    }

    /// Forgets what was known of the containers, to start again from a Synchronize. Returns what had been seen of
    /// their cgroups. `pod_quotas` are the removed quotas of pods.
    pub fn restart(&mut self, pod_quotas: &BTreeMap<Id, Quota>) -> BTreeMap<Id, Presence> {
        self.carried.clear();
        self.pod_quotas.restore(pod_quotas);
        let containers = std::mem::take(&mut self.containers);
        containers.into_iter().map(|(id, container)| (id, container.presence())).collect()
    }

    /// Adds a container as a Synchronize reports it, with what its cgroup holds.
    pub fn add_listed(
        &mut self,
        container: &Container,
        phase: Phase,
        presence: Presence,
        values: Option<&CgroupValues>,
    ) {
        let mut tracked = Tracked::new(container, phase);
        tracked.saw_cgroup(presence);
        if let Some(values) = values {
            tracked.found_at_synchronize(&values.cpus, values.quota.map(|quota| quota.micros.is_none()));
            if values.populated == Some(true) {
                tracked.saw_cgroup(Presence::Populated);
            }
        }
        self.containers.insert(container.id.clone(), tracked);
    }
}
