//! Turns the decisions into targets. This is the one place that says what each kind of pool gets.

use std::collections::BTreeMap;

use super::ledger::{Entry, Ledger, Mode};
use super::model::policy::{Partitions, Pool};
use super::model::{
    CgroupPath, CpuSet, Isolation, Millicores, Partition, Pod, PodQuota, PodTarget, PodUid, Qos, QuotaTarget, Target,
    Targets,
};
use super::sharing::{self, Sharing};

pub fn targets(ledger: &Ledger, sharing: &Sharing) -> Targets {
    let shared = sharing::shared_pool(ledger);
    let id = |entry: &Entry| entry.container.id.clone();
    let entries = || ledger.containers.iter();
    Targets {
        machine: ledger.pools.machine().clone(),
        standby: ledger.mode() == Mode::Standby,
        containers: entries().map(|entry| (id(entry), target(ledger, sharing, entry, &shared))).collect(),
        pods: ledger.pods.iter().filter_map(|pod| Some((pod.uid.clone(), pod_target(ledger, pod)?))).collect(),
        pause_containers: pause_targets(ledger),
        partitions_on: partitions_on(ledger),
        partitions: entries().filter_map(|entry| Some((id(entry), partition(ledger, entry)?))).collect(),
        fences: sharing::fence_targets(ledger, &sharing.lending, sharing.fences(ledger)),
    }
}

/// `shared` is the shared pool, which the caller works out once for all containers.
pub fn target(ledger: &Ledger, sharing: &Sharing, entry: &Entry, shared: &CpuSet) -> Target {
    Target {
        cpus: &ledger.cpus_in_use(entry) | &sharing.cpus(ledger, entry, shared),
        borrowed: sharing.lending.borrowed_by(ledger, entry),
        mems: entry.bound_mems.clone(),
        quota: quota_target(ledger, entry),
    }
}

/// Whether the container should run without a CFS quota.
pub fn removes_quota(ledger: &Ledger, entry: &Entry) -> bool {
    let Some(grant) = ledger.containers.grant(entry) else { return false };
    // A pod-level grant grows with the first of its containers, and may then be larger than another's limit.
    entry.rules.removes_quota && Millicores::of_cpus(grant.cpus.len()) <= entry.container.effective_request()
}

fn quota_target(ledger: &Ledger, entry: &Entry) -> QuotaTarget {
    let quota = entry.container.resources.cfs_quota();
    // Under gVisor only the pod's quota counts.
    if quota.micros.is_none() || entry.container.pod.isolation.is_in_pod_cgroup() {
        QuotaTarget::Untouched
    } else if removes_quota(ledger, entry) {
        QuotaTarget::Unlimited { period: quota.period }
    } else if entry.quota_was_removed {
        QuotaTarget::Limited(quota)
    } else {
        QuotaTarget::Untouched
    }
}

/// A pause container only sleeps. The reserved CPUs stay put, so it need not be moved again.
fn pause_targets(ledger: &Ledger) -> BTreeMap<PodUid, (CgroupPath, CpuSet)> {
    let is_unpinned = ledger.mode() == Mode::Unpinned;
    let cpus = if is_unpinned { ledger.pools.machine().clone() } else { sharing::reserved_pool(ledger) };
    // In a sandbox the pause container holds the workload.
    let ordinary = ledger.pods.iter().filter(|pod| pod.isolation == Isolation::None);
    ordinary.filter_map(|pod| Some((pod.uid.clone(), (pod.pause_cgroup.clone()?, cpus.clone())))).collect()
}

