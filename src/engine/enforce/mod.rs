//! Closes the gap between each container's `Target` and what its cgroup and the runtime hold.
//!
//! There are two ways to change a running container. An *update* asks the runtime to do it; it travels in the reply
//! to an NRI event. A *write* changes the cgroup directly, and leaves the runtime's *record* of the container behind.
//!
//! Enforcement never asks whether a container is pinned, or why it has its target.

mod container;
mod deliver;
mod known;
mod loans;
mod partitions;
mod pause;
mod pod_quotas;
mod reach;
mod read;
mod sandboxes;
mod untracked;

use std::collections::BTreeMap;

pub use container::Presence;
use container::Tracked;
pub use deliver::{Actions, Method, Pass, Recheck, ReplyKind};
use partitions::Partitions;
use pause::PauseContainers;
use pod_quotas::PodQuotas;
use reach::Reach;
pub use reach::workload_cgroup;
pub use read::{CgroupValues, Exit};
pub use untracked::confine_untracked;

use super::model::{Change, Container, CpuSet, Id, Kind, Notice, Phase, Quirks, Quota, Resources, Time};
use super::node::Cgroups;

pub struct Enforcer {
    quirks: Quirks,
    machine: CpuSet,
    containers: BTreeMap<Id, Tracked>,
    /// For each creation or resize in progress, the containers whose updates were in the reply to it.
    /// If it fails, the runtime has discarded them.
    carried: BTreeMap<Id, Vec<Id>>,
    /// Until then the runtime may still be applying the updates of the last reply.
    busy_until: Time,
    call: Call,
    pod_quotas: PodQuotas,
    pause_containers: PauseContainers,
    partitions: Partitions,
    /// The last container arrived with a cpuset, which an earlier plugin or kubelet must have set.
    has_rival: bool,
    notices: Vec<Notice>,
}

/// The UpdateContainers call, which sends updates outside a reply. One is in flight at a time.
enum Call {
    Idle { not_before: Time },
    InFlight(Vec<Change>),
}

impl Enforcer {
    /// `had_partitions` says that an earlier process may have left some.
    pub fn new(machine: CpuSet, had_partitions: bool) -> Self {
        Self {
            quirks: Quirks::CONTAINERD,
            machine,
            containers: BTreeMap::new(),
            carried: BTreeMap::new(),
            busy_until: Time::ZERO,
            call: Call::Idle { not_before: Time::ZERO },
            pod_quotas: PodQuotas::default(),
            pause_containers: PauseContainers::default(),
            partitions: Partitions::new(had_partitions),
            has_rival: false,
            notices: Vec::new(),
        }
    }

    pub fn quirks(&self) -> Quirks {
        self.quirks
    }

    pub fn connected(&mut self, quirks: Quirks) {
        self.quirks = quirks;
    }

    pub fn disconnected(&mut self) {
        self.call = Call::Idle { not_before: Time::ZERO };
        self.containers.values_mut().for_each(Tracked::disconnected);
    }

    /// The runtime sends one request at a time, so a new one means that it has finished with the last reply.
    pub fn request_arrived(&mut self, now: Time) {
        self.busy_until = now;
    }

    pub fn runtime_is_busy(&self, now: Time) -> bool {
        now < self.busy_until || matches!(self.call, Call::InFlight(_))
    }

    /// An event has named the container, which has reached `phase`.
    pub fn advance(&mut self, container: &Container, phase: Phase) {
        let id = &container.id;
        let tracked = self.containers.entry(id.clone()).or_insert_with(|| Tracked::new(container, phase));
        let was_being_created = tracked.phase() == Phase::Creating;
        tracked.advance(phase);
        if was_being_created && phase > Phase::Creating {
            self.carried.remove(id);
        }
    }

    /// The runtime says that a resize is done. Call this before reading the cgroup.
    pub fn resize_confirmed(&mut self, id: &str, reported: &Resources) {
        self.carried.remove(id);
        if let Some(container) = self.containers.get_mut(id)
            && !container.end_resize()
        {
            // Its beginning was missed, or it had been given up on.
            container.set_record(reported);
        }
    }

