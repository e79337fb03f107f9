//! The edge that writes to the API server, from a thread of its own. It never reads or watches anything.

mod events;
mod topology;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;
use tokio::sync::{mpsc, watch};

use crate::engine::ledger::Ledger;
use crate::engine::model::{Notice, Time};

const QUEUED_EVENTS: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Kube {
    node: String,
    events: mpsc::Sender<events::Queued>,
    /// `None` when Events are off.
    repeats: Option<events::Repeats>,
    topology: watch::Sender<Value>,
    dropped: Arc<AtomicU64>,
}

impl Kube {
    /// Without a `kubeconfig` it uses the pod's service account.
    pub fn start(node: &str, kubeconfig: Option<PathBuf>, sends_events: bool) -> std::io::Result<Self> {
        let (events, queue) = mpsc::channel(QUEUED_EVENTS);
        let (topology, latest) = watch::channel(Value::Null);
        let dropped = Arc::new(AtomicU64::new(0));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (name, lost) = (node.to_owned(), dropped.clone());
        let work = async move {
            let client = connect(kubeconfig).await;
            tokio::join!(events::send_all(&client, &name, queue, &lost), topology::publish(&client, &name, latest));
        };
        std::thread::Builder::new().name("kube".into()).spawn(move || runtime.block_on(work))?;
        Ok(Self {
            node: node.to_owned(),
            events,
            repeats: sends_events.then(events::Repeats::default),
            topology,
            dropped,
        })
    }

    pub fn event(&mut self, now: Time, notice: &Notice) {
        let Some(queued) = self.repeats.as_mut().and_then(|repeats| repeats.admit(now, notice)) else { return };
        if self.events.try_send(queued).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Has the NodeResourceTopology written, if it has changed.
    pub fn publish_topology(&self, ledger: &Ledger) {
        let object = topology::describe(&self.node, ledger);
        if *self.topology.borrow() != object {
            self.topology.send_replace(object);
        }
    }

    pub fn events_dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }
}

async fn connect(kubeconfig: Option<PathBuf>) -> Client {
    let attempt = async || -> anyhow::Result<Client> {
        let config = match &kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await?
            }
            None => Config::incluster_env()?,
        };
        Ok(Client::try_from(config)?)
    };
    let mut failures = FailureLog::new("set up the Kubernetes client");
    loop {
        if let Some(client) = failures.check(attempt().await) {
            return client;
        }
        tokio::time::sleep(Duration::from_secs(30)).await;
    }
}

async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(REQUEST_TIMEOUT, request).await??)
}

/// Logs a failure once, and again only after a success.
struct FailureLog {
    action: &'static str,
    failing: bool,
}

impl FailureLog {
    fn new(action: &'static str) -> Self {
        Self { action, failing: false }
    }

    fn check<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        if let Err(error) = &outcome
            && !self.failing
        {
            let error = crate::util::text::bounded(&format!("{error:#}"), 400);
            tracing::warn!(error, "cannot {}; pinning is not affected", self.action);
        }
        self.failing = outcome.is_err();
        outcome.ok()
    }
}
