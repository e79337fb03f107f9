//! The promises, checked on the model's cgroups.

use std::collections::BTreeSet;

use super::runtime::{Instance, Stage};
use super::world::{AUDIT, World};
use crate::engine::ledger::{Change, Entry, Ledger, Phase};
use crate::engine::manager::Partition;
use crate::engine::model::policy::{Partitions, QuotaPolicy};
use crate::engine::model::{CpuSet, Id, Qos};

impl World {
    fn ledger(&self) -> Option<&Ledger> {
        self.manager.as_ref().filter(|_| self.connected).map(|manager| manager.ledger())
    }

    pub fn grant_of(&self, id: &str) -> Option<CpuSet> {
        Some(self.ledger()?.get(id)?.settled_grant()?.cpus.clone())
    }

    fn runs_on(&self, instance: &Instance) -> CpuSet {
        let cpus = self.kernel.cgroups[instance.cgroup()].cpus.clone();
        cpus.non_empty().map_or_else(|| self.online(), |cpus| &cpus & &self.online())
    }

    fn running(&self) -> impl Iterator<Item = &Instance> {
        self.instances.values().filter(|instance| instance.stage == Stage::Running)
    }

    /// Only a container tells corepin where the pods' cgroups are, and with them an earlier run's partitions.
    fn partitions_within_reach(&self) -> impl Iterator<Item = &Partition> {
        let knows_where = self.manager.as_ref().is_some_and(|manager| manager.pods_root.is_some());
        self.kernel.partitions.iter().filter(move |_| knows_where)
    }

    fn assert_alone(&self, id: &Id, cpus: &CpuSet) {
        for other in self.running().filter(|other| other.spec.id != *id) {
            let theirs = self.runs_on(other);
            assert!(!theirs.intersects(cpus), "promise 1: {} runs on {theirs}, and {id} has {cpus}", other.spec.id);
        }
    }

    /// A workload's first instruction.
    pub fn check_start(&mut self, id: &Id) {
        let Some(grant) = self.grant_of(id).filter(|_| !self.disturbed && !self.instances[id].unhooked) else { return };
        assert_eq!(self.runs_on(&self.instances[id]), grant, "promise 1: {id} starts outside its grant");
        self.assert_alone(id, &grant);
        self.pinned_starts += 1;
    }

