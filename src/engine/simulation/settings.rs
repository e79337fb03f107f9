//! Placement settings, `isolcpus` and bound memory: how they are chosen, and what must hold.

use super::areas::{Area, Sight};
use super::runtime::Instance;
use super::world::World;
use crate::engine::ledger::{Ledger, Reason};
use crate::engine::model::policy::{Isolcpus, Memory, Numa, Placement, Policy, Smt};
use crate::engine::model::{Container, CpuSet, NodeSet};

impl World {
    /// Takes the machine's last core away from the kernel's scheduler.
    pub fn isolate_cpus(&mut self) {
        self.machine.isolated = self.machine.cores.last().unwrap().clone();
    }

    pub fn add_settings_to(&mut self, policy: &mut Policy) {
        if self.has(Area::PlacementSettings) {
            policy.placement = Placement {
                numa: self.any(),
                scope: self.any(),
                node_order: self.any(),
                distribute: self.any(),
                smt: self.rng.choice([Smt::Pack, Smt::WholeCores, Smt::Spread]).unwrap(),
                core_kind: self.any(),
                isolcpus: self.any(),
                follow_devices: self.any(),
            };
        }
        if self.has(Area::OneThread) {
            policy.placement.smt = Smt::OneThread;
        }
        if self.has(Area::BoundMemory) && self.chance(80) {
            policy.memory = Memory::Local;
        }
    }

    /// Whether any free CPU will do for any container.
    pub fn places_anywhere(&self) -> bool {
        self.policy.placement == Placement::default() && !self.has(Area::Isolcpus)
    }

    /// Promise 2: a container that starts for the first time gets no CPUs that a hard rule forbids.
    pub fn check_hard_rules(&mut self, spec: &Container) {
        let Some(containers) = self.ledger().map(|ledger| &ledger.containers) else { return };
        let Some(grant) = containers.get(&spec.id).and_then(|entry| containers.grant(entry)) else { return };
        let (id, cpus, rules) = (&spec.id, grant.cpus.clone(), self.policy.placement);
        if spec.restarts > 0 || self.pod_level_request(spec).is_some() {
            return;
        }
        assert!(!grant.reasons.contains(&Reason::RulesWaived), "promise 2: the rules were waived for {id}");
        if rules.numa == Numa::SingleNode {
            assert_eq!(self.machine.nodes_of(&cpus).len(), 1, "promise 2: {id} got {cpus} under single-numa-node");
        }
        if rules.smt.needs_whole_cores() {
            let is_split = |core: &CpuSet| core.intersects(&cpus) && !(core & &self.online()).is_subset(&cpus);
            assert!(!self.machine.cores.iter().any(is_split), "promise 2: {id} got {cpus} under whole-cores");
        }
        if cpus.intersects(&self.machine.isolated) {
            assert_ne!(rules.isolcpus, Isolcpus::Never, "promise 2: {id} got the isolcpus in {cpus}");
            self.sights.insert(Sight::GrantOnIsolcpus);
        }
        if rules.numa == Numa::SingleNode || rules.smt.needs_whole_cores() {
            self.sights.insert(Sight::HardRule);
        }
    }

    /// A container that is pinned at its creation is bound to the memory beside its CPUs.
    pub fn check_bound_at_creation(&mut self, spec: &Container, mems: &NodeSet) {
        let grant = self.grant_of(&spec.id).filter(|_| self.policy.memory == Memory::Local).unwrap_or_default();
        assert!(self.machine.nodes_of(&grant).is_subset(mems), "{} has {grant}, and memory on {mems}", spec.id);
        assert_eq!(mems.is_empty(), grant.is_empty(), "whether the memory of {} is bound", spec.id);
        if !mems.is_empty() {
            self.sights.insert(Sight::BoundMemory);
        }
    }

    /// Pages do not follow a container, so its binding may only widen, and has to cover wherever it now runs.
    pub fn check_memory_at_rest(&self, instance: &Instance) {
        let (id, mems) = (&instance.spec.id, &self.cgroups.files[instance.cgroup()].mems);
        if mems.is_empty() {
            return;
        }
        assert!(instance.record_at_creation.mems.is_subset(mems), "the memory of {id} has narrowed to {mems}");
        let grant = self.grant_of(id).unwrap_or_default();
        let is_covered = self.machine.nodes_of(&grant).is_subset(mems);
        assert!(
            is_covered || instance.binding_is_lost || instance.was_unlisted,
            "{id} has {grant}, and memory on {mems}"
        );
    }

    /// The kernel balances no load onto isolcpus, so a shared container would be stuck on one.
    pub fn check_shared_pool_has_no_isolcpus(&self, ledger: &Ledger, shared: &CpuSet) {
        let others = &(&self.online() - &self.machine.isolated) - ledger.containers.exclusive();
        let stray = &(shared & &self.machine.isolated) - ledger.pools.reserved();
        assert!(stray.is_empty() || others.is_empty(), "the shared pool {shared} has isolcpus");
    }
}
