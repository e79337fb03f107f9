//! Who is pinned, and what becomes of CPUs and quotas through a container's life.

use crate::support::host::Host;
use crate::support::machine::{D16, Machine, S8, W8, put};
use crate::support::stand_in::{CONTAINERD, CONTAINERD_2_3, CRIO, cpu_of};
use crate::support::{assert_contains, burstable, cpus, guaranteed, until};

#[test]
fn the_walk_through() {
    for flavour in [CONTAINERD, CONTAINERD_2_3, CRIO] {
        let mut host = Host::on(flavour, W8, "");
        assert_eq!(host.start("db", guaranteed(2000)), "2-3");
        assert_eq!(host.start("web-1", burstable(500)), "0-1,4-7");
        assert_eq!(host.start("web-2", guaranteed(500)), "0-1,4-7");
        assert_eq!(host.start("cache", guaranteed(1000)), "1");
        assert_eq!([host.cpus("web-1"), host.cpus("web-2")], ["0,4-7"; 2]);
        host.stop("cache");
        assert_eq!([host.cpus("web-1"), host.cpus("web-2"), host.cpus("db")], ["0-1,4-7", "0-1,4-7", "2-3"]);
        // On CRI-O an update to a terminating container would stall the node.
        assert_eq!((host.updates("db"), host.updates("web-1")), (0, if flavour.name == "cri-o" { 0 } else { 2 }));
    }
}

#[test]
fn a_pinned_container_learns_its_cpus_and_loses_its_quota() {
    let mut host = Host::new(D16, "");
    host.start("db", guaranteed(8000));
    host.start("web", guaranteed(500));
    assert_eq!(host.runtime.instances["db"].container.env, ["COREPIN_CPUS=4-7,12-15", "COREPIN_NUMA_NODES=1"]);
    assert!(host.runtime.instances["web"].container.env.is_empty());
    assert_eq!(
        [host.quota("db"), host.pod_quota("db"), host.quota("web"), host.pod_quota("web")],
        ["max", "max", "50000", "50000"]
    );
}

#[test]
fn class_and_shares_decide_and_the_quota_does_not() {
    let mut host = Host::new(W8, "");
    assert_eq!(host.start("burstable", burstable(2000)), "0-7");
    let mut classless = host.runtime.prepare("classless", &guaranteed(2000));
    classless.pod.linux.as_mut().unwrap().cgroup_parent = "/k8s.io".into();
    assert_eq!(host.launch("classless", classless).unwrap(), "0-7");
    let mut unlimited = host.runtime.prepare("no-cfs", &guaranteed(2000));
    unlimited.cpu.quota = Some(0);
    assert_eq!(host.launch("no-cfs", unlimited).unwrap(), "2-3");
}

#[test]
fn an_init_containers_late_stop_costs_the_app_nothing() {
    let mut host = Host::new(W8, "");
    assert_eq!(host.start("pod/init", guaranteed(6000)), "2-7");
    let init = host.runtime.exit("pod/init");
    assert_eq!(host.start("pod/app", guaranteed(6000)), "2-7");
    host.runtime.report_stop(&init);
    assert_eq!(host.exclusive(), "2-7");
}

/// The pod is deleted, and the runtime has not said so yet.
fn delete_in_silence(host: &mut Host, name: &str) {
    std::fs::remove_dir_all(host.runtime.exit(name).cgroup.parent().unwrap()).unwrap();
}

#[test]
fn another_pods_late_stop_causes_no_refusal() {
    let mut host = Host::new(W8, "");
    host.start("job", guaranteed(6000));
    delete_in_silence(&mut host, "job");
    assert_eq!(host.start("db", guaranteed(6000)), "2-7");
}

#[test]
fn another_pods_late_stop_causes_no_fallback() {
    let mut host = Host::new(Machine { cores: 8, threads: 1, isolated: "6-7", ..W8 }, "");
    assert_eq!(host.start("job", guaranteed(4000)), "1-4");
    delete_in_silence(&mut host, "job");
    assert_eq!(host.start("db", guaranteed(3000)), "1-3", "it must not be mixed with isolated CPUs");

    let mut host = Host::new(D16, "memory: local");
    let large = || guaranteed(2000).with_memory(12 << 30);
    ["job", "other"].iter().for_each(|name| drop(host.start(name, large())));
    host.runtime.exit("job");
    host.start("db", large());
    assert_eq!(host.file("db", "cpuset.mems"), "0");
}

