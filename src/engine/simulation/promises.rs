//! The promises that hold at every moment, checked on the model's cgroups.

use std::collections::BTreeSet;
use std::time::Duration;

use super::areas::Area;
use super::node::{Cgroup, ModelDevices};
use super::pools::{shows_grant, wanted_cpus};
use super::runtime::{Instance, Stage};
use super::sandboxes::is_virtual_machine;
use super::world::World;
use crate::engine::Devices;
use crate::engine::enforce::Presence;
use crate::engine::ledger::{Entry, Ledger};
use crate::engine::model::policy::QuotaPolicy;
use crate::engine::model::{Change, Container, ContainerId, CpuSet, Kind, Notice, Partition, PodUid, Qos, TroubleKind};
use crate::engine::sharing::{Sharing, shared_pool};
use crate::engine::targets::{removes_quota, target};

/// A little less than the time for which CPUs stay parked.
const SURELY_PARKED_FOR: Duration = Duration::from_secs(590);

impl World {
    pub fn ledger(&self) -> Option<&Ledger> {
        self.engine.as_ref().filter(|_| self.connected).map(|engine| &engine.decider.ledger)
    }

    pub fn sharing(&self) -> &Sharing {
        &self.engine.as_ref().unwrap().decider.sharing
    }

    pub fn grant_of(&self, id: &ContainerId) -> Option<CpuSet> {
        let containers = &self.ledger()?.containers;
        Some(containers.confirmed_grant(containers.get(id)?)?.cpus.clone())
    }

    pub fn runs_on(&self, instance: &Instance) -> CpuSet {
        self.effective_cpus(instance.workload_cgroup())
    }

    pub fn running(&self) -> impl Iterator<Item = &Instance> {
        self.instances.values().filter(|instance| instance.stage == Stage::Running)
    }

    pub fn is_unwritable(&self, instance: &Instance) -> bool {
        self.cgroups.unwritable.contains(instance.cgroup()) || is_virtual_machine(&instance.spec)
    }

    /// Only a container tells corepin where the pods' cgroups are, and with them an earlier run's partitions.
    pub fn partitions_within_reach(&self) -> impl Iterator<Item = &Partition> {
        let knows_where = self.engine.as_ref().is_some_and(|engine| engine.pods_root.is_some());
        self.cgroups.partitions.iter().filter(move |_| knows_where)
    }

    /// Whether both are on their pod's pod-level grant, which is the only way to have the same exclusive CPUs.
    fn share_a_grant(&self, one: &Container, other: &Container) -> bool {
        one.pod.uid == other.pod.uid && [one, other].iter().all(|spec| self.pod_level_request(spec).is_some())
    }

    /// The running containers that must stay off the grant of `spec`.
    fn neighbours(&self, spec: &Container) -> impl Iterator<Item = &Instance> {
        self.running().filter(|other| other.spec.id != spec.id && !self.share_a_grant(spec, &other.spec))
    }

    /// A container whose cgroup cannot be written has to wait for a reply, so `check_created` is its check.
    fn assert_alone(&self, id: &ContainerId, cpus: &CpuSet) {
        for other in self.neighbours(&self.instances[id].spec).filter(|other| !self.is_unwritable(other)) {
            let theirs = &self.runs_on(other) - &self.may_borrow(other);
            assert!(!theirs.intersects(cpus), "promise 1: {} runs on {theirs}, and {id} has {cpus}", other.spec.id);
        }
    }

    /// The reply to a creation has been applied, so the neighbours have left, whether or not corepin can write.
    pub fn check_created(&self, spec: &Container) {
        let id = &spec.id;
        let Some(grant) = self.grant_of(id).filter(|_| !self.disturbed) else { return };
        for other in
            self.neighbours(spec).filter(|other| !(self.is_unwritable(other) && self.is_in_call(&other.spec.id)))
        {
            // systemd can apply a resize before the runtime has reported it. The start event makes up for that.
            if other.resize.is_some() && self.has(Area::Systemd) {
                continue;
            }
            // An update that a virtual machine lost during its start cannot be seen to be lost.
            if is_virtual_machine(&other.spec) && other.uncertain {
                continue;
            }
            // Only an update can move this one, and none may name it while its resize is in flight.
            let entry = self.ledger().and_then(|ledger| ledger.containers.get(&other.spec.id));
            if self.is_unwritable(other) && entry.is_some_and(Entry::is_resizing) {
                continue;
            }
            let theirs = self.runs_on(other);
            assert!(!theirs.intersects(&grant), "{} is still on {theirs} when {id} is created", other.spec.id);
        }
    }

