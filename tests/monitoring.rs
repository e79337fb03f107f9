//! `corepin top`, the alerts and the dashboard against real containers with a known load, and a real Prometheus.
//! `hack/check-monitoring` runs this.

mod support;

use std::fs;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use support::corepin::{Corepin, outcome};
use support::machine::{Machine, put};
use support::node::{Container, Node};
use support::{burstable, guaranteed, until};

const CHART_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/corepin/files");
/// In the network namespace of `hack/with-containerd`, where nothing else listens.
const PROMETHEUS: &str = "127.0.0.1:9090";
const SPIN: &str = "while true; do :; done";

/// A corepin with one CPU to grant and one to share, however many the machine has.
fn started_corepin(node: &Node) -> Corepin {
    let mut corepin = node.corepin("reserved: {cpus: 0}\nlending: all");
    let two_cpus = Machine { nodes: 1, cores: 2, threads: 1, split: false, isolated: "" };
    two_cpus.write(&corepin.path("sys"));
    corepin.set("SYSFS", &corepin.path("sys").to_string_lossy());
    corepin.set("CONTAINER_METRICS", "true");
    corepin.serve_http();
    corepin.start();
    node.await_plugin(&corepin);
    corepin
}

fn has_psi(container: &Container) -> bool {
    let has = container.cgroup("unified").join("cpu.pressure").exists();
    if !has {
        eprintln!("SKIPPED the checks of waiting: the containers have no PSI");
    }
    has
}

fn top(corepin: &Corepin) -> Value {
    serde_json::from_str(&corepin.run(&["top", "-o", "json"]).stdout).unwrap()
}

/// A figure in the row of a pod, or the sum of several, as in `usedCpus+waiting`.
fn figure(load: &Value, pod: &str, keys: &str) -> Option<f64> {
    let row = load["containers"].as_array()?.iter().find(|row| row["pod"] == pod)?;
    keys.split('+').map(|key| row[key].as_f64()).sum()
}

/// Measures until each figure is in its range. Other work on the machine can spoil a measurement.
#[track_caller]
fn assert_top_shows(corepin: &Corepin, expected: &[(&str, &str, f64, f64)]) {
    until(true, || {
        let load = top(corepin);
        let mut all_in_range = true;
        for (pod, keys, low, high) in expected {
            let figure = figure(&load, pod, keys);
            println!("{pod}: {keys} is {figure:.3?}, and should be from {low} to {high}");
            all_in_range &= figure.is_some_and(|figure| (*low..=*high).contains(&figure));
        }
        all_in_range
    });
}

#[test]
#[ignore = "needs root and a real runtime: run hack/check-monitoring"]
fn top_agrees_with_a_known_load() {
    let node = Node::new();
    let corepin = started_corepin(&node);
    let db = node.start("db", guaranteed(1000));
    let psi = has_psi(&db);
    let capped = node.run_in(&node.pod("capped", &burstable(500).with_limit(100)), SPIN).unwrap();
    assert_top_shows(
        &corepin,
        &[
            ("db", "heldCpus", 1.0, 1.0),
            ("db", "idleCpus", 0.99, 1.0),
            ("db", "throttled", 0.0, 0.0),
            ("capped", "usedCpus", 0.09, 0.11),
            ("capped", "throttled", 0.9, 1.0),
        ],
    );
    node.stop(&capped);

    // Two equals share the one shared CPU. How much they get depends on the machine's other work, but a thread that
    // spins is always either running or waiting.
    let web = ["web-1", "web-2"].map(|name| node.run_in(&node.pod(name, &burstable(500).with_limit(2000)), SPIN));
    assert_top_shows(&corepin, &[("web-1", "usedCpus", 0.05, 0.52), ("web-2", "usedCpus", 0.05, 0.52)]);
    until(true, || top(&corepin)["pools"][1]["full"] == true);
    if psi {
        assert_top_shows(&corepin, &[("web-1", "usedCpus+waiting", 0.95, 1.03), ("db", "waiting", 0.0, 0.01)]);
        assert_eq!(top(&corepin)["pools"][1]["starving"], true);
    }
    println!("{}", corepin.run(&["top"]).stdout);
    for container in web {
        node.stop(&container.unwrap());
    }

    node.delete(&db.pod).unwrap();
    node.run_in(&node.pod("poller", &guaranteed(1000)), SPIN).unwrap();
    assert_top_shows(&corepin, &[("poller", "usedCpus+idleCpus", 0.99, 1.02), ("poller", "throttled", 0.0, 0.0)]);
    if psi {
        assert_top_shows(&corepin, &[("poller", "usedCpus+waiting", 0.95, 1.03)]);
    }
}

struct Prometheus(Child);

