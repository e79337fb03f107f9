//! Kubernetes Events: thinned out, rate-limited, and given up on rather than waited for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::api::{self, FailureLog};
use crate::engine::model::{Notice, Time};
use crate::util::text;

const BURST: u32 = 25;
const SUSTAINED_GAP: Duration = Duration::from_secs(1);
const RETRY_PAUSES: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(5), Duration::from_secs(20)];
/// The same warning about the same container is sent once in this time.
const REPEAT_AFTER: Duration = Duration::from_secs(300);
const MAX_REMEMBERED: usize = 1024;

pub struct Queued {
    time: Time,
    notice: Notice,
}

/// When each container's warnings were last sent. kubelet retries a refused pod every few seconds.
#[derive(Default)]
pub struct Repeats(HashMap<String, Time>);

impl Repeats {
    pub fn admit(&mut self, now: Time, notice: &Notice) -> Option<Queued> {
        if notice.kind.is_routine() {
            return None;
        }
        if let Some(subject) = notice.subject.as_ref().filter(|_| notice.kind.is_warning()) {
            if self.0.len() >= MAX_REMEMBERED {
                self.0.clear();
            }
            let key = format!("{}/{}/{}", subject.uid, subject.container, notice.message);
            if self.0.get(&key).is_some_and(|sent| now.saturating_sub(*sent) < REPEAT_AFTER) {
                return None;
            }
            self.0.insert(key, now);
        }
        Some(Queued { time: now, notice: notice.clone() })
    }
}

/// Pods that Kubernetes did not make are reported on the Node.
fn event(node: &str, Queued { time, notice }: &Queued) -> Event {
    let reference = |kind: &str, name: &str, uid: &str| ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..Default::default()
    };
    // `kubectl describe node` looks for the name in place of the UID, as kubelet writes it.
    let the_node = reference("Node", node, node);
    let (object, message) = match &notice.subject {
        Some(subject) if text::is_object_name(&subject.namespace) && !subject.pod.is_empty() => {
            let mut pod = reference("Pod", &subject.pod, &subject.uid);
            pod.namespace = Some(subject.namespace.clone());
            let who = if subject.container.is_empty() {
                "The pod".into()
            } else {
                format!("Container {}:", subject.container)
            };
            (pod, format!("{who} {}", notice.message))
        }
        Some(subject) => (the_node, format!("{subject}: {}", notice.message)),
        None => (the_node, notice.message.clone()),
    };
    let namespace = object.namespace.clone().unwrap_or_else(|| "default".into());
    let timestamp = api::timestamp(*time);
    Event {
        metadata: ObjectMeta {
            generate_name: Some("corepin-".into()),
            namespace: Some(namespace),
            ..Default::default()
        },
        involved_object: object,
        type_: Some(if notice.kind.is_warning() { "Warning" } else { "Normal" }.into()),
        reason: Some(notice.kind.name().into()),
        message: Some(text::bounded(&message, 1000)),
        source: Some(EventSource { component: Some("corepin".into()), host: Some(node.into()) }),
        reporting_component: Some("corepin".into()),
        reporting_instance: Some(node.into()),
        first_timestamp: Some(timestamp.clone()),
        last_timestamp: Some(timestamp),
        count: Some(1),
        ..Default::default()
    }
}

pub async fn send_all(client: &Client, node: &str, mut queue: mpsc::Receiver<Queued>, dropped: &AtomicU64) {
    let mut failures = FailureLog::new("send an Event");
    // A token bucket, kept as the time at which it will be full again.
    let mut full_at = Instant::now();
    while let Some(queued) = queue.recv().await {
        full_at = full_at.max(Instant::now()) + SUSTAINED_GAP;
        let until_full = full_at.saturating_duration_since(Instant::now());
        tokio::time::sleep(until_full.saturating_sub(SUSTAINED_GAP * BURST)).await;
        if !send(client, &event(node, &queued), &mut failures).await {
            dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// Tries a few times, and returns whether the API server took the Event.
async fn send(client: &Client, event: &Event, failures: &mut FailureLog) -> bool {
    let events = Api::<Event>::namespaced(client.clone(), event.metadata.namespace.as_deref().unwrap_or_default());
    let mut pauses = RETRY_PAUSES.into_iter();
    loop {
        let outcome = api::with_timeout(events.create(&PostParams::default(), event)).await;
        let is_final = outcome.as_ref().is_err_and(is_rejection);
        if failures.check(outcome).is_some() {
            return true;
        }
        match pauses.next() {
            Some(pause) if !is_final => tokio::time::sleep(pause).await,
            _ => return false,
        }
    }
}

/// An answer that a retry would get too, as from a namespace that is being deleted. 429 and 5xx are temporary.
fn is_rejection(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code < 429)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::{Kind, Subject};

    fn refusal(namespace: &str) -> Notice {
        let subject =
            Subject { namespace: namespace.into(), pod: "db".into(), uid: "u".into(), container: "app".into() };
        Notice { kind: Kind::Refused("x"), subject: Some(subject), message: "no".into() }
    }

    #[test]
    fn a_repeated_refusal_is_sent_every_five_minutes() {
        let mut repeats = Repeats::default();
        let sent = (0..700).filter(|second| repeats.admit(Duration::from_secs(*second), &refusal("a")).is_some());
        assert_eq!(sent.collect::<Vec<_>>(), [0, 300, 600]);
    }

    #[test]
    fn a_namespace_cannot_steer_the_request() {
        let event = event("n1", &Queued { time: Time::ZERO, notice: refusal("../secrets") });
        assert_eq!(event.metadata.namespace.unwrap(), "default");
        assert_eq!(event.involved_object.kind.unwrap(), "Node");
    }
}
