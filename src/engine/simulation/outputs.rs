//! Mounted CPU files, quiet CPUs and the deletion of refused pods: what asks for them, and what must hold.

use std::collections::BTreeMap;
use std::time::Duration;

use super::areas::{Area, Sight};
use super::pools::TRUSTED;
use super::runtime::Stage;
use super::world::World;
use crate::engine::Input;
use crate::engine::model::policy::{Interrupts, OnShortage, Policy, Workqueues};
use crate::engine::model::{Container, CpuSet, PodUid, Subject, Time};
use crate::engine::outputs::reschedule::{BackOff, Outcome, Owner, PodKind, Task};

/// Much shorter than the default, since pods in the model do not live long.
pub const RESCHEDULE_AFTER: Duration = Duration::from_secs(2);

/// The model's API server.
#[derive(Default)]
pub struct Api {
    pub task: Option<Task>,
    /// When each pod first and last asked for a container.
    creations: BTreeMap<PodUid, (Time, Time)>,
    /// When this corepin process has deleted a pod.
    pub deletions: Vec<Time>,
}

impl Api {
    pub fn note_creation(&mut self, uid: &PodUid, now: Time) {
        self.creations.entry(uid.clone()).or_insert((now, now)).1 = now;
    }
}

impl World {
    pub fn add_outputs_to(&mut self, policy: &mut Policy) {
        if self.has(Area::Rescheduling) && self.chance(80) {
            policy.on_shortage = OnShortage::Reschedule;
        }
        if self.has(Area::QuietCpus) {
            (policy.interrupts, policy.workqueues) = (self.any(), self.any());
        }
    }

    pub fn ask_for_outputs(&mut self, spec: &mut Container) {
        if self.has(Area::Mounts) && spec.pod.handler.is_empty() && self.chance(50) {
            spec.annotations.cpu_files = Some(true);
        }
        if self.has(Area::QuietCpus) && self.chance(40) {
            spec.annotations.wake_latency = Some(self.rng.u32(..50));
        }
    }

    /// A container cannot start without the source of its mount, and cannot pin a thread to a CPU that it lacks.
    pub fn check_cpu_files(&mut self, is_at_rest: bool) {
        let files = self.engine.as_ref().unwrap().mounted_files().unwrap().cpu_files;
        let mounted = self.ids(|one| one.stage != Stage::Exited && !one.spec.mounts.is_empty());
        for instance in mounted.iter().map(|id| &self.instances[id]).filter(|one| !one.was_unlisted) {
            let id = &instance.spec.id;
            let lists = files.get(id).unwrap_or_else(|| panic!("promise 6: the CPU files of {id} are gone"));
            if instance.stage != Stage::Running {
                continue;
            }
            let cpus = &self.runs_on(instance) - &self.may_borrow(instance);
            let may_lag = self.disturbed || self.is_unwritable(instance) || instance.resize.is_some();
            // A resize that fails sends no event, so for corepin it lasts until it expires.
            let may_lag = may_lag || self.ledger().unwrap().containers.get(id).is_some_and(|entry| entry.is_resizing());
            // A container that is resized out of the shared pool has no earlier grant to be shown meanwhile.
            let awaits_first_grant = self.grant_of(id).is_none() && !lists.exclusive.is_empty();
            let may_lag = may_lag || awaits_first_grant;
            assert!(may_lag || lists.exclusive.is_subset(&cpus), "{id} is on {cpus}, and reads {lists:?}");
            assert!(!is_at_rest || &lists.exclusive | &lists.shared == cpus, "{id} is on {cpus}, and reads {lists:?}");
        }
        if is_at_rest {
            assert!(files.keys().all(|id| self.was_started_in_a_live_pod(id)), "CPU files have leaked: {files:?}");
        }
        if !files.is_empty() {
            self.sights.insert(Sight::CpuFiles);
        }
    }

    fn was_started_in_a_live_pod(&self, id: &str) -> bool {
        self.pods.values().any(|pod| pod.instances.iter().any(|instance| **instance == *id))
    }

