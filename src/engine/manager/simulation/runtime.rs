//! The model runtime: a container's stages, and what an update does to it in each.

use super::kernel::Cgroup;
use super::world::World;
use crate::engine::ledger::{Change, ListedContainer, Phase};
use crate::engine::manager::{Event, Reply};
use crate::engine::model::{CgroupPath, Container, CpuSet, Id, Resources};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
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
    /// corepin was not there for its start hook.
    pub unhooked: bool,
}

impl Instance {
    pub fn cgroup(&self) -> &CgroupPath {
        self.spec.cgroup.as_ref().unwrap()
    }

    /// As the runtime reports it.
    pub fn reported(&self) -> Container {
        let Cgroup { cpus, quota, shares } = self.record.clone();
        let quota_removed = quota.is_none() && self.spec.resources.quota.is_some();
        let resources = Resources { cpus, quota, quota_removed, shares, ..self.spec.resources.clone() };
        Container { resources, ..self.spec.clone() }
    }
}

impl World {
    pub fn instance(&mut self, id: &Id) -> &mut Instance {
        self.instances.get_mut(id).unwrap()
    }

    /// `None` if corepin is away or refuses.
    pub fn hook(&mut self, name: &str, id: &str, event: Event) -> Option<Reply> {
        let manager = self.manager.as_mut().filter(|_| self.connected)?;
        self.events += 1;
        let outcome = manager.handle(self.now, event, &mut self.kernel);
        manager.replied(&mut self.kernel);
        self.trace(|| format!("  {name} {id} -> {outcome:?}"));
        outcome.ok()
    }

    pub fn apply(&mut self, updates: &[Change]) {
        self.check_updates(updates);
        for update in updates {
            let Some(instance) = self.instances.get_mut(&update.id) else { continue };
            instance.uncertain |=
                instance.stage < Stage::Running || instance.post_start_owed || instance.resize.is_some();
            if matches!(instance.stage, Stage::Hooked | Stage::Exited) {
                continue;
            }
            instance.record.apply(update);
            match self.kernel.cgroups.get_mut(instance.cgroup()) {
                Some(cgroup) if self.runtime.is_crio => cgroup.apply(update),
                // containerd writes its whole record.
                Some(cgroup) if instance.stage == Stage::Running => *cgroup = instance.record.clone(),
                _ => {}
            }
        }
    }

    pub fn create(&mut self, spec: Container, must_succeed: bool) {
        let id = spec.id.clone();
        let reply = self.hook("create", &id, Event::Create(spec.clone()));
        assert!(
            reply.is_some() || !self.connected || !must_succeed,
            "promise 6: {id} is shared or a restart, and was refused"
        );
        // Another plugin's error discards the whole reply.
        let discarded = reply.is_some() && self.chance(4);
        if discarded {
            self.doubt_everyone();
        }
        if self.connected && (reply.is_none() || discarded) {
            if !self.runtime.is_crio {
                self.send_stop(&id);
                self.hook("remove", &id, Event::Remove(id.clone()));
            }
            return;
        }
        let reply = reply.unwrap_or_default();
        assert!(reply.updates.iter().all(|update| update.id != id), "an update names the container being created");
        self.apply(&reply.updates);
        let mut record = Cgroup { cpus: CpuSet::new(), quota: spec.resources.quota, shares: spec.resources.shares };
        reply.adjustment.iter().for_each(|adjustment| record.apply(&adjustment.change));
        let record_at_creation = record.clone();
        let (stage, resize, owns) = (Stage::Hooked, None, None);
        let instance = Instance {
            spec,
            record,
            record_at_creation,
            stage,
            post_start_owed: false,
            resize,
            owns,
            uncertain: false,
            unhooked: false,
        };
        self.instances.insert(id, instance);
    }

