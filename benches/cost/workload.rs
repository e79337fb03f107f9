//! A latency-sensitive workload beside noisy neighbours.

use std::fs;
use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::node::Node;
use crate::support::{burstable, guaranteed};

const REQUESTS: u32 = 20_000;
const GAP: Duration = Duration::from_millis(1);
/// About a fifth of the gap on a current server.
const WORK: u64 = 150_000;

/// Joins a container's cgroups, serves evenly spaced requests, and prints the table's cells.
pub fn run(cgroups: &[String]) {
    cgroups.iter().for_each(|dir| fs::write(format!("{dir}/cgroup.procs"), std::process::id().to_string()).unwrap());
    let start = Instant::now();
    let serve = |request: u32| {
        // Counted from when it was due, so that a stall is charged to every request that it delays.
        let due = start + GAP * request;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        black_box((0..WORK).fold(1u64, |hash, step| black_box(hash.wrapping_mul(31) ^ step)));
        due.elapsed()
    };
    let mut latencies: Vec<Duration> = (0..REQUESTS).map(serve).collect();
    latencies.sort();
    let [p50, p99, p999] =
        [500, 990, 999].map(|permille| latencies[latencies.len() * permille / 1000].as_secs_f64() * 1e3);
    let number_after = |file: &str, key: &str| {
        fs::read_to_string(file).unwrap().split_once(key).unwrap().1.split_whitespace().next().unwrap().to_owned()
    };
    let (throttled, switches) = (
        number_after(&format!("{}/cpu.stat", cgroups[0]), "nr_throttled"),
        number_after("/proc/self/status", "nonvoluntary_ctxt_switches:"),
    );
    println!("{p50:.2} ms | {p99:.2} ms | {p999:.2} ms | {throttled} | {switches} |");
}

pub fn compare() {
    let node = Node::new();
    for index in 0..node.online.len() * 2 {
        node.run_in(&node.pod(&format!("noisy-{index}"), &burstable(1000)), "while true; do :; done").unwrap();
    }
    println!("| Workload | p50 | p99 | p99.9 | Throttled periods | Involuntary switches |\n|---|--:|--:|--:|--:|--:|");
    for name in ["not pinned", "pinned"] {
        let _corepin = (name == "pinned").then(|| node.started_corepin(""));
        let container = node.start("sensitive", guaranteed(1000));
        let cgroups = ["cpu", "cpuset"].map(|controller| container.cgroup(controller));
        let output = Command::new(std::env::current_exe().unwrap()).arg("workload").args(cgroups).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        print!("| {name} | {}", String::from_utf8_lossy(&output.stdout));
        node.delete(&container.pod).unwrap();
    }
    println!();
}