    /// After a post-start or post-update event, with the runtime's record. Call this after reading the cgroup.
    pub fn settle_doubt(&mut self, id: &str, reported: &Resources) {
        if let Some(container) = self.containers.get_mut(id) {
            container.settle_doubt(reported);
        }
    }

    /// The container's post-start event has not come, so nothing tells what became of its updates.
    pub fn start_unconfirmed(&mut self, id: &str) {
        if let Some(container) = self.containers.get_mut(id) {
            container.advance(Phase::Running);
            if container.is_in_doubt() {
                container.forget_values();
            }
        }
    }

    /// The confirmation of a resize has not come, so nothing tells what became of the reply to it.
    pub fn resize_unconfirmed(&mut self, id: &str) {
        self.forget_carried_by(id);
        if let Some(container) = self.containers.get_mut(id) {
            container.end_resize();
            container.forget_values();
        }
    }

    fn forget_carried_by(&mut self, id: &str) {
        for id in self.carried.remove(id).unwrap_or_default() {
            if let Some(container) = self.containers.get_mut(&id) {
                container.forget_values();
            }
        }
    }

    pub fn presence(&self, id: &str) -> Presence {
        self.containers.get(id).map_or(Presence::NotSeen, Tracked::presence)
    }

    /// How many containers have a record in the runtime that lags behind their target.
    pub fn stale_records(&self, now: Time) -> usize {
        self.containers.values().filter(|container| container.due_update(&self.machine, now).is_some()).count()
    }

    /// How many containers are not at their target yet, and can only get there by an update.
    pub fn waiting_for_runtime(&self, now: Time) -> usize {
        let waits =
            |container: &&Tracked| container.needs_runtime() && container.due_update(&self.machine, now).is_some();
        self.containers.values().filter(waits).count()
    }

    pub fn pause_container_has_exited(&self, uid: &str, cgroups: &dyn Cgroups) -> bool {
        self.pause_containers.seen(uid).is_some_and(|cgroup| !cgroups.exists(cgroup))
    }

    pub fn may_have_partitions(&self) -> bool {
        self.partitions.may_exist()
    }

    /// The pods whose quota is removed, each with the quota that kubelet gave it.
    pub fn removed_pod_quotas(&self) -> BTreeMap<Id, Quota> {
        self.pod_quotas.removed()
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// Why some or all cgroups cannot be written, if that is so.
    pub fn write_error<'a>(&'a self, cgroups: &'a dyn Cgroups) -> Option<&'a str> {
        let of_a_container = self.containers.values().find_map(Tracked::write_error);
        cgroups.obstacle().or(of_a_container).or(self.pod_quotas.write_error()).or(self.pause_containers.write_error())
    }

    pub fn partition_error(&self) -> Option<&str> {
        self.partitions.error()
    }

    /// What stands in the way of enforcement right now.
    pub fn troubles(&self, cgroups: &dyn Cgroups) -> Vec<Notice> {
        let mut troubles = Vec::new();
        if let Some(why) = self.write_error(cgroups) {
            let mut message =
                format!("{why}; containers are moved only by updates, and a lost update waits for the next reply");
            if self.containers.values().any(|container| !container.reach().takes_updates()) {
                message +=
                    "; gVisor pods, virtual machines and containers with GPUs from a hook cannot be moved that way";
            }
            troubles.push(Notice::node(Kind::CgroupsUnavailable, message));
        }
        if let Some(why) = self.partition_error() {
            troubles.push(Notice::node(Kind::PartitionsUnavailable, format!("{why}; carrying on without")));
        }
        if self.has_rival {
            let message = "containers arrive with a cpuset that another manager has set; set kubelet's cpuManagerPolicy \
                           to none and remove other CPU plugins. Until then corepin writes their cgroups when they start";
            troubles.push(Notice::node(Kind::ManagerConflict, message));
        }
        troubles
    }
}
