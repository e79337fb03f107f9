//! The one task that owns the ledger. It takes events from the edges and hands effects back.

mod instance;
mod options;
mod publish;
mod settings;
mod signals;
mod start;

use std::time::{Duration, Instant};

pub use options::{Options, Paths, ProcRoot, StateDir, SysfsRoot};
use publish::Reporters;
use settings::Settings;
use signals::SignalStream;
pub use start::run;
use tokio::sync::mpsc;

use crate::edge::cgroup::CgroupFs;
use crate::edge::config;
use crate::edge::host::interrupts;
use crate::edge::host::privileges::Privileges;
use crate::edge::kubelet::KubeletFiles;
use crate::edge::nri::{self, Call, Message, Peer};
use crate::edge::store::Store;
use crate::edge::sysfs::{self, Sysfs};
use crate::engine::ledger::{Change, Mode, Seat, WhyShared};
use crate::engine::manager::{Event, Manager};
use crate::engine::model::policy::Partitions;
use crate::engine::model::{Kind, Notice, Time};
use crate::util::files;
use crate::util::query::Query;
use crate::util::worker::Worker;

/// How often the online CPUs and kubelet's files are looked at.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Saving and publishing wait this long, so that they come after the reply and cover a burst.
const PUBLISH_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Serve,
    /// Unpin everything in the reply to Synchronize, and exit.
    UnpinAll,
}

enum Exit {
    Done,
    Failed(String),
    /// Execute the binary again, in this process.
    Again,
}

struct Daemon {
    options: Options,
    goal: Goal,
    manager: Manager,
    cgroups: CgroupFs,
    sysfs: Sysfs,
    kubelet: KubeletFiles,
    kubelet_static: Option<bool>,
    settings: Settings,
    store: Store,
    reporters: Reporters,
    privileges: Privileges,
    steering: Option<Worker<interrupts::Goal>>,
    pushes: mpsc::Sender<Vec<Change>>,
    peer: Option<Peer>,
    /// Why there is no connection.
    down: Option<String>,
    /// The wall time at an instant; later times are counted from it, so they never jump.
    clock: (Time, Instant),
    publish_at: Option<Time>,
    exit: Option<Exit>,
}

impl Daemon {
    fn now(&self) -> Time {
        self.clock.0 + self.clock.1.elapsed()
    }

    async fn serve(
        &mut self,
        mut messages: mpsc::Receiver<Message>,
        mut queries: mpsc::Receiver<Query>,
        signals: SignalStream,
    ) -> std::io::Result<Exit> {
        self.settings.start_watching();
        self.look_at_host();
        if self.goal == Goal::UnpinAll
            && let Err(why) = self.unpin_all()
        {
            return Ok(Exit::Failed(why));
        }
        let mut poll_at = self.now();
        loop {
            let deadline =
                [self.manager.next_deadline(), self.publish_at].into_iter().flatten().fold(poll_at, Time::min);
            let wake = self.clock.1 + deadline.saturating_sub(self.clock.0);
            let (mut changed, mut runtime_waits) = (true, false);
            tokio::select! {
                biased;
                signal = signals.next() => self.on_signal(signal?),
                Some(message) = messages.recv() => {
                    (changed, runtime_waits) = (!matches!(message, Message::Replied), matches!(message, Message::Call(_)));
                    self.on_message(message);
                }
                () = self.settings.changed() => self.reload(),
                () = tokio::time::sleep_until(wake.into()) => {
                    changed = false;
                    self.on_timer(&mut poll_at);
                }
                Some(Query { question, answer }) = queries.recv() => {
                    changed = false;
                    let _ = answer.send(self.answer(question));
                }
            }
            if !runtime_waits {
                self.catch_up();
            }
            if changed {
                self.publish_at.get_or_insert(self.now() + PUBLISH_DELAY);
            }
            if let Some(exit) = self.exit.take() {
                tracing::info!("stopping; containers keep their CPUs");
                return Ok(exit);
            }
        }
    }

    /// What must not delay a reply. If that reply never goes out, the timer for publishing leads here.
    fn catch_up(&mut self) {
        self.manager.replied(&mut self.cgroups);
        if let Some(updates) = self.manager.take_push(&self.cgroups) {
            self.reporters.metrics.updates_sent.inc_by(updates.len() as u64);
            if self.pushes.try_send(updates).is_err() {
                self.manager.push_returned(self.now(), false, &mut self.cgroups);
            }
        }
        self.pass_on_notices();
    }

    fn on_timer(&mut self, poll_at: &mut Time) {
        let now = self.now();
        let audits = self.manager.next_deadline().is_some_and(|deadline| now >= deadline);
        let mut publishes = audits || self.publish_at.is_some_and(|due| now >= due);
        if audits || now >= *poll_at {
            *poll_at = now + POLL_INTERVAL;
            publishes |= self.look_at_host();
            self.reload();
        }
        self.manager.tick(now, &mut self.cgroups);
        if publishes {
            self.publish();
        } else {
            self.review_troubles();
        }
        // The first audit comes once the runtime has had time for the updates.
        if self.goal == Goal::UnpinAll && audits {
            self.exit = Some(Exit::Done);
        }
    }

