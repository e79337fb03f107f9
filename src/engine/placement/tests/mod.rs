mod devices;

use super::*;
use crate::engine::model::policy::Smt;
use crate::engine::model::policy::{CoreKind, NodeOrder};
use crate::engine::model::{ORDINARY, Shape, Topology, node_set, set};

const D16: &str = "sockets=2,cores=4,threads=2,siblings=split";

/// A request, with everything but the count and the free CPUs left out until a test sets it.
#[derive(Default)]
struct Case {
    rules: Placement,
    current: CpuSet,
    expected: CpuSet,
    preferred: CpuSet,
    bound: NodeSet,
    near: NodeSet,
    devices: Locality,
    memory: Vec<MemoryNeed>,
    room: MemoryRoom,
}

fn machine(shape: &str) -> Topology {
    shape.parse::<Shape>().unwrap().build()
}

fn with(change: impl FnOnce(&mut Placement)) -> Case {
    let mut case = Case::default();
    change(&mut case.rules);
    case
}

impl Case {
    fn attempt(&self, layout: &Layout, free: &CpuSet, count: usize) -> Result<CpuSet, Shortage> {
        let request = Request {
            count,
            rules: self.rules,
            free,
            grantable: &layout.topology.online,
            current: &self.current,
            expected: &self.expected,
            pod: RestOfPod { cpus: &CpuSet::new(), to_come: 0 },
            preferred: &self.preferred,
            growth: &CpuSet::new(),
            bound_nodes: &self.bound,
            near_nodes: &self.near,
            devices: &self.devices,
            memory: &self.memory,
            memory_room: &self.room,
        };
        place(layout, &request)
    }

    /// The CPUs, or the label of the obstacle.
    fn on(&self, machine: &Topology, free: &str, count: usize) -> String {
        let outcome = self.attempt(&Layout::new(machine.clone()), &set(free), count);
        outcome.map_or_else(|shortage| shortage.obstacle.label().into(), |cpus| cpus.to_string())
    }
}

#[test]
fn whole_cores_go_first_and_a_stray_thread_is_used_up() {
    let walk_through = machine("cores=4,threads=2");
    assert_eq!(Case::default().on(&walk_through, "1-7", 2), "2-3");
    assert_eq!(Case::default().on(&walk_through, "1,4-7", 1), "1");
    assert_eq!(Case::default().on(&walk_through, "1-7", 3), "1-3");
}

#[test]
fn pack_takes_the_fullest_node_that_fits_and_balance_the_emptiest() {
    assert_eq!(Case::default().on(&machine(D16), "1-7,9-15", 2), "1,9");
    assert_eq!(with(|rules| rules.node_order = NodeOrder::Balance).on(&machine(D16), "1-7,9-15", 2), "4,12");
    // kubelet splits this one over both sockets.
    assert_eq!(Case::default().on(&machine(D16), "3-7,11-15", 4), "4-5,12-13");
}

#[test]
fn of_several_nodes_the_nearest_are_taken() {
    let machine = machine("sockets=2,nodes=2,cores=4");
    // Nodes 0 and 2 would fit more tightly, but 2 and 3 share a socket.
    assert_eq!(Case::default().on(&machine, "1-3,9-15", 6), "9-14");
}

#[test]
fn hard_numa_rules_refuse_what_best_effort_splits() {
    let (machine, free) = (machine(D16), "3,7,11,15");
    assert_eq!(Case::default().on(&machine, free, 4), free);
    for numa in [Numa::Restricted, Numa::SingleNode] {
        assert_eq!(with(|rules| rules.numa = numa).on(&machine, free, 4), "numa_alignment");
    }
    assert_eq!(with(|rules| rules.numa = Numa::Restricted).on(&machine, "0-15", 10), "0-4,8-12");
    assert_eq!(with(|rules| rules.numa = Numa::SingleNode).on(&machine, "0-15", 10), "numa_alignment");
}

