//! Writes the CpuMap when it has changed: soon if the change matters to scheduling, and otherwise after a while.

use std::time::Duration;

use anyhow::Result;
use kube::Client;
use kube::api::{DeleteParams, GetParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::api::{self, RECHECK_INTERVAL, Troubles};
use crate::engine::report::State;
use crate::engine::report::cpumap::{CPUMAPS, WRITE_ACTION};

/// Changes to these keys are written at once for a burst, and then once in `SUSTAINED_GAP`.
const URGENT_KEYS: [&str; 5] = ["state", "summary", "pools", "pinned", "waiting"];
const BURST: u32 = 10;
const SUSTAINED_GAP: Duration = Duration::from_secs(30);
/// For the other keys, above all the shared containers and the loans.
const ROUTINE_GAP: Duration = Duration::from_secs(60);

/// When the next write is allowed.
struct Pace {
    last_write: Instant,
    /// A token bucket, kept as the time at which it will be full again.
    full_at: Instant,
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self { last_write: now, full_at: now }
    }

    fn wrote(&mut self, now: Instant) {
        self.last_write = now;
        self.full_at = self.full_at.max(now) + SUSTAINED_GAP;
    }

    /// How long to wait before replacing `written` with `wanted`. `None` if they are the same.
    fn delay(&self, now: Instant, written: &Value, wanted: &Value) -> Option<Duration> {
        let keys = wanted.as_object().into_iter().flat_map(|fields| fields.keys());
        let delay_for = |key: &String| {
            if URGENT_KEYS.contains(&key.as_str()) {
                self.full_at.saturating_duration_since(now).saturating_sub(SUSTAINED_GAP * (BURST - 1))
            } else {
                (self.last_write + ROUTINE_GAP).saturating_duration_since(now)
            }
        };
        keys.filter(|key| written[key] != wanted[key]).map(delay_for).min()
    }
}

struct Writer<'a> {
    client: &'a Client,
    node: &'a str,
    /// As the API server has it, or as it is to be created. `None` if it has to be read.
    object: Option<Value>,
    pace: Pace,
}

impl Writer<'_> {
    /// Returns the time until a change is due that it has held back.
    async fn write_if_due(&mut self, status: &Value) -> Result<Option<Duration>> {
        if status.is_null() {
            api::send_if_exists(self.client, Request::new(CPUMAPS).delete(self.node, &DeleteParams::default())?)
                .await?;
            return Ok(None);
        }
        // After a failure it is `None`, so that the next attempt reads it afresh.
        let mut object = match self.object.take() {
            Some(object) => object,
            None => self.read().await?,
        };
        let delay = self.pace.delay(Instant::now(), &object["status"], status);
        let is_due = delay.is_some_and(|delay| delay.is_zero() || is_stopped(status));
        if !is_due {
            self.object = Some(object);
            return Ok(delay);
        }
        object["status"] = status.clone();
        let (objects, body) = (Request::new(CPUMAPS), object.to_string().into_bytes());
        let params = PostParams { field_manager: Some("corepin".into()), ..PostParams::default() };
        let request = if object["metadata"]["resourceVersion"].is_null() {
            objects.create(&params, body)?
        } else {
            objects.replace(self.node, &params, body)?
        };
        let mut stored = api::send(self.client, request).await?;
        // What was sent, so that nothing which the API server drops or adds can look like a change.
        object["metadata"] =
            stored.get_mut("metadata").filter(|it| it.is_object()).map(Value::take).unwrap_or_default();
        self.object = Some(object);
        self.pace.wrote(Instant::now());
        Ok(None)
    }

    async fn read(&self) -> Result<Value> {
        let request = Request::new(CPUMAPS).get(self.node, &GetParams::default())?;
        let found = api::send_if_exists(self.client, request).await?;
        if let Some(object) = found.filter(|object| object["metadata"].is_object()) {
            return Ok(object);
        }
        // Read each time: a Node that registers anew has a new UID, and the old one has had the CpuMap deleted.
        let owner = api::owner_reference(self.client, self.node).await?;
        Ok(json!({
            "apiVersion": "corepin.nri/v1alpha1",
            "kind": "CpuMap",
            "metadata": {
                "name": self.node,
                "labels": { "app.kubernetes.io/managed-by": "corepin" },
                "ownerReferences": [owner],
            },
        }))
    }
}

/// `latest` is the object's `status`, or null if it is to be deleted. Returns once corepin has stopped and the CpuMap
/// says so.
pub async fn keep_current(
    client: &Client,
    node: &str,
    mut latest: watch::Receiver<Option<Value>>,
    troubles: &Troubles,
) {
    let mut retries =
        troubles.retries_of(WRITE_ACTION, "check its CRD and corepin's rights, which helm upgrade restores");
    let mut writer = Writer { client, node, object: None, pace: Pace::new(Instant::now()) };
    let mut recheck_at = Instant::now();
    let mut pause = RECHECK_INTERVAL;
    while !matches!(tokio::time::timeout(pause, latest.changed()).await, Ok(Err(_))) {
        let Some(status) = latest.borrow_and_update().clone() else { continue };
        if Instant::now() >= recheck_at {
            writer.object = None;
            recheck_at = Instant::now() + api::spread(RECHECK_INTERVAL, node);
        }
        let outcome = writer.write_if_due(&status).await;
        if is_stopped(&status) {
            return;
        }
        let held_back = outcome.as_ref().ok().copied().flatten();
        pause = held_back.unwrap_or(recheck_at.saturating_duration_since(Instant::now()));
        if let Some(retry_after) = retries.after(outcome.map(drop)) {
            // Further changes do not hurry a retry, or a busy fleet would flood an API server that is in trouble.
            let mut stops = latest.clone();
            let stopped = stops.wait_for(|status| status.as_ref().is_some_and(is_stopped));
            let _ = tokio::time::timeout(api::spread(retry_after, node), stopped).await;
            pause = Duration::ZERO;
        }
    }
}

fn is_stopped(status: &Value) -> bool {
    status.is_null() || status["state"] == json!(State::Stopped)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::report::Report;
    use crate::engine::report::cpumap::tests::{report, status};

    /// Each second the node is in a state that it has never been in before.
    fn writes_in_an_hour(change: impl Fn(&mut Report, usize)) -> usize {
        let start = Instant::now();
        let (mut pace, mut written, mut writes) = (Pace::new(start), status(report("")), 0);
        for second in 1..=3600 {
            let mut changed = report("");
            change(&mut changed, second);
            let (now, wanted) = (start + Duration::from_secs(second as u64), status(changed));
            if pace.delay(now, &written, &wanted) == Some(Duration::ZERO) {
                pace.wrote(now);
                written = wanted;
                writes += 1;
            }
        }
        writes
    }

    #[test]
    fn the_rate_of_writes_has_a_ceiling_for_each_kind_of_change() {
        assert_eq!(writes_in_an_hour(|_, _| {}), 0);
        assert_eq!(writes_in_an_hour(|node, second| *node = report(&(2 + second % 7).to_string())), 60);
        assert_eq!(writes_in_an_hour(|node, second| node.containers[7].subject.pod = second.to_string()), 60);
        assert_eq!(writes_in_an_hour(|node, second| node.containers[0].subject.pod = second.to_string()), 129);
    }
}
