//! Which CPUs each container had, when the witnesses may disagree or two containers claim the same ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Checkpoint, Entry, Ledger, Phase, Reason, SavedContainer};
use crate::engine::model::{CpuSet, Id, Kind};

/// What the cgroups and the state file say. The runtime's report is in each entry.
pub(super) struct Evidence<'a> {
    /// The cpusets that could be read.
    pub cgroups: BTreeMap<Id, CpuSet>,
    pub memory: &'a Checkpoint,
}

/// One witness's word that a container has these CPUs.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    doubt: Doubt,
    id: Id,
    cpus: CpuSet,
}

/// Compared field by field; the least doubtful claim is served first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Doubt {
    /// The CPUs are too many, too few, or reserved by the administrator.
    misfit: bool,
    /// They are not what the cgroup has.
    hearsay: bool,
    phase: Reverse<Phase>,
    /// A container that waits in a shared pool of just its size looks pinned, but has its quota.
    has_quota: bool,
    on_reserved: bool,
    agreeing_witnesses: Reverse<usize>,
    /// The state file does not have them.
    unsaved: bool,
    /// 0 for the cgroup, 1 for the state file, 2 for the runtime.
    witness: usize,
}

impl Evidence<'_> {
    fn saved_grant(&self, entry: &Entry) -> Option<&SavedContainer> {
        self.memory.containers.get(&entry.container.id).filter(|saved| !saved.cpus.is_empty())
    }

    fn cgroup(&self, entry: &Entry) -> Option<&CpuSet> {
        self.cgroups.get(&entry.container.id)
    }
}

impl Ledger {
    /// Gives each container the CPUs that it has, best attested first. `settle` does the rest.
    pub(super) fn adopt(&mut self, evidence: &Evidence<'_>) {
        let pools = self.shared_pools(evidence);
        let mut claims: Vec<Claim> = self.entries().flat_map(|entry| self.claims(entry, evidence, &pools)).collect();
        claims.sort();
        drop_hearsay_about_occupied_cpus(&mut claims);

        let is_attested = |claim: &Claim| !claim.doubt.hearsay && !claim.doubt.unsaved;
        let attested: CpuSet = claims.iter().filter(|claim| is_attested(claim)).map(|claim| &claim.cpus).collect();
        for claim in claims {
            let entry = &self.entries[&claim.id];
            let saved = evidence.saved_grant(entry);
            // Some CPU was in no grant, and it was not one of the attested.
            let takes_the_last = self.machine.is_subset(&(&(&self.exclusive | &attested) | &claim.cpus));
            let is_weak = (claim.doubt.misfit || claim.doubt.hearsay) && saved.is_none();
            if entry.seat.grant().is_some()
                || claim.cpus.intersects(&self.exclusive)
                || (takes_the_last && !is_attested(&claim))
                || (is_weak && self.claim(entry).is_err())
            {
                continue;
            }
            let decision = self.describe(entry, claim.cpus);
            match saved.filter(|_| !claim.doubt.unsaved) {
                Some(saved) => self.pin(&claim.id, decision.because_of(&saved.reasons), false),
                None => {
                    self.pin(&claim.id, decision.because(Reason::Adopted), false);
                    self.tell_seat(Kind::Pinned, &claim.id, "was found");
                }
            }
        }
    }

    /// A container that lost its right in a reload keeps what it has.
    fn cpus_due(&self, entry: &Entry, evidence: &Evidence<'_>) -> Option<usize> {
        match evidence.saved_grant(entry) {
            Some(_) => entry.container.resources.whole_cpus(),
            None => self.own_claim(entry).ok(),
        }
    }

    /// The sets that shared containers run on.
    fn shared_pools(&self, evidence: &Evidence<'_>) -> BTreeSet<CpuSet> {
        // A report alone may be stale, and so may the cgroup of a container that never started.
        let sharing =
            self.entries().filter(|entry| entry.phase == Phase::Running && self.cpus_due(entry, evidence).is_none());
        let mut pools = BTreeSet::new();
        for entry in sharing {
            let reported = evidence.cgroups.is_empty().then_some(&entry.container.resources.cpus);
            pools.extend(evidence.cgroup(entry).or(reported).cloned());
        }
        pools
    }

    /// Each witness's set that could be a grant.
    fn claims(&self, entry: &Entry, evidence: &Evidence<'_>, pools: &BTreeSet<CpuSet>) -> Vec<Claim> {
        let Some(count) = self.cpus_due(entry, evidence) else { return Vec::new() };
        let (seen, saved) = (evidence.cgroup(entry), evidence.saved_grant(entry).map(|saved| &saved.cpus));
        let witnesses = [seen, saved, Some(&entry.container.resources.cpus)];
        let claim = |(witness, said): (usize, Option<&CpuSet>)| {
            let said = said?;
            let cpus = (said & &self.machine).non_empty()?;
            let unsaved = saved != Some(said);
            // A set of the wrong size is a grant from before a resize, unless it is the shared pool.
            let plausible = said.len() == count || !said.intersects(&self.reserved);
            let is_pool = pools.contains(said) && pools.iter().all(|pool| pool.is_empty() || pool.intersects(said));
            let forbidden = self.policy.reserved.cpus.as_ref().is_some_and(|reserved| cpus.intersects(reserved));
            let doubt = Doubt {
                misfit: cpus.len() != count || forbidden,
                hearsay: seen != Some(said),
                phase: Reverse(entry.phase),
                has_quota: unsaved && !entry.delivery.quota_touched,
                on_reserved: unsaved && cpus.intersects(&self.reserved),
                agreeing_witnesses: Reverse(witnesses.iter().filter(|other| **other == Some(said)).count()),
                unsaved,
                witness,
            };
            (!unsaved || (plausible && !is_pool)).then(|| Claim { doubt, id: entry.container.id.clone(), cpus })
        };
        witnesses.into_iter().enumerate().filter_map(claim).collect()
    }
}

/// Hearsay never takes CPUs that another container is seen to run on.
fn drop_hearsay_about_occupied_cpus(claims: &mut Vec<Claim>) {
    let seen = claims.iter().filter(|claim| !claim.doubt.hearsay);
    let occupied: BTreeMap<Id, CpuSet> = seen.map(|claim| (claim.id.clone(), claim.cpus.clone())).collect();
    let (all, none): (CpuSet, _) = (occupied.values().collect(), CpuSet::new());
    claims.retain(|claim| !(&claim.cpus - occupied.get(&claim.id).unwrap_or(&none)).intersects(&all));
}
