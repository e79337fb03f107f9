//! `corepin status`.

pub mod containers;
pub mod pools;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;

use super::map::{self, Keys};
use super::screen::{self, BAD, BOLD, DIM, GOOD, WARN, paint, wrap};
use super::{Format, Output};
use crate::engine::report::{Item, KubeletReport, KubeletSource, Report, State};
use crate::paths::StateDir;

const WARNINGS_LISTED: usize = 5;
/// A warning is news for this long.
const RECENT_SECONDS: u64 = 600;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub(super) state: StateDir,
    #[command(flatten)]
    pub(super) output: Output,
    /// Follow changes; with -o json, print one line for each
    #[arg(short, long)]
    pub(super) watch: bool,
    /// List every shared container, home and waiting container
    #[arg(short, long)]
    pub(super) all: bool,
}

impl Args {
    /// A program that asks for JSON reads the state from it, so for that program every answer is a success.
    pub(super) fn succeeds(&self, is_healthy: bool) -> bool {
        is_healthy || self.output.output == Format::Json
    }
}

/// Prints the report that `fetch` gives. With `--watch`, it asks again after each `interval`.
pub(super) fn show(args: &Args, interval: Duration, fetch: impl Fn() -> Result<Report>) -> Result<bool> {
    let first = fetch()?;
    if !args.watch {
        args.output.show(&first, |report| draw(report, args.all, screen::width()))?;
        return Ok(args.succeeds(first.is_healthy()));
    }
    let redraws = std::io::stdout().is_terminal() && args.output.output == Format::Text;
    let (mut latest, mut shown) = (Ok(first), String::new());
    loop {
        // The clock alone is no change, but a terminal shows it running.
        let (essence, text) = match &mut latest {
            Ok(report) => {
                let text = match args.output.output {
                    Format::Json => serde_json::to_string(report)?,
                    Format::Text => draw(report, args.all, screen::width()),
                };
                report.time = 0;
                (if redraws { text.clone() } else { serde_json::to_string(report)? }, Some(text))
            }
            Err(error) => (format!("{error:#}"), None),
        };
        if essence != shown {
            match text {
                Some(text) if redraws => screen::redraw(&text)?,
                Some(text) => super::print_update(&(text + "\n"))?,
                None => super::note(&essence),
            }
            shown = essence;
        }
        std::thread::sleep(interval);
        latest = fetch();
    }
}

/// The whole screen, from the report alone. `all` lists every shared container.
pub(super) fn draw(report: &Report, all: bool, width: usize) -> String {
    let state = paint(if report.state == State::Active { GOOD } else { WARN }, report.state);
    let mut text =
        wrap("", &format!("{} {} on {}: {state}", paint(BOLD, "corepin"), report.version, report.node), width);
    let capabilities = if report.capabilities.is_empty() { "none".into() } else { report.capabilities.join(" ") };
    let facts = [
        report.runtime.clone().unwrap_or("no runtime".into()),
        format!("enforcement {}", report.enforcement),
        format!("partitions {}", report.partitions),
        format!("capabilities {capabilities}"),
    ];
    text += &screen::flow("", facts.map(|fact| paint(DIM, fact)), ", ", width);
    if let Some(kubelet) = &report.kubelet {
        let facts = [format!("kubelet's policy {}", kubelet_policy(kubelet)), kubelet_reservation(kubelet)];
        text += &screen::flow("", facts.map(|fact| paint(DIM, fact)), ", ", width);
    }
    let mut guards = vec![format!("fences {}", report.fences)];
    if let Some(why) = &report.fences_limited_by {
        guards[0] += &format!(" ({why})");
    }
    guards.extend(report.unguarded_at_boot.iter().map(|why| format!("a reboot can start pods unpinned ({why})")));
    text += &wrap("", &paint(DIM, guards.join(", ")), width);
    let keys = Keys::new([report]);
    let mut sections = vec![troubles(report, width)];
    // On standby the pools are not in force.
    if !report.is_standby() {
        sections.extend([map::draw(report, &keys, width), pools::draw(report, all, width)]);
    }
    sections.extend([containers::waiting(report, all, width), containers::running(report, &keys, all, width)]);
    for section in sections.iter().filter(|section| !section.is_empty()) {
        text += &format!("\n{section}");
    }
    text
}

pub fn kubelet_policy(kubelet: &KubeletReport) -> String {
    match (&kubelet.policy, kubelet.policy_source) {
        (Some(policy), Some(source)) => format!("is {policy} ({})", source_name(source)),
        _ => "is unknown".into(),
    }
}

pub fn kubelet_reservation(kubelet: &KubeletReport) -> String {
    let (Some(millis), Some(source)) = (kubelet.reserved_millis, kubelet.reserved_source) else {
        return "its reservation is unknown".into();
    };
    let amount = match &kubelet.reserved_cpus {
        Some(cpus) => format!("CPUs {cpus}"),
        None if millis == 0 => "no CPU".into(),
        None => format!("{millis}m"),
    };
    format!("it reserves {amount} ({})", source_name(source))
}

fn source_name(source: KubeletSource) -> &'static str {
    match source {
        KubeletSource::Configz => "from /configz",
        KubeletSource::StateFile => "from cpu_manager_state",
        KubeletSource::Node => "from the Node",
        KubeletSource::NodeAndFiles => "from the Node and its files",
        KubeletSource::Files => "from its files",
        KubeletSource::LastKnown => "last known",
    }
}

fn troubles(report: &Report, width: usize) -> String {
    let mut text = String::new();
    let mut line = |style, kind: &str, message: String| {
        text += &wrap(&paint(style, "! "), &format!("{}: {message}", paint(style, kind)), width)
    };
    for trouble in &report.troubles {
        line(BAD, &trouble.kind, trouble.message.clone());
    }
    for container in &report.containers {
        if let Some(why) = &container.degraded {
            line(WARN, "Degraded", format!("{}: {why}", container.subject));
        }
    }
    let incomplete = report.containers.iter().filter(|container| container.is_incomplete());
    let incomplete: Vec<String> = incomplete.map(|container| container.subject.to_string()).collect();
    if !incomplete.is_empty() {
        let names = crate::util::text::bounded(&incomplete.join(", "), 1000);
        line(WARN, "Incomplete", format!("these lack corepin's variables or mounts until they restart: {names}"));
    }
    for item in report.history.iter().rev().filter(|item| is_news(item, report.time)).take(WARNINGS_LISTED) {
        let who = item.subject.as_ref().map(|subject| format!("{subject}: ")).unwrap_or_default();
        let mut when: Vec<String> = screen::ago(report.time, item.time).into_iter().collect();
        if item.count > 1 {
            when.push(format!("{} times", item.count));
        }
        let when = if when.is_empty() { String::new() } else { format!(" ({})", when.join(", ")) };
        line(WARN, &item.kind, format!("{who}{}{when}", item.message));
    }
    text
}

/// Whether a line of history is a recent warning that the troubles and the degraded containers do not already show.
fn is_news(item: &Item, now: u64) -> bool {
    // A CpuMap has no times, and holds only the latest warnings.
    let is_recent = item.time == 0 || now.saturating_sub(item.time) < RECENT_SECONDS;
    let is_shown_above = item.kind == "Degraded" || (item.subject.is_none() && item.kind != "StateSetAside");
    item.warning && is_recent && !is_shown_above
}