fn pod_target(ledger: &Ledger, pod: &Pod) -> Option<PodTarget> {
    let members: Vec<&Entry> = ledger.containers.of_pod(&pod.uid).collect();
    let least_limit = least_pod_limit(&members);
    let has_kubelets_weight = pod.has_size(pod.request).or(pod.has_size(least_limit)).is_some();
    // kubelet gives a Guaranteed pod a quota if it gives its containers one. If that is gone, corepin has removed it,
    // perhaps for a container that has exited since. A cgroup without a weight is not kubelet's.
    let shows_pod_quota =
        |entry: &&Entry| entry.container.resources.quota.is_some() && (entry.quota_was_removed || has_kubelets_weight);
    let had_a_quota = members.iter().any(shows_pod_quota);
    // A Guaranteed pod's limit equals its request. The containers' total is exact, so it is used if it fits the pod's weight.
    let limit = if pod.has_size(least_limit) == Some(true) { least_limit } else { pod.present_request() };
    let limit_is_known = pod.qos == Some(Qos::Guaranteed) && limit > Millicores::ZERO;
    Some(PodTarget {
        cgroup: pod.cgroup.clone()?,
        quota: pod_quota(ledger, &members),
        assumed_limit: (had_a_quota && limit_is_known).then_some(limit + pod.overhead),
        weight_agrees: pod.has_size(limit) == Some(true),
        least_limit,
    })
}

/// A pod loses its quota while its shared containers' own quotas keep them within their part of it.
fn pod_quota(ledger: &Ledger, members: &[&Entry]) -> PodQuota {
    if members.is_empty() && ledger.mode() == Mode::Active {
        // Between two instances of a container there is nobody to throttle.
        return PodQuota::Unchanged;
    }
    let is_unlimited = |entry: &&Entry| matches!(quota_target(ledger, entry), QuotaTarget::Unlimited { .. });
    if !members.iter().any(is_unlimited) {
        return PodQuota::Limited;
    }
    let (pinned, limited): (Vec<&Entry>, Vec<&Entry>) =
        members.iter().partition(|entry| is_unlimited(entry) || sharing::pool(ledger, entry) == Pool::Exclusive);
    if limited.is_empty() {
        return PodQuota::UnlimitedIfAtLeast(Millicores::ZERO);
    }
    let pinned: CpuSet =
        pinned.iter().filter_map(|entry| ledger.containers.grant(entry)).map(|grant| &grant.cpus).collect();
    // A container without a limit, such as a debug container, is bounded only by the pod's.
    let limits: Option<Millicores> = limited.iter().map(|entry| entry.container.resources.limit()).sum();
    limits.map_or(PodQuota::Limited, |limits| PodQuota::UnlimitedIfAtLeast(Millicores::of_cpus(pinned.len()) + limits))
}

/// The least that the pod's own limit can be, going by its containers' limits.
fn least_pod_limit(members: &[&Entry]) -> Millicores {
    let (mut sum, mut largest) = (Millicores::ZERO, Millicores::ZERO);
    for Entry { container, requester, .. } in members {
        let limit = container.resources.limit().unwrap_or_default();
        largest = largest.max(limit);
        // With pod-level resources a container can have the pod's limit, and limits can add up to more than that.
        if !requester.is_pod_level() {
            let is_guaranteed = container.pod.qos == Some(Qos::Guaranteed);
            sum = sum + if is_guaranteed { limit.min(container.resources.request()) } else { limit };
        }
    }
    sum.max(largest)
}

fn partitions_on(ledger: &Ledger) -> bool {
    ledger.mode() == Mode::Active && ledger.policy().partitions != Partitions::None
}

fn partition(ledger: &Ledger, entry: &Entry) -> Option<Partition> {
    if !entry.container.may_be_pinned() {
        return None;
    }
    // A partition's CPUs are in no other cpuset, and a sandbox does not run in its container's cgroup.
    let is_alone = || !ledger.containers.shares_grant(entry) && !entry.rules.is_mixed();
    let cpus = match ledger.containers.confirmed_grant(entry) {
        Some(grant) if partitions_on(ledger) && is_alone() && !entry.container.is_sandboxed() => {
            grant.in_use(ledger.pools.topology())
        }
        _ => CpuSet::new(),
    };
    // The kernel lets isolcpus into no other kind of partition.
    let isolated =
        ledger.policy().partitions == Partitions::Isolated || cpus.intersects(&ledger.pools.topology().isolated);
    Some(Partition { cgroup: entry.container.cgroup.clone()?, cpus, isolated })
}
