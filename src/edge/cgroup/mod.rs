//! The edge that reads and writes cgroups, v1 and v2.

mod cpuset;
mod dbus;
mod effective;
mod fences;
mod file;
mod partitions;
mod systemd;
#[cfg(test)]
mod tests;
pub mod usage;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use cpuset::{crun_leaf, subdirectories, write_cpuset};
use fences::FenceFiles;
use file::{read_list, write};
use nix::sys::statfs;
use nix::unistd::{AccessFlags, access};
use partitions::Partitions;
use systemd::Systemd;

use crate::engine::model::{
    CgroupPath, Change, ContainerId, CpuSet, DEFAULT_PERIOD, Partition, PodsCpuset, Quota, SavedFences, Usage, Weight,
};
use crate::engine::{CgroupError, Cgroups};
use crate::util::files::read_value as read;

pub struct CgroupFs {
    /// On v2 these four are the same.
    cpuset_root: PathBuf,
    cpu_root: PathBuf,
    cpuacct_root: PathBuf,
    pids_root: PathBuf,
    unified: bool,
    keeps_affinity: bool,
    obstacle: Option<String>,
    systemd: Option<Systemd>,
    partitions: Partitions,
    fences: Option<FenceFiles>,
    writes: u64,
}

impl CgroupFs {
    pub fn new(root: &Path) -> Self {
        let unified = !root.join("cpuset").is_dir();
        let v1_cpu = ["cpu", "cpu,cpuacct"].iter().map(|name| root.join(name)).find(|dir| dir.is_dir());
        let (cpuset_root, cpu_root) = match unified {
            true => (root.to_owned(), root.to_owned()),
            false => (root.join("cpuset"), v1_cpu.unwrap_or_else(|| root.join("cpu"))),
        };
        // Not the hierarchy's own folder: that is mode 555, and corepin cannot override permissions.
        let probe = Some(cpuset_root.join("cgroup.procs")).filter(|file| file.exists()).unwrap_or(cpuset_root.clone());
        let obstacle = if unified && !root.join("cgroup.controllers").exists() {
            Some(format!("no cgroups are mounted at {} (see --cgroup-root)", root.display()))
        } else {
            let error = access(&probe, AccessFlags::W_OK).err();
            error.map(|error| format!("the cgroups at {} cannot be written: {}", root.display(), error.desc()))
        };
        let pids_root = if unified { root.to_owned() } else { root.join("pids") };
        // Most systems mount cpuacct together with cpu.
        let cpuacct_root =
            Some(root.join("cpuacct")).filter(|dir| !unified && dir.is_dir()).unwrap_or(cpu_root.clone());
        Self {
            cpuacct_root,
            partitions: Partitions::new(&cpuset_root),
            cpuset_root,
            cpu_root,
            pids_root,
            unified,
            keeps_affinity: kernel_version().is_some_and(|version| version >= (6, 2)),
            obstacle,
            systemd: None,
            fences: None,
            writes: 0,
        }
    }

    /// Has writes to a unit's cgroup repeated to systemd, which would otherwise undo them at a reload.
    pub fn with_systemd(mut self, socket: &Path) -> Self {
        let kind = statfs::statfs(&self.cpuset_root).map(|stats| stats.filesystem_type());
        // A copy of a cgroup tree has no systemd behind it.
        if kind.is_ok_and(|kind| kind == statfs::CGROUP_SUPER_MAGIC || kind == statfs::CGROUP2_SUPER_MAGIC) {
            self.systemd = Some(Systemd::new(socket));
        }
        self
    }

    pub fn with_fences(mut self, nri_socket: &Path, proc_root: &Path) -> Self {
        self.fences = Some(FenceFiles::new(nri_socket, proc_root));
        self
    }

    pub fn is_unified(&self) -> bool {
        self.unified
    }

    pub fn writes(&self) -> u64 {
        self.writes
    }

    pub fn systemd_trouble(&self) -> Option<String> {
        self.systemd.as_ref()?.trouble()
    }

    /// Waits for the last writes to be repeated to systemd.
    pub fn finish(&self, timeout: Duration) {
        if let Some(systemd) = &self.systemd {
            systemd.drain(timeout);
        }
    }

