//! `corepin explain`.

mod facts;

use anyhow::{Result, bail};
use facts::Facts;
use serde::Serialize;

use super::Output;
use super::screen::{self, BOLD, DIM, WARN, paint, wrap};
use crate::engine::model::{CpuSet, Subject};
use crate::engine::report::{ClaimReport, ContainerReport, Item, Report, State, WaitingReport};
use crate::paths::StateDir;
use crate::util::text;

const HISTORY_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The pod; without a namespace, the one in "default"
    #[arg(value_name = "NAMESPACE/POD")]
    pub(super) pod: String,
    #[command(flatten)]
    pub(super) state: StateDir,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    namespace: String,
    pod: String,
    node: String,
    time: u64,
    /// corepin's, as in `status`.
    state: State,
    /// Why corepin stands by, if it does.
    standby: Option<String>,
    containers: Vec<ContainerReport>,
    waiting: Vec<Waiting>,
    claims: Vec<ClaimReport>,
    /// The containers on the node that may use the CPUs that this pod has lent.
    borrowers: Vec<String>,
    /// The containers whose CPUs this pod may use.
    lenders: Vec<String>,
    /// For the whole node.
    reclaimed_cpu_seconds: f64,
    history: Vec<Item>,
}

#[derive(Serialize)]
struct Waiting {
    #[serde(flatten)]
    report: WaitingReport,
    /// How many refused containers are served before it.
    ahead: usize,
}

/// Prints what the report alone says of `name`, which is `NAMESPACE/POD`. It fails if the pod is not in it.
pub(super) fn show(mut report: Report, name: &str, output: &Output) -> Result<()> {
    let (namespace, pod) = name.split_once('/').unwrap_or(("default", name));
    let (namespace, pod) = (text::name(namespace), text::name(pod));
    let known: Vec<String> =
        report.containers.iter().map(|c| format!("{}/{}", c.subject.namespace, c.subject.pod)).collect();
    let is_ours = |subject: &Subject| subject.namespace == namespace && subject.pod == pod;
    let ours = || report.containers.iter().filter(|container| is_ours(&container.subject));
    let (lent, borrowed): (CpuSet, CpuSet) = (ours().map(|c| &c.lent).collect(), ours().map(|c| &c.borrowed).collect());
    let borrowers = names_of(&report, |other| other.borrowed.intersects(&lent));
    let lenders = names_of(&report, |other| other.lent.intersects(&borrowed));
    report.containers.retain(|container| is_ours(&container.subject));
    report.history.retain(|item| item.subject.as_ref().is_some_and(is_ours));
    report.claims.retain(|claim| claim.namespace == namespace && claim.pod == pod);
    let queue = report.waiting.iter().enumerate().map(|(ahead, report)| Waiting { report: report.clone(), ahead });
    let waiting: Vec<Waiting> = queue.filter(|waiting| is_ours(&waiting.report.subject)).collect();
    if report.containers.is_empty() && waiting.is_empty() && report.claims.is_empty() && report.history.is_empty() {
        let elsewhere = known.iter().find(|name| name.ends_with(&format!("/{pod}"))).map(String::as_str);
        let guess =
            elsewhere.or_else(|| text::nearest(&format!("{namespace}/{pod}"), known.iter().map(String::as_str)));
        let remedy =
            guess.map_or("corepin status --all lists those here".to_owned(), |name| format!("did you mean {name}?"));
        bail!("there is no pod {namespace}/{pod} on {}; {remedy}", report.node);
    }
    let standby = why_on_standby(&report);
    let explanation = Explanation {
        namespace,
        pod,
        node: report.node,
        time: report.time,
        state: report.state,
        standby,
        containers: report.containers,
        waiting,
        claims: report.claims,
        borrowers,
        lenders,
        reclaimed_cpu_seconds: report.reclaimed_cpu_seconds,
        history: report.history,
    };
    output.show(&explanation, |pod| draw(pod, screen::width()))
}

fn names_of(report: &Report, wanted: impl Fn(&ContainerReport) -> bool) -> Vec<String> {
    report.containers.iter().filter(|container| wanted(container)).map(|c| c.subject.to_string()).collect()
}

/// kubelet's policy is either static or unknown, and the two have different remedies.
fn why_on_standby(report: &Report) -> Option<String> {
    if !report.is_standby() {
        return None;
    }
    let trouble = |kind: &str| report.troubles.iter().find(|trouble| trouble.kind == kind);
    let cause = trouble("Standby").or_else(|| trouble("KubeletUnknown"));
    Some(cause.map_or("corepin stands by for kubelet".into(), |trouble| trouble.message.clone()))
}

fn draw(pod: &Explanation, width: usize) -> String {
    let mut text =
        wrap("", &format!("{} on {}", paint(BOLD, format!("{}/{}", pod.namespace, pod.pod)), pod.node), width);
    if let Some(why) = &pod.standby {
        text += &format!("\n{}", wrap(&paint(WARN, "! "), why, width));
    }
    for claim in &pod.claims {
        let mut line = format!("It has the claim {claim}.");
        if !claim.unused.is_empty() {
            line += &format!(" No container of it is pinned to {}.", claim.unused);
        }
        text += &format!("\n{}", wrap("", &line, width));
    }
    if pod.containers.is_empty() {
        text += "\nIt has no running container.\n";
    }
    for container in &pod.containers {
        let mut facts = if pod.standby.is_some() { Facts::on_standby(container) } else { Facts::of(container) };
        facts.add_loans(container, pod);
        text += &format!("\n{}", facts.draw(&container.subject.container, width));
    }
    for Waiting { report, ahead } in &pod.waiting {
        let facts = Facts::of_waiting(report, *ahead, pod.time);
        text += &format!("\n{}", facts.draw(&report.subject.container, width));
    }
    text + &history(pod, width)
}

fn history(pod: &Explanation, width: usize) -> String {
    if pod.history.is_empty() {
        return String::new();
    }
    let mut text = format!("\n{}\n", paint(BOLD, "History"));
    let mut last_uid = None;
    for item in &pod.history[pod.history.len().saturating_sub(HISTORY_SHOWN)..] {
        let Some(subject) = &item.subject else { continue };
        let when = screen::ago(pod.time, item.time).map_or("  ".into(), |ago| paint(DIM, format!("  {ago:>8}  ")));
        if last_uid.replace(&subject.uid).is_some_and(|uid| *uid != subject.uid) {
            text += &wrap(&when, "the pod was recreated, with a new UID", width);
        }
        let kind = if item.warning { format!("{}: ", paint(WARN, &item.kind)) } else { String::new() };
        let who = if subject.container.is_empty() { String::new() } else { format!("{}: ", subject.container) };
        let times = if item.count > 1 { format!(" ({} times)", item.count) } else { String::new() };
        text += &wrap(&when, &format!("{kind}{who}{}{times}", item.message), width);
    }
    text
}
