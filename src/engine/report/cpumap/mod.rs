//! The CpuMap: what `corepin status` knows of a node, as a cluster-scoped object of the node's name.
//!
//! It is a `Report` without what changes all the time (times, counters, ids).
//! Its keys are public: add to them, never rename them.

mod containers;
#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, BTreeSet};

use containers::{Listed, subject_of};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::model::policy::{Fences, Partitions, SharedLocality};
use crate::engine::model::{CpuSet, Kind, TroubleKind};
use crate::engine::report::{ClaimReport, Item, KubeletReport, MapNode, Method, Pools, Report, State, WaitingReport};
use crate::util::text;

pub const CPUMAPS: &str = "/apis/corepin.nri/v1alpha1/cpumaps";
/// What a trouble says that corepin cannot do.
pub const WRITE_ACTION: &str = "write the CpuMap";
/// These keep the object far below etcd's limit on a node with thousands of containers.
const MAX_SHARED: usize = 512;
const MAX_WAITING: usize = 64;

/// The object's `status`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CpuMap {
    pub state: State,
    pub version: String,
    pub summary: Summary,
    pub troubles: Vec<Warning>,
    pub waiting: Vec<Waiting>,
    /// How many shared containers are left out.
    pub unlisted: usize,
    synchronized: bool,
    runtime: Option<String>,
    kubelet: Option<KubeletReport>,
    enforcement: Method,
    partitions: Partitions,
    fences: Fences,
    #[serde(skip_serializing_if = "Option::is_none")]
    fences_limited_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unguarded_at_boot: Option<String>,
    locality: SharedLocality,
    capabilities: Vec<String>,
    /// `lent` is empty here, and is in `loans`.
    pools: Pools,
    map: Vec<MapNode>,
    pinned: Vec<Listed>,
    shared: Vec<Listed>,
    loans: Loans,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    claims: Vec<ClaimReport>,
    /// About the containers that wait.
    warnings: Vec<Warning>,
}

/// What `kubectl get cpumaps` prints, since a column cannot count.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    /// These three are left out on standby, when only kubelet knows them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_cpus: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclusive_cpus: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub largest_single_node_request: Option<usize>,
    pub waiting_containers: usize,
    pub unpinned_containers: usize,
    pub incomplete_containers: usize,
    /// Their kinds, with commas between.
    pub troubles: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Warning {
    /// `NAMESPACE/POD/CONTAINER`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    pub kind: String,
    pub message: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Waiting {
    /// `NAMESPACE/POD/CONTAINER`.
    pub name: String,
    pub cpus: usize,
}

/// Loans come and go by the second. They are kept apart from `pools`, whose changes are written at once.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Loans {
    lent: CpuSet,
    /// Containers' names, by the CPUs that they borrow.
    borrowers: BTreeMap<String, Vec<String>>,
}

impl CpuMap {
    pub fn of(mut report: Report) -> Self {
        let warnings = warnings(&report);
        // The trouble about writing the CpuMap is left out, since it is over once this write succeeds.
        report.troubles.retain(|trouble| !trouble.message.starts_with(&format!("cannot {WRITE_ACTION}")));
        let summary = Summary::of(&report);
        let (pinned, mut shared): (Vec<_>, Vec<_>) = report.containers.into_iter().partition(|c| c.is_pinned());
        let unlisted = shared.len().saturating_sub(MAX_SHARED);
        shared.truncate(MAX_SHARED);
        let mut loans = Loans { lent: std::mem::take(&mut report.pools.lent), borrowers: BTreeMap::new() };
        for borrower in shared.iter().filter(|container| !container.borrowed.is_empty()) {
            loans.borrowers.entry(borrower.borrowed.to_string()).or_default().push(borrower.subject.to_string());
        }
        let waiting = |waiting: &WaitingReport| Waiting { name: waiting.subject.to_string(), cpus: waiting.cpus };
        Self {
            state: report.state,
            version: report.version,
            summary,
            troubles: report.troubles.iter().map(Warning::of).collect(),
            waiting: report.waiting.iter().take(MAX_WAITING).map(waiting).collect(),
            unlisted,
            synchronized: report.synchronized,
            runtime: report.runtime,
            kubelet: report.kubelet,
            enforcement: report.enforcement,
            partitions: report.partitions,
            fences: report.fences,
            fences_limited_by: report.fences_limited_by,
            unguarded_at_boot: report.unguarded_at_boot,
            locality: report.locality,
            capabilities: report.capabilities,
            pinned: containers::list(pinned, &report.pools.shared),
            shared: containers::list(shared, &report.pools.shared),
            pools: report.pools,
            map: report.map,
            loans,
            claims: report.claims,
            warnings,
        }
    }

