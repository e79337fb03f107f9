//! How busy the containers and the pools are, worked out from two readings of the kernel's counters.
//! `corepin top` and the metrics for each container both come from here, so they agree.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{ContainerReport, Report};
use crate::engine::model::policy::Pool;
use crate::engine::model::{CpuSet, Usage};

/// The counters at one moment or, from `since`, what they gained between two. What could not be read is missing.
#[derive(Debug, Default)]
pub struct Sample {
    /// By CPU.
    pub cpus: BTreeMap<usize, CpuTime>,
    /// By container id.
    pub containers: BTreeMap<String, Counters>,
}

/// How CPUs have spent their time, on containers and on the host's own work alike.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuTime {
    pub busy: Duration,
    pub idle: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub usage: Option<Usage>,
    pub throttling: Option<Throttling>,
    /// By its pod's quota, which stops all the pod's containers.
    pub pod_throttling: Option<Throttling>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Throttling {
    /// The CFS periods in which the cgroup ran under a quota.
    pub periods: u64,
    /// Those in which it used the quota up.
    pub throttled: u64,
}

impl Sample {
    /// A counter that has gone backwards belongs to a new cgroup, and its gain is unknown.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut gained = Self::default();
        for (cpu, now) in &self.cpus {
            if let Some(then) = earlier.cpus.get(cpu) {
                // The kernel's idle time can step back a little.
                let (busy, idle) = (now.busy.saturating_sub(then.busy), now.idle.saturating_sub(then.idle));
                gained.cpus.insert(*cpu, CpuTime { busy, idle });
            }
        }
        for (id, now) in &self.containers {
            if let Some(then) = earlier.containers.get(id) {
                let counters = Counters {
                    usage: now.usage.zip(then.usage).and_then(|(now, then)| now.since(&then)),
                    throttling: throttling_gained(now.throttling, then.throttling),
                    pod_throttling: throttling_gained(now.pod_throttling, then.pod_throttling),
                };
                gained.containers.insert(id.clone(), counters);
            }
        }
        gained
    }

    pub fn counters(&self, container: &ContainerReport) -> Counters {
        self.containers.get(&container.id).copied().unwrap_or_default()
    }

    /// The sum over `cpus`, unless one of them is unknown.
    pub fn cpu_time(&self, cpus: &CpuSet) -> Option<CpuTime> {
        let mut sum = CpuTime::default();
        for cpu in cpus.iter() {
            let time = self.cpus.get(&cpu)?;
            sum.busy = sum.busy.saturating_add(time.busy);
            sum.idle = sum.idle.saturating_add(time.idle);
        }
        Some(sum)
    }

    /// The sum of the time that a group's containers waited for a CPU, unless that is known of none of them.
    /// Containers without a CPU request are left out: they are meant to wait while others run.
    pub fn waited(&self, group: &Group) -> Option<Duration> {
        let entitled: Vec<_> = group.members.iter().filter(|member| member.request_millis > 0).collect();
        if entitled.is_empty() {
            return Some(Duration::ZERO);
        }
        let known = entitled.iter().filter_map(|member| self.counters(member).usage?.waited);
        known.reduce(Duration::saturating_add)
    }
}

fn throttling_gained(now: Option<Throttling>, then: Option<Throttling>) -> Option<Throttling> {
    let (now, then) = (now?, then?);
    Some(Throttling {
        periods: now.periods.checked_sub(then.periods)?,
        throttled: now.throttled.checked_sub(then.throttled)?,
    })
}

/// A pool or a home, with the containers that depend on it.
pub struct Group<'a> {
    pub name: &'static str,
    pub cpus: CpuSet,
    pub members: Vec<&'a ContainerReport>,
}

impl<'a> Group<'a> {
    pub fn exclusive(report: &'a Report) -> Self {
        Self::pool("exclusive", &report.pools.exclusive, report, ContainerReport::is_pinned)
    }

    pub fn shared(report: &'a Report) -> Self {
        Self::pool("shared", &report.pools.shared, report, |container| container.pool == Pool::Shared)
    }

    pub fn reserved(report: &'a Report) -> Self {
        Self::pool("reserved", &report.pools.reserved, report, |container| container.pool == Pool::Reserved)
    }

