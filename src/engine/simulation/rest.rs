//! The promises that hold in the end: with no more faults and no more events, time alone must put everything right.

use super::areas::Area;
use super::pools::{waits_when_busy, wanted_cpus};
use super::runtime::{Instance, Stage};
use super::sandboxes::is_virtual_machine;
use super::world::{AUDIT, World};
use crate::engine::enforce::Presence;
use crate::engine::ledger::Ledger;
use crate::engine::model::policy::{Partitions, QuotaPolicy};
use crate::engine::model::{Container, ContainerId, CpuSet, Phase};
use crate::engine::report::shortfall::{Shortfall, shortfalls, stale_environment};

impl World {
    pub fn come_to_rest(&mut self) {
        self.trace(|| "coming to rest".into());
        self.finish_call();
        self.connect();
        self.check();
        self.disturbed |= !self.cgroups.unwritable.is_empty();
        self.cgroups.unwritable.clear();
        self.finish_starts_and_resizes();
        // kubelet tries a pod's resize again until it succeeds.
        for id in self.ids(|one| one.stage == Stage::Running && self.is_growing(&one.spec.pod.uid)) {
            self.resize_something(&id);
            self.finish_starts_and_resizes();
        }
        for id in self.exits_that_need_an_event() {
            self.remove(&id);
        }
        self.doubt_everyone();
        for _ in 0..8 {
            self.finish_call();
            self.pass_an_audit();
        }
        self.finish_call();
        self.verify_claims();
        self.finish_call();
        // Only a reply can move a virtual machine.
        if self.running().any(|instance| is_virtual_machine(&instance.spec)) {
            self.send_stop(&"nobody".into());
            self.pass(AUDIT);
            self.finish_call();
        }

        let ledger = self.ledger().unwrap();
        let mut exclusive = CpuSet::new();
        let mut shared_in_pods = CpuSet::new();
        for instance in self.running() {
            self.check_container_at_rest(instance, ledger);
            let grant = self.grant_of(&instance.spec.id).unwrap_or_default();
            // Containers that share their CPUs cannot be partitions.
            shared_in_pods |= &(&grant & &exclusive);
            if instance.spec.asks_to_be_mixed() || is_virtual_machine(&instance.spec) {
                shared_in_pods |= &grant;
            }
            shared_in_pods |= &(&grant - &self.in_use(&instance.spec, &grant));
            exclusive |= &grant;
        }
        assert_eq!(*ledger.containers.exclusive(), exclusive, "promise 4: CPUs have leaked");
        for park in ledger.parking.iter() {
            let pod_exists = self.pods.values().any(|pod| pod.pod.uid == park.pod_uid);
            assert!(pod_exists, "promise 4: {park:?} has outlived its pod");
        }
        self.check_pod_quotas();
        self.check_claims_at_rest();
        let partitioned: CpuSet = self.partitions_within_reach().map(|partition| &partition.cpus).collect();
        let expected =
            if self.policy.partitions == Partitions::None { CpuSet::new() } else { &exclusive - &shared_in_pods };
        assert_eq!(partitioned, expected, "the partitions");
        self.check_pause_containers_at_rest();
        self.check_fences_at_rest();
        self.check_cpu_files(true);
        self.check_quiet_cpus_at_rest();

        // One reply takes whatever was still owed; from here on every update has to be needed.
        self.send_stop(&"nobody".into());
        if self.engine.as_ref().is_some_and(|engine| engine.enforcer.stale_records(self.now) == 0) {
            self.instances.values_mut().for_each(|instance| instance.uncertain = instance.stage != Stage::Running);
        }
        self.expected_restarts.clear();
    }

