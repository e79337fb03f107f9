//! Keeps the cpuset partitions in step with their targets.

use std::collections::BTreeMap;

use crate::engine::model::{CgroupPath, CpuSet, Partition};
use crate::engine::node::Cgroups;

pub(super) struct Partitions {
    state: State,
    error: Option<String>,
}

enum State {
    /// corepin has no partitions, and does not look at anybody else's.
    Off,
    /// An earlier process may have left some.
    Inherited,
    /// This is the plan that was applied last, sorted.
    Applied(Vec<Partition>),
}

impl Partitions {
    pub fn new(inherited: bool) -> Self {
        Self { state: if inherited { State::Inherited } else { State::Off }, error: None }
    }

    pub fn may_exist(&self) -> bool {
        !matches!(self.state, State::Off)
    }

    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Takes away the CPUs that `plan` no longer has, and adds none.
    pub fn shrink(&mut self, root: &CgroupPath, mut plan: Vec<Partition>, cgroups: &mut dyn Cgroups) {
        match &self.state {
            State::Off => return,
            // What they hold is not known, so the whole plan is the only safe one.
            State::Inherited => {}
            State::Applied(applied) => {
                let held: BTreeMap<&CgroupPath, &CpuSet> =
                    applied.iter().map(|partition| (&partition.cgroup, &partition.cpus)).collect();
                for partition in &mut plan {
                    let kept = held.get(&partition.cgroup).map(|cpus| *cpus & &partition.cpus);
                    partition.cpus = kept.unwrap_or_default();
                }
            }
        }
        self.apply(root, plan, true, false, cgroups);
    }

    /// Applies `plan` if it has changed, or with `recheck` in any case. Once partitions are no longer `wanted`
    /// and the last is gone, corepin leaves the partition files alone.
    pub fn apply(
        &mut self,
        root: &CgroupPath,
        mut plan: Vec<Partition>,
        wanted: bool,
        recheck: bool,
        cgroups: &mut dyn Cgroups,
    ) {
        plan.sort();
        let is_applied = matches!(&self.state, State::Applied(applied) if *applied == plan);
        if recheck || !is_applied {
            self.error = cgroups.set_partitions(root, &plan).err().map(|error| error.to_string());
        }
        self.state = if wanted || self.error.is_some() { State::Applied(plan) } else { State::Off };
    }
}
