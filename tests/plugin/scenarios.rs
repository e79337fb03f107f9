//! Failures that users of other CPU managers have reported, each with its report.
//! Those about reading odd machines are also among the unit tests of `sysfs`.

use std::fs;

use crate::support::host::Host;
use crate::support::machine::{D16, Machine, S8, W8, put};
use crate::support::nri::{Cpu, Created};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, cpus, guaranteed, until};

fn s8() -> Host {
    Host::new(S8, "reserved: {cpus: '0,4'}")
}

fn d16(more: &str) -> Host {
    Host::new(D16, &format!("reserved: {{cpus: '0,8'}}\n{more}"))
}

/// kubernetes/kubernetes#107074
#[test]
fn the_cpus_of_a_deleted_pod_come_back_without_a_further_event() {
    let mut host = s8();
    host.start("b", burstable(500));
    host.start("g", guaranteed(2000));
    until(1, || host.saved_state()["containers"].as_object().map_or(0, |grants| grants.len()));
    host.delete("g");
    assert_eq!(host.cpus("b"), "0-7");
    until("{} []", || format!("{} {}", host.saved_state()["containers"], host.saved_state()["parked"]));
}

/// kubernetes/kubernetes#112228
#[test]
fn init_containers_strand_no_cpus() {
    let mut host = Host::new(S8, "reserved: {cpus: 0}");
    for pod in ["a", "b", "c"] {
        host.start(&format!("{pod}/init"), guaranteed(1000).in_pod_of(2000));
        host.stop(&format!("{pod}/init"));
        host.start(pod, guaranteed(2000));
    }
    assert_eq!([host.exclusive(), host.start("last", guaranteed(1000))], ["1-3,5-7", "4"]);
}

/// kubernetes/kubernetes#119442
#[test]
fn a_sidecar_shares_no_cpus_with_the_app() {
    let mut host = s8();
    let ask = |millis| guaranteed(millis).in_pod_of(6000);
    host.start("pod/init", ask(4000));
    host.stop("pod/init");
    let (sidecar, app) = (host.start("pod/sidecar", ask(2000)), host.start("pod/app", ask(4000)));
    assert_eq!(&cpus(&sidecar) ^ &cpus(&app), cpus("1-3,5-7"));
    host.stop("pod/sidecar");
    assert_eq!([host.start("pod/sidecar", ask(2000)), host.cpus("pod/app")], [sidecar, app]);
}

/// kubernetes/kubernetes#91668
#[test]
fn a_restarted_container_keeps_its_pinning() {
    let mut host = s8();
    let before = host.start("g", guaranteed(4000));
    let old = host.stop("g");
    assert_eq!(host.start("g", guaranteed(4000)), before);
    host.runtime.notify(11, "RemoveContainer", old.request());
    assert_eq!((cpus(&before).len(), host.exclusive()), (4, before));
}

/// containerd/containerd#8426
#[test]
fn removal_events_may_vanish_after_a_runtime_restart() {
    let mut host = s8();
    host.start("b", burstable(500));
    host.start("g1", guaranteed(2000));
    host.start("g2", guaranteed(2000));
    host.runtime.restart();
    host.runtime.exit("g1");
    host.reconnect();
    assert_eq!(host.cpus("b"), "0-1,3-5,7");
    host.stop("g2");
    assert_eq!(host.cpus("b"), "0-7");
}

/// containerd/containerd#11217
#[test]
fn containers_that_start_while_the_plugin_is_away_are_put_right() {
    let mut host = s8();
    assert_eq!(host.start("g1", guaranteed(2000)), "1,5");
    host.stop_corepin();
    assert_eq!([host.start("b", burstable(500)), host.start("g2", guaranteed(2000))], ["0-7"; 2]);
    host.start_corepin();
    assert_eq!(["g1", "g2", "b"].map(|name| host.runtime.instances[name].cpu.cpus.clone()), ["1,5", "2,6", "0,3-4,7"]);
    assert_eq!(host.runtime.last_updates, 2);
}