    /// Where the kernel tells who waits for a CPU, a container that does not wait keeps its home, however busy it is.
    fn pass_an_audit(&mut self) {
        let homes = |world: &Self| -> Vec<Option<CpuSet>> {
            let content = world.running().filter(|instance| !waits_when_busy(instance));
            content.map(|instance| world.sharing().homes.of(&instance.spec).cloned()).collect()
        };
        let pools = |world: &Self| {
            world.ledger().map(|ledger| {
                let resizing = ledger.containers.iter().filter(|entry| entry.is_resizing());
                (ledger.containers.exclusive().clone(), ledger.containers.count(), resizing.count())
            })
        };
        let anyone_waits = self.running().any(|instance| instance.busy_since.is_some() && waits_when_busy(instance));
        let (homes_before, pools_before) = (homes(self), pools(self));
        self.pass(AUDIT);
        if self.has(Area::Pressure) && !anyone_waits && pools(self) == pools_before {
            assert_eq!(homes(self), homes_before, "a container that does not wait has been moved");
        }
    }

    /// A container that was listed after its exit was never seen alive, so only an event can end it.
    fn exits_that_need_an_event(&self) -> Vec<ContainerId> {
        let engine = self.engine.as_ref().unwrap();
        let alive = if self.keeps_cgroups { Presence::Populated } else { Presence::Seen };
        let running = engine.decider.ledger.containers.iter().filter(|entry| entry.phase >= Phase::Starting);
        let mut ids: Vec<ContainerId> = running.map(|entry| entry.container.id.clone()).collect();
        ids.retain(|id| {
            let has_exited = self.instances.get(id).is_none_or(|instance| instance.stage == Stage::Exited);
            has_exited && engine.enforcer.presence(id) < alive
        });
        ids
    }

    /// The free CPUs, as far as they are on the NUMA node of the pod's claim.
    fn free_for(&self, spec: &Container) -> CpuSet {
        let ledger = self.ledger().unwrap();
        let on_node = self.machine.cpus_of(&ledger.claims.nodes_of_pod(&spec.pod.uid)).non_empty();
        &ledger.allocator().free() & &on_node.unwrap_or_else(|| self.online())
    }

    fn cpus_due(&self, instance: &Instance) -> usize {
        let spec = &instance.spec;
        let Some(millis) = self.pod_level_request(spec) else {
            return wanted_cpus(spec).unwrap_or(0);
        };
        let in_pod = self.running().filter(|other| other.spec.pod.uid == spec.pod.uid);
        let with_own_request = in_pod.filter(|other| self.pod_level_request(&other.spec).is_none());
        let held: usize =
            with_own_request.filter_map(|other| self.grant_of(&other.spec.id)).map(|cpus| cpus.len()).sum();
        millis as usize / 1000 - held
    }

