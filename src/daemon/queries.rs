//! The answers to the admin socket and to HTTP: probes, `status`, `unpin-all` and scrapes of the metrics.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender, TrySendError};

use clap::Args;
use tokio::sync::oneshot;

use super::Daemon;
use crate::edge::cgroup::CgroupFs;
use crate::edge::kube::Kube;
use crate::edge::metrics::{ContainerMetrics, EdgeCounts};
use crate::engine::Input;
use crate::engine::report::Report;
use crate::paths::Paths;
use crate::util::query::{Query, Question};
use crate::util::text;

/// Enough for a few Prometheus servers that scrape at the same moment.
const MAX_QUEUED_SCRAPES: usize = 4;

#[derive(Clone, Debug, Args)]
pub struct ViewOptions {
    /// Add the CPU use of each pinned container and of each pool to the metrics
    #[arg(long, env = "COREPIN_CONTAINER_METRICS")]
    pub container_metrics: bool,
}

/// The thread that adds the containers' metrics to a scrape. Reading their cgroups takes too long for the main
/// thread, on which the runtime may be waiting.
pub struct Scraper(SyncSender<Scrape>);

struct Scrape {
    report: Report,
    /// The node's own metrics.
    text: String,
    answer: oneshot::Sender<Result<String, String>>,
}

impl Scraper {
    fn start(paths: &Paths) -> io::Result<Self> {
        let (sender, scrapes) = mpsc::sync_channel(MAX_QUEUED_SCRAPES);
        let (cgroup_root, proc_root) = (paths.cgroup_root.clone(), paths.proc.proc_root.clone());
        std::thread::Builder::new().name("scraper".into()).spawn(move || {
            let cgroups = CgroupFs::new(&cgroup_root);
            let mut metrics = ContainerMetrics::default();
            for Scrape { report, text, answer } in scrapes {
                let sample = cgroups.sample(&report, &proc_root);
                let _ = answer.send(Ok(text + &metrics.render(&report, sample)));
            }
        })?;
        Ok(Self(sender))
    }

    /// Returns at once. If the thread is behind, the answer has only the node's own metrics.
    fn finish(&self, scrape: Scrape) {
        if let Err(TrySendError::Full(scrape) | TrySendError::Disconnected(scrape)) = self.0.try_send(scrape) {
            tracing::warn!("too many scrapes at once, so this one lacks the containers' metrics");
            let _ = scrape.answer.send(Ok(scrape.text));
        }
    }
}

impl Daemon {
    pub(super) fn on_query(&mut self, Query { question, answer }: Query) {
        let words = match question {
            Question::Fate => return self.answer_fate(answer),
            Question::Metrics if self.options.views.container_metrics => return self.scrape(answer),
            Question::Metrics => Ok(self.metrics()),
            // That the daemon gets round to answering is the whole test.
            Question::Alive => Ok("ok\n".into()),
            Question::Ready if self.engine.is_synchronized() => Ok("ok\n".into()),
            Question::Ready => {
                Err(self.down.clone().unwrap_or_else(|| "waiting for the runtime to synchronize".into()))
            }
            Question::Status => self.status(),
            Question::UnpinAll => self.unpin_all(),
            Question::Downgrade => {
                self.prepare_for_older_release();
                Ok(String::new())
            }
            Question::Uninstall => {
                self.begin_uninstall();
                Ok(String::new())
            }
        };
        let _ = answer.send(words);
    }

    fn scrape(&mut self, answer: oneshot::Sender<Result<String, String>>) {
        let scraper = match self.reporters.scraper.take().map_or_else(|| Scraper::start(&self.options.paths), Ok) {
            Ok(scraper) => scraper,
            Err(error) => {
                let _ = answer.send(Err(format!("cannot start the thread for --container-metrics: {error}")));
                return;
            }
        };
        let report = self.report_for_metrics();
        scraper.finish(Scrape { text: self.node_metrics(&report), report, answer });
        self.reporters.scraper = Some(scraper);
    }

    fn unpin_all(&mut self) -> Result<String, String> {
        if !self.engine.is_synchronized() {
            return Err("corepin is not connected to the runtime; see corepin status".into());
        }
        self.handle(Input::UnpinAll).map_err(|why| why.to_string())?;
        self.publish();
        self.engine.check_unpinned(self.clock.now(), &self.cgroups).map_err(|why| why.to_string())?;
        self.status()
    }

    fn metrics(&mut self) -> String {
        let report = self.report_for_metrics();
        self.node_metrics(&report)
    }

    fn report_for_metrics(&mut self) -> Report {
        self.review_troubles();
        Report { troubles: self.reporters.trouble_items(), ..self.engine.status(self.clock.now(), &self.cgroups) }
    }

    fn node_metrics(&self, report: &Report) -> String {
        let edges = EdgeCounts {
            cgroup_writes: self.cgroups.writes(),
            log_lines_dropped: self.reporters.log.dropped(),
            events_dropped: self.reporters.kube.as_ref().map_or(0, Kube::events_dropped),
        };
        self.reporters.metrics.render(report, &edges)
    }

    fn status(&mut self) -> Result<String, String> {
        self.review_troubles();
        serde_json::to_string(&self.report()).map_err(|error| error.to_string())
    }

    pub(super) fn report(&self) -> Report {
        Report {
            node: self.options.node_name.clone().unwrap_or_else(hostname),
            pod: self.options.pod.pod_name.clone(),
            unguarded_at_boot: self.boot.gap(),
            runtime: self.peer.as_ref().map(ToString::to_string),
            capabilities: self.privileges.kept(),
            config: self.settings.path.as_deref().map(printable),
            cgroup_root: printable(&self.options.paths.cgroup_root),
            troubles: self.reporters.trouble_items(),
            history: self.reporters.history_items(),
            ..self.engine.status(self.clock.now(), &self.cgroups)
        }
    }
}

fn hostname() -> String {
    nix::sys::utsname::uname().map(|names| text::name(&names.nodename().to_string_lossy())).unwrap_or_default()
}

/// An absolute path that JSON can hold.
fn printable(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_default().to_string_lossy().into_owned().into()
}