    fn on_message(&mut self, message: Message) {
        match message {
            Message::Call(call) => self.on_call(*call),
            Message::Replied => {}
            Message::Configure { peer, config, answer } => {
                tracing::info!(runtime = %peer, "registered");
                if let Some(fault) = peer.known_fault() {
                    tracing::warn!(runtime = %peer, "this runtime is older than corepin supports: {fault}");
                }
                self.reporters.metrics.connections.inc();
                self.manager.connected(peer.behaviour());
                self.peer = Some(peer);
                let _ = answer.send(self.configure(&config));
            }
            Message::PushReturned { succeeded } => self.manager.push_returned(self.now(), succeeded, &mut self.cgroups),
            Message::Down(why) => {
                self.manager.disconnected();
                if self.goal == Goal::UnpinAll {
                    self.exit = Some(Exit::Failed(format!("cannot reach the runtime: {why}")));
                } else if nri::launched_by_runtime() {
                    // Only the runtime can start the next instance.
                    self.exit = Some(Exit::Done);
                }
                (self.peer, self.down) = (None, Some(why));
                self.review_troubles();
            }
        }
    }

    /// Takes the configuration that a runtime hands to a plugin that it launched.
    fn configure(&mut self, bytes: &[u8]) -> Result<(), String> {
        if bytes.is_empty() || self.settings.path.is_some() {
            return Ok(());
        }
        let text = files::read_limited(bytes, config::MAX_CONFIG_BYTES)
            .map_err(|error| error.to_string())
            .and_then(|bytes| files::decode(&bytes));
        let online = &self.manager.ledger().topology().online;
        let policy = text.and_then(|text| config::parse(&text, Some(online)).map_err(|problem| problem.to_string()));
        let outcome = policy
            .and_then(|policy| self.manager.set_policy(self.now(), policy.unwrap_or_default(), &mut self.cgroups));
        outcome
            .map_err(|why| format!("corepin's file in the runtime's NRI configuration directory: {why}"))
            .inspect_err(|why| tracing::error!("{why}"))
    }

    fn on_call(&mut self, Call { method, received, mut event, devices, answer }: Call) {
        let mut claimant = None;
        let mut named = None;
        if matches!(event, Event::Create(_) | Event::Resize(..) | Event::Stop(_) | Event::Synchronize(_)) {
            // A cpuset that names an offline CPU fails a container.
            self.look_at_host();
        }
        if let Event::Create(container) | Event::Resize(container, _) = &event {
            named = Some(container.name.clone());
        }
        let ledger = self.manager.ledger();
        if let Event::Create(container) = &mut event
            && ledger.would_claim(container)
        {
            claimant = Some(container.id.clone());
            if ledger.policy().placement.follow_devices {
                container.locality = sysfs::locate_devices(&self.sysfs, &self.options.paths.proc.proc_root, &devices);
            }
        }
        let synchronizes = matches!(event, Event::Synchronize(_));

        let outcome = self.manager.handle(self.now(), event, &mut self.cgroups);
        let metrics = &self.reporters.metrics;
        metrics.updates_sent.inc_by(outcome.as_ref().map_or(0, |reply| reply.updates.len() as u64));
        let _ = answer
            .send(outcome.map_err(|refusal| format!("corepin: container {} {refusal}", named.unwrap_or_default())));
        metrics.replied(method, received.elapsed());

        let ledger = self.manager.ledger();
        match claimant.map(|id| ledger.get(&id).map(|entry| &entry.seat)) {
            None | Some(Some(Seat::Shared(WhyShared::Inherited))) => {}
            Some(seat) => metrics.pinning(seat.and_then(Seat::grant).map(|grant| &grant.span)),
        }
        if synchronizes {
            self.down = None;
            tracing::info!(containers = ledger.entries().count(), exclusive = %ledger.exclusive(), shared = %ledger.shared(), "synchronized");
        }
    }

    /// Follows CPU hotplug and kubelet's files. Returns whether either changed.
    fn look_at_host(&mut self) -> bool {
        let now = self.now();
        let online = self.sysfs.online().filter(|online| *online != self.manager.ledger().topology().online);
        let topology = online.and_then(|_| self.sysfs.topology().ok());
        let kubelet = self.kubelet.read_if_changed();
        let changed = topology.is_some() || kubelet.is_some();
        if let Some(kubelet) = kubelet {
            if let Some(problem) = &kubelet.problem {
                tracing::warn!("cannot tell what kubelet reserves: {problem}");
            }
            // kubelet's state file is deleted for a change of policy; until it is back, the old policy holds.
            self.kubelet_static = kubelet.runs_static.or(self.kubelet_static).or(kubelet.configured_static);
            self.manager.set_kubelet(now, kubelet.reservation, self.kubelet_static, &mut self.cgroups);
        }
        if let Some(topology) = topology {
            self.manager.set_topology(now, topology, &mut self.cgroups);
        }
        changed
    }

    fn reload(&mut self) {
        // A file that was turned down for the sake of running containers needs to see them first.
        let grants_unknown = !self.manager.is_synchronized() && self.manager.ledger().awaits_recovery();
        if grants_unknown || self.settings.path.is_none() {
            return;
        }
        let (now, online) = (self.now(), self.manager.ledger().topology().online.clone());
        if self.settings.reload(&online, |policy| self.manager.set_policy(now, policy, &mut self.cgroups)) {
            self.reporters.tell(now, &Notice::node(Kind::ConfigApplied, "the configuration file is in force"));
            self.publish_at = Some(now);
            if self.manager.ledger().policy().partitions != Partitions::None && self.privileges.can_regain_admin() {
                tracing::info!("partitions need CAP_SYS_ADMIN, which was dropped; executing corepin again");
                self.exit = Some(Exit::Again);
            }
        }
    }

    fn unpin_all(&mut self) -> Result<(), String> {
        if self.manager.ledger().mode() == Mode::Standby {
            return Err("kubelet's policy is static, so the CPUs are not corepin's to unpin".into());
        }
        self.manager.unpin_all(self.now(), &mut self.cgroups);
        self.publish();
        Ok(())
    }
}
