//! Whose CPU request a container shows: its own, or its pod's.
//!
//! A pod can request CPUs as a whole (pod-level resources), and leave its containers without resources of their own.
//! kubelet then fills in the pod's, and NRI does not say that it has. So corepin infers it, once, when it first sees
//! the container. Resizes change the evidence afterwards, so the answer is stored and never worked out again.

use serde::{Deserialize, Serialize};

use super::{Container, Qos};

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

    /// `siblings` are the other live containers of the pod. `pod_millis` is the pod's request as the runtime gave it
    /// last, or 0 if that is not known.
    pub fn infer(container: &Container, siblings: &[&Container], pod_millis: u64) -> Self {
        let pod = &container.pod;
        let (request, shown) = (container.resources.millis(), container.shown_millis());
        let was_resized = pod.has_size(pod_millis) == Some(false);
        let is_the_pods = if was_resized {
            shows_size_of_resized_pod(container, siblings)
        } else {
            pod_millis > 0 && shown == pod_millis
        };
        if is_the_pods {
            return if shown > request { Self::PodLimit } else { Self::Pod };
        }
        let exceeds_the_pod = !was_resized && pod_millis > 0 && shown > pod_millis;
        if exceeds_the_pod && pod.qos == Some(Qos::Burstable) && container.restarts == 0 {
            return Self::BurstablePod;
        }
        Self::Container
    }
}

/// NRI goes on reporting the size that a pod was created with. Only the weight of its cgroup is current.
fn shows_size_of_resized_pod(container: &Container, siblings: &[&Container]) -> bool {
    let pod = &container.pod;
    let (request, shown) = (container.resources.millis(), container.shown_millis());
    if shown > request {
        return pod.has_size(shown) == Some(true) || shown == pod.millis;
    }
    let total = siblings.iter().map(|other| other.resources.millis()).fold(request, u64::saturating_add);
    if total > request && pod.has_size(total) == Some(true) {
        return false;
    }
    if pod.has_size(shown) == Some(true) {
        return true;
    }
    // kubelet raises the pod's cgroup first, and a container shows the pod's old size until its own turn. By then a
    // sibling may show the new size. Or else the requests add up to more than the pod's, which their own cannot.
    let sibling_was_first = siblings.iter().any(|other| pod.has_size(other.shown_millis()) == Some(true));
    let is_largest = siblings.iter().all(|other| other.resources.millis() <= request);
    let exceed_the_pod = pod.sizes().is_some_and(|sizes| request < *sizes.start() && total > *sizes.end());
    (sibling_was_first && shown == pod.millis) || (is_largest && exceed_the_pod)
}
