//! A container's way from its start to its removal. Every handler is idempotent and takes events in any order.

use std::time::Duration;

use super::{Ledger, MAX_CONTAINERS, Park, Phase, subject};
use crate::engine::model::{CpuSet, Id, Kind, Notice};

/// How long CPUs stay parked, and how long stopped containers and empty pods are remembered.
const MEMORY_SPAN: Duration = Duration::from_secs(600);
/// How long a create may wait for its start. Runtimes report nothing for most failed creates.
const CREATE_EXPIRY: Duration = Duration::from_secs(60);

impl Ledger {
    /// Notes a post-create, start or post-start.
    pub fn reach(&mut self, id: &str, phase: Phase) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        let first_start = entry.phase < Phase::Starting && phase >= Phase::Starting && !entry.restart;
        if entry.phase == Phase::Creating {
            entry.carried = Vec::new();
        }
        if phase > entry.phase {
            (entry.phase, entry.since) = (phase, self.now);
        }
        if first_start && entry.seat.grant().is_some() {
            let uid = entry.container.pod.uid.clone();
            self.end_parking(&uid);
        }
    }

    pub(super) fn end_parking(&mut self, pod_uid: &Id) {
        self.parks.retain(|(owner, _), _| owner != pod_uid);
    }

    pub fn stop(&mut self, id: &str) {
        self.retire(id, "stopped");
        self.depart(id.into());
    }

    pub fn remove(&mut self, id: &str) {
        self.stop(id);
        self.parks.retain(|_, park| *park.instance != *id);
    }

    pub fn stop_pod(&mut self, sandbox: &str) {
        for id in self.ids(|entry| *entry.container.pod.sandbox == *sandbox) {
            self.retire(&id, "stopped with its pod");
        }
        self.parks.retain(|_, park| *park.sandbox != *sandbox);
        self.pods.retain(|_, record| *record.pod.sandbox != *sandbox || !record.members.is_empty());
    }

    /// Ends a container for good: its CPUs go back to the shared pool, parked for a restart.
    pub fn retire(&mut self, id: &str, what_happened: &str) {
        if let Some(id) = self.release(id, Kind::Stopped, what_happened) {
            self.depart(id);
        }
    }

    fn depart(&mut self, id: Id) {
        if self.departed.len() >= MAX_CONTAINERS {
            let mut times: Vec<_> = self.departed.values().copied().collect();
            let median = *times.select_nth_unstable(MAX_CONTAINERS / 2).1;
            self.departed.retain(|_, since| *since > median);
        }
        self.departed.insert(id, self.now);
    }

    pub(super) fn release(&mut self, id: &str, kind: Kind, what_happened: &str) -> Option<Id> {
        let entry = self.take(id)?;
        self.void_updates(&entry.carried);
        let container = &entry.container;
        let mut message = what_happened.to_owned();
        if let Some(grant) = entry.settled_grant() {
            message += &format!("; CPUs {} are shared again", grant.cpus);
            if entry.restart || entry.phase >= Phase::Starting {
                let (instance, sandbox) = (container.id.clone(), container.pod.sandbox.clone());
                let park = Park { cpus: grant.cpus.clone(), instance, sandbox, since: self.now };
                self.parks.insert((container.pod.uid.clone(), container.name.clone()), park);
            }
        }
        self.announce(Notice { kind, subject: Some(subject(container)), message });
        Some(entry.container.id)
    }

    /// Lets time end what no event will.
    pub fn expire(&mut self) {
        let now = self.now;
        for id in self.ids(|entry| entry.phase < Phase::Running && now.saturating_sub(entry.since) >= CREATE_EXPIRY) {
            let entry = &self.entries[&id];
            if entry.phase == Phase::Starting {
                self.started(&id, None);
            } else {
                // It is not marked as departed: should it start after all, it is taken in again.
                let kind = if entry.seat.grant().is_some() { Kind::Expired } else { Kind::Stopped };
                self.release(&id, kind, "was created but never started");
            }
        }
        let recent = |since: &Duration| now.saturating_sub(*since) < MEMORY_SPAN;
        self.parks.retain(|_, park| recent(&park.since));
        self.departed.retain(|_, since| recent(since));
        self.pods.retain(|_, record| !record.members.is_empty() || recent(&record.last_seen));
        for plan in self.pods.values_mut().filter_map(|record| record.plan.as_mut()) {
            if !recent(&plan.since) {
                plan.cpus = CpuSet::new();
            }
        }
    }
}
