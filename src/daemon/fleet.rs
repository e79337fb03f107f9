//! Carries the engine's state to the cluster: refused pods, the Node's taint and condition, and the CpuMap.

use std::time::Duration;

use clap::Args;

use super::{Daemon, options};
use crate::edge::kube::cpumap::{CpuMap, STOPPED};
use crate::edge::kube::{Kube, Readiness, TaintKey};
use crate::engine::ledger::Mode;
use crate::engine::model::policy::OnShortage;
use crate::engine::report::Report;
use crate::engine::reschedule::Rescheduler;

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
    /// With onShortage: reschedule, how long a refused pod waits at first
    #[arg(long, env = "COREPIN_RESCHEDULE_AFTER", default_value = "30", value_name = "SECONDS")]
    #[arg(value_parser = options::seconds)]
    pub reschedule_after: Duration,
}

pub struct Fleet {
    rescheduler: Rescheduler,
    /// Whether the engine has had an input since the last CpuMap was made.
    pub has_news: bool,
    /// Until then, whatever an earlier corepin wrote stays.
    has_reported: bool,
}

impl Fleet {
    pub fn new(options: &FleetOptions) -> Self {
        Self { rescheduler: Rescheduler::new(options.reschedule_after), has_news: false, has_reported: false }
    }
}

impl Daemon {
    /// Runs at each poll, so it takes no time from a reply and covers a burst of events at once.
    pub(super) fn publish_to_cluster(&mut self) {
        self.reschedule();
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
            kube.publish_cpumap(&CpuMap::of(Report { state: STOPPED.into(), ..self.report() }));
        }
        kube.finish(timeout);
    }

    /// `None` for the first moments, in which it would only be noise.
    fn readiness(&self) -> Option<Readiness> {
        let is_synchronized = self.engine.is_synchronized();
        match self.engine.ledger().mode() {
            _ if !is_synchronized && self.down.is_none() => None,
            Mode::Standby => Some(Readiness::Standby),
            Mode::Unpinned => Some(Readiness::Unpinned),
            Mode::Active if is_synchronized => Some(Readiness::Active),
            Mode::Active => Some(Readiness::Connecting),
        }
    }

    fn reschedules(&self) -> bool {
        self.engine.ledger().policy().on_shortage == OnShortage::Reschedule
    }

    fn reschedule(&mut self) {
        let (now, reschedules) = (self.clock.now(), self.reschedules());
        let Some(kube) = &mut self.reporters.kube else { return };
        let rescheduler = &mut self.fleet.rescheduler;
        if let Some(outcome) = kube.take_outcome() {
            rescheduler.finish(now, outcome);
        }
        if let Some(task) = rescheduler.next_task(now, self.engine.ledger().waiting().filter(|_| reschedules)) {
            kube.start_task(task);
        }
        for notice in rescheduler.take_notices() {
            self.reporters.notify(now, &notice);
        }
    }

    /// What corepin was asked to do in the cluster and cannot.
    pub(super) fn cluster_trouble(&self) -> Option<String> {
        let mut messages = Vec::new();
        if self.reschedules() && self.reporters.kube.is_none() {
            messages.push("refused pods are not handed back: onShortage: reschedule needs --node-name".to_owned());
        }
        if let Some(why) = self.fleet.rescheduler.trouble() {
            messages.push(format!("cannot hand a refused pod back: {why}"));
        }
        messages.extend(self.reporters.kube.iter().flat_map(Kube::troubles));
        (!messages.is_empty()).then(|| messages.join(". "))
    }
}
