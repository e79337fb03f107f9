//! Pods that ask for no exclusive CPUs, in a run that only starts pods.
//!
//! Every event takes the engine past all its containers, so playing a cluster's pods on one node would take time with
//! the square of their number. A pod that has the whole shared pool changes nothing for any other, so each is played
//! alone on an empty node. That is not so with homes or in the reserved pool, where the pods' requests add up.

use anyhow::Result;

use super::manifest::PodSpec;
use super::node::Node;
use crate::engine::report::{ContainerReport, Item, Report};

pub struct SharedPods {
    empty_node: Node,
    containers: Vec<ContainerReport>,
}

impl SharedPods {
    pub fn new(empty_node: Node) -> Self {
        Self { empty_node, containers: Vec::new() }
    }

    /// Returns what its start caused, or `None` if the pod belongs to another pool and has to be played with the rest.
    pub fn start(&mut self, pod: &PodSpec) -> Result<Option<Vec<Item>>> {
        self.empty_node.start(pod)?;
        let history = self.empty_node.take_history();
        let containers = self.empty_node.report().containers;
        self.empty_node.stop(&pod.key());
        self.empty_node.take_history();
        if containers.iter().any(|container| container.pool != "shared") {
            return Ok(None);
        }
        self.containers.extend(containers);
        Ok(Some(history))
    }

    /// Puts their containers into the shared pool of the node that `report` is of.
    pub fn add_to(&self, report: &mut Report) {
        for container in &self.containers {
            report.containers.push(ContainerReport { cpus: report.pools.shared.clone(), ..container.clone() });
        }
        report.sort_containers();
    }
}
