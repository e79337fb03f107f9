//! cpuset partitions. A container's cgroup can be one only if every ancestor lists its CPUs as exclusive.

use std::collections::BTreeMap;
use std::path::Path;

use super::{children, read, write};
use crate::engine::manager::{CgroupError, Partition};
use crate::engine::model::{CgroupPath, CpuSet};

const EXCLUSIVE: &str = "cpuset.cpus.exclusive";
const PARTITION: &str = "cpuset.cpus.partition";

/// What each cgroup's `cpuset.cpus.exclusive` holds. A parent sorts before its children.
#[derive(Default)]
pub struct Chain(BTreeMap<CgroupPath, CpuSet>);

fn lineage(cgroup: &CgroupPath) -> impl Iterator<Item = CgroupPath> {
    std::iter::successors(Some(cgroup.clone()), CgroupPath::parent)
}

impl Chain {
    pub fn apply(
        &mut self,
        hierarchy: &Path,
        root: &CgroupPath,
        plan: &[Partition],
        recheck: bool,
    ) -> Result<(), String> {
        let file = |cgroup: &CgroupPath, name: &str| hierarchy.join(cgroup.as_str()).join(name);
        if !plan.is_empty() && !file(root, EXCLUSIVE).exists() {
            return Err("partitions need Linux 6.7 or later, with the cpuset controller enabled".into());
        }
        let mut wanted = BTreeMap::<CgroupPath, CpuSet>::new();
        for partition in plan {
            lineage(&partition.cgroup).for_each(|cgroup| *wanted.entry(cgroup).or_default() |= &partition.cpus);
        }
        if recheck {
            self.discover(hierarchy, root, &wanted);
        }

        let mut trouble = None;
        let mut put = |cgroup: &CgroupPath, name: &str, value: &str| match write(&file(cgroup, name), value) {
            Ok(()) | Err(CgroupError::Missing) => true,
            Err(CgroupError::Failed(why)) => trouble.get_or_insert(why).is_empty(),
        };
        // CPUs are given up from the leaves upwards, so that no two siblings ever list the same one.
        for (cgroup, held) in self.0.iter_mut().rev() {
            let kept = wanted.get(cgroup).map(|cpus| cpus & held).unwrap_or_default();
            if kept.is_empty() && read(&file(cgroup, PARTITION)).is_ok_and(|state| state != "member") {
                put(cgroup, PARTITION, "member");
            }
            if kept != *held && put(cgroup, EXCLUSIVE, &kept.to_string()) {
                *held = kept;
            }
        }
        self.0.retain(|_, held| !held.is_empty());
        let mut grown = Vec::new();
        for (cgroup, cpus) in &wanted {
            if self.0.get(cgroup) != Some(cpus) && put(cgroup, EXCLUSIVE, &cpus.to_string()) {
                self.0.insert(cgroup.clone(), cpus.clone());
                grown.push(cgroup);
            }
        }

        let mut invalid = None;
        for Partition { cgroup, isolated, .. } in
            plan.iter().filter(|partition| recheck || grown.contains(&&partition.cgroup))
        {
            let kind = if *isolated { "isolated" } else { "root" };
            let state = || read(&file(cgroup, PARTITION)).ok().filter(|state| state != kind);
            if let Some(before) = state() {
                // An invalid partition recovers only by way of `member`.
                if before.contains("invalid") {
                    put(cgroup, PARTITION, "member");
                }
                put(cgroup, PARTITION, kind);
                // The kernel accepts the write and reports failure in the file.
                if let Some(after) = state() {
                    put(cgroup, PARTITION, "member");
                    invalid
                        .get_or_insert(format!("the kernel refuses a partition, as it does on a nested node: {after}"));
                }
            }
        }
        trouble.or(invalid).map_or(Ok(()), Err)
    }

    /// Reads what is really set, by this process, by one that crashed, or by anyone else.
    fn discover(&mut self, hierarchy: &Path, root: &CgroupPath, wanted: &BTreeMap<CgroupPath, CpuSet>) {
        let listed = |cgroup: &CgroupPath| {
            read(&hierarchy.join(cgroup.as_str()).join(EXCLUSIVE)).ok()?.parse::<CpuSet>().ok()?.non_empty()
        };
        let mut pending: Vec<CgroupPath> = lineage(root).chain(wanted.keys().cloned()).collect();
        self.0.clear();
        while let Some(cgroup) = pending.pop() {
            if let Some(cpus) = listed(&cgroup).filter(|_| !self.0.contains_key(&cgroup)) {
                if lineage(&cgroup).any(|ancestor| ancestor == *root) {
                    pending.extend(children(hierarchy, &cgroup));
                }
                self.0.insert(cgroup, cpus);
            }
        }
    }
}
