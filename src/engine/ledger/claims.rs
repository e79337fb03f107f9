//! DRA claims. A claim of 4 CPUs on NUMA node 1 holds 4 CPUs there from before its pod's first container until after
//! its last. No other pod is granted them. Those that the pod's containers do not use stay in the shared pool.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Allocator, Containers, Ledger, LedgerEvent};
use crate::engine::model::{Claim, ClaimUid, CpuSet, Locality, NodeSet, PodUid, Time};
use crate::engine::placement::{self, Request, RestOfPod};

/// kubelet says when a claim ends. In case it never does, one without a container is verified after this long.
const VERIFY_AFTER: Duration = Duration::from_secs(60);
/// A pod that is refused this soon after a claim has come was probably scheduled without regard to it.
const RACE_LASTS: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct PreparedClaim {
    pub claim: Claim,
    /// They include the pod's grants and parked CPUs, as far as those fit into the claim.
    pub cpus: CpuSet,
    pub since: Time,
}

impl PreparedClaim {
    /// A pod without a claim has won the race for some CPUs, or they have gone offline or been reserved.
    pub fn is_short(&self) -> bool {
        self.cpus.len() < self.claim.size()
    }
}

/// Invariant: no CPU is in two claims, or in one pod's claim and another pod's grant.
#[derive(Clone, Default)]
pub struct Claims(BTreeMap<ClaimUid, PreparedClaim>);

impl Claims {
    pub fn iter(&self) -> impl Iterator<Item = &PreparedClaim> {
        self.0.values()
    }

    pub fn get(&self, uid: &ClaimUid) -> Option<&PreparedClaim> {
        self.0.get(uid)
    }

    pub fn cpus(&self) -> CpuSet {
        self.iter().map(|prepared| &prepared.cpus).collect()
    }

    pub fn of_pod(&self, uid: &PodUid) -> impl Iterator<Item = &PreparedClaim> {
        self.iter().filter(move |prepared| prepared.claim.pod_uid == *uid)
    }

    pub fn cpus_of_pod(&self, uid: &PodUid) -> CpuSet {
        self.of_pod(uid).map(|prepared| &prepared.cpus).collect()
    }

    /// The NUMA nodes that the pod's grants must stay on, unless empty.
    pub fn nodes_of_pod(&self, uid: &PodUid) -> NodeSet {
        self.of_pod(uid).fold(NodeSet::new(), |nodes, prepared| &nodes | &prepared.claim.nodes())
    }

    /// The claimed CPUs that the scheduler may also have counted for a pod without a claim: those of new claims, and
    /// those that are `unheld`, for which no pod has a CPU request.
    pub(super) fn contested(&self, unheld: &CpuSet, now: Time) -> CpuSet {
        let new_claims = self.iter().filter(|prepared| now.saturating_sub(prepared.since) < RACE_LASTS);
        &new_claims.map(|prepared| &prepared.cpus).collect::<CpuSet>() | &(&self.cpus() & unheld)
    }

    /// The claims that only the API server can show to be still in use.
    pub fn to_verify(&self, containers: &Containers, now: Time) -> Vec<Claim> {
        let is_old = |prepared: &&PreparedClaim| now.saturating_sub(prepared.since) >= VERIFY_AFTER;
        let old_claims = self.iter().filter(is_old).map(|prepared| &prepared.claim);
        old_claims.filter(|claim| !containers.has_pod(&claim.pod_uid)).cloned().collect()
    }

    pub(super) fn check_invariant(&self, containers: &Containers) {
        let mut all = CpuSet::new();
        for PreparedClaim { claim, cpus, .. } in self.iter() {
            let of_others = containers.exclusive() - &containers.held_by(containers.of_pod(&claim.pod_uid));
            debug_assert!(!cpus.intersects(&all) && !cpus.intersects(&of_others), "{claim:?} has {cpus}, of others");
            all |= cpus;
        }
    }
}

