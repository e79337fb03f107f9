//! The tables of `status`: the containers that run, and those that wait for CPUs.

use crate::cli::map::Keys;
use crate::cli::screen::{self, DIM, Row, WARN, paint, wrap};
use crate::engine::model::policy::Pool;
use crate::engine::report::{ContainerReport, Report};
use crate::util::text;

const SHARED_LISTED: usize = 12;
const WAITING_LISTED: usize = 12;

pub fn running(report: &Report, keys: &Keys, all: bool, width: usize) -> String {
    if report.containers.is_empty() {
        return "No containers.\n".into();
    }
    let pinned = report.containers.iter().filter(|container| container.is_pinned()).count();
    let listed = if all { report.containers.len() } else { report.containers.len().min(pinned + SHARED_LISTED) };
    let mut rows =
        vec![Row::heading(&[" ", "NAMESPACE/POD/CONTAINER", "POOL", "CPUS", "NODES", "ALIGN", "THR", "RST"])];
    rows.extend(report.containers[..listed].iter().map(|container| row(container, report, keys, width)));
    let mut text = screen::table_of_names(&rows, 1, width);
    if listed < report.containers.len() {
        let more = text::count(report.containers.len() - listed, "more shared container");
        text += &format!("   and {more}; --all lists them\n");
    }
    let legend = ["THR: CFS periods in which it or its pod was throttled", "RST: restarts"];
    text + &screen::flow("   ", legend.map(|entry| paint(DIM, entry)), "   ", width)
}

fn row(container: &ContainerReport, report: &Report, keys: &Keys, width: usize) -> Row {
    let pool: String = match container.pool {
        _ if report.is_standby() => "kubelet".into(),
        Pool::Exclusive => "pinned".into(),
        other => other.to_string(),
    };
    let nodes = match (&container.span, &container.home) {
        (Some(span), _) => span.nodes.to_string(),
        (None, Some(home)) => home.nodes.to_string(),
        (None, None) => String::new(),
    };
    let throttled = match container.throttled_periods.max(container.pod_throttled_periods) {
        None => "-".into(),
        Some(periods @ ..10_000) => periods.to_string(),
        Some(periods) => format!("{}k", periods / 1000),
    };
    let cells = vec![
        if container.is_pinned() { keys.of(container) } else { paint(DIM, ".") },
        container.subject.to_string(),
        text::excerpt(&pool),
        cpus(container, report, 15 + width.saturating_sub(80) / 3),
        if nodes.is_empty() { "-".into() } else { wrap("", &nodes, 7) },
        alignment(container),
        throttled,
        container.restarts.to_string(),
    ];
    Row { cells, note: note(container) }
}

/// A list that does not fit in `columns` goes over several lines, unless it is one that the screen already has.
fn cpus(container: &ContainerReport, report: &Report, columns: usize) -> String {
    let own = if container.is_pinned() { &container.exclusive_cpus } else { &(&container.cpus - &container.borrowed) };
    let list = own.to_string();
    if own.is_empty() {
        "-".into()
    } else if list.len() > columns && *own == report.pools.shared {
        "the shared pool".into()
    } else {
        wrap("", &list, columns)
    }
}

/// The smallest unit that a grant fills no more of than it must.
fn alignment(container: &ContainerReport) -> String {
    match &container.span {
        None if container.home.is_some() => "home".into(),
        None => "-".into(),
        Some(span) if span.node_count > span.fewest_nodes => paint(WARN, "split"),
        Some(span) if span.caches > span.fewest_caches => "node".into(),
        Some(_) => "cache".into(),
    }
}

/// What few containers have, and so gets no column.
pub fn note(container: &ContainerReport) -> String {
    let mut extras = Vec::new();
    if container.pool == Pool::Mixed {
        extras.push(format!("also on the shared CPUs {}", &container.cpus - &container.exclusive_cpus));
    }
    match container.grow_to {
        Some(size) if container.growth_cpus.is_empty() => extras.push(format!("grow-to {size}")),
        Some(size) => extras.push(format!("grow-to {size}, with room on {}", container.growth_cpus)),
        None => {}
    }
    if !container.lent.is_empty() {
        extras.push(format!("lends CPUs {}", container.lent));
    }
    if !container.borrowed.is_empty() {
        extras.push(format!("borrows CPUs {}", container.borrowed));
    }
    if container.cpu_files {
        extras.push("cpu-files".into());
    }
    extras.join("; ")
}

/// Empty if none waits.
pub fn waiting(report: &Report, all: bool, width: usize) -> String {
    if report.waiting.is_empty() {
        return String::new();
    }
    let listed = if all { report.waiting.len() } else { report.waiting.len().min(WAITING_LISTED) };
    let mut rows = vec![Row::heading(&[" ", "REFUSED AND WAITING, IN ORDER", "ASKS FOR", "FIRST ASKED"])];
    for (place, waiting) in (1..).zip(&report.waiting[..listed]) {
        let since = screen::ago(report.time, waiting.since).unwrap_or("-".into());
        let cells = vec![paint(WARN, place), waiting.subject.to_string(), text::count(waiting.cpus, "CPU"), since];
        rows.push(Row { cells, note: String::new() });
    }
    let mut text = screen::table_of_names(&rows, 1, width);
    if listed < report.waiting.len() {
        text += &format!("   and {} more; --all lists them\n", report.waiting.len() - listed);
    }
    text
}