    fn check_container_at_rest(&self, instance: &Instance, ledger: &Ledger) {
        let (id, asked) = (&instance.spec.id, &instance.spec.resources);
        let entry = ledger.containers.get(id).unwrap_or_else(|| panic!("{id} runs and is not in the ledger"));
        let grant = self.grant_of(id);
        self.check_cpus_at_rest(instance, ledger);
        self.check_memory_at_rest(instance);

        let due = self.cpus_due(instance);
        let has = grant.as_ref().map_or(0, CpuSet::len);
        let usable = grant.as_ref().map_or(0, |grant| (grant - ledger.pools.reserved()).len());
        let shortfalls = shortfalls(ledger, entry);
        let may_lack_room = || !self.places_anywhere() || self.free_for(&instance.spec).len() < due - usable;
        let is_excused = has < due && may_lack_room() && !shortfalls.is_empty();
        let limit_is_lost = self.pods.values().any(|pod| pod.pod.uid == instance.spec.pod.uid && pod.limit_is_lost);
        let is_excused = is_excused || (has < due && limit_is_lost);
        let is_excused = is_excused || (has < due && self.is_growing(&instance.spec.pod.uid));
        // A binding that corepin takes for somebody else's keeps it on those nodes.
        let is_bound = instance.binding_is_lost && !instance.record.mems.is_empty();
        let is_excused = is_excused || (has < due && is_bound && !shortfalls.is_empty());
        let was_resized = self.pods[&self.slot_of(id)].was_resized;
        let is_excused = is_excused || (has == 0 && was_resized && is_virtual_machine(&instance.spec));
        assert!(has == due || is_excused, "promises 5 and 7: {id} has {has} of {due} CPUs");

        let keeps_quota = self.policy.quota == QuotaPolicy::Keep || is_virtual_machine(&instance.spec);
        // A pod-level grant grows with the first of its containers. The others keep their limit until their turn.
        let exceeds_its_limit = asked.limit().is_some_and(|limit| limit.whole_cpus() < has);
        let keeps_quota = keeps_quota || (exceeds_its_limit && self.is_growing(&instance.spec.pod.uid));
        let quota = asked.quota.filter(|_| grant.is_none() || keeps_quota);
        let found = self.cgroups.files[instance.cgroup()].quota;
        let is_its_request = limit_is_lost && quota.is_some() && found == Some(asked.request().0 * 100);
        assert!(found == quota || is_its_request, "promise 5: the quota of {id} is {found:?}, not {quota:?}");

        let Some(grant) = grant else { return };
        let near = &self.cpus_near_device(&instance.spec) & &self.online();
        let would_fit = (&near - ledger.pools.reserved()).len() >= grant.len();
        let is_away = !near.intersects(&grant) || (would_fit && !grant.is_subset(&near));
        let is_away =
            is_away && !near.is_empty() && self.machine.nodes.len() > 1 && self.policy.placement.follow_devices;
        let is_said_to_be_away = shortfalls.iter().any(|one| matches!(one, Shortfall::AwayFromDevices { .. }));
        assert_eq!(is_said_to_be_away, is_away, "promise 7: whether {id} is away from its device");
        let is_stale = instance.spec.cpus_variable != Some(self.in_use(&instance.spec, &grant));
        assert_eq!(stale_environment(ledger, entry).is_some(), is_stale, "promise 7: COREPIN_CPUS of {id}");
    }

    pub fn check_pod_quotas(&self) {
        for pod in self.pods.values().filter(|pod| !self.outdated_pods.contains(&pod.pod.uid)) {
            let uid = &pod.pod.uid;
            let members: Vec<&Instance> = self.running().filter(|instance| instance.spec.pod.uid == *uid).collect();
            let has_pinned =
                members.iter().any(|one| self.grant_of(&one.spec.id).is_some() && !is_virtual_machine(&one.spec));
            let quota = self.cgroups.files[pod.cgroup()].quota;
            // A shared container whose limit is the pod's is kept within that only by the pod's quota.
            let needs_quota =
                pod.pod_level.is_some() && members.iter().any(|instance| self.grant_of(&instance.spec.id).is_none());
            if needs_quota && has_pinned {
                let pinned: CpuSet =
                    members.iter().filter_map(|one| self.grant_of(&one.spec.id)).collect::<Vec<_>>().iter().collect();
                let shared = members.iter().filter(|one| self.grant_of(&one.spec.id).is_none());
                let could_use =
                    pinned.len() as u64 * 100_000 + shared.filter_map(|one| one.spec.resources.quota).sum::<u64>();
                assert!(quota.is_some() || could_use <= pod.quota, "promise 8: {uid} can exceed its limit");
            } else if has_pinned && self.policy.quota == QuotaPolicy::Remove {
                // A quota that was worked out from the weight can be a little too low to cover a tiny sidecar.
                let is_estimate = pod.quota_is_lost
                    && quota.is_some_and(|quota| (1..=2600).contains(&(pod.quota.saturating_sub(quota))));
                assert_eq!(quota.filter(|_| !is_estimate), None, "the quota of {uid} throttles a pinned container");
            } else if pod.quota_is_lost && !members.is_empty() && pod.quota > 0 {
                // On cgroup v2 a weight stands for any of some 26 thousandths of a CPU.
                let is_close = quota.is_some_and(|quota| quota.abs_diff(pod.quota) <= 2600);
                assert!(is_close, "promise 8: the quota of {uid} is {quota:?}, and was {}", pod.quota);
            } else if !members.is_empty() && pod.quota > 0 {
                assert_eq!(quota, Some(pod.quota), "the quota of {uid} is not kubelet's");
            }
        }
    }
}
