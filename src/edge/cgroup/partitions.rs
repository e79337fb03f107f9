//! cpuset partitions. A container's cgroup can be one only if it and all its ancestors list its CPUs in
//! `cpuset.cpus.exclusive`. The ancestors are shared with any partitions that others have made, which must stay.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

use super::{children, read, write};
use crate::engine::CgroupError;
use crate::engine::model::{CgroupPath, CpuSet, Partition};

const EXCLUSIVE: &str = "cpuset.cpus.exclusive";
const PARTITION: &str = "cpuset.cpus.partition";
const NO_PARTITION: &str = "member";

/// What each cgroup's `cpuset.cpus.exclusive` lists. A parent sorts before its children.
type Lists = BTreeMap<CgroupPath, CpuSet>;

pub struct Partitions {
    hierarchy: PathBuf,
    /// The cgroups of earlier plans that may still list CPUs.
    planned_before: BTreeSet<CgroupPath>,
}

/// The cgroup, and then its ancestors.
fn lineage(cgroup: &CgroupPath) -> impl Iterator<Item = CgroupPath> {
    std::iter::successors(Some(cgroup.clone()), CgroupPath::parent)
}

impl Partitions {
    pub fn new(hierarchy: &Path) -> Self {
        Self { hierarchy: hierarchy.to_owned(), planned_before: BTreeSet::new() }
    }

    /// Goes as far as it can, and returns the first failure.
    pub fn apply(&mut self, root: &CgroupPath, plan: &[Partition]) -> Result<()> {
        let made: Vec<&Partition> = plan.iter().filter(|partition| !partition.cpus.is_empty()).collect();
        if !made.is_empty() && !self.file(root, EXCLUSIVE).exists() {
            bail!("partitions need Linux 6.11 or later, with the cpuset controller enabled");
        }
        self.planned_before.extend(plan.iter().map(|partition| partition.cgroup.clone()));
        let found = self.read_lists(root, &made);

        let ours = made.iter().map(|partition| (&partition.cgroup, &partition.cpus));
        let others = found.iter().filter(|(cgroup, _)| self.is_somebody_elses(cgroup));
        let mut wanted = Lists::new();
        for (cgroup, cpus) in ours.chain(others) {
            for level in lineage(cgroup) {
                *wanted.entry(level).or_default() |= cpus;
            }
        }

        let mut errors = Vec::new();
        // CPUs are given up from the leaves upwards, and first, so that no two siblings ever list the same one.
        for (cgroup, listed) in found.iter().rev() {
            let kept = wanted.get(cgroup).map(|cpus| cpus & listed).unwrap_or_default();
            if kept.is_empty() && self.is_partition(cgroup) {
                errors.extend(self.write(cgroup, PARTITION, NO_PARTITION).err());
            }
            if kept != *listed {
                errors.extend(self.write(cgroup, EXCLUSIVE, &kept.to_string()).err());
            }
        }
        for (cgroup, cpus) in &wanted {
            if !found.get(cgroup).is_some_and(|listed| cpus.is_subset(listed)) {
                errors.extend(self.write(cgroup, EXCLUSIVE, &cpus.to_string()).err());
            }
        }
        for partition in &made {
            errors.extend(self.set_kind(partition).err());
        }

        self.planned_before.retain(|cgroup| found.contains_key(cgroup) || wanted.contains_key(cgroup));
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// Reads what is really set: by this process, by one that crashed, or by anyone else.
    fn read_lists(&self, root: &CgroupPath, made: &[&Partition]) -> Lists {
        let mut found = Lists::new();
        let mut pending: Vec<CgroupPath> = lineage(root).collect();
        pending.extend(made.iter().flat_map(|partition| lineage(&partition.cgroup)));
        while let Some(cgroup) = pending.pop() {
            if found.contains_key(&cgroup) {
                continue;
            }
            let listed = read(&self.file(&cgroup, EXCLUSIVE)).ok().and_then(|list| list.parse::<CpuSet>().ok());
            // Below a cgroup that lists nothing there can be no partition.
            let Some(listed) = listed.and_then(CpuSet::non_empty) else { continue };
            // What a container does inside its own cgroup is its own business.
            if !self.planned_before.contains(&cgroup) {
                pending.extend(children(&self.hierarchy, &cgroup));
            }
            found.insert(cgroup, listed);
        }
        found
    }

    fn is_somebody_elses(&self, cgroup: &CgroupPath) -> bool {
        if self.planned_before.contains(cgroup) || !self.is_partition(cgroup) {
            return false;
        }
        // A container that exited while corepin was down can leave its cgroup behind, and nobody needs that partition.
        let is_container = cgroup.parent().is_some_and(|parent| parent.pod_class().is_some());
        let is_empty = read(&self.file(cgroup, "cgroup.events")).is_ok_and(|events| events.contains("populated 0"));
        !(is_container && is_empty)
    }

    fn is_partition(&self, cgroup: &CgroupPath) -> bool {
        read(&self.file(cgroup, PARTITION)).is_ok_and(|state| state != NO_PARTITION)
    }

    fn set_kind(&self, partition: &Partition) -> Result<()> {
        let cgroup = &partition.cgroup;
        let kind = if partition.isolated { "isolated" } else { "root" };
        let wrong_state = || read(&self.file(cgroup, PARTITION)).ok().filter(|state| state != kind);
        let Some(before) = wrong_state() else { return Ok(()) };
        // An invalid partition recovers only by being ended and made again.
        if before.contains("invalid") {
            self.write(cgroup, PARTITION, NO_PARTITION)?;
        }
        self.write(cgroup, PARTITION, kind)?;
        // The kernel accepts the write in any case, and reports a failure in the file.
        let Some(after) = wrong_state() else { return Ok(()) };
        self.write(cgroup, PARTITION, NO_PARTITION)?;
        Err(anyhow!("the kernel refuses a partition, as it does on a nested node and before Linux 6.11: {after}"))
    }

    fn file(&self, cgroup: &CgroupPath, name: &str) -> PathBuf {
        self.hierarchy.join(cgroup.as_str()).join(name)
    }

    fn write(&self, cgroup: &CgroupPath, name: &str, value: &str) -> Result<()> {
        match write(&self.file(cgroup, name), value) {
            Ok(()) | Err(CgroupError::Missing) => Ok(()),
            Err(CgroupError::Failed(why)) => Err(anyhow!(why)),
        }
    }
}