#[test]
fn a_refusal_says_what_was_asked_and_what_is_free() {
    let shortage =
        with(|rules| rules.numa = Numa::SingleNode).attempt(&Layout::new(machine(D16)), &set("3,7,11,15"), 4);
    assert_eq!(
        shortage.unwrap_err().to_string(),
        "asked for 4 exclusive CPUs on at most 1 NUMA node, and 4 are free (node 0: 2, node 1: 2); lower the request, \
         free some CPUs or relax the numa rule"
    );
}

#[test]
fn whole_cores_never_gives_half_a_core_nor_more_than_was_asked() {
    let (machine, case) = (machine("cores=4,threads=2"), with(|rules| rules.smt = Smt::WholeCores));
    assert_eq!(case.on(&machine, "1-7", 4), "2-5");
    assert_eq!(case.on(&machine, "1-7", 3), "whole_cores");
    assert_eq!(case.on(&machine, "1,3,6-7", 4), "whole_cores");
}

#[test]
fn spread_takes_one_thread_of_each_core_and_combines_with_caches_and_distribution() {
    let mut case = with(|rules| rules.smt = Smt::Spread);
    assert_eq!(case.on(&machine("cores=4,threads=2"), "1-7", 3), "2,4,6");
    assert_eq!(case.on(&machine("cores=4,threads=2"), "0-7", 5), "0-2,4,6");
    assert_eq!(case.on(&machine("caches=2,cores=4,threads=2"), "4-15", 3), "8,10,12");
    case.rules.distribute = true;
    assert_eq!(case.on(&machine(D16), "0-15", 10), "0-8,12");
}

#[test]
fn distribute_splits_evenly_only_what_needs_several_nodes() {
    let mut case = with(|rules| rules.distribute = true);
    assert_eq!(case.on(&machine(D16), "0-15", 8), "0-3,8-11");
    assert_eq!(case.on(&machine(D16), "0-15", 10), "0-2,4-6,8-9,12-13");
    assert_eq!(case.on(&machine(D16), "3-7,11-15", 10), "3-7,11-15", "with no even split it packs");
    case.rules.smt = Smt::WholeCores;
    assert_eq!(
        case.on(&machine("sockets=2,nodes=2,cores=10,threads=2,siblings=split"), "0-79", 26),
        "0-6,10-15,40-46,50-55"
    );
}

#[test]
fn a_hybrid_processor_gives_one_kind_of_core() {
    let mut hybrid = machine("cores=8,threads=2");
    hybrid.cores = (0..4)
        .map(|core| set(&format!("{}-{}", core * 2, core * 2 + 1)))
        .chain((8..16).map(|cpu| [cpu].into_iter().collect()))
        .collect();
    hybrid.kinds = vec![set("0-7"), set("8-15")];
    assert_eq!(Case::default().on(&hybrid, "1-15", 4), "2-5");
    assert_eq!(Case::default().on(&hybrid, "6-15", 4), "8-11");
    assert_eq!(Case::default().on(&hybrid, "6-10", 4), "6-9");
    assert_eq!(with(|rules| rules.core_kind = CoreKind::Efficiency).on(&hybrid, "1-15", 2), "8-9");
    assert_eq!(with(|rules| rules.core_kind = CoreKind::Any).on(&hybrid, "0-9", 2), "8-9");
    assert_eq!(with(|rules| rules.smt = Smt::WholeCores).on(&hybrid, "2-15", 3), "8-10");
}

#[test]
fn isolcpus_serve_single_cpus_and_mix_only_as_a_last_resort() {
    let machine = Topology { isolated: set("5-7"), ..machine("cores=8") };
    assert_eq!(Case::default().on(&machine, "1-7", 1), "5");
    assert_eq!(Case::default().on(&machine, "1-7", 2), "1-2");
    assert_eq!(Case::default().on(&machine, "4-7", 2), "5-6");
    assert_eq!(Case::default().on(&machine, "4-7", 4), "4-7");
    assert_eq!(with(|rules| rules.isolcpus = Isolcpus::Prefer).on(&machine, "1-7", 3), "5-7");
    assert_eq!(with(|rules| rules.isolcpus = Isolcpus::Never).on(&machine, "4-7", 2), "insufficient_cpus");
}

