//! The answers to `status` and to a scrape of the metrics.

use std::path::{Path, PathBuf};

use clap::Args;

use super::Daemon;
use crate::edge::kube::Kube;
use crate::edge::metrics::Surroundings;
use crate::engine::model::Notice;
use crate::engine::report::Report;
use crate::util::text;

#[derive(Clone, Debug, Args)]
pub struct ViewOptions {}

impl Daemon {
    pub(super) fn metrics(&mut self) -> String {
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

    pub(super) fn status(&mut self) -> Result<String, String> {
        self.review_troubles();
        serde_json::to_string(&self.report()).map_err(|error| error.to_string())
    }

    pub(super) fn report(&self) -> Report {
        Report {
            node: self.options.node_name.clone().unwrap_or_else(hostname),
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
