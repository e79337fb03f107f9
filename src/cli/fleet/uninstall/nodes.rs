//! Which nodes a release has run on, and which of them are clean.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::daemonset::CLEANER;
use super::{Release, objects};
use crate::cli::fleet::kubectl::{Kubectl, scope};
use crate::cli::fleet::plugin_pods::SELECTOR;
use crate::util::text;

const READY: &str = r#".status.conditions[?(@.type=="Ready")].status"#;

/// For each node, why it is not clean, or `None` if it is.
pub struct Progress(BTreeMap<String, Option<String>>);

struct Pod {
    name: String,
    node: String,
    has_cleaned: bool,
}

fn pods(kubectl: &Kubectl, release: &Release) -> Result<Vec<Pod>> {
    let exit_code = format!(r#".status.initContainerStatuses[?(@.name=="{CLEANER}")].state.terminated.exitCode"#);
    let paths = [".metadata.ownerReferences[0].name", ".metadata.name", ".spec.nodeName", &exit_code];
    let rows = kubectl.rows(&["pods", &scope(Some(&release.namespace)), SELECTOR], paths)?;
    let ours = rows.into_iter().filter(|[owner, _, node, _]| {
        !node.is_empty() && release.daemonsets.iter().any(|daemonset| daemonset.name() == owner)
    });
    Ok(ours.map(|[_, name, node, exit_code]| Pod { name, node, has_cleaned: exit_code == "0" }).collect())
}

impl Progress {
    pub fn before(kubectl: &Kubectl, release: &Release) -> Result<Self> {
        let mut nodes: BTreeSet<String> = pods(kubectl, release)?.into_iter().map(|pod| pod.node).collect();
        if release.is_last {
            // A CpuMap also tells of a node that the DaemonSets no longer select.
            nodes.extend(objects::published(kubectl, objects::CPUMAP_CRD)?);
        }
        let why = "corepin has run there, but has no pod there now";
        Ok(Self(nodes.into_iter().map(|node| (node, Some(why.to_owned()))).collect()))
    }

    pub fn update(&mut self, kubectl: &Kubectl, release: &Release) -> Result<()> {
        let rows = kubectl.rows(&["nodes"], [".metadata.name", READY])?;
        let is_ready: BTreeMap<String, bool> = rows.into_iter().map(|[name, ready]| (name, ready == "True")).collect();
        for Pod { name, node, has_cleaned } in pods(kubectl, release)? {
            let why = if has_cleaned {
                None
            } else if is_ready.get(&node) == Some(&true) {
                let logs = format!("kubectl logs -n {} {name} -c {CLEANER}", release.namespace);
                Some(format!("its pod has not finished; see {logs}"))
            } else {
                Some("the node is not Ready".to_owned())
            };
            self.0.insert(text::name(&node), why);
        }
        // A node that has left the cluster is not waited for.
        self.0.retain(|node, _| is_ready.contains_key(node));
        Ok(())
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Each with the reason.
    pub fn not_cleaned(&self) -> Vec<(&str, &str)> {
        self.0.iter().filter_map(|(node, why)| Some((node.as_str(), why.as_deref()?))).collect()
    }
}
