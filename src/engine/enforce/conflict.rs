//! Notices another NRI plugin that sets cpusets, and keeps containers starting in spite of it.
//!
//! When two plugins adjust the same field, the runtime fails the creation and tells neither of them why. So when
//! creations keep failing, corepin lets the next attempt at one of them go without its adjustment. If that attempt
//! succeeds, the adjustment was the cause.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::engine::model::{Id, Kind, Notice, Subject, Time};

/// So many adjusted creations must fail in a row before one is tried without.
const FAILURES_BEFORE_TRIAL: u32 = 2;
/// So many different containers failing in a row is reported even before a trial has shown the cause.
const CONTAINERS_BEFORE_REPORT: usize = 3;
const FAILURE_REMEMBERED_FOR: Duration = Duration::from_secs(600);
const MOST_FAILURES_REMEMBERED: usize = 1024;

/// A pod's UID and a container's name, which stay the same from one attempt to the next.
type Name = (String, String);

#[derive(Default)]
pub(super) struct ConflictDetector {
    /// The creations whose outcome is not known yet, by container id.
    pending: BTreeMap<Id, Attempt>,
    /// The containers whose last attempt failed, since an adjusted creation last succeeded.
    failed: BTreeMap<Name, (Failure, Time)>,
    /// A container that failed with the adjustment was created without it.
    confirmed: bool,
    /// The last container arrived with a cpuset, which an earlier plugin or kubelet must have set.
    cpuset_was_given: bool,
}

struct Attempt {
    name: Name,
    adjusted: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Failure {
    WithAdjustment {
        times: u32,
    },
    /// It fails without the adjustment too, so it is no evidence.
    InAnyCase,
}

impl ConflictDetector {
    pub fn is_confirmed(&self) -> bool {
        self.confirmed
    }

    pub fn is_pending(&self, id: &str) -> bool {
        self.pending.contains_key(id)
    }

    /// Returns whether the container should be adjusted.
    pub fn begin_creation(&mut self, id: &Id, subject: &Subject, has_cpuset: bool, now: Time) -> bool {
        self.failed.retain(|_, (_, since)| now.saturating_sub(*since) < FAILURE_REMEMBERED_FOR);
        self.cpuset_was_given = has_cpuset;
        let name = (subject.uid.clone(), subject.container.clone());
        let has_failed = matches!(self.failed.get(&name), Some((Failure::WithAdjustment { .. }, _)));
        let is_suspected = self.confirmed || self.failures().sum::<u32>() >= FAILURES_BEFORE_TRIAL;
        // Other first attempts are still adjusted. The first that succeeds shows that the other plugin is gone.
        let adjusted = !(is_suspected && (has_failed || has_cpuset));
        self.pending.insert(id.clone(), Attempt { name, adjusted });
        adjusted
    }

    pub fn creation_succeeded(&mut self, id: &str) {
        let Some(attempt) = self.pending.remove(id) else { return };
        if attempt.adjusted {
            self.failed.retain(|name, (failure, _)| *failure == Failure::InAnyCase && *name != attempt.name);
            self.confirmed = false;
        } else {
            self.failed.remove(&attempt.name);
            self.confirmed = true;
        }
    }

    /// The container has stopped, expired or been replaced. If it was still being created, that has failed.
    pub fn container_gone(&mut self, id: &str, now: Time) {
        let Some(attempt) = self.pending.remove(id) else { return };
        let failure = match self.failed.get(&attempt.name) {
            _ if !attempt.adjusted => Failure::InAnyCase,
            Some((Failure::InAnyCase, _)) => return,
            Some((Failure::WithAdjustment { times }, _)) => Failure::WithAdjustment { times: times + 1 },
            None if self.failed.len() >= MOST_FAILURES_REMEMBERED => return,
            None => Failure::WithAdjustment { times: 1 },
        };
        self.failed.insert(attempt.name, (failure, now));
    }

    /// After a Synchronize nothing tells what became of the creations that were in progress.
    pub fn forget_pending(&mut self) {
        self.pending.clear();
    }

    /// For each container that has failed only with the adjustment, how often.
    fn failures(&self) -> impl Iterator<Item = u32> {
        self.failed.values().filter_map(|(failure, _)| match failure {
            Failure::WithAdjustment { times } => Some(*times),
            Failure::InAnyCase => None,
        })
    }

    pub fn trouble(&self) -> Option<Notice> {
        let message = if self.confirmed {
            "containers fail to be created when corepin sets their cpuset, and succeed when it does not, so another \
             NRI plugin sets it too; remove that plugin. Until then corepin writes their cgroups when they start"
        } else if self.cpuset_was_given {
            "containers arrive with a cpuset that another manager has set; set kubelet's cpuManagerPolicy to none \
             and remove other CPU plugins"
        } else if self.failures().count() >= CONTAINERS_BEFORE_REPORT {
            "several containers in a row failed to be created after corepin set their cpuset; if their Events speak \
             of a conflict between NRI plugins, remove the other plugin"
        } else {
            return None;
        };
        Some(Notice::node(Kind::ManagerConflict, message))
    }
}
