//! Replays seeded churn against corepin and a model of kubelet, and prints how well each aligns.
//!
//! `COREPIN_TOPOLOGIES` adds a directory of sysfs captures. Under `cargo test` it only checks the model.

mod kubelet;
mod pools;

use std::time::{Duration, Instant};

use corepin::internals::{CpuSet, Layout, MemoryRoom, Numa, Placement, Request, Shape, Sysfs, Topology, place};
use kubelet::{Kubelet, Options};

/// Request sizes and their weights.
const SIZES: [(usize, usize); 10] =
    [(1, 20), (2, 25), (3, 5), (4, 20), (6, 8), (8, 12), (12, 4), (16, 4), (24, 1), (32, 1)];
const OCCUPANCIES: [usize; 3] = [50, 75, 90];
const REQUESTS: usize = 3000;
const SYNTHETIC: [(&str, &str); 5] = [
    ("epyc-2s-384t-24l3", "sockets=2,caches=12,cores=8,threads=2,siblings=split"),
    ("epyc-2s-384t-nps4", "sockets=2,nodes=4,caches=3,cores=8,threads=2,siblings=split"),
    ("epyc-1s-128t-8l3", "caches=8,cores=8,threads=2,siblings=split"),
    ("xeon-2s-512t-snc4", "sockets=2,nodes=4,cores=32,threads=2,siblings=split"),
    ("arm-2s-192c", "sockets=2,cores=96"),
];

type Allocator<'a> = &'a dyn Fn(&CpuSet, usize) -> Option<CpuSet>;

struct Machine {
    layout: Layout,
    /// Everything but the first core.
    grantable: CpuSet,
    kubelet: Kubelet,
}

#[derive(Default)]
struct Tally {
    requests: usize,
    extra_nodes: usize,
    extra_caches: usize,
    misaligned: usize,
    shared_cores: usize,
    refused: usize,
    times: Vec<Duration>,
}

impl Machine {
    fn new(mut topology: Topology) -> Self {
        // kubelet knows nothing of isolcpus.
        topology.isolated = CpuSet::new();
        Self {
            grantable: &topology.online - &topology.cores[0],
            kubelet: Kubelet::new(&topology),
            layout: Layout::new(topology),
        }
    }

    fn corepin(&self, free: &CpuSet, count: usize, numa: Numa) -> Option<CpuSet> {
        let (none, room) = (&CpuSet::new(), &MemoryRoom::default());
        let rules = Placement { numa, ..Placement::default() };
        let request = Request {
            count,
            rules,
            free,
            grantable: &self.grantable,
            current: none,
            expected: none,
            pod: corepin::internals::RestOfPod { cpus: none, to_come: 0 },
            preferred: none,
            growth: none,
            bound_nodes: &Default::default(),
            near_nodes: &Default::default(),
            devices: &Default::default(),
            memory: &[],
            memory_room: room,
        };
        place(&self.layout, &request).ok()
    }

    fn kubelet_hinted(&self, free: &CpuSet, count: usize, most_nodes: usize) -> Option<CpuSet> {
        let hint = self.kubelet.hint(free, count);
        let options = Options { uncore: true, across_cores: false };
        (hint.len() <= most_nodes)
            .then(|| self.kubelet.packed(&(&hint.into_iter().collect::<CpuSet>() & free), count, options))
    }

