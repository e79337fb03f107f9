//! `corepin topology`.

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::Output;
use super::screen::{self, BOLD, paint, wrap};
use crate::edge::sysfs::Sysfs;
use crate::engine::model::{CpuSet, Node, NodeSet, Topology};
use crate::paths::SysfsRoot;
use crate::util::text::count;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sys: SysfsRoot,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let topology = Sysfs::new(&args.sys.sysfs).topology()?;
    args.output.show(&as_json(&topology), |_| draw(&topology, screen::width()))
}

/// A key is left out where the machine does not determine it.
fn as_json(topology: &Topology) -> Value {
    let in_order = |groups: &[CpuSet]| {
        let mut groups = groups.to_vec();
        groups.sort_by_key(CpuSet::first);
        json!(groups)
    };
    let by_node = |value: &dyn Fn(&Node) -> Option<Value>| -> Value {
        topology.nodes.iter().filter_map(|node| Some((node.id.to_string(), value(node)?))).collect::<Map<_, _>>().into()
    };
    let mut json = json!({
        "online": topology.online,
        "offline": topology.offline,
        "isolated": topology.isolated,
        "cores": in_order(&topology.cores),
        "packages": in_order(&topology.packages),
        "nodes": by_node(&|node| Some(json!(node.cpus))),
        "distances": by_node(&|node| (!node.distances.is_empty()).then(|| json!(node.distances))),
        "memory_bytes": by_node(&|node| node.memory_bytes.map(Value::from)),
    });
    if !topology.llcs.is_empty() {
        json["llcs"] = in_order(&topology.llcs);
    }
    if topology.nodes.iter().any(|node| node.has_memory.is_some()) {
        json["memory_nodes"] = json!(topology.memory_nodes());
    }
    let movable_only = topology.nodes.iter().filter(|node| node.has_only_movable_memory());
    if let Some(nodes) = movable_only.map(|node| node.id).collect::<NodeSet>().non_empty() {
        json["movable_only_nodes"] = json!(nodes);
    }
    if !topology.kinds.is_empty() {
        json["kinds"] = in_order(&topology.kinds);
    }
    json
}

fn draw(topology: &Topology, width: usize) -> String {
    let counts = [
        (topology.online.len(), "CPU"),
        (topology.cores.len(), "core"),
        (topology.llcs.len(), "last-level cache"),
        (topology.nodes.len(), "NUMA node"),
        (topology.packages.len(), "package"),
    ];
    let mut text = wrap("", &counts.map(|(number, noun)| count(number, noun)).join(", "), width) + "\n";
    let mut line = |label: &str, value: String| text += &wrap(&paint(BOLD, format!("{label:11}")), &value, width);
    for (label, cpus) in
        [("online", &topology.online), ("offline", &topology.offline), ("isolated", &topology.isolated)]
    {
        if !cpus.is_empty() {
            line(label, cpus.to_string());
        }
    }
    for (rank, kind) in topology.kinds.iter().enumerate() {
        line(if rank == 0 { "fastest" } else { "slower" }, kind.to_string());
    }
    for node in &topology.nodes {
        let mut facts = vec![node.cpus.clone().non_empty().map_or("no CPUs".into(), |cpus| format!("CPUs {cpus}"))];
        facts.extend(node.memory_bytes.map(|bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))));
        facts.extend(node.has_only_movable_memory().then(|| "only movable memory".to_owned()));
        if node.distances.len() > 1 && node.distances.len() <= 16 {
            facts.push(
                node.distances.iter().fold("distances".to_owned(), |text, distance| format!("{text} {distance}")),
            );
        }
        line(&format!("node {}", node.id), facts.join("; "));
    }
    if let Some((None, cpus)) = topology.cpus_by_node().pop() {
        line("no node", format!("CPUs {cpus}"));
    }
    let groups = |groups: &[CpuSet]| groups.iter().map(|group| format!("[{group}]")).collect::<Vec<_>>().join(" ");
    if !topology.llcs.is_empty() {
        line("caches", groups(&topology.llcs));
    }
    if topology.cores.len() < topology.online.len() {
        line("cores", groups(&topology.cores));
    }
    text
}
