//! DRA claims: the model's scheduler, kubelet's calls, and what must hold.

use std::collections::BTreeMap;

use super::areas::{Area, Sight};
use super::world::World;
use crate::engine::Input;
use crate::engine::ledger::{Ledger, Mode, PreparedClaim};
use crate::engine::model::{Claim, ClaimName, ClaimUid, Container, CpuSet, PodUid};

impl World {
    /// What the scheduler takes to be left on each NUMA node: the capacity, less the claims.
    fn unclaimed(&self) -> BTreeMap<usize, usize> {
        let mut left = self.engine.as_ref().unwrap().capacity().unwrap().cpus_by_node;
        for prepared in self.ledger().unwrap().claims.iter() {
            for (node, count) in &prepared.claim.cpus_by_node {
                left.entry(*node).and_modify(|left| *left = left.saturating_sub(*count));
            }
        }
        left
    }

    /// Gives a new pod a claim for `count` CPUs. Now and then the scheduler goes by a capacity that is out of date.
    pub fn claim_for(&mut self, uid: &PodUid, count: usize) -> Option<Claim> {
        let is_active = self.ledger().is_some_and(|ledger| ledger.mode() == Mode::Active);
        if !self.has(Area::Claims) || !is_active || count == 0 || self.chance(30) {
            return None;
        }
        let count = count.next_multiple_of(self.engine.as_ref()?.capacity()?.step);
        let is_outdated = self.chance(20);
        let unclaimed = self.unclaimed().into_iter();
        let fitting: Vec<_> = unclaimed.filter(|(_, left)| is_outdated || *left >= count).collect();
        let (node, left) = self.rng.choice(fitting)?;
        let claim = Claim {
            id: ClaimName { uid: uid.to_string().into(), ..ClaimName::default() },
            pod_uid: uid.clone(),
            cpus_by_node: [(node, count)].into(),
            ..Claim::default()
        };
        self.trace(|| format!("{uid} claims {count} of {left} on node {node}"));
        let exclusive = |world: &Self| world.ledger().unwrap().containers.exclusive().clone();
        let before = exclusive(self);
        self.send(Input::Prepare(claim.clone()));
        // corepin may only now have found that a container has left a CPU which is to be reserved.
        let left = if exclusive(self) == before { left } else { 0 };
        let is_short = self.prepared(&claim.id.uid).unwrap().is_short();
        assert!(!is_short || left < count, "the capacity had room for the claim of {uid}, and the node has none");
        self.sights.insert(if is_short { Sight::ShortClaim } else { Sight::Claim });
        // corepin saves a claim before it answers.
        self.saved = self.engine.as_ref().unwrap().checkpoint();
        Some(claim)
    }

    fn prepared(&self, uid: &ClaimUid) -> Option<&PreparedClaim> {
        self.ledger()?.claims.get(uid)
    }

    /// kubelet's call can be lost.
    pub fn end_claim(&mut self, claim: Claim) {
        if self.connected && self.chance(70) {
            self.send(Input::Unprepare(claim.id.uid));
        }
    }

    /// How many CPUs each claim holds. Take it before a creation or a resize, for `check_claims_are_firm`.
    pub fn claim_sizes(&self) -> BTreeMap<ClaimUid, usize> {
        let claims = self.ledger().into_iter().flat_map(|ledger| ledger.claims.iter());
        let steady = claims.filter(|prepared| prepared.cpus.is_subset(&self.grantable()));
        steady.map(|prepared| (prepared.claim.id.uid.clone(), prepared.cpus.len())).collect()
    }

    fn grantable(&self) -> CpuSet {
        self.ledger().map(|ledger| ledger.pools.grantable()).unwrap_or_default()
    }

    pub fn check_claims_are_firm(&self, before: &BTreeMap<ClaimUid, usize>) {
        for (uid, size) in before {
            let now = self.prepared(uid).map(|prepared| prepared.cpus.len());
            assert!(now >= Some(*size), "another pod has taken CPUs of the claim of {uid}");
        }
    }

    /// After a first creation: a claim is a hard rule.
    pub fn check_on_claimed_node(&self, spec: &Container) {
        let Some(ledger) = self.ledger().filter(|_| spec.restarts == 0) else { return };
        let is_alone = ledger.containers.of_pod(&spec.pod.uid).count() == 1;
        let claim = ledger.claims.of_pod(&spec.pod.uid).next().filter(|_| is_alone);
        if let (Some(prepared), Some(grant)) = (claim, self.grant_of(&spec.id)) {
            let on_node = self.machine.cpus_of(&prepared.claim.nodes());
            let is_on_node = grant.is_subset(&on_node) || !on_node.intersects(&self.online());
            assert!(is_on_node, "{} got {grant}, and has claimed CPUs among {on_node}", spec.id);
        }
    }

    /// Whether the container's pod has a whole claim that nothing has used yet.
    pub fn has_untouched_claim(&self, spec: &Container) -> bool {
        let is_untouched = |ledger: &Ledger, prepared: &PreparedClaim| {
            !prepared.is_short() && !prepared.cpus.intersects(ledger.containers.exclusive())
        };
        let is_plain =
            self.places_anywhere() && !self.pods.values().any(|pod| pod.pod.uid == spec.pod.uid && pod.was_resized);
        let Some(ledger) = self.ledger().filter(|_| is_plain) else { return false };
        ledger.claims.of_pod(&spec.pod.uid).any(|prepared| is_untouched(ledger, prepared))
    }

    /// As the daemon does, once a minute.
    pub fn verify_claims(&mut self) {
        for claim in self.engine.as_ref().unwrap().claims_to_verify(self.now) {
            if self.pods.values().all(|pod| pod.pod.uid != claim.pod_uid) {
                self.send(Input::Unprepare(claim.id.uid));
            }
        }
    }

    pub fn check_claims_at_rest(&self) {
        let ledger = self.ledger().unwrap();
        for prepared in ledger.claims.iter() {
            let claim = &prepared.claim;
            assert!(self.pods.values().any(|pod| pod.claim.as_ref() == Some(claim)), "promise 4: {claim:?} has leaked");
            let could_have = &ledger.allocator().free_for_claims() & &self.machine.cpus_of(&claim.nodes());
            assert!(!prepared.is_short() || could_have.is_empty(), "{claim:?} is short beside {could_have}");
        }
        for instance in self.running().filter(|one| !one.was_unlisted) {
            for claim in &instance.spec.noted_claims {
                assert!(self.prepared(&claim.id.uid).is_some(), "{claim:?} is forgotten while its pod runs");
            }
        }
    }
}