    /// A workload's first instruction.
    pub fn check_start(&mut self, id: &ContainerId) {
        let Some(grant) = self.grant_of(id).filter(|_| !self.disturbed && !self.instances[id].unhooked) else { return };
        let instance = &self.instances[id];
        let cpus = self.runs_on(instance);
        // A start event has no reply that could move a virtual machine which was granted CPUs after its creation.
        let was_moved = instance.spec.cpus_variable.as_ref() != Some(&grant) || instance.uncertain;
        if is_virtual_machine(&instance.spec) && was_moved {
            return;
        }
        assert!(
            shows_grant(&instance.spec, &cpus, &grant, self.one_thread()),
            "promise 1: {id} starts on {cpus}, and has {grant}"
        );
        self.assert_alone(id, &grant);
        self.check_fences_around(&grant, instance.spec.pod.qos);
        self.pinned_starts += 1;
    }

    pub fn cpus_near_device(&self, spec: &Container) -> CpuSet {
        self.machine.cpus_of(&ModelDevices.locate(&spec.devices).nodes)
    }

    /// Before a creation or a resize: whether the container has no CPUs to stay on, and fits beside its device.
    pub fn room_near_device(&self, spec: &Container) -> bool {
        let (Some(ledger), Some(count)) = (self.ledger(), wanted_cpus(spec)) else { return false };
        let in_same_pod = |entry: &&Entry| entry.container.pod.uid == spec.pod.uid;
        let pod_has_cpus =
            ledger.containers.iter().filter(in_same_pod).any(|entry| !ledger.containers.held(entry).is_empty())
                || ledger.parking.iter().any(|park| park.pod_uid == spec.pod.uid);
        let room = &(&ledger.allocator().free() - &ledger.allocator().parked()) & &self.cpus_near_device(spec);
        // Containers that were refused earlier go first.
        !pod_has_cpus
            && !self.instances.get(&spec.id).is_some_and(|one| one.binding_is_lost && !one.record.mems.is_empty())
            && ledger.claims.of_pod(&spec.pod.uid).next().is_none()
            && self.places_anywhere()
            && ledger.queue.iter().next().is_none()
            && room.len() >= self.pod_level_request(spec).map_or(count, |millis| millis as usize / 1000)
    }

    pub fn check_near_device(&self, spec: &Container, had_room: bool) {
        let grant = self.ledger().and_then(|ledger| ledger.containers.grant(ledger.containers.get(&spec.id)?));
        if let Some(grant) = grant.filter(|_| had_room) {
            let near = self.cpus_near_device(spec);
            assert!(
                grant.cpus.is_subset(&near),
                "promise 2: {} got {}, and its device is by {near}",
                spec.id,
                grant.cpus
            );
        }
    }

