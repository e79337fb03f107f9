//! The reserved, exclusive and shared pools, and the changes of machine and policy that redraw them.

use super::{Ledger, Mode, Seat, WhyShared};
use crate::engine::model::policy::{Policy, Reserved, Scope};
use crate::engine::model::{CpuSet, Kind, Notice, Topology};
use crate::engine::placement::Layout;
use crate::util::text;

#[derive(Clone, Debug, PartialEq)]
pub enum Reservation {
    Cpus(CpuSet),
    Count(usize),
}

fn configured(reserved: &Reserved) -> Option<Reservation> {
    reserved.cpus.clone().map(Reservation::Cpus).or(reserved.count.map(Reservation::Count))
}

/// Whether a machine with these CPUs can meet the reservation; if not, why and what to do.
pub fn check_reservation(reserved: &Reserved, online: &CpuSet) -> Result<(), String> {
    let size = match configured(reserved) {
        None => return Ok(()),
        Some(Reservation::Cpus(cpus)) if !cpus.is_subset(online) => {
            let missing = &cpus - online;
            return Err(format!(
                "reserved.cpus names {missing}, which this machine does not have online; choose from {online}"
            ));
        }
        Some(Reservation::Cpus(cpus)) => cpus.len(),
        Some(Reservation::Count(count)) => count,
    };
    let most = online.len().saturating_sub(1).max(1);
    if size > most {
        let (size, all) = (text::count(size, "CPU"), online.len());
        return Err(format!("reserving {size} leaves none to grant on this machine of {all}; reserve at most {most}"));
    }
    Ok(())
}

impl Ledger {
    pub fn machine(&self) -> &CpuSet {
        &self.machine
    }

    pub fn reserved(&self) -> &CpuSet {
        &self.reserved
    }

    pub fn exclusive(&self) -> &CpuSet {
        &self.exclusive
    }

    pub fn grantable(&self) -> CpuSet {
        &self.machine - &self.reserved
    }

    pub fn free(&self) -> CpuSet {
        &self.grantable() - &self.exclusive
    }

    /// Never empty: to a runtime, an empty cpuset means "no change".
    pub fn shared(&self) -> CpuSet {
        self.shared_without(&self.exclusive)
    }

    pub(super) fn shared_without(&self, exclusive: &CpuSet) -> CpuSet {
        self.ordinary_pool(exclusive).non_empty().unwrap_or_else(|| &self.reserved - exclusive)
    }

    fn ordinary_pool(&self, exclusive: &CpuSet) -> CpuSet {
        if self.mode == Mode::Released {
            return self.machine.clone();
        }
        let pool = &(&self.machine - exclusive) - &self.topology().isolated;
        if self.policy.reserved.strict { &pool - &self.reserved } else { pool }
    }

    /// Free CPUs that a pod hopes to get; with `except`, only those of other pods.
    pub fn parked(&self, except: Option<&str>) -> CpuSet {
        let parks = self.parks.iter().map(|((uid, _), park)| (uid, &park.cpus));
        let planning = (self.policy.placement.scope == Scope::Pod).then_some(&self.pods);
        let plans = planning.into_iter().flatten().filter_map(|(uid, pod)| Some((uid, &pod.plan.as_ref()?.cpus)));
        let hoped: CpuSet = parks.chain(plans).filter(|(uid, _)| except != Some(uid)).map(|(_, cpus)| cpus).collect();
        &hoped & &self.free()
    }

    /// CPUs that a grant must give up. An inferred reservation displaces nobody.
    pub(super) fn forbidden(&self, cpus: &CpuSet) -> CpuSet {
        let gone = cpus - &self.machine;
        match configured(&self.policy.reserved) {
            Some(_) => &gone | &(cpus & &self.reserved),
            None => gone,
        }
    }

    /// What is wrong with the pools right now.
    pub fn pool_troubles(&self) -> Vec<Notice> {
        let mut troubles = Vec::new();
        if self.ordinary_pool(&self.exclusive).is_empty() {
            let message = format!(
                "no CPU is left for the shared pool, so shared containers run on the reserved CPUs {}",
                self.shared()
            );
            troubles.push(Notice::node(Kind::SharedPoolEmpty, message));
        }
        if let Some(missing) = self.policy.reserved.cpus.as_ref().and_then(|cpus| (cpus - &self.machine).non_empty()) {
            let message = format!("the reserved CPUs {missing} are not available; {} stay reserved", self.reserved);
            troubles.push(Notice::node(Kind::ReservationUnmet, message));
        }
        if self.reservation_deficit() > 0 {
            let message = format!("only CPUs {} are reserved, until more come free", self.reserved);
            troubles.push(Notice::node(Kind::ReservationUnmet, message));
        }
        if let Some(waiting) = (&self.topology().online - &self.machine).non_empty() {
            let message =
                format!("CPUs {waiting} are online but not in the pods' root cgroup; restart kubelet to add them");
            troubles.push(Notice::node(Kind::CpusUnavailable, message));
        }
        troubles
    }

