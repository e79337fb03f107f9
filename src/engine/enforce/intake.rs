//! The first half of a pass: updates what is known of each container, from the input and from what was observed.

use std::collections::BTreeMap;

use super::in_flight::LastUpdate;
use super::known::KnownValues;
use super::{Call, CgroupReading, CgroupValues, ContainerState, Enforcer, MovedBy, Pass, Presence};
use crate::engine::model::{Container, ContainerId, Kind, Notice, Phase, PodUid, Quota, Time};
use crate::engine::node::Cgroups;
use crate::engine::{Event, Input};

/// What was observed of the containers.
#[derive(Default)]
pub struct Seen {
    pub readings: BTreeMap<ContainerId, CgroupReading>,
    pub has_read_all: bool,
    /// The resizes that will not be confirmed, each with whether the runtime has applied it.
    pub unconfirmed_resizes: BTreeMap<ContainerId, bool>,
    /// The containers whose post-start event has not come in time.
    pub unconfirmed_starts: Vec<ContainerId>,
    /// The containers of pods that have just turned out to run in a sandbox.
    pub newly_sandboxed: Vec<Container>,
    /// It replaces all that was known.
    pub listed: Option<AllListed>,
    pub recheck: Recheck,
}

/// Which pod quotas and partitions to look at, even if their targets have not changed.
#[derive(Default, PartialEq)]
pub enum Recheck {
    #[default]
    Nothing,
    Pod(PodUid),
    Everything,
}

/// What a Synchronize, the cgroups and the state file show.
#[derive(Clone)]
pub struct AllListed {
    pub containers: Vec<Listed>,
    /// kubelet's quota of each pod that is without it.
    pub pod_quotas: BTreeMap<PodUid, Quota>,
}

#[derive(Clone)]
pub struct Listed {
    /// As the runtime reports it.
    pub container: Container,
    pub phase: Phase,
    pub presence: Presence,
    /// What its cgroup holds, if that is any evidence.
    pub cgroup: Option<CgroupValues>,
}

impl Enforcer {
    pub(super) fn take_in(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) {
        let Pass { now, input, seen, .. } = *pass;
        match input {
            Input::Event(event) => self.take_in_event(event, now),
            Input::Connected(quirks) => self.quirks = *quirks,
            Input::Disconnected => {
                self.call = Call::Idle { not_before: Time::ZERO };
                self.containers.values_mut().for_each(|state| state.in_flight.may_miss_resize = true);
            }
            Input::CallReturned { succeeded } => self.call_returned(*succeeded, now),
            _ => {}
        }
        if let Some(listed) = &seen.listed {
            self.replace_all(listed);
        }
        for id in &seen.unconfirmed_starts {
            // Nothing tells what became of its updates.
            if let Some(state) = self.containers.get_mut(id) {
                state.phase = Phase::Running;
                if state.in_flight.may_have_lost_update() {
                    state.forget_values();
                }
            }
        }
        for id in seen.unconfirmed_resizes.keys() {
            // Nothing tells what became of the reply to that resize.
            self.forget_updates_in_reply_to(id);
            if let Some(state) = self.containers.get_mut(id) {
                state.in_flight.is_resizing = false;
                state.forget_values();
            }
        }
        for (id, reading) in &seen.readings {
            self.take_in_reading(id, reading, now);
        }
        for container in seen.newly_sandboxed.iter().filter(|_| !pass.targets.standby) {
            self.release_from_own_cgroup(container, now, cgroups);
        }
        if let Input::Event(Event::PostStart(container) | Event::PostResize(container)) = input
            && let Some(state) = self.containers.get_mut(&container.id)
        {
            state.recheck_lost_update(&container.resources);
        }
    }

    fn take_in_event(&mut self, event: &Event, now: Time) {
        // The runtime sends one request at a time, so a new one means that it has finished with the last reply.
        self.busy_until = now;
        let Some(container) = event.container() else { return };
        let new = || {
            // A container that is first heard of in a resize is taken to be running.
            let mut state = ContainerState::new(container, event.phase().unwrap_or(Phase::Running));
            // Its creation may have expired after an update, and nothing will show whether that arrived.
            if state.moved_by == MovedBy::UpdatesOnly && state.phase > Phase::Creating {
                state.in_flight.last_update = LastUpdate::MayBeLost;
            }
            state
        };
        let state = self.containers.entry(container.id.clone()).or_insert_with(new);
        let was_being_created = state.phase == Phase::Creating;
        state.phase = state.phase.max(event.phase().unwrap_or(state.phase));
        let is_confirmation = matches!(event, Event::PostResize(_));
        if is_confirmation && !std::mem::take(&mut state.in_flight.is_resizing) {
            // The beginning of this resize was missed, or it had been given up on.
            state.record.values = KnownValues::reported(&container.resources);
        }
        if is_confirmation {
            // The resize may have put back the memory nodes of its own beginning, and they are not read.
            state.cgroup.values.mems = None;
        }
        if is_confirmation || (was_being_created && state.phase > Phase::Creating) {
            self.updates_in_reply.remove(&container.id);
        }
    }

    /// Compares one container's cgroup with its target. Whatever is wrong becomes a due write.
    pub(super) fn take_in_reading(&mut self, id: &ContainerId, reading: &CgroupReading, now: Time) {
        let runtime_is_busy = self.runtime_is_busy(now);
        let Some(state) = self.containers.get_mut(id) else { return };
        if let CgroupReading::Values(values) = reading {
            state.found_cpus(&values.cpus, &self.machine, runtime_is_busy);
            if values.quota.is_some_and(|quota| state.found_quota(quota.micros.is_none(), runtime_is_busy)) {
                let message = "its cgroup had a CFS quota again, which is removed";
                self.notices.push(Notice::about(state.subject.clone(), Kind::Repaired, message));
            }
            self.notices.extend(state.take_repair(&self.machine));
        }
        if reading.populated() == Some(true) {
            state.cgroup.saw(Presence::Populated);
        }
    }

    fn replace_all(&mut self, listed: &AllListed) {
        self.updates_in_reply.clear();
        self.containers.clear();
        self.pod_quotas.restore(&listed.pod_quotas);
        for Listed { container, phase, presence, cgroup } in &listed.containers {
            let mut state = ContainerState::new(container, *phase);
            state.cgroup.saw(*presence);
            if let Some(values) = cgroup {
                state.found_at_synchronize(&values.cpus, values.quota.map(|quota| quota.micros.is_none()));
                if values.populated == Some(true) {
                    state.cgroup.saw(Presence::Populated);
                }
            }
            self.containers.insert(container.id.clone(), state);
        }
    }

    /// The reply to this container's creation or resize may have been discarded, with the updates in it.
    pub(super) fn forget_updates_in_reply_to(&mut self, id: &ContainerId) {
        for id in self.updates_in_reply.remove(id).unwrap_or_default() {
            if let Some(state) = self.containers.get_mut(&id) {
                state.forget_values();
            }
        }
    }
}
