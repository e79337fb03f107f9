//! What the manager needs of the kernel. The daemon passes real cgroups; tests and `simulate` pass models.

use crate::engine::ledger::Change;
use crate::engine::model::{CgroupPath, CpuSet, Quota, Weight};

#[derive(Debug, PartialEq)]
pub enum CgroupError {
    /// The cgroup does not exist.
    Missing,
    Failed(String),
}

/// A container's cgroup that should be a cpuset partition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub cgroup: CgroupPath,
    pub cpus: CpuSet,
    pub isolated: bool,
}

pub trait Cgroups {
    /// Why cgroups cannot be written, if they cannot.
    fn obstacle(&self) -> Option<&str>;

    /// False only if it is known to be missing.
    fn exists(&mut self, cgroup: &CgroupPath) -> bool {
        self.cpus(cgroup) != Err(CgroupError::Missing)
    }

    /// Whether any process is in it or below it, if that can be told.
    fn is_populated(&mut self, _cgroup: &CgroupPath) -> Option<bool> {
        None
    }

    /// The configured cpuset; empty where there is none.
    fn cpus(&mut self, cgroup: &CgroupPath) -> Result<CpuSet, CgroupError>;

    fn quota(&mut self, cgroup: &CgroupPath) -> Option<Quota>;

    fn weight(&mut self, cgroup: &CgroupPath) -> Option<Weight>;

    fn write(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError>;

    /// Whether some writes have yet to be repeated to systemd.
    fn has_pending_writes(&self) -> bool {
        false
    }

    /// The runtime is about to apply `change`, which an earlier write must not undo afterwards.
    fn supersede(&mut self, _cgroup: &CgroupPath, _change: &Change) {}

    /// Lets the pods' own cgroups below `root` use `cpus`, after these have come online.
    fn widen_pods(&mut self, root: &CgroupPath, cpus: &CpuSet);

    /// Makes `plan` the only partitions below `root`. `recheck` distrusts what earlier calls did.
    fn partition(&mut self, root: &CgroupPath, plan: &[Partition], recheck: bool) -> Result<(), String>;
}

/// A machine whose cgroups are out of reach.
pub struct NoCgroups;

impl Cgroups for NoCgroups {
    fn obstacle(&self) -> Option<&str> {
        Some("there are no cgroups")
    }

    fn cpus(&mut self, _: &CgroupPath) -> Result<CpuSet, CgroupError> {
        Err(CgroupError::Missing)
    }

    fn quota(&mut self, _: &CgroupPath) -> Option<Quota> {
        None
    }

    fn weight(&mut self, _: &CgroupPath) -> Option<Weight> {
        None
    }

    fn write(&mut self, _: &CgroupPath, _: &Change) -> Result<(), CgroupError> {
        Err(CgroupError::Missing)
    }

    fn widen_pods(&mut self, _: &CgroupPath, _: &CpuSet) {}

    fn partition(&mut self, _: &CgroupPath, _: &[Partition], _: bool) -> Result<(), String> {
        Ok(())
    }
}
