//! How quiet each pinned container's CPUs are. None of this is a mismatch.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;

use super::noise::{Kind, Sources};
use crate::cli::node::processes::Process;
use crate::cli::screen::{self, BOLD, WARN, paint, wrap};
use crate::edge::host::wake_latency;
use crate::engine::model::CpuSet;
use crate::engine::report::{ContainerState, Report};

/// For each kind, on the screen.
const MOST_NAMES: usize = 12;

#[derive(Default, Serialize)]
pub struct Quiet {
    containers: Vec<Pinned>,
    /// What could not be looked at, and why.
    unknown: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Pinned {
    container: String,
    cpus: CpuSet,
    /// The loosest limit of its CPUs. `None` if one of them has none.
    wake_latency_micros: Option<u32>,
    noise: Vec<Noise>,
}

#[derive(Serialize)]
struct Noise {
    kind: Kind,
    /// Those of the container's CPUs that it can run on.
    cpus: CpuSet,
    /// One for each process, interrupt or thread.
    names: Vec<String>,
    remedy: &'static str,
}

impl Pinned {
    fn new(container: String, cpus: CpuSet, sources: &Sources, sysfs: &Path) -> Self {
        let mut by_kind = BTreeMap::new();
        for source in sources.found.iter().filter(|source| source.cpus.intersects(&cpus)) {
            let kind = source.kind;
            let none = || Noise { kind, cpus: CpuSet::new(), names: Vec::new(), remedy: kind.remedy() };
            let noise = by_kind.entry(kind).or_insert_with(none);
            noise.cpus |= &(&source.cpus & &cpus);
            noise.names.extend(source.name.clone());
        }
        let limits: Option<Vec<u32>> = cpus.iter().map(|cpu| wake_latency::read(sysfs, cpu).ok()?).collect();
        let wake_latency_micros = limits.and_then(|limits| limits.into_iter().max());
        Self { container, cpus, wake_latency_micros, noise: by_kind.into_values().collect() }
    }

    fn row(&self, name_columns: usize) -> Vec<String> {
        let count = |kinds: [Kind; 2]| {
            let of_kinds = self.noise.iter().filter(|noise| kinds.contains(&noise.kind));
            of_kinds.map(|noise| noise.names.len()).sum::<usize>().to_string()
        };
        vec![
            screen::shorten(&self.container, name_columns),
            screen::shorten(&self.cpus.to_string(), 11),
            count([Kind::Processes, Kind::Borrowers]),
            count([Kind::Interrupts, Kind::ManagedInterrupts]),
            count([Kind::KernelThreads, Kind::PerCpuThreads]),
            self.wake_latency_micros.map_or("any".into(), |micros| format!("{micros} us")),
        ]
    }
}

impl Quiet {
    /// `others` are the processes that belong to no container.
    pub fn survey(report: &Report, others: &[Process], proc_root: &Path, sysfs: &Path) -> Self {
        let pinned: Vec<_> =
            report.containers.iter().filter(|c| c.is_pinned() && c.state == ContainerState::Running).collect();
        if pinned.is_empty() {
            return Self::default();
        }
        let sources = Sources::find(report, others, proc_root, sysfs);
        let containers =
            pinned.iter().map(|c| Pinned::new(c.subject.to_string(), c.exclusive_cpus.clone(), &sources, sysfs));
        Self { containers: containers.collect(), unknown: sources.unknown }
    }

    /// A row for each container, and then each kind of noise once, with its remedy.
    pub fn draw(&self, width: usize) -> String {
        if self.containers.is_empty() {
            return String::new();
        }
        let heading = ["CONTAINER", "CPUS", "TASKS", "IRQS", "KTHREADS", "WAKE"].map(String::from).to_vec();
        let mut rows = vec![heading];
        rows.extend(self.containers.iter().map(|pinned| pinned.row(width.saturating_sub(50))));
        let mut text = format!("\nWhat else can run on exclusive CPUs:\n{}\n", screen::table(&rows));

        let mut by_kind = BTreeMap::<Kind, (CpuSet, BTreeSet<&str>)>::new();
        for noise in self.containers.iter().flat_map(|pinned| &pinned.noise) {
            let (cpus, names) = by_kind.entry(noise.kind).or_default();
            *cpus |= &noise.cpus;
            names.extend(noise.names.iter().map(|name| short_name(noise.kind, name)));
        }
        for (kind, (cpus, names)) in by_kind {
            text += &wrap("", &format!("{} on CPUs {cpus}", paint(BOLD, kind.title())), width);
            // The note above has named the processes.
            if !names.is_empty() && kind != Kind::Processes {
                let mut list = names.iter().copied().take(MOST_NAMES).collect::<Vec<_>>().join(", ");
                if names.len() > MOST_NAMES {
                    list += &format!(", and {} more (-o json has all)", names.len() - MOST_NAMES);
                }
                text += &wrap("     ", &list, width);
            }
            text += &wrap("  -> ", kind.remedy(), width);
        }
        for unknown in &self.unknown {
            text += &wrap(&paint(WARN, "unknown   "), unknown, width);
        }
        text
    }
}

/// `ksoftirqd` stands for `ksoftirqd/2`, `ksoftirqd/3` and so on.
fn short_name(kind: Kind, name: &str) -> &str {
    match name.split_once('/') {
        Some((family, _)) if kind == Kind::PerCpuThreads => family,
        _ => name,
    }
}
