//! What corepin costs, each figure beside its baseline from the same run. `hack/bench` runs it.

mod chart;
mod idle;
mod lending;
mod load;
mod real;
mod reply;
mod rollout;
mod service;
mod starts;
#[path = "../../tests/support/mod.rs"]
mod support;
mod synchronize;
mod wire;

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

    fn count(&self) -> usize {
        self.0.len()
    }

    fn ratio_to(&self, baseline: &Samples) -> f64 {
        self.median() / baseline.median()
    }
}

/// The median, and the quartiles.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = [1.0, 20.0, 20.0].iter().filter(|limit| self.median() < **limit).count();
        write!(f, "{:.digits$} ms ({:.digits$}–{:.digits$})", self.median(), self.quantile(0.25), self.quantile(0.75))
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("wire") => {
            reply::run();
            synchronize::run();
        }
        Some("starts" | "rollout" | "idle") => beside_neighbours(&arguments),
        Some("recall") => lending::recall(),
        Some("lending-cost") => lending::cost(),
        Some("service-time") => service::print_time_per_request(&arguments[1], &arguments[2]),
        Some("service") => service::measure(&arguments[1..]),
        Some("service-table") => service::table(),
        _ => eprintln!("skipped: run this through hack/bench"),
    }
}

/// Starting the neighbours is slow, so these parts share them, and run in the order of how many they need.
fn beside_neighbours(parts: &[String]) {
    let is_wanted = |name: &str| parts.iter().any(|part| part == name);
    let mut busy = real::BusyNode::new();
    if is_wanted("starts") {
        starts::run(&mut busy);
    }
    if is_wanted("rollout") {
        rollout::run(&mut busy);
    }
    if is_wanted("idle") {
        idle::run(&mut busy);
    }
}
