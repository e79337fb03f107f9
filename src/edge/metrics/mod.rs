//! Prometheus metrics. Only those of `ContainerMetrics`, which are optional, have labels with text from a pod.

mod containers;
mod node;
mod series;

use std::time::Duration;

pub use containers::ContainerMetrics;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use series::{Labels, label};

use crate::engine::Pinning;
use crate::engine::model::{Kind, Notice, TroubleKind};
use crate::engine::placement::{Obstacle, Span};
use crate::engine::report::{LIMIT_LABEL, Report};

/// Whether a grant is aligned at each boundary, under kubelet's names for them.
fn alignment(span: &Span) -> [(&'static str, bool); 3] {
    [
        ("numa_node", span.node_count <= span.fewest_nodes),
        ("uncore_cache", span.caches <= span.fewest_caches),
        ("physical_cpu", span.split_cores == 0),
    ]
}

pub struct Metrics {
    pub updates_sent: Counter,
    pub connections: Counter,
    pinning_requests: Counter,
    pinning_errors: Counter,
    grants: Family<Labels, Counter>,
    refusals: Family<Labels, Counter>,
    notices: Family<Labels, Counter>,
    reply_seconds: Family<Labels, Histogram>,
}

/// What other edges count.
pub struct EdgeCounts {
    pub cgroup_writes: u64,
    pub log_lines_dropped: u64,
    pub events_dropped: u64,
}

impl Metrics {
    pub fn new() -> Self {
        let metrics = Self {
            updates_sent: Counter::default(),
            connections: Counter::default(),
            pinning_requests: Counter::default(),
            pinning_errors: Counter::default(),
            grants: Family::default(),
            refusals: Family::default(),
            notices: Family::default(),
            reply_seconds: Family::new_with_constructor(|| {
                Histogram::new([1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.05, 0.25, 1.0, 2.0])
            }),
        };
        // A series that is born at 1 shows no increase.
        for reason in Obstacle::LABELS.into_iter().chain([LIMIT_LABEL]) {
            drop(metrics.refusals.get_or_create(&label("reason", reason)));
        }
        for kind in [
            Kind::Degraded,
            Kind::Repaired,
            Kind::Moved,
            Kind::Expired,
            Kind::Trouble(TroubleKind::ManagerConflict),
            Kind::Trouble(TroubleKind::ConfigRejected),
            Kind::HomeChanged,
            Kind::Rescheduled,
        ] {
            drop(metrics.notices.get_or_create(&label("kind", kind.name())));
        }
        metrics
    }

    pub fn notice(&self, notice: &Notice) {
        self.notices.get_or_create(&label("kind", notice.kind.name())).inc();
        if let Kind::Refused(reason) = notice.kind {
            self.refusals.get_or_create(&label("reason", reason)).inc();
        }
    }

    pub fn pinning(&self, pinning: &Pinning) {
        self.pinning_requests.inc();
        let Pinning::Granted(span) = pinning else {
            self.pinning_errors.inc();
            return;
        };
        for (boundary, aligned) in alignment(span) {
            self.grants.get_or_create(&[label("boundary", boundary), label("aligned", aligned)].concat()).inc();
        }
    }

    pub fn replied(&self, request: &'static str, took: Duration) {
        self.reply_seconds.get_or_create(&label("request", request)).observe(took.as_secs_f64());
    }

    pub fn render(&self, report: &Report, edges: &EdgeCounts) -> String {
        let mut registry = Registry::with_prefix("corepin");
        registry.register(
            "pinning_requests",
            "New containers that asked for exclusive CPUs",
            self.pinning_requests.clone(),
        );
        registry.register(
            "pinning_errors",
            "New containers that were refused exclusive CPUs, or had to share",
            self.pinning_errors.clone(),
        );
        registry.register("grants", "Grants to new containers, by alignment at each boundary", self.grants.clone());
        registry.register("refusals", "Refused creations and resizes", self.refusals.clone());
        registry.register("notices", "Everything reported, by the reason of its Event", self.notices.clone());
        registry.register(
            "reply_duration_seconds",
            "Time from a runtime's request to its answer",
            self.reply_seconds.clone(),
        );
        registry.register("updates_sent", "Container updates sent to the runtime", self.updates_sent.clone());
        registry.register("connections", "Registrations with the runtime", self.connections.clone());
        for (name, help, value) in [
            ("cgroup_writes", "Values written directly to cgroups", edges.cgroup_writes),
            ("log_lines_dropped", "Log lines lost to a stalled reader", edges.log_lines_dropped),
            ("events_dropped", "Kubernetes Events lost to a full queue or a failing API server", edges.events_dropped),
        ] {
            let counter = Counter::<u64>::default();
            counter.inc_by(value);
            registry.register(name, help, counter);
        }
        node::register(&mut registry, report);
        series::encode(&registry)
    }
}
