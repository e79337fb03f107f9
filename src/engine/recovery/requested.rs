//! Works out what kubelet asked for, from a report that also shows corepin's own changes and may be out of date.

use super::SavedContainer;
use crate::engine::enforce::CgroupValues;
use crate::engine::ledger::{Existing, Ledger, Reason};
use crate::engine::model::{Container, CpuSet, MAX_SHARES, Phase, Qos, Quota, Resources, Weight, shares_of_millis};

/// What is known of a container besides the runtime's report.
#[derive(Default)]
pub(super) struct Sources<'a> {
    pub saved: Option<&'a SavedContainer>,
    pub cgroup: Option<&'a CgroupValues>,
    /// The report may hold the values from the container's creation, although it has been resized since.
    pub report_may_be_stale: bool,
    /// The ledger had this container, and saw no need to save it.
    pub was_known: bool,
    /// What the containers that cannot be pinned run on.
    pub shared_cpusets: &'a [CpuSet],
}

/// For a container that is first heard of in an event after its creation.
pub fn found_late(container: Container, phase: Phase, ledger: &Ledger) -> Existing {
    let mut existing = existing(container, phase, &Sources::default(), ledger);
    // Its cgroup may come from an adjustment that the report no longer shows.
    existing.quota_was_removed |=
        ledger.requested_cpus(&existing.container).is_ok() && !existing.container.is_sandboxed();
    existing
}

pub(super) fn existing(mut container: Container, phase: Phase, sources: &Sources<'_>, ledger: &Ledger) -> Existing {
    let reported = container.resources.clone();
    if sources.report_may_be_stale {
        container.resources.shares = actual_shares(&reported, sources);
    }
    container.resources.quota = requested_quota(&container, &reported, sources, ledger);

    // The report does not say who set `cpuset.mems`. If corepin has no note of it, it goes by its own policy.
    let mems_are_ours = match sources.saved {
        Some(saved) => saved.bound_mems.is_some(),
        None => !sources.was_known && ledger.binds_memory(&container) && ledger.requested_cpus(&container).is_ok(),
    };
    let mut bound_mems = None;
    if mems_are_ours {
        let saved_mems = sources.saved.and_then(|saved| saved.bound_mems.clone()).unwrap_or_default();
        bound_mems = (&std::mem::take(&mut container.resources.mems) | &saved_mems).non_empty();
    }
    Existing {
        phase,
        was_pod_level: sources.saved.is_some_and(|saved| saved.reasons.contains(&Reason::PodLevel)),
        bound_mems,
        created_shares: sources.saved.map_or(reported.shares, |saved| saved.created_shares),
        quota_was_removed: quota_was_removed(&container, sources),
        container,
    }
}

/// The reported shares, unless the cgroup or the state file shows them to be from before a resize.
fn actual_shares(reported: &Resources, sources: &Sources<'_>) -> u64 {
    let weight = sources.cgroup.and_then(|cgroup| cgroup.weight);
    let (Some(cgroup), Some(weight)) = (sources.cgroup, weight) else {
        return match sources.saved {
            Some(saved) if saved.created_shares == reported.shares => saved.shares,
            _ => reported.shares,
        };
    };
    if reported.shares == 0 || weight.fits(reported.shares) {
        return reported.shares;
    }
    if let Weight::V1(shares) = weight {
        return shares;
    }
    // Many shares give the same v2 weight, so the likely ones are tried in turn.
    let from_state_file = sources.saved.map(|saved| saved.shares);
    let from_quota = cgroup.quota.and_then(|quota| quota.millis()).map(shares_of_millis);
    let from_cpuset = Some(cgroup.cpus.len() as u64 * 1024);
    let mut candidates = [from_state_file, from_quota, from_cpuset].into_iter().flatten();
    candidates.find(|shares| weight.fits(*shares)).unwrap_or(reported.shares)
}

/// The quota that kubelet asked for last. A quota that the container really has always outranks a saved one,
/// because kubelet may have changed it while corepin was down.
fn requested_quota(container: &Container, reported: &Resources, sources: &Sources<'_>, ledger: &Ledger) -> Option<u64> {
    if reported.quota.is_none() && !reported.quota_removed {
        // It has no CPU limit.
        return None;
    }
    let shares = container.resources.shares;
    let request = Resources { shares, ..Resources::default() }.millis();
    let in_report = reported.quota.filter(|_| reported.shares == shares);
    let in_state_file = sources.saved.filter(|saved| saved.shares == shares).and_then(|saved| saved.quota);
    // No limit is below the request. Some versions of crun turn "no quota" into a tiny one.
    let in_cgroup = sources.cgroup.and_then(|cgroup| cgroup.quota).filter(|quota| quota.millis() >= Some(request));
    let known = if sources.report_may_be_stale {
        in_cgroup.and_then(|quota| quota.micros).or(in_state_file).or(in_report)
    } else {
        in_report.or(in_state_file)
    };
    if known.is_some() || container.pod.qos != Some(Qos::Guaranteed) {
        return known;
    }

    // A container with only a request had its pod's limit. That shows in a grant that is larger than the request.
    // A cpuset is also that after a failed write or a lost update, so the cgroup and the report have to agree.
    let in_cgroup = sources.cgroup.map_or(&reported.cpus, |cgroup| &cgroup.cpus);
    let is_mixed = container.asks_to_be_mixed();
    let is_grant = *in_cgroup == reported.cpus && !in_cgroup.intersects(ledger.reserved()) && !is_mixed;
    let is_larger = (request + 1..=container.pod.millis).contains(&(in_cgroup.len() as u64 * 1000));
    let is_shared_pool = sources.shared_cpusets.iter().any(|shared| shared.is_subset(in_cgroup));
    if is_grant && is_larger && !is_shared_pool && shares == reported.shares && shares != MAX_SHARES {
        return Quota::of_millis(container.pod.millis, reported.limit().period).micros;
    }
    // Otherwise the limit equals the request. Shares stop counting at 256 CPUs, but the cpuset does not.
    let mut limit = request;
    if shares == MAX_SHARES && reported.cpus != *ledger.machine() && !is_mixed {
        limit = limit.max(reported.cpus.len() as u64 * 1000);
    }
    Quota::of_millis(limit, reported.limit().period).micros
}

/// Whether the container's record or cgroup may be without a quota that corepin, or kubelet's static policy, removed.
fn quota_was_removed(container: &Container, sources: &Sources<'_>) -> bool {
    if !container.may_be_pinned() {
        return false;
    }
    let cgroup_is_unlimited = sources.cgroup.and_then(|cgroup| cgroup.quota).map(|quota| quota.micros.is_none());
    if sources.saved.is_some_and(|saved| saved.quota.is_some()) {
        return container.resources.quota_removed || cgroup_is_unlimited != Some(false);
    }
    let is_missing = container.resources.quota_removed || cgroup_is_unlimited == Some(true);
    let limit_is_whole = container.resources.limit().millis().is_some_and(|limit| limit.is_multiple_of(1000));
    is_missing && (container.resources.whole_cpus().is_some() || limit_is_whole || container.asks_to_be_mixed())
}
