//! Containers that stop and come back: parked CPUs, and what a restart is told.

use std::fs;

use serde_json::Value;

use crate::support::host::Host;
use crate::support::machine::{D16, W8};
use crate::support::{assert_contains, guaranteed};

/// A pod `db` on 4-5, where a new pod would get 2-3.
fn with_db_on_4_and_5() -> Host {
    let mut host = Host::new(W8, "");
    host.start("earlier", guaranteed(2000));
    assert_eq!(host.start("db", guaranteed(2000)), "4-5");
    host.delete("earlier");
    host
}

fn status_of(host: &Host, pod: &str) -> Value {
    host.corepin.status()["containers"].as_array().unwrap().iter().find(|one| one["pod"] == pod).unwrap().clone()
}

#[test]
fn a_container_that_exits_while_corepin_is_down_gets_its_cpus_back() {
    for restarts_while_down in [false, true] {
        let mut host = with_db_on_4_and_5();
        host.stop_corepin();
        host.stop("db");
        if restarts_while_down {
            host.start("db", guaranteed(2000));
            host.start_corepin();
        } else {
            host.start_corepin();
            // Its CPUs are parked, also across another restart of corepin.
            host.restart_corepin();
            host.start("db", guaranteed(2000));
        }
        assert_eq!(host.cpus("db"), "4-5");
    }
}

/// kubelet's `RestartAllContainers` removes a pod's containers before it makes them again.
#[test]
fn a_pod_whose_containers_are_all_removed_and_restarted_gets_its_cpus_back() {
    let mut host = Host::new(W8, "");
    let stop_and_remove = |host: &mut Host, name| {
        let stopped = host.stop(name);
        host.runtime.notify(11, "RemoveContainer", stopped.request());
    };
    host.start("earlier", guaranteed(2000));
    for round in 0..3 {
        assert_eq!(host.start("db/init", guaranteed(2000)), "4-5");
        stop_and_remove(&mut host, "db/init");
        assert_eq!(host.start("db/app", guaranteed(2000)), "4-5");
        stop_and_remove(&mut host, "db/app");
        if round == 0 {
            host.delete("earlier");
        }
    }
}

#[test]
fn parking_ends_when_the_pod_stops() {
    let mut host = Host::new(W8, "");
    host.start("a", guaranteed(2000));
    host.delete("a");
    assert_eq!(host.start("b", guaranteed(2000)), "2-3");
}

#[test]
fn parking_ends_when_a_synchronize_lacks_the_pod() {
    let mut host = Host::new(W8, "");
    host.start("a", guaranteed(2000));
    let stopped = host.stop("a");
    host.stop_corepin();
    host.runtime.pods.remove(&stopped.pod.id);
    host.start_corepin();
    assert_eq!(host.start("b", guaranteed(2000)), "2-3");
}

/// After a restart, containerd sends no event for the pods that it had before, and it lists stopped pods too.
#[test]
fn parking_ends_when_the_pods_cgroup_is_gone_although_no_event_says_so() {
    let mut host = Host::new(W8, "");
    host.start("a", guaranteed(2000));
    host.runtime.restart();
    host.reconnect();
    let stopped = host.stop("a");
    fs::remove_dir_all(stopped.cgroup.parent().unwrap()).unwrap();
    host.runtime.restart();
    host.reconnect();
    assert_eq!(host.start("b", guaranteed(2000)), "2-3");
}

#[test]
fn an_app_that_waits_after_its_init_container_is_pinned_when_cpus_come_free() {
    for corepin_restarts in [false, true] {
        let mut host = Host::new(W8, "onShortage: share");
        host.start("pod/init", guaranteed(2000));
        host.stop("pod/init");
        host.start("other", guaranteed(4000));
        assert_eq!(host.start("pod/app", guaranteed(6000)), "0-3");
        if corepin_restarts {
            host.restart_corepin();
        }
        host.delete("other");
        assert_eq!(host.cpus("pod/app"), "2-7");
    }
}

#[test]
fn a_restart_that_gets_other_cpus_is_told_so_and_is_not_degraded() {
    let mut host = Host::new(W8, "");
    host.start("a", guaranteed(2000));
    host.stop("a");
    host.reload("reserved: {cpus: 0-3}");
    assert_eq!(host.start("a", guaranteed(2000)), "4-5");
    assert_contains(&host.corepin.told("Pinned"), "the CPUs of its previous instance were taken");
    assert_eq!(status_of(&host, "a")["degraded"], Value::Null);
}

#[test]
fn a_restart_for_which_the_rules_were_waived_is_degraded_only_while_it_breaks_them() {
    let mut host = Host::new(W8, "");
    host.start("odd", guaranteed(1000));
    host.reload("placement: {smt: whole-cores}");
    host.stop("odd");
    // Its old CPU is taken, and it cannot be placed by the new rule.
    host.reload("placement: {smt: whole-cores}\nreserved: {cpus: 0-1}");
    assert_eq!(host.start("odd", guaranteed(1000)), "2");
    assert_contains(status_of(&host, "odd")["degraded"].as_str().unwrap(), "hard placement rules could not be met");
    host.reload("reserved: {cpus: 0-1}");
    assert_eq!(status_of(&host, "odd")["degraded"], Value::Null);
    host.restart_corepin();
    assert_eq!(status_of(&host, "odd")["degraded"], Value::Null);
}

/// After a reboot, pods can start before corepin does.
#[test]
fn a_cpus_variable_that_is_missing_or_wrong_is_reported_once() {
    let mut host = Host::new(D16, "");
    assert_eq!(host.start("right", guaranteed(2000)), "1,9");
    host.stop_corepin();
    host.start("early", guaranteed(2000));
    host.start_corepin();
    assert_eq!(
        host.corepin.told("StaleEnvironment"),
        "COREPIN_CPUS is not set, because corepin did not pin it at its creation; have it call sched_getaffinity, or \
         restart it"
    );
    host.restart_corepin();
    assert_eq!(host.corepin.log().matches("kind=\"StaleEnvironment\"").count(), 1);
    assert_contains(&host.corepin.run(&["explain", "early"]).stdout, "environment COREPIN_CPUS is not set");
    assert_eq!(status_of(&host, "right")["staleEnvironment"], Value::Null);

    host.reload("reserved: {cpus: '0-1,8-9'}");
    assert_contains(&host.corepin.told("StaleEnvironment"), "COREPIN_CPUS says 1,9, from its creation, but it has");
}
