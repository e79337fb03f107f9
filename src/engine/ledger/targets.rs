//! Turns the ledger's assignments into targets. This is the one place that says what each kind of pool gets.

use std::collections::BTreeMap;

use super::{Entry, Grant, Ledger, Mode, eligibility};
use crate::engine::model::policy::{Partitions, Pool, QuotaPolicy};
use crate::engine::model::{
    CgroupPath, Container, CpuSet, Id, Isolation, Partition, Pod, PodQuota, PodTarget, Qos, QuotaTarget, Target,
    Targets,
};

impl Ledger {
    pub fn targets(&self) -> Targets {
        let shared = self.shared();
        let id = |entry: &Entry| entry.container.id.clone();
        Targets {
            machine: self.machine().clone(),
            standby: self.mode == Mode::Standby,
            containers: self.entries().map(|entry| (id(entry), self.target(entry, &shared))).collect(),
            pods: self.pods().filter_map(|pod| Some((pod.uid.clone(), self.pod_target(pod)?))).collect(),
            pause_containers: self.pause_targets(),
            partitions_on: self.partitions_on(),
            partitions: self.entries().filter_map(|entry| Some((id(entry), self.partition(entry)?))).collect(),
        }
    }

    /// `shared` is the shared pool, which the caller works out once for all containers.
    pub fn target(&self, entry: &Entry, shared: &CpuSet) -> Target {
        let cpus = &entry.assignment.cpus() | &self.shared_cpus(entry, shared);
        let borrows = !self.lent().is_empty() && self.borrows(entry);
        let borrowed = if borrows { self.lent().clone() } else { CpuSet::new() };
        Target { cpus, borrowed, mems: entry.bound_mems.clone(), quota: self.quota_target(entry) }
    }

    /// A pause container only sleeps. The reserved CPUs stay put, so it need not be moved again.
    fn pause_targets(&self) -> BTreeMap<Id, (CgroupPath, CpuSet)> {
        let cpus = if self.mode == Mode::Unpinned { self.machine().clone() } else { self.reserved_pool() };
        // In a sandbox it holds the workload, and in kubelet's system partition it is confined already.
        let is_ours = |pod: &&Pod| pod.isolation == Isolation::None && !pod.is_in_system_partition();
        let target = |pod: &Pod| Some((pod.uid.clone(), (pod.pause_cgroup.clone()?, cpus.clone())));
        self.pods().filter(is_ours).filter_map(target).collect()
    }

    /// Whether the container should run without a CFS quota.
    pub fn removes_quota(&self, entry: &Entry) -> bool {
        // A pod-level grant grows with the first of its containers, and may then be larger than another's limit.
        let is_within_limit = |grant: &Grant| grant.cpus.len() as u64 * 1000 <= entry.container.shown_millis();
        entry.grant().is_some_and(is_within_limit) && self.may_remove_quota(&entry.container)
    }

    /// A sandbox is sized and limited by its quotas, so it keeps them.
    pub(super) fn may_remove_quota(&self, container: &Container) -> bool {
        self.policy.quota == QuotaPolicy::Remove && !container.annotations.keeps_quota && !container.is_sandboxed()
    }

    fn quota_target(&self, entry: &Entry) -> QuotaTarget {
        let limit = entry.container.resources.limit();
        // Under gVisor only the pod's quota counts.
        if limit.micros.is_none() || entry.container.pod.isolation.is_in_pod_cgroup() {
            QuotaTarget::Untouched
        } else if self.removes_quota(entry) {
            QuotaTarget::Unlimited { period: limit.period }
        } else if entry.quota_was_removed {
            QuotaTarget::Limited(limit)
        } else {
            QuotaTarget::Untouched
        }
    }

