//! A container's way from its creation to its stop. Every operation is idempotent, and they may come in any order.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Entry, Ledger, Park, WhyShared};
use crate::engine::model::{Id, Isolation, Kind, Notice, Phase, Pod};

/// How long a container may stay in one phase before it runs. Runtimes report nothing for most failed creations.
const START_EXPIRY: Duration = Duration::from_secs(60);

impl Ledger {
    /// Notes a post-create, start or post-start event.
    pub fn advance(&mut self, id: &str, phase: Phase) {
        let Some(entry) = self.containers.get(id).filter(|entry| entry.phase < phase) else { return };
        let starts_first_time = entry.phase < Phase::Starting && phase >= Phase::Starting && !entry.is_restart;
        if starts_first_time && entry.grant().is_some() {
            // Whatever stopped before it in this pod was an init container, and will not be back.
            self.parking.remove_pod(&entry.container.pod.uid);
        }
        let now = self.now;
        self.containers.update(id, |entry| {
            entry.phase = phase;
            entry.since = now;
        });
    }

    /// The pod's workload has turned out to run outside its containers' cgroups, where no grant would confine it.
    pub fn mark_sandboxed(&mut self, uid: &str) {
        for id in self.containers.ids(|entry| *entry.container.pod.uid == *uid) {
            let had_grant = self.get(&id).is_some_and(|entry| entry.grant().is_some());
            self.containers.update(&id, |entry| entry.container.pod.isolation = Isolation::Detected);
            self.share(&id, WhyShared::OutsideItsCgroup);
            if let Some(entry) = self.containers.get(&id) {
                self.pods.touch(&entry.container.pod, self.now);
            }
            if had_grant {
                self.announce(Kind::Degraded, &id, "has its limit back, and is now");
            }
        }
    }

    /// Ends a container for good. Its CPUs go back to the shared pool, parked for a restart.
    pub fn stop(&mut self, id: &Id, what_happened: &str) {
        self.release(id, Kind::Stopped, what_happened);
        self.stopped.insert(id.clone(), self.now);
    }

    pub fn stop_pod(&mut self, sandbox: &str) {
        for id in self.containers.ids(|entry| *entry.container.pod.sandbox == *sandbox) {
            self.stop(&id, "stopped with its pod");
        }
        self.parking.remove_where(|park| *park.sandbox == *sandbox);
        self.queue.remove_pods(|pod| *pod.sandbox == *sandbox);
        self.pods.remove_where(&self.containers, |pod| *pod.sandbox == *sandbox);
    }

    /// The pods that are remembered, or that wait, although none of their containers is live.
    pub fn empty_pods(&self) -> impl Iterator<Item = &Pod> {
        let refused = self.waiting().map(|waiting| &waiting.container.pod);
        self.pods.iter().chain(refused).filter(|pod| !self.containers.has_pod(&pod.uid))
    }

    /// Forgets empty pods that have been deleted, and what was parked for them.
    pub fn forget_pods(&mut self, uids: &BTreeSet<Id>) {
        if !uids.is_empty() {
            self.parking.remove_where(|park| uids.contains(&park.pod_uid));
            self.queue.remove_pods(|pod| uids.contains(&pod.uid));
            self.pods.remove_where(&self.containers, |pod| uids.contains(&pod.uid));
        }
    }

    /// Takes a container out of the ledger. Unlike after `stop`, a later event can bring it back.
    pub(super) fn release(&mut self, id: &str, kind: Kind, what_happened: &str) {
        let Some(entry) = self.containers.remove(id) else { return };
        let container = &entry.container;
        self.pods.set_last_seen(&container.pod.uid, self.now);
        let mut message = what_happened.to_owned();
        if let Some(grant) = entry.confirmed_grant() {
            if let Some(freed) = (&grant.cpus - self.containers.exclusive()).non_empty() {
                message += &format!("; CPUs {freed} are shared again");
            }
            // A first creation that failed leaves nothing to come back to.
            if entry.is_restart || entry.phase > Phase::Creating {
                self.parking.insert(Park::new(container, grant.cpus.clone(), self.now));
            }
        }
        self.notices.push(Notice::about(container.subject(), kind, message));
    }

    /// The containers that were started, and whose post-start event has not come in time.
    pub fn overdue_starts(&self) -> Vec<Id> {
        self.containers.ids(|entry| entry.phase == Phase::Starting && self.is_overdue(entry))
    }

    fn is_overdue(&self, entry: &Entry) -> bool {
        self.now.saturating_sub(entry.since) >= START_EXPIRY
    }

    /// Lets time end what no event will.
    pub fn expire(&mut self) {
        for id in self.overdue_starts() {
            self.advance(&id, Phase::Running);
        }
        for id in self.containers.ids(|entry| entry.phase < Phase::Starting && self.is_overdue(entry)) {
            let was_pinned = self.containers.get(&id).is_some_and(|entry| entry.grant().is_some());
            let kind = if was_pinned { Kind::Expired } else { Kind::Stopped };
            self.release(&id, kind, "was created but never started");
        }
        self.parking.expire(self.now);
        self.report_unknown_containers();
        self.queue.expire(self.now);
        self.stopped.expire(self.now);
        self.pods.expire(&self.containers, self.now);
    }
}