    fn pool(
        name: &'static str,
        cpus: &CpuSet,
        report: &'a Report,
        is_member: impl Fn(&ContainerReport) -> bool,
    ) -> Self {
        let members = report.containers.iter().filter(|container| is_member(container)).collect();
        Self { name, cpus: cpus.clone(), members }
    }

    pub fn requested_millis(&self) -> u64 {
        self.members.iter().map(|member| member.request_millis).fold(0, u64::saturating_add)
    }
}

pub fn pools(report: &Report) -> [Group<'_>; 3] {
    [Group::exclusive(report), Group::shared(report), Group::reserved(report)]
}

/// A group for each set of CPUs that is some shared container's home, lowest CPUs first.
pub fn homes(report: &Report) -> Vec<Group<'_>> {
    let mut by_cpus = BTreeMap::<&CpuSet, Vec<&ContainerReport>>::new();
    for container in report.containers.iter().filter(|container| container.home.is_some()) {
        by_cpus.entry(&container.cpus).or_default().push(container);
    }
    let mut homes: Vec<Group> =
        by_cpus.into_iter().map(|(cpus, members)| Group { name: "home", cpus: cpus.clone(), members }).collect();
    homes.sort_by_key(|home| (home.cpus.first(), home.cpus.len()));
    homes
}

/// Each pinned container, and how many exclusive CPUs it holds. Containers on one pod-level grant each get an equal
/// part of it, so that a sum counts no CPU twice.
pub fn holders(report: &Report) -> Vec<(&ContainerReport, f64)> {
    let pinned = Group::exclusive(report).members;
    let mut sharers = BTreeMap::<&CpuSet, u32>::new();
    for container in &pinned {
        *sharers.entry(&container.exclusive_cpus).or_default() += 1;
    }
    pinned
        .iter()
        .map(|holder| (*holder, holder.exclusive_cpus.len() as f64 / f64::from(sharers[&holder.exclusive_cpus])))
        .collect()
}

/// The containers that may use lent CPUs right now.
pub fn borrowers(report: &Report) -> impl Iterator<Item = &ContainerReport> {
    report.containers.iter().filter(|container| !container.borrowed.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;
    use crate::engine::placement::Span;

    fn sample(containers: &[(&str, u64, Option<u64>)]) -> Sample {
        let counters = |&(id, used, waited): &(&str, u64, Option<u64>)| {
            let usage = Some(Usage { used: Duration::from_secs(used), waited: waited.map(Duration::from_secs) });
            (id.to_owned(), Counters { usage, ..Counters::default() })
        };
        Sample { containers: containers.iter().map(counters).collect(), ..Sample::default() }
    }

    fn shared(id: &str, request_millis: u64) -> ContainerReport {
        ContainerReport { id: id.into(), request_millis, ..ContainerReport::default() }
    }

    #[test]
    fn a_counter_that_is_new_or_goes_backwards_is_unknown() {
        let earlier = sample(&[("steady", 10, Some(1)), ("reset", 10, Some(1))]);
        let gained = sample(&[("steady", 13, Some(3)), ("reset", 2, Some(0)), ("new", 5, Some(5))]).since(&earlier);
        let steady = Usage { used: Duration::from_secs(3), waited: Some(Duration::from_secs(2)) };
        assert_eq!(
            ["steady", "reset", "new"].map(|id| gained.counters(&shared(id, 1)).usage),
            [Some(steady), None, None]
        );
    }

    #[test]
    fn a_pools_waiting_leaves_out_containers_without_a_request_and_can_be_unknown() {
        let report =
            Report { containers: vec![shared("a", 100), shared("b", 100), shared("c", 0)], ..Report::default() };
        let pool = Group::shared(&report);
        let with_psi = sample(&[("a", 0, Some(1)), ("b", 0, Some(2)), ("c", 0, Some(50))]);
        assert_eq!(with_psi.waited(&pool), Some(Duration::from_secs(3)));
        assert_eq!(sample(&[("a", 0, None), ("b", 0, None)]).waited(&pool), None);
    }

    #[test]
    fn a_pod_level_grant_is_counted_once() {
        let pinned =
            |cpus| ContainerReport { span: Some(Span::default()), exclusive_cpus: set(cpus), ..Default::default() };
        let report = Report { containers: vec![pinned("1-3"), pinned("1-3"), pinned("4-5")], ..Report::default() };
        assert_eq!(holders(&report).iter().map(|(_, held)| *held).collect::<Vec<_>>(), [1.5, 1.5, 2.0]);
    }
}