    /// Every allocator sees the same arrivals and departures. Requests are at most `largest`, after `scale`.
    fn churn(&self, tally: &mut Tally, occupancy: usize, (scale, largest): (usize, usize), allocate: Allocator<'_>) {
        let target = (self.grantable.len() * occupancy / 100).max(1);
        let sizes = SIZES.iter().filter(|(size, _)| *size == 1 || size * scale <= largest.min(target / 2));
        let sizes: Vec<usize> = sizes.flat_map(|(size, weight)| vec![size * scale; *weight]).collect();
        let mut rng = fastrand::Rng::with_seed(occupancy as u64);
        let (mut free, mut live, mut used) = (self.grantable.clone(), Vec::<(usize, CpuSet)>::new(), 0);
        for _ in 0..REQUESTS {
            let count = sizes[rng.usize(..sizes.len())];
            while used + count > target {
                let (size, cpus) = live.swap_remove(rng.usize(..live.len()));
                (free, used) = (&free | &cpus, used - size);
            }
            let began = Instant::now();
            let cpus = allocate(&free, count).unwrap_or_default();
            tally.times.push(began.elapsed());
            assert!(cpus.is_empty() || (cpus.len() == count && cpus.is_subset(&free)));
            let (span, others) = (self.layout.span(&cpus, &self.grantable), &self.grantable - &free);
            let (extra_nodes, extra_caches) = (span.node_count > span.fewest_nodes, span.caches > span.fewest_caches);
            tally.requests += 1;
            tally.refused += usize::from(cpus.is_empty());
            tally.extra_nodes += usize::from(extra_nodes);
            tally.extra_caches += usize::from(extra_caches);
            tally.misaligned += usize::from(extra_nodes || extra_caches);
            tally.shared_cores += usize::from(
                self.layout.topology.cores.iter().any(|core| core.intersects(&cpus) && core.intersects(&others)),
            );
            (free, used) = (&free - &cpus, used + count);
            live.push((count, cpus));
        }
    }

    /// kubelet's default, its best settings and corepin; then the last two under `single-numa-node`.
    fn contest(&self, occupancies: &[usize]) -> [Tally; 5] {
        let largest_node =
            self.layout.topology.cpus_by_node().iter().map(|(_, cpus)| (cpus & &self.grantable).len()).max().unwrap();
        let contenders: [(usize, Allocator<'_>); 5] = [
            (usize::MAX, &|free, count| Some(self.kubelet.packed(free, count, Options::default()))),
            (usize::MAX, &|free, count| self.kubelet_hinted(free, count, usize::MAX)),
            (usize::MAX, &|free, count| self.corepin(free, count, Numa::BestEffort)),
            (largest_node, &|free, count| self.kubelet_hinted(free, count, 1)),
            (largest_node, &|free, count| self.corepin(free, count, Numa::SingleNode)),
        ];
        contenders.map(|(largest, allocate)| {
            let mut tally = Tally::default();
            occupancies.iter().for_each(|occupancy| self.churn(&mut tally, *occupancy, (1, largest), allocate));
            tally
        })
    }
}

fn machines() -> Vec<(String, Machine)> {
    let mut all = Vec::new();
    match std::env::var_os("COREPIN_TOPOLOGIES") {
        None => println!("Synthetic machines only: COREPIN_TOPOLOGIES is not set, so the captures are skipped.\n"),
        Some(dir) => {
            for capture in
                std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir())
            {
                let sys = tempfile::tempdir().unwrap();
                assert!(
                    std::process::Command::new("tar")
                        .arg("-xzf")
                        .arg(capture.join("sysfs.tar.gz"))
                        .arg("-C")
                        .arg(sys.path())
                        .status()
                        .unwrap()
                        .success()
                );
                all.push((
                    capture.file_name().unwrap().to_string_lossy().into_owned(),
                    Machine::new(Sysfs::new(sys.path()).topology().unwrap()),
                ));
            }
            assert!(!all.is_empty(), "COREPIN_TOPOLOGIES names a directory without captures");
        }
    }
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all.extend(SYNTHETIC.map(|(name, shape)| (name.to_owned(), Machine::new(shape.parse::<Shape>().unwrap().build()))));
    all
}

