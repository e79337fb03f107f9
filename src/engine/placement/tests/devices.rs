use super::*;
use crate::engine::model::DeviceKind::{Gpu, Network};

/// Four nodes of 16 CPUs: 0-15, 16-31, 32-47 and 48-63.
const FOUR_NODES: &str = "sockets=4,cores=8,threads=2";

fn with_locality(devices: Locality) -> Case {
    Case { near: devices.nodes.clone(), devices, ..Case::default() }
}

fn with_devices(nodes: &[usize]) -> Case {
    with_locality(Locality::on(nodes.iter().copied()))
}

/// How many CPUs it gets on each node.
fn split(case: &Case, free: &str, count: usize) -> Vec<usize> {
    let layout = Layout::new(machine(FOUR_NODES));
    layout.counts(&case.attempt(&layout, &set(free), count).unwrap()).0
}

#[test]
fn cpus_follow_the_number_of_devices_on_each_node() {
    assert_eq!(split(&with_devices(&[0, 1, 2, 3]), "1-63", 40), [10, 10, 10, 10]);
    assert_eq!(split(&with_devices(&[1, 1, 1, 3]), "1-63", 16), [0, 12, 0, 4]);
    assert_eq!(split(&with_devices(&[1, 1, 1, 1, 1, 1, 1, 3]), "1-63", 4), [0, 2, 0, 2], "no node goes without");
}

#[test]
fn what_a_node_has_no_room_for_goes_to_the_other_devices_and_then_to_the_nearest_node() {
    assert_eq!(split(&with_devices(&[0, 1, 2]), "14-63", 24), [2, 12, 10, 0]);
    assert_eq!(split(&with_devices(&[0, 1, 2]), "16-63", 24), [0, 12, 12, 0]);
    assert_eq!(split(&with_devices(&[0, 1]), "14-47", 24), [2, 16, 6, 0]);
}

#[test]
fn cores_are_split_only_where_a_node_would_get_nothing() {
    let mut case = with_devices(&[0, 1, 2, 3]);
    assert_eq!(split(&case, "0-63", 10), [4, 2, 2, 2]);
    assert_eq!(split(&case, "0-63", 9), [3, 2, 2, 2]);
    assert_eq!(split(&case, "0-63", 4), [1, 1, 1, 1]);
    case.rules.smt = Smt::WholeCores;
    assert_eq!(case.on(&machine(FOUR_NODES), "1-63", 4), "2-3,16-17");
    case.rules.smt = Smt::Spread;
    assert_eq!(split(&case, "0-63", 10), [3, 3, 2, 2]);
}

#[test]
fn fewer_cpus_than_nodes_stay_together_beside_the_most_devices() {
    let case = with_devices(&[0, 1, 2, 2]);
    assert_eq!(case.on(&machine(FOUR_NODES), "1-63", 2), "32-33");
    assert_eq!(case.on(&machine(FOUR_NODES), "1-32,48-63", 2), "2-3");
}

#[test]
fn the_hard_numa_rules_outrank_the_proportions() {
    let mut case = with_devices(&[0, 1, 2, 2, 3, 3]);
    case.rules.numa = Numa::SingleNode;
    assert_eq!(split(&case, "1-63", 8), [0, 0, 8, 0]);
    assert_eq!(case.on(&machine(FOUR_NODES), "1-63", 24), "numa_alignment");
    case.rules.numa = Numa::Restricted;
    assert_eq!(split(&case, "1-63", 24), [0, 0, 12, 12]);
    case.current = set("32-43,48-59");
    assert_eq!(split(&case, "1-31", 8), [0, 0, 8, 0]);
}

#[test]
fn a_resize_restores_the_proportions_as_far_as_it_can_without_moving() {
    let mut case = with_devices(&[1, 1, 1, 3]);
    case.current = set("16-21,48-49");
    assert_eq!(split(&case, "1-15,22-47,50-63", 16), [0, 12, 0, 4]);
    case.current = set("16-27,48-51");
    assert_eq!(split(&case, "1-15", 8), [0, 6, 0, 2]);
    case.current = set("2-3,48-55");
    assert_eq!(split(&case, "4-47,56-63", 16), [2, 6, 0, 8]);
}

#[test]
fn other_kinds_of_device_narrow_the_gpus_nodes_while_the_request_fits() {
    let case = with_locality(Locality::of([(Gpu, 1), (Gpu, 3), (Network, 2), (Network, 3)]));
    assert_eq!(split(&case, "1-63", 8), [0, 0, 0, 8]);
    assert_eq!(split(&case, "1-63", 24), [0, 12, 0, 12]);
    assert_eq!(split(&with_locality(Locality::of([(Gpu, 1), (Network, 2)])), "1-63", 8), [0, 8, 0, 0]);
}

#[test]
fn devices_break_no_rule_and_cause_a_refusal_only_under_a_hard_one() {
    let layout = Layout::new(machine(FOUR_NODES));
    let mut rng = fastrand::Rng::with_seed(12);
    for _ in 0..2000 {
        let nodes: Vec<usize> = (0..rng.usize(2..9)).map(|_| rng.usize(..5)).collect();
        let mut case = with_devices(&nodes);
        case.rules.numa = rng.choice([Numa::BestEffort, Numa::Restricted, Numa::SingleNode]).unwrap();
        case.rules.smt = rng.choice([Smt::Pack, Smt::Spread, Smt::WholeCores]).unwrap();
        let mut free: CpuSet = (0..64).filter(|_| rng.u8(..) < 200).collect();
        // A creation, and then a resize.
        for count in [rng.usize(1..30), rng.usize(1..40)] {
            let plain = Case { rules: case.rules, current: case.current.clone(), ..Case::default() };
            let Ok(cpus) = case.attempt(&layout, &free, count) else {
                // It is refused only if it fits nowhere, or under a hard rule nowhere on its devices' nodes.
                let near = &layout.topology.cpus_of(&nodes.iter().copied().collect()) & &free;
                let allowed = if case.rules.numa == Numa::BestEffort { &free } else { &near };
                assert!(plain.attempt(&layout, allowed, count).is_err(), "{count} out of {free} by {nodes:?}");
                break;
            };
            let span = layout.span(&cpus, &layout.topology.online);
            assert!(cpus.len() == count && cpus.is_subset(&(&free | &case.current)));
            assert!(cpus.is_subset(&case.current) || case.current.is_subset(&cpus));
            assert!(case.rules.smt != Smt::WholeCores || span.split_cores == 0);
            assert!(case.rules.numa != Numa::SingleNode || span.node_count == 1);
            assert!(
                case.rules.numa != Numa::Restricted
                    || count < case.current.len()
                    || span.node_count == span.fewest_nodes
            );
            free = &free - &cpus;
            case.current = cpus;
        }
    }
}

/// kubernetes/kubernetes#122295
#[test]
fn a_hard_rule_takes_those_of_the_devices_nodes_that_are_nearest_together() {
    let layout = Layout::new(machine("sockets=2,nodes=4,cores=8"));
    let mut case = with_devices(&[3, 4, 5, 6, 7]);
    case.rules.numa = Numa::Restricted;
    let cpus = case.attempt(&layout, &set("1-63"), 16).unwrap();
    assert!(cpus.is_subset(&set("32-63")), "{cpus} crosses sockets");
}
