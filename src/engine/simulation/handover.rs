//! How corepin comes and goes: the takeover from kubelet's static policy, a clean stop, and `unpin-all`.

use super::areas::Sight;
use super::pools::wanted_cpus;
use super::runtime::Stage;
use super::sandboxes::is_virtual_machine;
use super::world::{AUDIT, World};
use crate::engine::Input;
use crate::engine::model::{ContainerId, CpuSet, Qos};

impl World {
    /// Starts containers while corepin stands by, pins them as kubelet would, and then lets corepin take over.
    pub fn live_under_kubelet(&mut self) {
        for _ in 0..12 {
            self.start_something();
            while let Some(id) = self.pick(|instance| instance.stage < Stage::Running || instance.post_start_owed) {
                self.advance(&id);
            }
        }
        let grants = self.pin_as_kubelet();
        if self.chance(30) {
            self.crash();
            self.connect();
        }
        self.pass(AUDIT);

        self.trace(|| format!("kubelet hands over {grants:?}"));
        self.kubelet.runs_static = Some(false);
        self.send(Input::Kubelet(self.kubelet.clone()));
        self.doubt_everyone();
        for (id, cpus) in grants {
            assert_eq!(self.grant_of(&id), Some(cpus), "promise 3: the takeover has moved {id}");
            self.sights.insert(Sight::KubeletsGrantKept);
        }
    }

    /// Returns the grants that corepin has no reason to change.
    fn pin_as_kubelet(&mut self) -> Vec<(ContainerId, CpuSet)> {
        let mut free = self.ledger().unwrap().pools.grantable();
        let mut grants = Vec::new();
        for instance in self.running().filter(|one| self.pod_level_request(&one.spec).is_none()) {
            let is_plain = instance.spec.annotations.pool.is_none() && !is_virtual_machine(&instance.spec);
            // One CPU stays free, which a strict shared pool needs.
            if let Some(count) = wanted_cpus(&instance.spec).filter(|count| is_plain && *count < free.len()) {
                let cpus: CpuSet = free.iter().take(count).collect();
                free = &free - &cpus;
                grants.push((instance.spec.id.clone(), cpus));
            }
        }
        let shared = &self.online() - &grants.iter().map(|(_, cpus)| cpus).collect();
        for instance in self.instances.values_mut() {
            let grant = grants.iter().find(|(id, _)| *id == instance.spec.id);
            instance.record.cpus = grant.map_or(&shared, |(_, cpus)| cpus).clone();
            self.cgroups.files.get_mut(instance.cgroup()).unwrap().cpus = instance.record.cpus.clone();
        }
        grants
    }

    pub fn is_on_standby(&self) -> bool {
        self.kubelet.runs_static == Some(true)
    }

    /// As at SIGTERM. Nobody would take a loan back afterwards, so none may be left.
    pub fn stop_cleanly(&mut self) {
        let Some(lent) = self.ledger().map(|_| self.sharing().lending.lent().clone()) else { return };
        let can_be_moved = |one: &_| !self.disturbed && !self.is_unwritable(one);
        let borrowers = self
            .ids(|one| one.stage == Stage::Running && one.spec.pod.qos == Some(Qos::BestEffort) && can_be_moved(one));
        self.send(Input::Stopping);
        self.tell_systemd();
        for id in borrowers {
            assert!(!self.runs_on(&self.instances[&id]).intersects(&lent), "promise 1: {id} keeps its loan of {lent}");
        }
        self.saved = self.engine.as_ref().unwrap().checkpoint();
        self.exit_corepin();
    }

    /// Afterwards the node has to be as if corepin had never run.
    pub fn unpin_all(&mut self) {
        self.trace(|| "unpin-all".into());
        self.doubt_everyone();
        self.send(Input::UnpinAll).unwrap().unwrap();
        self.send_stop(&"nobody".into());
        for _ in 0..2 {
            self.finish_call();
            self.pass(AUDIT);
        }
        self.finish_call();
        let engine = self.engine.as_ref().unwrap();
        engine.check_unpinned(self.now, &self.cgroups).unwrap();
        assert!(engine.quiet_target().unwrap().interrupts.avoid.is_empty(), "interrupts are still steered");
        assert_eq!(self.partitions_within_reach().count(), 0, "a partition is left");
        for instance in self.running() {
            let (id, cgroup) = (&instance.spec.id, &self.cgroups.files[instance.cgroup()]);
            let all = &self.online() - &self.machine.isolated;
            assert!(all.is_subset(&self.runs_on(instance)), "{id} is left on {}", self.runs_on(instance));
            assert_eq!(cgroup.quota.is_some(), instance.spec.resources.quota.is_some(), "the quota of {id}");
            let is_unbound = cgroup.mems.is_empty() || cgroup.mems == self.machine.memory_nodes();
            assert!(is_unbound || instance.binding_is_lost, "the memory of {id} is left on {}", cgroup.mems);
        }
        self.check_pod_quotas();
        self.check_no_fence_is_left();
        self.sights.insert(Sight::Unpinned);
    }
}
