//! Carries the engine's state to the cluster: refused pods, the Node's taint and condition, and the CpuMap.

use std::time::Duration;

use clap::Args;

use super::{Daemon, options};
use crate::edge::kube::{DaemonSetName, Kube, Readiness, TaintKey};
use crate::engine::Input;
use crate::engine::model::policy::OnShortage;
use crate::engine::report::cpumap::CpuMap;
use crate::engine::report::{Report, State};

#[derive(Clone, Debug, Args)]
pub struct FleetOptions {
    /// Publish this node's pools, containers and troubles as a CpuMap object
    #[arg(long, env = "COREPIN_PUBLISH_CPUMAP", requires = "node_name")]
    pub publish_cpumap: bool,
    /// Remove the taint with this key from the Node once corepin manages it
    #[arg(long, env = "COREPIN_STARTUP_TAINT", value_name = "KEY", requires = "node_name")]
    pub startup_taint: Option<TaintKey>,
    /// Keep the condition CorepinReady on the Node
    #[arg(long, env = "COREPIN_NODE_CONDITION", requires = "node_name")]
    pub node_condition: bool,
    /// corepin's DaemonSet, so that `corepin pre-stop` can tell an uninstall from an upgrade
    #[arg(long, env = "COREPIN_DAEMONSET", value_name = "NAMESPACE/NAME", requires = "node_name")]
    pub daemonset: Option<DaemonSetName>,
    /// With onShortage: reschedule, how long a refused pod waits at first
    #[arg(long, env = "COREPIN_RESCHEDULE_AFTER", default_value = "30", value_name = "SECONDS")]
    #[arg(value_parser = options::seconds)]
    pub reschedule_after: Duration,
}

#[derive(Default)]
pub struct Fleet {
    /// Whether the engine has had an input since the last CpuMap was made.
    pub has_news: bool,
    /// Until then, whatever an earlier corepin wrote stays.
    has_reported: bool,
}

impl Daemon {
    /// Runs at each poll, so it takes no time from a reply and covers a burst of events at once.
    pub(super) fn publish_to_cluster(&mut self) {
        if let Some(outcome) = self.reporters.kube.as_mut().and_then(Kube::take_outcome) {
            let _ = self.handle(Input::TaskDone(outcome));
        }
        let (Some(kube), Some(readiness)) = (&self.reporters.kube, self.readiness()) else { return };
        kube.show_readiness(readiness);
        self.fleet.has_reported = true;
        // Without a runtime there are no inputs, but troubles can still change.
        let has_news = std::mem::take(&mut self.fleet.has_news) || !self.engine.is_synchronized();
        if self.options.fleet.publish_cpumap && has_news {
            kube.publish_cpumap(&CpuMap::of(self.report()));
        }
    }

    /// Has the Node and the CpuMap say that corepin has stopped, since nothing else would.
    pub(super) fn publish_stop_to_cluster(&self, timeout: Duration) {
        let Some(kube) = self.reporters.kube.as_ref().filter(|_| self.fleet.has_reported) else { return };
        kube.show_readiness(Readiness::Stopped);
        if self.options.fleet.publish_cpumap {
            kube.publish_cpumap(&CpuMap::of(Report { state: State::Stopped, ..self.report() }));
        }
        kube.finish(timeout);
    }

    /// Takes the condition and the CpuMap away, if corepin still has the right to.
    pub(super) fn withdraw_from_cluster(&self, timeout: Duration) {
        let Some(kube) = &self.reporters.kube else { return };
        kube.show_readiness(Readiness::Uninstalled);
        kube.withdraw_cpumap();
        kube.finish(timeout);
    }

    /// `None` for the first moments, in which it would only be noise.
    fn readiness(&self) -> Option<Readiness> {
        match self.engine.state() {
            _ if !self.engine.is_synchronized() && self.down.is_none() => None,
            State::Standby => Some(Readiness::Standby),
            State::Unpinned => Some(Readiness::Unpinned),
            State::Active => Some(Readiness::Active),
            _ => Some(Readiness::Connecting),
        }
    }

    /// What corepin was asked to do in the cluster and cannot.
    pub(super) fn cluster_trouble(&self) -> Option<String> {
        let mut messages = Vec::new();
        if self.engine.policy().on_shortage == OnShortage::Reschedule && self.reporters.kube.is_none() {
            messages.push("refused pods are not handed back: onShortage: reschedule needs --node-name".to_owned());
        }
        if let Some(why) = self.engine.reschedule_error() {
            messages.push(format!("cannot hand a refused pod back: {why}"));
        }
        messages.extend(self.reporters.kube.iter().flat_map(Kube::troubles));
        (!messages.is_empty()).then(|| messages.join(". "))
    }
}
