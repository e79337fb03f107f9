//! The metrics of `--container-metrics`: what each pinned container holds and uses, and the load of each pool.
//! What cannot be read has no series.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::registry::Registry;

use super::series::{Labels, counters, counts, encode, gauges, label};
use crate::engine::report::load::{self, Counters, Sample};
use crate::engine::report::{ContainerReport, Report};

/// A pool's CPUs and containers change, so the kernel has no counters for it. These add up what its members of the
/// moment have gained from each scrape to the next.
#[derive(Default)]
pub struct ContainerMetrics {
    last: Sample,
    cpu_time: BTreeMap<Labels, Duration>,
    waited: BTreeMap<Labels, Duration>,
}

impl ContainerMetrics {
    pub fn render(&mut self, report: &Report, sample: Sample) -> String {
        let mut registry = Registry::with_prefix("corepin");
        register_containers(&mut registry, report, &sample);
        register_loans(&mut registry, report);
        // On standby the pools are not in force.
        if !report.is_standby() {
            self.register_pools(&mut registry, report, &sample);
        }
        self.last = sample;
        encode(&registry)
    }

    fn register_pools(&mut self, registry: &mut Registry, report: &Report, sample: &Sample) {
        let gained = sample.since(&self.last);
        let (mut cpu_time, mut waited) = (Vec::new(), Vec::new());
        for pool in load::pools(report) {
            let name = label("pool", pool.name);
            if sample.cpu_time(&pool.cpus).is_some() {
                let time = gained.cpu_time(&pool.cpus).unwrap_or_default();
                for (mode, time) in [("busy", time.busy), ("idle", time.idle)] {
                    cpu_time.push(add(&mut self.cpu_time, [name.clone(), label("mode", mode)].concat(), time));
                }
            }
            if sample.waited(&pool).is_some() {
                waited.push(add(&mut self.waited, name, gained.waited(&pool).unwrap_or_default()));
            }
        }
        counters(registry, "pool_cpu_seconds", "Time that the CPUs of each pool were busy or idle", cpu_time);
        let help = "Time that each pool's containers with a CPU request waited for a CPU";
        counters(registry, "pool_waited_seconds", help, waited);
    }
}

/// Returns the series with its new total.
fn add(totals: &mut BTreeMap<Labels, Duration>, labels: Labels, gain: Duration) -> (Labels, f64) {
    let total = totals.entry(labels.clone()).or_default();
    *total = total.saturating_add(gain);
    (labels, total.as_secs_f64())
}

fn register_containers(registry: &mut Registry, report: &Report, sample: &Sample) {
    let (mut held, mut used, mut waited, mut throttled) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (container, cpus) in load::holders(report) {
        let name = name_of(container);
        let Counters { usage, throttling, pod_throttling } = sample.counters(container);
        held.push(([name.clone(), label("pool", container.pool)].concat(), cpus));
        if let Some(usage) = usage {
            used.push((name.clone(), usage.used.as_secs_f64()));
            waited.extend(usage.waited.map(|time| (name.clone(), time.as_secs_f64())));
        }
        for (quota, throttling) in [("container", throttling), ("pod", pod_throttling)] {
            let labels = [name.clone(), label("quota", quota)].concat();
            throttled.extend(throttling.map(|throttling| (labels, throttling.throttled as f64)));
        }
    }
    gauges(registry, "container_held_cpus", "Exclusive CPUs of each pinned container", held);
    counters(registry, "container_used_seconds", "CPU time that each pinned container used", used);
    counters(registry, "container_waited_seconds", "Time that each pinned container waited for a CPU", waited);
    let help = "CFS periods in which each pinned container was stopped by its own quota or its pod's";
    counters(registry, "container_throttled_periods", help, throttled);
}

fn register_loans(registry: &mut Registry, report: &Report) {
    let lenders = report.containers.iter().filter(|container| container.lends.is_some());
    let lent = lenders.map(|lender| (name_of(lender), lender.lent.len())).collect();
    counts(registry, "container_lent_cpus", "Exclusive CPUs that each lending container has lent", lent);
    let borrowed = load::borrowers(report).map(|borrower| (name_of(borrower), borrower.borrowed.len())).collect();
    counts(registry, "container_borrowed_cpus", "Lent CPUs that each borrowing container may use", borrowed);
}

fn name_of(container: &ContainerReport) -> Labels {
    let subject = &container.subject;
    [label("namespace", &subject.namespace), label("pod", &subject.pod), label("container", &subject.container)]
        .concat()
}
