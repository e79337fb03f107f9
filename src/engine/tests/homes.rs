//! `shared.locality`.

use super::model_node::{ModelNode, guaranteed, pod, policy};
use crate::engine::Input;
use crate::engine::model::{CgroupPath, Container, Kind, Locality, Qos, node_set, set};

/// Nodes 0-7, 8-15, 16-23 and 24-31, each with two caches.
const FOUR_NODES: &str = "sockets=2,nodes=2,caches=2,cores=4";

fn numa() -> ModelNode {
    ModelNode::new(FOUR_NODES, "shared: {locality: numa}")
}

fn burstable(name: &str, request: u64, limit: u64) -> Container {
    pod(name, Qos::Burstable, request, limit)
}

#[test]
fn homes_balance_requests_and_hold_the_limit_or_twice_the_request() {
    let mut node = numa();
    assert_eq!(node.start(burstable("a", 3000, 4000)), "0-7");
    assert_eq!(node.start(burstable("b", 2000, 0)), "8-15");
    assert_eq!(node.start(burstable("c", 5000, 0)), "16-31");
    assert_eq!(node.start(burstable("d", 100, 8000)), "8-15");
    assert_eq!(node.start(burstable("e", 100, 64_000)), "0-31");
    assert_eq!(node.start(pod("f", Qos::BestEffort, 0, 0)), "0-31");
}

#[test]
fn a_home_of_several_caches_stays_on_one_node() {
    let mut node = ModelNode::new(FOUR_NODES, "shared: {locality: cache}");
    assert_eq!(node.start(burstable("a", 1000, 4000)), "0-3");
    assert_eq!(node.start(burstable("b", 1000, 6000)), "8-15");
}

#[test]
fn a_home_is_on_the_nodes_that_the_memory_is_bound_to() {
    let mut bound = guaranteed("a", 500);
    bound.resources.mems = node_set("2");
    assert_eq!(numa().start(bound), "16-23");
}

#[test]
fn a_pinned_start_changes_only_the_homes_that_it_touches_and_its_exit_moves_nobody_back() {
    let mut node = numa();
    let names = ["a", "b", "c", "d"];
    names.iter().for_each(|name| _ = node.start(burstable(name, 1000, 4000)));
    let all = |node: &ModelNode| names.map(|name| node.cpus(name));
    assert_eq!(node.start(guaranteed("g", 2000)), "1-2");
    assert_eq!((all(&node), node.updates), (["0,3-7", "8-15", "16-23", "24-31"].map(String::from), 1));
    assert_eq!(node.start(guaranteed("h", 4000)), "4-7");
    assert_eq!(all(&node), ["8-15", "8-15", "16-23", "24-31"], "two CPUs do not hold a limit of four");
    for _ in 0..3 {
        node.delete("h");
        node.start(guaranteed("h", 4000));
    }
    assert_eq!(node.told(Kind::HomeChanged).len(), 1);
}

#[test]
fn containers_leave_a_home_whose_requests_a_grant_no_longer_leaves_room_for() {
    let mut node = numa();
    let names: Vec<String> = (0..16).map(|index| format!("c{index}")).collect();
    names.iter().for_each(|name| _ = node.start(burstable(name, 1000, 1000)));
    node.start(guaranteed("g", 6000));
    assert_eq!(names.iter().filter(|name| node.cpuset(name).is_subset(&set("0-7"))).count(), 2);
    assert_eq!(node.told(Kind::HomeChanged).len(), 2);
}

#[test]
fn homes_outlive_a_restart_also_without_the_state_file() {
    for keeps_state in [true, false] {
        let mut node = numa();
        for name in ["z", "y", "x", "w", "v"] {
            node.start(burstable(name, 500, 1000));
        }
        node.delete("y");
        node.start(guaranteed("g", 2000));
        let all = |node: &ModelNode| ["z", "x", "w", "v", "g"].map(|name| node.cpus(name));
        let before = all(&node);
        node.restart(keeps_state);
        assert_eq!(all(&node), before);
    }
}

#[test]
fn a_reload_gives_homes_changes_their_kind_and_ends_them() {
    let mut node = ModelNode::new(FOUR_NODES, "{}");
    node.start(burstable("a", 500, 1000));
    for (locality, cpus) in [("numa", "0-7"), ("cache", "0-3"), ("none", "0-31")] {
        node.input(Input::Reload(policy(&format!("shared: {{locality: {locality}}}")))).unwrap();
        assert_eq!(node.cpus("a"), cpus);
    }
}

/// Returns a node on which `a` and `e` share the first home, and fill it.
fn with_a_busy_home() -> ModelNode {
    let mut node = numa();
    for name in ["a", "b", "c", "d", "e"] {
        node.start(burstable(name, 500, 6000));
    }
    assert_eq!([node.cpus("a"), node.cpus("e")], ["0-7", "0-7"]);
    node.loads.extend([("a", (4.0, 0.4)), ("e", (4.0, 0.4))]);
    node
}

#[test]
fn one_of_two_that_wait_moves_after_a_while_and_then_both_stay() {
    let mut node = with_a_busy_home();
    node.wait(30.0);
    assert!(node.told(Kind::HomeChanged).is_empty());
    node.wait(20.0);
    assert_eq!([node.cpus("a"), node.cpus("e")], ["8-15", "0-7"]);
    node.loads.extend([("a", (6.0, 0.0)), ("e", (6.0, 0.0))]);
    node.wait(900.0);
    assert_eq!(node.told(Kind::HomeChanged).len(), 1);
}

#[test]
fn nobody_moves_when_every_home_is_busy_or_when_the_waiting_is_throttling() {
    let mut node = with_a_busy_home();
    node.loads.extend(["b", "c", "d"].map(|name| (name, (6.0, 0.0))));
    node.wait(120.0);
    assert!(node.told(Kind::HomeChanged).is_empty());
    let mut node = with_a_busy_home();
    node.loads = [("a", (6.0, 0.9)), ("e", (0.0, 0.0))].into();
    node.wait(120.0);
    assert!(node.told(Kind::HomeChanged).is_empty());
}

#[test]
fn a_container_that_fills_any_home_alone_gets_a_wider_one() {
    let mut node = numa();
    node.start(burstable("a", 1000, 0));
    for cpus in ["0-15", "0-23", "0-31"] {
        node.loads.insert("a", (node.cpuset("a").len() as f64, 0.5));
        node.wait(50.0);
        assert_eq!(node.cpus("a"), cpus);
    }
}

/// kubernetes/kubernetes#102324
#[test]
fn a_pods_containers_have_one_home_and_it_is_near_their_devices() {
    let mut node = numa();
    let app = burstable("a", 1000, 2000);
    let cgroup = CgroupPath::parse("/kubepods/burstable/poda/proxy");
    let proxy = Container { id: "proxy".into(), name: "proxy".into(), cgroup, ..app.clone() };
    assert_eq!([node.start(app), node.start(proxy)], ["0-7"; 2]);
    assert_eq!(node.start(Container { locality: Locality::on([3]), ..burstable("gpu", 1000, 2000) }), "24-31");
}
