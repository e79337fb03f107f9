//! One pass of enforcement: takes the targets, writes cgroups, and asks `updates` what to send to the runtime.

use super::past_the_limit::confine_past_the_limit;
use super::updates::TIME_PER_REPLY;
use super::{Call, ContainerState, Enforcer, MovedBy, Presence, Recheck, Seen};
use crate::engine::Input;
use crate::engine::model::policy::Enforcement;
use crate::engine::model::{
    CgroupPath, Change, Container, ContainerId, CpuSet, Kind, Notice, Partition, Resources, Targets, Time, TroubleKind,
};
use crate::engine::node::{CgroupError, Cgroups};

pub struct Pass<'a> {
    pub now: Time,
    pub input: &'a Input,
    pub seen: &'a Seen,
    pub targets: &'a Targets,
    pub reply: &'a ReplyKind,
    pub setting: Enforcement,
    /// A container is about to run on further exclusive CPUs, so every cgroup has to be read.
    pub must_check_neighbours: bool,
    /// Listed containers that have no target, because there are too many, and the CPUs to leave them on.
    pub past_the_limit: &'a [Container],
    pub cpus_past_the_limit: &'a CpuSet,
    /// The cgroup that holds all pods, once a container has shown where it is.
    pub pods_root: Option<&'a CgroupPath>,
    /// Whether the runtime is connected and has listed its containers.
    pub is_synchronized: bool,
}

/// The reply that the runtime is waiting for, which says what it can carry.
#[derive(Default)]
pub enum ReplyKind {
    /// There is none, or it can carry nothing.
    #[default]
    None,
    /// To a Synchronize or a stop: updates.
    Updates,
    /// To a creation: an adjustment of that container, and updates of others.
    /// `given_cpus` is the cpuset that it arrived with.
    Create { id: ContainerId, given_cpus: CpuSet },
    /// To the creation of a container that will have no target: an adjustment.
    CreatePastTheLimit(ContainerId),
    /// To a resize: updates, of that container too. `shows_new_limit` if kubelet will read its limit back.
    Resize { id: ContainerId, asked: Box<Resources>, shows_new_limit: bool },
}

#[derive(Default)]
pub struct Actions {
    /// For the container that is being created.
    pub adjustment: Option<Change>,
    /// For the reply.
    pub updates: Vec<Change>,
    /// To be sent in an UpdateContainers call.
    pub unsolicited: Vec<Change>,
    /// When there should be an audit, because some work has to wait for the runtime.
    pub follow_up: Option<Time>,
    pub notices: Vec<Notice>,
    /// There was no pass, since no target had changed.
    pub is_idle: bool,
}

impl ReplyKind {
    /// The container that the request is about.
    pub(super) fn subject(&self) -> Option<&ContainerId> {
        match self {
            Self::Create { id, .. } | Self::Resize { id, .. } => Some(id),
            Self::None | Self::Updates | Self::CreatePastTheLimit(_) => None,
        }
    }
}

impl Enforcer {
    /// When this returns, every container is at its target or has an update in `Actions`, if either is possible.
    pub fn enforce(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) -> Actions {
        let mut actions = Actions::default();
        self.possible_cpus = pass.targets.fences.possible.clone();
        self.take_in(pass, cgroups);
        let has_found_exits =
            pass.must_check_neighbours && !pass.seen.has_read_all && self.check_neighbours(pass.now, cgroups);
        self.set_targets(pass, cgroups);
        self.recall_loans(cgroups);
        match pass.reply {
            ReplyKind::Create { id, given_cpus } => actions.adjustment = self.adjust(id, given_cpus),
            ReplyKind::Resize { id, asked, shows_new_limit } => {
                self.begin_resize(id, asked, *shows_new_limit, pass.now, cgroups);
            }
            ReplyKind::CreatePastTheLimit(id) => {
                actions.adjustment = Some(Change::of_cpus(id.clone(), pass.cpus_past_the_limit.clone()));
            }
            ReplyKind::None | ReplyKind::Updates => {}
        }

        // A partition gives CPUs up before other containers get them, and grows after the others have left.
        if let Some((root, plan)) = self.partition_plan(pass) {
            self.partitions.shrink(root, plan, cgroups);
        }
        self.fences.enforce(pass, cgroups);
        if matches!(pass.reply, ReplyKind::None | ReplyKind::CreatePastTheLimit(_)) {
            self.write_due(|_, _| true, cgroups);
            actions.unsolicited = self.take_unsolicited(pass, cgroups);
        } else {
            actions.updates = self.fill_reply(pass, cgroups);
        }
        let has_read_everything = pass.seen.recheck == Recheck::Everything;
        let others_have_left = actions.updates.is_empty() && (has_read_everything || pass.now >= self.busy_until);
        if others_have_left && let Some((root, plan)) = self.partition_plan(pass) {
            self.partitions.apply(root, plan, pass.targets.partitions_on, has_read_everything, cgroups);
        }

        if !pass.targets.standby {
            // When systemd changes a pod's slice, it may apply the settings of the containers in it again too.
            let files_only = self.containers.values().filter(|container| container.moved_by == MovedBy::FilesOnly);
            let files_only = files_only.map(|container| container.subject.uid.as_str()).collect();
            self.pod_quotas.enforce(pass, &files_only, cgroups);
            self.pause_containers.enforce(&pass.targets.pause_containers, &pass.seen.recheck, &files_only, cgroups);
        }
        self.extend_loans(pass.now, cgroups);
        confine_past_the_limit(pass.past_the_limit, pass.cpus_past_the_limit, &mut actions, cgroups);
        // An audit tells the ledger of the exits.
        actions.follow_up = if has_found_exits { Some(pass.now) } else { self.follow_up(pass.now, &actions) };
        actions.notices = std::mem::take(&mut self.notices);
        actions
    }