    /// Reads an object from the API server. Any node can have written anything there, so all text is made safe.
    pub fn read(mut object: Value) -> serde_json::Result<Self> {
        make_safe(&mut object);
        serde_json::from_value(object.get_mut("status").map(Value::take).unwrap_or_default())
    }

    /// Whether this pod has a claim on the node, or a container that runs or waits there.
    pub fn has_pod(&self, namespace: &str, pod: &str) -> bool {
        let prefix = format!("{namespace}/{pod}/");
        let live = self.pinned.iter().chain(&self.shared).filter_map(containers::name);
        let has_claim = self.claims.iter().any(|claim| claim.namespace == namespace && claim.pod == pod);
        has_claim
            || live
                .chain(self.waiting.iter().map(|waiting| waiting.name.as_str()))
                .any(|name| name.starts_with(&prefix))
    }

    /// What the object does not hold is left empty, and its times are 0.
    pub fn into_report(self, node: &str) -> serde_json::Result<Report> {
        let mut containers = Vec::new();
        for listed in self.pinned.into_iter().chain(self.shared) {
            containers.push(containers::read(listed, &self.pools.shared)?);
        }
        for container in &mut containers {
            let name = container.subject.to_string();
            let loan = self.loans.borrowers.iter().find(|(_, borrowers)| borrowers.contains(&name));
            container.borrowed = loan.and_then(|(cpus, _)| cpus.parse().ok()).unwrap_or_default();
            container.cpus |= &container.borrowed;
            container.lent = &container.exclusive_cpus & &self.loans.lent;
        }
        let waiting =
            |waiting: Waiting| WaitingReport { subject: subject_of(&waiting.name), cpus: waiting.cpus, since: 0 };
        let mut report = Report {
            node: node.to_owned(),
            state: self.state,
            version: self.version,
            largest_single_node_request: self.summary.largest_single_node_request.unwrap_or(0),
            troubles: self.troubles.into_iter().map(Warning::into_item).collect(),
            waiting: self.waiting.into_iter().map(waiting).collect(),
            synchronized: self.synchronized,
            runtime: self.runtime,
            kubelet: self.kubelet,
            enforcement: self.enforcement,
            partitions: self.partitions,
            fences: self.fences,
            fences_limited_by: self.fences_limited_by,
            unguarded_at_boot: self.unguarded_at_boot,
            locality: self.locality,
            capabilities: self.capabilities,
            pools: Pools { lent: self.loans.lent, ..self.pools },
            map: self.map,
            containers,
            claims: self.claims,
            history: self.warnings.into_iter().map(Warning::into_item).collect(),
            ..Report::default()
        };
        report.sort_containers();
        Ok(report)
    }
}

impl Summary {
    fn of(report: &Report) -> Self {
        let kinds: BTreeSet<&str> = report.troubles.iter().map(|trouble| trouble.kind.as_str()).collect();
        let is_known = !report.troubles.iter().any(|trouble| trouble.kind == TroubleKind::Standby.name());
        Self {
            free_cpus: is_known.then_some(report.pools.free.len()),
            exclusive_cpus: is_known.then_some(report.pools.exclusive.len()),
            largest_single_node_request: is_known.then_some(report.largest_single_node_request),
            waiting_containers: report.waiting.len(),
            unpinned_containers: report.unpinned_containers(),
            incomplete_containers: report.incomplete_containers(),
            troubles: Vec::from_iter(kinds).join(","),
        }
    }
}

impl Warning {
    fn of(item: &Item) -> Self {
        let container = item.subject.as_ref().map(ToString::to_string);
        Self { container, kind: item.kind.clone(), message: item.message.clone() }
    }

    fn into_item(self) -> Item {
        let subject = self.container.as_deref().map(subject_of);
        Item { time: 0, kind: self.kind, warning: true, subject, message: self.message, count: 1 }
    }
}

/// The latest lines of history that say why containers wait.
fn warnings(report: &Report) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for waiting in report.waiting.iter().take(MAX_WAITING) {
        for kind in [Kind::Refused(""), Kind::NotRescheduled].map(Kind::name) {
            let is_it = |item: &&Item| item.kind == kind && item.subject.as_ref() == Some(&waiting.subject);
            warnings.extend(report.history.iter().rfind(is_it).map(Warning::of));
        }
    }
    warnings
}

fn make_safe(value: &mut Value) {
    match value {
        // Long enough for any list of CPUs.
        Value::String(raw) => *raw = text::bounded(raw, 32 << 10),
        Value::Array(items) => items.iter_mut().for_each(make_safe),
        Value::Object(fields) => fields.values_mut().for_each(make_safe),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
