//! A container's devices, and the NUMA nodes that they draw its CPUs to.

use std::collections::BTreeMap;

use super::NodeSet;

/// A device as the runtime names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Char {
        major: i64,
        minor: i64,
    },
    Block {
        major: i64,
        minor: i64,
    },
    IommuGroup(u32),
    Pci(String),
    /// An id from NVIDIA's device plugin: a GPU's UUID or index, or a MIG instance.
    Nvidia(String),
}

/// In the order in which they decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKind {
    /// Also any other accelerator.
    Gpu,
    Network,
    Other,
}

/// Where a container's devices are. The first kind that it has decides, and the others only narrow the choice.
/// Otherwise shared RDMA, which gives a container the NICs of every socket, would cancel its GPU's node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Locality {
    /// The deciding kind.
    pub kind: Option<DeviceKind>,
    /// The nodes with a device of the deciding kind.
    pub nodes: NodeSet,
    /// Those of `nodes` that its other kinds of device are on too. A kind that shares none of them has no say.
    pub common_nodes: NodeSet,
    /// How many devices of the deciding kind each of `nodes` has.
    pub counts: BTreeMap<usize, usize>,
    /// It has a device whose node cannot be found out.
    pub unknown: bool,
    /// A GPU is named by its index. Indices are taken to follow the PCI addresses, which NVIDIA does not promise.
    pub by_index: bool,
}

impl Locality {
    /// From the kind and the node of each device.
    pub fn of(devices: impl IntoIterator<Item = (DeviceKind, usize)>) -> Self {
        let mut by_kind = BTreeMap::<DeviceKind, BTreeMap<usize, usize>>::new();
        for (kind, node) in devices {
            *by_kind.entry(kind).or_default().entry(node).or_default() += 1;
        }
        let kind = by_kind.keys().next().copied();
        let mut kinds = by_kind.into_values();
        let counts = kinds.next().unwrap_or_default();
        let nodes: NodeSet = counts.keys().copied().collect();
        let mut common_nodes = nodes.clone();
        for other_kind in kinds {
            let with_both = &common_nodes & &other_kind.into_keys().collect();
            if !with_both.is_empty() {
                common_nodes = with_both;
            }
        }
        Self { kind, nodes, common_nodes, counts, unknown: false, by_index: false }
    }

    /// From the node of each device, where all are of one kind.
    #[cfg(test)]
    pub fn on(nodes: impl IntoIterator<Item = usize>) -> Self {
        Self::of(nodes.into_iter().map(|node| (DeviceKind::Other, node)))
    }
}
