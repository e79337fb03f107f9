//! What the daemon lets out other than replies and notices: troubles, and work for the slow edges.

use std::time::Duration;

use super::Daemon;
use crate::edge::host::journal;
use crate::edge::store::State;
use crate::engine::Input;
use crate::engine::ledger::Mode;
use crate::engine::model::{Kind, Notice};

/// For each kind of slow work. systemd takes some milliseconds for each of what may be hundreds of units.
const WAIT_AT_EXIT: Duration = Duration::from_secs(3);

impl Daemon {
    pub(super) fn review_troubles(&mut self) {
        let of_edges = [
            (Kind::Disconnected, self.down.clone()),
            (Kind::ConfigRejected, self.settings.trouble()),
            (Kind::MetricsUnavailable, self.http.trouble()),
            (Kind::StateUnavailable, self.store.trouble()),
            (Kind::ClusterUnavailable, self.cluster_trouble()),
            (Kind::SystemdUnavailable, self.cgroups.systemd_trouble()),
        ];
        let mut troubles = self.engine.troubles(&self.cgroups);
        troubles.extend(of_edges.into_iter().filter_map(|(kind, message)| Some(Notice::node(kind, message?))));
        troubles.extend(self.quiet.troubles());
        troubles.extend(self.mounts.troubles());
        self.reporters.set_troubles(self.clock.now(), troubles);
    }

    /// Hands the engine's state to the edges that work on it slowly, each in a thread of its own.
    pub(super) fn publish(&mut self) {
        self.publish_at = None;
        self.review_troubles();
        self.save();
        self.publish_quiet();
        self.mounts.publish(&self.engine);
        self.report_mounts();
        self.reporters.save();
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

    fn publish_quiet(&mut self) {
        for notice in self.quiet.publish(&self.engine, &self.options) {
            self.reporters.notify(self.clock.now(), &notice);
        }
    }

    /// After `finish`, when everything was to be unpinned.
    pub(super) fn check_host_given_back(&self) -> anyhow::Result<()> {
        journal::await_given_back(&self.options.paths.state.state_dir, Duration::ZERO).map_err(|what| {
            let causes: String = self.quiet.troubles().iter().map(|trouble| format!(": {}", trouble.message)).collect();
            anyhow::anyhow!("{what}{causes}")
        })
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
        self.publish_quiet();
        self.mounts.publish(&self.engine);
        // Last, because the engine has no targets for the edges after it.
        let _ = self.handle(Input::Stopping);
        self.reporters.save();
        self.store.finish(WAIT_AT_EXIT);
        self.cgroups.finish(WAIT_AT_EXIT);
        self.quiet.finish(WAIT_AT_EXIT);
        self.mounts.finish(WAIT_AT_EXIT);
        self.reporters.finish(WAIT_AT_EXIT);
    }
}
