//! Closes the gap between each container's `Target` and what its cgroup and the runtime hold.
//!
//! There are two ways to change a running container. An *update* asks the runtime to do it; it travels in the reply
//! to an NRI event. A *write* changes the cgroup directly, and leaves the runtime's *record* of the container behind.
//!
//! Enforcement never asks whether a container is pinned, or why it has its target.

mod cgroup;
mod container;
mod deliver;
mod fences;
mod in_flight;
mod intake;
mod known;
mod loans;
mod moved_by;
mod partitions;
mod past_the_limit;
mod pause;
mod pod_quotas;
mod read;
mod record;
mod sandboxes;
mod updates;

use std::collections::BTreeMap;

pub use cgroup::Presence;
use container::ContainerState;
pub use deliver::{Actions, Pass, ReplyKind};
use fences::{Fences, Gap};
pub use intake::{AllListed, Listed, Recheck, Seen};
use moved_by::MovedBy;
pub use moved_by::workload_cgroup;
use partitions::Partitions;
use pause::PauseContainers;
use pod_quotas::PodQuotas;
pub use read::{CgroupReading, CgroupValues};
pub use updates::Method;

use super::model::{Change, ContainerId, CpuSet, Notice, PodUid, Quirks, Quota, Time, Trouble, TroubleKind};
use super::node::Cgroups;
use crate::util::text;

const MOST_GAPS_REPORTED: usize = 8;

pub struct Enforcer {
    quirks: Quirks,
    machine: CpuSet,
    /// The offline CPUs too.
    possible_cpus: CpuSet,
    containers: BTreeMap<ContainerId, ContainerState>,
    /// For each creation or resize in progress, the containers whose updates were in the reply to it.
    /// If it fails, the runtime has discarded them.
    updates_in_reply: BTreeMap<ContainerId, Vec<ContainerId>>,
    /// Until then the runtime may still be applying the updates of the last reply.
    busy_until: Time,
    call: Call,
    pod_quotas: PodQuotas,
    pause_containers: PauseContainers,
    partitions: Partitions,
    fences: Fences,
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
            possible_cpus: machine.clone(),
            machine,
            containers: BTreeMap::new(),
            updates_in_reply: BTreeMap::new(),
            busy_until: Time::ZERO,
            call: Call::Idle { not_before: Time::ZERO },
            pod_quotas: PodQuotas::default(),
            pause_containers: PauseContainers::default(),
            partitions: Partitions::new(had_partitions),
            fences: Fences::default(),
            has_rival: false,
            notices: Vec::new(),
        }
    }

    pub fn quirks(&self) -> Quirks {
        self.quirks
    }

    pub fn runtime_is_busy(&self, now: Time) -> bool {
        now < self.busy_until || matches!(self.call, Call::InFlight(_))
    }

    pub fn presence(&self, id: &ContainerId) -> Presence {
        self.containers.get(id).map_or(Presence::NotSeen, |state| state.cgroup.presence)
    }

    /// How many containers have a record in the runtime that lags behind their target.
    pub fn stale_records(&self, now: Time) -> usize {
        self.containers.values().filter(|container| container.due_update(&self.machine, now).is_some()).count()
    }

    /// How many containers are not at their target yet, and can only get there by an update.
    pub fn waiting_for_runtime(&self, now: Time) -> usize {
        let waits = |container: &&ContainerState| {
            container.needs_runtime() && container.due_update(&self.machine, now).is_some()
        };
        self.containers.values().filter(waits).count()
    }

    pub fn pause_container_has_exited(&self, uid: &PodUid, cgroups: &dyn Cgroups) -> bool {
        self.pause_containers.seen(uid).is_some_and(|cgroup| !cgroups.exists(cgroup))
    }

    pub fn may_have_partitions(&self) -> bool {
        self.partitions.may_exist()
    }

    /// The pods whose quota is removed, each with the quota that kubelet gave it.
    pub fn removed_pod_quotas(&self) -> BTreeMap<PodUid, Quota> {
        self.pod_quotas.removed()
    }

    /// Why some or all cgroups cannot be written, if that is so.
    pub fn write_error<'a>(&'a self, cgroups: &'a dyn Cgroups) -> Option<&'a str> {
        let of_a_container = self.containers.values().find_map(|state| state.cgroup.write_error.as_deref());
        cgroups.obstacle().or(of_a_container).or(self.pod_quotas.write_error()).or(self.pause_containers.write_error())
    }

    pub fn partition_error(&self) -> Option<&str> {
        self.partitions.error()
    }

    pub fn fence_error(&self) -> Option<&str> {
        self.fences.error()
    }

    /// What stands in the way of enforcement right now.
    pub fn troubles(&self, cgroups: &dyn Cgroups) -> Vec<Trouble> {
        let mut troubles = Vec::new();
        if let Some(why) = self.write_error(cgroups) {
            let mut message =
                format!("{why}; containers are moved only by updates, and a lost update waits for the next reply");
            if self.containers.values().any(|container| !container.moved_by.takes_updates()) {
                message +=
                    "; gVisor pods, virtual machines and containers with GPUs from a hook cannot be moved that way";
            }
            troubles.push(Trouble::new(TroubleKind::CgroupsUnavailable, message));
        }
        if let Some(why) = self.partition_error() {
            troubles.push(Trouble::new(TroubleKind::PartitionsUnavailable, format!("{why}; carrying on without")));
        }
        if let Some(why) = self.fence_error() {
            let message = format!("{why}; until then the host and new containers may run on exclusive CPUs");
            troubles.push(Trouble::new(TroubleKind::FencesUnavailable, message));
        }
        for gap in self.fences.gaps().into_iter().take(MOST_GAPS_REPORTED) {
            let message = match gap {
                Gap::TooFewLeft(cpus) => {
                    format!("the host needs two CPUs, so it may run on the exclusive CPUs {cpus}; reserve two CPUs")
                }
                Gap::BoundTo(cpus, cgroup) => format!(
                    "/{} is bound to the exclusive CPUs {cpus}, so it and the rest of its slice may run there; \
                     reserve those CPUs, or bind it to others",
                    text::name(cgroup.as_str())
                ),
            };
            troubles.push(Trouble::new(TroubleKind::FenceIncomplete, message));
        }
        if self.has_rival {
            let message = "containers arrive with a cpuset that another manager has set; set kubelet's cpuManagerPolicy \
                           to none and remove other CPU plugins. Until then corepin writes their cgroups when they start";
            troubles.push(Trouble::new(TroubleKind::ManagerConflict, message));
        }
        troubles
    }
}