#[test]
fn parked_cpus_are_shared_but_never_granted_to_another_pod() {
    let mut host = Host::new(W8, "");
    host.start("web", burstable(500));
    assert_eq!(host.start("a", guaranteed(2000)), "2-3");
    host.stop("a");
    assert_eq!(host.cpus("web"), "0-7");
    assert_eq!(host.start("b", guaranteed(2000)), "4-5");
    host.restart_corepin();
    assert_eq!(host.start("c", guaranteed(2000)), "6-7");
    assert_contains(&host.try_start("d", guaranteed(2000)).unwrap_err(), "2 that other pods keep for a restart");
    assert_eq!(host.start("a", guaranteed(2000)), "2-3");
    host.delete("a");
    assert_eq!(host.start("d", guaranteed(2000)), "2-3");
}

#[test]
fn a_pod_that_waits_in_the_shared_pool_does_not_take_the_cpus_of_one_that_crashes() {
    let mut host = Host::new(W8, "onShortage: share");
    assert_eq!(host.start("db", guaranteed(6000)), "2-7");
    host.start("waiting", guaranteed(2000));
    for _ in 0..3 {
        host.stop("db");
        assert_eq!(host.exclusive(), "");
        assert_eq!([host.start("db", guaranteed(6000)), host.cpus("waiting")], ["2-7", "0-1"]);
    }
}

#[test]
fn a_refusal_says_what_is_free_and_changes_nothing() {
    let mut host = Host::new(W8, "");
    host.start("web", burstable(500));
    host.start("db", guaranteed(4000));
    let refusal = host.try_start("big", guaranteed(4000)).unwrap_err();
    assert_eq!(
        refusal,
        "corepin: container app asked for 4 exclusive CPUs, and 3 are free; lower the request or free some CPUs"
    );
    assert_eq!((host.exclusive(), host.updates("web")), ("2-5".into(), 1));
    assert_contains(&host.corepin.run(&["status"]).stdout, "Refused: default/big/app: asked for 4");
}

#[test]
fn on_shortage_share_pins_the_longest_waiting_when_cpus_come_free() {
    let mut host = Host::new(W8, "onShortage: share");
    host.start("db", guaranteed(6000));
    assert_eq!([host.start("first", guaranteed(4000)), host.start("second", guaranteed(4000))], ["0-1"; 2]);
    assert_eq!(host.quota("first"), "400000");
    host.delete("db");
    assert_eq!([host.cpus("first"), host.quota("first"), host.cpus("second")], ["2-5", "max", "0-1,6-7"]);
}

#[test]
fn freed_cpus_are_shared_only_once_the_container_has_left_them() {
    let mut host = Host::new(W8, "");
    host.start("web", burstable(500));
    assert_eq!(host.start("db", guaranteed(4000)), "2-5");
    host.runtime.begin_resize("db", cpu_of(&guaranteed(2000))).unwrap();
    assert_eq!([host.cpus("db"), host.cpus("web"), host.exclusive()], ["2-3", "0-1,6-7", "2-5"]);
    host.runtime.confirm_resize("db");
    assert_eq!(host.cpus("web"), "0-1,4-7");
}

#[test]
fn a_resize_by_restart_keeps_the_old_cpus_too() {
    let mut host = Host::new(S8, "");
    host.start("other", guaranteed(2000));
    assert_eq!(host.start("db", guaranteed(2000)), "2,6");
    host.delete("other");
    host.stop("db");
    assert_eq!(host.start("db", guaranteed(4000)), "1-2,5-6");
}

#[test]
fn a_resize_does_not_bring_the_quota_back() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    host.resize("db", 2000).unwrap();
    assert_eq!((host.quota("db"), host.runtime.instances["db"].cpu.quota), ("max".into(), Some(-1)));
    host.tamper("db", "../cpu.max", "400000 100000");
    host.resize("db", 4000).unwrap();
    assert_eq!([host.quota("db"), host.pod_quota("db")], ["max", "max"]);

    // kubelet copies the limit from the runtime's record into the pod's status, so the record keeps it for now.
    host.set_kubelet_policy("none");
    host.resize("db", 3000).unwrap();
    assert_eq!((host.quota("db"), host.runtime.instances["db"].cpu.quota), ("max".into(), Some(300_000)));
}