fn row(name: &str, contests: &[&[Tally; 5]]) {
    let shares = |contenders: std::ops::Range<usize>, count: fn(&Tally) -> usize| {
        let sum = |contender: usize, count: fn(&Tally) -> usize| {
            contests.iter().map(|tallies| count(&tallies[contender])).sum::<usize>() as f64
        };
        contenders
            .map(|contender| format!("{:.1}", 100.0 * sum(contender, count) / sum(contender, |tally| tally.requests)))
            .collect::<Vec<_>>()
            .join(" / ")
    };
    let cells = [
        shares(0..3, |t| t.extra_nodes),
        shares(0..3, |t| t.extra_caches),
        shares(0..3, |t| t.misaligned),
        shares(0..3, |t| t.shared_cores),
        shares(3..5, |t| t.refused),
    ];
    println!("| {name} | {} |", cells.join(" | "));
}

fn timing() {
    println!("\n| Machine | corepin median | corepin p99 | Model of kubelet's default, p99 |\n|---|--:|--:|--:|");
    for (shape, scale) in [
        ("sockets=2,caches=16,cores=8,threads=2", 1),
        ("sockets=2,nodes=4,caches=4,cores=8,threads=2", 1),
        ("sockets=128,caches=2,cores=2", 1),
        ("sockets=32,nodes=4,caches=4,cores=8,threads=2", 8),
    ] {
        let machine = Machine::new(shape.parse::<Shape>().unwrap().build());
        let (mut ours, mut theirs) = (Tally::default(), Tally::default());
        for occupancy in OCCUPANCIES {
            machine.churn(&mut ours, occupancy, (scale, usize::MAX), &|free, count| {
                machine.corepin(free, count, Numa::BestEffort)
            });
        }
        machine.churn(&mut theirs, 75, (scale, usize::MAX), &|free, count| {
            Some(machine.kubelet.packed(free, count, Options::default()))
        });
        let micros = |tally: &mut Tally, percent: usize| {
            let index = tally.times.len() * percent / 100;
            tally.times.select_nth_unstable(index).1.as_secs_f64() * 1e6
        };
        let topology = &machine.layout.topology;
        let name =
            format!("{} CPUs, {} nodes, {} caches", topology.online.len(), topology.nodes.len(), topology.llcs.len());
        println!(
            "| {name} | {:.1} µs | {:.1} µs | {:.0} µs |",
            micros(&mut ours, 50),
            micros(&mut ours, 99),
            micros(&mut theirs, 99)
        );
    }
}

fn main() {
    kubelet::check_worked_examples();
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    if !has("--bench") {
        return println!("the model of kubelet reproduces its worked examples");
    }
    let wants = |part: &str| has(part) || !["alignment", "pools", "timing"].into_iter().any(has);
    if wants("pools") {
        let topologies: Vec<Topology> = machines().into_iter().map(|(_, machine)| machine.layout.topology).collect();
        pools::homes(&topologies);
        pools::growth(&topologies);
    }
    if wants("alignment") {
        let machines = machines();
        println!("Percent of grants: kubelet's default / kubelet's best / corepin. Refusals: kubelet / corepin.\n");
        println!(
            "| Machine | Extra nodes | Extra caches | Either | Shares a core | Refused on one node |\n|---|--:|--:|--:|--:|--:|"
        );
        let results: Vec<_> = machines
            .into_iter()
            .map(|(name, machine)| (name, OCCUPANCIES.map(|occupancy| machine.contest(&[occupancy]))))
            .collect();
        results.iter().for_each(|(name, contests)| row(name, &contests.each_ref()));
        for (index, occupancy) in OCCUPANCIES.iter().enumerate() {
            row(
                &format!("all at {occupancy}%"),
                &results.iter().map(|(_, contests)| &contests[index]).collect::<Vec<_>>(),
            );
        }
        row("**all**", &results.iter().flat_map(|(_, contests)| contests).collect::<Vec<_>>());
        for (name, contests) in &results {
            let [default, best, ours] =
                [0, 1, 2].map(|contender| contests.iter().map(|tallies| tallies[contender].misaligned).sum::<usize>());
            if ours > best.min(default) {
                println!("\nWorse than kubelet on {name}: {ours} misaligned grants against {}", best.min(default));
            }
        }
    }
    if wants("timing") {
        timing();
    }
}
