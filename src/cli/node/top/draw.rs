//! The screen of `top`.

use super::load::{ContainerLoad, Load, PoolLoad};
use crate::cli::screen::{self, BAD, BOLD, DIM, GOOD, Row, WARN, paint, wrap};
use crate::engine::report::State;
use crate::util::text::count;

const UNKNOWN: &str = "?";

/// The most rows that each table may have.
pub struct Rows {
    pub homes: usize,
    pub pinned: usize,
    pub shared: usize,
}

pub fn draw(load: &Load, rows: Rows, width: usize) -> String {
    let state = paint(if load.state == State::Active { GOOD } else { WARN }, load.state);
    let title = format!("{} on {}: {state}, over {:.1}s", paint(BOLD, "corepin"), load.node, load.interval_seconds);
    let (pinned, others): (Vec<_>, Vec<_>) = load.containers.iter().partition(|container| container.held_cpus > 0.0);
    let loans = load.loans.as_ref().map(|loans| wrap(&paint(BOLD, "lent  "), loans, width)).unwrap_or_default();
    let sections = [
        wrap("", &title, width) + &warnings(load, width),
        pools(load, rows.homes, width) + &loans,
        pinned_table(&pinned, rows.pinned, width),
        shared_table(&others, load, rows.shared, width),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n") + &legend(load, width)
}

fn warnings(load: &Load, width: usize) -> String {
    let mut text = String::new();
    for pool in load.pools.iter().filter(|pool| pool.starving == Some(true)) {
        let message = format!("The {} pool is starving: its CPUs are full, and containers wait.", pool.name);
        text += &wrap(&paint(BAD, "! "), &message, width);
    }
    if !load.refused.is_empty() {
        let cpus = count(load.refused.iter().map(|refused| refused.cpus).sum(), "exclusive CPU");
        let message = format!("Refused and waiting: {}, for {cpus}.", count(load.refused.len(), "container"));
        text += &wrap(&paint(WARN, "! "), &message, width);
    }
    text
}

fn pools(load: &Load, most_homes: usize, width: usize) -> String {
    if load.pools.is_empty() {
        return String::new();
    }
    let row = |name: String, pool: &PoolLoad| {
        let verdict = match (pool.starving, pool.full) {
            (Some(true), _) => paint(BAD, "starving"),
            (_, Some(true)) => paint(WARN, "full"),
            _ => String::new(),
        };
        let (size, requested) = (pool.cpus.len().to_string(), cpus(Some(pool.requested_cpus)));
        let cells =
            vec![name, size, requested, cpus(pool.used_cpus), percent(pool.busy), percent(pool.waiting), verdict];
        Row { cells, note: String::new() }
    };
    let mut rows = vec![Row::heading(&["POOL", "CPUS", "REQUESTED", "USED", "BUSY", "WAITING", ""])];
    rows.extend(load.pools.iter().map(|pool| row(pool.name.into(), pool)));
    rows.extend(load.homes.iter().take(most_homes).map(|home| row(format!("home {}", home.cpus), home)));
    screen::table_of_names(&rows, 0, width) + &left_out(load.homes.len(), most_homes, "more home")
}

fn pinned_table(containers: &[&ContainerLoad], most: usize, width: usize) -> String {
    let cells = |container: &ContainerLoad| {
        let is_mostly_idle = container.idle_cpus.is_some_and(|idle| idle > container.held_cpus * 0.75);
        let idle = if is_mostly_idle { paint(WARN, cpus(container.idle_cpus)) } else { cpus(container.idle_cpus) };
        // Whole, unless it is a part of a pod-level grant.
        let held = ((container.held_cpus * 100.0).round() / 100.0).to_string();
        [held, cpus(container.used_cpus), idle]
    };
    table(["PINNED", "HELD", "USED", "IDLE"], containers, cells, most, width)
}

fn shared_table(containers: &[&ContainerLoad], load: &Load, most: usize, width: usize) -> String {
    let cells = |container: &ContainerLoad| {
        let pool = if load.state == State::Standby { "kubelet".into() } else { container.pool.to_string() };
        [pool, cpus(Some(container.requested_cpus)), cpus(container.used_cpus)]
    };
    table(["NOT PINNED", "POOL", "REQUEST", "USED"], containers, cells, most, width)
}

/// Each container's name, three `cells`, and then how it waits and is throttled.
fn table(
    titles: [&str; 4],
    containers: &[&ContainerLoad],
    cells: impl Fn(&ContainerLoad) -> [String; 3],
    most: usize,
    width: usize,
) -> String {
    if containers.is_empty() {
        return String::new();
    }
    let mut rows = vec![Row::heading(&[&titles[..], &["WAITING", "THROTTLED"]].concat())];
    for container in containers.iter().take(most) {
        let mut row = vec![container.subject.to_string()];
        row.extend(cells(container));
        row.extend([percent(container.waiting), percent(container.throttled)]);
        rows.push(Row { cells: row, note: container.note.clone() });
    }
    screen::table_of_names(&rows, 0, width) + &left_out(containers.len(), most, "more container")
}

fn left_out(all: usize, most: usize, noun: &str) -> String {
    if all <= most {
        return String::new();
    }
    paint(DIM, format!("and {}; --once --all lists them", count(all - most, noun))) + "\n"
}

/// Says why something is unknown, if it is.
fn legend(load: &Load, width: usize) -> String {
    let is_read = |container: &&ContainerLoad| container.used_cpus.is_some();
    let mut causes = Vec::new();
    if load.pools.iter().any(|pool| pool.busy.is_none()) {
        causes.push("/proc/stat does not have these CPUs (see --proc-root)");
    }
    if !load.containers.iter().all(|container| is_read(&container)) {
        causes.push("a container is new, or its cgroup cannot be read");
    }
    if load.containers.iter().filter(is_read).any(|container| container.waiting.is_none()) {
        causes.push("WAITING needs the kernel's pressure stall information (PSI)");
    }
    if causes.is_empty() {
        return String::new();
    }
    format!("\n{}", wrap(&format!("{UNKNOWN} "), &format!("is unknown: {}", causes.join("; ")), width))
}

fn cpus(amount: Option<f64>) -> String {
    amount.map_or(UNKNOWN.into(), |amount| format!("{amount:.2}"))
}

fn percent(part: Option<f64>) -> String {
    part.map_or(UNKNOWN.into(), |part| format!("{:.0}%", part * 100.0))
}
