//! Who lends to whom, and what ends a loan. The controller's own tests have the load traces.

use super::model_node::{ModelNode, annotated, guaranteed, pod, policy};
use crate::engine::model::{CgroupPath, Kind, KubeVirt, Qos, Time, TroubleKind, set};
use crate::engine::{Event, Input};

/// The lender has 4-7, `batch` is BestEffort, and the loan is in force.
fn lending(mode: &str) -> ModelNode {
    let mut node = ModelNode::new("sockets=2,cores=2,threads=2", &format!("lending: {mode}"));
    assert_eq!(node.start(guaranteed("lender", 4000)), "4-7");
    node.start(pod("batch", Qos::BestEffort, 0, 0));
    node.start(pod("web", Qos::Burstable, 500, 0));
    node.wait(7.0);
    node
}

#[test]
fn only_best_effort_borrows_and_neither_the_runtime_nor_an_operator_hears_of_it() {
    for (mode, cpus) in [("none", "0-3"), ("opt-in", "0-3"), ("spare", "0-3,6-7"), ("all", "0-7")] {
        let mut node = lending(mode);
        let told = node.notices.len();
        node.wait(30.0);
        assert_eq!([node.cpus("batch"), node.cpus("web"), node.cpus("lender")], [cpus, "0-3", "4-7"], "{mode}");
        node.loads.insert("lender", (4.0, 0.0));
        node.wait(0.1);
        assert_eq!(node.cpus("batch"), "0-3");
        node.send(Event::Stop("nobody".into())).unwrap();
        assert_eq!((node.updates, node.notices.len()), (0, told));
    }
}

#[test]
fn a_lender_can_opt_in_and_always_out() {
    for (mode, lend, cpus) in [("opt-in", "all", "0-3"), ("all", "none", "0-1"), ("none", "all", "0-1")] {
        let mut node = ModelNode::new("cores=2,threads=2", &format!("lending: {mode}"));
        node.start(annotated(guaranteed("lender", 2000), "lend.corepin.nri", lend));
        node.start(pod("batch", Qos::BestEffort, 0, 0));
        node.wait(7.0);
        assert_eq!(node.cpus("batch"), cpus);
        assert_eq!(node.told(Kind::AnnotationIgnored).len(), usize::from(mode == "none"));
    }
}

#[test]
fn a_pod_that_asks_for_quiet_cpus_does_not_lend_by_default() {
    for (key, cpus) in [("wake-latency.corepin.nri", "0-1"), ("grow-to.corepin.nri", "0-3")] {
        let mut node = ModelNode::new("cores=2,threads=2", "lending: all");
        node.start(annotated(guaranteed("lender", 2000), key, "2"));
        node.start(pod("batch", Qos::BestEffort, 0, 0));
        node.wait(7.0);
        assert_eq!(node.cpus("batch"), cpus);
    }
}

#[test]
fn half_a_core_and_a_virtual_machine_are_not_lent() {
    let mut node = ModelNode::new("cores=4,threads=2", "{lending: all, kubevirt: true}");
    assert_eq!(node.start(guaranteed("lender", 3000)), "1-3");
    let mut machine = guaranteed("vm", 2000);
    machine.pod.kubevirt = Some(KubeVirt::Launcher);
    assert_eq!(node.start(machine), "4-5");
    node.start(pod("batch", Qos::BestEffort, 0, 0));
    node.wait(7.0);
    assert_eq!(node.cpus("batch"), "0,2-3,6-7");
}

#[test]
fn a_loan_is_recalled_before_whatever_may_need_the_cpus() {
    type Cause = fn(&mut ModelNode);
    let causes: [(&str, Cause); 7] = [
        ("a grant", |node| _ = node.send(Event::Create(guaranteed("new", 1000)))),
        ("growth", |node| _ = node.resize("lender", 5000)),
        ("a reload", |node| _ = node.input(Input::Reload(policy("{lending: all, quota: keep}")))),
        ("partitions", |node| _ = node.input(Input::Reload(policy("{lending: all, partitions: root}")))),
        ("an exit of corepin", |node| _ = node.input(Input::Stopping)),
        ("a lost connection", |node| _ = node.input(Input::Disconnected)),
        ("a crash", |node| node.restart(false)),
    ];
    for (cause, happen) in causes {
        let mut node = lending("all");
        assert_eq!(node.cpus("batch"), "0-7");
        happen(&mut node);
        assert!(!node.cpuset("batch").intersects(&node.cpuset("lender")), "{cause}");
    }
}