    pub fn check_updates(&self, updates: &[Change]) {
        let mut named = BTreeSet::new();
        for update in updates {
            assert!(named.insert(&update.id), "{} is named twice", update.id);
            self.check_update_keeps_devices(update);
            assert!(
                update.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty() && cpus.is_subset(&self.online())),
                "promise 6: {update:?}"
            );
            let Some(instance) = self.instances.get(&update.id) else { continue };
            let names_a_loan = update.cpus.as_ref().is_some_and(|cpus| cpus.intersects(&self.may_borrow(instance)));
            assert!(!names_a_loan, "the runtime is told of a loan in {update:?}");
            let was_never_pinned = instance.spec.pod.qos != Some(Qos::Guaranteed);
            assert!(update.quota.is_none() || !was_never_pinned, "the quota in {update:?} is not corepin's to send");
            let is_certain = !instance.uncertain && !self.is_unwritable(instance);
            if instance.stage != Stage::Running || instance.resize.is_some() || !is_certain {
                continue;
            }
            let changes = |values: &Cgroup| {
                let mut after = values.clone();
                after.apply(update);
                after != *values
            };
            // A call that is in flight was sent first, and this update may have to undo it.
            let mut after_call = instance.record.clone();
            self.updates_in_call(&update.id).for_each(|earlier| after_call.apply(earlier));
            assert!(
                [&instance.record, &after_call, &self.cgroups.files[instance.cgroup()]].into_iter().any(changes),
                "promise 6: {update:?} changes nothing"
            );
        }
    }

    /// What the container should run on, if it is running and nothing is being done to it.
    fn steady_target(&self, instance: &Instance) -> Option<CpuSet> {
        let ledger = self.ledger()?;
        let entry = ledger
            .containers
            .get(&instance.spec.id)
            .filter(|entry| !entry.is_resizing() && instance.resize.is_none())?;
        (instance.stage == Stage::Running).then(|| target(ledger, self.sharing(), entry, &shared_pool(ledger)).cpus)
    }

    pub fn unwritable_targets(&self) -> Vec<CpuSet> {
        let Some(ledger) = self.ledger() else { return Vec::new() };
        let entries =
            self.running().filter(|one| self.is_unwritable(one)).filter_map(|one| ledger.containers.get(&one.spec.id));
        entries.map(|entry| target(ledger, self.sharing(), entry, &shared_pool(ledger)).cpus).collect()
    }

    /// A repair is reported only when it has happened. The same input can then change the target again.
    pub fn check_notice(&self, notice: &Notice, earlier_targets: &[CpuSet]) {
        let Some(subject) = notice.subject.as_ref().filter(|_| notice.kind == Kind::Repaired) else { return };
        let Some(ledger) = self.ledger() else { return };
        let is_subject = |one: &&Instance| *one.spec.pod.uid == subject.uid && one.spec.name == subject.container;
        for instance in self.running().filter(is_subject).filter(|instance| self.is_unwritable(instance)) {
            let Some(target) = self.steady_target(instance) else { continue };
            let Cgroup { cpus, quota, .. } = &self.cgroups.files[instance.cgroup()];
            let has_target =
                cpus.is_empty() || earlier_targets.contains(cpus) || cpus - &self.may_borrow(instance) == target;
            let entry = ledger.containers.get(&instance.spec.id).unwrap();
            let is_about_quota = quota.is_some() && removes_quota(ledger, entry);
            assert!(has_target || is_about_quota, "promise 7: {} was not repaired", instance.spec.id);
        }
    }

    /// An audit puts every cgroup right, or reports that it cannot.
    pub fn check_audit(&self) {
        let troubles = self.engine.as_ref().unwrap().troubles(&self.cgroups);
        let is_reported = troubles.iter().any(|trouble| trouble.kind == TroubleKind::CgroupsUnavailable);
        for instance in self.running().filter(|instance| self.is_unwritable(instance) && !instance.post_start_owed) {
            let is_wrong = self
                .steady_target(instance)
                .is_some_and(|target| target != &self.runs_on(instance) - &self.may_borrow(instance));
            // It waits for the next reply, as the manual says.
            let is_wrong = is_wrong && !is_virtual_machine(&instance.spec);
            assert!(!is_wrong || is_reported, "promise 7: {} cannot be moved, and nobody says so", instance.spec.id);
        }
    }

    /// A container that was being created can start on outdated CPUs while corepin is down. Unless the
    /// state file says whose they have become, nothing tells the two containers apart.
    pub fn forgive_contested_grants(&mut self) {
        let late = self.instances.values().filter(|other| other.stage != Stage::Exited && other.owns.is_none());
        let late: Vec<(CpuSet, bool)> = late
            .map(|other| {
                let cpus = self.cgroups.files.get(other.cgroup()).unwrap_or(&other.record).cpus.clone();
                let looks_pinned =
                    other.spec.resources.whole_cpus() == Some(cpus.len()) || other.spec.asks_to_be_mixed();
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
            // Nothing need show which of a mixed container's CPUs are its own, unless they are its first.
            let is_untold =
                |cpus: &CpuSet| instance.spec.asks_to_be_mixed() && instance.spec.cpus_variable.as_ref() != Some(cpus);
            let has_lost_limit = instance.spec.noted_requester.is_none()
                && instance.spec.resources.limit() > Some(instance.spec.resources.request());
            instance.owns.take_if(|cpus| (contested(cpus) || is_untold(cpus) || has_lost_limit) && saved != Some(cpus));
        }
    }

    /// A restart gets the CPUs of its last instance, unless its own pod or the reservation needed them meanwhile.
    fn check_restarts(&mut self) {
        let mut expected = std::mem::take(&mut self.expected_restarts);
        expected.retain(|(uid, name), (cpus, since)| {
            if self.now - *since >= SURELY_PARKED_FOR || cpus.intersects(&self.offline) {
                return false;
            }
            let Some(engine) = &self.engine else {
                // While corepin is down, only the state file knows.
                let is_this_one = |park: &&crate::engine::ledger::Park| park.pod_uid == *uid && park.container == *name;
                return self.saved.parks.iter().filter(is_this_one).any(|park| park.cpus == *cpus);
            };
            let ledger = &engine.decider.ledger;
            let is_same = |container: &Container| container.pod.uid == *uid && container.name == *name;
            let restart = self.instances.values().find(|one| is_same(&one.spec) && one.stage != Stage::Exited);
            if restart.is_some_and(|restart| wanted_cpus(&restart.spec) != Some(cpus.len())) {
                return false;
            }
            if cpus.intersects(ledger.pools.reserved()) {
                return false;
            }
            // An instance that is listed after its exit, and whose cgroup corepin never saw, passes for a live one.
            let passes_for_live = |entry: &Entry| {
                engine.enforcer.presence(&entry.container.id) == Presence::NotSeen
                    && self.instances.get(&entry.container.id).is_some_and(|one| one.stage == Stage::Exited)
            };
            if ledger.containers.iter().any(|entry| is_same(&entry.container) && passes_for_live(entry)) {
                return false;
            }
            let is_taken = ledger
                .containers
                .iter()
                .any(|entry| !is_same(&entry.container) && ledger.containers.held(entry).intersects(cpus));
            let is_taken_by_another_pod = ledger
                .containers
                .iter()
                .any(|entry| entry.container.pod.uid != *uid && ledger.containers.held(entry).intersects(cpus));
            assert!(
                !is_taken_by_another_pod,
                "promise 3: another pod has been granted the parked CPUs {cpus} of {uid}"
            );
            if is_taken {
                return false;
            }
            let Some(restart) = restart else { return true };
            if !self.connected || ledger.containers.get(&restart.spec.id).is_none() {
                return true;
            }
            let id = &restart.spec.id;
            assert_eq!(self.grant_of(id).as_ref(), Some(&*cpus), "{id} did not get the CPUs of its last instance");
            false
        });
        self.expected_restarts = expected;
    }

    /// A pod-level grant changes when another container of its pod comes, goes or is resized, and at no other time.
    pub fn pod_changes(&mut self, uid: &PodUid) {
        let is_pod_level = |one: &Instance| one.spec.pod.uid == *uid && self.pod_level_request(&one.spec).is_some();
        for id in self.ids(is_pod_level) {
            self.instance(&id).owns = None;
        }
    }

    /// Whether the pod holds all that it requested, and corepin knows just the containers that it has.
    fn pod_is_steady(&self, uid: &PodUid, millis: u64, ledger: &Ledger) -> bool {
        let mut cpus = CpuSet::new();
        for entry in ledger.containers.iter().filter(|entry| entry.container.pod.uid == *uid) {
            let runs = self.instances.get(&entry.container.id).is_some_and(|one| one.stage == Stage::Running);
            if !runs || entry.is_resizing() || entry.is_waiting() {
                return false;
            }
            cpus |= &ledger.containers.held(entry);
        }
        let mut live = self.instances.values().filter(|one| one.spec.pod.uid == *uid && one.stage != Stage::Exited);
        let is_intact = !cpus.intersects(ledger.pools.reserved()) || self.policy.reserved.cpus.is_none();
        live.all(|one| ledger.containers.get(&one.spec.id).is_some()) && cpus.len() as u64 * 1000 == millis && is_intact
    }

    /// After every step.
    pub fn check(&mut self) {
        // Promise 3 lets a grant go only when one of its CPUs does.
        let reserved = match &self.engine {
            Some(engine) if self.policy.reserved.count.is_some() || !self.offline.is_empty() => {
                engine.decider.ledger.pools.reserved().clone()
            }
            _ => self.policy.reserved.cpus.clone().unwrap_or_default(),
        };
        let lost = &self.offline | &reserved;
        for id in self.ids(|one| one.owns.as_ref().is_some_and(|cpus| cpus.intersects(&lost))) {
            let uid = self.instance(&id).spec.pod.uid.clone();
            self.instance(&id).owns = None;
            self.pod_changes(&uid);
        }
        self.check_restarts();
        let Some(ledger) = self.ledger() else { return self.forgive_contested_grants() };
        let mut held = CpuSet::new();
        for entry in ledger.containers.iter() {
            for other in ledger.containers.iter().filter(|other| other.container.id < entry.container.id) {
                let is_deleted = self.pods.values().all(|pod| pod.pod.uid != entry.container.pod.uid);
                // One that is listed after its exit runs nowhere, and its cgroup cannot show whose request it had.
                let has_exited =
                    |one: &&Entry| self.instances.get(&one.container.id).is_some_and(|it| it.stage == Stage::Exited);
                let is_beside_exited =
                    entry.container.pod.uid == other.container.pod.uid && [entry, other].iter().any(has_exited);
                let may_share =
                    is_deleted || is_beside_exited || self.share_a_grant(&entry.container, &other.container);
                let (id, other_id, both) = (
                    &entry.container.id,
                    &other.container.id,
                    &ledger.containers.held(entry) & &ledger.containers.held(other),
                );
                assert!(may_share || both.is_empty(), "promise 1: {id} and {other_id} both hold {both}");
            }
            held |= &ledger.containers.held(entry);
        }
        for (pod, millis) in self.pods.values().filter_map(|pod| Some((&pod.pod, pod.pod_level?))) {
            let in_pod = ledger.containers.iter().filter(|entry| entry.container.pod.uid == pod.uid);
            let cpus: CpuSet =
                in_pod.filter_map(|entry| ledger.containers.grant(entry)).map(|grant| &grant.cpus).collect();
            assert!(cpus.len() as u64 * 1000 <= millis, "promise 8: {} requested {millis}m, and holds {cpus}", pod.uid);
        }
        assert_eq!(*ledger.containers.exclusive(), held);
        assert!(
            !shared_pool(ledger).is_empty() && !shared_pool(ledger).intersects(&held),
            "the shared pool is {:?}",
            shared_pool(ledger)
        );
        for partition in self.partitions_within_reach() {
            let holder =
                ledger.containers.iter().find(|entry| entry.container.cgroup.as_ref() == Some(&partition.cgroup));
            assert!(
                holder.is_some_and(|holder| partition.cpus.is_subset(&ledger.containers.held(holder))),
                "{partition:?} holds what is not its own"
            );
        }

        let mut settled = Vec::new();
        for instance in self.running() {
            let (id, actual) = (&instance.spec.id, self.runs_on(instance));
            let grant = self.grant_of(id);
            let is_resizing = ledger.containers.get(id).is_some_and(|entry| entry.is_resizing());
            if let Some(owned) = &instance.owns {
                assert_eq!(grant.as_ref(), Some(owned), "promise 3: the grant of {id} moved");
                let is_excused = self.disturbed || is_resizing || self.is_unwritable(instance);
                assert!(
                    is_excused || shows_grant(&instance.spec, &actual, owned, self.one_thread()),
                    "promise 3: {id} was moved from {owned} to {actual}"
                );
            }
            if let Some(grant) =
                grant.filter(|grant| shows_grant(&instance.spec, &actual, grant, self.one_thread()) && !self.disturbed)
            {
                self.assert_alone(id, &grant);
                let is_complete = match self.pod_level_request(&instance.spec) {
                    Some(millis) => self.pod_is_steady(&instance.spec.pod.uid, millis, ledger),
                    None => wanted_cpus(&instance.spec) == Some(grant.len()),
                };
                if is_complete && !is_resizing {
                    settled.push((id.clone(), grant));
                }
            }
        }
        self.check_shared_pool_has_no_isolcpus(ledger, &shared_pool(ledger));
        if self.has(Area::Mounts) {
            self.check_cpu_files(false);
        }
        self.check_loans();
        self.note_features();
        for (id, cpus) in settled {
            self.instance(&id).owns = Some(cpus);
        }
    }
}
