//! The edge that talks to the API server and to kubelet, from a thread of its own.

mod api;
mod claims;
mod configz;
mod cpumap;
mod events;
mod fate;
mod node;
mod pods;
mod selection;
mod slices;
mod topology;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use api::Troubles;
pub use claims::ClaimReader;
pub use configz::{Configz, KubeletUrl, Poller};
use fate::FateFinder;
pub use fate::{DaemonSetName, Fate};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use node::NodeWriter;
pub use node::{Readiness, TaintKey};
use pods::Pods;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use topology::Wanted;

use crate::engine::model::{Notice, Time};
use crate::engine::outputs::capacity::Capacity;
use crate::engine::outputs::reschedule::{Outcome, Task};
use crate::engine::outputs::zones::Zones;
use crate::engine::report::cpumap::CpuMap;

const QUEUED_EVENTS: usize = 256;

pub struct Settings {
    pub node: String,
    /// Without one, the pod's service account is used.
    pub kubeconfig: Option<PathBuf>,
    pub sends_events: bool,
    pub startup_taint: Option<TaintKey>,
    pub sets_condition: bool,
    pub daemonset: Option<DaemonSetName>,
}

/// The daemon's end. Only `finish` waits.
pub struct Kube {
    node: String,
    events: mpsc::Sender<events::Queued>,
    /// `None` when Events are off.
    repeats: Option<events::Repeats>,
    dropped: Arc<AtomicU64>,
    topology: watch::Sender<Wanted>,
    readiness: watch::Sender<Option<Readiness>>,
    cpumap: watch::Sender<Option<Value>>,
    tasks: mpsc::Sender<Task>,
    outcomes: mpsc::Receiver<Outcome>,
    fate_questions: mpsc::Sender<oneshot::Sender<Fate>>,
    capacity: watch::Sender<Option<Capacity>>,
    claim_questions: mpsc::Sender<claims::Question>,
    troubles: Troubles,
    sets_condition: bool,
}

/// The thread's end.
struct Inbox {
    events: mpsc::Receiver<events::Queued>,
    dropped: Arc<AtomicU64>,
    topology: watch::Receiver<Wanted>,
    readiness: watch::Receiver<Option<Readiness>>,
    cpumap: watch::Receiver<Option<Value>>,
    tasks: mpsc::Receiver<Task>,
    outcomes: mpsc::Sender<Outcome>,
    fate_questions: mpsc::Receiver<oneshot::Sender<Fate>>,
    capacity: watch::Receiver<Option<Capacity>>,
    claim_questions: mpsc::Receiver<claims::Question>,
    troubles: Troubles,
}

impl Inbox {
    /// A writer that is given no work makes no request.
    async fn write(self, settings: &Settings) {
        let (client, node) = (&connect(settings.kubeconfig.as_deref(), &self.troubles).await, &*settings.node);
        let startup_taint = settings.startup_taint.as_ref();
        let node_writer = NodeWriter { client, node, startup_taint, sets_condition: settings.sets_condition };
        let find_fate = async {
            let questions = self.fate_questions;
            if let Some(own) = &settings.daemonset {
                FateFinder::new(client, node, own).serve(questions, &self.troubles).await;
            }
        };
        tokio::join!(
            find_fate,
            slices::keep_current(client, node, self.capacity, &self.troubles),
            claims::serve(client, self.claim_questions),
            events::send_all(client, node, self.events, &self.dropped),
            topology::publish(client, node, self.topology),
            node_writer.keep_current(self.readiness, &self.troubles),
            cpumap::keep_current(client, node, self.cpumap, &self.troubles),
            Pods::new(client, node, settings.sends_events).serve(self.tasks, self.outcomes),
        );
    }
}

