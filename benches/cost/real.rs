//! Starts, exits and idling on a real containerd.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::corepin::Corepin;
use crate::support::machine::put;
use crate::support::node::{Container, Node};
use crate::support::{burstable, guaranteed};
use crate::{Samples, chart, resident_mib};

/// The contenders take turns, so that a slow minute hits them all.
const TURNS: usize = 3;
const STARTS_PER_TURN: usize = 7;
const IDLE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Record {
    start: Samples,
    regrow: Samples,
    overlaps: usize,
}

fn add_neighbours(node: &Node, neighbours: &mut Vec<Container>, count: usize) {
    neighbours.extend((neighbours.len()..count).map(|index| node.start(&format!("web-{index}"), burstable(100))));
}

/// `None` is no CPU manager. A contender's command line runs with the NRI socket in `$NRI_SOCKET`.
fn plugin(node: &Node, name: &str) -> Option<Corepin> {
    match name {
        "none" => None,
        "updates" | "direct" => Some(node.started_corepin(&format!("enforcement: {name}"))),
        _ => {
            let mut other = Corepin::new();
            let command = format!("exec {}", std::env::var("COREPIN_BENCH_CONTENDER").unwrap());
            other.spawn(
                Command::new("sh")
                    .args(["-c", &command])
                    .env("NRI_SOCKET", crate::support::node::variable("NRI_SOCKET")),
            );
            std::thread::sleep(Duration::from_secs(10));
            Some(other)
        }
    }
}

fn one_start(node: &Node, neighbours: &[Container], record: &mut Record) {
    let pod = node.pod("pinned", &guaranteed(1000));
    let pinned = record.start.time(|| node.run_in(&pod, "exec sleep 1000").unwrap());
    let grant = node.cpuset(&pinned);
    record.overlaps += usize::from(neighbours.iter().any(|other| !node.cpuset(other).is_disjoint(&grant)));
    std::thread::sleep(Duration::from_millis(100));
    let pid = fs::read_to_string(pinned.cgroup("cpuset").join("cgroup.procs")).unwrap().trim().parse().unwrap();
    let began = Instant::now();
    kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    for other in neighbours {
        while !node.cpuset(other).is_superset(&grant) && began.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    record.regrow.add(began.elapsed());
    node.delete(&pod).unwrap();
}

pub fn starts() {
    let node = Node::new();
    let mut contenders = vec!["none", "updates", "direct"];
    contenders.extend(std::env::var_os("COREPIN_BENCH_CONTENDER").map(|_| "contender"));
    let (mut neighbours, mut bars) = (Vec::new(), Vec::new());
    println!(
        "| Neighbours | Manager | Create and start | Ratio | Starts with an overlap | Exit until all have the CPU back |\n|--:|---|--:|--:|--:|--:|"
    );
    for count in [10, 100] {
        add_neighbours(&node, &mut neighbours, count);
        let mut records: Vec<Record> = contenders.iter().map(|_| Record::default()).collect();
        for _ in 0..TURNS {
            for (name, record) in contenders.iter().zip(&mut records) {
                let _plugin = plugin(&node, name);
                (0..STARTS_PER_TURN).for_each(|_| one_start(&node, &neighbours, record));
            }
        }
        for (name, Record { start, regrow, overlaps }) in contenders.iter().zip(&records) {
            let (ratio, regrow) = (
                start.median() / records[0].start.median(),
                if *name == "none" { "-".into() } else { regrow.to_string() },
            );
            println!(
                "| {count} | {name} | {start} | {ratio:.2} | {overlaps} of {} | {regrow} |",
                TURNS * STARTS_PER_TURN
            );
            bars.push((format!("{count} neighbours, {name}"), start.median()));
        }
    }
    if let Some(path) = std::env::var_os("COREPIN_BENCH_CHART") {
        fs::write(path, chart::bars("Create and start of a pinned container, median", &bars)).unwrap();
    }
}

/// Nanoseconds on a CPU and wake-ups, over all threads.
fn usage(corepin: &Corepin) -> [f64; 2] {
    let tasks = fs::read_dir(format!("/proc/{}/task", corepin.pid())).unwrap().map(|task| task.unwrap().path());
    tasks.fold([0.0; 2], |[time, wakes], task| {
        let (schedstat, status) =
            (fs::read_to_string(task.join("schedstat")).unwrap(), fs::read_to_string(task.join("status")).unwrap());
        let first = |text: &str| text.split_whitespace().next().unwrap().parse::<f64>().unwrap();
        [time + first(&schedstat), wakes + first(status.split_once("\nvoluntary_ctxt_switches:").unwrap().1)]
    })
}

pub fn idle() {
    let node = Node::new();
    add_neighbours(&node, &mut Vec::new(), 249);
    node.start("pinned", guaranteed(1000));
    println!("| 250 real containers | Resident | Idle CPU | Wake-ups a minute |\n|---|--:|--:|--:|");
    for with_client in [false, true] {
        let mut corepin = node.corepin("enforcement: direct");
        if with_client {
            // The client is set up and tries to send, and nothing answers; the kind part has one with a real server.
            let kubeconfig = "{current-context: c, contexts: [{name: c, context: {cluster: k}}], clusters: [{name: k, cluster: {server: 'https://127.0.0.1:1'}}]}";
            put(corepin.path("kubeconfig"), kubeconfig);
            corepin.set("KUBECONFIG", corepin.path("kubeconfig").to_str().unwrap());
            corepin.set("NODE_NAME", "bench");
        }
        corepin.start();
        std::thread::sleep(Duration::from_secs(5));
        let before = usage(&corepin);
        std::thread::sleep(IDLE);
        let (after, resident) = (usage(&corepin), resident_mib(&corepin));
        assert_eq!(corepin.status()["containers"].as_array().unwrap().len(), 250);
        let share = (after[0] - before[0]) / IDLE.as_nanos() as f64 * 100.0;
        println!(
            "| Kubernetes client {} | {resident:.1} MiB | {share:.3}% | {} |",
            if with_client { "on" } else { "off" },
            after[1] - before[1]
        );
    }
}