    fn pod_target(&self, pod: &Pod) -> Option<PodTarget> {
        let members: Vec<&Entry> = self.containers.of_pod(&pod.uid).collect();
        // kubelet gives a Guaranteed pod a quota if it gives its containers one. If that is gone, corepin has removed it,
        // perhaps for a container that has exited since. A cgroup without a weight is not kubelet's.
        let shows_pod_quota = |entry: &&Entry| {
            entry.container.resources.quota.is_some() && (entry.quota_was_removed || pod.has_size(pod.millis).is_some())
        };
        let had_a_quota = members.iter().any(shows_pod_quota);
        let least_millis = least_pod_limit(&members);
        // A Guaranteed pod's limit equals its request, which is its containers' unless one has stopped or it is larger.
        let millis = if pod.has_size(least_millis) == Some(true) { least_millis } else { pod.present_millis() };
        let limit_is_known = pod.qos == Some(Qos::Guaranteed) && millis > 0;
        Some(PodTarget {
            cgroup: pod.cgroup.clone()?,
            quota: self.pod_quota(&members),
            assumed_millis: (had_a_quota && limit_is_known).then_some(millis.saturating_add(pod.overhead_millis)),
            least_millis,
        })
    }

    /// A pod loses its quota while its shared containers' own quotas keep them within their part of it.
    fn pod_quota(&self, members: &[&Entry]) -> PodQuota {
        if members.is_empty() && self.mode == Mode::Active {
            // Between two instances of a container there is nobody to throttle.
            return PodQuota::Unchanged;
        }
        let is_unlimited = |entry: &&Entry| matches!(self.quota_target(entry), QuotaTarget::Unlimited { .. });
        if !members.iter().any(is_unlimited) {
            return PodQuota::Limited;
        }
        let (pinned, limited): (Vec<&Entry>, Vec<&Entry>) =
            members.iter().partition(|entry| is_unlimited(entry) || self.pool(entry) == Pool::Exclusive);
        if limited.is_empty() {
            return PodQuota::UnlimitedIfAtLeast { millis: 0 };
        }
        let pinned: CpuSet = pinned.iter().filter_map(|entry| entry.grant()).map(|grant| &grant.cpus).collect();
        let mut millis = pinned.len() as u64 * 1000;
        for entry in limited {
            // A container without a limit, such as a debug container, is bounded only by the pod's.
            let Some(limit) = limit_millis(entry) else { return PodQuota::Limited };
            millis = millis.saturating_add(limit);
        }
        PodQuota::UnlimitedIfAtLeast { millis }
    }

    fn partitions_on(&self) -> bool {
        self.mode == Mode::Active && self.policy.partitions != Partitions::None
    }

    fn partition(&self, entry: &Entry) -> Option<Partition> {
        if !entry.container.may_be_pinned() {
            return None;
        }
        // A partition's CPUs are in no other cpuset, and a sandbox does not run in its container's cgroup.
        let is_alone = !self.shares_grant(entry) && !eligibility::is_mixed(&entry.container, &self.policy);
        let cpus = match entry.confirmed_grant() {
            Some(grant) if self.partitions_on() && is_alone && !entry.container.is_sandboxed() => grant.cpus.clone(),
            _ => CpuSet::new(),
        };
        // The kernel lets isolcpus into no other kind of partition.
        let isolated = self.policy.partitions == Partitions::Isolated || cpus.intersects(&self.topology().isolated);
        Some(Partition { cgroup: entry.container.cgroup.clone()?, cpus, isolated })
    }
}

fn limit_millis(entry: &Entry) -> Option<u64> {
    entry.container.resources.limit_millis()
}

/// The least that the pod's own limit can be, going by its containers' limits.
fn least_pod_limit(members: &[&Entry]) -> u64 {
    let mut sum: u64 = 0;
    let mut largest = 0;
    for entry in members {
        let limit = limit_millis(entry).unwrap_or(0);
        largest = largest.max(limit);
        // With pod-level resources a container can show the pod's limit, and limits can add up to more than that.
        let is_guaranteed = entry.container.pod.qos == Some(Qos::Guaranteed);
        let own_part = if is_guaranteed { limit.min(entry.container.resources.millis()) } else { limit };
        if !entry.is_pod_level() {
            sum = sum.saturating_add(own_part);
        }
    }
    sum.max(largest)
}
