//! `kubectl corepin status` without a node: a line for each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::cpumaps;
use super::kubectl::Kubectl;
use super::plugin_pods::PluginPod;
use crate::cli::screen::{self, BAD, DIM, GOOD, WARN, paint, wrap};
use crate::edge::kube::cpumap::{CpuMap, STOPPED, Summary, Waiting, Warning};
use crate::util::text;

const REMARKS_LISTED: usize = 20;

#[derive(Serialize)]
pub struct Overview {
    nodes: Vec<Node>,
}

#[derive(Default, Serialize)]
struct Node {
    node: String,
    /// As in its CpuMap, or `unknown`.
    state: String,
    version: Option<String>,
    summary: Option<Summary>,
    troubles: Vec<Warning>,
    waiting: Vec<Waiting>,
}

impl Node {
    fn of(node: String, cpumap: CpuMap) -> Self {
        let CpuMap { state, version, summary, troubles, waiting, .. } = cpumap;
        Self { node, state, version: Some(version), summary: Some(summary), troubles, waiting }
    }

    fn unknown(node: String, kind: &str, message: String) -> Self {
        let troubles = vec![Warning { container: None, kind: kind.into(), message }];
        Self { node, state: "unknown".into(), troubles, ..Self::default() }
    }

    fn row(&self) -> Vec<String> {
        let figure = |of: fn(&Summary) -> usize| self.summary.as_ref().map_or("-".into(), |it| of(it).to_string());
        let kinds: Vec<&str> = self.troubles.iter().map(|trouble| trouble.kind.as_str()).collect();
        vec![
            self.node.clone(),
            paint(if self.state == "active" { GOOD } else { WARN }, &self.state),
            figure(|summary| summary.free_cpus),
            figure(|summary| summary.exclusive_cpus),
            figure(|summary| summary.largest_single_node_request),
            figure(|summary| summary.waiting_containers),
            if kinds.is_empty() { "-".into() } else { kinds.join(",") },
        ]
    }
}

impl Overview {
    /// `pods` are all of corepin's running pods, if the user may list them. They show up a CpuMap that is missing, or
    /// whose writer has died.
    pub fn fetch(kubectl: &Kubectl, pods: Option<&[PluginPod]>) -> Result<Self> {
        let with_pod: Option<BTreeSet<&str>> = pods.map(|pods| pods.iter().map(|pod| pod.node.as_str()).collect());
        let mut nodes = BTreeMap::new();
        cpumaps::for_each(kubectl, |name, cpumap| {
            let mut node = match cpumap {
                Ok(cpumap) => Node::of(name.clone(), cpumap),
                Err(error) => Node::unknown(name.clone(), "BadCpuMap", text::name(&error.to_string())),
            };
            if node.state != STOPPED && with_pod.as_ref().is_some_and(|nodes| !nodes.contains(&*name)) {
                let message = "no corepin pod is running there, so its CpuMap may be out of date".into();
                node.troubles.push(Warning { container: None, kind: "NoPod".into(), message });
            }
            nodes.insert(name, node);
        })
        .context("cannot show all nodes; name one: kubectl corepin status NODE")?;
        for name in with_pod.into_iter().flatten() {
            let message = "its corepin has published no CpuMap; kubectl corepin status NODE asks the pod".into();
            nodes.entry(name.to_owned()).or_insert_with(|| Node::unknown(name.to_owned(), "NoCpuMap", message));
        }
        ensure!(!nodes.is_empty(), "there is no CpuMap; see kubectl get pods -A -l app.kubernetes.io/name=corepin");
        Ok(Self { nodes: nodes.into_values().collect() })
    }

    pub fn only_node(&self) -> Option<&str> {
        if let [only] = &self.nodes[..] { Some(&only.node) } else { None }
    }

    pub fn draw(&self, width: usize) -> String {
        let heading = ["NODE", "STATE", "FREE", "EXCLUSIVE", "LARGEST", "WAITING", "TROUBLES"].map(String::from);
        let mut rows = vec![heading.to_vec()];
        rows.extend(self.nodes.iter().map(Node::row));
        let legend = paint(DIM, "LARGEST: the most CPUs that one more container could get on a single NUMA node");
        format!("{}{legend}\n\n{}{}", screen::table(&rows), wrap("", &self.totals(), width), self.remarks(width))
    }

    fn totals(&self) -> String {
        let active: Vec<&Summary> =
            self.nodes.iter().filter(|node| node.state == "active").filter_map(|node| node.summary.as_ref()).collect();
        let sum = |of: fn(&Summary) -> usize| active.iter().map(|summary| of(summary)).fold(0, usize::saturating_add);
        format!(
            "Active on {} of {}, with {} free and {} exclusive.",
            active.len(),
            text::count(self.nodes.len(), "node"),
            text::count(sum(|summary| summary.free_cpus), "CPU"),
            sum(|summary| summary.exclusive_cpus),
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
