//! One pinned start and exit at a time, on a real containerd.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use crate::real::{BusyNode, Manager};
use crate::support::guaranteed;
use crate::{Samples, chart};

const NEIGHBOURS: [usize; 2] = [10, 100];
/// The managers take turns, so that a slow minute hits them all.
const TURNS: usize = 10;
const STARTS_PER_TURN: usize = 7;
/// With `updates`, a start and an exit beside 100 take seconds.
const SLOW_STARTS_PER_TURN: usize = 1;

#[derive(Default)]
struct Record {
    start: Samples,
    /// From the exit until every neighbour has the CPU back.
    regrow: Samples,
    /// Starts after which a neighbour could still run on the container's CPUs.
    overlaps: usize,
}

pub fn run(busy: &mut BusyNode) {
    let mut managers = vec![Manager::None, Manager::Default, Manager::Updates];
    if std::env::var_os("COREPIN_BENCH_CONTENDER").is_some() {
        managers.push(Manager::Contender);
    }
    let mut bars = Vec::new();
    println!(
        "| Neighbours | Manager | Starts | Create and start | Ratio | Starts with an overlap | Exit until all have the CPU back |"
    );
    println!("|--:|---|--:|--:|--:|--:|--:|");
    for count in NEIGHBOURS {
        busy.grow_to(count);
        let records = take_turns(busy, &managers);
        let baseline = &records[0].start;
        for (manager, Record { start, regrow, overlaps }) in managers.iter().zip(&records) {
            let label = manager.label();
            let ratio = start.ratio_to(baseline);
            let regrow = if *manager == Manager::None { "-".to_owned() } else { regrow.to_string() };
            println!("| {count} | {label} | {} | {start} | {ratio:.2} | {overlaps} | {regrow} |", start.count());
            let (value, is_ours) = (start.median(), *manager != Manager::None);
            bars.push(chart::Bar {
                label: format!("{label} beside {count}"),
                value,
                words: format!("{value:.0} ms"),
                is_ours,
            });
        }
    }
    println!();
    chart::write("Create and start of a pinned container, median", &bars);
}

/// Returns a record for each manager.
fn take_turns(busy: &BusyNode, managers: &[Manager]) -> Vec<Record> {
    let mut records: Vec<Record> = managers.iter().map(|_| Record::default()).collect();
    for _ in 0..TURNS {
        for (manager, record) in managers.iter().zip(&mut records) {
            let _running = manager.start(&busy.node);
            let starts = if *manager == Manager::Updates { SLOW_STARTS_PER_TURN } else { STARTS_PER_TURN };
            for _ in 0..starts {
                start_and_exit(busy, record);
            }
        }
    }
    records
}

fn start_and_exit(BusyNode { node, neighbours }: &BusyNode, record: &mut Record) {
    let pod = node.pod("pinned", &guaranteed(1000));
    let pinned = record.start.time(|| node.run_in(&pod, "exec sleep 1000").unwrap());
    let grant = node.cpuset(&pinned);
    if neighbours.iter().any(|other| !node.cpuset(other).is_disjoint(&grant)) {
        record.overlaps += 1;
    }

    // What the start left to do must not be charged to the exit.
    std::thread::sleep(Duration::from_millis(100));
    let pid = pinned.main_process();
    let began = Instant::now();
    kill(pid, Signal::SIGKILL).unwrap();
    for other in neighbours {
        while !node.cpuset(other).is_superset(&grant) && began.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    record.regrow.add(began.elapsed());
    node.delete(&pod).unwrap();
}
