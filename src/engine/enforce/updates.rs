//! Chooses between updates and writes, and which updates go into a reply or a call.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::deliver::can_write;
use super::{Call, ContainerState, Enforcer, Pass, ReplyKind};
use crate::engine::model::policy::Enforcement;
use crate::engine::model::{Change, ContainerId, Time};
use crate::engine::node::Cgroups;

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
pub(super) const TIME_PER_REPLY: Duration = Duration::from_secs(1);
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

impl Enforcer {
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

    /// Chooses the updates for a reply, and writes whatever they do not cover.
    pub(super) fn fill_reply(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) -> Vec<Change> {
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
                    // Otherwise the reply to a container's own resize would have to name it, which removes its swap.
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
            self.updates_in_reply.entry(id.clone()).or_default().extend(updates.iter().map(|update| update.id.clone()));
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
    pub(super) fn take_unsolicited(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) -> Vec<Change> {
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
}