    /// `limit` is the cpuset of the pods' root cgroup, where it has one.
    pub fn set_machine(&mut self, topology: Option<Topology>, limit: Option<&CpuSet>) {
        if let Some(topology) = topology {
            self.layout = Layout::new(topology);
        }
        let online = &self.layout.topology.online;
        let machine = limit.and_then(|limit| (limit & online).non_empty()).unwrap_or_else(|| online.clone());
        if machine != self.machine {
            let message = format!("pods can now use CPUs {machine}, where they had {}", self.machine);
            self.announce(Notice::node(Kind::MachineChanged, message));
            self.machine = machine;
            self.resolve_reservation();
        }
    }

    pub fn set_inferred_reservation(&mut self, inferred: Option<Reservation>) {
        if inferred != self.inferred {
            self.inferred = inferred;
            self.resolve_reservation();
        }
    }

    /// Applies `policy` wholly, or not at all if a grant on newly reserved CPUs has nowhere to go.
    pub fn set_policy(&mut self, policy: Policy) -> Result<(), String> {
        let before = (std::mem::replace(&mut self.policy, policy), self.reserved.clone());
        if configured(&before.0.reserved) == configured(&self.policy.reserved) {
            return Ok(());
        }
        let (entries, exclusive, notices) = (self.entries.clone(), self.exclusive.clone(), self.notices.len());
        self.reserve(true);
        self.refit_grants();
        let stuck = self.entries().find_map(|entry| {
            let was = entries.get(&entry.container.id)?.seat.cpus();
            let lost = entry.seat.cpus().len() < was.len() || self.forbidden(&entry.seat.cpus()).intersects(&was);
            (lost && was.intersects(&self.reserved)).then(|| (super::subject(&entry.container), &was & &self.reserved))
        });
        let Some((who, cpus)) = stuck else { return Ok(()) };
        (self.policy, self.reserved) = before;
        (self.entries, self.exclusive) = (entries, exclusive);
        self.notices.truncate(notices);
        Err(format!(
            "it reserves CPUs {cpus}, which {who} holds, and too few are free to move it; reserve other CPUs or stop \
             a pinned pod"
        ))
    }

    /// Unpins everyone and stays out of the way: `Standby` or `Released`.
    pub fn withdraw(&mut self, mode: Mode) {
        self.mode = mode;
        let why = if mode == Mode::Standby { WhyShared::Standby } else { WhyShared::Released };
        for id in self.ids(|_| true) {
            self.edit(&id, |entry| (entry.seat, entry.resize) = (Seat::Shared(why.clone()), None));
        }
        self.parks.clear();
        self.resolve_reservation();
    }

    pub(super) fn resolve_reservation(&mut self) {
        self.reserve(false);
    }

    /// How many more CPUs a reservation by count should have.
    pub(super) fn reservation_deficit(&self) -> usize {
        self.policy.reserved.count.map_or(0, |count| count.saturating_sub(self.reserved.len()))
    }

    /// A count takes granted CPUs only when the administrator has `just_configured` it. Afterwards at
    /// least one reserved CPU is in no grant, which keeps the shared pool from being empty.
    fn reserve(&mut self, just_configured: bool) {
        let explicit = configured(&self.policy.reserved);
        let topology = self.topology();
        let node_start = |core: &CpuSet| {
            let node = topology.nodes.iter().find(|node| node.cpus.intersects(core));
            node.map_or(core, |node| &node.cpus).first()
        };
        let mut cores: Vec<&CpuSet> = topology.cores.iter().collect();
        cores.sort_by_cached_key(|core| node_start(core));
        let mut order: Vec<usize> = cores.iter().flat_map(|core| core.iter()).collect();
        order.retain(|&cpu| self.machine.contains(cpu));
        order.sort_by_key(|&cpu| (self.exclusive.contains(cpu), topology.isolated.contains(cpu)));

        let mut reserved = match explicit.as_ref().or(self.inferred.as_ref()) {
            Some(Reservation::Cpus(cpus)) => cpus & &self.machine,
            Some(Reservation::Count(count)) => {
                let allowed = |cpu: &usize| (just_configured && explicit.is_some()) || !self.exclusive.contains(*cpu);
                order.iter().copied().take(*count).filter(allowed).collect()
            }
            None => CpuSet::new(),
        };
        if let Some(&first) = order.first().filter(|_| reserved.is_subset(&self.exclusive)) {
            // Where every CPU is granted, one has to be taken back.
            let granted = self.exclusive.contains(first);
            let last_resort = reserved.first().filter(|_| granted).unwrap_or(first);
            reserved.insert(last_resort);
            self.reserved = reserved;
            if granted {
                self.revoke(&[last_resort].into_iter().collect());
            }
        } else {
            self.reserved = reserved;
        }
    }
}
