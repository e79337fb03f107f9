//! Works out what kubelet asked for, from a report that also shows corepin's own changes and may be out of date.

use super::{SavedContainer, requesters};
use crate::engine::enforce::CgroupValues;
use crate::engine::ledger::{Existing, Ledger};
use crate::engine::model::{Container, CpuSet, MAX_SHARES, Phase, Requester, Resources, Rules, Weight, shares_of};

/// What is known of a container besides the runtime's report.
#[derive(Default)]
pub(super) struct Sources<'a> {
    pub saved: Option<&'a SavedContainer>,
    pub saved_requester: Option<Requester>,
    pub cgroup: Option<&'a CgroupValues>,
    /// The report may hold the values from the container's creation, although it has been resized since.
    pub report_may_be_stale: bool,
    /// The ledger had this container, and saw no need to save it.
    pub was_known: bool,
    /// The CPUs that other pods' shared containers are on.
    pub shared_pool: Option<&'a CpuSet>,
}

/// A container as its own sources show it, before it is compared with the others of its pod.
pub(super) struct Found {
    pub existing: Existing,
    /// What was decided earlier, if any source still has that.
    pub requester: Option<Requester>,
    /// It had a limit, and no source has the value.
    pub limit_is_lost: bool,
    /// The CPUs that it seems to be pinned to.
    pub pinned_to: Option<CpuSet>,
}

/// For a container that is first heard of in an event after its creation.
pub fn found_late(container: Container, phase: Phase, ledger: &Ledger) -> Existing {
    let sources = Sources { saved_requester: ledger.pods.requester(&container), ..Sources::default() };
    let Found { mut existing, requester, limit_is_lost, .. } = find(container, phase, &sources, ledger);
    if limit_is_lost {
        requesters::assume_limit(
            &mut existing.container,
            requester.unwrap_or(Requester::Container),
            ledger.pools.machine(),
        );
    }
    // Its cgroup may come from an adjustment that the report no longer shows.
    existing.quota_was_removed |=
        rules_if_pinned(&existing.container, ledger).is_some() && !existing.container.is_sandboxed();
    existing
}

/// The container's rules, if they would have it pinned.
fn rules_if_pinned(container: &Container, ledger: &Ledger) -> Option<Rules> {
    ledger.mode().allows_grants().ok()?;
    Some(Rules::of(container, ledger.policy())).filter(|rules| rules.requested_cpus(container).is_ok())
}

pub(super) fn find(mut container: Container, phase: Phase, sources: &Sources<'_>, ledger: &Ledger) -> Found {
    let reported = container.resources.clone();
    let requester = container.noted_requester.or(sources.saved_requester);
    if sources.report_may_be_stale {
        container.resources.shares = actual_shares(&reported, requester, sources);
    }
    container.resources.quota = requested_quota(container.resources.shares, &reported, sources);
    let had_a_limit = reported.quota.is_some() || reported.quota_removed;
    let limit_is_lost = had_a_limit && container.resources.quota.is_none() && container.may_be_pinned();

    // The report does not say who set `cpuset.mems`. If corepin has no note of it, it goes by its own policy.
    let mems_are_ours = match sources.saved {
        Some(saved) => saved.bound_mems.is_some(),
        None if sources.was_known || container.resources.mems.is_empty() => false,
        None => {
            // If it has only a request, it was its pod's limit that got it pinned.
            let mut as_created = container.clone();
            if limit_is_lost {
                requesters::assume_limit(
                    &mut as_created,
                    requester.unwrap_or(Requester::Container),
                    ledger.pools.machine(),
                );
            }
            rules_if_pinned(&as_created, ledger).is_some_and(|rules| rules.binds_memory)
        }
    };
    let mut bound_mems = None;
    if mems_are_ours {
        let saved_mems = sources.saved.and_then(|saved| saved.bound_mems.clone()).unwrap_or_default();
        bound_mems = (&std::mem::take(&mut container.resources.mems) | &saved_mems).non_empty();
    }
    let quota_was_removed = limit_is_lost || quota_was_removed(&container, sources);
    Found {
        requester,
        pinned_to: pinned_to(&container, quota_was_removed, sources, ledger),
        limit_is_lost,
        existing: Existing {
            phase,
            bound_mems,
            created_shares: sources.saved.map_or(reported.shares, |saved| saved.created_shares),
            quota_was_removed,
            container,
        },
    }
}