#[test]
fn partitions_lend_nothing_and_say_so() {
    let node = lending("all\npartitions: root");
    assert_eq!(node.cpus("batch"), "0-3");
    assert!(node.trouble(TroubleKind::LendingUnavailable).unwrap().contains("partitions"));
}

#[test]
fn a_borrower_whose_cgroup_cannot_be_written_any_more_is_recalled_by_an_update() {
    let mut node = lending("all");
    node.cgroups.unwritable.insert(CgroupPath::parse("/kubepods/besteffort/podbatch/batch").unwrap());
    node.loads.insert("lender", (4.0, 0.0));
    node.wait(0.1);
    assert!(node.trouble(TroubleKind::CgroupsUnavailable).is_some());
    node.send(Event::Stop("nobody".into())).unwrap();
    assert_eq!(node.cpus("batch"), "0-3");
}

#[test]
fn nothing_is_sampled_without_a_borrower() {
    let mut node = lending("all");
    assert!(node.engine.next_sample().is_some());
    node.delete("batch");
    assert_eq!(node.engine.next_sample(), None);
}

#[test]
fn reclaimed_time_is_what_borrowers_had_beyond_the_shared_pool() {
    let mut node = lending("all");
    node.loads.extend([("lender", (1.0, 0.0)), ("web", (2.0, 0.0)), ("batch", (5.0, 0.0))]);
    node.wait(24.0);
    let before = node.engine.decider.sharing.lending.reclaimed();
    node.wait(100.0);
    assert_eq!((node.engine.decider.sharing.lending.reclaimed() - before).as_secs_f64().round(), 300.0);
}

#[test]
fn a_core_whose_other_thread_comes_online_is_no_longer_lent() {
    let mut node = ModelNode::new("cores=2,threads=2", "{lending: all, reserved: {cpus: 0-1}}");
    let whole = node.engine.decider.ledger.pools.topology().clone();
    node.input(Input::Hotplug(whole.without(&set("3")))).unwrap();
    assert_eq!(node.start(guaranteed("lender", 1000)), "2");
    node.start(pod("batch", Qos::BestEffort, 0, 0));
    node.wait(7.0);
    assert_eq!(node.cpus("batch"), "0-2");
    node.input(Input::Hotplug(whole)).unwrap();
    node.wait(7.0);
    assert_eq!(node.cpus("batch"), "0-1,3");
}

#[test]
fn the_back_off_outlasts_the_borrowers() {
    let mut node = lending("all");
    for (round, calm_for) in [10.0, 20.0].into_iter().enumerate() {
        node.loads.insert("lender", (4.0, 0.0));
        node.wait(0.2);
        node.loads.insert("lender", (0.0, 0.0));
        node.delete("batch");
        node.start(pod("batch", Qos::BestEffort, 0, 0));
        node.wait(calm_for - 2.0);
        assert_eq!(node.cpus("batch"), "0-3", "round {round}");
        node.wait(4.0);
        assert_eq!(node.cpus("batch"), "0-7", "round {round}");
    }
}

#[test]
fn the_status_shows_no_loan_that_the_cgroup_lacks() {
    let mut node = lending("all");
    let lent = |node: &ModelNode| node.engine.status(Time::ZERO, &node.cgroups).pools.lent.to_string();
    assert_eq!(lent(&node), "4-7");
    let cgroup = pod("batch", Qos::BestEffort, 0, 0).cgroup.unwrap();
    node.cgroups.files.get_mut(&cgroup).unwrap().cpus = set("0-3");
    assert_eq!(lent(&node), "");
}
