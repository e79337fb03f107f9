//! Whose CPU request a container shows: its own, or its pod's.
//!
//! A pod can request CPUs as a whole (pod-level resources), and leave its containers without resources of their own.
//! kubelet then fills in the pod's, and NRI does not say that it has. So corepin infers it, once, when it first sees
//! the container. Resizes change the evidence afterwards, so the answer is stored and never worked out again.

use serde::{Deserialize, Serialize};

use super::{Container, Millicores, Qos};

/// Stored by name, in the state file and in an annotation of the container: add to these, never rename them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Requester {
    /// Its request and its limit are its own.
    Container,
    /// Both are the pod's. The only container of an ordinary pod looks the same, and so does its largest init
    /// container. For them it makes no difference.
    Pod,
    /// It has a request of its own, and the pod's limit.
    PodLimit,
    /// It has no request, and shows the limit of a Burstable pod. That is more than the pod has requested.
    BurstablePod,
}

impl Requester {
    /// Whether the container shares its pod's pod-level grant.
    pub fn is_pod_level(self) -> bool {
        matches!(self, Self::Pod | Self::PodLimit)
    }

    /// `siblings` are the other live containers of the pod. `pod_request` is the pod's request as the runtime gave it
    /// last, or 0 if that is not known.
    pub fn infer(container: &Container, siblings: &[&Container], pod_request: Millicores) -> Self {
        let pod = &container.pod;
        let (request, effective) = (container.resources.request(), container.effective_request());
        let was_resized = pod.has_size(pod_request) == Some(false);
        let is_the_pods = if was_resized {
            shows_size_of_resized_pod(container, siblings)
        } else {
            pod_request > Millicores::ZERO && effective == pod_request
        };
        if is_the_pods {
            return if effective > request { Self::PodLimit } else { Self::Pod };
        }
        let exceeds_the_pod = !was_resized && pod_request > Millicores::ZERO && effective > pod_request;
        if exceeds_the_pod && pod.qos == Some(Qos::Burstable) && container.restarts == 0 {
            return Self::BurstablePod;
        }
        Self::Container
    }
}

/// NRI goes on reporting the size that a pod was created with. Only the weight of its cgroup is current.
fn shows_size_of_resized_pod(container: &Container, siblings: &[&Container]) -> bool {
    let pod = &container.pod;
    let (request, effective) = (container.resources.request(), container.effective_request());
    if effective > request {
        return pod.has_size(effective) == Some(true) || effective == pod.request;
    }
    let total = request + siblings.iter().map(|other| other.resources.request()).sum();
    if total > request && pod.has_size(total) == Some(true) {
        return false;
    }
    if pod.has_size(effective) == Some(true) {
        return true;
    }
    // kubelet raises the pod's cgroup first, and a container shows the pod's old size until its own turn. By then a
    // sibling may show the new size. Or else the requests add up to more than the pod's, which their own cannot.
    let sibling_was_first = siblings.iter().any(|other| pod.has_size(other.effective_request()) == Some(true));
    let is_largest = siblings.iter().all(|other| other.resources.request() <= request);
    let exceed_the_pod = pod.sizes().is_some_and(|sizes| request < *sizes.start() && total > *sizes.end());
    (sibling_was_first && effective == pod.request) || (is_largest && exceed_the_pod)
}