impl Ledger {
    /// A claim is never refused: the scheduler has bound its pod, and would not take it back. `rebalance` finds its
    /// CPUs. If there are too few, the claim gets the next that come free.
    pub fn prepare(&mut self, claim: Claim) {
        let uid = claim.id.uid.clone();
        if self.claims.get(&uid).is_some_and(|prepared| prepared.claim == claim) {
            return;
        }
        self.restore_claim(PreparedClaim { claim, cpus: CpuSet::new(), since: self.now });
        self.events.push(LedgerEvent::ClaimPrepared(uid));
    }

    pub fn restore_claim(&mut self, prepared: PreparedClaim) {
        self.claims.0.insert(prepared.claim.id.uid.clone(), prepared);
    }

    pub fn unprepare(&mut self, uid: &ClaimUid) {
        let Some(PreparedClaim { claim, .. }) = self.claims.0.remove(uid) else { return };
        // The pod has ended, even if the runtime has not said so.
        if !self.containers.has_pod(&claim.pod_uid) {
            self.forget_pod(&claim.pod_uid);
        }
        self.events.push(LedgerEvent::ClaimReleased(claim));
    }

    /// Has each claim follow its pod's grants, and replace the CPUs that it has lost. Older claims go first.
    pub(super) fn refit_claims(&mut self) {
        let mut oldest_first: Vec<PreparedClaim> = self.claims.iter().cloned().collect();
        oldest_first.sort_by_key(|prepared| prepared.since);
        for prepared in oldest_first {
            let cpus = self.allocator().cpus_for_claim(&prepared);
            if cpus.len() < prepared.cpus.len() {
                self.events.push(LedgerEvent::ClaimShrank(prepared.claim.id.uid.clone()));
            }
            self.restore_claim(PreparedClaim { cpus, ..prepared });
        }
    }
}

impl Allocator<'_> {
    fn cpus_for_claim(&self, prepared: &PreparedClaim) -> CpuSet {
        let Ledger { containers, parking, claims, pools, .. } = self.ledger;
        let (uid, had) = (&prepared.claim.pod_uid, &prepared.cpus);
        let parked_for_pod: CpuSet = parking.of_pod(uid).iter().map(|park| &park.cpus).collect();
        let in_use = &containers.held_by(containers.of_pod(uid)) | &(&parked_for_pod & &self.unheld());
        let in_use = &in_use - &(&claims.cpus() - had);
        let spare = &(had & &self.unheld()) - &parking.cpus();
        let best_first = [&in_use & had, &in_use - had, spare, self.free_for_claims()];

        let mut cpus = CpuSet::new();
        for (node, count) in &prepared.claim.cpus_by_node {
            let on_node = pools.topology().cpus_of_node(*node);
            let mut missing = *count;
            for source in &best_first {
                let taken = self.best_of(&(source & &on_node), missing);
                missing -= taken.len();
                cpus |= &taken;
            }
        }
        cpus
    }

    /// The `count` best of `cpus`, or all of them.
    fn best_of(&self, cpus: &CpuSet, count: usize) -> CpuSet {
        let (none, any_node) = (&CpuSet::new(), &NodeSet::new());
        let first = || cpus.iter().take(count).collect();
        if count == 0 || count >= cpus.len() {
            return first();
        }
        let request = Request {
            count,
            rules: self.ledger.policy.placement,
            free: cpus,
            grantable: &self.ledger.pools.grantable(),
            current: none,
            expected: none,
            preferred: none,
            growth: &self.ledger.growth.cpus(),
            pod: RestOfPod { cpus: none, to_come: 0 },
            bound_nodes: any_node,
            near_nodes: any_node,
            devices: &Locality::default(),
            memory: &[],
            memory_room: self.ledger.containers.memory_room(),
        };
        placement::place(self.ledger.pools.layout(), &request).unwrap_or_else(|_| first())
    }
}
