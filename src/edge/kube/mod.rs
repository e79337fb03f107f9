//! The edge that talks to the API server and to kubelet, from a thread of its own. It watches nothing.

mod configz;
mod events;
mod topology;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use configz::{Configz, KubeletUrl, Poller};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::sync::{mpsc, watch};
use topology::Wanted;

use crate::engine::ledger::Ledger;
use crate::engine::model::{Notice, Time};

const QUEUED_EVENTS: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Kube {
    node: String,
    events: mpsc::Sender<events::Queued>,
    /// `None` when Events are off.
    repeats: Option<events::Repeats>,
    topology: watch::Sender<Wanted>,
    dropped: Arc<AtomicU64>,
}

impl Kube {
    /// Without a `kubeconfig` it uses the pod's service account.
    pub fn start(
        node: &str,
        kubeconfig: Option<PathBuf>,
        sends_events: bool,
        poller: Option<Poller>,
    ) -> std::io::Result<Self> {
        let (events, queue) = mpsc::channel(QUEUED_EVENTS);
        let (topology, latest) = watch::channel(Wanted::Undecided);
        let dropped = Arc::new(AtomicU64::new(0));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (name, lost) = (node.to_owned(), dropped.clone());
        let work = async move {
            let write = async {
                let client = connect(kubeconfig.as_deref()).await;
                tokio::join!(events::send_all(&client, &name, queue, &lost), topology::publish(&client, &name, latest));
            };
            let read = async {
                if let Some(poller) = poller {
                    poller.run(&name, kubeconfig.as_deref()).await;
                }
            };
            tokio::join!(write, read);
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
        self.set_topology(Wanted::Object(topology::describe(&self.node, ledger)));
    }

    /// Has it deleted, so that no scheduler goes by figures that nobody keeps current.
    pub fn withdraw_topology(&self) {
        self.set_topology(Wanted::Deleted);
    }

    fn set_topology(&self, wanted: Wanted) {
        if *self.topology.borrow() != wanted {
            self.topology.send_replace(wanted);
        }
    }

    pub fn events_dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }
}

async fn load_config(kubeconfig: Option<&Path>) -> anyhow::Result<Config> {
    let mut config = match kubeconfig {
        Some(path) => {
            Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await?
        }
        None => Config::incluster_env()?,
    };
    // Each caller retries at its own pace. kube would add 15 quick tries to each, against an overloaded server.
    config.default_retry = false;
    Ok(config)
}

async fn connect(kubeconfig: Option<&Path>) -> Client {
    let attempt = async || -> anyhow::Result<Client> { Ok(Client::try_from(load_config(kubeconfig).await?)?) };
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
