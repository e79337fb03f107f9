//! Which CPUs each container keeps, when the sources disagree or two containers seem to have the same ones.
//!
//! Each source's word on each container is a candidate. The candidates are sorted by how much speaks against them, and the
//! ledger grants each unless a better one has taken its container or its CPUs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Checkpoint, SavedContainer, Survey, mixed};
use crate::engine::ledger::{Candidate, Entry, Holder, Ledger, Mode, Reason};
use crate::engine::model::policy::{Pool, Smt};
use crate::engine::model::rules::exclusive_cpus;
use crate::engine::model::{ContainerId, CpuSet, Phase};
use crate::engine::sharing;

/// What the cgroups and the state file say. The runtime's report is in each entry of the ledger.
pub(super) struct Evidence<'a> {
    /// The cpusets that could be read.
    pub cpusets: BTreeMap<ContainerId, CpuSet>,
    pub saved: &'a Checkpoint,
}

/// From the most reliable to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Cgroup,
    StateFile,
    Runtime,
}

/// What speaks against a candidate. It is compared field by field, so the first field weighs most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Objections {
    /// The CPUs are too many, too few, or reserved by the administrator.
    does_not_fit: bool,
    not_in_cgroup: bool,
    /// A container that runs goes before one that has not started.
    phase: Reverse<Phase>,
    /// A container that waits in a shared pool of just its size looks pinned, except that it has its quota.
    has_quota: bool,
    on_reserved: bool,
    agreeing_sources: Reverse<usize>,
    not_in_state_file: bool,
    source: Source,
}

impl Evidence<'_> {
    pub fn saved_grant(&self, entry: &Entry) -> Option<&SavedContainer> {
        self.saved.pinned(&entry.container.id)
    }

    pub fn cpuset(&self, entry: &Entry) -> Option<&CpuSet> {
        self.cpusets.get(&entry.container.id)
    }
}

/// The best come first. Containers that get nothing by these are placed afresh when the ledger is rebalanced.
pub fn candidates(survey: &Survey, ledger: &Ledger, saved: &Checkpoint) -> Vec<Candidate> {
    if ledger.mode() != Mode::Active {
        return Vec::new();
    }
    let evidence = Evidence { cpusets: survey.cpusets(), saved };
    let pools = shared_pools(ledger, &evidence);
    let mut candidates: Vec<_> =
        ledger.containers.iter().flat_map(|entry| candidates_of(entry, ledger, &evidence, &pools)).collect();
    candidates.sort_by(|(one, _), (other, _)| one.cmp(other));
    drop_those_on_occupied_cpus(&mut candidates);
    candidates.into_iter().map(|(_, candidate)| candidate).collect()
}

/// How many CPUs the container may keep at most. One that lost its right to them in a reload still keeps what it has.
fn cpus_to_keep(entry: &Entry, evidence: &Evidence<'_>) -> Option<usize> {
    let container = &entry.container;
    let has_right = evidence.saved_grant(entry).is_some() || entry.requested_cpus().is_ok();
    if !has_right || container.pod.isolation.is_in_pod_cgroup() {
        return None;
    }
    let request =
        if entry.requester.is_pod_level() { container.effective_request() } else { container.resources.request() };
    exclusive_cpus(request, container.asks_to_be_mixed()).ok()
}

/// The sets that shared containers run on. A container on one of these is not pinned, whatever its size.
fn shared_pools(ledger: &Ledger, evidence: &Evidence<'_>) -> BTreeSet<CpuSet> {
    let mut pools = BTreeSet::new();
    for entry in ledger.containers.iter() {
        // The cgroup of a container that has not started may be outdated.
        if entry.phase != Phase::Running || cpus_to_keep(entry, evidence).is_some() {
            continue;
        }
        // The reserved CPUs need not overlap the shared pool, and would make that look like a set apart.
        if sharing::pool(ledger, entry) == Pool::Reserved {
            continue;
        }
        if let Some(cpus) = evidence.cpuset(entry) {
            pools.insert(cpus.clone());
        } else if evidence.cpusets.is_empty() {
            // A report may be outdated too, so it counts only where no cgroup can be read.
            pools.insert(entry.container.resources.cpus.clone());
        }
    }
    pools
}

