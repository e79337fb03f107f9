//! How a simulation ends: what fits, what was refused, and the room that is left. Its JSON keys are public.

use serde::Serialize;

use super::node::Node;
use crate::cli::screen::{BAD, BOLD, WARN, paint, wrap};
use crate::engine::model::{CpuSet, Subject};
use crate::engine::report::MapNode;
use crate::util::text;

/// The text lists this many refusals, and JSON all.
const LISTED: usize = 20;

#[derive(Serialize)]
pub struct Summary {
    pub fits: Fits,
    pub refused: Vec<Refusal>,
    /// Containers that run with less than they asked for.
    pub degraded: Vec<Shortfall>,
    pub room: Room,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Fits {
    /// Those with all their containers running.
    pods: usize,
    pinned_containers: usize,
    shared_containers: usize,
}

#[derive(Serialize)]
pub struct Refusal {
    /// Counted from 1.
    pub step: usize,
    #[serde(flatten)]
    pub subject: Subject,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Shortfall {
    #[serde(flatten)]
    subject: Subject,
    reason: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Room {
    /// What can still be granted.
    cpus: CpuSet,
    count: usize,
    nodes: Vec<NodeRoom>,
    /// By all pods, as the scheduler adds them up.
    requested_millis: u64,
    /// The machine less the reserved CPUs.
    allocatable_millis: u64,
    memory: Vec<MemoryRoom>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryRoom {
    /// `memory`, or a size of huge page such as `hugepages-1Gi`.
    pub resource: String,
    pub requested_bytes: u64,
    /// `None` if the machine does not say.
    pub machine_bytes: Option<u64>,
}

#[derive(Serialize)]
struct NodeRoom {
    id: Option<usize>,
    cpus: CpuSet,
    count: usize,
}

impl Summary {
    pub fn new(node: &Node, refused: Vec<Refusal>) -> Self {
        let last = node.report();
        let (pools, containers) = (&last.pools, &last.containers);
        let pinned_containers = containers.iter().filter(|container| container.is_pinned()).count();
        let degraded = containers.iter().filter_map(|container| {
            Some(Shortfall { reason: container.degraded.clone()?, subject: container.subject.clone() })
        });
        let node_room = |node: &MapNode| {
            let cpus = &node.caches.iter().flatten().collect::<CpuSet>() & &pools.free;
            NodeRoom { id: node.id, count: cpus.len(), cpus }
        };
        Self {
            fits: Fits {
                pods: node.whole_pods(),
                pinned_containers,
                shared_containers: containers.len() - pinned_containers,
            },
            refused,
            degraded: degraded.collect(),
            room: Room {
                cpus: pools.free.clone(),
                count: pools.free.len(),
                nodes: last.map.iter().map(node_room).collect(),
                requested_millis: node.requested_millis(),
                memory: node.memory_room(),
                allocatable_millis: (&pools.machine - &pools.reserved).len() as u64 * 1000,
            },
        }
    }

    pub fn draw(&self, width: usize) -> String {
        let section = |style, label: &str, lines: Vec<String>| {
            let mut text = String::new();
            for (index, line) in lines.iter().take(LISTED).enumerate() {
                text += &wrap(&paint(style, format!("{:11}", if index == 0 { label } else { "" })), line, width);
            }
            if lines.len() > LISTED {
                text += &format!("{:11}and {} more; -o json lists them\n", "", lines.len() - LISTED);
            }
            text
        };
        let Fits { pods, pinned_containers, shared_containers } = self.fits;
        let (pods, pinned) = (text::count(pods, "pod"), text::count(pinned_containers, "pinned container"));
        let refused = self.refused.iter().map(|it| format!("{} at step {}: {}", it.subject, it.step, it.reason));
        let degraded = self.degraded.iter().map(|it| format!("{}: {}", it.subject, it.reason));

        let mut fits = format!("{pods}; {pinned} and {shared_containers} shared");
        if self.room.is_exceeded() {
            fits += "; but the scheduler would not put them all on this node";
        }
        let mut text = section(BOLD, "fits", vec![fits]);
        if self.refused.is_empty() {
            text += &section(BOLD, "refused", vec!["none".into()]);
        }
        text += &section(BAD, "refused", refused.collect());
        text += &section(WARN, "degraded", degraded.collect());
        text + &section(BOLD, "room", self.room.lines())
    }
}

impl MemoryRoom {
    fn is_exceeded(&self) -> bool {
        self.machine_bytes.is_some_and(|machine| self.requested_bytes > machine)
    }

    fn line(&self) -> Option<String> {
        let gibibytes = |bytes: u64| (bytes as f64 / f64::from(1 << 30) * 10.0).round() / 10.0;
        let (requested, machine) = (gibibytes(self.requested_bytes), gibibytes(self.machine_bytes?));
        let line = format!("they request {requested} GiB of {}, and the machine has only {machine} GiB", self.resource);
        self.is_exceeded().then_some(line)
    }
}

impl Room {
    fn is_exceeded(&self) -> bool {
        self.requested_millis > self.allocatable_millis || self.memory.iter().any(MemoryRoom::is_exceeded)
    }

    fn lines(&self) -> Vec<String> {
        let mut grantable = format!("{} can still be granted", text::count(self.count, "CPU"));
        let with_room = self.nodes.iter().filter(|node| node.count > 0);
        let by_node: Vec<_> =
            with_room.filter_map(|node| Some(format!("{} on node {}", node.count, node.id?))).collect();
        if self.nodes.len() > 1 && !by_node.is_empty() {
            grantable += &format!(": {}", by_node.join(", "));
        }
        let [requested, allocatable] = [self.requested_millis, self.allocatable_millis].map(|it| it as f64 / 1000.0);
        let mut lines = vec![grantable, format!("the pods request {requested} of {allocatable} allocatable CPUs")];
        lines.extend(self.memory.iter().filter_map(MemoryRoom::line));
        lines
    }
}