fn pinned_to(container: &Container, quota_was_removed: bool, sources: &Sources<'_>, ledger: &Ledger) -> Option<CpuSet> {
    if container.asks_to_be_mixed() || !container.may_be_pinned() {
        return None;
    }
    let cpus = sources.cgroup.map_or(&container.resources.cpus, |cgroup| &cgroup.cpus);
    if sources.shared_pool.is_some_and(|shared_pool| shared_pool.intersects(cpus)) {
        return None;
    }
    let has_quota = sources.cgroup.and_then(|cgroup| cgroup.quota).is_some_and(|quota| quota.micros.is_some());
    // Where quotas are kept, only the shared pool's reserved CPUs tell it from a grant.
    let has_its_size =
        container.resources.whole_cpus() == Some(cpus.len()) && !cpus.intersects(ledger.pools.reserved());
    cpus.clone().non_empty().filter(|_| has_its_size || (quota_was_removed && !has_quota))
}

/// The reported shares, unless the cgroup or the state file shows them to be from before a resize.
fn actual_shares(reported: &Resources, requester: Option<Requester>, sources: &Sources<'_>) -> u64 {
    let weight = sources.cgroup.and_then(|cgroup| cgroup.weight);
    let (Some(cgroup), Some(weight)) = (sources.cgroup, weight) else {
        return match sources.saved {
            Some(saved) if saved.created_shares == reported.shares => saved.shares,
            _ => reported.shares,
        };
    };
    // Runtimes have two formulas for the weight, so both sizes can fit it. But a resize would have brought a quota back.
    let has_no_quota = cgroup.quota.is_some_and(|quota| quota.micros.is_none());
    let is_unchanged = |saved: &&SavedContainer| saved.quota.is_some() && weight.fits_container(saved.shares);
    if let Some(saved) = sources.saved.filter(is_unchanged).filter(|_| has_no_quota) {
        return saved.shares;
    }
    // Less than one CPU of its own would not have got the container pinned, so it has grown since.
    let is_too_small = requester == Some(Requester::Container) && reported.request().whole_cpus() == 0;
    let has_grown = is_too_small && reported.quota_removed && has_no_quota;
    if reported.shares == 0 || (weight.fits_container(reported.shares) && !has_grown) {
        return reported.shares;
    }
    if let Weight::V1(shares) = weight {
        return shares;
    }
    // Many shares give the same v2 weight, so the likely ones are tried in turn.
    let from_state_file = sources.saved.map(|saved| saved.shares);
    let from_quota = cgroup.quota.and_then(|quota| quota.limit()).map(shares_of);
    let from_cpuset = Some(cgroup.cpus.len() as u64 * 1024);
    // Without a quota it has been pinned, so its request is whole, unless it is a mixed container.
    let was_pinned = has_no_quota && (reported.quota.is_some() || reported.quota_removed);
    let whole = (1024..=MAX_SHARES).step_by(1024);
    let tenths = (10..).map(|tenths| tenths * 1024 / 10).take_while(|shares| *shares <= MAX_SHARES);
    let round = whole.chain(tenths).filter(|_| was_pinned);
    let mut candidates = [from_state_file, from_quota, from_cpuset].into_iter().flatten().chain(round);
    candidates.find(|shares| weight.fits_container(*shares)).unwrap_or(reported.shares)
}

/// The quota that kubelet asked for last. A quota that the container really has always outranks a saved one,
/// because kubelet may have changed it while corepin was down.
fn requested_quota(shares: u64, reported: &Resources, sources: &Sources<'_>) -> Option<u64> {
    if reported.quota.is_none() && !reported.quota_removed {
        // It has no CPU limit.
        return None;
    }
    let request = Resources { shares, ..Resources::default() }.request();
    let in_report = reported.quota.filter(|_| reported.shares == shares);
    let in_state_file = sources.saved.filter(|saved| saved.shares == shares).and_then(|saved| saved.quota);
    // No limit is below the request. Some versions of crun turn "no quota" into a tiny one.
    let in_cgroup = sources.cgroup.and_then(|cgroup| cgroup.quota).filter(|quota| quota.limit() >= Some(request));
    let in_cgroup = in_cgroup.and_then(|quota| quota.micros);
    if sources.report_may_be_stale {
        in_cgroup.or(in_state_file).or(in_report)
    } else {
        in_report.or(in_state_file).or(in_cgroup)
    }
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
    let limit_is_whole = container.resources.cfs_quota().limit().is_some_and(|limit| limit.is_whole());
    is_missing && (container.resources.whole_cpus().is_some() || limit_is_whole || container.asks_to_be_mixed())
}
