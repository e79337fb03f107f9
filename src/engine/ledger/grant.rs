//! Who may be pinned, and the making of a grant.

use super::entry::Grant;
use super::{Entry, Ledger, Mode, Phase, Plan, Reason, Seat, WhyShared};
use crate::engine::model::policy::{Memory, Numa, Placement, Pool, Scope, Smt};
use crate::engine::model::{CpuSet, Kind, NodeSet, Qos, Rules, millis_of_shares};
use crate::engine::placement::{self, MemoryRoom, Request, Shortage};
use crate::util::text;

/// A grant that has not been entered yet, so that a refusal leaves no trace.
pub(super) struct Decision {
    grant: Grant,
    memory_nodes: NodeSet,
    plan: Option<Plan>,
}

impl Decision {
    pub fn because(mut self, reason: Reason) -> Self {
        if !self.grant.reasons.contains(&reason) {
            self.grant.reasons.insert(0, reason);
        }
        self
    }

    pub fn because_of(self, reasons: &[Reason]) -> Self {
        reasons.iter().rev().copied().fold(self, Self::because)
    }

    /// Whether more free CPUs or memory might have led to a better one.
    pub fn may_be_a_fallback(&self) -> bool {
        self.grant
            .reasons
            .iter()
            .any(|reason| !matches!(reason, Reason::BestFit | Reason::NearDevice | Reason::DeviceUnknown))
    }

    pub fn cpus(&self) -> &CpuSet {
        &self.grant.cpus
    }
}

impl Ledger {
    fn trusts(&self, entry: &Entry) -> bool {
        self.policy.trusted_namespaces.contains(&entry.container.pod.namespace)
    }

    pub(super) fn rules(&self, entry: &Entry) -> Rules {
        entry.container.annotations.rules(&self.policy, self.trusts(entry))
    }

    /// How many exclusive CPUs the container is due, leaving aside the others in its pod.
    pub(super) fn own_claim(&self, entry: &Entry) -> Result<usize, WhyShared> {
        let container = &entry.container;
        match (self.mode, container.pod.qos, container.annotations.pool) {
            (Mode::Standby, ..) => return Err(WhyShared::Standby),
            (Mode::Released, ..) => return Err(WhyShared::Released),
            (_, None, _) => return Err(WhyShared::UnknownClass),
            (_, Some(Qos::BestEffort), _) => return Err(WhyShared::BestEffort),
            (_, Some(Qos::Burstable), Some(Pool::Exclusive)) if self.trusts(entry) => {}
            (_, Some(Qos::Burstable), _) => return Err(WhyShared::Burstable),
            (_, Some(Qos::Guaranteed), Some(Pool::Shared)) => return Err(WhyShared::OptedOut),
            (_, Some(Qos::Guaranteed), _) => {}
        }
        container.resources.whole_cpus().ok_or(WhyShared::Fractional { millis: container.resources.millis() })
    }

    pub(super) fn claim(&self, entry: &Entry) -> Result<usize, WhyShared> {
        let count = self.own_claim(entry)?;
        let container = &entry.container;
        let uid = &container.pod.uid;
        if !entry.inherits() || self.parks.contains_key(&(uid.clone(), container.name.clone())) {
            return Ok(count);
        }
        let holds =
            |other: &Entry| other.container.name != container.name && other.inherits() && other.seat.grant().is_some();
        // A running container leaves the CPUs to a sibling that may restart. A new one is the
        // successor of an init container.
        let sibling_may_return =
            entry.phase == Phase::Running && entry.seat.grant().is_none() && self.pod_parks(uid).next().is_some();
        if self.members(uid).any(holds) || sibling_may_return { Err(WhyShared::Inherited) } else { Ok(count) }
    }

    fn pod_parks<'a>(&'a self, uid: &'a crate::engine::model::Id) -> impl Iterator<Item = &'a CpuSet> {
        let from_here = self.parks.range((uid.clone(), String::new())..);
        from_here.take_while(move |((owner, _), _)| owner == uid).map(|(_, park)| &park.cpus)
    }

    pub(super) fn report_ignored_annotations(&mut self, id: &str) {
        let Some(entry) = self.entries.get(id).filter(|_| self.mode == Mode::Active) else { return };
        let mut ignored = self.rules(entry).ignored;
        if let (Some(Pool::Exclusive), Err(why)) = (entry.container.annotations.pool, self.own_claim(entry)) {
            let and = if why == WhyShared::Burstable { " and the namespace is not in trustedNamespaces" } else { "" };
            ignored.push(format!(
                "annotation pool.corepin.nri: \"exclusive\" is ignored: {why}{and}; here the valid value is shared"
            ));
        }
        ignored.into_iter().for_each(|message| self.tell(Kind::AnnotationIgnored, id, message));
    }

