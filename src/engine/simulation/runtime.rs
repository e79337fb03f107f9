//! The model runtime: a container's stages, and what an update does to it in each.

use super::node::Cgroup;
use super::world::World;
use crate::engine::model::{CgroupPath, Change, Container, ContainerId, CpuSet, Phase, Resources, Time};
use crate::engine::{Event, Input, ListedContainer, Listing, Reply};

/// containerd sends the stop event before it marks the container as exited.
const STATUS_LAGS_FOR: Time = Time::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Answered, but not stored: updates to it are dropped as successes.
    Hooked,
    Stored,
    /// containerd has read the spec: updates change the record and not the cgroup.
    OciCreated,
    StartHooked,
    Running,
    Exited,
}

#[derive(Clone, Debug)]
pub struct Instance {
    /// With the resources that kubelet last got applied.
    pub spec: Container,
    pub record: Cgroup,
    pub record_at_creation: Cgroup,
    pub stage: Stage,
    pub post_start_owed: bool,
    /// The request, and corepin's update on top of it.
    pub resize: Option<(Resources, Option<Change>)>,
    /// The exclusive CPUs that it has been seen to run on, which promise 3 protects.
    pub owns: Option<CpuSet>,
    /// A fault has left corepin unable to know its state, so a needless update is forgiven.
    pub uncertain: bool,
    /// corepin was not there for its start event.
    pub unhooked: bool,
    /// It was being created while corepin registered, and the runtime did not list it.
    pub was_unlisted: bool,
    /// corepin restarted without a note that it had bound the container's memory, which anybody could have done.
    pub binding_is_lost: bool,
    /// When the runtime first showed that it had exited, by a stop event or by not listing it.
    pub exit_shown_at: Option<Time>,
    /// Since when it has used every CPU that it may run on.
    pub busy_since: Option<Time>,
}

impl Instance {
    pub fn cgroup(&self) -> &CgroupPath {
        self.spec.cgroup.as_ref().unwrap()
    }

    /// As the runtime reports it.
    pub fn reported(&self) -> Container {
        let Cgroup { cpus, mems, quota, shares } = self.record.clone();
        let quota_removed = quota.is_none() && self.spec.resources.quota.is_some();
        let resources = Resources { cpus, mems, quota, quota_removed, shares, ..self.spec.resources.clone() };
        Container { resources, ..self.spec.clone() }
    }
}

impl World {
    pub fn instance(&mut self, id: &ContainerId) -> &mut Instance {
        self.instances.get_mut(id).unwrap()
    }

    /// `None` if corepin is away or refuses.
    pub fn hook(&mut self, name: &str, id: &str, event: Event) -> Option<Reply> {
        if !self.connected {
            return None;
        }
        let outcome = self.send(Input::Event(event))?;
        self.trace(|| format!("  {name} {id} -> {outcome:?}"));
        outcome.ok()
    }

    pub fn apply(&mut self, updates: &[Change]) {
        self.check_updates(updates);
        self.apply_unchecked(updates);
    }

    pub fn apply_unchecked(&mut self, updates: &[Change]) {
        for update in updates {
            let Some(instance) = self.instances.get_mut(&update.id) else { continue };
            instance.uncertain |=
                instance.stage < Stage::Running || instance.post_start_owed || instance.resize.is_some();
            if matches!(instance.stage, Stage::Hooked | Stage::Exited) {
                continue;
            }
            instance.record.apply(update);
            match self.cgroups.files.get_mut(instance.cgroup()) {
                Some(cgroup) if self.is_crio => cgroup.apply(update),
                // containerd writes its whole record.
                Some(cgroup) if instance.stage == Stage::Running => *cgroup = instance.record.clone(),
                _ => {}
            }
        }
    }

