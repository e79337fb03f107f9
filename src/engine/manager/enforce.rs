//! Making the runtime and the kernel agree with the ledger: by updates, by cgroup writes, or both.

use std::time::Duration;

use super::{CgroupError, Cgroups, Manager, SECOND_LOOK};
use crate::engine::ledger::{Change, Entry, Mode, Phase};
use crate::engine::model::policy::Enforcement;
use crate::engine::model::{Id, Time};

/// Stale records that one reply brings up to date in `direct` mode.
const CATCH_UP: usize = 2;
/// Generous: a runtime takes about a quarter of this for one update.
const UPDATE_TIME: Duration = Duration::from_millis(100);

/// The reply, if any, that updates can ride on.
pub(super) enum Ride {
    None,
    Reply,
    Create(Id),
    Resize(Id),
}

impl Manager {
    /// The mode in effect: `Updates` or `Direct`.
    pub fn enforcement(&self, kernel: &dyn Cgroups) -> Enforcement {
        let direct = match self.ledger.policy().enforcement {
            // Records must be right before corepin goes, since nobody will repair them afterwards.
            _ if self.ledger.mode() == Mode::Released => self.runtime.is_crio,
            Enforcement::Auto => self.runtime.is_crio,
            chosen => chosen == Enforcement::Direct,
        };
        if direct && kernel.obstacle().is_none() { Enforcement::Direct } else { Enforcement::Updates }
    }

    /// Returns the updates for the reply.
    pub(super) fn enforce(&mut self, ride: Ride, kernel: &mut dyn Cgroups) -> Vec<Change> {
        self.push_overtaken = true;
        let granted = self.ledger.exclusive().clone();
        self.ledger.settle();
        if !self.ledger.exclusive().is_subset(&granted) {
            // A running container gains CPUs, with no start hook to follow.
            self.read_all(kernel);
        }
        self.enforce_partitions(false, false, kernel);
        let subject = match &ride {
            Ride::Create(id) | Ride::Resize(id) => Some(id.clone()),
            _ => None,
        };
        let is_pinned = subject.as_ref().and_then(|id| self.ledger.get(id)?.seat.grant()).is_some();
        let writes_can_wait = is_pinned && matches!(ride, Ride::Create(_)) && self.only_shared_writes_are_due();
        // Naming the container being created fails its creation, and nobody may be named twice.
        let bystander = |entry: &Entry| Some(&entry.container.id) != subject.as_ref();
        let updates = match (&ride, self.enforcement(kernel)) {
            (Ride::None, _) => {
                self.write_due(kernel);
                Vec::new()
            }
            (_, Enforcement::Direct) => {
                // A first write may fail, and then this reply has to carry the change.
                self.write(self.ledger.due_writes(|entry| !(writes_can_wait && entry.delivery.written)), kernel);
                let mut budget = if self.runtime.is_crio || is_pinned { 0 } else { CATCH_UP };
                let catching_up = budget > 0;
                let chosen =
                    |entry: &Entry| bystander(entry) && (needs_runtime(entry) || (catching_up && is_steady(entry)));
                self.ledger.take_updates(chosen, |entry, change| {
                    let catches_up = !needs_runtime(entry) && budget > 0 && entry.delivery.record_is_harmful(change);
                    budget -= usize::from(catches_up);
                    needs_runtime(entry) || catches_up
                })
            }
            _ => {
                let updates = self.ledger.take_updates(bystander, |_, _| true);
                if !writes_can_wait {
                    self.write_due(kernel);
                }
                updates
            }
        };
        self.supersede(&updates, kernel);
        if let Some(id) = &subject {
            self.ledger.carried_by(id, &updates);
        }
        if updates.is_empty() {
            self.enforce_partitions(self.now >= self.busy_until && !writes_can_wait, false, kernel);
        } else {
            self.busy_until = self.now + SECOND_LOOK + UPDATE_TIME * updates.len() as u32;
            if self.partitioned {
                self.next_audit = self.next_audit.min(self.now + SECOND_LOOK);
            }
        }
        updates
    }

    /// Otherwise a running container is moving, and the order of the writes matters.
    fn only_shared_writes_are_due(&self) -> bool {
        self.ledger.due_writes(|entry| entry.seat.grant().is_some()).is_empty()
    }

