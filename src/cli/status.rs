//! `corepin status`.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;

use super::screen::{self, BAD, BOLD, DIM, GOOD, WARN, paint, shorten, wrap};
use super::{Format, Output, map};
use crate::daemon::StateDir;
use crate::edge::cgroup::CgroupFs;
use crate::engine::model::CgroupPath;
use crate::engine::report::{ContainerReport, KubeletReport, KubeletSource, Report};
use crate::util::text;

const SHARED_LISTED: usize = 12;
const WARNINGS_LISTED: usize = 5;
/// A warning is news for this long.
const RECENT_SECONDS: u64 = 600;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    pub(super) output: Output,
    /// Follow changes; with -o json, print one line for each
    #[arg(short, long)]
    pub(super) watch: bool,
    /// List every shared container
    #[arg(short, long)]
    pub(super) all: bool,
}

/// The report, with what only the cgroups know.
pub fn fetch(state: &StateDir) -> Result<Report> {
    let mut report = super::fetch_report(state)?;
    let cgroups = CgroupFs::new(&report.cgroup_root);
    for container in &mut report.containers {
        let throttled = |cgroup: &Option<String>| cgroups.throttled_periods(&CgroupPath::parse(cgroup.as_deref()?)?);
        container.throttled_periods = throttled(&container.cgroup);
        container.pod_throttled_periods = throttled(&container.pod_cgroup);
    }
    Ok(report)
}

pub fn run(args: &Args) -> Result<()> {
    show(args, Duration::from_millis(500), || fetch(&args.state))
}

/// Prints the report that `fetch` gives. With `--watch`, it asks again after each `interval`.
pub(super) fn show(args: &Args, interval: Duration, fetch: impl Fn() -> Result<Report>) -> Result<()> {
    let first = fetch()?;
    if !args.watch {
        return args.output.show(&first, |report| draw(report, args.all, screen::width()));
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
                Some(text) if redraws => redraw(&text)?,
                Some(text) => super::print(&(text + "\n"))?,
                None => super::note(&essence),
            }
            shown = essence;
        }
        std::thread::sleep(interval);
        latest = fetch();
    }
}

fn redraw(text: &str) -> Result<()> {
    let height = terminal_size::terminal_size().map_or(usize::MAX, |(_, height)| usize::from(height.0));
    // Past anstream, which would strip it under NO_COLOR.
    std::io::Write::write_all(&mut std::io::stdout(), b"\x1b[H\x1b[2J")?;
    super::print(&text.split_inclusive('\n').take(height.saturating_sub(1)).collect::<String>())
}

/// The whole screen, from the report alone. `all` lists every shared container.
pub(super) fn draw(report: &Report, all: bool, width: usize) -> String {
    let state = paint(if report.state == "active" { GOOD } else { WARN }, &report.state);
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
    for section in
        [troubles(report, width), map::draw(report, width), pools(report, width), containers(report, all, width)]
    {
        if !section.is_empty() {
            text += &format!("\n{section}");
        }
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

pub fn troubles(report: &Report, width: usize) -> String {
    let mut text = String::new();
    let mut line = |style, kind: &str, message: String| {
        text += &wrap(&paint(style, "! "), &format!("{}: {message}", paint(style, kind)), width)
    };
    for trouble in &report.troubles {
        line(BAD, &trouble.kind, trouble.message.clone());
    }
    for container in &report.containers {
        container.degraded.iter().for_each(|why| line(WARN, "Degraded", format!("{}: {why}", container.subject)));
    }
    let recent = report
        .history
        .iter()
        .rev()
        .filter(|item| item.warning && report.time.saturating_sub(item.time) < RECENT_SECONDS);
    let news =
        recent.filter(|item| item.kind != "Degraded" && (item.subject.is_some() || item.kind == "StateSetAside"));
    for item in news.take(WARNINGS_LISTED) {
        let who = item.subject.as_ref().map(|subject| format!("{subject}: ")).unwrap_or_default();
        let times = if item.count > 1 { format!(", {} times", item.count) } else { String::new() };
        line(WARN, &item.kind, format!("{who}{} ({}{times})", item.message, screen::ago(report.time, item.time)));
    }
    text
}

pub fn pools(report: &Report, width: usize) -> String {
    let pools = &report.pools;
    let named = [
        ("exclusive", &pools.exclusive),
        ("shared", &pools.shared),
        ("reserved", &pools.reserved),
        ("grantable", &pools.free),
    ];
    let line = |(name, cpus): (&str, &crate::engine::model::CpuSet)| {
        let size = paint(DIM, format!("({})", text::count(cpus.len(), "CPU")));
        let list = if cpus.is_empty() { "none".into() } else { format!("{cpus} {size}") };
        wrap(&paint(BOLD, format!("{name:11}")), &list, width)
    };
    named.into_iter().map(line).collect()
}

/// The smallest unit that a grant fills no more of than it must.
fn alignment(container: &ContainerReport) -> String {
    match &container.span {
        None => "-".into(),
        Some(span) if span.node_count > span.fewest_nodes => paint(WARN, "split"),
        Some(span) if span.caches > span.fewest_caches => "node".into(),
        Some(_) => "cache".into(),
    }
}

pub fn containers(report: &Report, all: bool, width: usize) -> String {
    if report.containers.is_empty() {
        return "No containers.\n".into();
    }
    let pinned = report.containers.iter().filter(|container| container.is_pinned()).count();
    let listed = if all { report.containers.len() } else { report.containers.len().min(pinned + SHARED_LISTED) };
    let cpus_width = 14 + width.saturating_sub(80) / 2;
    let mut rows = vec![
        [" ", "NAMESPACE/POD/CONTAINER", "POOL", "CPUS", "NODES", "ALIGN", "THR", "RST"].map(String::from).to_vec(),
    ];
    rows.extend(report.containers[..listed].iter().enumerate().map(|(position, container)| {
        let nodes = container.span.as_ref().and_then(|span| span.nodes.clone().non_empty());
        vec![
            if container.is_pinned() { map::key(position) } else { paint(DIM, ".") },
            container.subject.to_string(),
            if container.is_pinned() { "pinned" } else { "shared" }.into(),
            if report.state == "standby" { "-".into() } else { shorten(&container.cpus.to_string(), cpus_width) },
            nodes.map_or("-".into(), |nodes| shorten(&nodes.to_string(), 7)),
            alignment(container),
            container.throttled_periods.max(container.pod_throttled_periods).map_or("-".into(), |periods| {
                if periods < 10_000 { periods.to_string() } else { format!("{}k", periods / 1000) }
            }),
            container.restarts.to_string(),
        ]
    }));
    let column = |index: usize| rows.iter().map(|row| screen::length(&row[index])).max().unwrap_or(0) + 2;
    let name_width = width.saturating_sub((0..8).filter(|index| *index != 1).map(column).sum()).max(12);
    rows.iter_mut().for_each(|row| row[1] = shorten(&row[1], name_width));
    let mut text = screen::table(&rows);
    if listed < report.containers.len() {
        text += &format!(
            "   and {}; --all lists them\n",
            text::count(report.containers.len() - listed, "more shared container")
        );
    }
    text + &paint(DIM, "   THR: CFS periods in which it or its pod was throttled   RST: restarts") + "\n"
}
