//! What `explain` says of one container.

use super::Explanation;
use crate::cli::screen::{self, BAD, BOLD, DIM, GOOD, WARN, paint, wrap};
use crate::engine::model::NodeSet;
use crate::engine::model::WhyShared;
use crate::engine::model::policy::Pool;
use crate::engine::placement::Span;
use crate::engine::report::{ContainerReport, WaitingReport};
use crate::util::text::count;

const NAMES_LISTED: usize = 8;

/// A verdict, and labelled lines below it.
pub struct Facts {
    verdict: String,
    lines: Vec<(&'static str, String)>,
}

impl Facts {
    pub fn of(container: &ContainerReport) -> Self {
        let mut facts = match &container.span {
            Some(span) => Self::of_pinned(container, span),
            None => Self::of_shared(container),
        };
        facts.add_common(container);
        facts
    }

    /// kubelet decides then, and may have pinned it. The ledger can only say what corepin would do.
    pub fn on_standby(container: &ContainerReport) -> Self {
        let on_cpus = if container.cpus.is_empty() { String::new() } else { format!(", on CPUs {}", container.cpus) };
        let mut facts = Self::new(format!("{}{on_cpus}", paint(WARN, "left to kubelet")));
        if container.reasons == [WhyShared::Standby.to_string()] {
            facts.add("later", "corepin pins it when it takes over, and keeps any exclusive CPUs that kubelet gave it");
        } else {
            facts.add("later", format!("corepin will not pin it: {}", container.reasons.join("; ")));
            facts.add_if("to pin it", &container.remedy);
        }
        facts.add_common(container);
        facts
    }

    /// `ahead` is the number of containers before it in the queue.
    pub fn of_waiting(waiting: &WaitingReport, ahead: usize, now: u64) -> Self {
        let cpus = count(waiting.cpus, "exclusive CPU");
        let mut facts = Self::new(format!("{}, and waiting for {cpus}", paint(BAD, "refused")));
        facts.add_if("first asked", &screen::ago(now, waiting.since));
        match ahead {
            0 => facts.add("its turn", "it is first in line, and starts when enough CPUs come free"),
            _ => facts.add("its turn", format!("after {} that asked earlier", count(ahead, "container"))),
        }
        facts
    }

    pub fn add_loans(&mut self, container: &ContainerReport, pod: &Explanation) {
        let (lent, borrowed) = (&container.lent, &container.borrowed);
        if let Some(mode) = &container.lends {
            let now = if lent.is_empty() {
                "nothing is lent now, which takes a whole idle core and a BestEffort container to borrow it".into()
            } else {
                format!("CPUs {lent} are lent to {}", screen::first_few(&pod.borrowers, NAMES_LISTED))
            };
            self.add("lend", format!("{mode}; {now}"));
        }
        if !borrowed.is_empty() {
            self.add("borrows", format!("CPUs {borrowed}, from {}", screen::first_few(&pod.lenders, NAMES_LISTED)));
        }
        if container.lends.is_some() || !borrowed.is_empty() {
            let time = screen::duration(pod.reclaimed_cpu_seconds as u64);
            self.add("reclaimed", format!("about {time} of CPU time so far, by all loans on the node"));
        }
    }

    pub fn draw(&self, container: &str, width: usize) -> String {
        let mut text = wrap("", &format!("{}: {}", paint(BOLD, container), self.verdict), width);
        for (label, line) in &self.lines {
            text += &wrap(&paint(DIM, format!("  {label:12}")), line, width);
        }
        text
    }

    fn new(verdict: String) -> Self {
        Self { verdict, lines: Vec::new() }
    }

    fn add(&mut self, label: &'static str, line: impl Into<String>) {
        self.lines.push((label, line.into()));
    }

    fn add_if(&mut self, label: &'static str, line: &Option<String>) {
        if let Some(line) = line {
            self.add(label, line);
        }
    }