    pub(super) fn supersede(&self, updates: &[Change], kernel: &mut dyn Cgroups) {
        if !kernel.has_pending_writes() {
            return;
        }
        for update in updates {
            let cgroup = self.ledger.get(&update.id).and_then(|entry| entry.container.cgroup.as_ref());
            cgroup.into_iter().for_each(|cgroup| kernel.supersede(cgroup, update));
        }
    }

    /// For changes that come from neither the runtime nor the audit.
    pub(super) fn enforce_now(&mut self, kernel: &mut dyn Cgroups) {
        self.enforce(Ride::None, kernel);
        self.review_pod_quotas(None, kernel);
        if self.now < self.busy_until {
            // Updates still on their way may undo what was just written.
            self.next_audit = self.now;
        }
    }

    /// Updates to send outside a reply, on runtimes where that is safe. One call is in flight at a time.
    pub fn take_push(&mut self, kernel: &dyn Cgroups) -> Option<Vec<Change>> {
        if !self.runtime.takes_pushes || !self.synchronized || self.pushed.is_some() || self.now < self.busy_until {
            return None;
        }
        let everyone = self.enforcement(kernel) == Enforcement::Updates;
        let updates =
            self.ledger.take_updates(|entry| is_steady(entry) && (everyone || needs_runtime(entry)), |_, _| true);
        self.pushed = Some(updates).filter(|updates| !updates.is_empty());
        self.push_overtaken = false;
        self.pushed.clone()
    }

    pub fn push_returned(&mut self, now: Time, succeeded: bool, kernel: &mut dyn Cgroups) {
        self.advance(now);
        let shared = self.ledger.shared();
        // The call may have been applied after a newer reply or write.
        let outdated = |change: &Change| {
            let wanted = self.ledger.get(&change.id).map(|entry| self.ledger.wanted_cpus(entry, &shared));
            self.push_overtaken
                && (change.quota.is_some() || change.mems.is_some() || change.cpus.as_ref() != wanted.as_deref())
        };
        let suspect = self.pushed.iter().flatten().filter(|change| !succeeded || outdated(change));
        let suspect: Vec<Id> = suspect.map(|change| change.id.clone()).collect();
        self.pushed = None;
        self.ledger.void_updates(&suspect);
        if !succeeded {
            // Try again after a pause, not in a tight loop.
            self.busy_until = self.busy_until.max(now + self.audit_interval.min(SECOND_LOOK * 5));
        }
        self.enforce(Ride::None, kernel);
    }

    pub(super) fn write_due(&mut self, kernel: &mut dyn Cgroups) {
        self.write(self.ledger.due_writes(|_| true), kernel);
    }

    fn write(&mut self, changes: Vec<Change>, kernel: &mut dyn Cgroups) {
        for change in changes {
            let Some(cgroup) = self.ledger.get(&change.id).and_then(|entry| entry.container.cgroup.clone()) else {
                continue;
            };
            match kernel.write(&cgroup, &change) {
                // If it is missing it has exited, and the stop event or the audit will say so.
                Ok(()) | Err(CgroupError::Missing) => self.ledger.wrote(&change, true),
                Err(CgroupError::Failed(why)) => {
                    self.ledger.wrote(&change, false);
                    self.write_trouble = Some(why);
                }
            }
        }
    }

    pub(super) fn review_pod_quotas(&mut self, only: Option<&Id>, kernel: &mut dyn Cgroups) {
        for (uid, cgroup) in self.ledger.pods_with_quota_at_stake(only) {
            let Some(quota) = kernel.quota(&cgroup).and_then(|found| self.ledger.review_pod_quota(&uid, found)) else {
                continue;
            };
            if let Err(CgroupError::Failed(why)) =
                kernel.write(&cgroup, &Change { id: uid, cpus: None, mems: None, quota: Some(quota) })
            {
                self.write_trouble = Some(why);
            }
        }
    }
}

fn is_steady(entry: &Entry) -> bool {
    entry.phase == Phase::Running && !entry.is_resizing()
}

/// Only the runtime can move it: its cgroup is out of reach, as inside a virtual machine.
fn needs_runtime(entry: &Entry) -> bool {
    entry.delivery.write_failed || (entry.phase == Phase::Running && !entry.delivery.seen)
}