impl Kube {
    pub fn start(settings: Settings, poller: Option<Poller>) -> std::io::Result<Self> {
        let (events, queued_events) = mpsc::channel(QUEUED_EVENTS);
        let (tasks, queued_tasks) = mpsc::channel(1);
        let (task_finished, outcomes) = mpsc::channel(1);
        let (fate_questions, queued_questions) = mpsc::channel(1);
        let (claim_questions, queued_claims) = mpsc::channel(1);
        let kube = Self {
            node: settings.node.clone(),
            events,
            repeats: settings.sends_events.then(events::Repeats::default),
            dropped: Arc::default(),
            topology: watch::Sender::new(Wanted::Undecided),
            readiness: watch::Sender::new(None),
            cpumap: watch::Sender::new(None),
            tasks,
            outcomes,
            fate_questions,
            capacity: watch::Sender::new(None),
            claim_questions,
            troubles: Troubles::default(),
            sets_condition: settings.sets_condition,
        };
        let inbox = Inbox {
            events: queued_events,
            dropped: kube.dropped.clone(),
            topology: kube.topology.subscribe(),
            readiness: kube.readiness.subscribe(),
            cpumap: kube.cpumap.subscribe(),
            tasks: queued_tasks,
            outcomes: task_finished,
            fate_questions: queued_questions,
            capacity: kube.capacity.subscribe(),
            claim_questions: queued_claims,
            troubles: kube.troubles.clone(),
        };
        let work = async move {
            let read = async {
                if let Some(poller) = poller {
                    poller.run(&settings.node, settings.kubeconfig.as_deref()).await;
                }
            };
            tokio::join!(inbox.write(&settings), read);
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("kube".into()).spawn(move || runtime.block_on(work))?;
        Ok(kube)
    }

    pub fn event(&mut self, now: Time, notice: &Notice) {
        let Some(queued) = self.repeats.as_mut().and_then(|repeats| repeats.admit(now, notice)) else { return };
        if self.events.try_send(queued).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Has the NodeResourceTopology written, if it has changed.
    pub fn publish_topology(&self, zones: &Zones) {
        send_if_changed(&self.topology, Wanted::Object(topology::describe(&self.node, zones)));
    }

    /// Has it deleted, so that no scheduler goes by figures that nobody keeps current.
    pub fn withdraw_topology(&self) {
        send_if_changed(&self.topology, Wanted::Deleted);
    }

    pub fn publish_capacity(&self, capacity: Capacity) {
        send_if_changed(&self.capacity, Some(capacity));
    }

    pub fn claim_reader(&self) -> ClaimReader {
        ClaimReader { node: self.node.clone(), questions: self.claim_questions.clone() }
    }

    pub fn publish_cpumap(&self, cpumap: &CpuMap) {
        send_if_changed(&self.cpumap, Some(json!(cpumap)));
    }

    pub fn show_readiness(&self, readiness: Readiness) {
        send_if_changed(&self.readiness, Some(readiness));
    }

    /// There is room for one task. Start the next when its outcome has been taken.
    pub fn start_task(&self, task: Task) {
        let _ = self.tasks.try_send(task);
    }

    pub fn take_outcome(&mut self) -> Option<Outcome> {
        self.outcomes.try_recv().ok()
    }

    /// There is no answer if corepin does not know its DaemonSet.
    pub fn ask_fate(&self) -> oneshot::Receiver<Fate> {
        let (asker, answer) = oneshot::channel();
        let _ = self.fate_questions.try_send(asker);
        answer
    }

    /// Has the CpuMap deleted, if there is one.
    pub fn withdraw_cpumap(&self) {
        if self.cpumap.borrow().is_some() {
            self.cpumap.send_replace(Some(Value::Null));
        }
    }

    pub fn troubles(&self) -> Vec<String> {
        self.troubles.messages()
    }

    /// Waits, for at most `timeout`, until the condition and the CpuMap say that corepin has stopped.
    pub fn finish(&self, timeout: Duration) {
        let deadline = std::time::Instant::now() + timeout;
        // Each writer drops its receiver when it is done.
        let condition_is_due = || self.sets_condition && !self.readiness.is_closed();
        let cpumap_is_due = || self.cpumap.borrow().is_some() && !self.cpumap.is_closed();
        while (condition_is_due() || cpumap_is_due()) && std::time::Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn events_dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }
}

fn send_if_changed<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    if *channel.borrow() != value {
        channel.send_replace(value);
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

async fn connect(kubeconfig: Option<&Path>, troubles: &Troubles) -> Client {
    let attempt = async || -> anyhow::Result<Client> { Ok(Client::try_from(load_config(kubeconfig).await?)?) };
    let mut retries = troubles.retries_of("set up the Kubernetes client", "check the service account or --kubeconfig");
    loop {
        match attempt().await {
            Ok(client) => {
                retries.after(Ok(()));
                return client;
            }
            Err(error) => tokio::time::sleep(retries.after(Err(error)).unwrap_or_default()).await,
        }
    }
}
