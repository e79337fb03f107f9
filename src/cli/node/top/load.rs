//! One measurement: what `top -o json` prints. Its keys are public. `None` is unknown.

use std::time::Duration;

use serde::Serialize;

use crate::cli::node::other_users::{self, OtherUser, Runs};
use crate::cli::status;
use crate::engine::model::policy::Pool;
use crate::engine::model::{CpuSet, Subject};
use crate::engine::report::load::{self, Group, Sample, Throttling};
use crate::engine::report::{ContainerReport, Report, State, WaitingReport};

// The alert CorepinPoolStarving has the same two thresholds.
/// A pool is full when its CPUs are busy for this part of the time.
const FULL: f64 = 0.9;
/// A full pool is starving when its containers, taken together, also wait for this part of the time.
const STARVING: f64 = 0.25;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Load {
    pub node: String,
    pub state: State,
    /// Unix seconds, at the end of the measurement.
    pub time: u64,
    pub interval_seconds: f64,
    pub pools: Vec<PoolLoad>,
    /// The busiest first.
    pub homes: Vec<PoolLoad>,
    /// Pinned ones, the most idle CPUs first, and then the others, the busiest first.
    pub containers: Vec<ContainerLoad>,
    /// Containers that were refused and will ask again.
    pub refused: Vec<WaitingReport>,
    /// The exclusive CPUs that BestEffort containers may use right now.
    pub lent: CpuSet,
    /// An estimate of the CPU time that they have had there since corepin started.
    pub reclaimed_cpu_seconds: f64,
    /// The same two in words, as `status` has them.
    #[serde(skip)]
    pub loans: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolLoad {
    pub name: &'static str,
    pub cpus: CpuSet,
    pub containers: usize,
    pub requested_cpus: f64,
    /// By all that runs on its CPUs, the host's processes too.
    pub used_cpus: Option<f64>,
    /// The same as a part of its size, from 0 to 1.
    pub busy: Option<f64>,
    /// The sum of `waiting` over its containers that have a CPU request.
    pub waiting: Option<f64>,
    pub full: Option<bool>,
    pub starving: Option<bool>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerLoad {
    #[serde(flatten)]
    pub subject: Subject,
    pub pool: Pool,
    pub cpus: CpuSet,
    pub requested_cpus: f64,
    /// Exclusive ones.
    pub held_cpus: f64,
    pub used_cpus: Option<f64>,
    /// Held and not used.
    pub idle_cpus: Option<f64>,
    /// The part of the time in which some of its threads could have run but had no CPU, from 0 to 1.
    pub waiting: Option<f64>,
    /// The part of the CFS periods in which its own quota or its pod's stopped it, from 0 to 1.
    pub throttled: Option<f64>,
    /// Those of its exclusive CPUs that others may use right now.
    pub lent: CpuSet,
    /// The exclusive CPUs of others that it may use right now.
    pub borrowed: CpuSet,
    /// Who else has run on its exclusive CPUs, the busiest first.
    pub others: Vec<OtherUser>,
    /// That in words, after what `status` says below its row.
    #[serde(skip)]
    pub note: String,
}

impl Load {
    /// `gained` is what the counters gained in `interval`.
    pub fn new(report: &Report, gained: &Sample, runs: &Runs, interval: Duration) -> Self {
        let container = |(container, held): (&ContainerReport, f64)| {
            let others = if container.is_pinned() { runs.beside(container, report) } else { Vec::new() };
            ContainerLoad::new(container, held, others, gained, interval)
        };
        let mut pinned: Vec<_> = load::holders(report).into_iter().map(container).collect();
        let others = report.containers.iter().filter(|container| !container.is_pinned());
        let mut others: Vec<_> = others.map(|other| container((other, 0.0))).collect();
        let mut homes: Vec<_> = load::homes(report).iter().map(|home| PoolLoad::new(home, gained, interval)).collect();
        sort_largest_first(&mut pinned, |container| container.idle_cpus);
        sort_largest_first(&mut others, |container| container.used_cpus);
        sort_largest_first(&mut homes, |home| home.busy);
        // On standby the pools are not in force.
        let pools = if report.is_standby() { Vec::new() } else { load::pools(report).into() };
        Self {
            node: report.node.clone(),
            state: report.state,
            time: report.time,
            interval_seconds: rounded(interval.as_secs_f64()),
            pools: pools.into_iter().map(|pool| PoolLoad::new(&pool, gained, interval)).collect(),
            homes,
            containers: pinned.into_iter().chain(others).collect(),
            refused: report.waiting.clone(),
            lent: report.pools.lent.clone(),
            reclaimed_cpu_seconds: rounded(report.reclaimed_cpu_seconds),
            loans: status::pools::loans(report),
        }
    }
}

impl PoolLoad {
    fn new(group: &Group, gained: &Sample, interval: Duration) -> Self {
        let busy = match gained.cpu_time(&group.cpus) {
            Some(_) if group.cpus.is_empty() => Some(0.0),
            Some(time) => part(time.busy, time.busy.saturating_add(time.idle)),
            None => None,
        };
        let waiting = gained.waited(group).and_then(|waited| part(waited, interval));
        // A pinned container may use its own CPUs to the full.
        let full = if group.name == "exclusive" { Some(false) } else { busy.map(|busy| busy >= FULL) };
        Self {
            name: group.name,
            cpus: group.cpus.clone(),
            containers: group.members.len(),
            requested_cpus: group.requested_millis() as f64 / 1000.0,
            used_cpus: busy.map(|busy| rounded(busy * group.cpus.len() as f64)),
            busy,
            waiting,
            full,
            starving: if full == Some(true) { waiting.map(|waiting| waiting >= STARVING) } else { full },
        }
    }
}

impl ContainerLoad {
    fn new(
        container: &ContainerReport,
        held_cpus: f64,
        others: Vec<OtherUser>,
        gained: &Sample,
        interval: Duration,
    ) -> Self {
        let of_status = Some(status::containers::note(container)).filter(|note| !note.is_empty());
        let notes: Vec<String> = of_status.into_iter().chain(other_users::in_words(&others)).collect();
        let counters = gained.counters(container);
        let used_cpus = counters.usage.and_then(|usage| part(usage.used, interval));
        let waited = counters.usage.and_then(|usage| usage.waited);
        let throttled = [counters.throttling, counters.pod_throttling].into_iter().flatten().map(part_throttled);
        Self {
            subject: container.subject.clone(),
            pool: container.pool,
            cpus: container.cpus.clone(),
            requested_cpus: container.request_millis as f64 / 1000.0,
            held_cpus,
            used_cpus,
            idle_cpus: used_cpus.map(|used| rounded((held_cpus - used).max(0.0))),
            waiting: waited.and_then(|waited| part(waited.min(interval), interval)),
            throttled: throttled.reduce(f64::max),
            lent: container.lent.clone(),
            borrowed: container.borrowed.clone(),
            note: notes.join("; "),
            others,
        }
    }
}

fn part_throttled(Throttling { periods, throttled }: Throttling) -> f64 {
    // Without a quota the kernel counts no periods.
    if periods == 0 { 0.0 } else { rounded(throttled as f64 / periods as f64) }
}

fn part(time: Duration, whole: Duration) -> Option<f64> {
    (!whole.is_zero()).then(|| rounded(time.div_duration_f64(whole)))
}

fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}

/// The unknown go last.
fn sort_largest_first<T>(rows: &mut [T], value: fn(&T) -> Option<f64>) {
    rows.sort_by(|a, b| value(b).unwrap_or(-1.0).total_cmp(&value(a).unwrap_or(-1.0)));
}
