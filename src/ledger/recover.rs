//! Rebuilding the ledger from three witnesses: the cgroup, the state file and the runtime's report.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::workload::MAX_SHARES;
use super::{Container, Entry, Id, Ledger, MAX_CONTAINERS, Mode, Park, Phase, Qos, Quota, Reason, Seat, Time};
use crate::notice::{Kind, Notice};
use crate::policy::Memory;
use crate::topology::{CpuSet, NodeSet};

/// A container that a Synchronize lists.
#[derive(Clone, Debug)]
pub struct Found {
    pub container: Container,
    pub phase: Phase,
    /// Unix nanoseconds; 0 on runtimes that do not say.
    pub created_at: i64,
}

#[derive(Clone, Debug)]
pub struct Observed {
    pub cpus: CpuSet,
    pub quota: Option<Quota>,
    pub weight: Option<Weight>,
}

/// A cgroup's CPU weight, which tells the container's real size where the runtime's report is stale.
#[derive(Clone, Copy, Debug)]
pub enum Weight {
    V1(u64),
    V2(u64),
}

/// What the runtime cannot tell after a restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recollection {
    pub containers: BTreeMap<Id, Remembered>,
    pub parks: Vec<RememberedPark>,
    /// The quotas of pods that have them lifted, by UID.
    pub pod_quotas: BTreeMap<Id, Quota>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Remembered {
    /// Empty for a shared container.
    pub cpus: CpuSet,
    pub reasons: Vec<Reason>,
    pub bound_mems: Option<NodeSet>,
    pub shares: u64,
    pub created_shares: u64,
    pub quota: Option<u64>,
    pub cgroup_seen: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RememberedPark {
    pub pod_uid: Id,
    pub container: String,
    pub instance: Id,
    pub sandbox: Id,
    pub cpus: CpuSet,
    pub since: Time,
}

impl Weight {
    /// OCI runtimes turn shares into a v2 weight by one of two formulas, a linear and a newer quadratic one.
    fn of_shares(shares: u64) -> [u64; 2] {
        let shares = shares.clamp(2, MAX_SHARES);
        let log = (shares as f64).log2();
        let quadratic = 10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0);
        [1 + (shares - 2) * 9999 / 262_142, (quadratic - 1e-9).ceil() as u64]
    }

    pub fn fits(self, shares: u64) -> bool {
        match self {
            Self::V1(actual) => actual == shares,
            Self::V2(weight) => Self::of_shares(shares).contains(&weight),
        }
    }
}

impl Ledger {
    pub fn recollection(&self) -> Recollection {
        let mut memory = self.restored.clone();
        for entry in self.entries().filter(|_| self.mode != Mode::Standby) {
            let resources = entry.resize.as_ref().map_or(&entry.container.resources, |resize| &resize.resources);
            let (grant, delivery) = (entry.settled_grant(), &entry.delivery);
            if grant.is_some()
                || delivery.quota_touched
                || entry.bound_mems.is_some()
                || entry.created_shares != resources.shares
            {
                let remembered = Remembered {
                    cpus: grant.map(|grant| grant.cpus.clone()).unwrap_or_default(),
                    reasons: grant.map(|grant| grant.reasons.clone()).unwrap_or_default(),
                    bound_mems: entry.bound_mems.clone(),
                    shares: resources.shares,
                    created_shares: entry.created_shares,
                    quota: resources.quota,
                    cgroup_seen: delivery.seen,
                };
                memory.containers.insert(entry.container.id.clone(), remembered);
            }
        }
        memory.parks.extend(self.parks.iter().map(|((uid, name), park)| RememberedPark {
            pod_uid: uid.clone(),
            container: name.clone(),
            instance: park.instance.clone(),
            sandbox: park.sandbox.clone(),
            cpus: park.cpus.clone(),
            since: park.since,
        }));
        memory.pod_quotas.extend(self.pods.iter().filter_map(|(uid, pod)| Some((uid.clone(), pod.lifted_quota?))));
        memory
    }

    /// Whether the state file names containers that no Synchronize has accounted for yet.
    pub fn awaits_recovery(&self) -> bool {
        !self.restored.containers.is_empty()
    }

    /// The containers as a Synchronize would list them.
    pub fn as_found(&self) -> Vec<Found> {
        self.entries()
            .map(|entry| Found { container: entry.container.clone(), phase: entry.phase, created_at: 0 })
            .collect()
    }

