//! A *fence* is a cpuset on a cgroup above many processes, such as `system.slice`. On cgroup v2 it confines all that
//! is below it, also what starts later and while corepin is down.

use std::collections::BTreeMap;

use super::{CgroupPath, CpuSet};

/// Which fences there should be. With the default, every cgroup is as corepin found it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FenceTargets {
    /// For each cgroup outside the pods' root cgroup, but for those that are `unfenced`.
    pub host: Option<Fence>,
    pub unfenced: Vec<String>,
    /// For kubelet's cgroups of these two classes.
    pub burstable: Option<Fence>,
    pub best_effort: Option<Fence>,
    pub online: CpuSet,
    /// The offline CPUs too. A cpuset with all of these is as good as none.
    pub possible: CpuSet,
    pub isolated: CpuSet,
}

/// The administrator may have given a cgroup a cpuset too, so a fence is a rule for whatever is found there.
#[derive(Clone, Debug, PartialEq)]
pub struct Fence {
    /// The CPUs to keep the cgroup on.
    pub cpus: CpuSet,
    /// CPUs that it has besides, for the moment. Only the cgroup's file gets them.
    pub borrowed: CpuSet,
    /// It gets other CPUs too rather than have fewer than this.
    pub fewest: usize,
}

/// What it takes to undo the fences. It is saved before they are written.
pub type SavedFences = BTreeMap<CgroupPath, SavedFence>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedFence {
    /// What the administrator had set. Empty if nothing.
    pub original: CpuSet,
    /// corepin's own values that the cgroup or systemd may hold, oldest first. Any other is a new `original`.
    pub written: Vec<CpuSet>,
}

impl Fence {
    /// The CPUs for a cgroup that could use `allowed` without a fence. `isolated` CPUs take no load, so do not count.
    pub fn within(&self, allowed: &CpuSet, isolated: &CpuSet) -> CpuSet {
        let kept = allowed & &self.cpus;
        let lacking = self.fewest.saturating_sub((&kept - isolated).len());
        let added: CpuSet = (&(allowed - &kept) - isolated).iter().take(lacking).collect();
        (&kept | &added).non_empty().unwrap_or_else(|| allowed.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    #[test]
    fn a_cgroup_keeps_two_of_its_own_cpus_that_take_load() {
        let within = |cpus, allowed, isolated| {
            let fence = Fence { cpus: set(cpus), borrowed: CpuSet::new(), fewest: 2 };
            fence.within(&set(allowed), &set(isolated)).to_string()
        };
        assert_eq!(within("0-1,4-7", "0-7", ""), "0-1,4-7");
        assert_eq!(within("0-1,4-7", "0-4", ""), "0-1,4");
        assert_eq!(within("0", "0-7", ""), "0-1");
        assert_eq!(within("0,7", "0-7", "1,7"), "0,2,7");
        assert_eq!(within("0-1", "3-7", ""), "3-4");
        assert_eq!(within("0-1", "3", ""), "3");
        assert_eq!(within("0-1", "7", "7"), "7");
    }
}
