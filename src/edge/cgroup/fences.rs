//! The files behind fences: the record of what they have replaced, and what the host's services are bound to.
//!
//! The record lies beside the NRI socket. That is a tmpfs, so it can be saved while the runtime waits, and it lasts
//! exactly as long as the cgroups do, even if the state directory is lost.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::file::read_list;
use super::{CgroupFs, children, read};
use crate::engine::Cgroups;
use crate::engine::model::{CgroupPath, CpuSet, SavedFence, SavedFences};
use crate::util::files;

const MAX_RECORD_BYTES: usize = 16 << 20;
/// The runtime may be waiting. A host has about a hundred cgroups besides its pods'.
const MOST_CGROUPS_READ: usize = 2000;

pub struct FenceFiles {
    record: PathBuf,
    proc_root: PathBuf,
    saved: Option<SavedFences>,
}

/// A later release may add keys, and must keep these.
#[derive(Serialize, Deserialize)]
struct Entry {
    original: CpuSet,
    written: Vec<CpuSet>,
}

impl FenceFiles {
    pub fn new(nri_socket: &Path, proc_root: &Path) -> Self {
        Self { record: nri_socket.with_file_name("corepin-fences.json"), proc_root: proc_root.to_owned(), saved: None }
    }

    pub fn load(&self) -> SavedFences {
        let parsed = files::read(&self.record, MAX_RECORD_BYTES)
            .and_then(|bytes| Ok(serde_json::from_slice::<BTreeMap<String, Entry>>(&bytes)?));
        if let Err(error) = &parsed
            && error.kind() != io::ErrorKind::NotFound
        {
            let file = self.record.display();
            tracing::warn!(%file, %error, "cannot read the record of the fences; those that are left stay until a reboot");
        }
        let entry = |(cgroup, Entry { original, written }): (String, Entry)| {
            Some((CgroupPath::parse(&cgroup)?, SavedFence { original, written }))
        };
        parsed.unwrap_or_default().into_iter().filter_map(entry).collect()
    }

    pub fn save(&mut self, fences: &SavedFences) -> Result<()> {
        let outcome = if fences.is_empty() {
            if self.record.exists() { fs::remove_file(&self.record) } else { Ok(()) }
        } else if self.saved.as_ref() == Some(fences) && self.record.exists() {
            Ok(())
        } else {
            let entry = |(cgroup, SavedFence { original, written }): (CgroupPath, SavedFence)| {
                (format!("/{}", cgroup.as_str()), Entry { original, written })
            };
            let entries: BTreeMap<String, Entry> = fences.clone().into_iter().map(entry).collect();
            files::replace(&self.record, &serde_json::to_vec(&entries)?)
        };
        outcome
            .map_err(|error| anyhow!("cannot save {}: {error}; make its directory writable", self.record.display()))?;
        self.saved = Some(fences.clone());
        Ok(())
    }

    /// A cgroup's own cpuset is systemd's `AllowedCPUs`, and its first process's affinity is `CPUAffinity`.
    pub fn bound_below(&self, hierarchy: &Path, top: &CgroupPath) -> Vec<(CgroupPath, CpuSet)> {
        let mut bound = Vec::new();
        let mut pending = vec![top.clone()];
        for _ in 0..MOST_CGROUPS_READ {
            let Some(cgroup) = pending.pop() else { break };
            let dir = hierarchy.join(cgroup.as_str());
            let own_cpuset = read_list(&dir.join("cpuset.cpus")).ok().and_then(CpuSet::non_empty);
            if let Some(cpus) = own_cpuset.filter(|_| cgroup != *top) {
                bound.push((cgroup, cpus));
                continue;
            }
            pending.extend(children(hierarchy, &cgroup));
            bound.extend(self.affinity_of_first_process(&dir).map(|cpus| (cgroup, cpus)));
        }
        bound
    }

    fn affinity_of_first_process(&self, dir: &Path) -> Option<CpuSet> {
        let pid: u32 = read(&dir.join("cgroup.procs")).ok()?.lines().next()?.parse().ok()?;
        let status = read(&self.proc_root.join(format!("{pid}/status"))).ok()?;
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.parse().ok()
    }
}

impl CgroupFs {
    /// The cgroups that still hold a cpuset of corepin's.
    pub fn standing_fences(&self) -> Vec<CgroupPath> {
        let stands = |(cgroup, saved): &(CgroupPath, SavedFence)| {
            self.cpus(cgroup).is_ok_and(|found| found != saved.original && saved.written.contains(&found))
        };
        self.saved_fences().into_iter().filter(stands).map(|(cgroup, _)| cgroup).collect()
    }
}