/// What each source says of the container, if that could be a grant.
fn candidates_of(
    entry: &Entry,
    ledger: &Ledger,
    evidence: &Evidence<'_>,
    pools: &BTreeSet<CpuSet>,
) -> Vec<(Objections, Candidate)> {
    let Some(count) = cpus_to_keep(entry, evidence) else { return Vec::new() };
    let (saved, topology) = (evidence.saved_grant(entry), ledger.pools.topology());
    let saved_cores = saved.filter(|saved| saved.reasons.contains(&Reason::OneThread)).map(|saved| &saved.cpus);
    let cores_behind = |cpuset: &CpuSet| match saved_cores {
        Some(cores) if topology.first_threads(cores) == *cpuset => Some(cores.clone()),
        None if saved.is_some_and(|saved| saved.cpus == *cpuset) => None,
        _ => entry.grant_behind(cpuset, topology),
    };
    // Only kubelet's static policy, or corepin under another setting, can have given it every thread.
    let container = &entry.container;
    let was_created_unpinned =
        saved.is_none() && container.noted_requester.is_some() && container.cpus_variable.is_none();
    let is_one_thread = saved_cores.is_some()
        || cores_behind(evidence.cpuset(entry).unwrap_or(&container.resources.cpus)).is_some()
        || (was_created_unpinned && !entry.quota_was_removed && entry.rules.placement.smt == Smt::OneThread);
    let grant_in = |cpuset: &CpuSet| {
        let part =
            entry.container.asks_to_be_mixed().then(|| mixed::exclusive_part(cpuset, count, entry, ledger, evidence));
        part.flatten().or_else(|| cores_behind(cpuset)).unwrap_or_else(|| cpuset.clone())
    };
    let (in_cgroup, in_report) = (evidence.cpuset(entry).map(grant_in), grant_in(&entry.container.resources.cpus));
    let (in_cgroup, in_report) = (in_cgroup.as_ref(), Some(&in_report));
    let in_state_file = saved.map(|saved| &saved.cpus);
    let sources = [(Source::Cgroup, in_cgroup), (Source::StateFile, in_state_file), (Source::Runtime, in_report)];

    let mut candidates = Vec::new();
    for (source, said) in sources {
        let Some(said) = said else { continue };
        let Some(cpus) = (said & ledger.pools.machine()).non_empty() else { continue };
        let is_saved = in_state_file == Some(said);
        let fits = has_size_of_grant(said, count, entry, ledger);
        if !is_saved && looks_like_shared_pool(said, fits, ledger, pools) {
            continue;
        }
        if !is_saved && cpus.len() != count && entry.container.asks_to_be_mixed() {
            // Some of these are shared, and nothing tells which.
            continue;
        }
        let has_quota = !is_saved && !entry.quota_was_removed;
        if !is_saved && only_seems_to_have_parked_cpus(entry, said, ledger, evidence) {
            continue;
        }
        let is_forbidden = ledger.policy().reserved.cpus.as_ref().is_some_and(|reserved| cpus.intersects(reserved));
        let objections = Objections {
            does_not_fit: !has_size_of_grant(&cpus, count, entry, ledger) || is_forbidden,
            not_in_cgroup: in_cgroup != Some(said),
            phase: Reverse(entry.phase.min(Phase::Starting)),
            has_quota,
            on_reserved: !is_saved && cpus.intersects(ledger.pools.reserved()),
            agreeing_sources: Reverse(sources.iter().filter(|(_, other)| *other == Some(said)).count()),
            not_in_state_file: !is_saved,
            source,
        };
        let candidate = Candidate {
            id: entry.container.id.clone(),
            cpus,
            is_one_thread,
            is_certain: is_saved && (!objections.not_in_cgroup || container.is_sandboxed()),
            is_weak: saved.is_none() && (objections.does_not_fit || objections.not_in_cgroup),
            saved_reasons: saved.filter(|_| is_saved).map(|saved| saved.reasons.clone()),
            oldest_first: match saved {
                Some(saved) if saved.oldest_first.is_empty() => vec![saved.cpus.clone()],
                Some(saved) => saved.oldest_first.clone(),
                None => entry.container.cpus_variable.iter().cloned().collect(),
            },
        };
        candidates.push((objections, candidate));
    }
    candidates
}