    pub fn activate(&mut self) {
        self.mode = Mode::Active;
    }

    /// Replaces the ledger with `found`. `reports_go_stale` is for CRI-O, which reports creation
    /// values once it has restarted.
    pub fn recover(&mut self, found: Vec<(Found, Option<Observed>)>, reports_go_stale: bool) {
        let listed: BTreeSet<Id> = found.iter().map(|(found, _)| found.container.id.clone()).collect();
        for id in self.ids(|entry| !listed.contains(&entry.container.id)) {
            if self.entries[&id].phase == Phase::Creating {
                // A runtime without a barrier leaves out what it is still creating, so it may yet turn up.
                self.release(&id, Kind::Stopped, "was not listed by the runtime");
            } else {
                self.retire(&id, "exited while corepin was not connected");
            }
        }
        let memory = self.recollection();
        self.restored = Recollection::default();
        let known: BTreeSet<Id> = self.ids(|_| true).into_iter().collect();
        known.iter().for_each(|id| drop(self.take(id)));
        for park in &memory.parks {
            let RememberedPark { pod_uid, container, instance, sandbox, cpus, since } = park.clone();
            self.parks.insert((pod_uid, container), Park { cpus, instance, sandbox, since: since.min(self.now) });
        }

        // If none can be read, it is the cgroups that are missing and not the containers.
        let cgroups_readable = found.iter().any(|(_, observed)| observed.is_some());
        let mut witnesses = BTreeMap::new();
        for (found, observed) in self.newest_instances(found) {
            let remembered = memory.containers.get(&found.container.id);
            let mut entry = Entry::new(found.container, found.phase, self.now);
            if reports_go_stale {
                correct_shares(&mut entry, remembered, observed.as_ref());
            }
            if let Some(observed) = &observed {
                entry.delivery.observed(&observed.cpus, observed.quota.map(|quota| quota.micros.is_none()));
            }
            let is_new = remembered.is_none() && !known.contains(&entry.container.id);
            entry.delivery.seen |= cgroups_readable && remembered.is_some_and(|remembered| remembered.cgroup_seen);
            self.recall_settings(&mut entry, remembered, is_new);
            let unlimited =
                observed.as_ref().and_then(|observed| observed.quota).is_some_and(|quota| quota.micros.is_none());
            // It was taken from the cgroup alone, and the state file has not heard of it.
            entry.delivery.quota_touched |= unlimited && entry.container.resources.whole_cpus().is_some();
            if is_new && !entry.restart && entry.container.resources.cpus.is_empty() && self.own_claim(&entry).is_ok() {
                // Its first start, which corepin missed.
                self.end_parking(&entry.container.pod.uid);
            }
            if let Err(why) = self.own_claim(&entry) {
                entry.seat = Seat::Shared(why);
            }
            self.parks.remove(&(entry.container.pod.uid.clone(), entry.container.name.clone()));
            witnesses.insert(entry.container.id.clone(), observed.map(|observed| observed.cpus));
            self.insert(entry);
        }
        for (uid, quota) in &memory.pod_quotas {
            self.pods.entry(uid.clone()).and_modify(|record| record.lifted_quota = Some(*quota));
        }
        if self.mode == Mode::Active {
            self.adopt(&witnesses, &memory);
        }
        self.resolve_reservation();
        for id in self
            .ids(|entry| !known.contains(&entry.container.id) && !memory.containers.contains_key(&entry.container.id))
        {
            self.report_ignored_annotations(&id);
        }
    }

    /// A Synchronize can list a container beside its own replacement.
    fn newest_instances(&mut self, mut found: Vec<(Found, Option<Observed>)>) -> Vec<(Found, Option<Observed>)> {
        found.sort_by_key(|(found, _)| Reverse((found.container.restarts, found.created_at, Reverse(found.phase))));
        let (mut names, mut ids) = (BTreeSet::new(), BTreeSet::new());
        found.retain(|(Found { container, .. }, _)| {
            let newest = names.insert((container.pod.uid.clone(), container.name.clone()));
            if !newest {
                self.departed.insert(container.id.clone(), self.now);
            }
            newest && ids.insert(container.id.clone())
        });
        if found.len() > MAX_CONTAINERS {
            let message =
                format!("{} containers run here; those past {MAX_CONTAINERS} are left as they are", found.len());
            self.announce(Notice::node(Kind::TooManyContainers, message));
            found.sort_by_key(|(found, _)| found.container.pod.qos != Some(Qos::Guaranteed));
            found.truncate(MAX_CONTAINERS);
        }
        found
    }

