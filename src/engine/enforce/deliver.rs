//! One pass of enforcement: takes the targets, writes cgroups, and chooses the updates for the runtime.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::untracked::confine_unknown;
use super::{Call, ContainerState, Enforcer, MovedBy, Presence, Recheck, Seen};
use crate::engine::Input;
use crate::engine::model::policy::Enforcement;
use crate::engine::model::{
    CgroupPath, Change, Container, ContainerId, CpuSet, Kind, Notice, Partition, Resources, Targets, Time, TroubleKind,
};
use crate::engine::node::{CgroupError, Cgroups};

/// With `enforcement: auto`, a change of more containers than this, counting outdated records, is written directly.
/// A runtime applies updates one at a time, in about 25 ms each, and meanwhile no container can start or stop.
const MOST_AUTO_UPDATES: usize = 4;
/// How many outdated records one reply puts right after direct writes.
const CATCH_UP_UPDATES: usize = 2;
/// Below ttrpc's limit of 4 MiB for a message. What does not fit is written directly, and sent in a later reply.
const MOST_REPLY_BYTES: usize = 3 << 20;
/// An update without its cpuset is smaller than this.
const BYTES_PER_UPDATE: usize = 200;
/// Generous guesses at how long the runtime takes to apply a reply.
const TIME_PER_REPLY: Duration = Duration::from_secs(1);
const TIME_PER_UPDATE: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILED_CALL: Duration = Duration::from_secs(5);

/// How containers are changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Method {
    #[default]
    Updates,
    Direct,
}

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
    pub unknown: &'a [Container],
    pub cpus_for_unknown: &'a CpuSet,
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
    CreateUnknown(ContainerId),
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
    fn subject(&self) -> Option<&ContainerId> {
        match self {
            Self::Create { id, .. } | Self::Resize { id, .. } => Some(id),
            Self::None | Self::Updates | Self::CreateUnknown(_) => None,
        }
    }
}

impl Enforcer {
    /// When this returns, every container is at its target or has an update in `Actions`, if either is possible.
    pub fn enforce(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) -> Actions {
        let mut actions = Actions::default();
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
            ReplyKind::CreateUnknown(id) => {
                actions.adjustment = Some(Change::of_cpus(id.clone(), pass.cpus_for_unknown.clone()));
            }
            ReplyKind::None | ReplyKind::Updates => {}
        }

