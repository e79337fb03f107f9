//! Reading the containers' cgroups. Nothing is changed here: `intake.rs` takes the readings in.

use std::collections::BTreeMap;

use super::{ContainerState, Enforcer, Presence};
use crate::engine::model::{CgroupPath, Container, ContainerId, CpuSet, Phase, Quota, QuotaTarget, Weight};
use crate::engine::node::{CgroupError, Cgroups};

pub enum CgroupReading {
    Missing,
    /// Only whether it has processes was read.
    Exists {
        populated: Option<bool>,
    },
    Values(CgroupValues),
}

/// `None` was not read, or could not be.
#[derive(Clone, Debug)]
pub struct CgroupValues {
    pub cpus: CpuSet,
    pub quota: Option<Quota>,
    pub weight: Option<Weight>,
    pub populated: Option<bool>,
}

impl CgroupReading {
    pub(super) fn populated(&self) -> Option<bool> {
        match self {
            Self::Missing => None,
            Self::Exists { populated } | Self::Values(CgroupValues { populated, .. }) => *populated,
        }
    }
}

impl Enforcer {
    pub fn read_all(&self, cgroups: &dyn Cgroups) -> BTreeMap<ContainerId, CgroupReading> {
        let reading = |state: &ContainerState| Some((state.id.clone(), self.read_values(state, state.phase, cgroups)?));
        self.containers.values().filter_map(reading).collect()
    }

    /// For a container that an event shows to have reached `phase`, and that may be new.
    pub fn read(&self, container: &Container, phase: Phase, cgroups: &dyn Cgroups) -> Option<CgroupReading> {
        match self.containers.get(&container.id) {
            Some(state) => self.read_values(state, phase.max(state.phase), cgroups),
            None => self.read_values(&ContainerState::new(container, phase), phase, cgroups),
        }
    }

    /// Only what shows whether the container has exited, which costs less than `read`.
    pub fn read_liveness(&self, id: &ContainerId, cgroups: &dyn Cgroups) -> Option<CgroupReading> {
        let path = self.containers.get(id).filter(|state| state.cgroup.presence >= Presence::Seen)?.path.as_ref()?;
        if !cgroups.exists(path) {
            return Some(CgroupReading::Missing);
        }
        Some(CgroupReading::Exists { populated: self.read_populated(path, cgroups) })
    }

    pub fn has_exited(&self, id: &ContainerId, reading: &CgroupReading) -> bool {
        match reading {
            CgroupReading::Missing => self.presence(id) >= Presence::Seen,
            // Under a sandboxing runtime the cgroup is empty all along, so only one that had processes says anything.
            _ => reading.populated() == Some(false) && self.presence(id) == Presence::Populated,
        }
    }

    pub(super) fn read_values(
        &self,
        state: &ContainerState,
        phase: Phase,
        cgroups: &dyn Cgroups,
    ) -> Option<CgroupReading> {
        // Before the start event a cgroup may be half made, and no workload runs in it.
        let path =
            state.path.as_ref().filter(|_| phase >= Phase::Starting || state.cgroup.presence >= Presence::Seen)?;
        let cpus = match cgroups.cpus(path) {
            Ok(cpus) => cpus,
            Err(CgroupError::Missing) => return Some(CgroupReading::Missing),
            Err(CgroupError::Failed(_)) => return None,
        };
        let manages_quota = state.target.as_ref().is_some_and(|target| target.quota != QuotaTarget::Untouched);
        let quota = if manages_quota { cgroups.quota(path) } else { None };
        Some(CgroupReading::Values(CgroupValues {
            cpus,
            quota,
            weight: None,
            populated: self.read_populated(path, cgroups),
        }))
    }

    fn read_populated(&self, path: &CgroupPath, cgroups: &dyn Cgroups) -> Option<bool> {
        if self.quirks.keeps_empty_cgroups { cgroups.is_populated(path) } else { None }
    }
}
