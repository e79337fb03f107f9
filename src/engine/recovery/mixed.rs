//! A mixed container's cpuset is its grant and shared CPUs. This finds the grant in it.

use super::candidates::Evidence;
use crate::engine::ledger::{Entry, Ledger};
use crate::engine::model::{CpuSet, Phase};

/// The part of `cpuset` that is a grant of `count` CPUs, if any source tells.
pub(super) fn exclusive_part(
    cpuset: &CpuSet,
    count: usize,
    entry: &Entry,
    ledger: &Ledger,
    evidence: &Evidence<'_>,
) -> Option<CpuSet> {
    let saved = evidence.saved_grant(entry).map(|saved| saved.cpus.clone());
    let forbidden = ledger.policy().reserved.cpus.clone().unwrap_or_default();
    let fits = |cpus: &CpuSet| cpus.len() == count && cpus.is_subset(cpuset) && !cpus.intersects(&forbidden);
    if saved.as_ref().is_some_and(fits) {
        return saved;
    }

    let unshared = cpuset - &cpus_of_others(cpuset, entry, ledger, evidence);
    let at_creation = entry.container.cpus_variable.clone();
    // This comes last, because a reservation by count may have been on other CPUs in the last run.
    let without_reserved = &unshared - ledger.pools.reserved();
    let fitting = [Some(unshared), at_creation, Some(without_reserved)].into_iter().flatten().find(fits);
    // A grant of another size is from before a resize, or was never complete.
    fitting.or(saved.filter(|cpus| cpus.is_subset(cpuset)))
}

/// The CPUs that other containers run on, which cannot be this one's own.
fn cpus_of_others(cpuset: &CpuSet, entry: &Entry, ledger: &Ledger, evidence: &Evidence<'_>) -> CpuSet {
    let mut cpus = CpuSet::new();
    for other in ledger.containers.iter().filter(|other| other.phase == Phase::Running) {
        let Some(theirs) = evidence.cpuset(other) else { continue };
        // One that has all of them was started while corepin was down.
        if other.holder() != entry.holder() && !cpuset.is_subset(theirs) {
            cpus |= theirs;
        }
    }
    cpus
}