    fn of_pinned(container: &ContainerReport, span: &Span) -> Self {
        let grant = &container.exclusive_cpus;
        let is_mixed = container.pool == Pool::Mixed;
        let mut facts = Self::new(if is_mixed {
            let shared = &container.cpus - grant;
            format!("{}, on exclusive CPUs {grant} and shared CPUs {shared}", paint(GOOD, "mixed"))
        } else {
            format!("{}, on CPUs {grant}", paint(GOOD, "pinned"))
        });
        let request = container.request_millis;
        if is_mixed {
            facts.add("why", format!("it has pool: mixed, so the whole CPUs of its {request}m are exclusive"));
        } else if request == grant.len() as u64 * 1000 {
            let request = count(grant.len(), "whole CPU");
            facts.add("why", format!("it requests {request}, and its pod is Guaranteed or opted in"));
        } else {
            facts.add("why", "it or its pod requests whole CPUs, and the pod is Guaranteed or opted in");
        }
        facts.add("these CPUs", container.reasons.join("; "));
        facts.add("spans", describe_span(span));
        let kept = "kept, as configured or because it runs in a sandbox";
        facts.add("quota", if container.quota_removed { "removed" } else { kept });
        facts.add_if("grow-to", &container.grow_to.map(|size| describe_growth(container, size)));
        facts.add_if("degraded", &container.degraded);
        facts
    }

    fn of_shared(container: &ContainerReport) -> Self {
        let pool = if container.pool == Pool::Reserved { "in the reserved pool" } else { "shared" };
        let mut facts = Self::new(format!("{}, on CPUs {}", paint(WARN, pool), container.cpus));
        facts.add("why", container.reasons.join("; "));
        if let Some(home) = &container.home {
            let caches = if home.caches == 0 { String::new() } else { format!(", in {}", count(home.caches, "cache")) };
            let nodes = describe_nodes(&home.nodes);
            facts.add("home", format!("shared.locality keeps it on shared CPUs of {nodes}{caches}"));
        }
        facts.add_if("to pin it", &container.remedy);
        facts
    }

    fn add_common(&mut self, container: &ContainerReport) {
        self.add_if("memory", &container.mems.as_ref().map(|mems| format!("bound to NUMA node {mems}")));
        if container.cpu_files {
            self.add("cpu-files", "it asked for /run/corepin, which lists its CPUs as they change");
        }
        for why in &container.ignored_annotations {
            self.add("ignored", why);
        }
        self.add_if("environment", &container.stale_environment);
        if let Some(periods) = container.throttled_periods {
            self.add("throttled", format!("in {}", count(periods as usize, "CFS period")));
        }
        if let Some(periods) = container.pod_throttled_periods.filter(|periods| *periods > 0) {
            self.add("pod", format!("throttled by its own quota in {}", count(periods as usize, "CFS period")));
        }
        if container.restarts > 0 {
            self.add("restarts", container.restarts.to_string());
        }
    }
}

fn describe_nodes(nodes: &NodeSet) -> String {
    if nodes.is_empty() { "no NUMA node".into() } else { format!("NUMA node {nodes}") }
}

fn describe_span(span: &Span) -> String {
    let least = |has: usize, fewest: usize| {
        if has <= fewest { "the fewest possible".into() } else { format!("{fewest} would do") }
    };
    let (on_nodes, in_caches) = (least(span.node_count, span.fewest_nodes), least(span.caches, span.fewest_caches));
    let cores = if span.split_cores == 0 {
        "whole cores".into()
    } else {
        format!("part of {}", count(span.split_cores, "core"))
    };
    format!("{} ({on_nodes}), {} ({in_caches}), {cores}", describe_nodes(&span.nodes), count(span.caches, "cache"))
}

fn describe_growth(container: &ContainerReport, size: usize) -> String {
    let (goal, room) = (count(size, "CPU"), &container.growth_cpus);
    if container.exclusive_cpus.len() >= size {
        format!("{goal}, which it has")
    } else if room.is_empty() {
        format!("{goal}, but too few CPUs are free for that")
    } else {
        format!("{goal}; it would grow onto CPUs {room}, which other pods take last")
    }
}
