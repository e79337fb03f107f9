//! The reserved pool, mixed containers, room to grow, virtual machines, pause containers and waiting in order.

use super::model_node::{ModelNode, annotated, guaranteed, pod, policy};
use crate::engine::model::{CgroupPath, Container, Kind, KubeVirt, Millicores, Qos, TroubleKind, set};
use crate::engine::simulation::node::Cgroup;
use crate::engine::{Event, Input};

const TRUSTED: &str = "trustedNamespaces: [default]";

fn in_namespace(namespace: &str, mut container: Container) -> Container {
    container.pod.namespace = namespace.into();
    container
}

fn mixed(name: &str, millis: u64) -> Container {
    annotated(guaranteed(name, millis), "pool.corepin.nri", "mixed")
}

#[test]
fn system_pods_run_on_the_reserved_cpus_unless_they_are_pinned_or_corepin_itself() {
    let mut node = ModelNode::new("cores=8", "reserved: {cpus: 0-1, namespaces: [kube-system]}");
    let system = |name, millis| in_namespace("kube-system", guaranteed(name, millis));
    assert_eq!(node.start(system("dns", 1500)), "0-1");
    assert_eq!(node.start(system("router", 2000)), "2-3");
    assert_eq!(node.start(Container { name: "corepin".into(), ..system("own", 50) }), "0-1,4-7");
    assert_eq!(node.trouble(TroubleKind::ReservedPoolOverloaded), None);
    node.start(system("logs", 600));
    assert!(node.trouble(TroubleKind::ReservedPoolOverloaded).unwrap().contains("CPUs 0-1 request 2100m"));
    node.input(Input::Reload(policy("reserved: {cpus: 0-1}"))).unwrap();
    assert_eq!((node.cpus("dns").as_str(), node.trouble(TroubleKind::ReservedPoolOverloaded)), ("0-1,4-7", None));
}

#[test]
fn only_a_trusted_namespace_chooses_the_reserved_or_the_mixed_pool() {
    for (config, expected) in [(TRUSTED, ["0", "0-7"]), ("{}", ["1", "2-3"])] {
        let mut node = ModelNode::new("cores=8", config);
        let reserved = node.start(annotated(guaranteed("r", 1000), "pool.corepin.nri", "reserved"));
        assert_eq!([reserved, node.start(mixed("m", 2000))], expected);
        assert_eq!(node.told(Kind::AnnotationIgnored).len(), if config == TRUSTED { 0 } else { 2 });
    }
}

#[test]
fn a_mixed_container_has_its_whole_cpus_and_follows_the_shared_pool() {
    let mut node = ModelNode::new("cores=8", &format!("{TRUSTED}\npartitions: root"));
    node.start(guaranteed("web", 500));
    node.start(mixed("m", 2500));
    assert_eq!(node.start(guaranteed("g", 2000)), "3-4");
    assert_eq!([node.cpus("m"), node.cpus("web")], ["0-2,5-7", "0,5-7"]);
    assert_eq!(node.cgroups.partitions.iter().map(|one| one.cpus.to_string()).collect::<Vec<_>>(), ["3-4"]);
    node.resize("m", 3200);
    assert_eq!([node.cpus("m"), node.cpus("web")], ["0-2,5-7", "0,6-7"]);
    for keeps_state in [true, false] {
        node.restart(keeps_state);
        assert_eq!([node.cpus("m"), node.cpus("web")], ["0-2,5-7", "0,6-7"]);
    }
    node.resize("m", 900);
    assert_eq!(node.cpus("web"), "0-2,5-7");
}

#[test]
fn before_linux_6_2_a_mixed_container_shares_only_the_reserved_cpus() {
    let mut node = ModelNode::new("cores=8", TRUSTED);
    node.cgroups.is_old_kernel = true;
    assert_eq!(node.start(mixed("m", 2000)), "0-2");
    node.start(guaranteed("g", 2000));
    assert_eq!((node.cpus("m").as_str(), node.updates), ("0-2", 0));
}

#[test]
fn without_the_state_file_a_mixed_container_does_not_swap_its_cpu_with_the_reserved_one() {
    let mut node = ModelNode::new("cores=8", &format!("{TRUSTED}\nreserved: {{cpus: 1}}"));
    node.cgroups.is_old_kernel = true;
    assert_eq!(node.start(mixed("m", 1000)), "0-1");
    node.input(Input::Reload(policy(TRUSTED))).unwrap();
    assert_eq!(node.cpus("m"), "0-1");
    node.restart(false);
    assert_eq!(*node.engine.decider.ledger.containers.exclusive(), set("0"));
}