/// Parked CPUs are in the shared pool, so a container that waits there or is mixed runs on them too. They are its own
/// only if the parking has ended since the state file was saved, and the container was then pinned to them.
fn only_seems_to_have_parked_cpus(entry: &Entry, cpus: &CpuSet, ledger: &Ledger, evidence: &Evidence<'_>) -> bool {
    let container = &entry.container;
    let is_saved = evidence.saved.containers.contains_key(&container.id);
    let is_on_them =
        |had: &CpuSet| had == cpus || entry.grant_behind(had, ledger.pools.topology()).as_ref() == Some(cpus);
    // A creation expires if no start follows, and its CPUs can then go to the pod for which they are parked now.
    let was_created_on_them =
        entry.phase >= Phase::Starting && container.cpus_variable.as_ref().is_some_and(is_on_them);
    let was_pinned_later = entry.quota_was_removed
        && entry.requested_cpus() == Ok(cpus.len())
        && !container.asks_to_be_mixed()
        && evidence.cpuset(entry).is_some_and(is_on_them);
    ledger.parking.keeps_for_other_pods(&container.pod.uid, cpus)
        && (is_saved || !(was_created_on_them || was_pinned_later))
}

/// `count` is the most that the container can have. A pod-level grant is less by what the pod's others have taken.
fn has_size_of_grant(cpus: &CpuSet, count: usize, entry: &Entry, ledger: &Ledger) -> bool {
    if cpus.len() == count {
        return true;
    }
    if !entry.requester.is_pod_level() || cpus.len() > count {
        return false;
    }
    let siblings = ledger.containers.of_pod(&entry.container.pod.uid);
    let with_own_request = siblings.filter(|other| matches!(other.holder(), Holder::Container(_)));
    let of_siblings: usize = with_own_request.filter_map(|other| ledger.allocator().cpus_due(other).ok()).sum();
    // A sibling may have exited meanwhile. Then only the lack of a quota shows that these are not the shared pool.
    entry.container.resources.quota_removed || cpus.len() + of_siblings == count
}

fn looks_like_shared_pool(cpus: &CpuSet, has_size_of_grant: bool, ledger: &Ledger, pools: &BTreeSet<CpuSet>) -> bool {
    // A set of the wrong size can be a grant from before a resize, but not if it has a reserved CPU, or is more
    // than a shared container's home.
    let holds_a_home = pools.iter().any(|pool| !pool.is_empty() && pool != cpus && pool.is_subset(cpus));
    if !has_size_of_grant && (cpus.intersects(ledger.pools.reserved()) || holds_a_home) {
        return true;
    }
    // Two versions of the shared pool overlap. A set apart from the others is a grant that a resize has outlived.
    pools.contains(cpus) && pools.iter().all(|pool| pool.is_empty() || pool.intersects(cpus))
}

/// The state file and the report never take CPUs that another container's cgroup shows it to run on.
fn drop_those_on_occupied_cpus(candidates: &mut Vec<(Objections, Candidate)>) {
    let in_cgroups = candidates.iter().filter(|(objections, _)| !objections.not_in_cgroup);
    let runs_on: BTreeMap<ContainerId, CpuSet> =
        in_cgroups.map(|(_, candidate)| (candidate.id.clone(), candidate.cpus.clone())).collect();
    let occupied: CpuSet = runs_on.values().collect();
    candidates.retain(|(_, candidate)| {
        let own = runs_on.get(&candidate.id).cloned().unwrap_or_default();
        !(&candidate.cpus - &own).intersects(&occupied)
    });
}
