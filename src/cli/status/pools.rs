//! The pools in `status`, with the claims and the homes.

use crate::cli::screen::{self, BOLD, DIM, paint, wrap};
use crate::engine::model::CpuSet;
use crate::engine::report::Report;
use crate::engine::report::load::{self, Group};
use crate::util::text;

const HOMES_LISTED: usize = 8;
const CLAIMS_LISTED: usize = 8;
const BORROWERS_LISTED: usize = 3;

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
    lines.extend(loans(report).map(|line| ("lent", line)));
    let listed = if all { report.claims.len() } else { report.claims.len().min(CLAIMS_LISTED) };
    for claim in &report.claims[..listed] {
        lines.push(("claim", format!("{}/{} has {claim}", claim.namespace, claim.pod)));
    }
    if listed < report.claims.len() {
        lines.push(("", format!("and {}; --all lists them", text::count(report.claims.len() - listed, "more claim"))));
    }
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

/// What is lent, to whom, and what that has gained. `None` on a node where nobody lends or has lent.
pub fn loans(report: &Report) -> Option<String> {
    if report.reclaimed_cpu_seconds == 0.0 && report.containers.iter().all(|container| container.lends.is_none()) {
        return None;
    }
    let mut line = sized(&report.pools.lent);
    let borrowers: Vec<String> = load::borrowers(report).map(|borrower| borrower.subject.to_string()).collect();
    if !borrowers.is_empty() {
        line += &format!(", to {}", screen::first_few(&borrowers, BORROWERS_LISTED));
    }
    let reclaimed = screen::duration(report.reclaimed_cpu_seconds as u64);
    Some(format!("{line}; about {reclaimed} of CPU time reclaimed so far"))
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
