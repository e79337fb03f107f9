//! What the machine looks like. Plain data: `sysfs` reads it, `Shape` makes it up.

use std::collections::BTreeMap;

use super::{CpuSet, NodeSet, ORDINARY};

/// Every set holds online CPUs only, and the groups of one list never overlap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub online: CpuSet,
    pub offline: CpuSet,
    /// The kernel's `isolcpus`.
    pub isolated: CpuSet,
    pub cores: Vec<CpuSet>,
    /// Last-level caches; empty where the kernel describes none.
    pub llcs: Vec<CpuSet>,
    pub packages: Vec<CpuSet>,
    /// Kinds of core, fastest first; empty unless the processor is hybrid.
    pub kinds: Vec<CpuSet>,
    /// In order of id. An online CPU may belong to none.
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub id: usize,
    pub cpus: CpuSet,
    /// `None` where the kernel does not say.
    pub has_memory: Option<bool>,
    /// Whether it has memory that the kernel can use for itself. Persistent and GPU memory is often only movable.
    pub has_normal_memory: Option<bool>,
    /// All of the node's memory, huge pages included.
    pub memory_bytes: Option<u64>,
    /// Bytes set aside as huge pages, by page size in bytes.
    pub hugepage_bytes: BTreeMap<u64, u64>,
    /// Whether a GPU or another accelerator is attached to it.
    pub has_accelerator: bool,
    /// Distances to the nodes, in the order of `Topology::nodes`; empty if unknown.
    pub distances: Vec<u32>,
}

impl Node {
    /// How many bytes it has in pages of this size, if that is known.
    pub fn capacity(&self, page_bytes: u64) -> Option<u64> {
        if page_bytes != ORDINARY {
            return self.hugepage_bytes.get(&page_bytes).copied();
        }
        Some(self.hugepage_bytes.values().fold(self.memory_bytes?, |left, huge| left.saturating_sub(*huge)))
    }

    /// Such a node must not be a container's only one, or the kernel cannot allocate on the container's behalf.
    pub fn has_only_movable_memory(&self) -> bool {
        self.has_memory == Some(true) && self.has_normal_memory == Some(false)
    }
}

impl Topology {
    /// The nodes that may be named in `cpuset.mems`.
    pub fn memory_nodes(&self) -> NodeSet {
        let with_memory = self.nodes.iter().filter(|node| node.has_memory == Some(true));
        with_memory.map(|node| node.id).collect()
    }

    /// The nodes that hold any of `cpus`.
    pub fn nodes_of(&self, cpus: &CpuSet) -> NodeSet {
        let touched = self.nodes.iter().filter(|node| node.cpus.intersects(cpus));
        touched.map(|node| node.id).collect()
    }

    /// A machine that shows no NUMA node counts as node 0.
    pub fn cpus_of_node(&self, id: usize) -> CpuSet {
        match self.nodes.iter().find(|node| node.id == id) {
            Some(node) => node.cpus.clone(),
            None if self.nodes.is_empty() && id == 0 => self.online.clone(),
            None => CpuSet::new(),
        }
    }

    pub fn cpus_of(&self, nodes: &NodeSet) -> CpuSet {
        let named = self.nodes.iter().filter(|node| nodes.contains(node.id));
        named.map(|node| &node.cpus).collect()
    }

    /// The CPUs of each node that has any, and last those that belong to none.
    pub fn cpus_by_node(&self) -> Vec<(Option<usize>, CpuSet)> {
        let in_nodes: CpuSet = self.nodes.iter().map(|node| &node.cpus).collect();
        let nodes = self.nodes.iter().map(|node| (Some(node.id), node.cpus.clone()));
        nodes.chain([(None, &self.online - &in_nodes)]).filter(|(_, cpus)| !cpus.is_empty()).collect()
    }

    /// The lowest of `cpus` in each core.
    pub fn first_threads(&self, cpus: &CpuSet) -> CpuSet {
        self.cores.iter().filter(|core| core.intersects(cpus)).filter_map(|core| (core & cpus).first()).collect()
    }

    /// All threads of the cores that hold any of `cpus`.
    pub fn cores_of(&self, cpus: &CpuSet) -> CpuSet {
        self.cores.iter().filter(|core| core.intersects(cpus)).collect()
    }

    /// Between two positions in `nodes`; the kernel's defaults where it gave none.
    pub fn distance(&self, from: usize, to: usize) -> u32 {
        let known = self.nodes[from].distances.get(to).copied();
        known.unwrap_or(if from == to { 10 } else { 20 })
    }

    /// The same machine with `cpus` taken offline.
    pub fn without(&self, cpus: &CpuSet) -> Self {
        let cut = |groups: &[CpuSet]| groups.iter().filter_map(|group| (group - cpus).non_empty()).collect();
        let nodes = self.nodes.iter().map(|node| Node { cpus: &node.cpus - cpus, ..node.clone() });
        Self {
            online: &self.online - cpus,
            offline: &self.offline | &(&self.online & cpus),
            isolated: &self.isolated - cpus,
            cores: cut(&self.cores),
            llcs: cut(&self.llcs),
            packages: cut(&self.packages),
            kinds: cut(&self.kinds),
            nodes: nodes.collect(),
        }
    }
}