    /// Takes a container one stage towards running.
    pub fn advance(&mut self, id: &Id) {
        let is_crio = self.runtime.is_crio;
        let instance = self.instance(id).clone();
        let make_cgroup =
            |world: &mut Self| world.kernel.cgroups.insert(instance.cgroup().clone(), instance.record.clone());
        match instance.stage {
            Stage::Hooked => {
                self.instance(id).stage = Stage::Stored;
                if is_crio {
                    make_cgroup(self);
                }
                self.hook("post-create", id, Event::PostCreate(instance.reported()));
            }
            Stage::Stored if !is_crio => {
                self.instance(id).stage = Stage::OciCreated;
                make_cgroup(self);
            }
            Stage::Stored | Stage::OciCreated => {
                self.instance(id).stage = Stage::StartHooked;
                self.instance(id).unhooked = !self.connected;
                self.hook("start", id, Event::Start(instance.reported()));
                if self.grant_of(id).is_some() {
                    // Whatever happened before, this hook has to have put it right.
                    self.disturbed = false;
                }
            }
            Stage::StartHooked => {
                let started = self.instance(id);
                (started.stage, started.post_start_owed) = (Stage::Running, true);
                self.check_start(id);
            }
            // The post-start event can come after the stop.
            Stage::Running | Stage::Exited => {
                if std::mem::take(&mut self.instance(id).post_start_owed) && !self.chance(3) {
                    self.hook("post-start", id, Event::PostStart(instance.reported()));
                }
            }
        }
    }

    /// The process is gone, or its creation failed. Nothing is sent yet.
    pub fn exit(&mut self, id: &Id) {
        if self.instance(id).stage < Stage::Running || self.instance(id).resize.is_some() {
            self.doubt_everyone();
        }
        let instance = self.instances.get_mut(id).unwrap();
        (instance.stage, instance.resize, instance.owns) = (Stage::Exited, None, None);
        if self.keeps_cgroups {
            self.kernel.deserted.insert(instance.cgroup().clone());
        } else {
            self.kernel.remove(instance.cgroup());
        }
    }

    pub fn send_stop(&mut self, id: &Id) {
        let reply = self.hook("stop", id, Event::Stop(id.clone())).unwrap_or_default();
        self.apply(&reply.updates);
    }

    pub fn begin_resize(&mut self, id: &Id, asked: Resources) {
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
        self.instance(id).resize = Some((asked, own.pop()));
    }

    /// A failed resize sends nothing.
    pub fn finish_resize(&mut self, id: &Id, succeeds: bool) {
        let confirmed = succeeds && !self.chance(5);
        if !confirmed {
            self.doubt_everyone();
        }
        let instance = self.instances.get_mut(id).unwrap();
        let Some((asked, own)) = instance.resize.take().filter(|_| succeeds) else { return };
        let cgroup = self.kernel.cgroups.get_mut(instance.cgroup()).unwrap();
        for values in [&mut instance.record, cgroup] {
            (values.shares, values.quota) = (asked.shares, asked.quota);
            own.iter().for_each(|own| values.apply(own));
        }
        if !self.runtime.is_crio {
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
    }

    pub fn synchronize(&mut self) {
        // A container that has only just exited can still be listed. CRI-O has no barrier, so one
        // that is being created can be missing; containerd makes the registration wait for it.
        if !self.runtime.is_crio {
            self.ids(|instance| instance.stage == Stage::Hooked).iter().for_each(|id| self.advance(id));
        }
        self.ids(|instance| instance.stage == Stage::StartHooked).iter().for_each(|id| self.advance(id));
        self.ids(|instance| instance.resize.is_some()).iter().for_each(|id| self.finish_resize(id, true));
        let stale = self.pick(|instance| instance.stage == Stage::Exited).filter(|_| self.chance(20));
        let listed = self.instances.values().filter(|instance| match instance.stage {
            Stage::Hooked => false,
            Stage::Exited => Some(&instance.spec.id) == stale.as_ref(),
            _ => true,
        });
        let phase = |instance: &Instance| if instance.stage < Stage::Running { Phase::Created } else { Phase::Running };
        let found = listed
            .map(|instance| ListedContainer { container: instance.reported(), phase: phase(instance), created_at: 0 })
            .collect();
        self.connected = true;
        self.manager.as_mut().unwrap().connected(self.runtime);
        self.doubt_everyone();
        let reply = self.hook("synchronize", "", Event::Synchronize(found)).unwrap();
        self.apply(&reply.updates);
        self.disturbed = false;
    }
}
