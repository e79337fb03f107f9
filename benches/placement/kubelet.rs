//! A model of kubelet's static policy and of the Topology Manager's hint, as of Kubernetes 1.35.

use corepin::internals::{CpuSet, Topology};

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub uncore: bool,
    pub across_cores: bool,
}

pub struct Kubelet {
    nodes: Vec<CpuSet>,
    sockets: Vec<CpuSet>,
    caches: Vec<CpuSet>,
    cores: Vec<CpuSet>,
    threads: usize,
}

/// One allocation in progress.
struct Taking {
    free: CpuSet,
    taken: CpuSet,
    need: usize,
}

impl Taking {
    fn take(&mut self, cpus: &CpuSet) {
        self.free = &self.free - cpus;
        self.taken |= cpus;
        self.need -= cpus.len();
    }

    /// Each unit that is wholly free and no larger than what is still needed.
    fn take_whole(&mut self, units: Vec<CpuSet>) {
        for unit in units {
            if unit.len() <= self.need && unit.is_subset(&self.free) {
                self.take(&unit);
            }
        }
    }

    /// Goes through `outer` and lists each one's `units` that have a free CPU, fewest free first.
    fn tight(&self, outer: &[CpuSet], units: &[CpuSet]) -> Vec<CpuSet> {
        let mut listed = Vec::new();
        let mut seen = CpuSet::new();
        for outer in outer {
            let free = outer & &self.free;
            let mut inside: Vec<&CpuSet> =
                units.iter().filter(|unit| unit.intersects(&free) && !unit.intersects(&seen)).collect();
            inside.sort_by_cached_key(|unit| (*unit & &self.free).len());
            inside.iter().for_each(|unit| seen |= unit);
            listed.extend(inside.into_iter().cloned());
        }
        listed
    }
}

impl Kubelet {
    pub fn new(machine: &Topology) -> Self {
        Self {
            nodes: machine.cpus_by_node().into_iter().map(|(_, cpus)| cpus).collect(),
            sockets: machine.packages.clone(),
            caches: if machine.llcs.is_empty() { machine.packages.clone() } else { machine.llcs.clone() },
            cores: machine.cores.clone(),
            threads: machine.online.len() / machine.cores.len(),
        }
    }

    pub fn packed(&self, free: &CpuSet, count: usize, options: Options) -> CpuSet {
        let (outer, inner) = if self.sockets.len() >= self.nodes.len() {
            (&self.nodes, &self.sockets)
        } else {
            (&self.sockets, &self.nodes)
        };
        let everything = [free.clone()];
        let outers = |taking: &Taking| taking.tight(&everything, outer);
        let inners = |taking: &Taking| taking.tight(&outers(taking), inner);
        let cores = |taking: &Taking| taking.tight(&inners(taking), &self.cores);
        let mut taking = Taking { free: free.clone(), taken: CpuSet::new(), need: count };

        taking.take_whole(outers(&taking));
        taking.take_whole(inners(&taking));
        if options.uncore {
            let nodes =
                |taking: &Taking| if std::ptr::eq(outer, &self.nodes) { outers(taking) } else { inners(taking) };
            self.by_cache(&mut taking, &|taking| taking.tight(&nodes(taking), &self.caches));
        }
        if !options.across_cores && taking.need > 0 {
            taking.take_whole(cores(&taking));
        }
        if taking.need > 0 {
            let groups = if options.across_cores { taking.tight(&everything, &self.sockets) } else { cores(&taking) };
            let singles = groups
                .iter()
                .flat_map(CpuSet::iter)
                .filter(|cpu| taking.free.contains(*cpu))
                .take(taking.need)
                .collect();
            taking.take(&singles);
        }
        taking.taken
    }

    fn by_cache(&self, taking: &mut Taking, caches: &dyn Fn(&Taking) -> Vec<CpuSet>) {
        let average = self.caches.iter().map(CpuSet::len).sum::<usize>() / self.caches.len();
        for cache in caches(taking) {
            if taking.need >= average {
                taking.take_whole(caches(taking));
            }
            if taking.need == 0 {
                return;
            }
            let free = &cache & &taking.free;
            let first_cores =
                self.cores.iter().filter(|core| core.intersects(&free)).take(taking.need.div_ceil(self.threads));
            let mut collected = &first_cores.collect::<CpuSet>() & &free;
            if taking.need % 2 == 1 && self.threads > 1 && collected.len() > taking.need {
                collected = collected.iter().take(collected.len() - 1).collect();
            }
            if collected.len() == taking.need {
                taking.take(&collected);
            }
        }
    }

