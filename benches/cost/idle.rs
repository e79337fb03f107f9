//! Memory and CPU at rest, on a real containerd.

use std::fs;
use std::time::Duration;

use crate::real::BusyNode;
use crate::support::corepin::Corepin;
use crate::support::guaranteed;
use crate::support::machine::put;
use crate::support::node::Node;

const CONTAINERS: usize = 250;
/// For what corepin does only once, after it has connected.
const SETTLE: Duration = Duration::from_secs(5);
const WATCH: Duration = Duration::from_secs(30);

/// The client is set up and tries to send, and nothing answers: the benchmark has a network namespace of its own.
/// `hack/bench kubelet` has the figure with a real API server.
const KUBECONFIG: &str = "{current-context: c, contexts: [{name: c, context: {cluster: k}}], \
                          clusters: [{name: k, cluster: {server: 'https://127.0.0.1:1'}}]}";

struct AtRest {
    resident_mib: f64,
    peak_mib: f64,
    cpu_percent: f64,
    wake_ups_a_minute: f64,
}

pub fn run(busy: &mut BusyNode) {
    busy.grow_to(CONTAINERS - 1);
    let node = &busy.node;
    node.start("pinned", guaranteed(1000));

    let without_client = watch(node, node.corepin(""));
    let mut corepin = node.corepin("");
    put(corepin.path("kubeconfig"), KUBECONFIG);
    corepin.set("KUBECONFIG", corepin.path("kubeconfig").to_str().unwrap());
    corepin.set("NODE_NAME", "bench");
    let with_client = watch(node, corepin);

    println!("| {CONTAINERS} real containers | Resident | Ratio | Peak | Idle CPU | Wake-ups a minute |");
    println!("|---|--:|--:|--:|--:|--:|");
    for (client, figures) in [("off", &without_client), ("on", &with_client)] {
        let AtRest { resident_mib, peak_mib, cpu_percent, wake_ups_a_minute } = figures;
        let ratio = resident_mib / without_client.resident_mib;
        println!(
            "| Kubernetes client {client} | {resident_mib:.1} MiB | {ratio:.2} | {peak_mib:.1} MiB | {cpu_percent:.3}% | {wake_ups_a_minute:.0} |"
        );
    }
    println!();
}

fn watch(node: &Node, mut corepin: Corepin) -> AtRest {
    corepin.start();
    node.await_plugin(&corepin);
    std::thread::sleep(SETTLE);
    let before = usage(&corepin);
    std::thread::sleep(WATCH);
    let after = usage(&corepin);
    let figures = AtRest {
        resident_mib: mib(&corepin, "VmRSS"),
        peak_mib: mib(&corepin, "VmHWM"),
        cpu_percent: (after.cpu_nanos - before.cpu_nanos) / WATCH.as_nanos() as f64 * 100.0,
        wake_ups_a_minute: (after.wake_ups - before.wake_ups) / WATCH.as_secs_f64() * 60.0,
    };
    assert_eq!(corepin.status()["containers"].as_array().unwrap().len(), CONTAINERS);
    figures
}

fn mib(corepin: &Corepin, field: &str) -> f64 {
    first_number(&corepin.process_field(field)) / 1024.0
}

/// Since the process began, over all its threads.
#[derive(Default)]
pub struct Usage {
    pub cpu_nanos: f64,
    wake_ups: f64,
}

pub fn usage(corepin: &Corepin) -> Usage {
    let mut total = Usage::default();
    for task in fs::read_dir(format!("/proc/{}/task", corepin.pid())).unwrap() {
        let task = task.unwrap().path();
        let schedstat = fs::read_to_string(task.join("schedstat")).unwrap();
        let status = fs::read_to_string(task.join("status")).unwrap();
        total.cpu_nanos += first_number(&schedstat);
        total.wake_ups += first_number(status.split_once("\nvoluntary_ctxt_switches:").unwrap().1);
    }
    total
}

fn first_number(text: &str) -> f64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}