    pub fn create(&mut self, mut spec: Container, must_succeed: bool) {
        let id = spec.id.clone();
        self.pod_changes(&spec.pod.uid);
        let room_near_device = self.room_near_device(&spec);
        if spec.restarts == 0 {
            // A first start ends the parking in its pod.
            self.expected_restarts.retain(|(uid, _), _| *uid != spec.pod.uid);
        }
        self.api.note_creation(&spec.pod.uid, self.now);
        let reply = self.hook("create", &id, Event::Create(spec.clone()));
        assert!(
            reply.is_some() || !self.connected || !must_succeed,
            "promise 6: {id} is shared or a restart, and was refused"
        );
        // Another plugin's error discards the whole reply.
        let discarded = reply.is_some() && self.chance(4);
        if discarded {
            self.doubt_everyone();
            self.disturbed = true;
        }
        if self.connected && (reply.is_none() || discarded) {
            if !self.is_crio {
                self.send_stop(&id);
                self.hook("remove", &id, Event::Remove(id.clone()));
            }
            self.expected_restarts.remove(&(spec.pod.uid, spec.name));
            return;
        }
        let reply = reply.unwrap_or_default();
        assert!(reply.updates.iter().all(|update| update.id != id), "an update names the container being created");
        self.apply(&reply.updates);
        self.check_created(&spec);
        self.check_near_device(&spec, room_near_device);
        self.check_hard_rules(&spec);
        self.check_on_claimed_node(&spec);
        spec.mounts = reply.mounts.iter().flat_map(|planned| planned.mounts.clone()).collect();

        let mut record = Cgroup { quota: spec.resources.quota, shares: spec.resources.shares, ..Cgroup::default() };
        if let Some(adjustment) = &reply.adjustment {
            record.apply(&adjustment.change);
            spec.cpus_variable = adjustment.environment.as_ref().map(|environment| environment.exclusive.clone());
            spec.noted_requester = adjustment.requester.filter(|_| self.keeps_notes);
            spec.noted_claims = adjustment.claims.clone();
        }
        self.check_bound_at_creation(&spec, &record.mems);
        let instance = Instance {
            spec,
            record_at_creation: record.clone(),
            record,
            stage: Stage::Hooked,
            post_start_owed: false,
            resize: None,
            owns: None,
            uncertain: false,
            unhooked: false,
            was_unlisted: false,
            binding_is_lost: false,
            exit_shown_at: None,
            busy_since: None,
        };
        self.instances.insert(id, instance);
    }

    /// Takes a container one stage towards running.
    pub fn advance(&mut self, id: &ContainerId) {
        let instance = self.instance(id).clone();
        let make_cgroup = |world: &mut Self| {
            world.cgroups.files.insert(instance.cgroup().clone(), instance.record.clone());
            world.prepare_cgroup(&instance.spec);
        };
        match instance.stage {
            Stage::Hooked => {
                self.instance(id).stage = Stage::Stored;
                if self.is_crio {
                    make_cgroup(self);
                }
                self.hook("post-create", id, Event::PostCreate(instance.reported()));
            }
            Stage::Stored if !self.is_crio => {
                self.instance(id).stage = Stage::OciCreated;
                make_cgroup(self);
            }
            Stage::Stored | Stage::OciCreated => {
                self.instance(id).stage = Stage::StartHooked;
                self.instance(id).unhooked = !self.connected;
                if instance.spec.restarts == 0 {
                    self.expected_restarts.retain(|(uid, _), _| *uid != instance.spec.pod.uid);
                }
                let was_pinned = self.grant_of(id).is_some();
                self.hook("start", id, Event::Start(instance.reported()));
                if was_pinned {
                    // Whatever happened before, this event has to have put it right.
                    self.disturbed = false;
                }
            }
            Stage::StartHooked => {
                let started = self.instance(id);
                started.stage = Stage::Running;
                started.post_start_owed = true;
                self.check_start(id);
            }
            // The post-start event can come after the stop.
            Stage::Running | Stage::Exited => {
                if std::mem::take(&mut self.instance(id).post_start_owed) && !self.chance(3) {
                    if instance.stage == Stage::Exited {
                        self.pod_changes(&instance.spec.pod.uid);
                    }
                    self.hook("post-start", id, Event::PostStart(instance.reported()));
                }
            }
        }
    }

    /// The process is gone, or its creation failed. Nothing is sent yet.
    pub fn exit(&mut self, id: &ContainerId) {
        if self.instance(id).stage < Stage::Running || self.instance(id).resize.is_some() {
            self.doubt_everyone();
        }
        let uid = self.instance(id).spec.pod.uid.clone();
        self.pod_changes(&uid);
        let instance = self.instances.get_mut(id).unwrap();
        if instance.stage != Stage::Exited {
            let name = (instance.spec.pod.uid.clone(), instance.spec.name.clone());
            match instance.owns.take() {
                Some(cpus) => self.expected_restarts.insert(name, (cpus, self.now)),
                None => self.expected_restarts.remove(&name),
            };
        }
        instance.stage = Stage::Exited;
        instance.resize = None;
        if self.keeps_cgroups {
            self.cgroups.emptied.insert(instance.cgroup().clone());
        } else {
            self.cgroups.remove(instance.cgroup());
        }
    }

    pub fn send_stop(&mut self, id: &ContainerId) {
        if let Some(instance) = self.instances.get_mut(id) {
            instance.exit_shown_at.get_or_insert(self.now);
        }
        let reply = self.hook("stop", id, Event::Stop(id.clone())).unwrap_or_default();
        self.apply(&reply.updates);
    }

    pub fn remove(&mut self, id: &ContainerId) {
        if let Some(instance) = self.instances.remove(id) {
            self.cgroups.remove(instance.cgroup());
        }
        self.hook("remove", id, Event::Remove(id.clone()));
    }