    /// Undoes corepin's own changes in a report, to get back what kubelet asked for.
    pub(super) fn recall_settings(&self, entry: &mut Entry, remembered: Option<&Remembered>, is_new: bool) {
        // The mems of a container that was known and not remembered are somebody else's.
        let binds = is_new && self.rules(entry).memory == Memory::Local && self.own_claim(entry).is_ok();
        let guaranteed = entry.container.pod.qos == Some(Qos::Guaranteed);
        let resources = &mut entry.container.resources;
        if let Some(remembered) = remembered {
            entry.created_shares = remembered.created_shares;
            entry.delivery.quota_touched = remembered.quota.is_some();
        }
        match remembered.filter(|remembered| remembered.shares == resources.shares) {
            Some(remembered) if resources.shares != MAX_SHARES || resources.quota.is_none() => {
                resources.quota = remembered.quota
            }
            _ if resources.quota_removed && guaranteed && resources.whole_cpus().is_some() => {
                // Shares stop counting at 256 CPUs; the cpuset does not.
                let past_clamp = resources.shares == MAX_SHARES && resources.cpus != self.machine;
                let millis = resources.millis().max(if past_clamp { resources.cpus.len() as u64 * 1000 } else { 0 });
                resources.quota = Quota::of_millis(millis, resources.limit().period).micros;
                entry.delivery.quota_touched = true;
            }
            _ => {}
        }
        let ours = remembered.map_or(binds, |remembered| remembered.bound_mems.is_some());
        if ours {
            let earlier = remembered.and_then(|remembered| remembered.bound_mems.clone()).unwrap_or_default();
            entry.bound_mems = (&std::mem::take(&mut resources.mems) | &earlier).non_empty();
        }
    }

