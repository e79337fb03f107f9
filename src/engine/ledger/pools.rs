//! The machine, and how it divides into the reserved and grantable CPUs.

use std::sync::Arc;

use crate::engine::model::policy::Reserved;
use crate::engine::model::{CpuSet, Topology};
use crate::engine::placement::{Capacity, Layout, Span};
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

/// Invariant: at least one reserved CPU is in no grant, so the shared pool is never empty.
#[derive(Clone)]
pub struct Pools {
    layout: Arc<Layout>,
    machine: CpuSet,
    reserved: CpuSet,
    /// A CPU that is reserved only while all those that were named are granted or offline.
    stand_in: Option<usize>,
    /// The administrator's setting.
    setting: Reserved,
    /// What kubelet reserves. It is used when the setting names no reservation.
    inferred: Option<Reservation>,
    /// Of the `ordinary` CPUs. It is kept because counting them for each grant would take quadratic time.
    capacity: Capacity,
}

/// Whether a reservation by count may take CPUs that are granted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Displace {
    /// Only when the administrator has just set the count.
    Grants,
    Nobody,
}

impl Pools {
    pub(super) fn new(topology: Topology, setting: Reserved) -> Self {
        let mut pools = Self {
            machine: topology.online.clone(),
            layout: Arc::new(Layout::new(topology)),
            reserved: CpuSet::new(),
            stand_in: None,
            setting,
            inferred: None,
            capacity: Capacity::default(),
        };
        pools.reserve(&CpuSet::new(), &CpuSet::new(), Displace::Nobody);
        pools
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn topology(&self) -> &Topology {
        &self.layout.topology
    }

    /// The CPUs that pods can use.
    pub fn machine(&self) -> &CpuSet {
        &self.machine
    }

    pub fn reserved(&self) -> &CpuSet {
        &self.reserved
    }

    /// The CPUs that could be granted if nothing were.
    pub fn grantable(&self) -> CpuSet {
        &self.machine - &self.reserved
    }

    /// The grantable CPUs that the kernel's `isolcpus` does not name.
    fn ordinary(&self) -> CpuSet {
        &self.grantable() - &self.topology().isolated
    }

    pub fn span(&self, cpus: &CpuSet) -> Span {
        // A grant is not misaligned for the lack of isolcpus, which it would not be mixed with.
        if cpus.is_subset(&self.ordinary()) {
            self.layout.span_within(cpus, &self.capacity)
        } else {
            self.layout.span(cpus, &self.grantable())
        }
    }

    /// Those of `cpus` that a grant must give up. A reservation that was only inferred displaces nobody.
    pub fn forbidden(&self, cpus: &CpuSet) -> CpuSet {
        let gone = cpus - &self.machine;
        match configured(&self.setting) {
            Some(_) => &gone | &(cpus & &self.reserved),
            None => gone,
        }
    }

    /// Whether the administrator's count of reserved CPUs is not met yet.
    pub fn reserves_too_few(&self) -> bool {
        self.setting.count.is_some_and(|count| count > self.reserved.len())
    }

    pub fn stand_in(&self) -> CpuSet {
        self.stand_in.into_iter().collect()
    }

    /// Whether the reserved CPUs have to be chosen again, or can now come closer to what was asked for.
    pub(super) fn needs_reserving(&self, exclusive: &CpuSet, has_free_cpus: bool) -> bool {
        let can_do_better = match self.wanted() {
            Some(Reservation::Cpus(cpus)) => self.stand_in.is_some() && !(&cpus & &self.machine).is_subset(exclusive),
            Some(Reservation::Count(count)) => count > self.reserved.len() && has_free_cpus,
            None => false,
        };
        can_do_better || self.reserved.is_subset(exclusive)
    }

    fn wanted(&self) -> Option<Reservation> {
        configured(&self.setting).or(self.inferred.clone())
    }

    pub(super) fn set_topology(&mut self, topology: Topology) {
        self.layout = Arc::new(Layout::new(topology));
        self.capacity = self.layout.capacity(&self.ordinary());
    }

    /// Limits the machine to the cpuset of the pods' root cgroup, if that has one. Returns whether it changed.
    pub(super) fn limit_machine(&mut self, limit: &CpuSet) -> bool {
        let online = &self.topology().online;
        let machine = (limit & online).non_empty().unwrap_or_else(|| online.clone());
        let changed = machine != self.machine;
        self.machine = machine;
        changed
    }

    /// Returns whether it asks for other reserved CPUs than before.
    pub(super) fn configure(&mut self, setting: Reserved) -> bool {
        let changed = configured(&setting) != configured(&self.setting);
        self.setting = setting;
        changed
    }

    /// Returns whether it changed.
    pub(super) fn set_inferred(&mut self, inferred: Option<Reservation>) -> bool {
        let changed = inferred != self.inferred;
        self.inferred = inferred;
        changed
    }

    /// Chooses the reserved CPUs. If every CPU is granted, returns the one that has to be taken from its grant.
    pub(super) fn reserve(&mut self, exclusive: &CpuSet, parked: &CpuSet, displace: Displace) -> Option<usize> {
        let may_take_granted = displace == Displace::Grants && configured(&self.setting).is_some();
        let candidates = self.candidates(exclusive, parked);
        let wanted = self.wanted();
        self.reserved = match &wanted {
            Some(Reservation::Cpus(cpus)) => cpus & &self.machine,
            Some(Reservation::Count(count)) => {
                let first: CpuSet = candidates.iter().copied().take(*count).collect();
                if may_take_granted { first } else { &(&first - exclusive) - parked }
            }
            None => CpuSet::new(),
        };

        self.stand_in = None;
        let mut taken_from_grant = None;
        if self.reserved.is_subset(exclusive)
            && let Some(&best) = candidates.first()
        {
            if exclusive.contains(best) {
                taken_from_grant = Some(self.reserved.first().unwrap_or(best));
            }
            let cpu = taken_from_grant.unwrap_or(best);
            let is_named = self.reserved.contains(cpu);
            self.stand_in = Some(cpu).filter(|_| !is_named && matches!(wanted, Some(Reservation::Cpus(_))));
            self.reserved.insert(cpu);
        }
        self.capacity = self.layout.capacity(&self.ordinary());
        taken_from_grant
    }

    /// The machine's CPUs in the order in which they are reserved: core by core from the first node on, with
    /// isolated CPUs after the others, then parked ones, and granted ones last.
    fn candidates(&self, exclusive: &CpuSet, parked: &CpuSet) -> Vec<usize> {
        let topology = self.topology();
        let first_cpu_of_node = |core: &CpuSet| {
            let node = topology.nodes.iter().find(|node| node.cpus.intersects(core));
            node.map_or(core, |node| &node.cpus).first()
        };
        let mut cores: Vec<&CpuSet> = topology.cores.iter().collect();
        cores.sort_by_cached_key(|core| first_cpu_of_node(core));
        let mut cpus: Vec<usize> = cores.iter().flat_map(|core| core.iter()).collect();
        cpus.retain(|&cpu| self.machine.contains(cpu));
        cpus.sort_by_key(|&cpu| (exclusive.contains(cpu), parked.contains(cpu), topology.isolated.contains(cpu)));
        cpus
    }

    pub(super) fn check_invariant(&self, exclusive: &CpuSet) {
        debug_assert!(self.reserved.is_subset(&self.machine), "a reserved CPU is not in the machine");
        debug_assert!(!self.reserved.is_subset(exclusive), "every reserved CPU is granted");
    }
}
