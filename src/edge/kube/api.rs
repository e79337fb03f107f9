//! What the writers to the API server share: requests, failures, and the pace of retries.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::Stream;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{GetParams, WatchEvent};
use kube::core::Request;
use serde_json::{Value, json};
use xxhash_rust::xxh64::xxh64;

use crate::engine::model::Time;
use crate::util::text;

pub const NODES: &str = "/api/v1/nodes";
/// An object that corepin does not watch is read again this often, to find changes that others made.
pub const RECHECK_INTERVAL: Duration = Duration::from_secs(900);
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The API server sends a watch a bookmark every minute. One that stays silent for this long is dead.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(280);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(REQUEST_TIMEOUT, request).await??)
}

pub async fn send(client: &Client, request: hyper::Request<Vec<u8>>) -> Result<Value> {
    Ok(serde_json::from_str(&with_timeout(client.request_text(request)).await?)?)
}

/// `None` if the object does not exist.
pub async fn send_if_exists(client: &Client, request: hyper::Request<Vec<u8>>) -> Result<Option<Value>> {
    match send(client, request).await {
        Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// `selector` is a field selector, escaped for a URL. From the version `0`, the watch begins with all that exists.
pub async fn watch(
    client: &Client,
    objects: &str,
    selector: &str,
    version: &str,
) -> Result<impl Stream<Item = kube::Result<WatchEvent<Value>>> + use<>> {
    let url =
        format!("{objects}?watch=true&allowWatchBookmarks=true&resourceVersion={version}&fieldSelector={selector}");
    with_timeout(client.request_events(hyper::Request::get(url).body(Vec::new())?)).await
}

/// Makes an object go when its Node does.
pub async fn owner_reference(client: &Client, node: &str) -> Result<Value> {
    let found = send(client, Request::new(NODES).get_metadata(node, &GetParams::default())?).await?;
    let uid = found["metadata"]["uid"].as_str().context("the Node has no UID")?;
    Ok(json!({ "apiVersion": "v1", "kind": "Node", "name": node, "uid": uid }))
}

pub fn timestamp(time: Time) -> meta::Time {
    meta::Time(Timestamp::from_second(time.as_secs() as i64).unwrap_or_default())
}

fn describe(error: &anyhow::Error) -> String {
    let message = match error.downcast_ref() {
        Some(kube::Error::Api(status)) => format!("the API server answers {}: {}", status.code, status.message.trim()),
        _ => error.root_cause().to_string(),
    };
    text::bounded(&message, 300)
}

/// The error, with advice that fits it. `if_denied` is for an API server that answers, and refuses or lacks the object.
pub fn describe_with_remedy(error: &anyhow::Error, if_denied: &str) -> String {
    const UNREACHABLE: &str = "check that this node can reach the API server; corepin keeps trying";
    let remedy = match error.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 429 || status.code >= 500 => {
            "the API server is overloaded or failing; corepin keeps trying"
        }
        Some(kube::Error::Api(status)) if status.code == 401 => "check corepin's service account and its token",
        Some(kube::Error::Api(status)) if status.code == 409 => "check whether something else writes that object",
        Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => UNREACHABLE,
        None if error.is::<tokio::time::error::Elapsed>() => UNREACHABLE,
        _ => if_denied,
    };
    format!("{}; {remedy}", describe(error))
}

/// Lengthens a pause by up to a quarter, differently on each node, so that a fleet does not act in step.
pub fn spread(pause: Duration, node: &str) -> Duration {
    pause + pause * (xxh64(node.as_bytes(), 0) % 250) as u32 / 1000
}

/// What is failing right now, by the action.
#[derive(Clone, Default)]
pub struct Troubles(Arc<Mutex<BTreeMap<&'static str, String>>>);

impl Troubles {
    pub fn messages(&self) -> Vec<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }

    pub fn retries_of(&self, action: &'static str, remedy: &'static str) -> Retries {
        Retries { troubles: self.clone(), action, remedy, failures: 0 }
    }
}

/// Counts the failures in a row of one action.
pub struct Retries {
    troubles: Troubles,
    action: &'static str,
    remedy: &'static str,
    failures: u32,
}

impl Retries {
    /// After a failure, returns how long to pause.
    pub fn after(&mut self, outcome: Result<()>) -> Option<Duration> {
        let mut troubles = self.troubles.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Err(error) = outcome else {
            self.failures = 0;
            troubles.remove(self.action);
            return None;
        };
        self.failures = self.failures.saturating_add(1);
        // One failure is normal, as when someone else has just changed the object.
        if self.failures > 1 {
            troubles
                .insert(self.action, format!("cannot {}: {}", self.action, describe_with_remedy(&error, self.remedy)));
        }
        Some(LONGEST_RETRY.min(FIRST_RETRY * 2u32.saturating_pow(self.failures - 1)))
    }
}

/// Logs a failure once, and again only after a success.
pub struct FailureLog {
    action: &'static str,
    failing: bool,
}

impl FailureLog {
    pub fn new(action: &'static str) -> Self {
        Self { action, failing: false }
    }

    pub fn check<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        if let Err(error) = &outcome
            && !self.failing
        {
            let error = text::bounded(&format!("{error:#}"), 400);
            tracing::warn!(error, "cannot {}; pinning is not affected", self.action);
        }
        self.failing = outcome.is_err();
        outcome.ok()
    }
}
