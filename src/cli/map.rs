//! The machine drawn by NUMA node, cache and core, with one mark for each CPU's owner.

use anstyle::AnsiColor;

use super::screen::{BOLD, DIM, WARN, flow, length, pad, paint};
use crate::engine::model::CpuSet;
use crate::engine::report::{MapNode, Report};

/// Up to this many CPUs, each is shown with its number.
const NUMBERED: usize = 64;
const KEYS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const COLOURS: [AnsiColor; 5] =
    [AnsiColor::Cyan, AnsiColor::Green, AnsiColor::Magenta, AnsiColor::Blue, AnsiColor::Red];

/// The mark of the pinned container at this position in the report.
pub fn key(position: usize) -> String {
    paint(COLOURS[position % COLOURS.len()].on_default().bold(), char::from(KEYS[position % KEYS.len()]))
}

pub fn draw(report: &Report, width: usize) -> String {
    let pools = &report.pools;
    let all: CpuSet = report.map.iter().flat_map(|node| &node.caches).flatten().collect();
    let owned: CpuSet = report.containers.iter().filter(|c| c.is_pinned()).map(|c| &c.cpus).collect();
    // Later ones are drawn over earlier ones.
    let layers = [
        (paint(DIM, "."), "shared", pools.shared.clone()),
        (paint(DIM, "_"), "isolated", &pools.isolated - &pools.shared),
        (paint(DIM, ":"), "parked", pools.parked.clone()),
        (paint(WARN, "#"), "reserved", pools.reserved.clone()),
        (paint(WARN, "~"), "being vacated", &pools.exclusive - &owned),
        (paint(WARN, "!"), "unavailable", &all - &pools.machine),
    ];
    let mut marks = vec![String::new(); all.iter().last().map_or(0, |cpu| cpu + 1)];
    let owners =
        report.containers.iter().filter(|c| c.is_pinned()).enumerate().map(|(position, c)| (key(position), &c.cpus));
    for (mark, cpus) in layers.iter().map(|(mark, _, cpus)| (mark.clone(), cpus)).chain(owners) {
        (cpus & &all).iter().for_each(|cpu| marks[cpu].clone_from(&mark));
    }

    let label = |node: &MapNode| node.id.map_or("no node".to_owned(), |id| format!("node {id}"));
    let label_width = report.map.iter().map(|node| label(node).len()).max().unwrap_or(0) + 1;
    let label = |node: &MapNode| paint(BOLD, pad(&label(node), label_width));
    let mut text: String = if all.len() <= NUMBERED {
        report.map.iter().map(|node| numbered(node, &label(node), &marks, width)).collect()
    } else {
        let nodes: Vec<String> = report.map.iter().map(|node| compact(node, &label(node), &marks, width)).collect();
        let widest = nodes.iter().map(|node| length(node.trim_end())).max().unwrap_or(0);
        // Many small nodes go side by side.
        let across = if nodes.len() > 8 { ((width + 2) / (widest + 2)).max(1) } else { 1 };
        let row = |row: &[String]| {
            row.iter().map(|node| pad(node.trim_end(), widest + 2)).collect::<String>().trim_end().to_owned() + "\n"
        };
        nodes.chunks(across).map(row).collect()
    };

    let used = layers.iter().filter(|(_, _, cpus)| !cpus.is_empty()).map(|(mark, name, _)| format!("{mark} {name}"));
    let pinned = (!owned.is_empty()).then(|| format!("{} pinned", key(0)));
    text +=
        &flow(&" ".repeat(label_width), pinned.into_iter().chain(used).chain(["[ ] one cache".into()]), "   ", width);
    text
}

/// Each core of each cache, with a bracket before the cache's first and after its last.
fn cores(node: &MapNode) -> impl Iterator<Item = (&'static str, &CpuSet, &'static str)> {
    node.caches.iter().flat_map(|cache| {
        let bracket = |is_end: bool, bracket| if is_end { bracket } else { "" };
        cache.iter().enumerate().map(move |(i, core)| (bracket(i == 0, "["), core, bracket(i + 1 == cache.len(), "]")))
    })
}

fn numbered(node: &MapNode, label: &str, marks: &[String], width: usize) -> String {
    let digits = marks.len().saturating_sub(1).to_string().len();
    let (numbers, owners): (Vec<String>, Vec<String>) = cores(node)
        .map(|(open, core, close)| {
            let join = |cell: &dyn Fn(usize) -> String| core.iter().map(cell).collect::<Vec<_>>().join(" ");
            let numbers = format!("{open}{}{close}", join(&|cpu| format!("{cpu:digits$}")));
            let owners = join(&|cpu| format!("{:1$}{2}", "", digits - 1, marks[cpu]));
            (paint(DIM, &numbers), pad(&format!("{:1$}{owners}", "", open.len()), numbers.len()))
        })
        .unzip();
    // The two have the same widths, so they wrap at the same places.
    let (numbers, owners) = (flow(label, numbers, "  ", width), flow(&" ".repeat(length(label)), owners, "  ", width));
    numbers.lines().zip(owners.lines()).map(|(numbers, owners)| format!("{numbers}\n{}\n", owners.trim_end())).collect()
}

fn compact(node: &MapNode, label: &str, marks: &[String], width: usize) -> String {
    let has_siblings = cores(node).any(|(_, core, _)| core.len() > 1);
    let room = width - length(label);
    let mut pieces: Vec<String> = Vec::new();
    for (open, core, close) in cores(node) {
        let core = format!("{open}{}{close}", core.iter().map(|cpu| marks[cpu].as_str()).collect::<String>());
        let core_with_gap = if has_siblings { format!(" {core}") } else { core.clone() };
        match pieces.last_mut() {
            // A cache stays on one line if it can.
            Some(last) if open.is_empty() && length(last) + length(&core_with_gap) <= room => *last += &core_with_gap,
            _ => pieces.push(if open.is_empty() { format!(" {core}") } else { core }),
        }
    }
    flow(label, pieces, " ", width)
}