    fn read_quota(&self, dir: &Path) -> Option<Quota> {
        if self.unified {
            let max = read(&dir.join("cpu.max")).ok()?;
            let mut words = max.split_whitespace();
            let micros = words.next()?.parse().ok();
            return Some(Quota {
                micros,
                period: words.next().and_then(|word| word.parse().ok()).unwrap_or(DEFAULT_PERIOD),
            });
        }
        let micros = read(&dir.join("cpu.cfs_quota_us")).ok()?.parse().ok();
        let period = read(&dir.join("cpu.cfs_period_us")).ok().and_then(|period| period.parse().ok());
        Some(Quota { micros, period: period.unwrap_or(DEFAULT_PERIOD) })
    }

    fn tell_systemd(&mut self, cgroup: &CgroupPath, change: &Change) {
        let is_unit = [".scope", ".slice", ".service"].iter().any(|end| cgroup.name().ends_with(end));
        if let Some(systemd) = self.systemd.as_mut().filter(|_| is_unit) {
            // On v1 systemd leaves cpusets alone.
            let (cpus, mems) = if self.unified { (change.cpus.clone(), change.mems.clone()) } else { (None, None) };
            systemd.set(cgroup.name(), self.cpu_root.join(cgroup.as_str()), Change { cpus, mems, ..change.clone() });
        }
    }

    fn write_quota(&mut self, dir: &Path, quota: Quota) -> Result<(), CgroupError> {
        let micros = |unlimited: &str| quota.micros.map_or(unlimited.to_owned(), |micros| micros.to_string());
        let (file, value) = match self.unified {
            true => ("cpu.max", format!("{} {}", micros("max"), quota.period)),
            false => ("cpu.cfs_quota_us", micros("-1")),
        };
        self.writes += 1;
        write(&dir.join(file), &value)?;
        match crun_leaf(dir).map(|leaf| leaf.join(file)) {
            Some(in_leaf) if in_leaf.exists() => write(&in_leaf, &value),
            _ => Ok(()),
        }
    }
}

impl Cgroups for CgroupFs {
    fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    fn keeps_affinity(&self) -> bool {
        self.keeps_affinity
    }

    fn exists(&self, cgroup: &CgroupPath) -> bool {
        self.cpuset_root.join(cgroup.as_str()).try_exists().unwrap_or(true)
    }