#[test]
fn a_mixed_container_that_loses_its_trust_gets_its_limit_back() {
    let mut node = ModelNode::new("cores=8", TRUSTED);
    node.start(mixed("m", 2500));
    node.input(Input::Reload(policy("{}"))).unwrap();
    assert!(node.engine.decider.ledger.containers.exclusive().is_empty());
    assert_eq!(node.cgroups.files[&CgroupPath::parse("/kubepods/podm/m").unwrap()].quota, Some(250_000));
}

#[test]
fn grow_to_finds_room_that_others_take_last() {
    let mut node = ModelNode::new("sockets=2,cores=6", "{}");
    assert_eq!(node.start(guaranteed("filler", 3000)), "1-3");
    assert_eq!(node.start(annotated(guaranteed("db", 2000), "grow-to.corepin.nri", "4")), "6-7");
    node.restart(true);
    assert_eq!([node.start(guaranteed("a", 2000)), node.start(guaranteed("b", 2000))], ["4-5", "10-11"]);
    assert_eq!(node.resize("db", 4000), "6-9");
    assert_eq!(node.resize("db", 2000), "6-7");
    assert_eq!(node.start(guaranteed("last", 2000)), "8-9", "room to grow refuses nobody");
}

#[test]
fn under_churn_growth_seldom_crosses_a_node_and_a_shrink_keeps_a_first_cpu() {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut node = ModelNode::new("sockets=2,nodes=4,cores=6,threads=2", "{}");
    let mut others: Vec<String> = Vec::new();
    let mut crossings = 0;
    for round in 0..40 {
        let first = set(&node.start(annotated(guaranteed("db", 2000), "grow-to.corepin.nri", "4")));
        for step in 0..10 {
            while node.engine.decider.ledger.containers.exclusive().len() > 40 {
                node.delete(&others.swap_remove(rng.usize(..others.len())));
            }
            others.push(format!("c{round}-{step}"));
            node.start(guaranteed(others.last().unwrap(), rng.u64(1..=6) * 1000));
        }
        let grown = set(&node.resize("db", 4000));
        crossings += usize::from(node.engine.decider.ledger.pools.topology().nodes_of(&grown).len() > 1);
        if round % 2 == 0 {
            node.restart(round % 4 == 0);
        }
        assert!(set(&node.resize("db", 1000)).is_subset(&first));
        node.delete("db");
    }
    assert!(crossings <= 2, "{crossings}");
}

#[test]
fn a_shrink_gives_up_its_first_cpus_for_better_aligned_ones() {
    let mut node = ModelNode::new("sockets=2,cores=4", "{}");
    node.start(guaranteed("filler", 2000));
    assert_eq!([node.start(guaranteed("db", 1000)), node.resize("db", 4000)], ["3", "3-6"]);
    assert_eq!(node.resize("db", 3000), "4-6");
}

#[test]
fn refused_containers_are_served_in_the_order_in_which_they_asked_where_they_fit() {
    let mut node = ModelNode::new("cores=5", "{}");
    node.start(guaranteed("a", 2000));
    node.start(guaranteed("b", 2000));
    for (name, millis) in [("huge", 4000), ("first", 2000), ("second", 2000)] {
        assert!(node.try_start(guaranteed(name, millis)).is_err());
    }
    node.delete("a");
    assert!(
        node.try_start(guaranteed("second", 2000))
            .unwrap_err()
            .to_string()
            .contains("behind pods that asked earlier for 2")
    );
    assert!(node.try_start(guaranteed("new", 1000)).is_err());
    assert_eq!(node.start(guaranteed("first", 2000)), "1-2");
    node.delete("b");
    assert!(node.try_start(guaranteed("new", 1000)).is_err());
    node.wait(61.0);
    assert_eq!(node.start(guaranteed("new", 1000)), "3", "the others have stopped asking");
}

#[test]
fn a_virtual_machine_is_never_started_shared_or_moved_by_a_reload() {
    let machine = |name, millis| {
        let mut container = annotated(guaranteed(name, millis), "pool.corepin.nri", "shared");
        container.pod.kubevirt = Some(KubeVirt::Launcher);
        container
    };
    let mut node = ModelNode::new("cores=6", "{kubevirt: true, onShortage: share}");
    assert_eq!(node.start(machine("vm", 2000)), "1-2");
    assert!(node.try_start(machine("large", 4000)).is_err());
    let refusal = node.input(Input::Reload(policy("{kubevirt: true, reserved: {cpus: 0-1}}"))).unwrap_err();
    assert!(refusal.to_string().contains("a virtual machine cannot be moved"), "{refusal}");
    assert_eq!(node.cpus("vm"), "1-2");
}

