//! Prometheus metrics. No label holds text from a pod, so their number is bounded by the machine.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::engine::Pinning;
use crate::engine::ledger::{Ledger, Mode, Refusal};
use crate::engine::model::{Kind, Notice};
use crate::engine::placement::{Obstacle, Span};

type Labels = Vec<(&'static str, String)>;

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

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

/// What the daemon knows and the ledger does not.
pub struct Surroundings<'a> {
    pub connected: bool,
    pub troubles: &'a [Notice],
    pub stale_records: usize,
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
        for reason in Obstacle::LABELS.into_iter().chain([Refusal::LIMIT_LABEL]) {
            drop(metrics.refusals.get_or_create(&label("reason", reason)));
        }
        for kind in
            [Kind::Degraded, Kind::Repaired, Kind::Moved, Kind::Expired, Kind::ManagerConflict, Kind::ConfigRejected]
        {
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

    pub fn render(&self, ledger: &Ledger, around: &Surroundings<'_>) -> String {
        let mut registry = Registry::with_prefix("corepin");
        registry.register(
            "pinning_requests",
            "New containers that asked for exclusive CPUs",
            self.pinning_requests.clone(),
        );
        registry.register(
            "pinning_errors",
            "Those of them that were refused or had to share",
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
            ("cgroup_writes", "Values written directly to cgroups", around.cgroup_writes),
            ("log_lines_dropped", "Log lines lost to a stalled reader", around.log_lines_dropped),
            ("events_dropped", "Kubernetes Events lost to a full queue or a failing API server", around.events_dropped),
        ] {
            let counter = Counter::<u64>::default();
            counter.inc_by(value);
            registry.register(name, help, counter);
        }

        let mut gauges = |name: &str, help: &str, values: Vec<(Labels, usize)>| {
            let family = Family::<Labels, Gauge>::default();
            for (labels, value) in values {
                family.get_or_create(&labels).set(value as i64);
            }
            registry.register(name, help, family);
        };
        let single = |value: usize| vec![(Labels::new(), value)];
        let count = |wanted: &dyn Fn(&crate::engine::ledger::Entry) -> bool| {
            ledger.entries().filter(|entry| wanted(entry)).count()
        };
        let mut troubles = BTreeMap::from([Kind::ConfigRejected, Kind::SharedPoolEmpty].map(|kind| (kind, 0)));
        troubles.extend(around.troubles.iter().map(|trouble| (trouble.kind, 1)));
        gauges("build_info", "Always 1", vec![(label("version", env!("CARGO_PKG_VERSION")), 1)]);
        gauges("connected", "1 while registered and synchronized with the runtime", single(around.connected.into()));
        gauges("standby", "1 while corepin stands by for kubelet", single((ledger.mode() == Mode::Standby).into()));
        gauges(
            "config_rejected",
            "1 while the configuration file is not in force",
            single(troubles[&Kind::ConfigRejected]),
        );
        gauges(
            "trouble",
            "1 for each kind of trouble that the node has",
            troubles.iter().map(|(kind, on)| (label("kind", kind.name()), *on)).collect(),
        );
        let pinned = count(&|entry| entry.grant().is_some());
        gauges(
            "containers",
            "Containers in each pool",
            vec![(label("pool", "exclusive"), pinned), (label("pool", "shared"), count(&|_| true) - pinned)],
        );
        gauges(
            "degraded_containers",
            "Containers that have less than they asked for",
            single(count(&|entry| ledger.shortfall(entry).is_some())),
        );
        gauges("stale_records", "Containers whose record in the runtime lags behind", single(around.stale_records));
        gauges("pool_cpus", "CPUs in each pool, by NUMA node", pool_sizes(ledger));

        let mut text = String::new();
        let _ = prometheus_client::encoding::prometheus_text::encode(&mut text, &registry);
        text
    }
}

fn pool_sizes(ledger: &Ledger) -> Vec<(Labels, usize)> {
    let pools = [
        ("exclusive", ledger.exclusive().clone()),
        ("shared", ledger.shared()),
        ("reserved", ledger.reserved().clone()),
        ("free", ledger.free()),
    ];
    let mut sizes = Vec::new();
    for (id, cpus) in ledger.topology().cpus_by_node() {
        let node = label("numa_node", id.map_or("none".to_owned(), |id| id.to_string()));
        sizes.extend(
            pools.iter().map(|(name, pool)| ([label("pool", name), node.clone()].concat(), (pool & &cpus).len())),
        );
    }
    sizes
}
