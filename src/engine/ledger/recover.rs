//! Rebuilding the ledger from three witnesses: the cgroup, the state file and the runtime's report.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::adopt::Evidence;
use super::{Checkpoint, Entry, Ledger, MAX_CONTAINERS, Mode, Park, Phase, SavedContainer, SavedPark, Seat};
use crate::engine::model::policy::Memory;
use crate::engine::model::{
    Annotations, Container, CpuSet, Id, Kind, MAX_SHARES, Notice, Qos, Quota, Weight, shares_of_millis,
};

/// A container that a Synchronize lists.
#[derive(Clone, Debug)]
pub struct ListedContainer {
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
    pub populated: Option<bool>,
}

impl Ledger {
    /// The containers as a Synchronize would list them.
    pub fn as_found(&self) -> Vec<ListedContainer> {
        self.entries()
            .map(|entry| ListedContainer { container: entry.container.clone(), phase: entry.phase, created_at: 0 })
            .collect()
    }

    pub fn activate(&mut self) {
        self.mode = Mode::Active;
    }

    /// Replaces the ledger with `found`. `reports_go_stale` is for CRI-O, which reports creation
    /// values once it has restarted.
    pub fn recover(&mut self, found: Vec<(ListedContainer, Option<Observed>)>, reports_go_stale: bool) {
        let mut unlisted: BTreeSet<Id> = self.entries.keys().cloned().collect();
        for (found, _) in &found {
            unlisted.remove(&found.container.id);
        }
        for id in unlisted {
            if self.entries[&id].phase == Phase::Creating {
                // A runtime without a barrier leaves out what it is still creating, so it may yet turn up.
                self.release(&id, Kind::Stopped, "was not listed by the runtime");
            } else {
                self.retire(&id, "exited while corepin was not connected");
            }
        }
        let memory = self.checkpoint();
        self.restored = Checkpoint::default();
        let seen_alive: BTreeSet<Id> = self.ids(|entry| entry.delivery.populated).into_iter().collect();
        let known: BTreeSet<Id> = self.ids(|_| true).into_iter().collect();
        known.iter().for_each(|id| drop(self.take(id)));
        for park in &memory.parks {
            let SavedPark { pod_uid, container, instance, sandbox, cpus, since } = park.clone();
            self.parks.insert((pod_uid, container), Park { cpus, instance, sandbox, since: since.min(self.now) });
        }

        // If none can be read, it is the cgroups that are missing and not the containers.
        let cgroups_readable = found.iter().any(|(_, observed)| observed.is_some());
        let (mut cgroups, mut annotated) = (Vec::new(), Vec::new());
        for (found, observed) in self.newest_instances(found) {
            let remembered = memory.containers.get(&found.container.id);
            let mut entry = Entry::new(found.container, found.phase, self.now);
            if reports_go_stale {
                correct_shares(&mut entry, remembered, observed.as_ref());
            }
            if let Some(observed) = &observed {
                entry.delivery.observed(&observed.cpus, observed.quota.map(|quota| quota.micros.is_none()));
                entry.delivery.populated = observed.populated == Some(true);
            }
            entry.delivery.populated |= seen_alive.contains(&entry.container.id);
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
            if is_new && entry.container.annotations != Annotations::default() {
                annotated.push(entry.container.id.clone());
            }
            cgroups.extend(observed.map(|observed| (entry.container.id.clone(), observed.cpus)));
            self.insert(entry);
        }
        for (uid, quota) in &memory.pod_quotas {
            self.pods.entry(uid.clone()).and_modify(|record| record.lifted_quota = Some(*quota));
        }
        if self.mode == Mode::Active {
            self.adopt(&Evidence { cgroups: BTreeMap::from_iter(cgroups), memory: &memory });
        }
        self.resolve_reservation();
        annotated.iter().for_each(|id| self.report_ignored_annotations(id));
    }

    /// A Synchronize can list a container beside its own replacement.
    fn newest_instances(
        &mut self,
        mut found: Vec<(ListedContainer, Option<Observed>)>,
    ) -> Vec<(ListedContainer, Option<Observed>)> {
        found.sort_by_cached_key(|(found, _)| {
            Reverse((found.container.restarts, found.created_at, Reverse(found.phase)))
        });
        let (mut names, mut ids) = (BTreeSet::new(), BTreeSet::new());
        found.retain(|(ListedContainer { container, .. }, _)| {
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
    pub(super) fn recall_settings(&self, entry: &mut Entry, remembered: Option<&SavedContainer>, is_new: bool) {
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
}

/// Replaces reported shares that the cgroup or the state file shows to be from before a resize.
fn correct_shares(entry: &mut Entry, remembered: Option<&SavedContainer>, observed: Option<&Observed>) {
    let resources = &mut entry.container.resources;
    let saved = remembered.map(|remembered| remembered.shares);
    let actual = match observed.and_then(|observed| Some((observed, observed.weight?))) {
        Some((_, weight)) if resources.shares == 0 || weight.fits(resources.shares) => None,
        Some((_, Weight::V1(shares))) => Some(shares),
        Some((observed, weight)) => {
            let by_quota = observed.quota.and_then(|quota| quota.millis()).map(shares_of_millis);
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
