//! Why a request cannot be met, in words that say what was asked, what is free and what to do.

use std::fmt;

use crate::engine::model::NodeSet;
use crate::util::text;

/// More nodes than this are summed up rather than listed.
const NODES_LISTED: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub wanted: usize,
    /// Free CPUs by NUMA node id.
    pub free: Vec<(Option<usize>, usize)>,
    pub obstacle: Obstacle,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    TooFewCpus,
    Numa {
        most_nodes: usize,
    },
    WholeCores {
        threads: usize,
    },
    /// The container or its pod is tied to these nodes.
    Nodes(NodeSet),
    /// A hard `numa` rule ties it to the nodes of its devices.
    DeviceNodes(NodeSet),
    /// It would fit, but this many CPUs are kept for stopped containers of other pods.
    Parked {
        kept: usize,
    },
    /// It would fit, but the DRA claims of other pods hold this many CPUs.
    Claimed {
        kept: usize,
    },
    /// It would fit, but this many CPUs are kept for containers that asked earlier.
    EarlierRequests {
        kept: usize,
    },
}

impl Obstacle {
    pub const LABELS: [&str; 7] = [
        "insufficient_cpus",
        "numa_alignment",
        "whole_cores",
        "bound_nodes",
        "earlier_requests",
        "parked_cpus",
        "claimed_cpus",
    ];

    pub fn label(&self) -> &'static str {
        Self::LABELS[match self {
            Self::TooFewCpus => 0,
            Self::Numa { .. } | Self::DeviceNodes(_) => 1,
            Self::WholeCores { .. } => 2,
            Self::Nodes(_) => 3,
            Self::EarlierRequests { .. } => 4,
            Self::Parked { .. } => 5,
            Self::Claimed { .. } => 6,
        }]
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "asked for {}", text::count(self.wanted, "exclusive CPU"))?;
        let remedy = match &self.obstacle {
            Obstacle::TooFewCpus => "lower the request or free some CPUs",
            Obstacle::Numa { most_nodes } => {
                write!(f, " on at most {}", text::count(*most_nodes, "NUMA node"))?;
                "lower the request, free some CPUs or relax the numa rule"
            }
            Obstacle::WholeCores { threads } => {
                write!(f, " in whole cores of {}", text::count(*threads, "thread"))?;
                "ask for a multiple of that, free some cores or relax the smt rule"
            }
            Obstacle::Nodes(nodes) => {
                write!(f, " on NUMA node {nodes}, to which it is bound")?;
                "lower the request or free some CPUs there"
            }
            Obstacle::DeviceNodes(nodes) => {
                write!(f, " on NUMA node {nodes}, where its devices are")?;
                "free some CPUs there, or relax the numa rule"
            }
            Obstacle::Parked { kept } => {
                write!(f, " beside {kept} that other pods keep for a restart")?;
                "free some CPUs, or delete a pod whose container keeps stopping"
            }
            Obstacle::Claimed { kept } => {
                write!(f, " beside {kept} that other pods have claimed")?;
                "free some CPUs, or give this pod a claim that covers it"
            }
            Obstacle::EarlierRequests { kept } => {
                write!(f, " behind pods that asked earlier for {kept}")?;
                "wait, or free some CPUs"
            }
        };
        let total: usize = self.free.iter().map(|(_, free)| free).sum();
        write!(f, ", and {total} {} free", if total == 1 { "is" } else { "are" })?;
        if self.free.len() > NODES_LISTED {
            let most = self.free.iter().map(|(_, free)| *free).max().unwrap_or(0);
            write!(f, " (at most {most} on one node)")?;
        } else if self.free.len() > 1 {
            let listed = self.free.iter().map(|(node, free)| match node {
                Some(node) => format!("node {node}: {free}"),
                None => format!("no node: {free}"),
            });
            write!(f, " ({})", listed.collect::<Vec<_>>().join(", "))?;
        }
        write!(f, "; {remedy}")
    }
}
