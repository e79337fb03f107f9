//! `corepin explain`.

use anyhow::{Result, bail};
use serde::Serialize;

use super::screen::{self, BOLD, DIM, GOOD, WARN, paint, wrap};
use super::{Output, status};
use crate::daemon::StateDir;
use crate::engine::model::Subject;
use crate::engine::report::{ContainerReport, Item, Report};
use crate::util::text::{self, count};

const HISTORY_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The pod; without a namespace, the one in "default"
    #[arg(value_name = "NAMESPACE/POD")]
    pub(super) pod: String,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Serialize)]
struct Explanation {
    namespace: String,
    pod: String,
    node: String,
    time: u64,
    containers: Vec<ContainerReport>,
    history: Vec<Item>,
}

pub fn run(args: &Args) -> Result<()> {
    show(status::fetch(&args.state)?, &args.pod, &args.output)
}

/// Prints what the report alone says of `name`, which is `NAMESPACE/POD`. It fails if the pod is not in it.
pub(super) fn show(mut report: Report, name: &str, output: &Output) -> Result<()> {
    let (namespace, pod) = name.split_once('/').unwrap_or(("default", name));
    let (namespace, pod) = (text::name(namespace), text::name(pod));
    let known: Vec<String> =
        report.containers.iter().map(|c| format!("{}/{}", c.subject.namespace, c.subject.pod)).collect();
    let is_ours = |subject: &Subject| subject.namespace == namespace && subject.pod == pod;
    report.containers.retain(|container| is_ours(&container.subject));
    report.history.retain(|item| item.subject.as_ref().is_some_and(is_ours));
    if report.containers.is_empty() && report.history.is_empty() {
        let elsewhere = known.iter().find(|name| name.ends_with(&format!("/{pod}"))).map(String::as_str);
        let guess =
            elsewhere.or_else(|| text::nearest(&format!("{namespace}/{pod}"), known.iter().map(String::as_str)));
        let remedy =
            guess.map_or("corepin status --all lists those here".to_owned(), |name| format!("did you mean {name}?"));
        bail!("there is no pod {namespace}/{pod} on {}; {remedy}", report.node);
    }
    let (node, time, containers, history) = (report.node, report.time, report.containers, report.history);
    output.show(&Explanation { namespace, pod, node, time, containers, history }, |pod| draw(pod, screen::width()))
}

fn draw(pod: &Explanation, width: usize) -> String {
    let mut text =
        wrap("", &format!("{} on {}", paint(BOLD, format!("{}/{}", pod.namespace, pod.pod)), pod.node), width);
    if pod.containers.is_empty() {
        text += "\nIt has no running container.\n";
    }
    for container in &pod.containers {
        text += &format!("\n{}", describe(container, width));
    }
    if !pod.history.is_empty() {
        text += &format!("\n{}\n", paint(BOLD, "History"));
    }
    let mut last_uid = None;
    for item in &pod.history[pod.history.len().saturating_sub(HISTORY_SHOWN)..] {
        let Some(subject) = &item.subject else { continue };
        let when = paint(DIM, format!("  {:>8}  ", screen::ago(pod.time, item.time)));
        if last_uid.replace(&subject.uid).is_some_and(|uid| *uid != subject.uid) {
            text += &wrap(&when, "the pod was recreated, with a new UID", width);
        }
        let kind = if item.warning { format!("{}: ", paint(WARN, &item.kind)) } else { String::new() };
        let times = if item.count > 1 { format!(" ({} times)", item.count) } else { String::new() };
        text += &wrap(&when, &format!("{kind}{}: {}{times}", subject.container, item.message), width);
    }
    text
}

fn describe(container: &ContainerReport, width: usize) -> String {
    let mut lines: Vec<(&str, String)> = Vec::new();
    let verdict = match &container.span {
        Some(span) => {
            let request = count(usize::try_from(container.request_millis / 1000).unwrap_or(0), "whole CPU");
            if container.request_millis == container.cpus.len() as u64 * 1000 {
                lines.push(("why", format!("it requests {request}, and its pod is Guaranteed or opted in")));
            } else {
                lines.push(("why", "it or its pod requests whole CPUs, and the pod is Guaranteed or opted in".into()));
            }
            lines.push(("these CPUs", container.reasons.join("; ")));
            let least = |has: usize, fewest: usize| {
                if has <= fewest { "the fewest possible".into() } else { format!("{fewest} would do") }
            };
            let nodes = if span.nodes.is_empty() { "no NUMA node".into() } else { format!("NUMA node {}", span.nodes) };
            let cores = if span.split_cores == 0 {
                "whole cores".into()
            } else {
                format!("part of {}", count(span.split_cores, "core"))
            };
            let (on_nodes, in_caches) =
                (least(span.node_count, span.fewest_nodes), least(span.caches, span.fewest_caches));
            lines.push((
                "spans",
                format!("{nodes} ({on_nodes}), {} ({in_caches}), {cores}", count(span.caches, "cache")),
            ));
            lines.push((
                "quota",
                if container.quota_removed { "removed" } else { "kept, as configured or because it runs in a sandbox" }
                    .into(),
            ));
            paint(GOOD, "pinned")
        }
        None => {
            lines.push(("why", container.reasons.join("; ")));
            paint(WARN, "shared")
        }
    };
    lines.extend(container.mems.as_ref().map(|mems| ("memory", format!("bound to NUMA node {mems}"))));
    lines.extend(container.degraded.clone().filter(|_| container.is_pinned()).map(|why| ("degraded", why)));
    lines.extend(container.stale_environment.clone().map(|why| ("environment", why)));
    lines.extend(container.remedy.clone().map(|remedy| ("to pin it", remedy)));
    lines.extend(
        container
            .throttled_periods
            .map(|periods| ("throttled", format!("in {}", count(periods as usize, "CFS period")))),
    );
    if let Some(periods) = container.pod_throttled_periods.filter(|periods| *periods > 0) {
        lines.push(("pod", format!("throttled by its own quota in {}", count(periods as usize, "CFS period"))));
    }
    lines.extend((container.restarts > 0).then(|| ("restarts", container.restarts.to_string())));
    let heading = wrap(
        "",
        &format!("{}: {verdict}, on CPUs {}", paint(BOLD, &container.subject.container), container.cpus),
        width,
    );
    lines.iter().fold(heading, |text, (label, line)| text + &wrap(&paint(DIM, format!("  {label:12}")), line, width))
}
