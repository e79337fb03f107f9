//! Removes what corepin wrote to the API server. This runs with the user's rights, so it also finds what a feature
//! left that has since been turned off, and what belongs to a node that is down.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;

use super::Release;
use super::daemonset::DaemonSet;
use crate::cli::fleet::kubectl::{Kubectl, scope};
use crate::engine::report::NODE_CONDITION;

pub const CPUMAP_CRD: &str = "cpumaps.corepin.nri";
const TOPOLOGY_CRD: &str = "noderesourcetopologies.topology.node.k8s.io";
/// So many names fit on any command line.
const BATCH: usize = 200;

pub fn has_crd(kubectl: &Kubectl, name: &str) -> Result<bool> {
    Ok(!kubectl.text(&["get", "customresourcedefinition", name, "--ignore-not-found", "--output=name"])?.is_empty())
}

/// The nodes for which corepin has written an object of this CRD.
pub fn published(kubectl: &Kubectl, crd: &str) -> Result<Vec<String>> {
    if !has_crd(kubectl, crd)? {
        return Ok(Vec::new());
    }
    let rows = kubectl.rows(&[crd, "--selector=app.kubernetes.io/managed-by=corepin"], [".metadata.name"])?;
    Ok(rows.into_iter().map(|[name]| name).collect())
}

pub fn remove(kubectl: &Kubectl, release: &Release, its_nodes: &BTreeSet<&str>) -> Result<()> {
    let is_ours = |node: &str| release.is_last || its_nodes.contains(node);
    let in_batches = |before: [&str; 2], names: Vec<&str>, after: &[&str]| {
        names.chunks(BATCH).try_for_each(|names| kubectl.text(&[&before, names, after].concat()).map(drop))
    };
    for crd in [CPUMAP_CRD, TOPOLOGY_CRD] {
        let names = published(kubectl, crd)?;
        let ours = names.iter().map(String::as_str).filter(|name| is_ours(name)).collect();
        in_batches(["delete", crd], ours, &["--ignore-not-found", "--wait=false"])?;
    }

    let mut nodes =
        kubectl.rows(&["nodes"], [".metadata.name", ".status.conditions[*].type", ".spec.taints[*].key"])?;
    nodes.retain(|[name, ..]| is_ours(name));
    let has = |list: &str, word: &str| list.split(' ').any(|other| other == word);
    let with_condition = nodes.iter().filter(|[_, conditions, _]| has(conditions, NODE_CONDITION));
    let patch = json!({ "status": { "conditions": [{ "type": NODE_CONDITION, "$patch": "delete" }] } });
    let flags = ["--subresource=status", &format!("--patch={patch}")];
    in_batches(["patch", "nodes"], with_condition.map(|[name, ..]| name.as_str()).collect(), &flags)?;
    // Nobody would be left to remove it.
    for key in release.daemonsets.iter().filter_map(DaemonSet::startup_taint).collect::<BTreeSet<_>>() {
        let tainted = nodes.iter().filter(|[_, _, taints]| has(taints, key));
        in_batches(["taint", "nodes"], tainted.map(|[name, ..]| name.as_str()).collect(), &[&format!("{key}-")])?;
    }
    Ok(())
}

/// For a release that was applied without Helm: deletes the chart's objects by their labels.
pub fn remove_manifest(kubectl: &Kubectl, release: &Release) -> Result<()> {
    const KINDS: [&str; 11] = [
        "daemonsets.apps",
        "configmaps",
        "serviceaccounts",
        "podmonitors.monitoring.coreos.com",
        "prometheusrules.monitoring.coreos.com",
        "rolebindings.rbac.authorization.k8s.io",
        "roles.rbac.authorization.k8s.io",
        "clusterrolebindings.rbac.authorization.k8s.io",
        "clusterroles.rbac.authorization.k8s.io",
        "validatingadmissionpolicybindings.admissionregistration.k8s.io",
        "validatingadmissionpolicies.admissionregistration.k8s.io",
    ];
    let served = kubectl.text(&["api-resources", "--output=name"])?;
    let kinds: Vec<&str> = KINDS.into_iter().filter(|kind| served.lines().any(|line| line == *kind)).collect();
    let selector = format!("--selector=app.kubernetes.io/name=corepin,app.kubernetes.io/instance={}", release.name);
    kubectl.text(&["delete", &kinds.join(","), &scope(Some(&release.namespace)), &selector]).map(drop)
}