#[test]
fn restricted_neither_counts_on_isolcpus_nor_mixes_them_in_to_stay_on_one_node() {
    let restricted = |isolcpus| with(|rules| (rules.numa, rules.isolcpus) = (Numa::Restricted, isolcpus));
    // An empty machine has four ordinary CPUs on node 0. Now there are two on each node.
    let one_node_isolates = Topology { isolated: set("6-7"), ..machine("sockets=2,cores=4") };
    assert_eq!(Case::default().on(&one_node_isolates, "2-7", 4), "2-5");
    assert_eq!(restricted(Isolcpus::Single).on(&one_node_isolates, "2-7", 4), "numa_alignment");
    assert_eq!(restricted(Isolcpus::Single).on(&one_node_isolates, "4-7", 4), "4-7", "nothing else is left");

    // Here four ordinary CPUs need two nodes even on an empty machine.
    let both_isolate = Topology { isolated: set("3,7"), ..machine("sockets=2,cores=4") };
    for isolcpus in [Isolcpus::Never, Isolcpus::Single, Isolcpus::Prefer] {
        assert_eq!(restricted(isolcpus).on(&both_isolate, "0-7", 4), Case::default().on(&both_isolate, "0-2,4-6", 4));
    }
}

#[test]
fn the_order_of_precedence_is_bound_nodes_then_expected_cpus_then_devices() {
    let (machine, mut case) = (machine(D16), Case { near: node_set("1"), ..Case::default() });
    assert_eq!(case.on(&machine, "1-7,9-15", 2), "4,12");
    assert_eq!(case.on(&machine, "1-3,7,9-11,15", 4), "1,7,9,15", "all that is near, and then the rest");
    case.expected = set("4-7,12-15");
    assert_eq!(case.on(&machine, "1-7,9-15", 2), "1,9");
    case.bound = node_set("1");
    assert_eq!(case.on(&machine, "1-7,9-15", 2), "4,12");
    assert_eq!(case.on(&machine, "1-4,9-11", 2), "bound_nodes");
}

#[test]
fn the_pods_own_parked_cpus_win_a_tie_and_nothing_more() {
    let case = Case { preferred: set("6,14"), ..Case::default() };
    assert_eq!(case.on(&machine(D16), "1-7,9-15", 2), "6,14");
    assert_eq!(case.on(&machine(D16), "1-3,6,9-11,14", 4), "1-2,9-10");
}

#[test]
fn growing_keeps_and_adds_the_nearest_and_shrinking_keeps_the_best_part() {
    let case = |current| Case { current: set(current), ..Case::default() };
    assert_eq!(case("6").on(&machine(D16), "1-5,7,9-15", 4), "4,6,12,14");
    assert_eq!(case("4-6,12-14").on(&machine(D16), "1-2,7,9-10,15", 10), "1,4-7,9,12-15");
    assert_eq!(case("3,5-6,14").on(&machine(D16), "1-2,9-10", 2), "6,14");
}

