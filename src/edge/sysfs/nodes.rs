//! NUMA nodes: their CPUs, memory and distances.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::{list, list_or_mask, number, numbered, text};
use crate::engine::model::{CpuSet, MAX_CPUS, Node};

pub(super) fn read(dir: &Path, online: &CpuSet) -> Vec<Node> {
    let mut ids = numbered(dir, "node");
    ids.retain(|id| *id < MAX_CPUS);
    let listed = |name: &str| list(&dir.join(name))?.non_empty();
    let (with_memory, with_normal_memory) = (listed("has_memory"), listed("has_normal_memory"));
    let possible: Vec<usize> = list(&dir.join("possible")).unwrap_or_default().iter().collect();
    let mut unclaimed = online.clone();
    let read_node = |&id: &usize| {
        let dir = dir.join(format!("node{id}"));
        let linked = || numbered(&dir, "cpu").into_iter().filter(|cpu| *cpu < MAX_CPUS).collect();
        let cpus = &list_or_mask(&dir, "cpulist", "cpumap").unwrap_or_else(linked) & &unclaimed;
        unclaimed = &unclaimed - &cpus;
        let memory_bytes = total_memory(&dir);
        let in_memory_list = with_memory.as_ref().map(|nodes| nodes.contains(id));
        let in_normal_list = with_normal_memory.as_ref().map(|nodes| nodes.contains(id));
        let has_memory = match memory_bytes {
            Some(0) => Some(false),
            // The kernel checks `cpuset.mems` against the first list. The second leaves out nodes that do have memory.
            Some(_) => in_memory_list.or(Some(true)),
            None => in_memory_list.or(in_normal_list),
        };
        Node {
            id,
            cpus,
            has_memory,
            has_normal_memory: if has_memory == Some(false) { has_memory } else { in_normal_list },
            memory_bytes,
            hugepage_bytes: hugepages(&dir).unwrap_or_default(),
            has_accelerator: false,
            distances: distances(&dir, &ids, &possible).unwrap_or_default(),
        }
    };
    ids.iter().map(read_node).collect()
}

/// The file has one entry for each online node; captures exist with one for each possible node.
fn distances(dir: &Path, ids: &[usize], possible: &[usize]) -> Option<Vec<u32>> {
    let row: Vec<u32> =
        text(&dir.join("distance"))?.split_whitespace().map(str::parse).collect::<Result<_, _>>().ok()?;
    if row.len() == ids.len() {
        return Some(row);
    }
    let column = |id: &usize| if row.len() == possible.len() { possible.binary_search(id).ok() } else { Some(*id) };
    ids.iter().map(|id| row.get(column(id)?).copied()).collect()
}

fn total_memory(dir: &Path) -> Option<u64> {
    let info = text(&dir.join("meminfo"))?;
    let (_, after) = info.split_once("MemTotal:")?;
    after.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

pub(super) fn hugepages(dir: &Path) -> Option<BTreeMap<u64, u64>> {
    let pools = fs::read_dir(dir.join("hugepages")).ok()?.flatten();
    let pool = |entry: fs::DirEntry| {
        let kib: u64 = entry.file_name().to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let page_bytes = kib.checked_mul(1024)?;
        let bytes = number(&entry.path().join("nr_hugepages"))?.checked_mul(page_bytes)?;
        (bytes > 0).then_some((page_bytes, bytes))
    };
    Some(pools.filter_map(pool).collect())
}
