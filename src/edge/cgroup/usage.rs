//! Reading CPU counters: those of a cgroup, and those of the CPUs themselves.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::CgroupFs;
use crate::engine::model::{CgroupPath, Usage};
use crate::engine::report::Report;
use crate::engine::report::load::{Counters, CpuTime, Sample, Throttling};
use crate::util::files::read_value as read;

/// The unit of `/proc/stat`. Linux fixes it at this on every architecture that Kubernetes runs on.
const MILLIS_PER_TICK: u64 = 10;

impl CgroupFs {
    /// The counters of every CPU, and of every container in `report`. That is four files for each container, so the
    /// daemon does not do this on its main thread.
    pub fn sample(&self, report: &Report, proc_root: &Path) -> Sample {
        let cpus = parse_cpu_times(&read(&proc_root.join("stat")).unwrap_or_default());
        let mut containers = BTreeMap::new();
        for container in &report.containers {
            let cgroup = container.cgroup.as_deref().and_then(CgroupPath::parse);
            let pod_cgroup = container.pod_cgroup.as_deref().and_then(CgroupPath::parse);
            let counters = Counters {
                usage: cgroup.as_ref().and_then(|cgroup| self.read_usage(cgroup)),
                throttling: cgroup.and_then(|cgroup| self.throttling(&cgroup)),
                pod_throttling: pod_cgroup.and_then(|cgroup| self.throttling(&cgroup)),
            };
            containers.insert(container.id.clone(), counters);
        }
        Sample { cpus, containers }
    }

    pub fn throttling(&self, cgroup: &CgroupPath) -> Option<Throttling> {
        let stats = read(&self.cpu_root.join(cgroup.as_str()).join("cpu.stat")).ok()?;
        Some(Throttling { periods: field(&stats, "nr_periods ")?, throttled: field(&stats, "nr_throttled ")? })
    }

    /// The engine samples through this, so it reads two small files and no more.
    pub(super) fn read_usage(&self, cgroup: &CgroupPath) -> Option<Usage> {
        let dir = self.cpuacct_root.join(cgroup.as_str());
        let used = if self.unified {
            Duration::from_micros(field(&read(&dir.join("cpu.stat")).ok()?, "usage_usec ")?)
        } else {
            Duration::from_nanos(read(&dir.join("cpuacct.usage")).ok()?.parse().ok()?)
        };
        Some(Usage { used, waited: self.read_waited(cgroup) })
    }

    /// From the kernel's pressure stall information (PSI), which can be turned off.
    fn read_waited(&self, cgroup: &CgroupPath) -> Option<Duration> {
        let pressure = read(&self.pressure_root().join(cgroup.as_str()).join("cpu.pressure")).ok()?;
        let some = pressure.lines().find(|line| line.starts_with("some "))?;
        some.rsplit_once("total=")?.1.parse().ok().map(Duration::from_micros)
    }

    /// Only cgroup v2 has PSI. Most v1 systems mount a v2 hierarchy too, and runc puts containers into both.
    fn pressure_root(&self) -> PathBuf {
        if self.unified { self.cpu_root.clone() } else { self.cpu_root.with_file_name("unified") }
    }
}

fn field(stats: &str, key: &str) -> Option<u64> {
    stats.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}

fn parse_cpu_times(stat: &str) -> BTreeMap<usize, CpuTime> {
    stat.lines().filter_map(parse_cpu_time).collect()
}

/// `None` for any line of `/proc/stat` but that of a single CPU.
fn parse_cpu_time(line: &str) -> Option<(usize, CpuTime)> {
    let (cpu, rest) = line.strip_prefix("cpu")?.split_once(' ')?;
    let ticks: Vec<u64> = rest.split_whitespace().map_while(|word| word.parse().ok()).collect();
    // The columns after these, the time of guests, are a part of `user` and `nice`.
    let [user, nice, system, idle, iowait, irq, softirq, steal] = *ticks.first_chunk()?;
    let sum = |ticks: &[u64]| {
        Duration::from_millis(ticks.iter().copied().fold(0, u64::saturating_add).saturating_mul(MILLIS_PER_TICK))
    };
    // Time that a hypervisor stole was not there to be used, so it counts as busy.
    let busy = sum(&[user, nice, system, irq, softirq, steal]);
    Some((cpu.parse().ok()?, CpuTime { busy, idle: sum(&[idle, iowait]) }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const PRESSURE: &str = "some avg10=1.00 avg60=0.50 avg300=0.10 total=250000\nfull avg10=0.00 total=7\n";

    fn usage_in(files: &[(&str, &str)]) -> Option<Usage> {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        CgroupFs::new(root.path()).read_usage(&CgroupPath::parse("/app").unwrap())
    }

    #[test]
    fn usage_is_read_from_every_layout_and_waiting_only_where_there_is_psi() {
        let without_psi = Usage { used: Duration::from_millis(1500), waited: None };
        let with_psi = Usage { waited: Some(Duration::from_millis(250)), ..without_psi };
        let v2 = ("app/cpu.stat", "usage_usec 1500000\nuser_usec 9\n");
        assert_eq!(usage_in(&[v2]), Some(without_psi));
        assert_eq!(usage_in(&[v2, ("app/cpu.pressure", PRESSURE)]), Some(with_psi));
        for file in ["cpuacct/app/cpuacct.usage", "cpu,cpuacct/app/cpuacct.usage"] {
            let (cpuset, v1) = (("cpuset/tasks", ""), (file, "1500000000\n"));
            assert_eq!(usage_in(&[cpuset, v1]), Some(without_psi));
            assert_eq!(usage_in(&[cpuset, v1, ("unified/app/cpu.pressure", PRESSURE)]), Some(with_psi));
        }
        assert_eq!(usage_in(&[("app/cpu.stat", "usage_usec many\n")]), None);
    }

    #[test]
    fn only_whole_lines_of_single_cpus_count() {
        let times = parse_cpu_times("cpu  9 9 9 9 9 9 9 9 9 9\ncpu2 1 2 3 40 50 4 5 6 1 1\ncpu3 1 2\nintr 5 0\n");
        let expected = CpuTime { busy: Duration::from_millis(210), idle: Duration::from_millis(900) };
        assert_eq!(times, BTreeMap::from([(2, expected)]));
    }
}