    /// What pinned containers, `except` one, have claimed of each node's memory.
    pub fn memory_room(&self, except: Option<&Entry>) -> MemoryRoom {
        let mut room = MemoryRoom::default();
        let pinned = self.entries().filter(|other| other.seat.grant().is_some());
        let others = pinned.filter(|other| except.is_none_or(|entry| entry.container.id != other.container.id));
        others.filter_map(|other| other.seat.grant()).for_each(|grant| room.claim(&grant.charges));
        room
    }

    /// Finds `count` CPUs for `entry` that include, or are among, `current`.
    pub(super) fn decide(&self, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        self.decide_by(self.rules(entry).placement, entry, count, current)
    }

    /// For a container that cannot be refused: by the rules if possible, else the best there is.
    pub(super) fn insist(&self, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        let rules = self.rules(entry).placement;
        self.decide_by(rules, entry, count, current).or_else(|shortage| {
            let smt = if rules.smt == Smt::WholeCores { Smt::Pack } else { rules.smt };
            let relaxed = Placement { numa: Numa::BestEffort, smt, ..rules };
            let decision = self.decide_by(relaxed, entry, count, current).map_err(|_| shortage)?;
            Ok(decision.because(Reason::RulesWaived))
        })
    }

    fn decide_by(&self, rules: Placement, entry: &Entry, count: usize, current: &CpuSet) -> Result<Decision, Shortage> {
        let container = &entry.container;
        let uid = &container.pod.uid;
        let (free, grantable, parked) = (self.free(), self.grantable(), self.parked(Some(uid)));
        let none = NodeSet::new();
        let devices = if rules.follow_devices { &container.locality.nodes } else { &none };
        let own_park = self.parks.get(&(uid.clone(), container.name.clone()));
        let mut preferred: CpuSet = own_park.map_or_else(|| self.pod_parks(uid).collect(), |park| park.cpus.clone());
        let room = self.memory_room(Some(entry));
        let request = Request {
            count,
            rules,
            free: &free,
            grantable: &grantable,
            current,
            parked: &parked,
            preferred: &none,
            bound_nodes: &container.resources.mems,
            // Memory that is bound does not follow the CPUs, so new CPUs should go to it.
            near_nodes: entry
                .bound_mems
                .as_ref()
                .filter(|_| devices.is_empty() && current.is_empty())
                .unwrap_or(devices),
            memory: &container.resources.memory,
            memory_room: &room,
        };

        let plan = if rules.scope == Scope::Pod { self.pod_plan(entry, &request)? } else { None };
        let mut request = request;
        let within_plan;
        if let Some(plan) = &plan {
            preferred |= &plan.cpus;
            within_plan = (&plan.nodes & request.bound_nodes).non_empty();
            if rules.numa != Numa::BestEffort && (request.bound_nodes.is_empty() || within_plan.is_some()) {
                request.bound_nodes = within_plan.as_ref().unwrap_or(&plan.nodes);
            } else if devices.is_empty() {
                request.near_nodes = &plan.nodes;
            }
        }
        let cpus = placement::place(&self.layout, &Request { preferred: &preferred, ..request })?;
        let took_parked = (&cpus - current).intersects(&parked);
        let mut decision = self.describe_in(&room, entry, cpus);
        decision.grant.reasons.extend(took_parked.then_some(Reason::TookParked));
        decision.grant.reasons.extend(plan.is_some().then_some(Reason::PodScope));
        Ok(Decision { plan, ..decision })
    }

    /// The nodes for the pod's whole request: as already chosen, or chosen now.
    fn pod_plan(&self, entry: &Entry, request: &Request<'_>) -> Result<Option<Plan>, Shortage> {
        let pod = &entry.container.pod;
        if let Some(plan) = self.pods.get(&pod.uid).and_then(|record| record.plan.clone()) {
            return Ok(Some(plan));
        }
        let held: CpuSet = self.members(&pod.uid).filter_map(|member| member.seat.grant()).map(|g| &g.cpus).collect();
        let count = request.count.max(usize::try_from(millis_of_shares(pod.shares) / 1000).unwrap_or(usize::MAX));
        let whole_pod = Request { count, rules: Placement { smt: Smt::Pack, ..request.rules }, ..*request };
        let cpus = match held.non_empty().map_or_else(|| placement::place(&self.layout, &whole_pod), Ok) {
            Ok(cpus) => cpus,
            Err(_) if request.rules.numa == Numa::BestEffort => return Ok(None),
            Err(shortage) => return Err(shortage),
        };
        Ok(Some(Plan { nodes: self.topology().nodes_of(&cpus), cpus, since: self.now }))
    }

