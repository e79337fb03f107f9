//! The pools in `status`, and the homes within the shared one.

use crate::cli::screen::{BOLD, DIM, paint, wrap};
use crate::engine::load::{self, Group};
use crate::engine::model::CpuSet;
use crate::engine::report::Report;
use crate::util::text;

const HOMES_LISTED: usize = 8;

pub fn draw(report: &Report, all: bool, width: usize) -> String {
    let pools = &report.pools;
    let mut reserved = sized(&pools.reserved);
    let reserved_pool = Group::reserved(report);
    if !reserved_pool.members.is_empty() {
        reserved += &format!(", the only ones for {}", residents(&reserved_pool));
    }
    let mut lines = vec![
        ("exclusive", sized(&pools.exclusive)),
        ("shared", sized(&pools.shared)),
        ("reserved", reserved),
        ("grantable", sized(&pools.free)),
    ];
    let homes = load::homes(report);
    let listed = if all { homes.len() } else { homes.len().min(HOMES_LISTED) };
    for home in &homes[..listed] {
        lines.push(("home", format!("{}, of {}", sized(&home.cpus), residents(home))));
    }
    if listed < homes.len() {
        lines.push(("", format!("and {}; --all lists them", text::count(homes.len() - listed, "more home"))));
    }
    lines.iter().map(|(label, line)| wrap(&paint(BOLD, format!("{label:11}")), line, width)).collect()
}

fn sized(cpus: &CpuSet) -> String {
    if cpus.is_empty() {
        return "none".into();
    }
    format!("{cpus} {}", paint(DIM, format!("({})", text::count(cpus.len(), "CPU"))))
}

fn residents(group: &Group) -> String {
    format!("{} requesting {}m", text::count(group.members.len(), "container"), group.requested_millis())
}
