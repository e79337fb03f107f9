//! Works out which CPUs a container should get. It changes nothing, so a refusal leaves no trace.

use super::pods::Plan;
use super::{Containers, Entry, Grant, Mode, Park, Parking, Pods, Pools, Reason, WhyShared, eligibility};
use crate::engine::model::policy::{Numa, Placement, Policy, Scope, Smt};
use crate::engine::model::{Container, CpuSet, NodeSet, Phase, Time, millis_of_shares};
use crate::engine::placement::{self, MemoryRoom, Request, Shortage};

/// A read-only view of the ledger's parts.
pub(super) struct Allocator<'a> {
    pub policy: &'a Policy,
    pub mode: Mode,
    pub now: Time,
    pub pools: &'a Pools,
    pub containers: &'a Containers,
    pub parking: &'a Parking,
    pub pods: &'a Pods,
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

    /// For CPUs that the container already had: keeps the reasons for which they were once chosen.
    pub fn with_history(mut self, earlier: &[Reason]) -> Self {
        for reason in earlier.iter().rev().filter(|reason| reason.is_history()) {
            self = self.because(*reason);
        }
        self
    }
}

impl Allocator<'_> {
    pub fn free(&self) -> CpuSet {
        &self.pools.grantable() - self.containers.exclusive()
    }

    /// The free CPUs that pods hope to get, leaving out the pod with the UID `except`.
    pub fn parked(&self, except: Option<&str>) -> CpuSet {
        let is_other = |uid: &str| except != Some(uid);
        let mut parked: CpuSet =
            self.parking.iter().filter(|park| is_other(&park.pod_uid)).map(|park| &park.cpus).collect();
        if self.policy.placement.scope == Scope::Pod {
            parked |= &self.pods.plans().filter(|(uid, _)| is_other(uid)).map(|(_, plan)| &plan.cpus).collect();
        }
        &parked & &self.free()
    }

    /// How many exclusive CPUs the container is due, given the others in its pod.
    pub fn cpus_due(&self, entry: &Entry) -> Result<usize, WhyShared> {
        let container = &entry.container;
        let count = eligibility::requested_cpus(container, self.policy, self.mode)?;
        if !entry.shows_pod_request() || self.parking.get(container).is_some() {
            return Ok(count);
        }
        // Several containers can show the pod's request, and only one of them may hold it.
        let uid = &container.pod.uid;
        let sibling_holds_it = self.containers.of_pod(uid).any(|other| {
            other.container.name != container.name && other.shows_pod_request() && other.grant().is_some()
        });
        // A container that already runs leaves the CPUs to a stopped sibling, which may restart. A new one takes
        // them, because it is the successor of an init container.
        let runs_without_it = entry.phase == Phase::Running && entry.grant().is_none() && !entry.is_waiting();
        let sibling_may_return = runs_without_it && !self.parking.of_pod(uid).is_empty();
        if sibling_holds_it || sibling_may_return { Err(WhyShared::Inherited) } else { Ok(count) }
    }

    /// Finds `count` CPUs for a container that has none.
    pub fn place_first(&self, entry: &Entry, count: usize) -> Result<Decision, Shortage> {
        let none = CpuSet::new();
        if !entry.is_restart {
            return Ok(self.place(entry, count, &none)?.because(Reason::BestFit));
        }
        let Some(park) = self.park_for(entry, count) else {
            return Ok(self.place_relaxed(entry, count, &none)?.because(Reason::BestFit));
        };
        if !park.cpus.is_subset(&self.free()) {
            return Ok(self.place_relaxed(entry, count, &none)?.because(Reason::LostOldCpus));
        }
        let bound_to = self.pools.topology().cpus_of(&entry.container.resources.mems);
        if bound_to.is_empty() || park.cpus.is_subset(&bound_to) {
            if park.cpus.len() == count {
                return Ok(self.describe(entry, park.cpus.clone()).because(Reason::SameAsBefore));
            }
            // It was resized with the RestartContainer policy.
            if let Ok(decision) = self.place(entry, count, &park.cpus) {
                return Ok(decision.because(Reason::SameAsBefore));
            }
        }
        Ok(self.place_relaxed(entry, count, &none)?.because(Reason::BestFit))
    }

    /// The parked CPUs that a restart should get: its own, or the pod's whole request from whoever had that last.
    /// The latter is how an init container and the app pass the same CPUs on when the whole pod restarts.
    fn park_for(&self, entry: &Entry, count: usize) -> Option<&Park> {
        let own = self.parking.get(&entry.container);
        if own.is_some() || !entry.shows_pod_request() {
            return own;
        }
        self.parking.of_pod(&entry.container.pod.uid).iter().find(|park| park.cpus.len() == count)
    }

    /// Finds `count` CPUs that include `current`, or that are among them if `count` is smaller.
    pub fn place(&self, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        self.place_by(eligibility::rules(&entry.container, self.policy).placement, entry, count, current)
    }

    /// As `place`, for a container that cannot be refused: if the hard rules cannot be met, they are waived.
    pub fn place_relaxed(&self, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        let mut rules = eligibility::rules(&entry.container, self.policy).placement;
        let shortage = match self.place_by(rules, entry, count, current) {
            Ok(decision) => return Ok(decision),
            Err(shortage) => shortage,
        };
        rules.numa = Numa::BestEffort;
        if rules.smt == Smt::WholeCores {
            rules.smt = Smt::Pack;
        }
        match self.place_by(rules, entry, count, current) {
            Ok(decision) => Ok(decision.because(Reason::RulesWaived)),
            Err(_) => Err(shortage),
        }
    }

    fn place_by(&self, rules: Placement, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        let container = &entry.container;
        let uid = &container.pod.uid;
        let none = NodeSet::new();
        let device_nodes = if rules.follow_devices { &container.locality.nodes } else { &none };
        let near_nodes = match &entry.bound_mems {
            // Memory that is bound does not follow the CPUs, so new CPUs should go to it.
            Some(mems) if device_nodes.is_empty() && current.is_empty() => mems,
            _ => device_nodes,
        };
        let mut preferred: CpuSet = match self.parking.get(container) {
            Some(park) => park.cpus.clone(),
            None => self.parking.of_pod(uid).iter().map(|park| &park.cpus).collect(),
        };
        let parked = self.parked(Some(uid));
        let mut request = Request {
            count,
            rules,
            free: &self.free(),
            grantable: &self.pools.grantable(),
            current,
            parked: &parked,
            preferred: &none,
            bound_nodes: &container.resources.mems,
            near_nodes,
            memory: &container.resources.memory,
            memory_room: &self.memory_room_without(entry),
        };

        let plan = if rules.scope == Scope::Pod { self.plan_pod(entry, &request)? } else { None };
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

        let cpus = placement::place(self.pools.layout(), &request)?;
        let took_parked = (&cpus - current).intersects(&parked);
        let mut decision = self.describe(entry, cpus);
        if took_parked {
            decision.grant.reasons.push(Reason::TookParked);
        }
        if plan.is_some() {
            decision.grant.reasons.push(Reason::PodScope);
        }
        decision.plan = plan;
        Ok(decision)
    }

    /// The nodes for the pod's whole request: as they were chosen before, or chosen now.
    fn plan_pod(&self, entry: &Entry, request: &Request<'_>) -> Result<Option<Plan>, Shortage> {
        let pod = &entry.container.pod;
        if let Some(plan) = self.pods.plan(&pod.uid) {
            return Ok(Some(plan.clone()));
        }
        let grants = self.containers.of_pod(&pod.uid).filter_map(Entry::grant);
        let mut cpus: CpuSet = grants.map(|grant| &grant.cpus).collect();
        if cpus.is_empty() {
            let pod_cpus = usize::try_from(millis_of_shares(pod.shares) / 1000).unwrap_or(usize::MAX);
            let rules = Placement { smt: Smt::Pack, ..request.rules };
            let whole_pod = Request { count: request.count.max(pod_cpus), rules, ..*request };
            cpus = match placement::place(self.pools.layout(), &whole_pod) {
                Ok(cpus) => cpus,
                Err(_) if rules.numa == Numa::BestEffort => return Ok(None),
                Err(shortage) => return Err(shortage),
            };
        }
        Ok(Some(Plan { nodes: self.pools.topology().nodes_of(&cpus), cpus, since: self.now }))
    }

    /// The decision that gives the container exactly `cpus`, with the reasons that follow from where they are.
    pub fn describe(&self, entry: &Entry, cpus: CpuSet) -> Decision {
        let container = &entry.container;
        let topology = self.pools.topology();
        let room = self.memory_room_without(entry);
        let (charges, memory_nodes) = room.charge(self.pools.layout(), &cpus, &container.resources.memory);

        let mut reasons = Vec::new();
        if let Some(near_devices) = self.cpus_near_devices(container) {
            reasons.push(if cpus.intersects(&near_devices) { Reason::NearDevice } else { Reason::AwayFromDevice });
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
        Decision { grant: Grant { cpus, reasons, charges }, memory_nodes, plan: None }
    }

    /// The CPUs on the nodes of the container's devices, if those have a say in its placement.
    pub fn cpus_near_devices(&self, container: &Container) -> Option<CpuSet> {
        if !self.follows_devices() {
            return None;
        }
        self.pools.topology().cpus_of(&container.locality.nodes).non_empty()
    }

    fn follows_devices(&self) -> bool {
        self.policy.placement.follow_devices && self.pools.topology().nodes.len() > 1
    }

    fn memory_room_without(&self, entry: &Entry) -> MemoryRoom {
        let mut room = self.containers.memory_room().clone();
        if let Some(grant) = entry.grant() {
            room.release(&grant.charges);
        }
        room
    }
}