    /// A decision for CPUs that are already settled on.
    pub(super) fn describe(&self, entry: &Entry, cpus: CpuSet) -> Decision {
        self.describe_in(&self.memory_room(Some(entry)), entry, cpus)
    }

    fn describe_in(&self, room: &MemoryRoom, entry: &Entry, cpus: CpuSet) -> Decision {
        let container = &entry.container;
        let span = self.layout.span(&cpus, &self.grantable());
        let (charges, memory_nodes) = room.charge(&self.layout, &cpus, &container.resources.memory);
        let follows = self.policy.placement.follow_devices && self.topology().nodes.len() > 1;
        let device_cpus = self.topology().cpus_of(&container.locality.nodes);
        let has_device = follows && !device_cpus.is_empty();
        let facts = [
            (has_device && cpus.intersects(&device_cpus), Reason::NearDevice),
            (has_device && !cpus.intersects(&device_cpus), Reason::AwayFromDevice),
            (follows && container.locality.unknown, Reason::DeviceUnknown),
            (cpus.intersects(&self.topology().isolated), Reason::Isolated),
            (memory_nodes.len() > span.node_count, Reason::MemoryWidened),
        ];
        let reasons = facts.into_iter().filter(|(holds, _)| *holds).map(|(_, reason)| reason).collect();
        Decision { grant: Grant { cpus, span, reasons, charges }, memory_nodes, plan: None }
    }

    /// Enters a decision. Memory is bound only at creation; afterwards a binding only widens.
    pub(super) fn pin(&mut self, id: &str, decision: Decision, at_creation: bool) {
        let Some(entry) = self.entries.get(id) else { return };
        let binds =
            at_creation && self.rules(entry).memory == Memory::Local && entry.container.resources.mems.is_empty();
        if let (Some(plan), Some(record)) = (decision.plan, self.pods.get_mut(&entry.container.pod.uid)) {
            record.plan = Some(plan);
        }
        self.edit(id, |entry| {
            match &mut entry.bound_mems {
                Some(mems) => *mems |= &decision.memory_nodes,
                unbound if binds => *unbound = decision.memory_nodes.non_empty(),
                None => {}
            }
            entry.seat = Seat::Pinned(Box::new(decision.grant));
        });
    }

    /// How a container falls short of what it asked for, if it does.
    pub fn shortfall(&self, entry: &Entry) -> Option<String> {
        let grant = match &entry.seat {
            Seat::Shared(why @ WhyShared::Waiting(_)) => return Some(format!("runs in the shared pool: {why}")),
            Seat::Shared(_) => return None,
            Seat::Pinned(grant) => grant,
        };
        let mut faults: Vec<String> = grant.reasons.iter().filter(|r| r.is_degraded()).map(Reason::to_string).collect();
        if let Some(count) = entry.container.resources.whole_cpus().filter(|count| *count > grant.cpus.len()) {
            faults.push(format!(
                "it has {} of its {count} CPUs, and gets the rest when they come free",
                grant.cpus.len()
            ));
        }
        if let Some(reserved) = self.forbidden(&grant.cpus).non_empty() {
            faults.push(format!("it stays on the reserved CPUs {reserved} until others come free"));
        }
        if grant.span.node_count > grant.span.fewest_nodes {
            let (spans, enough) = (grant.span.node_count, grant.span.fewest_nodes);
            faults.push(format!("it spans {spans} NUMA nodes where {enough} would do on an empty machine"));
        }
        (!faults.is_empty()).then(|| faults.join("; "))
    }

    /// Tells what a container has now, after `verb`, and then any shortfall.
    pub(super) fn tell_seat(&mut self, kind: Kind, id: &str, verb: &str) {
        let Some(entry) = self.entries.get(id) else { return };
        let message = match &entry.seat {
            Seat::Shared(why) => format!("{verb} in the shared pool: {why}"),
            Seat::Pinned(grant) => {
                let plural = |set: &CpuSet| if set.len() == 1 { "" } else { "s" };
                let (cpus, nodes) = (&grant.cpus, &grant.span.nodes);
                let mut message = format!("{verb} on exclusive CPU{} {cpus}", plural(cpus));
                if !nodes.is_empty() {
                    message += &format!(", NUMA node{} {nodes}", plural(nodes));
                }
                if grant.reasons.contains(&Reason::DeviceUnknown) {
                    message += &format!("; {}", Reason::DeviceUnknown);
                }
                text::bounded(&message, 900)
            }
        };
        let kind = if kind == Kind::Pinned && entry.seat.grant().is_none() { Kind::Shared } else { kind };
        let shortfall = self.shortfall(entry);
        self.tell(kind, id, message);
        if let Some(shortfall) = shortfall {
            self.tell(Kind::Degraded, id, shortfall);
        }
    }
}
