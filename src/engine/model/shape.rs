//! A regular machine from a few numbers, for `corepin simulate`, tests and benchmarks.

use std::str::FromStr;

use super::{CpuSet, MAX_CPUS, Node, Topology};
use crate::util::text;

const MAX_NODES: usize = 1024;

/// Each count is per unit of the level above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub sockets: usize,
    pub nodes: usize,
    pub caches: usize,
    pub cores: usize,
    pub threads: usize,
    /// Number siblings n and n + cores, as most x86 servers do, instead of next to each other.
    pub split_siblings: bool,
    pub node_memory_gib: u64,
}

impl Default for Shape {
    fn default() -> Self {
        Self { sockets: 1, nodes: 1, caches: 1, cores: 4, threads: 1, split_siblings: false, node_memory_gib: 64 }
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let mut shape = Self::default();
        for part in spec.split(',').map(str::trim) {
            let wrong = || {
                format!(
                    "cannot read \"{}\"; write a shape such as sockets=2,nodes=1,caches=4,cores=8,threads=2 \
                     (also siblings=split or adjacent, and memory=GIB for each node)",
                    text::excerpt(part)
                )
            };
            let (key, value) = part.split_once('=').ok_or_else(wrong)?;
            let count = || value.trim().parse().ok().filter(|n| (1..=MAX_CPUS).contains(n)).ok_or_else(wrong);
            match (key.trim(), value.trim()) {
                ("sockets", _) => shape.sockets = count()?,
                ("nodes", _) => shape.nodes = count()?,
                ("caches", _) => shape.caches = count()?,
                ("cores", _) => shape.cores = count()?,
                ("threads", _) => shape.threads = count()?,
                ("memory", _) => shape.node_memory_gib = count()? as u64,
                ("siblings", "split") => shape.split_siblings = true,
                ("siblings", "adjacent") => shape.split_siblings = false,
                _ => return Err(wrong()),
            }
        }
        let levels = [shape.sockets, shape.nodes, shape.caches, shape.cores, shape.threads];
        if levels.into_iter().fold(1, usize::saturating_mul) > MAX_CPUS || shape.sockets * shape.nodes > MAX_NODES {
            return Err(format!("a shape may have at most {MAX_CPUS} CPUs and {MAX_NODES} NUMA nodes"));
        }
        Ok(shape)
    }
}

impl Shape {
    pub fn build(&self) -> Topology {
        let node_count = self.sockets * self.nodes;
        let core_count = node_count * self.caches * self.cores;
        let cpu = |core: usize, thread: usize| match self.split_siblings {
            true => core + thread * core_count,
            false => core * self.threads + thread,
        };
        let cores: Vec<CpuSet> =
            (0..core_count).map(|core| (0..self.threads).map(|thread| cpu(core, thread)).collect()).collect();
        let groups = |size: usize| -> Vec<CpuSet> { cores.chunks(size).map(|group| group.iter().collect()).collect() };
        let distance = |a: usize, b: usize| match (a == b, a / self.nodes == b / self.nodes) {
            (true, _) => 10,
            (_, true) => 12,
            _ => 32,
        };
        let nodes = groups(self.caches * self.cores).into_iter().enumerate().map(|(id, cpus)| Node {
            id,
            cpus,
            has_memory: Some(true),
            has_normal_memory: Some(true),
            memory_bytes: Some(self.node_memory_gib << 30),
            distances: (0..node_count).map(|other| distance(id, other)).collect(),
            ..Node::default()
        });
        Topology {
            online: cores.iter().collect(),
            llcs: groups(self.cores),
            packages: groups(self.nodes * self.caches * self.cores),
            nodes: nodes.collect(),
            cores,
            ..Topology::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    #[test]
    fn split_siblings_are_numbered_as_on_servers() {
        let machine = "sockets=2,cores=4,threads=2,siblings=split".parse::<Shape>().unwrap().build();
        assert_eq!(machine.cores[1], set("1,9"));
        assert_eq!(machine.nodes[1].cpus, set("4-7,12-15"));
    }

    #[test]
    fn impossible_shapes_are_refused() {
        for spec in ["cores=0", "cores", "cpus=4", "cores=8192,threads=2", "sockets=8192,nodes=8192,caches=8192"] {
            assert!(spec.parse::<Shape>().is_err(), "{spec}");
        }
    }
}
