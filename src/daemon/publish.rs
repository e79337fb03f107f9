//! What the daemon lets out other than replies and notices: troubles, answers, and work for the slow edges.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Daemon;
use crate::edge::host::interrupts::{self, Steering};
use crate::edge::kube::Kube;
use crate::edge::metrics::Surroundings;
use crate::edge::store::State;
use crate::engine::Input;
use crate::engine::ledger::Mode;
use crate::engine::model::policy::Interrupts;
use crate::engine::model::{Kind, Notice};
use crate::engine::report::Report;
use crate::util::query::Question;
use crate::util::text;
use crate::util::worker::Worker;

/// For each kind of slow work. systemd takes some milliseconds for each of what may be hundreds of units.
const WAIT_AT_EXIT: Duration = Duration::from_secs(3);

impl Daemon {
    pub(super) fn review_troubles(&mut self) {
        let of_edges = [
            (Kind::Disconnected, self.down.clone()),
            (Kind::ConfigRejected, self.settings.trouble()),
            (Kind::MetricsUnavailable, self.http.trouble()),
            (Kind::StateUnavailable, self.store.trouble()),
            (Kind::SystemdUnavailable, self.cgroups.systemd_trouble()),
            (Kind::InterruptsUnavailable, self.interrupts.as_ref().and_then(Worker::error)),
        ];
        let mut troubles = self.engine.troubles(&self.cgroups);
        troubles.extend(of_edges.into_iter().filter_map(|(kind, message)| Some(Notice::node(kind, message?))));
        self.reporters.set_troubles(self.clock.now(), troubles);
    }

    /// Hands the engine's state to the edges that work on it slowly, each in a thread of its own.
    pub(super) fn publish(&mut self) {
        self.publish_at = None;
        self.review_troubles();
        self.save();
        self.steer_interrupts();
        if let Some(kube) = &self.reporters.kube
            && self.options.publish_topology
        {
            if self.engine.ledger().mode() != Mode::Active {
                kube.withdraw_topology();
            } else if self.engine.is_synchronized() {
                kube.publish_topology(self.engine.ledger());
            }
        }
    }

    fn steer_interrupts(&mut self) {
        let Some(target) = self.engine.interrupt_target() else { return };
        let paths = &self.options.paths;
        let steers = self.engine.ledger().policy().interrupts == Interrupts::Steer;
        // The thread is started only if it has work, which may be to undo an earlier process's.
        if self.interrupts.is_none() && (steers || interrupts::are_steered(&paths.state.state_dir)) {
            let steering = Steering::new(&paths.proc.proc_root, &paths.state.state_dir);
            self.interrupts = Worker::spawn("interrupts", steering).ok();
        }
        if let Some(worker) = &self.interrupts {
            worker.post(target);
        }
    }

    fn save(&mut self) {
        self.store.save(State {
            checkpoint: self.engine.checkpoint(),
            last_good_config: self.settings.good.clone(),
            rejected_config: self.settings.rejected.clone(),
        });
    }

    /// Waits briefly for the slow work that must not be lost.
    pub(super) fn finish(&mut self) {
        self.save();
        self.steer_interrupts();
        self.store.finish(WAIT_AT_EXIT);
        self.cgroups.finish(WAIT_AT_EXIT);
        if let Some(worker) = &self.interrupts {
            worker.drain(WAIT_AT_EXIT);
        }
    }

    pub(super) fn answer(&mut self, question: Question) -> Result<String, String> {
        match question {
            // That the daemon gets round to answering is the whole test.
            Question::Alive => Ok("ok\n".into()),
            Question::Ready if self.engine.is_synchronized() => Ok("ok\n".into()),
            Question::Ready => {
                Err(self.down.clone().unwrap_or_else(|| "waiting for the runtime to synchronize".into()))
            }
            Question::Metrics => Ok(self.metrics()),
            Question::Status => self.status(),
            Question::UnpinAll if !self.engine.is_synchronized() => {
                Err("corepin is not connected to the runtime; see corepin status".into())
            }
            Question::UnpinAll => {
                self.handle(Input::UnpinAll)?;
                self.publish();
                self.engine.check_unpinned(self.clock.now(), &self.cgroups)?;
                self.status()
            }
        }
    }

    fn metrics(&mut self) -> String {
        self.review_troubles();
        let troubles: Vec<Notice> = self.reporters.troubles().cloned().collect();
        let around = Surroundings {
            connected: self.engine.is_synchronized(),
            troubles: &troubles,
            stale_records: self.engine.stale_records(self.clock.now()),
            cgroup_writes: self.cgroups.writes(),
            log_lines_dropped: self.reporters.log.dropped(),
            events_dropped: self.reporters.kube.as_ref().map_or(0, Kube::events_dropped),
        };
        self.reporters.metrics.render(self.engine.ledger(), &around)
    }

    fn status(&mut self) -> Result<String, String> {
        self.review_troubles();
        let report = Report {
            node: self.options.node_name.clone().unwrap_or_else(hostname),
            runtime: self.peer.as_ref().map(ToString::to_string),
            capabilities: self.privileges.kept(),
            config: self.settings.path.as_deref().map(printable),
            cgroup_root: printable(&self.options.paths.cgroup_root),
            troubles: self.reporters.trouble_items(),
            history: self.reporters.history_items(),
            ..self.engine.status(self.clock.now(), &self.cgroups)
        };
        serde_json::to_string(&report).map_err(|error| error.to_string())
    }
}

fn hostname() -> String {
    nix::sys::utsname::uname().map(|names| text::name(&names.nodename().to_string_lossy())).unwrap_or_default()
}

/// An absolute path that JSON can hold.
fn printable(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_default().to_string_lossy().into_owned().into()
}
