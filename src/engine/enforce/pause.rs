//! Keeps each pod's pause container on its CPUs. NRI cannot change one, so its cgroup is written.

use std::collections::{BTreeMap, BTreeSet};

use super::Recheck;
use crate::engine::model::{CgroupPath, Change, ContainerId, CpuSet, PodUid};
use crate::engine::node::{CgroupError, Cgroups};

#[derive(Default)]
pub(super) struct PauseContainers {
    /// The targets that have been seen to.
    done: BTreeMap<PodUid, (CgroupPath, CpuSet)>,
    errors: BTreeMap<PodUid, String>,
    /// The cgroups that were found to exist.
    seen: BTreeMap<PodUid, CgroupPath>,
}

impl PauseContainers {
    pub fn write_error(&self) -> Option<&str> {
        self.errors.values().next().map(String::as_str)
    }

    pub fn seen(&self, uid: &PodUid) -> Option<&CgroupPath> {
        self.seen.get(uid)
    }

    /// `files_only` has the UIDs of the pods of which systemd must not be told anything.
    pub fn enforce(
        &mut self,
        targets: &BTreeMap<PodUid, (CgroupPath, CpuSet)>,
        recheck: &Recheck,
        files_only: &BTreeSet<&str>,
        cgroups: &mut dyn Cgroups,
    ) {
        self.done.retain(|uid, done| *recheck != Recheck::Everything && targets.get(uid) == Some(done));
        self.errors.retain(|uid, _| self.done.contains_key(uid));
        self.seen.retain(|uid, seen| targets.get(uid).is_some_and(|(cgroup, _)| cgroup == seen));
        if cgroups.obstacle().is_some() {
            return;
        }
        for (uid, target @ (cgroup, cpus)) in targets {
            if self.done.contains_key(uid) {
                continue;
            }
            self.done.insert(uid.clone(), target.clone());
            // CRI-O runs most pods without a pause container.
            let Ok(found) = cgroups.cpus(cgroup) else { continue };
            self.seen.insert(uid.clone(), cgroup.clone());
            if found == *cpus {
                continue;
            }
            let change = Change::of_cpus(ContainerId::default(), cpus.clone());
            let written = if files_only.contains(&**uid) {
                cgroups.write_files(cgroup, &change)
            } else {
                cgroups.write(cgroup, &change)
            };
            if let Err(CgroupError::Failed(why)) = written {
                self.errors.insert(uid.clone(), why);
            }
        }
    }
}
