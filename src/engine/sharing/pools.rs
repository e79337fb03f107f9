//! The shared pool and the reserved pool, and which pool a container is in.

use std::collections::{BTreeMap, BTreeSet};

use crate::engine::ledger::{Entry, Ledger, Mode};
use crate::engine::model::policy::Pool;
use crate::engine::model::{CpuSet, Millicores, PodUid};

/// The name of corepin's own container, in the chart and in the plain manifest.
const OWN_CONTAINER: &str = "corepin";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhyReserved {
    Namespace,
    Annotation,
}

/// It is never empty.
pub fn shared_pool(ledger: &Ledger) -> CpuSet {
    shared_beside(ledger, ledger.containers.exclusive())
}

/// The shared pool if only `exclusive` were granted. If nothing else is left, it is the reserved CPUs.
pub(super) fn shared_beside(ledger: &Ledger, exclusive: &CpuSet) -> CpuSet {
    if ledger.mode() == Mode::Unpinned {
        return ledger.pools.machine().clone();
    }
    by_the_rules(ledger, exclusive).non_empty().unwrap_or_else(|| ledger.pools.reserved() - exclusive)
}

/// False if shared containers have to fall back to the reserved CPUs.
pub fn has_own_shared_pool(ledger: &Ledger) -> bool {
    !by_the_rules(ledger, ledger.containers.exclusive()).is_empty()
}

fn by_the_rules(ledger: &Ledger, exclusive: &CpuSet) -> CpuSet {
    let cpus = &(ledger.pools.machine() - exclusive) - &ledger.pools.topology().isolated;
    if ledger.policy().reserved.strict { &cpus - ledger.pools.reserved() } else { cpus }
}

/// The reserved CPUs that are in no grant. There is always one.
pub fn reserved_pool(ledger: &Ledger) -> CpuSet {
    ledger.pools.reserved() - ledger.containers.exclusive()
}

pub fn pool(ledger: &Ledger, entry: &Entry) -> Pool {
    if entry.is_pinned() {
        if entry.rules.is_mixed() { Pool::Mixed } else { Pool::Exclusive }
    } else if why_reserved(ledger, entry).is_some() {
        Pool::Reserved
    } else {
        Pool::Shared
    }
}

/// Why a container runs on the reserved CPUs only, if it does.
pub fn why_reserved(ledger: &Ledger, entry: &Entry) -> Option<WhyReserved> {
    // A container that waits for whole CPUs would crowd the others out. And corepin has 2 s for each reply, however
    // busy the reserved CPUs are.
    let needs_more = entry.is_pinned() || entry.is_waiting() || entry.container.name == OWN_CONTAINER;
    if ledger.mode() != Mode::Active || needs_more {
        None
    } else if entry.rules.is_in_reserved_namespace {
        Some(WhyReserved::Namespace)
    } else {
        (entry.rules.pool == Some(Pool::Reserved)).then_some(WhyReserved::Annotation)
    }
}

/// What the containers in the reserved pool request.
#[derive(Default)]
pub struct ReservedRequests {
    by_pod: BTreeMap<PodUid, Millicores>,
    total: Millicores,
}

impl ReservedRequests {
    pub fn total(&self) -> Millicores {
        self.total
    }

    pub(super) fn follow(&mut self, ledger: &Ledger, changed: &BTreeSet<PodUid>) {
        for uid in changed {
            let residents = ledger.containers.of_pod(uid).filter(|entry| pool(ledger, entry) == Pool::Reserved);
            let request = residents.map(|entry| entry.container.resources.request()).sum();
            self.total = self.total - self.by_pod.remove(uid).unwrap_or_default() + request;
            if request > Millicores::ZERO {
                self.by_pod.insert(uid.clone(), request);
            }
        }
    }
}