    /// Gives each container the CPUs that it has, best attested first. `settle` does the rest.
    fn adopt(&mut self, cgroups: &BTreeMap<Id, Option<CpuSet>>, memory: &Recollection) {
        let remembered = |entry: &Entry| memory.containers.get(&entry.container.id).filter(|r| !r.cpus.is_empty());
        let actual = |entry: &Entry| {
            let seen = cgroups.get(&entry.container.id).cloned().flatten();
            seen.unwrap_or_else(|| entry.container.resources.cpus.clone())
        };
        // A container that lost its right in a reload keeps what it has.
        let due = |entry: &Entry| match remembered(entry) {
            Some(_) => entry.container.resources.whole_cpus(),
            None => self.own_claim(entry).ok(),
        };
        let has_cgroup = |entry: &Entry| cgroups.get(&entry.container.id).is_some_and(Option::is_some);
        let cgroups_readable = self.entries().any(has_cgroup);
        // A report alone may be stale, and so may the cgroup of a container that never started.
        let sharing = self.entries().filter(|entry| {
            entry.phase == Phase::Running && due(entry).is_none() && has_cgroup(entry) == cgroups_readable
        });
        let shared_sets: BTreeSet<CpuSet> = sharing.map(actual).collect();
        let listed_as_reserved = self.policy.reserved.cpus.clone().unwrap_or_default();

        let mut claims = Vec::new();
        for entry in self.entries() {
            let Some(count) = due(entry) else { continue };
            let seen = cgroups.get(&entry.container.id).and_then(Option::as_ref);
            let saved = remembered(entry).map(|remembered| &remembered.cpus);
            let witnesses = [seen, saved, Some(&entry.container.resources.cpus)];
            for (order, cpus) in witnesses.iter().enumerate().filter_map(|(order, cpus)| Some((order, (*cpus)?))) {
                let usable = cpus & &self.machine;
                let vouched = saved == Some(cpus);
                // A set of the wrong size is a grant from before a resize, unless it is the shared pool.
                let plausible = cpus.len() == count || !cpus.intersects(&self.reserved);
                let is_pool =
                    shared_sets.contains(cpus) && shared_sets.iter().all(|set| set.is_empty() || set.intersects(cpus));
                if usable.is_empty() || !(vouched || (plausible && !is_pool)) {
                    continue;
                }
                let votes = witnesses.iter().filter(|witness| **witness == Some(cpus)).count();
                let misfit = usable.len() != count || usable.intersects(&listed_as_reserved);
                // The cgroup is where it runs, unless that looks wrong and another witness has what fits.
                let from_cgroup = seen == Some(cpus);
                // A container that waits in a shared pool of just its size looks pinned, but has its quota.
                let doubtful =
                    (!vouched && !entry.delivery.quota_touched, !vouched && usable.intersects(&self.reserved));
                let rank = (misfit, !from_cgroup, Reverse(entry.phase), doubtful, Reverse(votes), !vouched, order);
                claims.push((rank, entry.container.id.clone(), usable, vouched));
            }
        }
        claims.sort();
        // Hearsay never takes CPUs that another container is seen to run on.
        let occupied: BTreeMap<Id, CpuSet> =
            claims.iter().filter(|(rank, ..)| !rank.1).map(|(_, id, cpus, _)| (id.clone(), cpus.clone())).collect();
        let all_occupied: CpuSet = occupied.values().collect();
        claims.retain(|(rank, id, cpus, _)| {
            !rank.1 || !occupied.get(id).map_or(cpus.clone(), |own| cpus - own).intersects(&all_occupied)
        });

        let attested: CpuSet =
            claims.iter().filter(|(rank, .., vouched)| !rank.1 && *vouched).map(|(_, _, cpus, _)| cpus).collect();
        for ((misfit, hearsay, ..), id, cpus, vouched) in claims {
            let entry = &self.entries[&id];
            // Some CPU was in no grant, and it was not one of the attested.
            let leaves_some = !self.machine.is_subset(&(&(&self.exclusive | &attested) | &cpus));
            if entry.seat.grant().is_some()
                || cpus.intersects(&self.exclusive)
                || !(leaves_some || (vouched && !hearsay))
            {
                continue;
            }
            if (misfit || hearsay) && remembered(entry).is_none() && self.claim(entry).is_err() {
                continue;
            }
            let decision = self.describe(entry, cpus);
            match remembered(entry).filter(|_| vouched) {
                Some(before) => self.pin(&id, before.reasons.iter().rev().fold(decision, |d, r| d.because(*r)), false),
                None => {
                    self.pin(&id, decision.because(Reason::Adopted), false);
                    self.tell_seat(Kind::Pinned, &id, "was found");
                }
            }
        }
    }
}

/// Replaces reported shares that the cgroup or the state file shows to be from before a resize.
fn correct_shares(entry: &mut Entry, remembered: Option<&Remembered>, observed: Option<&Observed>) {
    let resources = &mut entry.container.resources;
    let saved = remembered.map(|remembered| remembered.shares);
    let actual = match observed.and_then(|observed| Some((observed, observed.weight?))) {
        Some((_, weight)) if resources.shares == 0 || weight.fits(resources.shares) => None,
        Some((_, Weight::V1(shares))) => Some(shares),
        Some((observed, weight)) => {
            let by_quota =
                observed.quota.and_then(|quota| quota.millis()).map(|millis| millis.saturating_mul(1024) / 1000);
            let by_cpus = Some(observed.cpus.len() as u64 * 1024);
            [saved, by_quota, by_cpus].into_iter().flatten().find(|shares| weight.fits(*shares))
        }
        None => saved.filter(|_| remembered.is_some_and(|remembered| remembered.created_shares == resources.shares)),
    };
    let Some(shares) = actual.filter(|shares| *shares != resources.shares) else { return };
    let had_quota = resources.quota.is_some() || resources.quota_removed;
    resources.shares = shares;
    resources.quota = observed.and_then(|observed| observed.quota?.micros);
    if resources.quota.is_none() && had_quota && entry.container.pod.qos == Some(Qos::Guaranteed) {
        resources.quota = Quota::of_millis(resources.millis(), resources.limit().period).micros;
    }
    entry.delivery.quota_touched = had_quota;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_matches_its_shares_under_either_formula() {
        assert_eq!(Weight::of_shares(2), [1, 1]);
        assert_eq!(Weight::of_shares(1024), [39, 100]);
        assert_eq!(Weight::of_shares(MAX_SHARES), [10_000, 10_000]);
        assert!(!Weight::V2(100).fits(2048));
    }
}