    pub fn check_updates(&self, updates: &[Change]) {
        let mut named = BTreeSet::new();
        for update in updates {
            assert!(named.insert(&update.id), "{} is named twice", update.id);
            assert!(
                update.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty() && cpus.is_subset(&self.online())),
                "promise 6: {update:?}"
            );
            let Some(instance) = self
                .instances
                .get(&update.id)
                .filter(|i| i.stage == Stage::Running && i.resize.is_none() && !i.uncertain)
            else {
                continue;
            };
            let changes = |values: &super::kernel::Cgroup| {
                let mut after = values.clone();
                after.apply(update);
                after != *values
            };
            assert!(
                changes(&instance.record) || changes(&self.kernel.cgroups[instance.cgroup()]),
                "promise 6: {update:?} changes nothing"
            );
        }
    }

    /// A container that was being created can start on outdated CPUs while corepin is down. Unless the
    /// state file says whose they have become, nothing tells the two containers apart.
    fn forgive_contested_grants(&mut self) {
        let late = self.instances.values().filter(|other| other.stage != Stage::Exited && other.owns.is_none());
        let late: Vec<(CpuSet, bool)> = late
            .map(|other| {
                let cpus = self.kernel.cgroups.get(other.cgroup()).unwrap_or(&other.record).cpus.clone();
                let looks_pinned = other.spec.resources.whole_cpus() == Some(cpus.len());
                (cpus, looks_pinned)
            })
            .collect();
        // With quotas kept, one that waits in a pool of just its size cannot be told from a pinned one either.
        let shows_pins = self.policy.quota == QuotaPolicy::Remove;
        let contested = |cpus: &CpuSet| {
            late.iter().any(|(theirs, pinned)| theirs == cpus || (*pinned && (theirs.intersects(cpus) || !shows_pins)))
        };
        for (id, instance) in &mut self.instances {
            let saved = self.saved.containers.get(id).map(|saved| &saved.cpus);
            instance.owns.take_if(|cpus| contested(cpus) && saved != Some(cpus));
        }
    }

    /// After every step.
    pub fn check(&mut self) {
        // Promise 3 lets a grant go only when one of its CPUs does.
        let reserved = match &self.manager {
            Some(manager) if self.policy.reserved.count.is_some() || !self.offline.is_empty() => {
                manager.ledger().reserved().clone()
            }
            _ => self.policy.reserved.cpus.clone().unwrap_or_default(),
        };
        let lost = &self.offline | &reserved;
        for instance in self.instances.values_mut() {
            instance.owns.take_if(|cpus| cpus.intersects(&lost));
        }
        let Some(ledger) = self.ledger() else { return self.forgive_contested_grants() };
        let mut held = CpuSet::new();
        for cpus in ledger.entries().map(|entry| entry.held()) {
            assert!(!cpus.intersects(&held), "two grants overlap on {cpus}");
            held |= &cpus;
        }
        assert_eq!(*ledger.exclusive(), held);
        assert!(
            !ledger.shared().is_empty() && !ledger.shared().intersects(&held),
            "the shared pool is {:?}",
            ledger.shared()
        );
        for partition in self.partitions_within_reach() {
            let owner = ledger.entries().find(|entry| entry.container.cgroup.as_ref() == Some(&partition.cgroup));
            assert!(
                owner.is_some_and(|owner| partition.cpus.is_subset(&owner.held())),
                "{partition:?} holds what is not its own"
            );
        }

        let mut settled = Vec::new();
        for instance in self.running() {
            let (id, actual) = (&instance.spec.id, self.runs_on(instance));
            let grant = self.grant_of(id);
            if let Some(owned) = &instance.owns {
                assert_eq!(grant.as_ref(), Some(owned), "promise 3: the grant of {id} moved");
                let resizing = ledger.get(id).is_some_and(|entry| entry.is_resizing());
                assert!(
                    self.disturbed || resizing || actual == *owned,
                    "promise 3: {id} was moved from {owned} to {actual}"
                );
            }
            if grant.as_ref() == Some(&actual) && !self.disturbed {
                self.assert_alone(id, &actual);
                let steady = ledger.get(id).is_some_and(|entry| !entry.is_resizing());
                if steady && instance.spec.resources.whole_cpus() == Some(actual.len()) {
                    settled.push((id.clone(), actual));
                }
            }
        }
        for (id, cpus) in settled {
            self.instance(&id).owns = Some(cpus);
        }
    }

    /// With no more faults and no more events, time alone must put everything right.
    pub fn come_to_rest(&mut self) {
        self.trace(|| "coming to rest".into());
        self.finish_push();
        self.connect();
        self.check();
        self.ids(|instance| instance.resize.is_some()).iter().for_each(|id| self.finish_resize(id, true));
        self.ids(|instance| instance.stage == Stage::StartHooked).iter().for_each(|id| self.advance(id));
        // One that was listed after its exit was never seen alive, so only an event can end it.
        let needs_an_event = |entry: &&Entry| {
            let seen_alive = if self.keeps_cgroups { entry.delivery.populated } else { entry.delivery.seen };
            let has_exited =
                self.instances.get(&entry.container.id).is_none_or(|instance| instance.stage == Stage::Exited);
            has_exited && !seen_alive && entry.phase == Phase::Running
        };
        let ghosts = self.ledger().unwrap().entries().filter(needs_an_event);
        for id in ghosts.map(|entry| entry.container.id.clone()).collect::<Vec<_>>() {
            self.remove(&id);
        }
        self.doubt_everyone();
        (0..8).for_each(|_| self.pass(AUDIT));

        let ledger = self.ledger().unwrap();
        let mut exclusive = CpuSet::new();
        for instance in self.running() {
            let (id, actual, asked) = (&instance.spec.id, self.runs_on(instance), &instance.spec.resources);
            let entry = ledger.get(id).unwrap_or_else(|| panic!("{id} runs and is not in the ledger"));
            let grant = self.grant_of(id);
            assert_eq!(actual, grant.clone().unwrap_or_else(|| ledger.shared()), "promise 5: the cgroup of {id}");
            let due = asked.whole_cpus().filter(|_| instance.spec.pod.qos == Some(Qos::Guaranteed)).unwrap_or(0);
            let has = grant.as_ref().map_or(0, CpuSet::len);
            let usable = grant.as_ref().map_or(0, |grant| (grant - ledger.reserved()).len());
            let excused = has < due && ledger.free().len() < due - usable && ledger.shortfall(entry).is_some();
            assert!(has == due || excused, "promises 5 and 7: {id} has {has} of {due} CPUs");
            let quota = asked.quota.filter(|_| grant.is_none() || self.policy.quota == QuotaPolicy::Keep);
            let is_limited = self.kernel.cgroups[instance.cgroup()].quota.is_some();
            assert_eq!(is_limited, quota.is_some(), "promise 5: the quota of {id}");
            exclusive |= &grant.unwrap_or_default();
        }
        assert_eq!(*ledger.exclusive(), exclusive, "promise 4: CPUs have leaked");
        let partitioned: CpuSet = self.partitions_within_reach().map(|partition| &partition.cpus).collect();
        assert_eq!(
            partitioned,
            if self.policy.partitions == Partitions::None { CpuSet::new() } else { exclusive },
            "the partitions"
        );
        // One reply takes whatever was still owed; from here on every update has to be needed.
        self.send_stop(&"nobody".into());
        if self.manager.as_ref().is_some_and(|manager| manager.ledger().stale_records() == 0) {
            self.instances.values_mut().for_each(|instance| instance.uncertain = instance.stage != Stage::Running);
        }
    }
}
