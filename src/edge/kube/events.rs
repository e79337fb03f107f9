//! Kubernetes Events: thinned out, rate-limited, and given up on rather than waited for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Complaints;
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

/// The namespace and the object. Pods that Kubernetes did not make are reported on the Node.
fn event(node: &str, Queued { time, notice }: &Queued) -> (String, Value) {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
    };
    let (namespace, object, message) = match &notice.subject {
        Some(pod) if is_name(&pod.namespace) && !pod.pod.is_empty() => {
            let object = json!({ "apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.pod, "uid": pod.uid });
            (pod.namespace.as_str(), object, format!("Container {}: {}", pod.container, notice.message))
        }
        other => {
            let prefix = other.as_ref().map(|subject| format!("{subject}: ")).unwrap_or_default();
            // `kubectl describe node` looks for the name in place of the UID, as kubelet writes it.
            (
                "default",
                json!({ "apiVersion": "v1", "kind": "Node", "name": node, "uid": node }),
                prefix + &notice.message,
            )
        }
    };
    let stamp = Timestamp::from_second(time.as_secs() as i64).unwrap_or_default().to_string();
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": { "generateName": "corepin-", "namespace": namespace },
        "involvedObject": object,
        "type": if notice.kind.is_warning() { "Warning" } else { "Normal" },
        "reason": notice.kind.name(),
        "message": text::bounded(&message, 1000),
        "source": { "component": "corepin", "host": node },
        "reportingComponent": "corepin",
        "reportingInstance": node,
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    });
    (namespace.to_owned(), event)
}

pub async fn send_all(client: &Client, node: &str, mut queue: mpsc::Receiver<Queued>, dropped: &AtomicU64) {
    let mut complaints = Complaints::new("send an Event");
    // A token bucket, kept as the time at which it will be full again.
    let mut full_at = Instant::now();
    while let Some(queued) = queue.recv().await {
        full_at = full_at.max(Instant::now()) + SUSTAINED_GAP;
        tokio::time::sleep(full_at.saturating_duration_since(Instant::now()).saturating_sub(SUSTAINED_GAP * BURST))
            .await;
        let (namespace, event) = event(node, &queued);
        let events = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/events"));
        let mut pauses = RETRY_PAUSES.iter();
        loop {
            let outcome =
                super::request(client, events.create(&Default::default(), event.to_string().into_bytes())).await;
            // A namespace that is being deleted will not take it later either.
            let rejected = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code < 429);
            let pause = pauses.next().filter(|_| !outcome.as_ref().is_err_and(rejected));
            match (complaints.check(outcome), pause) {
                (Some(()), _) => break,
                (None, Some(pause)) => tokio::time::sleep(*pause).await,
                (None, None) => {
                    dropped.fetch_add(1, Ordering::Relaxed);
                    break;
                }
            }
        }
    }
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
        let (namespace, object) = event("n1", &Queued { time: Time::ZERO, notice: refusal("../secrets") });
        assert_eq!((namespace.as_str(), &object["involvedObject"]["kind"]), ("default", &json!("Node")));
    }
}
