//! Lending: an *owner* lets BestEffort containers, the *borrowers*, run on exclusive CPUs that it leaves idle.
//! Their weight is too small to delay it. This file says who may lend what to whom, and `controller` when.

mod controller;

use std::collections::BTreeMap;
use std::time::Duration;

use controller::{Backoff, Controller, Offer};

use super::{Containers, Entry, Ledger, Mode, Readings, eligibility};
use crate::engine::model::policy::{Lend, Lending, Partitions, Pool};
use crate::engine::model::{CpuSet, Id, Kind, Notice, Phase, Qos, Time};

/// How long all loans stay recalled after a grant has been made or has grown.
const PAUSE_AFTER_GRANT: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Owner {
    grant: CpuSet,
    /// The cores that may be lent, in the order in which they are.
    cores: Vec<CpuSet>,
    controller: Controller,
}

/// Invariant: `lent` is within the grants of the `owners`.
#[derive(Clone, Default)]
pub(super) struct Loans {
    /// Empty while there is nobody to borrow, so that nothing is sampled.
    owners: BTreeMap<Id, Owner>,
    backoffs: BTreeMap<Id, Backoff>,
    lent: CpuSet,
    /// Whether corepin can watch the owners and move the borrowers.
    is_possible: bool,
    /// The exclusive pool as it was last seen.
    exclusive: CpuSet,
    paused_until: Time,
    sampled_at: Time,
    /// The CPU time that owners left idle on lent CPUs since the last audit.
    on_offer: Duration,
    reclaimed: Duration,
}

impl Owner {
    fn lent(&self) -> CpuSet {
        self.cores.iter().take(self.controller.lent()).collect()
    }
}

impl Loans {
    fn add_up(&mut self, now: Time) {
        self.lent = CpuSet::new();
        if now >= self.paused_until {
            for owner in self.owners.values() {
                self.lent |= &owner.lent();
            }
        }
    }

    /// Every owner starts anew, and has to show that it is idle.
    pub fn recall_all(&mut self) {
        self.owners.clear();
        self.lent = CpuSet::new();
    }

    pub fn check_invariant(&self, containers: &Containers) {
        let grants = self.owners.keys().filter_map(|id| containers.get(id)?.grant());
        debug_assert!(self.lent.is_subset(&grants.map(|grant| &grant.cpus).collect()), "{} has no owner", self.lent);
    }
}

impl Ledger {
    /// The exclusive CPUs that borrowers may use right now.
    pub fn lent(&self) -> &CpuSet {
        &self.loans.lent
    }

    /// An estimate of the CPU time that borrowers have had on lent CPUs.
    pub fn reclaimed(&self) -> Duration {
        self.loans.reclaimed
    }

    /// The containers whose counters a sample has to read.
    pub fn owners(&self) -> impl Iterator<Item = &Entry> {
        self.loans.owners.keys().filter_map(|id| self.get(id))
    }

    pub fn set_lending_possible(&mut self, is_possible: bool) {
        self.loans.is_possible = is_possible;
    }

    /// What the container lends when it is idle.
    pub fn lends(&self, entry: &Entry) -> Lend {
        // The use of a grant that several containers share is in no one cgroup.
        if entry.grant().is_none() || self.policy.partitions != Partitions::None || self.shares_grant(entry) {
            return Lend::None;
        }
        eligibility::lend(&entry.container, &self.policy)
    }

    pub(super) fn borrows(&self, entry: &Entry) -> bool {
        let container = &entry.container;
        container.pod.qos == Some(Qos::BestEffort) && !container.is_sandboxed() && self.pool(entry) == Pool::Shared
    }

