//! Works out which of the online CPUs pods can use, and why not the others.
//!
//! The effective cpuset of the pods' root cgroup is the kernel's answer, but it cannot be taken as it is. It lacks
//! corepin's own partitions. It also lags: for a moment it lacks a CPU that has just come online, and the CPUs of a
//! partition whose cgroup has just been removed. A CPU that leaves the machine is taken from its grant, so one that
//! is missing for no visible reason has to stay missing before it counts.

use std::time::Duration;

use super::Checkpoint;
use super::model::{CpuSet, PodsCpuset, Time, Trouble, TroubleKind};

/// Far longer than the kernel takes to bring effective cpusets up to date.
const KERNEL_LAG: Duration = Duration::from_secs(1);

pub(super) struct UsableCpus {
    /// The last answer. Before the first, the CPUs that corepin's partitions had by the state file.
    usable: CpuSet,
    /// CPUs that are missing for no visible reason, and may yet come back.
    newly_missing: CpuSet,
    missing_since: Time,
    /// CPUs that have stayed missing for no visible reason.
    lost: CpuSet,
    troubles: Vec<Trouble>,
}

impl UsableCpus {
    pub fn new(saved: &Checkpoint) -> Self {
        let partitioned = saved.parks.iter().filter(|_| saved.partitioned);
        Self {
            usable: partitioned.map(|park| &park.cpus).collect(),
            newly_missing: CpuSet::new(),
            missing_since: Time::ZERO,
            lost: CpuSet::new(),
            troubles: Vec::new(),
        }
    }

    /// Returns the CPUs that pods can use.
    pub fn update(&mut self, now: Time, online: &CpuSet, cpuset: &PodsCpuset) -> CpuSet {
        self.troubles.clear();
        let configured = (&cpuset.configured & online).non_empty().unwrap_or_else(|| online.clone());
        self.report(&(online - &configured), "not in the pods' root cgroup; restart kubelet to add them");

        let mut usable = cpuset.effective.as_ref().map_or(configured.clone(), |effective| effective & &configured);
        usable |= &(&cpuset.in_own_partitions & &configured);

        let mut missing = &configured - &usable;
        for (cgroup, cpus) in &cpuset.partitions {
            let cause = format!(
                "in the cpuset partition /{}, which is not corepin's; end it, or reserve them in kubelet so that the \
                 scheduler does not count them",
                cgroup.as_str()
            );
            self.report(&(&missing & cpus), &cause);
            missing = &missing - cpus;
        }
        for (cgroup, cpus) in &cpuset.ancestors {
            let cause = format!(
                "not in the cpuset of /{}, which holds the pods' root cgroup; widen it (AllowedCPUs under systemd)",
                cgroup.as_str()
            );
            self.report(&(&missing - cpus), &cause);
            missing = &missing & cpus;
        }

        self.wait_out_lag(now, &missing);
        let cause = "not in the effective cpuset of the pods' root cgroup, and no cgroup in sight says why; if this \
                     node is a container, widen that container's cpuset";
        self.report(&self.lost.clone(), cause);
        // A CPU that has only just gone missing stays as it was, whether in or out.
        usable |= &(&self.newly_missing & &self.usable);

        // The kernel ignores a cpuset that would leave nothing, and gives the parent's.
        self.usable = usable.non_empty().or_else(|| cpuset.effective.clone()).unwrap_or(configured);
        self.usable.clone()
    }

    fn wait_out_lag(&mut self, now: Time, missing: &CpuSet) {
        if now >= self.missing_since + KERNEL_LAG {
            self.lost |= &self.newly_missing;
        }
        self.lost = &self.lost & missing;
        let newly_missing = missing - &self.lost;
        if !newly_missing.is_subset(&self.newly_missing) {
            self.missing_since = now;
        }
        self.newly_missing = newly_missing;
    }

    /// When to read the cpuset again, if some CPUs have only just gone missing.
    pub fn recheck_at(&self) -> Option<Time> {
        (!self.newly_missing.is_empty()).then(|| self.missing_since + KERNEL_LAG)
    }

    pub fn troubles(&self) -> &[Trouble] {
        &self.troubles
    }

    fn report(&mut self, cpus: &CpuSet, cause: &str) {
        if !cpus.is_empty() {
            self.troubles
                .push(Trouble::new(TroubleKind::CpusUnavailable, format!("CPUs {cpus} are online but {cause}")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    fn read(usable: &mut UsableCpus, millis: u64, online: &str, effective: &str) -> String {
        let cpuset = PodsCpuset { effective: Some(set(effective)), ..PodsCpuset::default() };
        usable.update(Time::from_millis(millis), &set(online), &cpuset).to_string()
    }

    #[test]
    fn cpus_that_are_missing_for_a_moment_stay_and_those_that_stay_missing_go() {
        let mut usable = UsableCpus::new(&Checkpoint::default());
        assert_eq!(read(&mut usable, 0, "0-7", "0-7"), "0-7");
        assert_eq!(read(&mut usable, 5000, "0-7", "0-1,4-7"), "0-7");
        assert_eq!((usable.recheck_at(), usable.troubles()), (Some(Time::from_secs(6)), &[][..]));
        assert_eq!(read(&mut usable, 6000, "0-7", "0-5"), "0-7", "2-3 are back, and 6-7 only just went");
        assert_eq!(read(&mut usable, 6500, "0-7", "0-5"), "0-7");
        assert_eq!(read(&mut usable, 7000, "0-7", "0-5"), "0-5");
        assert!(usable.troubles()[0].message.starts_with("CPUs 6-7 are online but not in the effective cpuset"));
        assert_eq!(usable.recheck_at(), None);
        assert_eq!(read(&mut usable, 7001, "0-7", "0-7"), "0-7");
    }

    #[test]
    fn a_hot_added_cpu_joins_once_the_kernel_has_caught_up_and_raises_no_trouble() {
        let mut usable = UsableCpus::new(&Checkpoint::default());
        assert_eq!(read(&mut usable, 0, "0-3", "0-4"), "0-3");
        assert_eq!(read(&mut usable, 5000, "0-5", "0-3"), "0-3");
        assert_eq!((usable.recheck_at(), usable.troubles()), (Some(Time::from_secs(6)), &[][..]));
        assert_eq!(read(&mut usable, 6000, "0-5", "0-5"), "0-5");
    }

    #[test]
    fn at_the_first_reading_a_missing_cpu_is_not_handed_out() {
        assert_eq!(read(&mut UsableCpus::new(&Checkpoint::default()), 5000, "0-7", "0-3"), "0-3");
    }
}
