//! The one task that owns the engine. It carries inputs from the edges in, and outputs back to them.

mod boot;
mod departure;
mod dra;
mod fleet;
mod host;
mod instance;
mod kubelet;
mod mounts;
mod options;
mod publish;
mod queries;
mod quiet;
mod reporters;
mod runtime;
mod settings;
mod signals;
mod start;

use std::time::{Duration, Instant};

use boot::Boot;
pub use boot::{is_boot_plugin, run_boot_plugin};
use dra::Dra;
use fleet::Fleet;
use kubelet::KubeletSources;
use mounts::Mounts;
pub use options::Options;
use quiet::Quiet;
use reporters::Reporters;
use settings::Settings;
use signals::SignalStream;
pub use start::run;
use tokio::sync::mpsc;

use crate::edge::cgroup::CgroupFs;
use crate::edge::host::privileges::Privileges;
use crate::edge::http;
use crate::edge::nri::{Message, Peer};
use crate::edge::store::Store;
use crate::edge::sysfs::{DeviceFiles, Sysfs};
use crate::engine::model::{Change, Time};
use crate::engine::{Engine, Input, Refused, Reply};
use crate::util::query::Query;

/// How often the online CPUs, kubelet's files and the configuration are looked at.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Saving and publishing wait this long, so that they come after the reply and cover a burst of events.
const PUBLISH_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Serve,
    /// Unpin everything in the reply to Synchronize, and exit.
    UnpinAll,
}

/// Why `Goal::UnpinAll` has changed nothing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OnStandby(String);

enum Exit {
    Done,
    OnStandby(String),
    Failed(anyhow::Error),
    /// Execute the binary again, in this process.
    Again,
    /// Go on as `corepin uninstall`, in this process.
    Uninstall,
}

/// The wall time at start-up plus the time since, so that it never jumps.
struct Clock {
    started_at: Time,
    started: Instant,
}

impl Clock {
    fn now(&self) -> Time {
        self.started_at + self.started.elapsed()
    }

    fn instant_of(&self, time: Time) -> Instant {
        self.started + time.saturating_sub(self.started_at)
    }
}

struct Daemon {
    options: Options,
    goal: Goal,
    engine: Engine,
    cgroups: CgroupFs,
    devices: DeviceFiles,
    sysfs: Sysfs,
    kubelet: KubeletSources,
    http: http::Server,
    settings: Settings,
    store: Store,
    reporters: Reporters,
    privileges: Privileges,
    fleet: Fleet,
    quiet: Quiet,
    mounts: Mounts,
    boot: Boot,
    dra: Option<Dra>,
    /// To the task that calls the runtime's UpdateContainers.
    unsolicited: mpsc::Sender<Vec<Change>>,
    peer: Option<Peer>,
    /// Why there is no connection.
    down: Option<String>,
    clock: Clock,
    poll_at: Time,
    publish_at: Option<Time>,
    exit: Option<Exit>,
}

impl Daemon {
    async fn serve(
        &mut self,
        mut messages: mpsc::Receiver<Message>,
        mut queries: mpsc::Receiver<Query>,
        mut claims: mpsc::Receiver<dra::Message>,
        signals: SignalStream,
    ) -> std::io::Result<Exit> {
        self.settings.start_watching()?;
        if self.lacks_capability_for_partitions() {
            return Ok(Exit::Again);
        }
        self.follow_host();
        if self.goal == Goal::UnpinAll
            && let Err(why) = self.handle(Input::UnpinAll)
        {
            return Ok(Exit::OnStandby(why.to_string()));
        }
        loop {
            let timers = [self.engine.next_audit(), self.engine.next_sample(), self.publish_at];
            let wake_at = timers.into_iter().flatten().fold(self.poll_at, Time::min);
            // Not biased: however busy one source is, the others get their turn.
            tokio::select! {
                signal = signals.next() => self.on_signal(signal?),
                Some(message) = messages.recv() => self.on_message(message),
                () = self.settings.changed() => self.reload(),
                () = tokio::time::sleep_until(self.clock.instant_of(wake_at).into()) => self.on_timer(),
                Some(message) = claims.recv() => self.on_claim(message),
                Some(query) = queries.recv() => self.on_query(query),
            }
            if let Some(exit) = self.exit.take() {
                tracing::info!("stopping; containers keep their CPUs");
                return Ok(exit);
            }
        }
    }

    /// Hands an input to the engine, and passes on all of its output but the reply.
    fn handle(&mut self, input: Input) -> Result<Reply, Refused> {
        let now = self.clock.now();
        let output = self.engine.handle(now, input, &mut self.cgroups, &self.devices);
        self.reporters.output(now, &output);
        if !output.is_idle {
            self.publish_at.get_or_insert(now + PUBLISH_DELAY);
            self.fleet.has_news = true;
        }
        if let (Some(task), Some(kube)) = (output.task, &mut self.reporters.kube) {
            kube.start_task(task);
        }
        if !output.unsolicited.is_empty() && self.unsolicited.try_send(output.unsolicited).is_err() {
            let _ = self.handle(Input::CallReturned { succeeded: false });
        }
        if self.goal == Goal::UnpinAll && output.audited && !self.engine.runtime_is_busy(now) {
            self.exit = Some(self.engine.check_unpinned(now, &self.cgroups).map_or_else(Exit::Failed, |()| Exit::Done));
        }
        output.reply
    }

    fn on_timer(&mut self) {
        let now = self.clock.now();
        if now >= self.poll_at {
            self.poll_at = now + POLL_INTERVAL;
            self.follow_host();
            self.http.listen();
            self.reload();
            self.review_troubles();
            self.publish_to_cluster();
            self.verify_claims(now);
        }
        if self.engine.next_audit().is_some_and(|due| now >= due) {
            // A write that names an offline CPU fails.
            self.follow_host();
            let _ = self.handle(Input::Tick);
        }
        if self.engine.next_sample().is_some_and(|due| now >= due) {
            let _ = self.handle(Input::Sample);
        }
        if self.publish_at.is_some_and(|due| now >= due) {
            self.publish();
        }
    }
}