#[test]
fn memory_and_huge_pages_steer_the_choice_and_widen_the_binding() {
    let mut machine = machine("sockets=2,nodes=2,cores=2,memory=16");
    machine.nodes[2].hugepage_bytes.insert(1 << 30, 4 << 30);
    let need = |page_bytes, gib: u64| vec![MemoryNeed { page_bytes, bytes: gib << 30 }];
    assert_eq!(Case { memory: need(1 << 30, 2), ..Case::default() }.on(&machine, "0-7", 2), "4-5");

    let (layout, mut room) = (Layout::new(machine.clone()), MemoryRoom::default());
    room.claim(&room.charge(&layout, &set("0"), &need(ORDINARY, 12)).0);
    assert_eq!(room.charge(&layout, &set("1"), &need(ORDINARY, 4)).1, node_set("0"));
    assert_eq!(room.charge(&layout, &set("1"), &need(ORDINARY, 8)).1, node_set("0-1"));
    assert_eq!(room.charge(&layout, &set("1"), &need(ORDINARY, 99)).1, node_set("0-3"));
    assert_eq!(Case { memory: need(ORDINARY, 8), room, ..Case::default() }.on(&machine, "1-7", 1), "2");

    machine.nodes[0].has_memory = Some(false);
    let layout = Layout::new(machine);
    assert_eq!(MemoryRoom::default().charge(&layout, &set("0"), &need(ORDINARY, 1)).1, node_set("1"));
    // Nodes 0 and 1 have the same 16 GiB.
    let room = MemoryRoom::default().by_domain(&layout, &need(ORDINARY, 30));
    assert_eq!([room.fits(&[0, 1]), room.fits(&[1, 3])], [false, true]);
}

#[test]
fn no_set_of_cpus_spans_fewer_nodes_or_then_fewer_caches() {
    let mut shared_cache = machine("sockets=2,nodes=2,cores=3");
    shared_cache.llcs = shared_cache.packages.clone();
    let shapes =
        ["sockets=4,cores=3", "sockets=2,caches=3,cores=2", "sockets=3,caches=2,cores=1,threads=2", "caches=4,cores=3"];
    let machines = shapes
        .map(machine)
        .into_iter()
        .chain([shared_cache, machine("sockets=2,caches=2,cores=2,threads=2").without(&set("12-15"))]);
    let mut rng = fastrand::Rng::with_seed(5);
    for mut machine in machines {
        // Nearness outranks caches, and has its own test.
        machine.nodes.iter_mut().for_each(|node| node.distances.clear());
        machine.packages = vec![machine.online.clone()];
        let bits = |cpus: &CpuSet| cpus.iter().fold(0u32, |bits, cpu| bits | 1 << cpu);
        let (nodes, caches): (Vec<u32>, Vec<u32>) =
            (machine.nodes.iter().map(|node| bits(&node.cpus)).collect(), machine.llcs.iter().map(bits).collect());
        let spans =
            |subset: u32| [&nodes, &caches].map(|groups| groups.iter().filter(|group| **group & subset != 0).count());
        let layout = Layout::new(machine);
        for _ in 0..300 {
            let density = rng.u8(60..);
            let free: CpuSet = (0..12).filter(|_| rng.u8(..) < density).collect();
            let Some(count) = rng.choice(1..free.len() + 1) else { continue };
            let subsets =
                (0u32..1 << 12).filter(|subset| subset & !bits(&free) == 0 && subset.count_ones() as usize == count);
            let case = with(|rules| {
                (rules.smt, rules.node_order) =
                    if rng.bool() { (Smt::Pack, NodeOrder::Pack) } else { (Smt::Spread, NodeOrder::Balance) }
            });
            let chosen = case.attempt(&layout, &free, count).unwrap();
            assert!(chosen.len() == count && chosen.is_subset(&free));
            assert_eq!(Some(spans(bits(&chosen))), subsets.map(spans).min(), "{count} out of {free} gave {chosen}");
        }
    }
}

#[test]
fn on_many_nodes_the_fewest_are_still_taken() {
    let layout = Layout::new(machine("sockets=32,nodes=4,cores=8"));
    let mut rng = fastrand::Rng::with_seed(9);
    for _ in 0..100 {
        let free: CpuSet = (0..1024).filter(|_| rng.bool()).collect();
        let count = rng.usize(1..=free.len());
        let chosen = Case::default().attempt(&layout, &free, count).unwrap();
        let span = layout.span(&chosen, &free);
        assert_eq!((chosen.len(), span.node_count), (count, span.fewest_nodes));
    }
}