    /// Not by `cgroup.procs`, which leaves out child cgroups and, on v1, other PID namespaces.
    fn is_populated(&self, cgroup: &CgroupPath) -> Option<bool> {
        let (file, key) = if self.unified { ("cgroup.events", "populated ") } else { ("pids.current", "") };
        let text = read(&self.pids_root.join(cgroup.as_str()).join(file)).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key)).map(|count| count != "0")
    }

    fn has_children_to_move(&self, cgroup: &CgroupPath) -> bool {
        let dir = self.cpuset_root.join(cgroup.as_str());
        !self.unified && !subdirectories(&crun_leaf(&dir).unwrap_or(dir)).is_empty()
    }

    fn cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, CgroupError> {
        let dir = self.cpuset_root.join(cgroup.as_str());
        let outer = read_list(&dir.join("cpuset.cpus"))?;
        let Some(leaf) = crun_leaf(&dir) else { return Ok(outer) };
        // Under crun both levels limit the processes. An empty list sets no limit.
        let leaf = read_list(&leaf.join("cpuset.cpus")).unwrap_or_default();
        if outer.is_empty() {
            return Ok(leaf);
        }
        Ok((&leaf & &outer).non_empty().unwrap_or(outer))
    }

    fn pods_cpuset(&self, root: &CgroupPath) -> PodsCpuset {
        self.read_pods_cpuset(root)
    }

    fn quota(&self, cgroup: &CgroupPath) -> Option<Quota> {
        let dir = self.cpu_root.join(cgroup.as_str());
        let outer = self.read_quota(&dir)?;
        if outer.micros.is_some() {
            return Some(outer);
        }
        Some(crun_leaf(&dir).and_then(|leaf| self.read_quota(&leaf)).unwrap_or(outer))
    }

    fn weight(&self, cgroup: &CgroupPath) -> Option<Weight> {
        let dir = self.cpu_root.join(cgroup.as_str());
        let number = |file: &str| read(&dir.join(file)).ok()?.parse().ok();
        if self.unified { number("cpu.weight").map(Weight::V2) } else { number("cpu.shares").map(Weight::V1) }
    }

    fn usage(&self, cgroup: &CgroupPath) -> Option<Usage> {
        self.read_usage(cgroup)
    }

    fn write(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError> {
        self.write_files(cgroup, change)?;
        self.tell_systemd(cgroup, change);
        Ok(())
    }

    fn write_files(&mut self, cgroup: &CgroupPath, change: &Change) -> Result<(), CgroupError> {
        let dir = self.cpuset_root.join(cgroup.as_str());
        if let Some(mems) = &change.mems {
            self.writes += 1;
            write_cpuset(&dir, "cpuset.mems", mems, self.unified)?;
        }
        if let Some(cpus) = &change.cpus {
            self.writes += 1;
            write_cpuset(&dir, "cpuset.cpus", cpus, self.unified)?;
        }
        if let Some(quota) = change.quota {
            self.write_quota(&self.cpu_root.join(cgroup.as_str()), quota)?;
        }
        Ok(())
    }

    fn has_pending_writes(&self) -> bool {
        self.systemd.as_ref().is_some_and(Systemd::is_busy)
    }

    fn supersede(&mut self, cgroup: &CgroupPath, change: &Change) {
        self.tell_systemd(cgroup, change);
    }

    /// v1 takes an offline CPU out of every cpuset for good, and a container cannot have what its pod lacks.
    fn widen_pods(&mut self, root: &CgroupPath, cpus: &CpuSet) {
        let mut pending = if self.unified { Vec::new() } else { children(&self.cpuset_root, root) };
        while let Some(cgroup) = pending.pop() {
            let is_pod = cgroup.pod_class().is_some();
            if is_pod || cgroup.parent().as_ref() == Some(root) {
                let _ = write(&self.cpuset_root.join(cgroup.as_str()).join("cpuset.cpus"), &cpus.to_string());
                pending.extend(if is_pod { Vec::new() } else { children(&self.cpuset_root, &cgroup) });
            }
        }
    }

    fn set_partitions(&mut self, root: &CgroupPath, plan: &[Partition]) -> Result<()> {
        if self.unified {
            self.partitions.apply(root, plan)
        } else if plan.iter().all(|partition| partition.cpus.is_empty()) {
            Ok(())
        } else {
            Err(anyhow!("partitions need cgroup v2, and this node has v1"))
        }
    }

    fn can_fence(&self) -> bool {
        self.unified && self.obstacle.is_none() && self.fences.is_some()
    }

    fn children(&self, parent: Option<&CgroupPath>) -> Vec<CgroupPath> {
        let mut all = children_at(&self.cpuset_root, parent.map_or("", CgroupPath::as_str));
        // systemd gives these units cgroups too, which hold a process only for a moment.
        all.retain(|cgroup| ![".mount", ".socket", ".swap"].iter().any(|end| cgroup.name().ends_with(end)));
        all
    }

    fn bound_below(&self, cgroup: &CgroupPath) -> Vec<(CgroupPath, CpuSet)> {
        self.fences.as_ref().map(|files| files.bound_below(&self.cpuset_root, cgroup)).unwrap_or_default()
    }

    fn saved_fences(&self) -> SavedFences {
        self.fences.as_ref().map(FenceFiles::load).unwrap_or_default()
    }

    fn save_fences(&mut self, fences: &SavedFences) -> Result<()> {
        self.fences.as_mut().map_or(Ok(()), |files| files.save(fences))
    }

    fn write_fence(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> Result<(), CgroupError> {
        self.writes += 1;
        write(&self.cpuset_root.join(cgroup.as_str()).join("cpuset.cpus"), &cpus.to_string())
    }

    fn tell_systemd_of_fence(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) {
        // Any other scope may be a container. systemd would apply its list of devices again, and close its GPU.
        if !cgroup.name().ends_with(".scope") || cgroup.name() == "init.scope" {
            self.tell_systemd(cgroup, &Change::of_cpus(ContainerId::default(), cpus.clone()));
        }
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let names = nix::sys::utsname::uname().ok()?;
    let mut numbers = names.release().to_str()?.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

fn children(hierarchy: &Path, parent: &CgroupPath) -> Vec<CgroupPath> {
    children_at(hierarchy, parent.as_str())
}

fn children_at(hierarchy: &Path, parent: &str) -> Vec<CgroupPath> {
    let child = |dir: PathBuf| CgroupPath::parse(&format!("/{parent}/{}", dir.file_name()?.to_str()?));
    subdirectories(&hierarchy.join(parent)).into_iter().filter_map(child).collect()
}
