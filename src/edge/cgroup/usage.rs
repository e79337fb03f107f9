//! Reading a cgroup's CPU counters.

use std::time::Duration;

use super::CgroupFs;
use crate::engine::model::{CgroupPath, Usage};
use crate::util::files::read_value as read;

impl CgroupFs {
    /// How many CFS periods have throttled a cgroup.
    pub fn throttled_periods(&self, cgroup: &CgroupPath) -> Option<u64> {
        let stats = read(&self.cpu_root.join(cgroup.as_str()).join("cpu.stat")).ok()?;
        stats.lines().find_map(|line| line.strip_prefix("nr_throttled ")?.parse().ok())
    }

    pub(super) fn read_usage(&self, cgroup: &CgroupPath) -> Option<Usage> {
        let dir = self.cpuacct_root.join(cgroup.as_str());
        if !self.unified {
            let nanos = read(&dir.join("cpuacct.usage")).ok()?.parse().ok()?;
            return Some(Usage { used: Duration::from_nanos(nanos), waited: None });
        }
        let stats = read(&dir.join("cpu.stat")).ok()?;
        let used = stats.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok())?;
        let pressure = read(&dir.join("cpu.pressure")).unwrap_or_default();
        let some = pressure.lines().find(|line| line.starts_with("some "));
        let waited = some.and_then(|line| line.rsplit_once("total=")?.1.parse().ok());
        Some(Usage { used: Duration::from_micros(used), waited: waited.map(Duration::from_micros) })
    }
}
