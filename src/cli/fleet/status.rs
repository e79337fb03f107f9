//! `kubectl corepin status`.

use std::time::Duration;

use anyhow::Result;

use super::kubectl::Kubectl;
use super::overview::Overview;
use super::{Source, cpumaps, plugin_pods};
use crate::cli::{screen, status};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Without one, a line for each node; where corepin runs on only one, that node
    #[arg(value_parser = super::parse_name)]
    node: Option<String>,
    /// A line for each node, even if there is only one
    #[arg(short = 'A', long, conflicts_with = "node")]
    all_nodes: bool,
    /// A line for each node that has these labels, as in kubectl get nodes -l
    #[arg(short = 'l', long, value_name = "LABELS", conflicts_with = "node")]
    selector: Option<String>,
    /// Where one node's answer comes from
    #[arg(long, default_value = "auto")]
    source: Source,
    /// Those of corepin status, such as -o json, --all and --watch; they need no "--"
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,
}

/// Returns false if a node that it shows is not active, or has a trouble.
pub fn run(kubectl: &Kubectl, args: &Args) -> Result<bool> {
    let namespace = kubectl.namespace.as_deref();
    let pods = plugin_pods::list_for(args.source, kubectl, namespace, args.node.as_deref())?;
    let wants_overview = args.all_nodes || args.selector.is_some();
    let is_one_node = match (&args.node, &pods) {
        (Some(_), _) => true,
        (None, Some(pods)) => !wants_overview && pods.len() == 1 && !has_other_nodes(kubectl, &pods[0].node),
        (None, None) => false,
    };
    let node = match (pods, &args.node) {
        (Some(pods), _) if is_one_node => {
            let pod = plugin_pods::only_one(pods, "status", args.node.as_deref())?;
            if pod.answers(args.source, kubectl)? {
                return Err(pod.exec(kubectl, "status", &args.flags));
            }
            pod.node
        }
        (_, Some(node)) => node.clone(),
        (pods, None) => {
            // The pods of one namespace say nothing about the other nodes.
            let mut overview = Overview::fetch(kubectl, pods.as_deref().filter(|_| namespace.is_none()))?;
            if let Some(selector) = &args.selector {
                overview.select(kubectl, selector)?;
            }
            match overview.only_node() {
                Some(node) if !wants_overview && pods.is_none() => node.to_owned(),
                _ => return show_overview(&overview, args),
            }
        }
    };
    let flags: status::Args = super::parse_flags("status", args.flags.clone());
    let first = cpumaps::get(kubectl, &node)?;
    cpumaps::note_limits(&first);
    let first = std::cell::Cell::new(Some(first));
    let fetch = || cpumaps::report(first.take().map_or_else(|| cpumaps::get(kubectl, &node), Ok)?, &node);
    status::show(&flags, WATCH_INTERVAL, fetch)
}

/// A node whose pod is gone altogether is still known by its CpuMap.
fn has_other_nodes(kubectl: &Kubectl, node: &str) -> bool {
    kubectl.namespace.is_none() && cpumaps::nodes(kubectl).iter().any(|other| other != node)
}

fn show_overview(overview: &Overview, args: &Args) -> Result<bool> {
    let flags: status::Args = super::parse_flags("status", args.flags.clone());
    anyhow::ensure!(!flags.watch, "--watch follows one node; name it, or use kubectl get cpumaps --watch");
    flags.output.show(overview, |overview| overview.draw(screen::width()))?;
    Ok(flags.succeeds(overview.is_healthy()))
}