#[test]
fn a_pause_container_runs_on_the_reserved_cpus_until_unpin_all() {
    let mut node = ModelNode::new("cores=4", "{}");
    let pause = CgroupPath::parse("/kubepods/burstable/podweb/pause").unwrap();
    node.cgroups.files.insert(pause.clone(), Cgroup::default());
    let mut web = pod("web", Qos::Burstable, 100, 0);
    web.pod.pause_cgroup = Some(pause.clone());
    node.start(web);
    assert_eq!(node.cgroups.files[&pause].cpus, set("0"));
    node.cgroups.files.insert(pause.clone(), Cgroup::default());
    node.wait(11.0);
    assert_eq!(node.cgroups.files[&pause].cpus, set("0"));
    node.input(Input::UnpinAll).unwrap();
    assert_eq!(node.cgroups.files[&pause].cpus, set("0-3"));
}

#[test]
fn an_annotation_for_a_container_that_never_comes_is_reported_once() {
    let mut node = ModelNode::new("cores=4", "{}");
    node.start(annotated(guaranteed("typo", 1000), "pool.corepin.nri/container.ap", "shared"));
    node.start(annotated(guaranteed("right", 1000), "pool.corepin.nri/container.app", "shared"));
    node.wait(120.0);
    let told = node.told(Kind::AnnotationIgnored);
    assert!(told.len() == 1 && told[0].contains("no container named ap, only app"), "{told:?}");
}

#[test]
fn a_pod_keeps_its_turn_from_its_init_container_to_its_app() {
    let mut node = ModelNode::new("cores=5", "{}");
    let app = guaranteed("first", 4000);
    node.start(Container { id: "init".into(), name: "init".into(), ..app.clone() });
    assert!(node.try_start(guaranteed("second", 4000)).is_err());
    node.send(Event::Stop("init".into())).unwrap();
    assert_eq!(node.start(app), "1-4");
}

#[test]
fn a_restart_does_not_take_a_strict_shared_pool_for_the_grant_of_a_container_that_waits_in_it() {
    for more in ["namespaces: [kube-system]}", "}, shared: {locality: numa}"] {
        let mut node =
            ModelNode::new("sockets=2,cores=4", &format!("{{onShortage: share, reserved: {{strict: true, {more}}}"));
        node.start(guaranteed("web", 500));
        node.start(in_namespace("kube-system", guaranteed("dns", 100)));
        assert_eq!(node.start(guaranteed("large", 8000)), "1-7");
        node.restart(true);
        assert!(node.engine.decider.ledger.containers.exclusive().is_empty(), "{more}");
    }
}

#[test]
fn grow_to_does_not_take_room_that_it_can_do_without() {
    let mut node = ModelNode::new("sockets=2,cores=8", "{}");
    assert_eq!(node.start(annotated(guaranteed("a", 2000), "grow-to.corepin.nri", "8")), "8-9");
    node.start(guaranteed("filler", 5000));
    assert_eq!(node.start(annotated(guaranteed("b", 2000), "grow-to.corepin.nri", "4")), "6-7");
}

#[test]
fn the_load_on_the_reserved_cpus_counts_in_the_home_that_has_them() {
    let mut node =
        ModelNode::new("sockets=2,cores=4", "{reserved: {namespaces: [kube-system]}, shared: {locality: numa}}");
    node.start(in_namespace("kube-system", guaranteed("dns", 900)));
    assert_eq!(node.start(guaranteed("web", 500)), "4-7");
}

#[test]
fn a_pod_level_pod_with_nothing_left_makes_no_event_read_more_cgroups() {
    let reads_of_a_start = |with_that_pod: bool| {
        let mut node = ModelNode::new("cores=8", "{}");
        for number in 0..50 {
            node.start(pod(&format!("web-{number}"), Qos::Burstable, 10, 0));
        }
        let mut bare = guaranteed("db", 2000);
        bare.pod.request = Millicores(2000);
        for name in ["a", "b", "bare"].into_iter().filter(|_| with_that_pod) {
            let cgroup = CgroupPath::parse(&format!("/kubepods/poddb/{name}"));
            let resources = guaranteed(name, if name == "bare" { 2000 } else { 1000 }).resources;
            node.start(Container { id: name.into(), name: name.into(), cgroup, resources, ..bare.clone() });
        }
        node.cgroups.reads.set(0);
        node.start(pod("late", Qos::Burstable, 10, 0));
        node.cgroups.reads.get()
    };
    assert_eq!(reads_of_a_start(true), reads_of_a_start(false));
}
