//! The pods that have a live container, or one that may be about to restart.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Containers, REMEMBERED_FOR};
use crate::engine::model::{Container, CpuSet, Millicores, NodeSet, Pod, PodUid, Requester, Time};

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
    resized_to: Option<Millicores>,
    /// By container name. A restart has the same requester as its first instance, whatever size that has by now.
    requesters: BTreeMap<String, Requester>,
    names: Names,
}

/// Invariant: the pod of every live container is here.
#[derive(Clone, Default)]
pub struct Pods {
    by_uid: BTreeMap<PodUid, Record>,
}

impl Pods {
    pub fn iter(&self) -> impl Iterator<Item = &Pod> {
        self.by_uid.values().map(|record| &record.pod)
    }

    /// Adds the pod, or notes that it is still in use.
    pub(super) fn touch(&mut self, pod: &Pod, now: Time) {
        let record = self.by_uid.entry(pod.uid.clone()).or_default();
        record.pod = pod.clone();
        record.last_seen = now;
    }

    /// Unlike `touch`, it keeps what is known of the pod, which may have a newer sandbox by now.
    pub(super) fn set_last_seen(&mut self, uid: &PodUid, now: Time) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.last_seen = now;
        }
    }

    pub fn get(&self, uid: &PodUid) -> Option<&Pod> {
        self.by_uid.get(uid).map(|record| &record.pod)
    }

    /// Call it at a container's first creation. If that brings the pod too, corepin will see all its containers.
    pub(super) fn add_if_new(&mut self, pod: &Pod, now: Time) {
        let new = || Record { pod: pod.clone(), last_seen: now, names: Names::StillComing, ..Record::default() };
        self.by_uid.entry(pod.uid.clone()).or_insert_with(new);
    }

    /// The UIDs of the new pods that have just settled.
    pub(super) fn settle(&mut self, now: Time) -> Vec<PodUid> {
        let mut uids = Vec::new();
        for (uid, record) in &mut self.by_uid {
            if record.names == Names::StillComing && now.saturating_sub(record.last_seen) >= SETTLES_AFTER {
                record.names = Names::Settled;
                uids.push(uid.clone());
            }
        }
        uids
    }

    pub fn has_settled(&self, uid: &PodUid) -> bool {
        self.by_uid.get(uid).is_some_and(|record| record.names == Names::Settled)
    }

    /// The names of all containers that the pod has had.
    pub fn container_names(&self, uid: &PodUid) -> Vec<String> {
        self.by_uid.get(uid).map(|record| record.requesters.keys().cloned().collect()).unwrap_or_default()
    }

    pub fn resized_to(&self, uid: &PodUid) -> Option<Millicores> {
        self.by_uid.get(uid)?.resized_to
    }

    pub(super) fn set_resized_to(&mut self, uid: &PodUid, request: Millicores) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.resized_to = Some(request);
        }
    }

    /// After a Synchronize. Resizes of the pods that stay may have been missed while corepin was not connected.
    pub(super) fn keep_listed(&mut self, listed: &BTreeSet<PodUid>) {
        self.by_uid.retain(|uid, _| listed.contains(uid));
        for record in self.by_uid.values_mut() {
            record.resized_to = None;
        }
    }

    pub fn requester(&self, container: &Container) -> Option<Requester> {
        self.by_uid.get(&container.pod.uid)?.requesters.get(&container.name).copied()
    }

    pub(super) fn set_requester(&mut self, uid: &PodUid, name: &str, requester: Requester) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.requesters.insert(name.to_owned(), requester);
        }
    }

    /// By pod UID, and then by container name.
    pub fn requesters(&self) -> impl Iterator<Item = (&Pod, &BTreeMap<String, Requester>)> {
        self.by_uid.values().map(|record| (&record.pod, &record.requesters))
    }

    pub(super) fn plan(&self, uid: &PodUid) -> Option<&Plan> {
        self.by_uid.get(uid)?.plan.as_ref()
    }

    /// Each plan, with its pod's UID.
    pub(super) fn plans(&self) -> impl Iterator<Item = (&PodUid, &Plan)> {
        self.by_uid.iter().filter_map(|(uid, record)| Some((uid, record.plan.as_ref()?)))
    }

    pub(super) fn set_plan(&mut self, uid: &PodUid, plan: Plan) {
        if let Some(record) = self.by_uid.get_mut(uid) {
            record.plan = Some(plan);
        }
    }

    pub(super) fn remove(&mut self, uid: &PodUid) {
        self.by_uid.remove(uid);
    }

    pub(super) fn expire(&mut self, containers: &Containers, now: Time) {
        let is_old = |since: Time| now.saturating_sub(since) >= REMEMBERED_FOR;
        self.by_uid.retain(|uid, record| containers.has_pod(uid) || !is_old(record.last_seen));
        for plan in self.by_uid.values_mut().filter_map(|record| record.plan.as_mut()) {
            // The pod keeps its nodes, but no longer holds CPUs back from other pods.
            if is_old(plan.since) {
                plan.cpus = CpuSet::new();
            }
        }
    }

    pub(super) fn check_invariant(&self, containers: &Containers) {
        for entry in containers.iter() {
            debug_assert!(self.by_uid.contains_key(&entry.container.pod.uid), "{} has no pod", entry.container.id);
        }
    }
}
