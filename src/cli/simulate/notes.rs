//! What `simulate` left out or had to assume, for standard error.

use std::collections::BTreeSet;

use crate::cli::screen::first_few;

const LISTED: usize = 8;

/// Objects are listed as `Kind name`.
#[derive(Default)]
pub struct Notes {
    pub skipped: Vec<String>,
    pub owners: Vec<String>,
    pub without_template: Vec<String>,
    pub guessed: Vec<String>,
    /// As `key in Kind name`.
    pub unread_counts: BTreeSet<String>,
    /// The RuntimeClasses that pods name and the input lacks.
    pub runtime_classes: BTreeSet<String>,
    /// The nodes that the pods are bound to.
    pub nodes: BTreeSet<String>,
    pub without_device_nodes: Vec<String>,
}

impl Notes {
    pub fn lines(&self) -> Vec<String> {
        let nodes = if self.nodes.len() > 1 { self.nodes.iter().cloned().collect() } else { Vec::new() };
        let unread_counts = Vec::from_iter(self.unread_counts.iter().cloned());
        let runtime_classes = Vec::from_iter(self.runtime_classes.iter().cloned());
        let all = [
            ("skipped, as they make no running pods", &self.skipped, ""),
            ("counted through the pods or workloads that they own", &self.owners, ""),
            (
                "skipped, as they have no pod template",
                &self.without_template,
                "; if an operator makes pods for them, give those",
            ),
            ("counted from their pod templates", &self.guessed, "; their operators may add to these"),
            ("not understood, and may multiply the pods", &unread_counts, "; for an exact answer, give the pods"),
            (
                "taken to have a handler of the same name",
                &runtime_classes,
                "; add the RuntimeClass to the input if it has another",
            ),
            (
                "pods of several nodes are played on one",
                &nodes,
                "; choose one with kubectl's --field-selector spec.nodeName=NODE",
            ),
            (
                "placed without regard to their devices",
                &self.without_device_nodes,
                "; give those NUMA nodes with --device-nodes",
            ),
        ];
        let wanted = all.into_iter().filter(|(_, names, _)| !names.is_empty());
        wanted.map(|(what, names, remedy)| format!("note: {what}: {}{remedy}", first_few(names, LISTED))).collect()
    }
}
