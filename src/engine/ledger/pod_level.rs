//! Pod-level resources. A pod can request CPUs as a whole, and leave its containers without requests of their own.
//!
//! NRI does not say so. Such a container just shows the pod's request as its own, or, if it has only a request, the
//! pod's limit. All such containers of a pod share one grant, the *pod-level grant*: the pod's request, less what its
//! other containers hold for themselves. The only container of an ordinary pod looks the same, and so does its
//! largest init container, and for them the rule gives the same result as any other would.

use super::{Containers, Entry, Grant, Ledger};
use crate::engine::model::{Container, CpuSet, Qos, millis_of_shares};

/// Whose CPU request a container shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Requester {
    Container,
    Pod,
    /// It has no request, and shows the limit of a Burstable pod. That is more than the pod has requested.
    PodLimit,
}

/// The amount that the container would have from its pod: its limit in a Guaranteed pod, and else its request.
pub(super) fn shown_millis(container: &Container) -> u64 {
    let request = container.resources.millis();
    match container.resources.limit().millis() {
        // kubelet gives no quota below 10m, whatever the limit.
        Some(limit) if container.pod.qos == Some(Qos::Guaranteed) && limit > 10 => request.max(limit),
        _ => request,
    }
}

/// `pod_millis` is the pod's request as NRI gave it last, or 0 if that is not known.
pub(super) fn requester(entry: &Entry, pod_millis: u64) -> Requester {
    let container = &entry.container;
    let pod = &container.pod;
    let shown = shown_millis(container);

    // NRI goes on reporting the size that a pod was created with. The weight that kubelet gives its cgroup is current.
    if pod.has_size(pod_millis) == Some(false) {
        return if pod.has_size(shown) == Some(true) { Requester::Pod } else { Requester::Container };
    }

    // A resize can give a container the size that its pod once had. Without the weight to show that the pod still has
    // it, what counts is the container's size at its creation.
    let was_resized = entry.created_shares != container.resources.shares;
    let limit_is_the_pods = shown > container.resources.millis();
    let use_first_size = pod.weight.is_none() && was_resized && !limit_is_the_pods;
    let shown = if use_first_size { millis_of_shares(entry.created_shares) } else { shown };
    if pod_millis == 0 {
        Requester::Container
    } else if shown == pod_millis {
        Requester::Pod
    } else if shown > pod_millis && pod.qos == Some(Qos::Burstable) && container.restarts == 0 {
        Requester::PodLimit
    } else {
        Requester::Container
    }
}

impl Containers {
    /// The pod's containers that show its request.
    pub fn pod_level(&self, uid: &str) -> impl Iterator<Item = &Entry> {
        self.of_pod(uid).filter(|entry| entry.is_pod_level())
    }

    /// The pod-level grant, as each of the containers that share it has it.
    pub fn pod_level_grants(&self, uid: &str) -> impl Iterator<Item = &Grant> {
        self.pod_level(uid).filter_map(Entry::grant)
    }

    /// What the pod's other containers hold for themselves.
    pub fn held_by_own_requests(&self, uid: &str) -> CpuSet {
        let held: Vec<CpuSet> = self.of_pod(uid).filter(|entry| !entry.is_pod_level()).map(Entry::held).collect();
        held.iter().collect()
    }
}

impl Ledger {
    /// Whether other containers of its pod have the same CPUs.
    pub(super) fn shares_grant(&self, entry: &Entry) -> bool {
        let sharers = self.containers.pod_level(&entry.container.pod.uid).filter(|other| !other.held().is_empty());
        entry.is_pod_level() && sharers.count() > 1
    }
}
