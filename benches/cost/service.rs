//! One turn of `hack/bench service`, and the table of all turns.

use std::fs;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{chart, load};

/// Long enough for lending to settle on the new load.
const WARM_UP: Duration = Duration::from_secs(3);

/// Times are in milliseconds.
#[derive(Serialize, Deserialize)]
struct Turn {
    manager: String,
    load_percent: u32,
    p50: f64,
    p99: f64,
    p999: f64,
    sent_late_p99: f64,
    service_cpus: f64,
    batch_cpus: f64,
    busy_percent: f64,
}

fn quantile(micros: &mut [u64], permille: usize) -> f64 {
    *micros.select_nth_unstable(micros.len() * permille / 1000).1 as f64 / 1000.0
}

/// `counter` is the `schedstat` file of a process.
fn cpu_seconds(counter: &str) -> f64 {
    fs::read_to_string(counter).unwrap().split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

/// In microseconds of the server's CPU, at a light load.
pub fn print_time_per_request(address: &str, counter: &str) {
    load::take_priority();
    let before = cpu_seconds(counter);
    let requests = load::run(address, Duration::from_millis(1), WARM_UP).latencies.len();
    println!("{:.0}", (cpu_seconds(counter) - before) * 1e6 / requests as f64);
}

/// The machine's idle time and all its time, in ticks.
fn ticks() -> (f64, f64) {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let fields: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|field| field.parse().unwrap()).collect();
    (fields[3] + fields[4], fields.iter().sum())
}

pub fn measure(arguments: &[String]) {
    let [address, request_micros, load_percent, seconds, manager, service, batch @ ..] = arguments else {
        panic!("run this through hack/bench");
    };
    assert!(!batch.is_empty(), "no batch process was found");
    let load_percent: u32 = load_percent.parse().unwrap();
    let gap = Duration::from_micros(request_micros.parse().unwrap()) * 100 / load_percent;
    load::take_priority();
    load::run(address, gap, WARM_UP);

    let batch_seconds = || batch.iter().map(|counter| cpu_seconds(counter)).sum::<f64>();
    let (began, service_before, batch_before) = (Instant::now(), cpu_seconds(service), batch_seconds());
    let (idle_before, all_before) = ticks();
    let mut outcome = load::run(address, gap, Duration::from_secs(seconds.parse().unwrap()));
    let (idle, all) = ticks();
    let turn = Turn {
        manager: manager.clone(),
        load_percent,
        service_cpus: (cpu_seconds(service) - service_before) / began.elapsed().as_secs_f64(),
        batch_cpus: (batch_seconds() - batch_before) / began.elapsed().as_secs_f64(),
        busy_percent: 100.0 - 100.0 * (idle - idle_before) / (all - all_before),
        p50: quantile(&mut outcome.latencies, 500),
        p99: quantile(&mut outcome.latencies, 990),
        p999: quantile(&mut outcome.latencies, 999),
        sent_late_p99: quantile(&mut outcome.lateness, 990),
    };
    println!("{}", serde_json::to_string(&turn).unwrap());
}

/// Reads the turns from standard input.
pub fn table() {
    let turns: Vec<Turn> = std::io::stdin().lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
    let mut rows: Vec<(u32, &str)> = Vec::new();
    for turn in &turns {
        if !rows.contains(&(turn.load_percent, &turn.manager)) {
            rows.push((turn.load_percent, &turn.manager));
        }
    }
    rows.sort_by_key(|(load, _)| *load);
    println!("Medians of {} rounds, with the range.\n", turns.len() / rows.len());
    println!(
        "| Load | Manager | p50, ms | p99, ms | p99.9, ms | Redis, CPUs | Batch work, CPUs | Node busy, % | Sent late, p99, ms |"
    );
    println!("|--:|---|--:|--:|--:|--:|--:|--:|--:|");
    let mut bars = Vec::new();
    for (load, manager) in rows {
        let sorted = |figure: fn(&Turn) -> f64| {
            let of_row = turns.iter().filter(|turn| turn.load_percent == load && turn.manager == manager);
            let mut values: Vec<f64> = of_row.map(figure).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let median = |figure| sorted(figure)[sorted(figure).len() / 2];
        let spread = |figure| {
            let values = sorted(figure);
            format!("{:.2} ({:.2}–{:.2})", median(figure), values[0], values[values.len() - 1])
        };
        println!(
            "| {load}% | {manager} | {} | {} | {} | {:.2} | {} | {:.0} | {:.2} |",
            spread(|turn| turn.p50),
            spread(|turn| turn.p99),
            spread(|turn| turn.p999),
            median(|turn| turn.service_cpus),
            spread(|turn| turn.batch_cpus),
            median(|turn| turn.busy_percent),
            median(|turn| turn.sent_late_p99)
        );
        let p99 = median(|turn| turn.p99);
        let words = format!("{p99:.2} ms, node {:.0}% busy", median(|turn| turn.busy_percent));
        bars.push(chart::Bar {
            label: format!("{manager}, {load}% load"),
            value: p99,
            words,
            is_ours: manager.starts_with("corepin"),
        });
    }
    println!();
    chart::write("Redis beside batch pods: p99 latency, and the node's utilisation", &bars);
}
