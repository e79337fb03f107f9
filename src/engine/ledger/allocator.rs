//! Works out which CPUs a container should get. It changes nothing, so a refusal leaves no trace.

use super::pods::Plan;
use super::{Entry, Grant, Holder, Ledger, Park, Reason, Seniority};
use crate::engine::model::policy::{Isolcpus, Numa, Placement, Scope, Smt};
use crate::engine::model::rules::exclusive_cpus;
use crate::engine::model::{Container, CpuSet, Isolation, Locality, NodeSet, Phase, Requester, WhyShared};
use crate::engine::placement::{self, MemoryRoom, Obstacle, Request, RestOfPod, Shortage};

pub struct Allocator<'a> {
    pub(super) ledger: &'a Ledger,
    /// Free CPUs that are not on offer.
    pub(super) withheld: CpuSet,
}

/// What the allocator found for a container.
pub(super) enum Outcome {
    Pinned(Decision),
    Shared(WhyShared),
    Short(Shortage),
}

/// A grant that has not been entered in the ledger yet.
pub(super) struct Decision {
    pub grant: Grant,
    /// The nodes that its memory would be bound to.
    pub memory_nodes: NodeSet,
    pub plan: Option<Plan>,
}

impl Decision {
    /// Puts `reason` first among the grant's reasons.
    pub fn because(mut self, reason: Reason) -> Self {
        if !self.grant.reasons.contains(&reason) {
            self.grant.reasons.insert(0, reason);
        }
        self
    }

    /// For CPUs that are granted now. A later reload does not change how many of them the container runs on.
    pub fn by_the_rules_of(mut self, entry: &Entry) -> Self {
        if entry.rules.placement.smt == Smt::OneThread {
            self.grant.reasons.push(Reason::OneThread);
        }
        self
    }

    /// For CPUs that the container already had: keeps the reasons for which they were once chosen.
    pub fn with_history(mut self, earlier: &[Reason]) -> Self {
        for reason in earlier.iter().rev().filter(|reason| reason.is_history()) {
            self = self.because(*reason);
        }
        self
    }
}

