//! Pods that request CPUs as a whole. Their containers are made as kubelet makes them.

use crate::support::host::Host;
use crate::support::machine::W8;
use crate::support::stand_in::{CONTAINERD, CONTAINERD_2_3, cpu_of};
use crate::support::{Ask, assert_contains, burstable, cpus, guaranteed};

/// A container without resources of its own, in a pod of 4 CPUs.
fn bare() -> Ask {
    guaranteed(4000)
}

/// A container with its own equal request and limit, in that pod.
fn own(millis: i64) -> Ask {
    guaranteed(millis).in_pod_of(4000)
}

#[test]
fn containers_without_requests_share_one_grant() {
    let mut host = Host::new(W8, "");
    assert_eq!([host.start("pod/a", bare()), host.start("pod/b", bare())], ["2-5"; 2]);
    assert_eq!([host.quota("pod/a"), host.quota("pod/b"), host.pod_quota("pod/a")], ["max"; 3]);
    assert_contains(&host.corepin.run(&["explain", "pod"]).stdout, "what is left of the pod's request");
    host.crash_and_lose_state();
    host.start_corepin();
    assert_eq!([host.cpus("pod/a"), host.cpus("pod/b"), host.exclusive()], ["2-5"; 3]);

    host.stop("pod/a");
    assert_eq!(host.exclusive(), "2-5");
    host.stop("pod/b");
    assert_eq!(host.exclusive(), "");
    assert_eq!([host.start("pod/b", bare()), host.start("pod/a", bare())], ["2-5"; 2]);
}

#[test]
fn an_apps_cpus_come_out_of_its_bare_sidecars_in_either_order() {
    for sidecar_is_first in [true, false] {
        let mut host = Host::new(W8, "");
        if sidecar_is_first {
            assert_eq!(host.start("pod/sidecar", bare()), "2-5");
        }
        let app = host.start("pod/app", own(3000));
        if !sidecar_is_first {
            host.start("pod/sidecar", bare());
        }
        let sidecar = host.cpus("pod/sidecar");
        assert_eq!([&app, &sidecar, &host.exclusive()].map(|list| cpus(list).len()), [3, 1, 4]);
        assert!(cpus(&app).is_disjoint(&cpus(&sidecar)));

        for loses_state in [false, true] {
            if loses_state {
                host.crash_and_lose_state()
            } else {
                host.stop_corepin()
            }
            host.start_corepin();
            assert_eq!([host.cpus("pod/app"), host.cpus("pod/sidecar")], [app.clone(), sidecar.clone()]);
        }
        // Neither can take the other's CPUs by restarting.
        host.stop("pod/app");
        assert_eq!([host.start("pod/app", own(3000)), host.cpus("pod/sidecar")], [app.clone(), sidecar.clone()]);
        host.stop("pod/sidecar");
        assert_eq!([host.start("pod/sidecar", bare()), host.cpus("pod/app")], [sidecar, app]);
    }
}

#[test]
fn with_nothing_left_a_bare_container_shares_under_its_quota() {
    let mut host = Host::new(W8, "");
    host.start("pod/sidecar", bare());
    host.start("pod/a", own(2000));
    host.start("pod/b", own(2000));
    assert_eq!([host.exclusive(), host.cpus("pod/sidecar")], ["2-5", "0-1,6-7"]);
    assert_eq!([host.quota("pod/sidecar"), host.pod_quota("pod/sidecar")], ["400000"; 2]);
    assert_contains(&host.corepin.run(&["explain", "pod"]).stdout, "other containers hold all the CPUs");

    let freed = host.cpus("pod/b");
    host.stop("pod/b");
    assert_eq!([host.cpus("pod/sidecar"), host.quota("pod/sidecar")], [freed, "max".into()]);
}

#[test]
fn a_debug_container_is_not_refused_on_a_full_node() {
    let mut host = Host::new(W8, "");
    host.start("pod/app", own(3000));
    host.start("other", guaranteed(4000));
    assert_eq!([host.start("pod/debugger", bare()), host.quota("pod/debugger")], ["0", "400000"]);
}

#[test]
fn a_container_with_only_a_request_has_its_pods_cpus() {
    for request in [1000, 500] {
        let mut host = Host::new(W8, "");
        assert_eq!([host.start("pod", own(request).with_limit(4000)), host.quota("pod")], ["2-5", "max"]);
        for loses_state in [false, true] {
            if loses_state {
                host.crash_and_lose_state()
            } else {
                host.stop_corepin()
            }
            host.start_corepin();
            assert_eq!([host.cpus("pod"), host.exclusive()], ["2-5"; 2]);
        }
    }
}

#[test]
fn a_container_whose_own_limit_is_above_its_request_keeps_that_limit() {
    let mut host = Host::new(W8, "");
    assert_eq!([host.start("pod", own(1000).with_limit(2000)), host.quota("pod")], ["0-7", "200000"]);
}

