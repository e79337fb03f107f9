//! `kubectl corepin status` without a node: a line for each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::cpumaps;
use super::kubectl::Kubectl;
use super::plugin_pods::PluginPod;
use crate::cli::screen::{self, BAD, DIM, GOOD, WARN, paint, wrap};
use crate::engine::report::State;
use crate::engine::report::cpumap::{CpuMap, Summary, Waiting, Warning};
use crate::util::text;

const REMARKS_LISTED: usize = 20;
const LEGEND: &str = "LARGEST: the most CPUs that one more container could get on a single NUMA node
UNPINNED: containers that should be pinned, and run in the shared pool
INCOMPLETE: containers that lack corepin's variables or mounts";

#[derive(Serialize)]
pub struct Overview {
    nodes: Vec<Node>,
}

#[derive(Default, Serialize)]
struct Node {
    node: String,
    state: State,
    /// `None` if the user may not list Nodes.
    cordoned: Option<bool>,
    version: Option<String>,
    summary: Option<Summary>,
    troubles: Vec<Warning>,
    waiting: Vec<Waiting>,
}

impl Node {
    fn of(node: String, cpumap: CpuMap) -> Self {
        let CpuMap { state, version, summary, troubles, waiting, .. } = cpumap;
        Self { node, state, cordoned: None, version: Some(version), summary: Some(summary), troubles, waiting }
    }

    fn unknown(node: String, kind: &str, message: String) -> Self {
        let troubles = vec![Warning { container: None, kind: kind.into(), message }];
        Self { node, state: State::Unknown, troubles, ..Self::default() }
    }

    fn add_trouble(&mut self, kind: &str, message: &str) {
        self.troubles.push(Warning { container: None, kind: kind.into(), message: message.into() });
    }

    fn is_active(&self) -> bool {
        self.state == State::Active
    }

    fn row(&self) -> Vec<String> {
        let figure = |of: fn(&Summary) -> Option<usize>| {
            self.summary.as_ref().and_then(of).map_or("-".into(), |figure| figure.to_string())
        };
        let kinds: BTreeSet<&str> = self.troubles.iter().map(|trouble| trouble.kind.as_str()).collect();
        let cordoned = if self.cordoned == Some(true) { ",cordoned" } else { "" };
        vec![
            self.node.clone(),
            paint(if self.is_active() { GOOD } else { WARN }, format!("{}{cordoned}", self.state)),
            figure(|summary| summary.free_cpus),
            figure(|summary| summary.exclusive_cpus),
            figure(|summary| summary.largest_single_node_request),
            figure(|summary| Some(summary.waiting_containers)),
            figure(|summary| Some(summary.unpinned_containers)),
            figure(|summary| Some(summary.incomplete_containers)),
            if kinds.is_empty() { "-".into() } else { Vec::from_iter(kinds).join(",") },
        ]
    }
}

impl Overview {
    /// `pods` are all of corepin's pods, if the user may list them. They show up a CpuMap that is missing, or whose
    /// writer has died.
    pub fn fetch(kubectl: &Kubectl, pods: Option<&[PluginPod]>) -> Result<Self> {
        let mut nodes = BTreeMap::new();
        cpumaps::for_each(kubectl, |name, cpumap| {
            let node = match cpumap {
                Ok(cpumap) => Node::of(name.clone(), cpumap),
                Err(error) => Node::unknown(name.clone(), "BadCpuMap", text::name(&error.to_string())),
            };
            nodes.insert(name, node);
        })
        .context("cannot show all nodes; name one: kubectl corepin status NODE")?;
        if let Some(pods) = pods {
            compare_with_pods(&mut nodes, pods);
        }
        ensure!(!nodes.is_empty(), "there is no CpuMap; see kubectl get pods -A -l app.kubernetes.io/name=corepin");
        let cordoned = kubectl.names_if_allowed(&["nodes", "--field-selector=spec.unschedulable=true"]);
        for (name, node) in &mut nodes {
            node.cordoned = cordoned.as_ref().map(|cordoned| cordoned.contains(name));
        }
        Ok(Self { nodes: nodes.into_values().collect() })
    }

