//! `kubectl corepin explain`.

use anyhow::{Context, Result, ensure};

use super::kubectl::{Kubectl, scope};
use super::{Source, cpumaps, parse_name, plugin_pods};
use crate::cli::{Output, explain};
use crate::engine::report::cpumap::CpuMap;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "[NAMESPACE/]POD", value_parser = parse_pod)]
    pod: (Option<String>, String),
    /// Where the answer comes from
    #[arg(long, default_value = "auto")]
    source: Source,
    /// Those of corepin explain, such as -o json; they need no "--"
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,
}

fn parse_pod(text: &str) -> Result<(Option<String>, String), &'static str> {
    let (namespace, pod) = text.split_once('/').unwrap_or(("", text));
    let namespace = if namespace.is_empty() { None } else { Some(parse_name(namespace)?) };
    Ok((namespace, parse_name(pod)?))
}

pub fn run(kubectl: &Kubectl, args: &Args) -> Result<()> {
    let (namespace, pod) = &args.pod;
    let namespace = namespace.as_ref().or(kubectl.namespace.as_ref());
    // To kubectl, an empty one is the context's.
    let in_namespace = scope(Some(namespace.map_or("", String::as_str)));

    let (name, node, cpumap) =
        if args.source == Source::Pod || kubectl.may(&["get", &format!("pods/{pod}"), &in_namespace])? {
            let fields = "--output=jsonpath={.metadata.namespace}/{.metadata.name} {.spec.nodeName}";
            let found = kubectl.text(&["get", "pod", pod, &in_namespace, fields])?;
            let (name, node) = found.split_once(' ').context("kubectl printed no pod")?;
            let (name, node) = (name.to_owned(), node.to_owned());
            ensure!(!node.is_empty(), "{name} has not been scheduled to a node; kubectl describe says why");
            if let Some(pods) = plugin_pods::list_for(args.source, kubectl, None, Some(&node))? {
                let plugin = plugin_pods::only_one(pods, "explain", Some(&node))?;
                if plugin.answers(args.source, kubectl)? {
                    return Err(plugin.exec(kubectl, "explain", &[&[name], &args.flags[..]].concat()));
                }
            }
            let cpumap = cpumaps::get(kubectl, &node)?;
            (name, node, cpumap)
        } else {
            let namespace = namespace.cloned().map_or_else(|| contexts_namespace(kubectl), Ok)?;
            let (node, cpumap) = search(kubectl, &namespace, pod)?;
            (format!("{namespace}/{pod}"), node, cpumap)
        };
    let output: Output = super::parse_flags("explain", args.flags.clone());
    cpumaps::note_limits(&cpumap);
    explain::show(cpumaps::report(cpumap, &node)?, &name, &output)
}

fn contexts_namespace(kubectl: &Kubectl) -> Result<String> {
    let namespace = kubectl.text(&["config", "view", "--minify", "--output=jsonpath={..namespace}"])?;
    Ok(if namespace.is_empty() { "default".into() } else { namespace })
}

/// For a user who may not get the pod, and so cannot learn its node from it.
fn search(kubectl: &Kubectl, namespace: &str, pod: &str) -> Result<(String, CpuMap)> {
    let mut found = Vec::new();
    cpumaps::for_each(kubectl, |node, cpumap| {
        found.extend(cpumap.ok().filter(|cpumap| cpumap.has_pod(namespace, pod)).map(|cpumap| (node, cpumap)));
    })?;
    let nodes: Vec<&str> = found.iter().map(|(node, _)| node.as_str()).collect();
    ensure!(
        nodes.len() <= 1,
        "the CpuMaps of {} all list {namespace}/{pod}; see kubectl corepin status NODE",
        nodes.join(" and ")
    );
    found.pop().with_context(|| {
        format!("no CpuMap lists a pod {namespace}/{pod}; one that has just started can take a minute to appear")
    })
}