/// containerd/containerd#10773
#[test]
fn a_reply_that_came_too_late_is_made_good() {
    let mut host = s8();
    let late = host.runtime.prepare("g", &guaranteed(2000));
    host.runtime.wire().call::<Created>("CreateContainer", &late.request()).unwrap();
    host.runtime.wire = None;
    assert_eq!(host.launch("g", late).unwrap(), "0-7");
    host.reconnect();
    assert_eq!([host.cpus("g"), host.exclusive(), host.quota("g")], ["1,5", "1,5", "max"]);
}

/// containerd/containerd#13733
#[test]
fn reloads_never_call_an_old_runtime() {
    let mut host = s8();
    host.start("b", burstable(500));
    for round in 0..4 {
        host.reload(&format!("reserved: {{cpus: '0,4', strict: {}}}", round % 2 == 0));
        host.start("g", guaranteed(2000));
        host.resize("g", 3000).unwrap();
        host.delete("g");
        assert_eq!(host.runtime.instances["b"].cpu.cpus, ["1-3,5-7", "0-7"][round % 2]);
    }
    assert!(!host.runtime.wire().has_calls());
}

/// containers/nri-plugins#92
#[test]
fn taking_a_node_away_in_the_configuration_never_stops_the_plugin() {
    let without_node_1 = "reserved: {cpus: '0,4-8,12-15'}";
    for (across_restart, node_0_full) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut host = d16("");
        host.start("filler", guaranteed(6000));
        assert_eq!(host.start("g", guaranteed(3000)), "4-5,12");
        if !node_0_full {
            host.delete("filler");
        }
        if across_restart {
            host.stop_corepin();
        }
        host.corepin.configure(without_node_1);
        if across_restart {
            host.start_corepin();
        }
        if !node_0_full {
            until("1-2,9", || host.cpus("g"));
            continue;
        }
        match across_restart {
            true => assert_contains(&host.corepin.run(&["status"]).stdout, "it stays on the reserved CPUs 4-5,12"),
            false => {
                until(true, || host.corepin.trouble("ConfigRejected").contains("too few are free to move it"));
                assert_eq!(host.corepin.status()["pools"]["reserved"], "0,8");
            }
        }
        assert_eq!(host.cpus("g"), "4-5,12");
        host.delete("filler");
        until("1-2,9", || host.cpus("g"));
    }
}

/// kubernetes-sigs/dra-driver-cpu#140
#[test]
fn a_second_manager_is_reported_and_its_update_is_no_resize() {
    let mut host = s8();
    host.start("g", guaranteed(2000));
    host.runtime.begin_resize("g", Cpu { cpus: "0-7".into(), shares: None, ..Cpu::default() }).unwrap();
    host.runtime.confirm_resize("g");
    assert_eq!([host.cpus("g"), host.exclusive()], ["1,5"; 2]);
    assert_contains(&host.corepin.told("ManagerConflict"), "set kubelet's cpuManagerPolicy to none");

    host.set_kubelet_policy("static");
    host.runtime.begin_resize("g", Cpu { cpus: "0-7".into(), ..Cpu::default() }).unwrap();
    assert_eq!(host.runtime.last_updates, 0);
    assert_contains(&host.corepin.trouble("Standby"), "set cpuManagerPolicy to none");
}

/// kubernetes/kubernetes#84333
#[test]
fn the_machines_cpu_count_may_change() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.set_online("0-3");
    host.start_corepin();
    host.start("b", burstable(500));
    assert_eq!(host.start("g", guaranteed(2000)), "2-3");
    host.stop_corepin();
    host.set_online("0-7");
    host.start_corepin();
    assert_eq!([host.cpus("g"), host.cpus("b")], ["2-3", "0-1,4-7"]);

    host.set_online("0-6");
    assert_eq!([host.start("new", burstable(500)), host.cpus("b")], ["0-1,4-6"; 2]);
    host.set_online("0-2,4-6");
    until(["2,6", "0-1,4-5"], || [host.cpus("g"), host.cpus("b")]);
    host.set_online("0,2");
    until(["2", "0"], || [host.cpus("g"), host.cpus("b")]);
    assert_contains(&host.corepin.told("Degraded"), "it has 1 of its 2 CPUs");
    host.set_online("0-7");
    until(["2-3", "0-1,4-7"], || [host.cpus("g"), host.cpus("b")]);
}