    /// Keeps the nodes that have these labels.
    pub fn select(&mut self, kubectl: &Kubectl, labels: &str) -> Result<()> {
        let rows = kubectl.rows(&["nodes", &format!("--selector={labels}")], [".metadata.name"])?;
        let selected: BTreeSet<String> = rows.into_iter().flatten().collect();
        self.nodes.retain(|node| selected.contains(&node.node));
        ensure!(!self.nodes.is_empty(), "corepin runs on no node with the labels {}", text::name(labels));
        Ok(())
    }

    pub fn is_healthy(&self) -> bool {
        self.nodes.iter().all(|node| node.is_active() && node.troubles.is_empty())
    }

    pub fn only_node(&self) -> Option<&str> {
        if let [only] = &self.nodes[..] { Some(&only.node) } else { None }
    }

    pub fn draw(&self, width: usize) -> String {
        let heading =
            ["NODE", "STATE", "FREE", "EXCLUSIVE", "LARGEST", "WAITING", "UNPINNED", "INCOMPLETE", "TROUBLES"];
        let mut rows = vec![heading.map(String::from).to_vec()];
        rows.extend(self.nodes.iter().map(Node::row));
        let legend = paint(DIM, LEGEND);
        format!("{}{legend}\n\n{}{}", screen::table(&rows), wrap("", &self.totals(), width), self.remarks(width))
    }

    fn totals(&self) -> String {
        let (mut active, mut free, mut exclusive) = (0, 0usize, 0usize);
        for node in self.nodes.iter().filter(|node| node.is_active()) {
            let Some(summary) = &node.summary else { continue };
            active += 1;
            exclusive = exclusive.saturating_add(summary.exclusive_cpus.unwrap_or(0));
            if node.cordoned != Some(true) {
                free = free.saturating_add(summary.free_cpus.unwrap_or(0));
            }
        }
        let about_cordons = if self.nodes.iter().any(|node| node.cordoned.is_none()) {
            " Whether a node is cordoned is unknown, since you may not list Nodes."
        } else if self.nodes.iter().any(|node| node.cordoned == Some(true)) {
            " The free CPUs of cordoned nodes are not counted."
        } else {
            ""
        };
        format!(
            "Active on {active} of {}, with {} free and {exclusive} exclusive.{about_cordons}",
            text::count(self.nodes.len(), "node"),
            text::count(free, "CPU"),
        )
    }

    fn remarks(&self, width: usize) -> String {
        let mut remarks = Vec::new();
        for Node { node, troubles, waiting, .. } in &self.nodes {
            for Warning { kind, message, .. } in troubles {
                remarks.push(wrap(&paint(BAD, "! "), &format!("{node}: {}: {message}", paint(BAD, kind)), width));
            }
            for Waiting { name, cpus } in waiting {
                let remark = format!("{node}: {name} waits for {}", text::count(*cpus, "CPU"));
                remarks.push(wrap(&paint(WARN, "! "), &remark, width));
            }
        }
        if remarks.len() > REMARKS_LISTED {
            let left_out = remarks.split_off(REMARKS_LISTED).len();
            remarks.push(format!("  and {left_out} more; -o json lists them\n"));
        }
        remarks.concat()
    }
}

fn compare_with_pods(nodes: &mut BTreeMap<String, Node>, pods: &[PluginPod]) {
    let running: BTreeSet<&str> = pods.iter().filter(|pod| pod.is_running).map(|pod| pod.node.as_str()).collect();
    for pod in pods {
        let name = text::name(&pod.node);
        let node = Node { node: name.clone(), state: State::Unknown, ..Node::default() };
        let is_new = !nodes.contains_key(&name);
        let node = nodes.entry(name).or_insert(node);
        if is_new && running.contains(pod.node.as_str()) {
            node.add_trouble(
                "NoCpuMap",
                "its corepin has published no CpuMap; kubectl corepin status NODE asks the pod",
            );
        }
    }
    for node in nodes.values_mut().filter(|node| !running.contains(node.node.as_str())) {
        let message = "no corepin pod is running there; see kubectl get pods -A -l app.kubernetes.io/name=corepin \
                       -o wide, or delete its CpuMap if corepin has left that node";
        node.add_trouble("NoPod", message);
        // A corepin that was killed had no time to say so.
        if node.state != State::Stopped {
            node.state = State::Unknown;
        }
    }
}
