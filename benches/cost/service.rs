//! One turn of `hack/bench service`, and the table of all turns.

use std::fs;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{chart, load};

/// Long enough for the disturbance to have begun.
const WARM_UP: Duration = Duration::from_secs(1);
/// Of one CPU.
const LOAD_PERCENT: u32 = 15;
/// Each with its title.
const CAUSES: [(&str, &str); 4] =
    [("throttling", "Throttling"), ("neighbours", "Neighbours"), ("host", "The host"), ("batch", "BestEffort pods")];

/// Times are in milliseconds.
#[derive(Serialize, Deserialize)]
struct Turn {
    manager: String,
    cause: String,
    p50: f64,
    p99: f64,
    p999: f64,
    sent_late_p99: f64,
    batch_cpus: f64,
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
    let requests = load::run(address, Duration::from_millis(1), 3 * WARM_UP).latencies.len();
    println!("{:.0}", (cpu_seconds(counter) - before) * 1e6 / requests as f64);
}

pub fn measure(arguments: &[String]) {
    let [address, request_micros, seconds, cause, manager, batch @ ..] = arguments else {
        panic!("run this through hack/bench");
    };
    assert!(!batch.is_empty(), "no batch process was found");
    let gap = Duration::from_micros(request_micros.parse().unwrap()) * 100 / LOAD_PERCENT;
    load::take_priority();
    load::run(address, gap, WARM_UP);

    let batch_seconds = || batch.iter().map(|counter| cpu_seconds(counter)).sum::<f64>();
    let (began, batch_before) = (Instant::now(), batch_seconds());
    let mut outcome = load::run(address, gap, Duration::from_secs(seconds.parse().unwrap()));
    let turn = Turn {
        manager: manager.clone(),
        cause: cause.clone(),
        batch_cpus: (batch_seconds() - batch_before) / began.elapsed().as_secs_f64(),
        p50: quantile(&mut outcome.latencies, 500),
        p99: quantile(&mut outcome.latencies, 990),
        p999: quantile(&mut outcome.latencies, 999),
        sent_late_p99: quantile(&mut outcome.lateness, 990),
    };
    println!("{}", serde_json::to_string(&turn).unwrap());
}

/// One manager's turns beside one cause.
struct Row<'a>(Vec<&'a Turn>);

impl Row<'_> {
    fn sorted(&self, figure: fn(&Turn) -> f64) -> Vec<f64> {
        let mut values: Vec<f64> = self.0.iter().map(|turn| figure(turn)).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    fn median(&self, figure: fn(&Turn) -> f64) -> f64 {
        self.sorted(figure)[self.0.len() / 2]
    }

    fn with_range(&self, figure: fn(&Turn) -> f64) -> String {
        let values = self.sorted(figure);
        format!("{:.2} ({:.2}–{:.2})", self.median(figure), values[0], values[values.len() - 1])
    }
}

/// Reads the turns from standard input. The chart is of the first cause.
pub fn table() {
    let turns: Vec<Turn> = std::io::stdin().lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
    println!("| Cause | Manager | p50, ms | p99, ms | p99.9, ms | Sent late, p99, ms | BestEffort work, CPUs |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    let mut bars = Vec::new();
    for (cause, title) in CAUSES {
        let mut rows: Vec<Row> = Vec::new();
        for turn in turns.iter().filter(|turn| turn.cause == cause) {
            match rows.iter_mut().find(|row| row.0[0].manager == turn.manager) {
                Some(row) => row.0.push(turn),
                None => rows.push(Row(vec![turn])),
            }
        }
        for row in rows {
            let (manager, p99) = (&row.0[0].manager, row.median(|turn| turn.p99));
            println!(
                "| {title} | {manager} | {:.2} | {} | {} | {:.2} | {} |",
                row.median(|turn| turn.p50),
                row.with_range(|turn| turn.p99),
                row.with_range(|turn| turn.p999),
                row.median(|turn| turn.sent_late_p99),
                if cause == "batch" { row.with_range(|turn| turn.batch_cpus) } else { "-".into() },
            );
            if cause == CAUSES[0].0 {
                let is_ours = manager.starts_with("corepin");
                bars.push(chart::Bar { label: manager.clone(), value: p99, words: format!("{p99:.1} ms"), is_ours });
            }
        }
    }
    println!();
    chart::write("p99 latency of Redis in a pod of one CPU, whose other threads work in bursts", &bars);
}