    pub fn begin_resize(&mut self, id: &ContainerId, asked: Resources) {
        self.trace(|| format!("  {id} wants shares {} and quota {:?}", asked.shares, asked.quota));
        let spec = Container { resources: asked.clone(), ..self.instance(id).spec.clone() };
        let room_near_device = self.room_near_device(&spec);
        self.pod_changes(&spec.pod.uid);
        let event = Event::Resize(self.instance(id).reported(), Box::new(asked.clone()));
        let reply = self.hook("resize", id, event);
        if reply.is_none() && self.connected {
            assert_ne!(asked.shares, self.instance(id).spec.resources.shares, "a memory-only resize was refused");
            return;
        }
        let (mut own, others): (Vec<_>, Vec<_>) =
            reply.unwrap_or_default().updates.into_iter().partition(|update| update.id == *id);
        assert!(own.len() <= 1, "{id} is named twice");
        self.apply(&others);
        self.check_near_device(&spec, room_near_device);
        self.instance(id).resize = Some((asked, own.pop()));
    }

    /// A failed resize sends nothing.
    pub fn finish_resize(&mut self, id: &ContainerId, succeeds: bool) {
        self.tell_systemd();
        let confirmed = succeeds && !self.chance(5);
        self.trace(|| format!("  {id} resize succeeds: {succeeds}, is confirmed: {confirmed}"));
        if !confirmed {
            self.doubt_everyone();
        }
        let instance = self.instances.get_mut(id).unwrap();
        let Some((asked, own)) = instance.resize.take().filter(|_| succeeds) else { return };
        let cgroup = self.cgroups.files.get_mut(instance.cgroup()).unwrap();
        for values in [&mut instance.record, cgroup] {
            values.shares = asked.shares;
            values.quota = asked.quota;
            if let Some(own) = &own {
                values.apply(own);
            }
        }
        if !self.is_crio {
            *cgroup = instance.record.clone();
        }
        if asked.shares != instance.spec.resources.shares || !self.connected {
            instance.owns = None;
        }
        instance.spec.resources = asked;
        if confirmed {
            let event = Event::PostResize(instance.reported());
            self.hook("post-resize", id, event);
        } else {
            self.disturbed = true;
        }
        self.resized(id);
    }

    pub fn synchronize(&mut self) {
        // A container that has only just exited can still be listed. CRI-O has no barrier, so one
        // that is being created can be missing; containerd makes the registration wait for it.
        if !self.is_crio {
            self.ids(|instance| instance.stage == Stage::Hooked).iter().for_each(|id| self.advance(id));
        }
        self.finish_starts_and_resizes();
        self.drop_pods_that_nothing_explains();
        self.forgive_contested_grants();
        self.instances.values_mut().for_each(|instance| instance.was_unlisted |= instance.stage == Stage::Hooked);
        let now = self.now;
        let may_be_listed = |one: &Instance| one.exit_shown_at.is_none_or(|shown| now - shown < STATUS_LAGS_FOR);
        let stale = self.pick(|one| one.stage == Stage::Exited && may_be_listed(one));
        // A real node always has a running container of the default handler: corepin's own.
        let has_plain_container = self.running().any(|one| one.spec.pod.handler.is_empty());
        let stale = stale.filter(|_| has_plain_container && self.chance(50));
        for (_, one) in
            self.instances.iter_mut().filter(|(id, one)| one.stage == Stage::Exited && stale.as_ref() != Some(id))
        {
            one.exit_shown_at = Some(Time::ZERO);
        }
        if let Some(id) = &stale {
            // It passes for live, and so takes its share of a pod-level grant.
            self.pod_changes(&self.instances[id].spec.pod.uid.clone());
        }
        self.trust_records_of_virtual_machines();
        let listed = self.instances.values().filter(|instance| match instance.stage {
            Stage::Hooked => false,
            Stage::Exited => Some(&instance.spec.id) == stale.as_ref(),
            _ => true,
        });
        let phase = |instance: &Instance| if instance.stage < Stage::Running { Phase::Created } else { Phase::Running };
        let listing = Listing {
            pods: self.pods.values().map(|pod| &pod.pod).chain(&self.stopped_pods).cloned().collect(),
            containers: listed
                .map(|instance| ListedContainer {
                    container: instance.reported(),
                    phase: phase(instance),
                    created_at: 0,
                })
                .collect(),
        };
        // Nothing shows whether a first start that corepin missed came before or after a sibling's exit.
        for instance in self.instances.values().filter(|one| one.spec.restarts == 0 && one.record.cpus.is_empty()) {
            self.expected_restarts.retain(|(uid, _), _| *uid != instance.spec.pod.uid);
        }
        let saved = self.engine.as_ref().unwrap().checkpoint().requesters;
        let is_saved = |spec: &Container| saved.get(&spec.pod.uid).is_some_and(|names| names.contains_key(&spec.name));
        self.note_forgotten(|instance| instance.stage == Stage::Hooked || !is_saved(&instance.spec));
        self.connected = true;
        self.send(Input::Connected(self.quirks));
        self.doubt_everyone();
        let reply = self.hook("synchronize", "", Event::Synchronize(listing)).unwrap();
        self.apply(&reply.updates);
        self.disturbed = false;
    }
}