#[test]
fn a_shared_containers_resize_is_left_alone_unless_its_record_is_stale() {
    let mut host = Host::new(W8, "enforcement: direct");
    host.start("web", guaranteed(500));
    host.resize("web", 600).unwrap();
    assert_eq!(host.updates("web"), 0, "naming it would cost it its swap limit");
    host.start("db", guaranteed(2000));
    assert_eq!((host.resize("web", 700).unwrap(), host.updates("web")), ("0-1,4-7".into(), 1));
}

#[test]
fn the_pods_quota_comes_back_for_a_container_that_has_none() {
    let mut host = Host::new(W8, "");
    host.start("pod/app", guaranteed(2000).in_pod_of(2500));
    host.start("pod/sidecar", guaranteed(500).in_pod_of(2500));
    assert_eq!(host.pod_quota("pod/app"), "max");
    host.restart_corepin();
    let mut debugger = host.runtime.prepare("pod/debugger", &guaranteed(0).in_pod_of(2500));
    debugger.cpu.quota = None;
    host.launch("pod/debugger", debugger).unwrap();
    assert_eq!(host.pod_quota("pod/app"), "250000");
    host.stop("pod/debugger");
    assert_eq!(host.pod_quota("pod/app"), "max");
}

#[test]
fn kubelets_reservation_is_the_default_and_displaces_nobody() {
    let mut host = Host::new(S8, "");
    assert_eq!(host.start("db", guaranteed(2000)), "1,5");
    put(host.corepin.path("kubelet/config.yaml"), "reservedSystemCPUs: 0-2");
    assert_eq!([host.start("new", guaranteed(2000)), host.cpus("db")], ["3,7", "1,5"]);
    assert_eq!(host.corepin.status()["pools"]["reserved"], "0-2");
}

#[test]
fn it_stands_by_under_kubelets_static_policy_and_takes_over_without_moving_anyone() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.set_kubelet_policy("static");
    host.start_corepin();
    for (name, ask, cpus) in [("db", guaranteed(2000), "5,7"), ("web", burstable(500), "0-4,6")] {
        let mut instance = host.runtime.prepare(name, &ask);
        instance.cpu.cpus = cpus.into();
        assert_eq!(host.launch(name, instance).unwrap(), cpus);
    }
    assert_eq!(host.start("left-alone", burstable(500)), "0-7");

    std::fs::remove_file(host.corepin.path("kubelet/cpu_manager_state")).unwrap();
    host.restart_corepin();
    assert_eq!(host.corepin.status()["state"], "standby");
    host.set_kubelet_policy("none");
    until("0-4,6", || host.cpus("left-alone"));
    assert_eq!([host.cpus("db"), host.cpus("web"), host.exclusive()], ["5,7", "0-4,6", "5,7"]);
}

#[test]
fn the_pods_root_cgroup_bounds_the_machine() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.set("AUDIT_INTERVAL", "0.1");
    host.start_corepin();
    put(host.corepin.path("cgroup/kubepods/cpuset.cpus"), "0-3");
    assert_eq!(host.start("web", burstable(500)), "0-3");
    assert_contains(
        &host.corepin.trouble("CpusUnavailable"),
        "CPUs 4-7 are online but not in the pods' root cgroup; restart kubelet",
    );
    put(host.corepin.path("cgroup/kubepods/cpuset.cpus"), "0-7");
    until("0-7", || host.cpus("web"));
}

#[test]
fn containers_resized_to_their_pods_first_size_are_all_adopted() {
    let mut host = Host::new(W8, "");
    for name in ["pod/a", "pod/b"] {
        host.start(name, guaranteed(1000).in_pod_of(2000));
        host.resize(name, 2000).unwrap();
    }
    let before = host.exclusive();
    host.crash_and_lose_state();
    host.start_corepin();
    assert_eq!((host.exclusive(), host.runtime.last_updates), (before, 0));
}

#[test]
fn an_app_that_follows_its_init_container_while_corepin_is_away_is_pinned() {
    let mut host = Host::new(W8, "");
    host.start("pod/init", guaranteed(2000));
    host.stop("pod/init");
    host.stop_corepin();
    host.start("pod/app", guaranteed(2000));
    host.start_corepin();
    assert_eq!(host.cpus("pod/app"), "2-3");
}

