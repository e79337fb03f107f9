//! The pods that have a live container, or one that may be about to restart.

use std::collections::BTreeMap;

use super::{Containers, REMEMBERED_FOR};
use crate::engine::model::{CpuSet, Id, NodeSet, Pod, Time};

/// With `scope: pod`: the CPUs that were picked out for the whole pod, and their nodes.
#[derive(Clone)]
pub(super) struct Plan {
    pub cpus: CpuSet,
    pub nodes: NodeSet,
    pub since: Time,
}

#[derive(Clone)]
struct Record {
    pod: Pod,
    /// When one of its containers last came or went.
    last_seen: Time,
    plan: Option<Plan>,
}

/// Invariant: the pod of every live container is here.
#[derive(Clone, Default)]
pub(super) struct Pods {
    by_uid: BTreeMap<Id, Record>,
}

impl Pods {
    pub fn iter(&self) -> impl Iterator<Item = &Pod> {
        self.by_uid.values().map(|record| &record.pod)
    }

    /// Adds the pod, or notes that it is still in use.
    pub fn touch(&mut self, pod: &Pod, now: Time) {
        let plan = self.by_uid.remove(&pod.uid).and_then(|record| record.plan);
        self.by_uid.insert(pod.uid.clone(), Record { pod: pod.clone(), last_seen: now, plan });
    }

    pub fn plan(&self, uid: &str) -> Option<&Plan> {
        self.by_uid.get(uid)?.plan.as_ref()
    }

    /// Each plan, with its pod's UID.
    pub fn plans(&self) -> impl Iterator<Item = (&Id, &Plan)> {
        self.by_uid.iter().filter_map(|(uid, record)| Some((uid, record.plan.as_ref()?)))
    }

    pub fn set_plan(&mut self, uid: &str, plan: Plan) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.plan = Some(plan);
        }
    }

    /// Forgets the pods that are `gone`, unless they have a live container.
    pub fn remove_where(&mut self, containers: &Containers, gone: impl Fn(&Pod) -> bool) {
        self.by_uid.retain(|uid, record| containers.has_pod(uid) || !gone(&record.pod));
    }

    pub fn expire(&mut self, containers: &Containers, now: Time) {
        let is_old = |since: Time| now.saturating_sub(since) >= REMEMBERED_FOR;
        self.by_uid.retain(|uid, record| containers.has_pod(uid) || !is_old(record.last_seen));
        for plan in self.by_uid.values_mut().filter_map(|record| record.plan.as_mut()) {
            // The pod keeps its nodes, but no longer holds CPUs back from other pods.
            if is_old(plan.since) {
                plan.cpus = CpuSet::new();
            }
        }
    }

    pub fn check_invariant(&self, containers: &Containers) {
        for entry in containers.iter() {
            debug_assert!(self.by_uid.contains_key(&entry.container.pod.uid), "{} has no pod", entry.container.id);
        }
    }
}
