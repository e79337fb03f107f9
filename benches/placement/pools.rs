//! Replays seeded churn against the decider, for what depends on more than one request: homes and room to grow.

use std::collections::BTreeMap;
use std::time::Duration;

use corepin::internals::{
    Annotations, Checkpoint, Container, CpuSet, Decider, Event, Input, Observed, Pod, Policy, Qos, Resources,
    SharedLocality, Topology, shared_pool, span,
};

use crate::SIZES;

const EVENTS: usize = 1000;
const GROWTHS: usize = 200;
/// How many other grants come and go between a container's start and its growth.
const GRANTS_BEFORE_GROWTH: usize = 20;

struct Node {
    decider: Decider,
    rng: fastrand::Rng,
    pinned: Vec<String>,
    shared: Vec<String>,
    serial: usize,
    grants: usize,
    misaligned: usize,
}

fn resources(request: u64, limit: u64) -> Resources {
    Resources { shares: request * 1024 / 1000, quota: (limit > 0).then_some(limit * 100), ..Resources::default() }
}

fn percent(part: usize, whole: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole as f64)
}

impl Node {
    fn new(topology: &Topology, locality: SharedLocality) -> Self {
        let mut policy = Policy::default();
        policy.shared.locality = locality;
        policy.reserved.cpus = Some(topology.cores[0].clone());
        let decider = Decider::new(topology.clone(), policy, Checkpoint::default());
        let rng = fastrand::Rng::with_seed(1);
        Self { decider, rng, pinned: Vec::new(), shared: Vec::new(), serial: 0, grants: 0, misaligned: 0 }
    }

    fn start(&mut self, qos: Qos, resources: Resources, grow_to: Option<usize>) -> String {
        self.serial += 1;
        let id = self.serial.to_string();
        let pod = Pod { sandbox: id.as_str().into(), uid: id.as_str().into(), qos: Some(qos), ..Pod::default() };
        let annotations = Annotations { grow_to, ..Annotations::default() };
        let container = Container { id: id.as_str().into(), pod, resources, annotations, ..Container::default() };
        self.send(Event::Create(container));
        let ledger = &self.decider.ledger;
        if let Some(grant) = ledger.containers.get(&id.as_str().into()).and_then(|entry| ledger.containers.grant(entry))
        {
            let span = span(ledger, grant);
            self.grants += 1;
            self.misaligned += usize::from(span.node_count > span.fewest_nodes || span.caches > span.fewest_caches);
        }
        id
    }

    fn send(&mut self, event: Event) {
        let decided = self.decider.decide(Duration::ZERO, &Observed::nothing_but(Input::Event(event)));
        assert_eq!(decided.refused, None, "the node is under half full");
    }

    fn delete(&mut self, id: &str) {
        self.send(Event::StopPod(id.into(), id.into()));
    }

    fn container(&self, id: &str) -> &Container {
        &self.decider.ledger.containers.get(&id.into()).unwrap().container
    }

    fn grant(&self, id: &str) -> CpuSet {
        let containers = &self.decider.ledger.containers;
        containers.granted(containers.get(&id.into()).unwrap())
    }

    fn resize(&mut self, id: &str, cpus: u64) -> CpuSet {
        let (before, asked) = (self.container(id).clone(), resources(cpus * 1000, cpus * 1000));
        self.send(Event::Resize(before.clone(), Box::new(asked.clone())));
        self.send(Event::PostResize(Container { resources: asked, ..before }));
        self.grant(id)
    }

    /// Starts a pinned container or, if that would take the node past 45%, stops one. Returns whether it started one.
    fn churn_pinned(&mut self) -> bool {
        let most = self.decider.ledger.pools.grantable().len() * 45 / 100;
        let sizes = SIZES.iter().filter(|(size, _)| *size <= most / 2);
        let sizes: Vec<usize> = sizes.flat_map(|(size, weight)| vec![*size; *weight]).collect();
        let count = sizes[self.rng.usize(..sizes.len())];
        let fits = self.decider.ledger.containers.exclusive().len() + count <= most;
        if fits {
            let id = self.start(Qos::Guaranteed, resources(count as u64 * 1000, count as u64 * 1000), None);
            self.pinned.push(id);
        } else {
            let id = self.pinned.swap_remove(self.rng.usize(..self.pinned.len()));
            self.delete(&id);
        }
        fits
    }

    /// The same for shared containers, which request up to 40% of the machine.
    fn churn_shared(&mut self) {
        let request = self.rng.choice([100, 100, 250, 250, 500, 500, 1000, 2000]).unwrap();
        let limit = request * self.rng.choice([0, 2, 4]).unwrap();
        let requested: u64 = self.shared.iter().map(|id| self.container(id).resources.request().0).sum();
        if requested + request <= self.decider.ledger.pools.machine().len() as u64 * 400 {
            let id = self.start(Qos::Burstable, resources(request, limit), None);
            self.shared.push(id);
        } else {
            let id = self.shared.swap_remove(self.rng.usize(..self.shared.len()));
            self.delete(&id);
        }
    }