impl Prometheus {
    /// It labels the target as the chart's PodMonitor does.
    fn scrape(corepin: &Corepin) -> Self {
        let labels = json!({"node": "worker", "namespace": "kube-system", "pod": "corepin", "container": "corepin"});
        let targets = json!([{"targets": [corepin.http_address()], "labels": labels}]);
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [format!("{CHART_FILES}/alerts.yaml")],
            "scrape_configs": [{"job_name": "corepin", "honor_labels": true, "static_configs": targets}],
        });
        put(corepin.path("prometheus.yaml"), config.to_string());
        let mut command = Command::new("prometheus");
        command.arg("--config.file").arg(corepin.path("prometheus.yaml"));
        command.arg("--storage.tsdb.path").arg(corepin.path("prometheus"));
        Self(command.args(["--web.listen-address", PROMETHEUS, "--log.level=warn"]).spawn().unwrap())
    }

    /// The `data` of an answer of its API. `Null` while it is not ready.
    fn get(&self, path: &str, query: &str) -> Value {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--get", "--data-urlencode", &format!("query={query}")]);
        let answer = outcome(curl.arg(format!("http://{PROMETHEUS}/api/v1/{path}"))).stdout;
        let answer: Value = serde_json::from_str(&answer).unwrap_or_default();
        assert_ne!(answer["status"], "error", "{query}: {answer}");
        answer["data"].clone()
    }

    /// The labels of each series that a query gives.
    fn query(&self, query: &str) -> Vec<Value> {
        let data = self.get("query", query);
        data["result"].as_array().into_iter().flatten().map(|series| series["metric"].clone()).collect()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The query with every range shortened, as the test does not run for minutes.
fn over_seconds(query: &str) -> String {
    let mut pieces = query.split('[');
    let first = pieces.next().unwrap().to_owned();
    pieces.fold(first, |query, piece| format!("{query}[8s]{}", piece.split_once(']').unwrap().1))
}

fn metric_names(query: &str) -> impl Iterator<Item = &str> {
    query.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("corepin_"))
}

#[test]
#[ignore = "needs root, a real runtime and Prometheus: run hack/check-monitoring"]
fn every_query_of_the_alerts_and_the_dashboard_has_data() {
    let node = Node::new();
    let corepin = started_corepin(&node);
    let prometheus = Prometheus::scrape(&corepin);
    until(1, || prometheus.query("up == 1").len());
    let db = node.start("db", guaranteed(1000));
    for name in ["web-1", "web-2"] {
        node.run_in(&node.pod(name, &burstable(500).with_limit(2000)), SPIN).unwrap();
    }
    let batch = node.edited_pod("batch", &burstable(0).with_limit(500), |pod| {
        let parent = &mut pod.linux.as_mut().unwrap().cgroup_parent;
        *parent = parent.replace("burstable", "besteffort");
    });
    node.run_in(&batch, SPIN).unwrap();
    let psi = has_psi(&db);
    let can_have_data = |query: &str| psi || !query.contains("_waited_");

    put(corepin.path("metrics"), corepin.get("/metrics").1);
    let metrics = Stdio::from(fs::File::open(corepin.path("metrics")).unwrap());
    assert!(Command::new("promtool").args(["check", "metrics"]).stdin(metrics).status().unwrap().success());

    let dashboard: Value = serde_json::from_slice(&fs::read(format!("{CHART_FILES}/dashboard.json")).unwrap()).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let queries: Vec<&str> = targets.flatten().map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(!queries.is_empty());
    for query in queries.iter().filter(|query| can_have_data(query)) {
        let query = query.replace("$node", "worker").replace("$__rate_interval", "1m");
        println!("dashboard: {query}");
        until(false, || prometheus.query(&query).is_empty());
    }

    until(1, || prometheus.query("corepin_reclaimed_cpu_seconds_total > 0").len());
    println!("{}", corepin.run(&["top"]).stdout);
    // Without a borrower, db's CPU is wasted.
    node.delete(&batch).unwrap();

    let greedy = node.pod("greedy", &guaranteed(1000));
    let rules = prometheus.get("rules", "")["groups"][0]["rules"].as_array().unwrap().clone();
    assert!(!rules.is_empty());
    for rule in rules {
        let (name, query) = (rule["name"].as_str().unwrap(), rule["query"].as_str().unwrap());
        // The label that tells that it fires for the right reason.
        let cause = match name {
            "CorepinRefusingPods" => Some(("reason", "insufficient_cpus")),
            "CorepinPoolStarving" => Some(("pool", "shared")),
            "CorepinIdleExclusiveCpus" => Some(("pod", "db")),
            _ => None,
        };
        println!("alert {name}: should fire for {cause:?}");
        assert_ne!(rule["health"], "err", "{rule}");
        for metric in metric_names(query).filter(|metric| can_have_data(metric)) {
            until(false, || prometheus.query(&format!("{metric}{{node=\"worker\"}}")).is_empty());
        }
        until(Vec::from_iter(cause.map(|(_, value)| json!(value))), || {
            assert!(node.create(&greedy, &["true"]).is_err());
            let firing = prometheus.query(&over_seconds(query));
            firing.iter().map(|labels| cause.map_or(labels, |(key, _)| &labels[key]).clone()).collect::<Vec<_>>()
        });
    }
}
