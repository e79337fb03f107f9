//! The host's processes, as `/proc` shows them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::engine::model::{CgroupPath, CpuSet};
use crate::util::text;

/// In the flags of `/proc/PID/stat`.
const KERNEL_THREAD: u64 = 0x0020_0000;
const WORKQUEUE_WORKER: u64 = 0x0000_0020;
const FIXED_AFFINITY: u64 = 0x0400_0000;

pub struct Process {
    pub pid: u32,
    pub name: String,
    /// The text of its `cgroup` file.
    pub cgroups: String,
    /// Where any of its threads may run.
    pub allowed: CpuSet,
    /// The different masks that its threads have.
    pub masks: BTreeSet<CpuSet>,
    /// In clock ticks since boot. With the id, it tells this process from every other.
    pub started: u64,
    flags: u64,
}

impl Process {
    pub fn is_workqueue_worker(&self) -> bool {
        self.flags & WORKQUEUE_WORKER != 0
    }

    /// For a kernel thread: whether it belongs to one CPU, from which nothing can move it.
    pub fn is_per_cpu(&self) -> bool {
        self.flags & FIXED_AFFINITY != 0 && self.allowed.len() == 1
    }

    pub fn is_in(&self, cgroup: &CgroupPath) -> bool {
        is_in(&self.cgroups, cgroup)
    }
}

/// Whether the text of a process's `cgroup` file names that cgroup, or one below. Only the last name is compared, as a
/// cgroup namespace changes the rest.
pub fn is_in(cgroups: &str, cgroup: &CgroupPath) -> bool {
    let name = format!("/{}", cgroup.name());
    let mut rests = cgroups.lines().filter_map(|path| Some(path.split_once(&name)?.1));
    rests.any(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Live user processes. One that exits while it is being read is left out.
pub fn list(proc_root: &Path) -> Vec<Process> {
    list_where(proc_root, |flags| flags & KERNEL_THREAD == 0)
}

pub fn kernel_threads(proc_root: &Path) -> Vec<Process> {
    list_where(proc_root, |flags| flags & KERNEL_THREAD != 0)
}

fn list_where(proc_root: &Path, wants_flags: impl Fn(u64) -> bool) -> Vec<Process> {
    let read = |path: &Path| fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let process = |entry: fs::DirEntry| {
        let (pid, dir) = (entry.file_name().to_str()?.parse().ok()?, entry.path());
        let stat = read(&dir.join("stat"))?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let number = |index| rest.split_whitespace().nth(index)?.parse::<u64>().ok();
        let (flags, started) = (number(6)?, number(19).unwrap_or_default());
        if rest.starts_with('Z') || !wants_flags(flags) {
            return None;
        }
        let mut masks = BTreeSet::new();
        for status in
            fs::read_dir(dir.join("task")).ok()?.flatten().filter_map(|task| read(&task.path().join("status")))
        {
            masks.insert(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.parse().ok()?);
        }
        let (allowed, cgroups) = (masks.iter().collect(), read(&dir.join("cgroup"))?);
        Some(Process { pid, name: text::name(name), cgroups, allowed, masks, started, flags })
    };
    let mut processes: Vec<Process> =
        fs::read_dir(proc_root).into_iter().flatten().flatten().filter_map(process).collect();
    processes.sort_by_key(|process| process.pid);
    processes
}
