//! Which CPUs a container shares with others: the shared pool, a home in it, or the reserved CPUs.

use super::{Entry, Ledger, Mode, eligibility};
use crate::engine::model::policy::Pool;
use crate::engine::model::{CpuSet, Kind, Notice};
use crate::util::text;

/// The name of corepin's own container, in the chart and in the plain manifest.
const OWN_CONTAINER: &str = "corepin";

impl Ledger {
    pub fn pool(&self, entry: &Entry) -> Pool {
        if entry.grant().is_none() {
            if self.why_reserved(entry).is_some() { Pool::Reserved } else { Pool::Shared }
        } else if eligibility::is_mixed(&entry.container, &self.policy) {
            Pool::Mixed
        } else {
            Pool::Exclusive
        }
    }

    /// Why a container without a grant runs on the reserved CPUs only, if it does.
    pub fn why_reserved(&self, entry: &Entry) -> Option<&'static str> {
        let container = &entry.container;
        if self.mode != Mode::Active {
            return None;
        }
        if self.is_in_system_partition(entry) {
            return Some("kubelet's systemPartition lists its namespace");
        }
        // One that waits for whole CPUs would crowd the others out. And corepin has 2 s for each reply, however
        // busy the reserved CPUs are.
        if entry.is_waiting() || container.name == OWN_CONTAINER {
            None
        } else if self.policy.reserved.namespaces.matches(&container.pod.namespace) {
            Some("its namespace is in reserved.namespaces")
        } else if eligibility::chosen_pool(container, &self.policy) == Some(Pool::Reserved) {
            Some("it has the annotation pool: reserved")
        } else {
            None
        }
    }

    fn is_in_system_partition(&self, entry: &Entry) -> bool {
        !self.pools.system().is_empty() && entry.container.pod.is_in_system_partition()
    }

    /// The reserved CPUs that are in no grant. There is always one.
    pub fn reserved_pool(&self) -> CpuSet {
        self.reserved() - self.exclusive()
    }

    /// The CPUs that the container has beside its grant, or instead of one. `shared` is the shared pool.
    pub fn shared_cpus(&self, entry: &Entry, shared: &CpuSet) -> CpuSet {
        match self.pool(entry) {
            Pool::Exclusive => CpuSet::new(),
            Pool::Mixed if self.kernel_keeps_affinity => shared.clone(),
            // These stay put, so its cpuset is not rewritten whenever another container is pinned.
            Pool::Mixed => self.reserved_pool(),
            Pool::Reserved if self.is_in_system_partition(entry) => {
                (self.pools.system() - self.exclusive()).non_empty().unwrap_or_else(|| self.reserved_pool())
            }
            Pool::Reserved => self.reserved_pool(),
            // It is being resized out of the exclusive pool, and nobody else may use its old CPUs yet.
            Pool::Shared if entry.confirmed_grant().is_some() => {
                self.shared_without(&(self.exclusive() - &entry.held()))
            }
            Pool::Shared => {
                let at_home = entry.home.as_ref().and_then(|home| (&home.cpus & shared).non_empty());
                at_home.unwrap_or_else(|| shared.clone())
            }
        }
    }

    pub(super) fn reserved_pool_trouble(&self) -> Option<Notice> {
        let is_resident = |entry: &&Entry| self.pool(entry) == Pool::Reserved && !self.is_in_system_partition(entry);
        let requests = self.entries().filter(is_resident).map(|entry| entry.container.resources.millis());
        let millis = requests.fold(0, u64::saturating_add);
        let cpus = self.reserved_pool();
        (millis > cpus.len() as u64 * 1000).then(|| {
            let message = format!(
                "the containers on the reserved CPUs {cpus} request {millis}m, which is more than {}; reserve more \
                 CPUs, or take a namespace out of reserved.namespaces",
                text::count(cpus.len(), "CPU")
            );
            Notice::node(Kind::ReservedPoolOverloaded, message)
        })
    }
}
