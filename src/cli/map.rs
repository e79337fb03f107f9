//! The machine drawn by NUMA node, cache and core, with one mark for each CPU's owner.

use std::collections::BTreeMap;

use anstyle::AnsiColor;

use super::screen::{BOLD, DIM, WARN, flow, length, pad, paint};
use crate::engine::model::CpuSet;
use crate::engine::report::{ContainerReport, MapNode, Report};

/// Up to this many CPUs, each is shown with its number.
const NUMBERED: usize = 64;
const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const COLOURS: [AnsiColor; 5] =
    [AnsiColor::Cyan, AnsiColor::Green, AnsiColor::Magenta, AnsiColor::Blue, AnsiColor::Red];

/// The mark of each pinned container, and no two are alike. It is a letter, or, where there are more containers than
/// letters, a letter and digits: a0, a1 and so on.
pub struct Keys {
    /// By the pod's UID and the container's whole name.
    positions: BTreeMap<(String, String), usize>,
    digits: usize,
}

impl Keys {
    /// A container that is in several of `reports` has the same mark in all of them.
    pub fn new<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut positions = BTreeMap::new();
        for container in reports.into_iter().flat_map(|report| &report.containers).filter(|c| c.is_pinned()) {
            let next = positions.len();
            positions.entry(Self::identity(container)).or_insert(next);
        }
        let rounds_of_letters = positions.len().saturating_sub(1) / LETTERS.len();
        let digits = rounds_of_letters.checked_ilog10().map_or(0, |log| log as usize + 1);
        Self { positions, digits }
    }

    fn identity(container: &ContainerReport) -> (String, String) {
        (container.subject.uid.clone(), container.subject.to_string())
    }

    pub fn of(&self, container: &ContainerReport) -> String {
        self.at(self.positions.get(&Self::identity(container)).copied().unwrap_or(0))
    }

    fn at(&self, position: usize) -> String {
        let per_letter = 10usize.pow(self.digits as u32);
        let mut key = char::from(LETTERS[position / per_letter]).to_string();
        if self.digits > 0 {
            key += &format!("{:01$}", position % per_letter, self.digits);
        }
        paint(COLOURS[position % COLOURS.len()].on_default().bold(), key)
    }
}

pub fn draw(report: &Report, keys: &Keys, width: usize) -> String {
    let pools = &report.pools;
    let all: CpuSet = report.map.iter().flat_map(|node| &node.caches).flatten().collect();
    let pinned: Vec<&ContainerReport> = report.containers.iter().filter(|c| c.is_pinned()).collect();
    let owned: CpuSet = pinned.iter().map(|c| &c.exclusive_cpus).collect();
    // Every CPU's mark is as wide as a key.
    let mark = |style, sign: &str| paint(style, sign.repeat(1 + keys.digits));
    // Later ones are drawn over earlier ones.
    let layers = [
        (mark(DIM, "."), "shared", pools.shared.clone()),
        (mark(DIM, "_"), "isolated", &pools.isolated - &pools.shared),
        (mark(DIM, "+"), "room to grow", pinned.iter().map(|c| &c.growth_cpus).collect()),
        (mark(DIM, ":"), "parked", pools.parked.clone()),
        (mark(WARN, "#"), "reserved", pools.reserved.clone()),
        (mark(WARN, "~"), "being vacated", &pools.exclusive - &owned),
        (mark(WARN, "!"), "unavailable", &all - &pools.machine),
    ];
    let lent = (mark(WARN, "^"), "lent", pools.lent.clone());
    let mut marks = vec![mark(DIM, " "); all.iter().last().map_or(0, |cpu| cpu + 1)];
    let mut fill = |mark: &String, cpus: &CpuSet| (cpus & &all).iter().for_each(|cpu| marks[cpu].clone_from(mark));
    for (mark, _, cpus) in &layers {
        fill(mark, cpus);
    }
    for owner in &pinned {
        fill(&keys.of(owner), &owner.exclusive_cpus);
    }
    fill(&lent.0, &lent.2);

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

    let used = layers.iter().chain([&lent]).filter(|(_, _, cpus)| !cpus.is_empty());
    let used = used.map(|(mark, name, _)| format!("{mark} {name}"));
    let pinned = (!owned.is_empty()).then(|| format!("{} pinned", keys.at(0)));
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
    let mark_width = marks.first().map_or(1, |mark| length(mark));
    let digits = marks.len().saturating_sub(1).to_string().len().max(mark_width);
    let (numbers, owners): (Vec<String>, Vec<String>) = cores(node)
        .map(|(open, core, close)| {
            let join = |cell: &dyn Fn(usize) -> String| core.iter().map(cell).collect::<Vec<_>>().join(" ");
            let numbers = format!("{open}{}{close}", join(&|cpu| format!("{cpu:digits$}")));
            let owners = join(&|cpu| format!("{:1$}{2}", "", digits - mark_width, marks[cpu]));
            (paint(DIM, &numbers), pad(&format!("{:1$}{owners}", "", open.len()), numbers.len()))
        })
        .unzip();
    // The two have the same widths, so they wrap at the same places.
    let (numbers, owners) = (flow(label, numbers, "  ", width), flow(&" ".repeat(length(label)), owners, "  ", width));
    numbers.lines().zip(owners.lines()).map(|(numbers, owners)| format!("{numbers}\n{}\n", owners.trim_end())).collect()
}

fn compact(node: &MapNode, label: &str, marks: &[String], width: usize) -> String {
    let has_siblings = cores(node).any(|(_, core, _)| core.len() > 1);
    let room = width.saturating_sub(length(label));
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