#[test]
fn a_burstable_pods_limit_is_not_taken_for_a_request() {
    let mut host = Host::new(W8, "trustedNamespaces: [default]");
    let ask = burstable(4000).in_pod_of(2000).annotated("pool.corepin.nri", "exclusive");
    assert_eq!([host.start("pod", ask), host.quota("pod")], ["0-7", "400000"]);
}

#[test]
fn a_pod_level_resize_is_followed() {
    for flavour in [CONTAINERD, CONTAINERD_2_3] {
        let mut host = Host::on(flavour, W8, "");
        let bare_ones = ["pod/a", "pod/b"];
        let app = host.start("pod/app", own(2000));
        for name in bare_ones {
            host.start(name, bare());
        }

        host.runtime.resize_pod("pod/app", 6000);
        for name in bare_ones {
            host.resize(name, 6000).unwrap();
        }
        assert_eq!([host.cpus("pod/a"), host.cpus("pod/b"), host.cpus("pod/app")], ["4-7", "4-7", &app]);
        assert_eq!([host.quota("pod/a"), host.quota("pod/b"), host.pod_quota("pod/a")], ["max"; 3]);
        // The runtime goes on reporting the pod's first size.
        host.restart_corepin();
        assert_eq!(host.start("pod/debugger", guaranteed(6000).in_pod_of(4000)), "4-7");
        host.stop("pod/debugger");

        for name in bare_ones {
            host.resize(name, 3000).unwrap();
        }
        host.runtime.resize_pod("pod/app", 3000);
        assert_eq!([host.cpus("pod/a"), host.cpus("pod/b"), host.exclusive()], ["4", "4", "2-4"]);
    }
}

#[test]
fn a_pod_that_shrinks_gives_up_cpus_when_the_runtime_announces_it() {
    let mut host = Host::on(CONTAINERD_2_3, W8, "");
    host.start("pod", bare());
    host.runtime.resize_pod("pod", 2000);
    assert_eq!([host.cpus("pod"), host.pod_quota("pod")], ["2-3", "max"]);
}

#[test]
fn a_resize_that_no_event_announces_is_told_by_the_weight_of_the_pods_cgroup() {
    let mut host = Host::new(W8, "");
    host.start("pod/app", own(3000));
    host.set_pod_weight("pod/app", 5000);
    let debugger = host.start("pod/debugger", guaranteed(5000).in_pod_of(4000));
    assert_eq!([debugger, host.exclusive()].map(|list| cpus(&list).len()), [2, 5]);
}

#[test]
fn an_app_that_grows_takes_from_the_pod_level_grant() {
    let mut host = Host::new(W8, "");
    host.start("pod/sidecar", bare());
    host.start("pod/app", own(1000));
    host.runtime.begin_resize("pod/app", cpu_of(&guaranteed(3000))).unwrap();
    host.runtime.confirm_resize("pod/app");
    assert_eq!(["pod/app", "pod/sidecar"].map(|name| cpus(&host.cpus(name)).len()), [3, 1]);
    assert_eq!(host.exclusive(), "2-5");
}

#[test]
fn a_container_that_was_resized_to_its_pods_first_size_restarts_with_all_of_it() {
    let mut host = Host::new(W8, "");
    host.start("pod/a", own(2000));
    host.start("pod/b", own(2000));
    let grown = host.resize("pod/a", 4000).unwrap();
    host.stop("pod/a");
    assert_eq!(host.start("pod/a", own(4000)), grown);
    host.set_pod_weight("pod/a", 6000);
    host.stop("pod/a");
    host.restart_corepin();
    assert_eq!(host.start("pod/a", own(4000)), grown);
}

#[test]
fn a_pod_level_resize_that_finds_too_few_cpus_waits_if_the_request_stays() {
    let mut host = Host::new(W8, "");
    let had = host.start("pod", own(1000).with_limit(4000));
    host.start("other", guaranteed(3000));
    host.runtime.begin_resize("pod", cpu_of(&own(1000).with_limit(6000))).unwrap();
    host.runtime.confirm_resize("pod");
    assert_eq!(host.cpus("pod"), had);
    host.delete("other");
    assert_eq!(cpus(&host.cpus("pod")).len(), 6);
}

#[test]
fn the_pods_throttling_is_reported() {
    let mut host = Host::new(W8, "");
    host.start("pod", own(2000));
    host.tamper("pod", "cpu.stat", "nr_periods 20\nnr_throttled 0\n");
    host.tamper("pod", "../cpu.stat", "nr_periods 20\nnr_throttled 17\n");
    let container = &host.corepin.status()["containers"][0];
    assert_eq!([&container["throttledPeriods"], &container["podThrottledPeriods"]], [0, 17]);
    assert_contains(&host.corepin.run(&["explain", "pod"]).stdout, "throttled by its own quota in 17 CFS periods");
    assert_contains(&host.corepin.run(&["status"]).stdout, " 17 ");
}
