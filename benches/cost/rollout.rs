//! Pinned containers that come and go in a row, and ordinary ones that start meanwhile, on a real containerd.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use crate::Samples;
use crate::real::{BusyNode, Manager};
use crate::support::node::{Container, Node, Pod};
use crate::support::{burstable, guaranteed};

const NEIGHBOURS: usize = 100;
const PINNED: usize = 24;
/// An ordinary start begins together with every fourth pinned one.
const PINNED_PER_ORDINARY: usize = 4;
/// The managers take turns, so that a slow minute hits both.
const TURNS: usize = 5;
const WORKLOAD: &str = "exec sleep 1000";

#[derive(Default)]
struct Record {
    rollout: Samples,
    ordinary_start: Samples,
}

struct Pods {
    pinned: Pod,
    ordinary: Vec<Pod>,
}

pub fn run(busy: &mut BusyNode) {
    busy.grow_to(NEIGHBOURS);
    let node = &busy.node;
    // The sandboxes are made beforehand: their time is the same for any manager, and would flatter the ratio.
    let pods = Pods {
        pinned: node.pod("pinned", &guaranteed(1000)),
        ordinary: (0..PINNED.div_ceil(PINNED_PER_ORDINARY))
            .map(|index| node.pod(&format!("ordinary-{index}"), &burstable(100)))
            .collect(),
    };
    let mut baseline = Record::default();
    let mut managed = Record::default();
    for _ in 0..TURNS {
        one_turn(node, &pods, Manager::None, &mut baseline);
        one_turn(node, &pods, Manager::Default, &mut managed);
    }
    for pod in pods.ordinary.iter().chain([&pods.pinned]) {
        node.delete(pod).unwrap();
    }

    println!("| Beside {NEIGHBOURS} neighbours | Samples | No manager | corepin | Ratio |");
    println!("|---|--:|--:|--:|--:|");
    print_row(&format!("{PINNED} pinned starts and exits in a row"), &baseline.rollout, &managed.rollout);
    print_row("An ordinary start among them", &baseline.ordinary_start, &managed.ordinary_start);
    println!();
}

fn print_row(measure: &str, baseline: &Samples, managed: &Samples) {
    println!("| {measure} | {} | {baseline} | {managed} | {:.2} |", managed.count(), managed.ratio_to(baseline));
}

fn one_turn(node: &Node, pods: &Pods, manager: Manager, record: &mut Record) {
    let _running = manager.start(node);
    let (cue, cues) = mpsc::channel();
    let (pinned, ordinary) = thread::scope(|scope| {
        let ordinary = scope.spawn(|| start_ordinary(node, &pods.ordinary, cues, &mut record.ordinary_start));
        let pinned = record.rollout.time(|| roll(node, &pods.pinned, manager, cue));
        (pinned, ordinary.join().unwrap())
    });
    for container in pinned.iter().chain(&ordinary) {
        node.remove(&container.id).unwrap();
    }
}

/// Each container exits before the next is created, so one CPU to grant is enough. They are of one pod, as that
/// CPU is kept from other pods for a restart.
fn roll(node: &Node, pod: &Pod, manager: Manager, cue: Sender<()>) -> Vec<Container> {
    let mut exited = Vec::new();
    for index in 0..PINNED {
        if index % PINNED_PER_ORDINARY == 0 {
            cue.send(()).unwrap();
        }
        let container = node.run_in(pod, WORKLOAD).unwrap();
        let is_pinned = node.cpuset(&container).len() == 1;
        assert_eq!(is_pinned, manager != Manager::None, "a container is pinned if, and only if, there is a manager");
        node.stop(&container);
        exited.push(container);
    }
    exited
}

/// Starts one container at each cue, and leaves it running.
fn start_ordinary(node: &Node, pods: &[Pod], cues: Receiver<()>, times: &mut Samples) -> Vec<Container> {
    let mut started = Vec::new();
    for (pod, ()) in pods.iter().zip(cues) {
        started.push(times.time(|| node.run_in(pod, WORKLOAD).unwrap()));
    }
    started
}