/// kubernetes/kubernetes#127262
#[test]
fn a_resize_changes_the_cpuset() {
    let mut host = s8();
    host.start("b", burstable(500));
    assert_eq!(host.start("g", guaranteed(2000)), "1,5");
    for (millis, g, b, quota) in [
        (3000, "1-2,5", "0,3-4,6-7", "max"),
        (1000, "1", "0,2-7", "max"),
        (1500, "0-7", "0-7", "150000"),
        (2000, "1,5", "0,2-4,6-7", "max"),
    ] {
        assert_eq!([host.resize("g", millis).unwrap(), host.cpus("b"), host.quota("g")], [g, b, quota], "{millis}m");
    }
    assert_contains(&host.resize("g", 7000).unwrap_err(), "asked for 7 exclusive CPUs");
    assert_eq!([host.cpus("g"), host.exclusive(), host.cpus("b")], ["1,5", "1,5", "0,2-4,6-7"]);
}

/// kubernetes/kubernetes#123530
#[test]
fn pinning_is_not_all_or_nothing_for_a_pod() {
    let mut host = d16("");
    let ask = |millis| guaranteed(millis).in_pod_of(8000).annotated("pool.corepin.nri/container.sidecar", "shared");
    assert_eq!([host.start("pod/main", ask(6000)), host.start("pod/sidecar", ask(2000))], ["4-6,12-14", "0-3,7-11,15"]);
    assert_eq!(host.start("opt-in", burstable(2000).annotated("pool.corepin.nri", "exclusive")), "0-3,7-11,15");
    assert_contains(&host.corepin.told("AnnotationIgnored"), "the namespace is not in trustedNamespaces");
    host.reload("reserved: {cpus: '0,8'}\ntrustedNamespaces: [default]");
    assert_eq!(host.cpus("opt-in"), "7,15");
    host.reload("reserved: {cpus: '0,8'}");
    host.restart_corepin();
    assert_eq!(host.cpus("opt-in"), "7,15", "a reload moves nobody");
}

/// kubernetes/kubernetes#53323
#[test]
fn core_ids_may_repeat() {
    let mut host = Host::before_corepin(CONTAINERD, D16, "reserved: {cpus: '0,8'}");
    (0..16).for_each(|cpu| {
        put(host.corepin.path(&format!("sys/devices/system/cpu/cpu{cpu}/topology/core_id")), (cpu % 4).to_string())
    });
    fs::remove_dir_all(host.corepin.path("sys/devices/system/node/node1")).unwrap();
    put(host.corepin.path("sys/devices/system/node/node0/cpulist"), "0-15");
    host.start_corepin();
    assert_eq!(host.start("g", guaranteed(2000)), "1,9");
}

/// kubernetes/kubernetes#113781
#[test]
fn numa_ids_may_be_sparse() {
    let mut host = Host::before_corepin(CONTAINERD, D16, "memory: local");
    let node = |id| host.corepin.path(&format!("sys/devices/system/node/node{id}"));
    fs::rename(node(1), node(8)).unwrap();
    host.start_corepin();
    assert_eq!([host.start("g", guaranteed(8000)), host.file("g", "cpuset.mems")], ["4-7,12-15", "8"]);
}

/// kubernetes/kubernetes#87862
#[test]
fn isolcpus_are_for_pinned_containers() {
    let mut host = Host::new(Machine { cores: 8, threads: 1, isolated: "5-7", ..W8 }, "placement: {isolcpus: prefer}");
    assert_eq!(host.start("b", burstable(500)), "0-4");
    assert_eq!(
        [host.start("one", guaranteed(1000)), host.start("three", guaranteed(3000)), host.cpus("b")],
        ["5", "1-3", "0,4"]
    );
}

