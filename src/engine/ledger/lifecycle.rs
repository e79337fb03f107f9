//! A container's way from its creation to its stop. Every operation is idempotent, and they may come in any order.

use std::time::Duration;

use super::{Assignment, Cause, End, Entry, Ledger, LedgerEvent, Park};
use crate::engine::model::{ContainerId, Isolation, Phase, Pod, PodUid, Rules, SandboxId, Time, WhyShared};

/// How long a container may stay in one phase before it runs. Runtimes report nothing for most failed creations.
const START_EXPIRY: Duration = Duration::from_secs(60);

impl Entry {
    /// Whether the event that should follow its present phase has not come in time.
    pub fn is_overdue(&self, now: Time) -> bool {
        self.phase < Phase::Running && now.saturating_sub(self.since) >= START_EXPIRY
    }
}

impl Ledger {
    /// Notes a post-create, start or post-start event.
    pub fn advance(&mut self, id: &ContainerId, phase: Phase) {
        let Some(entry) = self.containers.get(id).filter(|entry| entry.phase < phase) else { return };
        let starts_first_time = entry.phase < Phase::Starting && phase >= Phase::Starting && !entry.is_restart;
        if starts_first_time && entry.is_pinned() {
            // Whatever stopped before it in this pod was an init container, and will not be back.
            self.parking.remove_in_pod(&entry.container.pod.uid, |_| true);
        }
        let now = self.now;
        self.containers.update(id, |entry| {
            entry.phase = phase;
            entry.since = now;
        });
    }

    /// The pod's workload has turned out to run outside its containers' cgroups, where no grant would confine it.
    pub fn mark_sandboxed(&mut self, uid: &PodUid) {
        let members = self.containers.of_pod(uid).map(|entry| (entry.container.clone(), entry.is_pinned()));
        for (mut container, was_pinned) in members.collect::<Vec<_>>() {
            container.pod.isolation = Isolation::Detected;
            self.pods.touch(&container.pod, self.now);
            let (id, rules) = (container.id.clone(), Rules::of(&container, &self.policy));
            self.containers.update(&id, |entry| {
                entry.container = container;
                entry.rules = rules;
                entry.assignment = Assignment::Shared(WhyShared::OutsideItsCgroup);
            });
            if was_pinned {
                self.announce(&id, Cause::Sandboxed);
            }
        }
    }

    /// Takes a container out of the ledger. Its CPUs go back to the shared pool, parked for a restart.
    pub fn end(&mut self, id: &ContainerId, end: End) {
        if end.is_final() {
            self.stopped.insert(id.clone(), self.now);
        }
        let Some(entry) = self.containers.get(id) else { return };
        let cpus = self.containers.confirmed_grant(entry).map(|grant| grant.cpus.clone()).unwrap_or_default();
        let Some(entry) = self.containers.remove(id) else { return };
        let container = &entry.container;
        self.pods.set_last_seen(&container.pod.uid, self.now);
        let freed = &cpus - self.containers.exclusive();
        // A first creation that failed leaves nothing to come back to.
        if !cpus.is_empty() && (entry.is_restart || entry.phase > Phase::Creating) {
            self.parking.insert(Park::new(container, cpus, self.now));
        }
        self.events.push(LedgerEvent::Ended {
            subject: container.subject(),
            end,
            was_pinned: entry.is_pinned(),
            freed,
        });
    }

    /// Ends what belongs to this sandbox of the pod. The pod may have a newer one.
    pub fn stop_pod(&mut self, uid: &PodUid, sandbox: &SandboxId) {
        let in_sandbox = self.containers.of_pod(uid).filter(|entry| entry.container.pod.sandbox == *sandbox);
        for id in in_sandbox.map(|entry| entry.container.id.clone()).collect::<Vec<_>>() {
            self.end(&id, End::PodStopped);
        }
        self.parking.remove_in_pod(uid, |park| park.sandbox == *sandbox);
        self.queue.remove_pods(|pod| pod.sandbox == *sandbox);
        if !self.containers.has_pod(uid) && self.pods.get(uid).is_some_and(|pod| pod.sandbox == *sandbox) {
            self.pods.remove(uid);
        }
    }

    /// The pods that are remembered, or that wait, although none of their containers is live.
    pub fn empty_pods(&self) -> impl Iterator<Item = &Pod> {
        let refused = self.queue.iter().map(|waiting| &waiting.container.pod);
        self.pods.iter().chain(refused).filter(|pod| !self.containers.has_pod(&pod.uid))
    }

    /// Forgets a pod that has been deleted, and what was parked for it.
    pub fn forget_pod(&mut self, uid: &PodUid) {
        self.parking.remove_in_pod(uid, |_| true);
        self.queue.remove_pods(|pod| pod.uid == *uid);
        if !self.containers.has_pod(uid) {
            self.pods.remove(uid);
        }
    }

    /// Ends whatever is overdue, since no event will.
    pub fn expire(&mut self) {
        for id in self.containers.ids(|entry| entry.phase == Phase::Starting && entry.is_overdue(self.now)) {
            self.advance(&id, Phase::Running);
        }
        for id in self.containers.ids(|entry| entry.is_overdue(self.now)) {
            self.end(&id, End::NeverStarted);
        }
        self.events.extend(self.pods.settle(self.now).into_iter().map(LedgerEvent::PodSettled));
        self.parking.expire(self.now);
        self.queue.expire(self.now);
        self.stopped.expire(self.now);
        self.pods.expire(&self.containers, self.now);
    }
}
