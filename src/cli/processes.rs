//! The host's processes, as `/proc` shows them.

use std::fs;
use std::path::Path;

use crate::engine::model::CpuSet;
use crate::util::text;

/// In the flags of `/proc/PID/stat`.
const KERNEL_THREAD: u64 = 0x0020_0000;

pub struct Process {
    pub pid: u32,
    pub name: String,
    /// The text of its `cgroup` file.
    pub cgroups: String,
    /// Where any of its threads may run.
    pub allowed: CpuSet,
    /// Whether each of its threads may run on a single CPU only.
    pub one_cpu_per_thread: bool,
}

/// Live user processes. One that exits while it is being read is left out.
pub fn list(proc_root: &Path) -> Vec<Process> {
    let read = |path: &Path| fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let process = |entry: fs::DirEntry| {
        let (pid, dir) = (entry.file_name().to_str()?.parse().ok()?, entry.path());
        let stat = read(&dir.join("stat"))?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        if rest.starts_with('Z') || rest.split(' ').nth(6)?.parse::<u64>().ok()? & KERNEL_THREAD != 0 {
            return None;
        }
        let mut allowed = CpuSet::new();
        let mut one_cpu_per_thread = true;
        for status in
            fs::read_dir(dir.join("task")).ok()?.flatten().filter_map(|task| read(&task.path().join("status")))
        {
            let mask: CpuSet = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.parse().ok()?;
            one_cpu_per_thread &= mask.len() == 1;
            allowed |= &mask;
        }
        Some(Process { pid, name: text::name(name), cgroups: read(&dir.join("cgroup"))?, allowed, one_cpu_per_thread })
    };
    fs::read_dir(proc_root).into_iter().flatten().flatten().filter_map(process).collect()
}
