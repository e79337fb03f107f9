//! A real containerd with shared containers on it, and the CPU managers that take turns there.

use std::process::Command;
use std::time::Duration;

use crate::support::burstable;
use crate::support::corepin::Corepin;
use crate::support::node::{Container, Node, variable};

pub struct BusyNode {
    pub node: Node,
    pub neighbours: Vec<Container>,
}

impl BusyNode {
    pub fn new() -> Self {
        Self { node: Node::new(), neighbours: Vec::new() }
    }

    pub fn grow_to(&mut self, count: usize) {
        assert!(self.neighbours.len() <= count, "there are too many neighbours already");
        // As on a real node, they are created under corepin, so the runtime records the cpuset that it gave them.
        // Keeping those records right is a part of corepin's cost.
        let _corepin = Manager::Default.start(&self.node);
        for index in self.neighbours.len()..count {
            self.neighbours.push(self.node.start(&format!("web-{index}"), burstable(100)));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    /// The baseline.
    None,
    /// corepin with its default settings.
    Default,
    /// corepin with `enforcement: updates`.
    Updates,
    /// The NRI plugin whose command line is in `COREPIN_BENCH_CONTENDER`.
    Contender,
}

impl Manager {
    pub fn label(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Default => "corepin",
            Self::Updates => "corepin, updates",
            Self::Contender => "contender",
        }
    }

    /// The manager runs until the result is dropped.
    pub fn start(self, node: &Node) -> Option<Corepin> {
        match self {
            Self::None => None,
            Self::Default => Some(node.started_corepin("")),
            Self::Updates => Some(node.started_corepin("enforcement: updates")),
            Self::Contender => Some(start_contender()),
        }
    }
}

fn start_contender() -> Corepin {
    let command = format!("exec {}", std::env::var("COREPIN_BENCH_CONTENDER").unwrap());
    let mut process = Corepin::new();
    process.spawn(Command::new("sh").args(["-c", &command]).env("NRI_SOCKET", variable("NRI_SOCKET")));
    // There is no common way to ask a plugin whether it is ready.
    std::thread::sleep(Duration::from_secs(10));
    process
}