    /// By id: each shared container's CPUs, its home, and its request.
    fn shared_containers(&self) -> BTreeMap<String, (CpuSet, Option<CpuSet>, u64)> {
        let Decider { ledger, sharing, .. } = &self.decider;
        let pool = shared_pool(ledger);
        let describe = |id: &String| {
            let entry = ledger.containers.get(&id.as_str().into()).unwrap();
            let home = sharing.homes.of(&entry.container).cloned();
            (id.clone(), (sharing.cpus(ledger, entry, &pool), home, entry.container.resources.request().0))
        };
        self.shared.iter().map(describe).collect()
    }
}

/// Those with several NUMA nodes and known caches, and large enough for the mix of requests.
fn large(topologies: &[Topology]) -> Vec<&Topology> {
    let has_parts = |topology: &Topology| topology.cpus_by_node().len() > 1 && !topology.llcs.is_empty();
    topologies.iter().filter(|topology| has_parts(topology) && topology.online.len() >= 32).collect()
}

pub fn homes(topologies: &[Topology]) {
    let topologies = large(topologies);
    println!("Shared containers on {} machines with several NUMA nodes, {EVENTS} events on each.\n", topologies.len());
    println!(
        "| `shared.locality` | NUMA nodes for each | Caches for each | Rewritten by a pinned start | Homes changed for \
         each event | Worst requests for each CPU |\n|---|--:|--:|--:|--:|--:|"
    );
    for locality in [SharedLocality::None, SharedLocality::Numa, SharedLocality::Cache] {
        let (mut seen, mut nodes, mut caches, mut moves, mut worst) = (0, 0, 0, 0, 0.0_f64);
        let (mut rewritten, mut beside_starts) = (0, 0);
        for topology in &topologies {
            let mut node = Node::new(topology, locality);
            (0..topology.online.len()).for_each(|_| node.churn_shared());
            for event in 0..EVENTS {
                let before = node.shared_containers();
                let is_pinned_start = event % 2 == 0 && node.churn_pinned();
                if event % 2 == 1 {
                    node.churn_shared();
                }
                // By cpuset: how many containers have it, and what they request.
                let mut alike: BTreeMap<CpuSet, (usize, u64)> = BTreeMap::new();
                for (id, (cpus, home, millis)) in node.shared_containers() {
                    let (count, requested) = alike.entry(cpus.clone()).or_default();
                    *count += 1;
                    *requested += millis;
                    let Some((had, had_home, _)) = before.get(&id) else { continue };
                    moves += usize::from(*had_home != home);
                    beside_starts += usize::from(is_pinned_start);
                    rewritten += usize::from(is_pinned_start && *had != cpus);
                }
                let mut requests: BTreeMap<usize, f64> = BTreeMap::new();
                for (cpus, (count, millis)) in alike {
                    seen += count;
                    nodes += count * topology.nodes_of(&cpus).len();
                    caches += count * topology.llcs.iter().filter(|cache| cache.intersects(&cpus)).count();
                    let share = millis as f64 / 1000.0 / cpus.len() as f64;
                    cpus.iter().for_each(|cpu| *requests.entry(cpu).or_default() += share);
                }
                worst = requests.into_values().fold(worst, f64::max);
            }
        }
        let each = |total: usize| total as f64 / seen as f64;
        println!(
            "| `{locality}` | {:.2} | {:.2} | {} | {:.2} | {worst:.2} |",
            each(nodes),
            each(caches),
            percent(rewritten, beside_starts),
            moves as f64 / (EVENTS * topologies.len()) as f64
        );
    }
    println!();
}

pub fn growth(topologies: &[Topology]) {
    let topologies = large(topologies);
    println!("A container goes from 2 CPUs to 4 and then to 1, {GROWTHS} times on each of those machines.\n");
    println!(
        "| `grow-to` | Growth crosses a NUMA node | On the worst machine | The last CPU is not one of the first two | \
         Misaligned grants, of all containers |\n|---|--:|--:|--:|--:|"
    );
    for grow_to in [None, Some(4)] {
        let (mut crossings, mut worst, mut left, mut grants, mut misaligned) = (0, 0, 0, 0, 0);
        for topology in &topologies {
            let mut node = Node::new(topology, SharedLocality::None);
            let mut crossings_here = 0;
            for _ in 0..GROWTHS {
                let id = node.start(Qos::Guaranteed, resources(2000, 2000), grow_to);
                let first = node.grant(&id);
                for _ in 0..GRANTS_BEFORE_GROWTH {
                    while !node.churn_pinned() {}
                }
                let grown = node.resize(&id, 4);
                crossings_here += usize::from(topology.nodes_of(&grown).len() > topology.nodes_of(&first).len());
                left += usize::from(!node.resize(&id, 1).is_subset(&first));
                node.delete(&id);
            }
            crossings += crossings_here;
            worst = worst.max(crossings_here);
            grants += node.grants;
            misaligned += node.misaligned;
        }
        let tries = GROWTHS * topologies.len();
        println!(
            "| {} | {} | {} | {} | {} |",
            grow_to.map_or("none".into(), |count| format!("`\"{count}\"`")),
            percent(crossings, tries),
            percent(worst, GROWTHS),
            percent(left, tries),
            percent(misaligned, grants)
        );
    }
    println!();
}