impl Allocator<'_> {
    /// The grantable CPUs that no container holds. Some may be parked.
    pub fn unheld(&self) -> CpuSet {
        &(&self.ledger.pools.grantable() - self.ledger.containers.exclusive()) - &self.withheld
    }

    /// The CPUs that a new pod can be given.
    pub fn free(&self) -> CpuSet {
        &(&self.unheld() - &self.ledger.parking.cpus()) - &self.ledger.claims.cpus()
    }

    /// The CPUs that are kept for stopped containers.
    pub fn parked(&self) -> CpuSet {
        &self.ledger.parking.cpus() & &self.unheld()
    }

    /// The free CPUs that the node's placement rules let a container have.
    fn free_by_the_nodes_rules(&self) -> CpuSet {
        let rules = self.ledger.policy.placement;
        let topology = self.ledger.pools.topology();
        let mut free = self.free();
        if rules.isolcpus == Isolcpus::Never {
            free = &free - &topology.isolated;
        }
        if rules.smt.needs_whole_cores() {
            free = topology.cores.iter().filter(|core| core.is_subset(&free)).collect();
        }
        free
    }

    /// The scheduler cannot tell isolcpus from other CPUs, so claims get them only where every grant is meant to.
    pub fn free_for_claims(&self) -> CpuSet {
        let free = self.free_by_the_nodes_rules();
        let isolated = &self.ledger.pools.topology().isolated;
        if self.ledger.policy.placement.isolcpus == Isolcpus::Prefer { free } else { &free - isolated }
    }

    /// The most CPUs that one more container could get on a single NUMA node.
    pub fn largest_single_node_request(&self) -> usize {
        let (topology, free) = (self.ledger.pools.topology(), self.free_by_the_nodes_rules());
        topology.cpus_by_node().iter().map(|(_, cpus)| (cpus & &free).len()).max().unwrap_or(0)
    }

    /// The CPUs that the container should leave to others if it can.
    fn planned_or_parked_for_others(&self, entry: &Entry) -> CpuSet {
        let container = &entry.container;
        let mut expected = CpuSet::new();
        if self.ledger.policy.placement.scope == Scope::Pod {
            expected = self
                .ledger
                .pods
                .plans()
                .filter(|(uid, _)| **uid != container.pod.uid)
                .map(|(_, plan)| &plan.cpus)
                .collect();
        }
        // Only a first start may be the successor of an init container. Otherwise a stopped sibling will be back.
        if !entry.requester.is_pod_level() && (entry.is_restart || entry.phase > Phase::Creating) {
            let of_siblings =
                self.ledger.parking.of_pod(&container.pod.uid).iter().filter(|park| park.container != container.name);
            let own = self.ledger.parking.get(container).map(|park| park.cpus.clone()).unwrap_or_default();
            expected |= &(&of_siblings.map(|park| &park.cpus).collect::<CpuSet>() - &own);
        }
        expected
    }

    /// How many exclusive CPUs the container should be given, if it has none.
    pub fn cpus_due(&self, entry: &Entry) -> Result<usize, WhyShared> {
        self.ledger.mode.allows_grants()?;
        entry.rules.eligibility?;
        self.grant_size(entry)
    }

    /// How large the container's grant should be. A grant outlives a policy that would no longer give it.
    pub fn grant_size(&self, entry: &Entry) -> Result<usize, WhyShared> {
        let container = &entry.container;
        match entry.requester {
            Requester::Pod | Requester::PodLimit => self.pod_level_size(entry),
            Requester::BurstablePod => Err(WhyShared::NoRequest),
            Requester::Container => {
                let count = exclusive_cpus(container.resources.request(), entry.rules.is_mixed())?;
                if container.effective_request() > container.resources.request() {
                    Err(WhyShared::LimitAboveRequest)
                } else if container.pod.isolation == Isolation::Kata {
                    Err(WhyShared::PartOfVirtualMachine)
                } else {
                    Ok(count)
                }
            }
        }
    }

    fn pod_level_size(&self, entry: &Entry) -> Result<usize, WhyShared> {
        let (container, containers) = (&entry.container, &self.ledger.containers);
        let uid = &container.pod.uid;
        let siblings = containers.of_pod(uid).filter(|other| other.container.id != container.id);
        let (on_pods_grant, with_own): (Vec<&Entry>, _) = siblings.partition(|other| other.holder() == entry.holder());
        // kubelet resizes one container at a time, so the grant grows with the first and shrinks with the last.
        let requests = on_pods_grant.iter().map(|other| other.container.effective_request());
        let mut request = requests.fold(container.effective_request(), Ord::max);
        if let Some(announced) = self.ledger.pods.resized_to(uid) {
            request = request.min(announced);
        }
        let left = exclusive_cpus(request, entry.rules.is_mixed())?.saturating_sub(containers.held_by(with_own).len());
        if left == 0 { Err(WhyShared::NothingLeftInPod) } else { Ok(left) }
    }

    /// The CPUs of the pod-level grant that a container with a request of its own may take for itself.
    fn pod_share(&self, entry: &Entry) -> CpuSet {
        let pod = Holder::Pod(entry.container.pod.uid.clone());
        let grant = self.ledger.containers.grant_of(&pod).filter(|_| entry.holder() != pod);
        grant.map(|grant| &grant.cpus & &self.ledger.pools.grantable()).unwrap_or_default()
    }

    /// The CPUs that the container could be given: the free ones, and those that are its pod's already.
    fn available_to(&self, entry: &Entry) -> CpuSet {
        let Ledger { containers, parking, claims, pools, .. } = self.ledger;
        let uid = &entry.container.pod.uid;
        let parked_for_pod: CpuSet = parking.of_pod(uid).iter().map(|park| &park.cpus).collect();
        let held_by_pod = containers.held_by(containers.of_holder(&Holder::Pod(uid.clone())));
        let claimed_by_pod = &claims.cpus_of_pod(uid) - &parking.cpus();
        let mut available = &self.free() | &(&(&parked_for_pod | &claimed_by_pod) & &self.unheld());
        available |= &(&held_by_pod & &pools.grantable());
        // The container is about to leave the reserved CPUs, and then no other CPU has to stand in for them.
        if !entry.is_resizing() && pools.forbidden(&containers.held(entry)).intersects(pools.machine()) {
            available |= &(&pools.stand_in() - &parking.cpus());
        }
        available
    }

    /// A quick test that spares a search: too few CPUs are available at all.
    pub(super) fn cannot_fit(&self, entry: &Entry) -> bool {
        let joins_a_grant = self.ledger.containers.grant_of(&entry.holder()).is_some();
        !joins_a_grant && self.cpus_due(entry).is_ok_and(|count| count > self.available_to(entry).len())
    }

    /// For a container that has no grant.
    pub(super) fn choose(&self, entry: &Entry) -> Outcome {
        match self.cpus_due(entry).map(|count| self.place_new(entry, count)) {
            Ok(Ok(decision)) => Outcome::Pinned(decision),
            Ok(Err(shortage)) => Outcome::Short(shortage),
            Err(why) => Outcome::Shared(why),
        }
    }

    /// As `choose`, but keeps CPUs back for the containers that were refused earlier and would fit now.
    pub(super) fn choose_in_turn(mut self, entry: &Entry) -> Outcome {
        let Ledger { containers, parking, queue, policy, now, .. } = self.ledger;
        let outcome = self.choose(entry);
        let Outcome::Pinned(decision) = &outcome else { return outcome };
        // A pod that has had its turn keeps it for its other containers, as after an init container.
        let uid = &entry.container.pod.uid;
        let has_claim = self.ledger.claims.of_pod(uid).next().is_some();
        if has_claim || !parking.of_pod(uid).is_empty() || containers.of_pod(uid).any(Entry::is_pinned) {
            return outcome;
        }
        for waiting in queue.ahead_of(&entry.container, *now) {
            if waiting.count > self.free().len() {
                continue;
            }
            let earlier = Entry::new(waiting.container.clone(), Requester::Container, policy, *now);
            if let Ok(decision) = self.place(&earlier, waiting.count, &CpuSet::new()) {
                self.withheld |= &decision.grant.cpus;
            }
        }
        if !decision.grant.cpus.intersects(&self.withheld) {
            return outcome;
        }
        match self.choose(entry) {
            Outcome::Short(shortage) => Outcome::Short(Shortage {
                obstacle: Obstacle::EarlierRequests { kept: self.withheld.len() },
                ..shortage
            }),
            outcome => outcome,
        }
    }

    /// Finds `count` CPUs for a container that has none.
    fn place_new(&self, entry: &Entry, count: usize) -> Result<Decision, Shortage> {
        if let Some(of_its_pod) = self.ledger.containers.grant_of(&entry.holder()) {
            return Ok(self.decision_for(entry, of_its_pod.cpus.clone()).with_history(&of_its_pod.reasons));
        }
        let none = CpuSet::new();
        if !entry.is_restart {
            return Ok(self.place(entry, count, &none)?.because(Reason::BestFit));
        }
        let Some(park) = self.park_for(entry, count) else {
            return Ok(self.place_relaxed(entry, count, &none)?.because(Reason::BestFit));
        };
        if !park.cpus.is_subset(&self.available_to(entry)) {
            return Ok(self.place_relaxed(entry, count, &none)?.because(Reason::LostOldCpus));
        }
        let bound_to = self.ledger.pools.topology().cpus_of(&entry.container.resources.mems);
        if bound_to.is_empty() || park.cpus.is_subset(&bound_to) {
            if park.cpus.len() == count {
                return Ok(self
                    .decision_for(entry, park.cpus.clone())
                    .by_the_rules_of(entry)
                    .because(Reason::SameAsBefore));
            }
            // It was resized with the RestartContainer policy.
            if let Ok(decision) = self.place(entry, count, &park.cpus) {
                return Ok(decision.because(Reason::SameAsBefore));
            }
        }
        Ok(self.place_relaxed(entry, count, &none)?.because(Reason::BestFit))
    }

    /// The parked CPUs that a restart should get: its own, or the pod-level grant from whoever had that last.
    /// The latter is how an init container and the app pass the same CPUs on when the whole pod restarts.
    fn park_for(&self, entry: &Entry, count: usize) -> Option<&Park> {
        let own = self.ledger.parking.get(&entry.container);
        if own.is_some() || !entry.requester.is_pod_level() {
            return own;
        }
        self.ledger.parking.of_pod(&entry.container.pod.uid).iter().find(|park| park.cpus.len() == count)
    }

    /// Finds `count` CPUs that include `current`, or that are among them if `count` is smaller.
    pub(super) fn place(&self, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        let claimed_nodes = self.ledger.claims.nodes_of_pod(&entry.container.pod.uid);
        self.place_by(entry.rules.placement, &claimed_nodes, entry, count, current)
    }

    /// As `place`, for a container that cannot be refused: if the hard rules cannot be met, they are waived.
    pub(super) fn place_relaxed(&self, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        let shortage = match self.place(entry, count, current) {
            Ok(decision) => return Ok(decision),
            Err(shortage) => shortage,
        };
        let mut rules = Placement { numa: Numa::BestEffort, ..entry.rules.placement };
        if rules.smt.needs_whole_cores() {
            rules.smt = Smt::Pack;
        }
        let claimed_nodes = self.ledger.claims.nodes_of_pod(&entry.container.pod.uid).non_empty();
        for nodes in claimed_nodes.into_iter().chain([NodeSet::new()]) {
            if let Ok(decision) = self.place_by(rules, &nodes, entry, count, current) {
                return Ok(decision.because(Reason::RulesWaived));
            }
        }
        Err(shortage)
    }

    fn place_by(
        &self,
        rules: Placement,
        claimed_nodes: &NodeSet,
        entry: &Entry,
        count: usize,
        current: &CpuSet,
    ) -> Result<Decision, Shortage> {
        let container = &entry.container;
        let uid = &container.pod.uid;
        let no_devices = Locality::default();
        let devices = if rules.follow_devices { &container.locality } else { &no_devices };
        let device_nodes = &devices.nodes;
        let near_nodes = match &entry.bound_mems {
            // Memory that is bound does not follow the CPUs, so new CPUs should go to it.
            Some(mems) if device_nodes.is_empty() && current.is_empty() => mems,
            _ => device_nodes,
        };
        let mut preferred: CpuSet = match self.ledger.parking.get(container) {
            Some(park) => park.cpus.clone(),
            None => self.ledger.parking.of_pod(uid).iter().map(|park| &park.cpus).collect(),
        };
        preferred |= &self.ledger.growth.of(entry);
        let expected = self.planned_or_parked_for_others(entry);
        let siblings = self.ledger.containers.of_pod(uid).filter(|other| other.container.id != container.id);
        let of_siblings: CpuSet =
            siblings.filter_map(|other| self.ledger.containers.grant(other)).map(|grant| &grant.cpus).collect();
        let pod_cpus = container.pod.request.whole_cpus();
        let mems = &container.resources.mems;
        let bound_nodes = if mems.is_empty() {
            claimed_nodes.clone()
        } else {
            (mems & claimed_nodes).non_empty().unwrap_or_else(|| mems.clone())
        };
        let mut request = Request {
            count,
            rules,
            free: &self.available_to(entry),
            grantable: &self.ledger.pools.grantable(),
            current,
            expected: &expected,
            pod: RestOfPod {
                cpus: &of_siblings,
                to_come: pod_cpus.saturating_sub(of_siblings.len()).saturating_sub(count),
            },
            preferred: &CpuSet::new(),
            growth: &self.ledger.growth.of_others(entry),
            bound_nodes: &bound_nodes,
            near_nodes,
            devices,
            memory: &container.resources.memory,
            memory_room: &self.memory_room_without(entry),
        };

        let plan = if rules.scope == Scope::Pod { self.plan_pod(entry, &request) } else { None };
        let planned_nodes;
        if let Some(plan) = &plan {
            preferred |= &plan.cpus;
            let is_unbound = request.bound_nodes.is_empty();
            planned_nodes = if is_unbound { plan.nodes.clone() } else { &plan.nodes & request.bound_nodes };
            if rules.numa != Numa::BestEffort && (is_unbound || !planned_nodes.is_empty()) {
                request.bound_nodes = &planned_nodes;
            } else if device_nodes.is_empty() {
                request.near_nodes = &plan.nodes;
            }
        }
        request.preferred = &preferred;

        // Its CPUs come out of the pod-level grant if that can serve it, and its devices are on the same nodes.
        let pod_share = self.pod_share(entry);
        let suits_devices =
            device_nodes.is_empty() || self.ledger.pools.topology().nodes_of(&pod_share) == *device_nodes;
        let from_pod = if pod_share.is_empty() || !suits_devices {
            None
        } else {
            placement::place(self.ledger.pools.layout(), &Request { free: &pod_share, ..request }).ok()
        };
        let mut has_room_to_grow = false;
        let cpus = if let Some(cpus) = from_pod {
            cpus
        } else if count < current.len() {
            self.shrink(entry, &request)?
        } else if let Some(cpus) = self.within_claims(entry, &request) {
            cpus
        } else {
            let best = placement::place(self.ledger.pools.layout(), &request)
                .map_err(|short| self.explain(short, entry, &request))?;
            let costs_nothing = |cpus: &CpuSet| {
                self.is_as_good(cpus, &best, &request)
                    && (cpus & request.growth).len() <= (&best & request.growth).len()
            };
            let with_room = self.with_room_to_grow(entry, &request).filter(costs_nothing);
            has_room_to_grow = with_room.is_some();
            with_room.unwrap_or(best)
        };
        let took_expected = (&cpus - current).intersects(&expected);
        let mut decision = self.decision_for(entry, cpus).by_the_rules_of(entry);
        if has_room_to_grow {
            decision.grant.reasons.push(Reason::RoomToGrow);
        }
        if took_expected {
            decision.grant.reasons.push(Reason::TookParked);
        }
        if plan.is_some() {
            decision.grant.reasons.push(Reason::PodScope);
        }
        decision.plan = plan;
        Ok(decision)
    }

    /// Whether `cpus` are as well aligned as `best`, which is the ranking's answer to `request`.
    pub(super) fn is_as_good(&self, cpus: &CpuSet, best: &CpuSet, request: &Request<'_>) -> bool {
        placement::Alignment::of(self.ledger.pools.layout(), cpus, request)
            <= placement::Alignment::of(self.ledger.pools.layout(), best, request)
    }

    /// An answer from the pod's claims alone. It leaves the scheduler's count of every NUMA node true.
    fn within_claims(&self, entry: &Entry, request: &Request<'_>) -> Option<CpuSet> {
        let claimed = self.ledger.claims.cpus_of_pod(&entry.container.pod.uid).non_empty()?;
        let free = &(&claimed & request.free) - request.expected;
        placement::place(self.ledger.pools.layout(), &Request { free: &free, ..*request }).ok()
    }

    /// Names parked or claimed CPUs as the cause of a shortage, if the request could be met with them.
    fn explain(&self, shortage: Shortage, entry: &Entry, request: &Request<'_>) -> Shortage {
        let claims = &self.ledger.claims;
        let contested =
            &claims.contested(&self.unheld(), self.ledger.now) - &claims.cpus_of_pod(&entry.container.pod.uid);
        let contested = &contested & request.grantable;
        let parked = &(&self.unheld() - request.free) - &contested;
        let would_fit_with = |more: &CpuSet| {
            let request = Request { free: &(request.free | more), ..*request };
            !more.is_empty() && placement::place(self.ledger.pools.layout(), &request).is_ok()
        };
        if would_fit_with(&contested) {
            Shortage { obstacle: Obstacle::Claimed { kept: contested.len() }, ..shortage }
        } else if would_fit_with(&parked) {
            Shortage { obstacle: Obstacle::Parked { kept: parked.len() }, ..shortage }
        } else {
            shortage
        }
    }

    /// The nodes for the pod's whole request: as they were chosen before, or chosen now. `None` if it fits nowhere.
    /// That refuses nobody, because the pod's request also counts containers that will be shared.
    fn plan_pod(&self, entry: &Entry, request: &Request<'_>) -> Option<Plan> {
        let uid = &entry.container.pod.uid;
        if let Some(plan) = self.ledger.pods.plan(uid) {
            return Some(plan.clone());
        }
        let mut cpus = self.ledger.containers.held_by(self.ledger.containers.of_pod(uid));
        if cpus.is_empty() {
            let rules = Placement { smt: Smt::Pack, ..request.rules };
            let count = request.count.saturating_add(request.pod.to_come);
            let pod = RestOfPod { to_come: 0, ..request.pod };
            cpus = placement::place(self.ledger.pools.layout(), &Request { count, rules, pod, ..*request }).ok()?;
        }
        Some(Plan { nodes: self.ledger.pools.topology().nodes_of(&cpus), cpus, since: self.ledger.now })
    }

    /// The decision that gives the container exactly `cpus`, with the reasons that follow from where they are.
    pub(super) fn decision_for(&self, entry: &Entry, cpus: CpuSet) -> Decision {
        let container = &entry.container;
        let topology = self.ledger.pools.topology();
        let room = self.memory_room_without(entry);
        let (charges, memory_nodes) = room.charge(self.ledger.pools.layout(), &cpus, &container.resources.memory);

        let mut reasons = Vec::new();
        if let Some(near_devices) = self.cpus_near_devices(container) {
            if cpus.is_subset(&near_devices) && topology.nodes_of(&cpus).len() > 1 {
                reasons.push(Reason::SpreadOverDevices);
            } else if cpus.intersects(&near_devices) {
                reasons.push(Reason::NearDevice);
            } else {
                reasons.push(Reason::AwayFromDevice);
            }
        }
        if self.follows_devices() && container.locality.unknown {
            reasons.push(Reason::DeviceUnknown);
        }
        if cpus.intersects(&topology.isolated) {
            reasons.push(Reason::Isolated);
        }
        if memory_nodes.len() > topology.nodes_of(&cpus).len() {
            reasons.push(Reason::MemoryWidened);
        }
        Decision { grant: Grant { cpus, reasons, charges, seniority: Seniority::default() }, memory_nodes, plan: None }
    }

    /// The CPUs on the nodes of the container's devices, if those have a say in its placement.
    pub fn cpus_near_devices(&self, container: &Container) -> Option<CpuSet> {
        if !self.follows_devices() {
            return None;
        }
        self.ledger.pools.topology().cpus_of(&container.locality.nodes).non_empty()
    }

    fn follows_devices(&self) -> bool {
        self.ledger.policy.placement.follow_devices && self.ledger.pools.topology().nodes.len() > 1
    }

    fn memory_room_without(&self, entry: &Entry) -> MemoryRoom {
        let mut room = self.ledger.containers.memory_room().clone();
        if let Some(grant) = self.ledger.containers.grant_of(&entry.holder()) {
            room.release(&grant.charges);
        }
        room
    }
}