        // A partition gives CPUs up before other containers get them, and grows after the others have left.
        if let Some((root, plan)) = self.partition_plan(pass) {
            self.partitions.shrink(root, plan, cgroups);
        }
        if matches!(pass.reply, ReplyKind::None | ReplyKind::CreateUnknown(_)) {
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
        confine_unknown(pass.unknown, pass.cpus_for_unknown, &mut actions, cgroups);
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

    /// The method for a change that concerns `containers` containers.
    pub fn method(&self, setting: Enforcement, containers: usize, cgroups: &dyn Cgroups) -> Method {
        if cgroups.obstacle().is_some() {
            return Method::Updates;
        }
        match setting {
            // Updates would collide with the other plugin's, just as adjustments do.
            _ if self.has_rival => Method::Direct,
            Enforcement::Updates => Method::Updates,
            Enforcement::Direct => Method::Direct,
            Enforcement::Auto if self.quirks.updates_can_stall || containers > MOST_AUTO_UPDATES => Method::Direct,
            Enforcement::Auto => Method::Updates,
        }
    }

    fn set_targets(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) {
        let targets = pass.targets;
        let gone: Vec<ContainerId> =
            self.containers.keys().filter(|id| !targets.containers.contains_key(*id)).cloned().collect();
        for id in gone {
            self.forget_carried_by(&id);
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

    /// Chooses the updates for a reply, and writes whatever they do not cover.
    fn fill_reply(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) -> Vec<Change> {
        // An update of the container that is being created fails its creation, and none may be named twice.
        let subject = pass.reply.subject();
        let changing = self.containers.iter().filter(|(id, container)| {
            Some(*id) != subject
                && (container.due_write(&self.machine).is_some()
                    || container.due_update(&self.machine, pass.now).is_some())
        });
        let mut updates = match self.method(pass.setting, changing.count(), cgroups) {
            Method::Updates => {
                // A cgroup can be wrong although the record is right. If that write fails, it gets an update too.
                // And the runtime knows nothing of a container's own child cgroups.
                let machine = self.machine.clone();
                let needs_write = |container: &ContainerState, cgroups: &dyn Cgroups| {
                    container.due_update(&machine, pass.now).is_none()
                        || container.path.as_ref().is_some_and(|path| cgroups.has_children_to_move(path))
                };
                self.write_due(needs_write, cgroups);
                let updates = self.take_updates(pass.now, subject, |_, _| true);
                // These are left: containers that may lose their update, and those for which the reply has no room.
                self.write_due(|_, _| true, cgroups);
                updates
            }
            Method::Direct => {
                // Writes come first, so that the reply can carry the changes whose write failed.
                let writes = self.write_due(|_, _| true, cgroups);
                // Records catch up only where they can do harm, and in replies that had no other work.
                let has_time = writes == 0 && self.quirks.rewrites_whole_record && !self.has_rival;
                let resize_rewrites_record = self.quirks.rewrites_whole_record;
                let mut catch_ups = if has_time { CATCH_UP_UPDATES } else { 0 };
                self.take_updates(pass.now, subject, |container, update| {
                    // The record of one that may swap cannot wait for its own resize to be put right.
                    if container.needs_runtime() || (container.may_swap && resize_rewrites_record) {
                        return true;
                    }
                    let catches_up =
                        catch_ups > 0 && container.is_steady() && container.record.is_harmful_without(update);
                    if catches_up {
                        catch_ups -= 1;
                    }
                    catches_up
                })
            }
        };

        if let Some(id) = subject {
            self.carried.entry(id.clone()).or_default().extend(updates.iter().map(|update| update.id.clone()));
        }
        if let ReplyKind::Resize { id, .. } = pass.reply {
            updates.extend(self.take_resize_update(id, pass.now, cgroups));
        }
        self.supersede(&updates, cgroups);
        if !updates.is_empty() {
            self.busy_until = pass.now + TIME_PER_REPLY + TIME_PER_UPDATE * updates.len() as u32;
        }
        updates
    }

    /// The due updates that are `wanted`, which from now on count as sent.
    fn take_updates(
        &mut self,
        now: Time,
        except: Option<&ContainerId>,
        mut wanted: impl FnMut(&ContainerState, &Change) -> bool,
    ) -> Vec<Change> {
        let mut due = Vec::new();
        for (id, container) in &self.containers {
            if Some(id) != except
                && let Some(update) = container.due_update(&self.machine, now)
                && wanted(container, &update)
            {
                due.push((container.cgroup.direction(container.target.as_ref()), update));
            }
        }
        due.sort_by_key(|(direction, _)| *direction);

        let mut updates = Vec::new();
        let mut bytes = 0;
        for (_, update) in due {
            bytes += BYTES_PER_UPDATE + update.cpus.as_ref().map_or(0, |cpus| cpus.to_string().len());
            if bytes > MOST_REPLY_BYTES {
                break;
            }
            if let Some(container) = self.containers.get_mut(&update.id) {
                container.sent(&update);
            }
            updates.push(update);
        }
        updates
    }

    fn take_resize_update(&mut self, id: &ContainerId, now: Time, cgroups: &dyn Cgroups) -> Option<Change> {
        let container = self.containers.get_mut(id)?;
        // containerd takes the swap away from a container that is named in the reply to its own resize.
        if container.may_swap && can_write(container, cgroups) {
            return None;
        }
        let record_matters = self.quirks.rewrites_whole_record || !can_write(container, cgroups);
        let update = container.due_resize_update(record_matters, &self.machine, now)?;
        container.sent_with_own_resize(&update);
        Some(update)
    }

    /// Makes the due writes of the containers that are `wanted`, and returns how many those were.
    fn write_due(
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

    /// Keeps a write that is still queued for systemd from undoing these updates.
    fn supersede(&self, updates: &[Change], cgroups: &mut dyn Cgroups) {
        if !cgroups.has_pending_writes() {
            return;
        }
        for update in updates {
            let container = self.containers.get(&update.id).filter(|container| container.moved_by.takes_updates());
            if let Some(path) = container.and_then(|container| container.path.as_ref()) {
                cgroups.supersede(path, update);
            }
        }
    }

    /// The updates to send outside a reply, on runtimes where that is safe.
    fn take_unsolicited(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) -> Vec<Change> {
        let is_idle = matches!(self.call, Call::Idle { not_before } if pass.now >= not_before.max(self.busy_until));
        if self.quirks.unsolicited_updates_deadlock || !pass.is_synchronized || !is_idle {
            return Vec::new();
        }
        let method = self.method(pass.setting, self.stale_records(pass.now), cgroups);
        let updates = self.take_updates(pass.now, None, |container, _| {
            container.is_steady() && (method == Method::Updates || container.needs_runtime())
        });
        if !updates.is_empty() {
            self.call = Call::InFlight(updates.clone());
        }
        updates
    }

    /// The UpdateContainers call has returned. It may have undone newer writes.
    pub(super) fn call_returned(&mut self, succeeded: bool, now: Time) {
        let not_before = if succeeded { now } else { now + PAUSE_AFTER_FAILED_CALL };
        let Call::InFlight(updates) = std::mem::replace(&mut self.call, Call::Idle { not_before }) else { return };
        for update in updates {
            let Some(container) = self.containers.get_mut(&update.id) else { continue };
            // The runtime may have applied the call after a newer reply, so the record may hold either.
            if !succeeded || !container.is_steady() || !container.still_wants(&update, &self.machine) {
                container.forget_values();
            }
        }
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

fn can_write(container: &ContainerState, cgroups: &dyn Cgroups) -> bool {
    cgroups.obstacle().is_none() && container.cgroup.is_writable()
}

fn other_manager_set(container: &ContainerState, cpus: &CpuSet) -> Notice {
    let message = format!(
        "another manager set its cpuset to {cpus}, which corepin overrides; set kubelet's cpuManagerPolicy to none \
         and remove other CPU plugins"
    );
    Notice::about(container.subject.clone(), Kind::Trouble(TroubleKind::ManagerConflict), message)
}
