//! The walk-through on a real runtime, scaled to this machine. `hack/demo` runs it.

mod support;

use support::node::{Container, Node};
use support::{Cpus, burstable, guaranteed, list, until};

struct Demo<'a> {
    node: &'a Node,
    /// Each running container, and how many CPUs of its own it is due.
    running: Vec<(&'static str, Container, usize)>,
}

impl Demo<'_> {
    fn start(&mut self, name: &'static str, whole_cpus: usize) {
        let ask = if whole_cpus == 0 { burstable(500) } else { guaranteed(whole_cpus as i64 * 1000) };
        self.running.push((name, self.node.start(name, ask), whole_cpus));
    }

    /// Prints the kernel's view, and panics if that is not what was promised.
    fn show(&self, step: &str) {
        println!("\n{step}\n  {:8} {:14} {:19} quota", "pod", "cpuset.cpus", "Cpus_allowed_list");
        let grants: Vec<Cpus> = self
            .running
            .iter()
            .filter(|(.., due)| *due > 0)
            .map(|(_, container, _)| self.node.cpuset(container))
            .collect();
        let exclusive: Cpus = grants.iter().flatten().copied().collect();
        assert_eq!(exclusive.len(), grants.iter().map(Cpus::len).sum::<usize>(), "two grants overlap");
        for (name, container, due) in &self.running {
            if *due == 0 {
                until(&self.node.online - &exclusive, || self.node.cpuset(container));
            }
            let (cpuset, allowed, quota) =
                (self.node.cpuset(container), self.node.allowed(container), container.quota());
            println!(
                "  {name:8} {:14} {:19} {}",
                list(&cpuset),
                list(&allowed),
                quota.map_or("none".into(), |micros| format!("{}m", micros / 100))
            );
            assert_eq!(allowed, cpuset, "{name} runs outside its cgroup's CPUs");
            assert!(
                *due == 0 || (cpuset.len() == *due && quota.is_none() && !cpuset.contains(&0)),
                "{name} is not pinned"
            );
        }
    }
}

fn main() {
    let node = Node::new();
    let corepin = node.started_corepin("reserved: {cpus: 0}");
    let mut demo = Demo { node: &node, running: Vec::new() };
    println!("This machine has CPUs {}. CPU 0 is reserved.", list(&node.online));
    match (node.online.len() - 2).min(2) {
        0 => println!("That leaves one to grant, so the walk-through's first pod is left out."),
        size => {
            demo.start("db", size);
            demo.show(&format!("A Guaranteed pod that asks for {size} gets CPUs of its own."));
        }
    }
    demo.start("web-1", 0);
    demo.start("web-2", 0);
    demo.show("Two 500m pods run on everything that is not granted.");
    demo.start("cache", 1);
    demo.show("A 1-CPU Guaranteed pod starts, and the two have made room before it does.");
    println!("\n$ corepin status\n{}", corepin.run(&["status"]).stdout.trim_end());
    let (_, cache, _) = demo.running.pop().unwrap();
    node.stop(&cache);
    demo.show("It exits, and they have its CPU back.");
    println!("\nThe kernel agreed at every step.");
}
