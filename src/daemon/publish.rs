//! Everything that the daemon lets out other than replies: notices, troubles, answers and the saved state.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Daemon;
use crate::edge::host::interrupts::{self, Steering};
use crate::edge::kube::Kube;
use crate::edge::log::{self, Log};
use crate::edge::metrics::{Metrics, Surroundings};
use crate::edge::store::State;
use crate::engine::ledger::Mode;
use crate::engine::model::policy::Interrupts;
use crate::engine::model::{Kind, Notice, Time};
use crate::engine::report::{History, Item, Report};
use crate::util::query::Question;
use crate::util::worker::Worker;

/// For each kind of slow work. systemd takes some milliseconds for each of what may be hundreds of units.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(3);

/// Those who are told of each notice.
pub struct Reporters {
    pub metrics: Metrics,
    log: Log,
    history: History,
    kube: Option<Kube>,
    /// The present troubles, and since when.
    troubles: BTreeMap<Kind, (Time, Notice)>,
}

impl Reporters {
    pub fn new(log: Log, kube: Option<Kube>) -> Self {
        Self { metrics: Metrics::new(), log, history: History::default(), kube, troubles: BTreeMap::new() }
    }

    pub fn tell(&mut self, now: Time, notice: &Notice) {
        log::notice(notice);
        self.metrics.notice(notice);
        self.history.record(now, notice);
        self.kube.iter_mut().for_each(|kube| kube.event(now, notice));
    }
}

impl Daemon {
    pub(super) fn pass_on_notices(&mut self) {
        let now = self.now();
        self.manager.take_notices().iter().for_each(|notice| self.reporters.tell(now, notice));
    }

    /// Tells of each trouble when it begins or changes.
    pub(super) fn review_troubles(&mut self) {
        let of_edges = [
            (Kind::Disconnected, self.down.clone()),
            (Kind::ConfigRejected, self.settings.trouble()),
            (Kind::StateUnavailable, self.store.trouble()),
            (Kind::SystemdUnavailable, self.cgroups.systemd_trouble()),
            (Kind::InterruptsUnavailable, self.steering.as_ref().and_then(Worker::error)),
        ];
        let of_edges = of_edges.into_iter().filter_map(|(kind, message)| Some(Notice::node(kind, message?)));
        let now = self.now();
        let mut before = std::mem::take(&mut self.reporters.troubles);
        for trouble in of_edges.chain(self.manager.troubles(&self.cgroups)) {
            let known = before.remove(&trouble.kind).filter(|(_, known)| *known == trouble);
            if known.is_none() {
                self.reporters.tell(now, &trouble);
            }
            self.reporters.troubles.insert(trouble.kind, known.unwrap_or((now, trouble)));
        }
        before.keys().for_each(|kind| tracing::info!(kind = kind.name(), "the trouble is over"));
    }

    /// Hands the ledger to those who work on it slowly.
    pub(super) fn publish(&mut self) {
        self.publish_at = None;
        self.pass_on_notices();
        self.review_troubles();
        self.save();
        if !self.manager.is_synchronized() {
            return;
        }
        let ledger = self.manager.ledger();
        if let Some(kube) =
            self.reporters.kube.as_ref().filter(|_| self.options.publish_topology && ledger.mode() == Mode::Active)
        {
            kube.publish_topology(ledger);
        }
        let steers = ledger.policy().interrupts == Interrupts::Steer;
        let state_dir = &self.options.paths.state.state_dir;
        if steers || interrupts::are_steered(state_dir) {
            if self.steering.is_none() {
                let steering = Steering::new(&self.options.paths.proc.proc_root, state_dir);
                self.steering = Worker::spawn("interrupts", steering).ok();
            }
            let avoid = if steers { ledger.exclusive().clone() } else { Default::default() };
            self.steering.iter().for_each(|steering| {
                steering.post(interrupts::Goal { avoid: avoid.clone(), fallback: ledger.shared() })
            });
        }
    }

    fn save(&mut self) {
        self.store.save(State {
            ledger: self.manager.ledger().checkpoint(),
            kubelet_static: self.kubelet_static,
            partitioned: self.manager.is_partitioned(),
            last_good_config: self.settings.good.clone(),
            rejected_config: self.settings.rejected.clone(),
        });
    }

    /// Waits briefly for the slow work that must not be lost.
    pub(super) fn finish(&mut self) {
        self.save();
        self.store.finish(PATIENCE_AT_EXIT);
        self.cgroups.finish(PATIENCE_AT_EXIT);
        self.steering.iter().for_each(|steering| steering.drain(PATIENCE_AT_EXIT));
    }

    pub(super) fn answer(&mut self, question: Question) -> Result<String, String> {
        match question {
            // That the daemon gets round to answering is the whole test.
            Question::Alive => Ok("ok\n".into()),
            Question::Ready if self.manager.is_synchronized() => Ok("ok\n".into()),
            Question::Ready => {
                Err(self.down.clone().unwrap_or_else(|| "waiting for the runtime to synchronize".into()))
            }
            Question::Metrics => {
                self.review_troubles();
                let troubles: Vec<Notice> =
                    self.reporters.troubles.values().map(|(_, trouble)| trouble.clone()).collect();
                let around = Surroundings {
                    connected: self.manager.is_synchronized(),
                    troubles: &troubles,
                    cgroup_writes: self.cgroups.writes(),
                    log_lines_dropped: self.reporters.log.dropped(),
                    events_dropped: self.reporters.kube.as_ref().map_or(0, Kube::events_dropped),
                };
                Ok(self.reporters.metrics.render(self.manager.ledger(), &around))
            }
            Question::UnpinAll if !self.manager.is_synchronized() => {
                Err("corepin is not connected to the runtime; see corepin status".into())
            }
            Question::UnpinAll => self.unpin_all().and_then(|()| self.answer(Question::Status)),
            Question::Status => {
                self.review_troubles();
                serde_json::to_string(&self.report()).map_err(|error| error.to_string())
            }
        }
    }

    fn report(&self) -> Report {
        let ledger = self.manager.ledger();
        let state = match ledger.mode() {
            Mode::Standby => "standby",
            Mode::Released => "unpinned",
            Mode::Active if self.manager.is_synchronized() => "active",
            Mode::Active => "connecting",
        };
        let hostname = || {
            nix::sys::utsname::uname()
                .map(|names| crate::util::text::name(&names.nodename().to_string_lossy()))
                .unwrap_or_default()
        };
        let printable = |path: &std::path::Path| {
            std::path::absolute(path).unwrap_or_default().to_string_lossy().into_owned().into()
        };
        Report {
            node: self.options.node_name.clone().unwrap_or_else(hostname),
            state: state.into(),
            runtime: self.peer.as_ref().map(ToString::to_string),
            enforcement: self.manager.enforcement(&self.cgroups).to_string(),
            capabilities: self.privileges.kept(),
            config: self.settings.path.as_deref().map(printable),
            cgroup_root: printable(&self.options.paths.cgroup_root),
            time: self.now().as_secs(),
            troubles: self.reporters.troubles.values().map(|(since, trouble)| Item::new(*since, trouble)).collect(),
            history: self.reporters.history.items(),
            ..Report::of(ledger)
        }
    }
}
