//! What the daemon lets out other than replies and notices: troubles, and work for the slow edges.

use std::time::Duration;

use super::{Daemon, Dra};
use crate::edge::host::journal;
use crate::edge::store::State;
use crate::engine::Input;
use crate::engine::model::{Trouble, TroubleKind};
use crate::engine::report::State as NodeState;

/// For each kind of slow work. systemd takes some milliseconds for each of what may be hundreds of units.
const WAIT_AT_EXIT: Duration = Duration::from_secs(3);

impl Daemon {
    pub(super) fn review_troubles(&mut self) {
        let of_edges = [
            (TroubleKind::Disconnected, self.down.clone()),
            (TroubleKind::ConfigRejected, self.settings.trouble()),
            (TroubleKind::MetricsUnavailable, self.http.trouble()),
            (TroubleKind::StateUnavailable, self.store.trouble()),
            (TroubleKind::ClusterUnavailable, self.cluster_trouble()),
            (TroubleKind::DraUnavailable, self.dra.as_ref().and_then(Dra::trouble)),
            (TroubleKind::SystemdUnavailable, self.cgroups.systemd_trouble()),
        ];
        let mut troubles = self.engine.troubles(&self.cgroups);
        troubles.extend(of_edges.into_iter().filter_map(|(kind, message)| Some(Trouble::new(kind, message?))));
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
        self.publish_capacity();
        self.boot.follow(self.engine.state());
        self.reporters.save();
        if let Some(kube) = &self.reporters.kube
            && self.options.publish_topology
        {
            if matches!(self.engine.state(), NodeState::Standby | NodeState::Unpinned) {
                kube.withdraw_topology();
            } else if let Some(zones) = self.engine.zones() {
                kube.publish_topology(&zones);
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

    pub(super) fn save(&mut self) {
        self.store.save(State {
            checkpoint: self.engine.checkpoint(),
            last_good_config: self.settings.good.clone(),
            rejected_config: self.settings.rejected.clone(),
        });
    }

    /// Waits briefly for the slow work that must not be lost.
    pub(super) fn finish(&mut self) {
        if let Some(dra) = &self.dra {
            dra.finish();
        }
        self.save();
        self.publish_quiet();
        self.mounts.publish(&self.engine);
        // Last, because the engine has no targets for the edges after it.
        let _ = self.handle(Input::Stopping);
        self.reporters.save_history();
        self.store.finish(WAIT_AT_EXIT);
        self.cgroups.finish(WAIT_AT_EXIT);
        self.quiet.finish(WAIT_AT_EXIT);
        self.mounts.finish(WAIT_AT_EXIT);
        self.boot.finish(WAIT_AT_EXIT);
        self.reporters.finish(WAIT_AT_EXIT);
    }
}
