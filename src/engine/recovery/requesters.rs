//! Whose request each listed container shows, and the limit that it had where that is lost.
//!
//! Nearly always the container's annotation or the state file says so. What follows is for a container that has
//! neither: it was created while corepin was away, or the state file is lost too. Its cpuset then counts for more
//! than its size, which a resize can have changed, because nobody should be moved.

use super::requested::Found;
use crate::engine::model::{Container, CpuSet, MAX_SHARES, Millicores, Quota, Requester};

/// Takes the live containers of one pod, and returns a requester for each. `machine` is the CPUs that pods can use.
pub(super) fn settle(pod: &mut [Found], machine: &CpuSet) -> Vec<Requester> {
    let requesters: Vec<Requester> =
        pod.iter().map(|found| found.requester.unwrap_or_else(|| infer(found, pod))).collect();
    let pinned: CpuSet = pod.iter().filter_map(|found| found.pinned_to.as_ref()).collect();
    for (found, requester) in pod.iter_mut().zip(&requesters) {
        if found.limit_is_lost || (*requester == Requester::PodLimit && has_outgrown_its_limit(found, &pinned)) {
            assume_limit(&mut found.existing.container, *requester, machine);
        }
    }
    requesters
}

/// CRI-O can report the limit from before the pod grew, and a pinned container's cgroup has no quota to correct that.
fn has_outgrown_its_limit(found: &Found, pinned_in_pod: &CpuSet) -> bool {
    let (container, held) = (&found.existing.container, Millicores::of_cpus(pinned_in_pod.len()));
    let is_unlimited = found.existing.quota_was_removed && found.pinned_to.is_some();
    is_unlimited && container.effective_request() < held && held <= container.pod.present_request()
}

fn infer(found: &Found, pod: &[Found]) -> Requester {
    let container = &found.existing.container;
    let siblings: Vec<&Found> = pod.iter().filter(|other| other.existing.container.id != container.id).collect();
    by_cpusets(found, &siblings).unwrap_or_else(|| {
        let is_pod_level =
            |other: &&&Found| other.requester.is_some_and(Requester::is_pod_level) && !other.limit_is_lost;
        let of_a_sibling =
            siblings.iter().filter(is_pod_level).map(|other| other.existing.container.effective_request());
        let pod_request = of_a_sibling.max().unwrap_or(container.pod.request);
        let siblings: Vec<&Container> = siblings.iter().map(|other| &other.existing.container).collect();
        Requester::infer(container, &siblings, pod_request)
    })
}

/// What the CPUs that the pod's containers are pinned to show, if anything.
fn by_cpusets(found: &Found, siblings: &[&Found]) -> Option<Requester> {
    let container = &found.existing.container;
    let cpus = found.pinned_to.as_ref()?;
    let request = container.resources.request();
    let of_siblings: CpuSet = siblings.iter().filter_map(|other| other.pinned_to.as_ref()).collect();
    let has_company = cpus.intersects(&of_siblings);
    let granted = Millicores::of_cpus(cpus.len());

    // A pod-level container has less than it shows as soon as a sibling has CPUs of its own.
    if granted == container.effective_request() && !has_company && !of_siblings.is_empty() {
        return Some(Requester::Container);
    }
    let pod_request = container.pod.present_request();
    let may_have_pods_limit = found.limit_is_lost && request < pod_request && request != container.pod.request;
    if !may_have_pods_limit || !pod_request.is_whole() || container.resources.shares == MAX_SHARES {
        return None;
    }
    // Its request does not explain its CPUs. Either the pod's does, or something else has changed its cpuset.
    let pod_holds_its_request = Millicores::of_cpus((cpus | &of_siblings).len()) == pod_request;
    let shares_a_grant = siblings.iter().any(|other| other.pinned_to.as_ref() == Some(cpus));
    let is_unexplained = shares_a_grant || granted > request;
    let could_not_be_pinned = !request.is_whole();
    (could_not_be_pinned || (is_unexplained && pod_holds_its_request)).then_some(Requester::PodLimit)
}

/// For a container whose quota was removed, and not saved.
pub(super) fn assume_limit(container: &mut Container, requester: Requester, machine: &CpuSet) {
    let resources = &container.resources;
    let mut limit = resources.request();
    if requester == Requester::PodLimit {
        limit = limit.max(container.pod.present_request());
    }
    // Shares stop counting at 256 CPUs, but the cpuset does not.
    if resources.shares == MAX_SHARES && resources.cpus != *machine && !container.asks_to_be_mixed() {
        limit = limit.max(Millicores::of_cpus(resources.cpus.len()));
    }
    container.resources.quota = Quota::of_limit(limit, resources.cfs_quota().period).micros;
}
