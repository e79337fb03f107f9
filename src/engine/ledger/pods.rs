//! The pods that have a live container, or one that may be about to restart.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Containers, REMEMBERED_FOR};
use crate::engine::model::{Container, CpuSet, Id, NodeSet, Pod, Requester, Time};

/// When no container of a pod has come or gone for this long, it probably has them all.
const SETTLES_AFTER: Duration = Duration::from_secs(20);

/// With `scope: pod`: the CPUs that were picked out for the whole pod, and their nodes.
#[derive(Clone)]
pub(super) struct Plan {
    pub cpus: CpuSet,
    pub nodes: NodeSet,
    pub since: Time,
}

/// Whether corepin knows the names of all of a pod's containers.
#[derive(Clone, Copy, Default, PartialEq)]
enum Names {
    /// Some may have come and gone before corepin saw the pod.
    #[default]
    Unknown,
    StillComing,
    Settled,
}

#[derive(Clone, Default)]
struct Record {
    pod: Pod,
    /// When one of its containers last came or went.
    last_seen: Time,
    plan: Option<Plan>,
    /// Its CPU request, if the runtime has announced a resize of the pod.
    resized_millis: Option<u64>,
    /// By container name. A restart shows the same request as its first instance, whatever size that has by now.
    requesters: BTreeMap<String, Requester>,
    names: Names,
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
        let record = self.by_uid.entry(pod.uid.clone()).or_default();
        record.pod = pod.clone();
        record.last_seen = now;
    }

    /// Unlike `touch`, it keeps what is known of the pod, which may have a newer sandbox by now.
    pub fn set_last_seen(&mut self, uid: &str, now: Time) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.last_seen = now;
        }
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.by_uid.contains_key(uid)
    }

    pub fn set_new(&mut self, uid: &str) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.names = Names::StillComing;
        }
    }

    /// The UIDs of the new pods that have just settled.
    pub fn settle(&mut self, now: Time) -> Vec<Id> {
        let mut uids = Vec::new();
        for (uid, record) in &mut self.by_uid {
            if record.names == Names::StillComing && now.saturating_sub(record.last_seen) >= SETTLES_AFTER {
                record.names = Names::Settled;
                uids.push(uid.clone());
            }
        }
        uids
    }

    pub fn has_settled(&self, uid: &str) -> bool {
        self.by_uid.get(uid).is_some_and(|record| record.names == Names::Settled)
    }

    /// The names of all containers that the pod has had.
    pub fn container_names(&self, uid: &str) -> Vec<String> {
        self.by_uid.get(uid).map(|record| record.requesters.keys().cloned().collect()).unwrap_or_default()
    }

    pub fn resized_millis(&self, uid: &str) -> Option<u64> {
        self.by_uid.get(uid)?.resized_millis
    }

    pub fn set_resized_millis(&mut self, uid: &str, millis: u64) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.resized_millis = Some(millis);
        }
    }

    /// Later resizes may have been missed while corepin was not connected.
    pub fn forget_resizes(&mut self) {
        for record in self.by_uid.values_mut() {
            record.resized_millis = None;
        }
    }

    pub fn requester(&self, container: &Container) -> Option<Requester> {
        self.by_uid.get(&container.pod.uid)?.requesters.get(&container.name).copied()
    }

    pub fn set_requester(&mut self, uid: &str, name: &str, requester: Requester) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.requesters.insert(name.to_owned(), requester);
        }
    }

    /// By pod UID, and then by container name.
    pub fn requesters(&self) -> impl Iterator<Item = (&Pod, &BTreeMap<String, Requester>)> {
        self.by_uid.values().map(|record| (&record.pod, &record.requesters))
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