    /// The winning hint: the fewest nodes with room, and of those the smallest bit mask.
    pub fn hint(&self, free: &CpuSet, count: usize) -> Vec<&CpuSet> {
        let room: Vec<usize> = self.nodes.iter().map(|node| (node & free).len()).collect();
        let most = |below: usize, nodes: usize| {
            let mut room = room[..below].to_vec();
            room.sort_unstable();
            room.iter().rev().take(nodes).sum::<usize>()
        };
        let size = (1..=room.len()).find(|size| most(room.len(), *size) >= count).unwrap();
        let mut need = count;
        let highest_first = (0..size).rev().map(|others| {
            let node = (others..room.len()).find(|&node| room[node] + most(node, others) >= need).unwrap();
            need = need.saturating_sub(room[node]);
            &self.nodes[node]
        });
        highest_first.collect()
    }

    /// `distribute-cpus-across-numa`, in groups of `group` CPUs.
    fn distributed(&self, free: &CpuSet, count: usize, group: usize) -> CpuSet {
        let taking = Taking { free: free.clone(), taken: CpuSet::new(), need: count };
        let nodes = taking.tight(&taking.tight(std::slice::from_ref(free), &self.sockets), &self.nodes);
        let room: Vec<usize> = nodes.iter().map(|node| (node & free).len()).collect();
        let per_node = self.nodes.iter().map(CpuSet::len).sum::<usize>().div_ceil(group).div_ceil(self.nodes.len());
        let subsets = |of: &[usize]| {
            let pick = |mask: usize| {
                of.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1).map(|(_, node)| *node).collect()
            };
            let mut all: Vec<Vec<usize>> = (0..1 << of.len()).map(pick).collect();
            all.sort_by_key(|subset| (std::cmp::Reverse(subset.len()), subset.clone()));
            all
        };
        for size in (count / group).div_ceil(per_node)..=nodes.len().min(count / group) {
            let share = count / size / group * group;
            let mut plans = Vec::new();
            for set in subsets(&(0..nodes.len()).collect::<Vec<_>>())
                .into_iter()
                .filter(|set| set.len() == size && set.iter().all(|node| room[*node] >= share))
            {
                for extra in subsets(&set).into_iter().filter(|extra| !extra.is_empty()) {
                    let mut shares: Vec<usize> =
                        (0..nodes.len()).map(|node| if set.contains(&node) { share } else { 0 }).collect();
                    extra.iter().cycle().take((count - size * share) / group).for_each(|node| shares[*node] += group);
                    plans.extend(shares.iter().zip(&room).all(|(share, room)| share <= room).then_some(shares));
                }
            }
            // The sum left is the same for all, so the least sum of squares is the least deviation.
            let unevenness = |shares: &Vec<usize>| {
                shares.iter().zip(&room).map(|(share, room)| (room - share).pow(2)).sum::<usize>()
            };
            if let Some(shares) = plans.into_iter().min_by_key(unevenness) {
                let parts: Vec<CpuSet> = nodes
                    .iter()
                    .zip(shares)
                    .map(|(node, share)| self.packed(&(node & free), share, Options::default()))
                    .collect();
                return parts.iter().collect();
            }
        }
        self.packed(free, count, Options::default())
    }
}

/// Facts from kubelet's own allocation tests.
pub fn check_worked_examples() {
    let shape = |shape: &str| shape.parse::<corepin::internals::Shape>().unwrap().build();
    let set = |list: &str| list.parse::<CpuSet>().unwrap();
    let mut interleaved = shape("sockets=2,cores=3,threads=2,siblings=split");
    interleaved.packages = vec![set("0,2,4,6,8,10"), set("1,3,5,7,9,11")];
    interleaved.nodes.iter_mut().zip(&interleaved.packages).for_each(|(node, cpus)| node.cpus = cpus.clone());
    let [a, b, c, d] = [
        shape("cores=4,threads=2,siblings=split"),
        interleaved,
        shape("sockets=2,nodes=2,cores=10,threads=2,siblings=split"),
        shape("caches=4,cores=4"),
    ]
    .map(|machine| Kubelet::new(&machine));
    let (plain, uncore, across_cores) = (
        Options::default(),
        Options { uncore: true, across_cores: false },
        Options { uncore: false, across_cores: true },
    );
    for (machine, options, free, count, expected) in [
        (&a, plain, "1,3,5-7", 1, "6"),
        (&a, plain, "0-3,6", 2, "2,6"),
        (&b, plain, "1-5,7-11", 1, "2"),
        (&b, plain, "0-11", 8, "0-2,4,6-8,10"),
        (&c, plain, "1-39,41-79", 60, "10-39,50-79"),
        (&d, uncore, "1-15", 10, "1-2,4-11"),
        (&b, across_cores, "0-11", 3, "0,2,4"),
        (&b, plain, "1,3-5,7,9-11", 4, "1,4,7,10"),
    ] {
        assert_eq!(machine.packed(&set(free), count, options), set(expected), "{count} out of {free}");
    }
    assert_eq!(c.distributed(&set("0-79"), 26, 2), set("0-6,10-15,40-46,50-55"));
    // Nodes {1,2} beat {0,3}.
    assert_eq!(c.hint(&set("0,10-12,20-22,30-34"), 6), [&c.nodes[2], &c.nodes[1]]);
}