/// kubernetes/kubernetes#141196
#[test]
fn the_shared_pool_is_never_empty() {
    for order in [["b", "g"], ["g", "b"]] {
        let mut host = Host::new(S8, "reserved: {cpus: '0,4', strict: true}");
        order
            .iter()
            .for_each(|name| drop(host.start(name, if *name == "b" { burstable(500) } else { guaranteed(6000) })));
        host.restart_corepin();
        assert_eq!([host.cpus("b"), host.cpus("g")], ["0,4", "1-3,5-7"]);
        assert_contains(&host.corepin.trouble("SharedPoolEmpty"), "run on the reserved CPUs 0,4");
    }
}

/// kubernetes/kubernetes#84869
#[test]
fn alignment_refusals_leak_nothing_however_often_they_are_retried() {
    let mut host = d16("");
    assert_eq!(
        [host.start("first", guaranteed(4000)), host.start("second", guaranteed(6000))],
        ["1-2,9-10", "4-6,12-14"]
    );
    let strict = guaranteed(4000).annotated("numa.corepin.nri", "single-numa-node");
    for _ in 0..100 {
        assert_contains(&host.try_start("strict", strict.clone()).unwrap_err(), "4 are free (node 0: 2, node 1: 2)");
    }
    assert_eq!(host.start("soft", guaranteed(4000)), "3,7,11,15");
    assert_contains(&host.corepin.told("Degraded"), "it spans 2 NUMA nodes where 1 would do");
    host.delete("first");
    assert_eq!(host.start("strict", strict), "1-2,9-10");
}

/// kubernetes/kubernetes#77073
#[test]
fn nobody_gets_an_update_that_it_does_not_need() {
    let mut host = Host::before_corepin(CONTAINERD, S8, "reserved: {cpus: '0,4'}");
    host.corepin.set("AUDIT_INTERVAL", "0.1");
    host.start_corepin();
    host.start("g", guaranteed(2000));
    host.start("b", burstable(500));
    std::thread::sleep(std::time::Duration::from_millis(600));
    host.reload("reserved: {cpus: '0,4'} # again");
    host.restart_corepin();
    host.start("second", guaranteed(2000));
    assert_eq!((host.updates("g"), host.updates("b"), host.quota("b")), (0, 1, "50000".into()));
}

/// opencontainers/runc#1605. `hack/e2e-numa` has the real daemon-reload.
#[test]
fn values_that_something_else_overwrites_are_repaired_and_reported() {
    let mut host = Host::before_corepin(CONTAINERD, S8, "");
    host.corepin.set("AUDIT_INTERVAL", "0.1");
    host.start_corepin();
    host.start("g", guaranteed(2000));
    host.tamper("g", "cpuset.cpus", "0-7");
    host.tamper("g", "../cpu.max", "200000 100000");
    until(["1,5", "max"], || [host.cpus("g"), host.pod_quota("g")]);
    assert_contains(
        &host.corepin.told("Repaired"),
        "its cgroup had CPUs 0-7 instead of 1,5: something else changed it",
    );
    host.start("b", burstable(500));
    assert_eq!(host.updates("g"), 0, "the runtime's record was right all along");
}

/// koordinator-sh/koordinator#489
#[test]
fn a_pinned_container_has_no_quota_at_either_level() {
    let mut host = s8();
    host.start("pod/g", guaranteed(1000).in_pod_of(1500));
    host.start("pod/helper", guaranteed(500).in_pod_of(1500));
    host.tamper("pod/g", "../cpu.max", "250000 100000");
    host.resize("pod/g", 2000).unwrap();
    assert_eq!([host.quota("pod/g"), host.quota("pod/helper"), host.pod_quota("pod/g")], ["max", "50000", "max"]);
}

/// cri-o/cri-o#9251. `hack/e2e-numa` has the real crun.
#[test]
fn no_quota_never_stays_a_tiny_one_and_can_be_switched_off() {
    let mut host = s8();
    let g = host.runtime.prepare("g", &guaranteed(2000));
    host.runtime.create("g", g).unwrap();
    host.runtime.make_cgroup("g");
    host.tamper("g", "cpu.max", "1000 100000");
    host.runtime.start_hook("g");
    assert_eq!(host.quota("g"), "max");
    host.reload("quota: keep");
    host.start("kept", guaranteed(2000));
    assert_eq!([host.quota("g"), host.pod_quota("g"), host.quota("kept")], ["200000"; 3]);
}