    /// Reads every cgroup. Returns whether some container has exited.
    fn check_neighbours(&mut self, now: Time, cgroups: &dyn Cgroups) -> bool {
        let readings = self.read_all(cgroups);
        for (id, reading) in &readings {
            self.take_in_reading(id, reading, now);
        }
        readings.iter().any(|(id, reading)| self.has_exited(id, reading))
    }

    fn set_targets(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) {
        let targets = pass.targets;
        let gone: Vec<ContainerId> =
            self.containers.keys().filter(|id| !targets.containers.contains_key(*id)).cloned().collect();
        for id in gone {
            self.forget_updates_in_reply_to(&id);
            let Some(gone) = self.containers.remove(&id) else { continue };
            // The pod's next container is taken for an ordinary one, and could not start on CPUs that its pod lacks.
            if let Some(pod_cgroup) = gone.path.as_ref().filter(|_| gone.is_in_detected_sandbox && !targets.standby)
                && !self.containers.values().any(|other| other.path.as_ref() == Some(pod_cgroup))
            {
                self.give_all_cpus(pod_cgroup, cgroups);
            }
        }
        for (id, container) in &mut self.containers {
            container.set_target(targets.containers.get(id).filter(|_| !targets.standby));
        }
        if let Some(root) = pass.pods_root
            && !targets.standby
            && !targets.machine.is_subset(&self.machine)
        {
            cgroups.widen_pods(root, &targets.machine);
        }
        self.machine = targets.machine.clone();
    }

    fn adjust(&mut self, id: &ContainerId, given_cpus: &CpuSet) -> Option<Change> {
        let container = self.containers.get_mut(id).filter(|container| container.target.as_ref().is_some())?;
        if container.moved_by == MovedBy::PodCgroupOnly {
            return None;
        }
        self.has_rival = !given_cpus.is_empty();
        if !self.has_rival {
            return container.take_adjustment(&self.machine);
        }
        // The runtime fails a creation if two plugins set the same value. So its cgroup is written at its start event,
        // which is before the workload runs.
        self.notices.push(other_manager_set(container, given_cpus));
        Some(Change::nothing(id.clone()))
    }

    fn begin_resize(
        &mut self,
        id: &ContainerId,
        asked: &Resources,
        shows_new_limit: bool,
        now: Time,
        cgroups: &dyn Cgroups,
    ) {
        let Some(container) = self.containers.get_mut(id) else { return };
        let Some(target) = container.target.as_ref() else { return };
        if !asked.cpus.is_empty() && asked.cpus != target.cpus {
            self.notices.push(other_manager_set(container, &asked.cpus));
        }
        container.begin_resize(asked, shows_new_limit && can_write(container, cgroups), now);
    }

    /// Makes the due writes of the containers that are `wanted`, and returns how many those were.
    pub(super) fn write_due(
        &mut self,
        wanted: impl Fn(&ContainerState, &dyn Cgroups) -> bool,
        cgroups: &mut dyn Cgroups,
    ) -> usize {
        let mut due: Vec<(&mut ContainerState, Change)> = Vec::new();
        for container in self.containers.values_mut() {
            if let Some(change) = container.due_write(&self.machine).filter(|_| wanted(container, cgroups)) {
                due.push((container, change));
            }
        }
        due.sort_by_cached_key(|(container, _)| container.cgroup.direction(container.target.as_ref()));
        let count = due.len();
        for (container, change) in due {
            let Some(path) = container.path.as_ref() else { continue };
            match container.moved_by.write(path, &change, cgroups) {
                Ok(()) => {
                    container.cgroup.wrote(&change);
                    self.notices.extend(container.take_repair(&self.machine));
                }
                // It has exited, and its stop event or the next read will say so.
                Err(CgroupError::Missing) => container.cgroup.wrote(&change),
                Err(CgroupError::Failed(why)) => container.write_failed(&change, why),
            }
        }
        count
    }

    /// The cgroup of all pods and the partitions that should be below it. `None` if there is nothing to do.
    fn partition_plan<'a>(&self, pass: &Pass<'a>) -> Option<(&'a CgroupPath, Vec<Partition>)> {
        // Before the first Synchronize, having no targets does not mean that no container should be a partition.
        let root = pass.pods_root.filter(|_| pass.is_synchronized)?;
        if !pass.targets.partitions_on && !self.partitions.may_exist() {
            return None;
        }
        let existing = pass.targets.partitions.iter().filter(|(id, _)| self.presence(id) >= Presence::Seen);
        Some((root, existing.map(|(_, partition)| partition.clone()).collect()))
    }

    fn follow_up(&self, now: Time, actions: &Actions) -> Option<Time> {
        if !actions.updates.is_empty() {
            // Partitions could not grow in this pass.
            return self.partitions.may_exist().then_some(now + TIME_PER_REPLY);
        }
        match self.call {
            Call::Idle { not_before } if now < not_before => Some(not_before),
            // Updates that are still on their way may undo what was just written.
            _ => (now < self.busy_until).then_some(self.busy_until),
        }
    }
}

pub(super) fn can_write(container: &ContainerState, cgroups: &dyn Cgroups) -> bool {
    cgroups.obstacle().is_none() && container.cgroup.is_writable()
}

fn other_manager_set(container: &ContainerState, cpus: &CpuSet) -> Notice {
    let message = format!(
        "another manager set its cpuset to {cpus}, which corepin overrides; set kubelet's cpuManagerPolicy to none \
         and remove other CPU plugins"
    );
    Notice::about(container.subject.clone(), Kind::Trouble(TroubleKind::ManagerConflict), message)
}
