//! Lending: a pinned container, the *lender*, lets BestEffort containers, the *borrowers*, run on exclusive CPUs that
//! it leaves idle. Their weight is too small to delay it. This file says who may lend what to whom, and `controller` when.

mod controller;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use controller::{Backoff, Controller, Offer};

use super::{Meters, Readings, pool, shared_pool};
use crate::engine::ledger::{Entry, Ledger, Mode};
use crate::engine::model::policy::{self, Lend, Partitions, Pool};
use crate::engine::model::{ContainerId, CpuSet, Millicores, Phase, Qos, Time, Topology};

/// How long all loans stay recalled after a grant has been made or has grown.
const PAUSE_AFTER_GRANT: Duration = Duration::from_secs(1);

struct Lender {
    grant: CpuSet,
    /// The cores that may be lent, in the order in which they are.
    cores: Vec<CpuSet>,
    controller: Controller,
}

/// Invariant: `lent` is within the grants of the `lenders`.
#[derive(Default)]
pub struct Lending {
    /// Whether corepin can watch the lenders and move the borrowers.
    pub is_possible: bool,
    /// Empty while there is nobody to borrow, so that nothing is sampled.
    lenders: BTreeMap<ContainerId, Lender>,
    backoffs: BTreeMap<ContainerId, Backoff>,
    lent: CpuSet,
    /// The exclusive pool as it was last seen.
    exclusive: CpuSet,
    paused_until: Time,
    sampled_at: Time,
    /// The CPU time that lenders left idle on lent CPUs since the last audit.
    on_offer: Duration,
    reclaimed: Duration,
}

impl Lender {
    fn new(topology: &Topology, grant: &CpuSet, lend: Lend, backoff: Option<Backoff>, now: Time) -> Self {
        // A borrower on one thread of a core would slow whoever is on the other. Programs tend to put their main
        // threads on their first CPUs, so the last are lent first.
        let lendable = grant - &topology.isolated;
        let cores: Vec<CpuSet> =
            topology.cores.iter().rev().filter(|core| core.is_subset(&lendable)).cloned().collect();
        let offer = Offer { lend, cpus: grant.len(), cores: cores.iter().map(CpuSet::len).collect() };
        Self { grant: grant.clone(), cores, controller: Controller::new(offer, backoff, now) }
    }
}

impl Lending {
    /// What the container lends when it is idle.
    pub fn offer(ledger: &Ledger, entry: &Entry) -> Lend {
        // The use of a grant that several containers share is in no one cgroup.
        let uses_its_grant = ledger.cpus_in_use(entry) == ledger.containers.granted(entry);
        let can_lend = entry.is_pinned() && uses_its_grant && !ledger.containers.shares_grant(entry);
        if can_lend && ledger.policy().partitions == Partitions::None { entry.rules.lend } else { Lend::None }
    }

    fn may_borrow(ledger: &Ledger, entry: &Entry) -> bool {
        let container = &entry.container;
        container.pod.qos == Some(Qos::BestEffort) && !container.is_sandboxed() && pool(ledger, entry) == Pool::Shared
    }

    /// The exclusive CPUs that borrowers may use right now.
    pub fn lent(&self) -> &CpuSet {
        &self.lent
    }

    pub fn borrowed_by(&self, ledger: &Ledger, entry: &Entry) -> CpuSet {
        if Self::may_borrow(ledger, entry) { self.lent.clone() } else { CpuSet::new() }
    }

    /// An estimate of the CPU time that borrowers have had on lent CPUs.
    pub fn reclaimed(&self) -> Duration {
        self.reclaimed
    }

    /// The containers whose counters a sample has to read.
    pub fn lenders(&self) -> impl Iterator<Item = &ContainerId> {
        self.lenders.keys()
    }

    /// Every lender starts anew, and has to show that it is idle.
    pub fn recall_all(&mut self) {
        self.lenders.clear();
        self.lent = CpuSet::new();
    }

    /// Brings the lenders up to date with the grants. One whose grant has changed starts anew.
    pub(super) fn follow(&mut self, ledger: &Ledger, now: Time) {
        let containers = &ledger.containers;
        self.backoffs.retain(|id, _| containers.get(id).is_some());
        let is_on =
            ledger.policy().lending != policy::Lending::None && ledger.mode() == Mode::Active && self.is_possible;
        if !is_on || !containers.iter().any(|entry| Self::may_borrow(ledger, entry)) {
            return self.recall_all();
        }
        if !containers.exclusive().is_subset(&self.exclusive) {
            self.paused_until = now + PAUSE_AFTER_GRANT;
        }
        self.exclusive = containers.exclusive().clone();

        let mut before = std::mem::take(&mut self.lenders);
        for (entry, grant) in containers.pinned() {
            let (lend, id) = (Self::offer(ledger, entry), &entry.container.id);
            if lend == Lend::None || entry.phase != Phase::Running || entry.is_resizing() {
                continue;
            }
            let is_unchanged = |lender: &Lender| lender.grant == grant.cpus && lender.controller.offer().lend == lend;
            let new = || Lender::new(ledger.pools.topology(), &grant.cpus, lend, self.backoffs.get(id).copied(), now);
            let lender = before.remove(id).filter(is_unchanged).unwrap_or_else(new);
            if !lender.cores.is_empty() {
                self.lenders.insert(id.clone(), lender);
            }
        }
        self.add_up(now);
    }

    /// Takes the lenders' counters. A lender that is missing from them lends nothing.
    pub fn sample(&mut self, readings: &Readings, now: Time) {
        let interval = now.saturating_sub(self.sampled_at);
        self.sampled_at = now;
        for (id, lender) in &mut self.lenders {
            let was_lent = Millicores::of_cpus((&lender.grant & &self.lent).len());
            let Some(load) = lender.controller.sample(now, readings.get(id).copied()) else { continue };
            self.backoffs.insert(id.clone(), lender.controller.backoff());
            let idle = Millicores::of_cpus(lender.grant.len()) - Millicores(load.used_millis);
            self.on_offer += interval.mul_f64(was_lent.min(idle).0 as f64 / 1000.0);
        }
        self.add_up(now);
    }

    fn add_up(&mut self, now: Time) {
        let cores = self.lenders.values().flat_map(|lender| lender.cores.iter().take(lender.controller.lent()));
        self.lent = if now >= self.paused_until { cores.collect() } else { CpuSet::new() };
    }

    /// The kernel does not say on which CPUs a cgroup ran. So the borrowers' use is divided between the lent CPUs
    /// and the shared pool, by how much time each had left for them.
    pub(super) fn estimate_reclaimed(&mut self, ledger: &Ledger, meters: &Meters, interval: Duration) {
        let on_loan = std::mem::take(&mut self.on_offer).as_secs_f64();
        if on_loan == 0.0 {
            return;
        }
        let (mut by_borrowers, mut by_others) = (0.0, 0.0);
        for entry in ledger.containers.iter() {
            let Some(load) = meters.load(&entry.container.id) else { continue };
            let seconds = load.used_millis as f64 / 1000.0 * interval.as_secs_f64();
            if Self::may_borrow(ledger, entry) { by_borrowers += seconds } else { by_others += seconds }
        }
        let in_pool = (shared_pool(ledger).len() as f64 * interval.as_secs_f64() - by_others).max(0.0);
        let reclaimed = (by_borrowers * on_loan / (on_loan + in_pool)).min(on_loan);
        self.reclaimed += Duration::from_secs_f64(reclaimed);
    }
}