    /// Brings the owners up to date with the grants. One whose grant has changed starts anew.
    pub(super) fn settle_loans(&mut self) {
        self.loans.backoffs.retain(|id, _| self.containers.get(id).is_some());
        let is_on = self.policy.lending != Lending::None && self.mode == Mode::Active && self.loans.is_possible;
        if !is_on || !self.entries().any(|entry| self.borrows(entry)) {
            self.loans.recall_all();
            return;
        }
        if !self.exclusive().is_subset(&self.loans.exclusive) {
            self.loans.paused_until = self.now + PAUSE_AFTER_GRANT;
        }
        self.loans.exclusive = self.exclusive().clone();

        let mut before = std::mem::take(&mut self.loans.owners);
        let mut owners = BTreeMap::new();
        for entry in self.entries().filter(|entry| entry.phase == Phase::Running && !entry.is_resizing()) {
            let (lend, id) = (self.lends(entry), &entry.container.id);
            let Some(grant) = entry.grant().filter(|_| lend != Lend::None) else { continue };
            let is_unchanged = |owner: &Owner| owner.grant == grant.cpus && owner.controller.offer().lend == lend;
            let owner = before.remove(id).filter(is_unchanged).unwrap_or_else(|| self.new_owner(id, &grant.cpus, lend));
            if !owner.cores.is_empty() {
                owners.insert(id.clone(), owner);
            }
        }
        self.loans.owners = owners;
        self.loans.add_up(self.now);
    }

    fn new_owner(&self, id: &str, grant: &CpuSet, lend: Lend) -> Owner {
        // A borrower on one thread of a core would slow whoever is on the other. Programs tend to put their main
        // threads on their first CPUs, so the last are lent first.
        let lendable = grant - &self.topology().isolated;
        let cores: Vec<CpuSet> =
            self.topology().cores.iter().rev().filter(|core| core.is_subset(&lendable)).cloned().collect();
        let offer = Offer { lend, cpus: grant.len(), cores: cores.iter().map(CpuSet::len).collect() };
        Owner {
            grant: grant.clone(),
            cores,
            controller: Controller::new(offer, self.loans.backoffs.get(id).copied(), self.now),
        }
    }

    /// Takes the owners' counters. An owner that is missing from them lends nothing.
    pub fn sample_owners(&mut self, readings: &Readings) {
        let loans = &mut self.loans;
        let interval = self.now.saturating_sub(loans.sampled_at);
        loans.sampled_at = self.now;
        for (id, owner) in &mut loans.owners {
            let was_lent = (&owner.grant & &loans.lent).len() as u64 * 1000;
            let Some(load) = owner.controller.sample(self.now, readings.get(id).copied()) else { continue };
            loans.backoffs.insert(id.clone(), owner.controller.backoff());
            let idle_millis = (owner.grant.len() as u64 * 1000).saturating_sub(load.used_millis);
            loans.on_offer += interval.mul_f64(was_lent.min(idle_millis) as f64 / 1000.0);
        }
        loans.add_up(self.now);
    }

    /// The kernel does not say on which CPUs a cgroup ran. So the borrowers' use is divided between the lent CPUs
    /// and the shared pool, by how much time each had left for them.
    pub(super) fn estimate_reclaimed(&mut self, interval: Duration) {
        let on_loan = std::mem::take(&mut self.loans.on_offer).as_secs_f64();
        if on_loan == 0.0 {
            return;
        }
        let (mut by_borrowers, mut by_others) = (0.0, 0.0);
        for entry in self.entries() {
            let Some(load) = self.meters.load(&entry.container.id) else { continue };
            let seconds = load.used_millis as f64 / 1000.0 * interval.as_secs_f64();
            if self.borrows(entry) { by_borrowers += seconds } else { by_others += seconds }
        }
        let in_pool = (self.shared().len() as f64 * interval.as_secs_f64() - by_others).max(0.0);
        let reclaimed = (by_borrowers * on_loan / (on_loan + in_pool)).min(on_loan);
        self.loans.reclaimed += Duration::from_secs_f64(reclaimed);
    }

    /// `obstacle` is why no cgroup can be written, if none can.
    pub fn lending_trouble(&self, obstacle: Option<&str>) -> Option<Notice> {
        let message = if self.policy.lending == Lending::None || self.mode != Mode::Active {
            return None;
        } else if let Some(why) = obstacle {
            format!("nothing is lent, because {why}; give corepin the host's cgroups, or set lending to none")
        } else if self.policy.partitions != Partitions::None {
            "nothing is lent, because the kernel keeps borrowers out of partitions; set lending or partitions to none"
                .to_owned()
        } else {
            return None;
        };
        Some(Notice::node(Kind::LendingUnavailable, message))
    }
}
