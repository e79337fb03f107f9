//! What corepin costs, each figure beside its baseline from the same run. `hack/bench` runs it.

mod chart;
mod real;
#[path = "../../tests/support/mod.rs"]
mod support;
mod wire;
mod workload;

use std::fmt;
use std::time::{Duration, Instant};

/// Milliseconds, in order.
#[derive(Default)]
struct Samples(Vec<f64>);

impl Samples {
    fn add(&mut self, time: Duration) {
        let millis = time.as_secs_f64() * 1e3;
        self.0.insert(self.0.partition_point(|other| *other < millis), millis);
    }

    fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let outcome = work();
        self.add(began.elapsed());
        outcome
    }

    fn quantile(&self, share: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * share).round() as usize]
    }

    fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

/// The median, and the quartiles.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = [1.0, 20.0, 20.0].iter().filter(|limit| self.median() < **limit).count();
        write!(f, "{:.digits$} ms ({:.digits$}–{:.digits$})", self.median(), self.quantile(0.25), self.quantile(0.75))
    }
}

fn resident_mib(corepin: &support::corepin::Corepin) -> f64 {
    corepin.process_field("VmRSS").trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("wire") => wire::run(),
        Some("starts") => real::starts(),
        Some("idle") => real::idle(),
        Some("latency") => workload::compare(),
        Some("workload") => workload::run(&arguments[1..]),
        _ => eprintln!("skipped: run this through hack/bench"),
    }
}