    /// The host's work avoids just the CPUs that are granted, and only a trusted pod limits their wake latency.
    pub fn check_quiet_cpus_at_rest(&mut self) {
        let target = self.engine.as_ref().unwrap().quiet_target().unwrap();
        let (mut granted, mut latencies) = (CpuSet::new(), BTreeMap::new());
        for instance in self.running() {
            let grant = self.grant_of(&instance.spec.id).unwrap_or_default();
            let is_trusted = self.has(Area::MorePools) && instance.spec.pod.namespace == TRUSTED;
            if let Some(micros) = instance.spec.annotations.wake_latency.filter(|_| is_trusted) {
                for cpu in grant.iter() {
                    latencies.insert(cpu, latencies.get(&cpu).map_or(micros, |other| micros.min(*other)));
                }
            }
            granted |= &grant;
        }
        let avoided = |is_on: bool| if is_on { granted.clone() } else { CpuSet::new() };
        assert_eq!(target.interrupts.avoid, avoided(self.policy.interrupts == Interrupts::Steer), "interrupts");
        assert_eq!(target.workqueues.avoid, avoided(self.policy.workqueues == Workqueues::Steer), "workqueues");
        assert_eq!(target.wake_latencies, latencies, "wake latencies");
        if !target.interrupts.avoid.is_empty() {
            self.sights.insert(Sight::QuietCpus);
        }
    }

    /// Only a pod that has waited, and has just been refused again, may go. At most five go in five minutes.
    pub fn take_task(&mut self, task: Task) {
        let is_on = self.engine.as_ref().unwrap().policy().on_shortage == OnShortage::Reschedule;
        assert!(is_on || self.has(Area::Claims), "{task:?}");
        if let Task::Delete { pod, .. } = &task {
            let (first, last) = self.api.creations[&pod.uid.as_str().into()];
            assert!(self.now - first >= RESCHEDULE_AFTER, "{pod} is deleted before its time");
            assert!(self.now - last <= Duration::from_secs(5), "{pod} is deleted long after its refusal");
            let recent = self.api.deletions.iter().filter(|time| self.now - **time < Duration::from_secs(300));
            assert!(recent.count() < 5, "too many pods are deleted");
            assert!(self.slot_named(pod) != Some(0), "{pod} is deleted, and nothing will replace it");
        }
        assert!(self.api.task.replace(task).is_none(), "two tasks are under way");
    }

    fn slot_named(&self, subject: &Subject) -> Option<usize> {
        self.pods.iter().find(|(_, pod)| *pod.pod.uid == subject.uid).map(|(slot, _)| *slot)
    }

    /// The pod in the first slot has no controller, and each other slot is a ReplicaSet.
    pub fn finish_task(&mut self) {
        let Some(task) = self.api.task.take() else { return };
        let (Task::LookUp(pod) | Task::Delete { pod, .. }) = &task;
        let has_started = self.instances.values().any(|one| *one.spec.pod.uid == pod.uid);
        let found = |kind| Outcome::Found(kind, BackOff::default());
        let outcome = match (self.slot_named(pod), &task) {
            _ if self.chance(10) => Outcome::Failed("the API server is down".into()),
            (None, _) => Outcome::Gone,
            (Some(0), _) => found(PodKind::Bare),
            _ if has_started => found(PodKind::Started),
            (Some(slot), Task::LookUp(_)) => {
                let (api_version, kind, name) = ("apps/v1".into(), "ReplicaSet".into(), slot.to_string());
                found(PodKind::Owned(Owner { api_version, kind, uid: name.clone(), name }))
            }
            (Some(slot), Task::Delete { .. }) => {
                self.api.deletions.push(self.now);
                self.sights.insert(Sight::PodDeleted);
                self.send(Input::TaskDone(Outcome::Deleted));
                return self.delete_pod(slot);
            }
        };
        self.send(Input::TaskDone(outcome));
    }
}