#[test]
fn what_belongs_to_kubelet_is_left_alone_before_and_after_corepin_manages() {
    let mut host = Host::before_corepin(CONTAINERD, D16, "memory: local\npartitions: root");
    host.set_kubelet_policy("static");
    let mut db = host.runtime.prepare("db", &guaranteed(2000));
    (db.cpu.cpus, db.cpu.mems) = ("4,12".into(), "1".into());
    host.launch("db", db).unwrap();
    put(host.corepin.path("cgroup/kubepods/cpuset.cpus.exclusive"), "4,12");
    host.start_corepin();
    assert_eq!(host.file("db", "../../cpuset.cpus.exclusive"), "4,12");

    host.set_kubelet_policy("none");
    until("4,12", || host.exclusive());
    assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
    assert_eq!([host.cpus("db"), host.file("db", "cpuset.mems")], ["0-15", "1"]);
    host.set_kubelet_policy("static");
    until("standby", || host.corepin.status()["state"].clone());
}

#[test]
fn a_cgroup_that_outlives_its_container_holds_no_cpus_unless_it_never_had_a_process() {
    let mut host = Host::on(CRIO, W8, "");
    for (name, handler, populated) in [("job", "", 1), ("silent", "kata", 0)] {
        let instance = host.runtime.prepare(name, &guaranteed(2000).under(handler));
        put(instance.cgroup.join("cgroup.events"), format!("populated {populated}"));
        host.launch(name, instance).unwrap();
    }
    assert_eq!(host.exclusive(), "2-5");
    // The stop event is lost.
    host.tamper("job", "cgroup.events", "populated 0");
    // A Synchronize that still lists it changes nothing about that.
    host.reconnect();
    assert_eq!([host.exclusive(), host.cpus("silent")], ["4-5", "4-5"]);
}

/// kubernetes/kubernetes#87532. The kernel balances no load between isolated CPUs.
#[test]
fn a_container_that_grows_leaves_the_isolated_cpus() {
    let mut host = Host::new(Machine { cores: 16, threads: 1, isolated: "12-15", ..W8 }, "");
    assert_eq!(host.start("db", guaranteed(1000)), "12");
    assert_eq!(host.resize("db", 4000).unwrap(), "1-4");
    assert_eq!(host.corepin.told("Degraded"), "");
}

/// kubernetes/kubernetes#123816
#[test]
fn of_equal_nodes_a_container_takes_one_with_room_for_the_rest_of_its_pod() {
    for (config, first) in [("", "pod/app"), ("placement: {scope: pod}", "pod/init")] {
        let mut host = Host::new(D16, &format!("reserved: {{cpus: 0}}\n{config}"));
        assert_eq!(host.start("other", guaranteed(3000)), "1,8-9");
        let mut held = cpus(&host.start(first, guaranteed(1000).in_pod_of(7000)));
        if first == "pod/init" {
            host.stop(first);
        }
        held.extend(cpus(&host.start("pod/rest", guaranteed(7000).in_pod_of(7000))));
        assert_eq!((held.len(), held.is_subset(&cpus("4-7,12-15"))), (7, true), "{config}: {held:?}");
    }
}

#[test]
fn a_reservation_of_granted_cpus_leaves_no_other_cpu_reserved_once_they_are_free() {
    let mut host = Host::new(Machine { cores: 8, threads: 1, ..W8 }, "");
    assert_eq!(host.start("db", guaranteed(2000)), "1-2");
    host.reload("reserved: {cpus: 1-2}");
    assert_eq!(host.corepin.status()["pools"]["reserved"], "1-2");
    assert_eq!(cpus(&host.start("big", guaranteed(4000))).len(), 4);
}

#[test]
fn a_list_of_names_takes_prefixes_and_rejects_what_can_match_nothing() {
    let mut host = Host::new(W8, "reserved: {cpus: 0-1, namespaces: ['infra-*']}");
    assert_eq!(host.start("dns", burstable(100).in_namespace("infra-dns")), "0-1");
    assert_eq!(host.start("web", burstable(100).in_namespace("infra")), "0-7");
    for list in ["reserved: {namespaces: [X]}", "trustedNamespaces: [X]", "sandboxHandlers: {kata: [X]}"] {
        for entry in ["'*-system'", "'a, b'", "Infra"] {
            put(host.corepin.path("checked"), list.replace('X', entry));
            let checked = host.corepin.run(&["config", "check", host.corepin.path("checked").to_str().unwrap()]);
            assert_eq!(checked.code, 1, "{list} with {entry}");
        }
    }
}
