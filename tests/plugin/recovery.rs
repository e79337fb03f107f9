//! What corepin has decided of a container outlives resizes, restarts and the loss of what it has stored.

use std::fs;

use crate::support::host::Host;
use crate::support::machine::{Machine, W8, put};
use crate::support::stand_in::cpu_of;
use crate::support::until;
use crate::support::{Ask, burstable, cpus, guaranteed};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lost {
    Nothing,
    StateFile,
    Annotations,
    Both,
}

const LOSSES: [Lost; 4] = [Lost::Nothing, Lost::StateFile, Lost::Annotations, Lost::Both];

fn restart(host: &mut Host, lost: Lost) {
    if matches!(lost, Lost::StateFile | Lost::Both) {
        host.crash_and_lose_state()
    } else {
        host.stop_corepin()
    }
    if matches!(lost, Lost::Annotations | Lost::Both) {
        host.remove_corepins_annotations();
    }
    host.start_corepin();
}

/// Every container's cpuset and quotas, by the cgroups.
fn snapshot(host: &Host) -> Vec<String> {
    let line = |name: &String| format!("{name} {} {} {}", host.cpus(name), host.quota(name), host.pod_quota(name));
    host.runtime.instances.keys().map(line).collect()
}

#[track_caller]
fn assert_restart_changes_nothing(host: &mut Host, lost: Lost) {
    let before = (snapshot(host), host.exclusive());
    restart(host, lost);
    assert_eq!((snapshot(host), host.exclusive()), before, "{lost:?}");
}

/// As kubelet does it: the pod's cgroup grows first.
fn grow(host: &mut Host, name: &str, millis: i64, pod_millis: i64) -> Result<String, String> {
    host.set_pod_weight(name, pod_millis as u64);
    host.runtime.resize_pod(name, pod_millis);
    host.resize(name, millis)
}

fn start_pod(host: &mut Host, millis: i64, containers: &[(&str, Ask)]) {
    for (name, ask) in containers {
        let name = format!("pod/{name}");
        let instance = host.runtime.prepare(&name, &ask.clone().in_pod_of(millis));
        put(
            instance.cgroup.with_file_name("cpu.weight"),
            (1 + (millis * 1024 / 1000 - 2) * 9999 / 262_142).to_string(),
        );
        host.launch(&name, instance).unwrap();
    }
}

/// With more than four, corepin writes cgroups itself, and the runtime's records lag.
fn start_neighbours(host: &mut Host) {
    for index in 0..5 {
        host.start(&format!("neighbour-{index}"), burstable(100));
    }
}

/// By kubelet's formula 4450m has the weight that runc gives 2 CPUs, and 15 that of 9.
#[test]
fn a_pods_weight_is_not_taken_for_that_of_one_of_its_containers() {
    for lost in LOSSES {
        let mut host = Host::new(W8, "");
        start_pod(&mut host, 4200, &[("a", guaranteed(2000)), ("b", guaranteed(2000)), ("sidecar", guaranteed(200))]);
        grow(&mut host, "pod/sidecar", 450, 4450).unwrap();
        assert_restart_changes_nothing(&mut host, lost);

        let mut host = Host::new(Machine { cores: 12, ..W8 }, "");
        start_pod(&mut host, 13_000, &[("a", guaranteed(9000)), ("b", guaranteed(4000))]);
        grow(&mut host, "pod/b", 6000, 15_000).unwrap();
        assert_restart_changes_nothing(&mut host, lost);
    }
}

#[test]
fn a_bare_container_stays_one_while_its_pods_growth_is_refused() {
    for lost in LOSSES {
        let mut host = Host::new(W8, "");
        start_pod(&mut host, 4000, &[("a", guaranteed(2000)), ("b", guaranteed(2000)), ("sidecar", guaranteed(4000))]);
        host.start("other", guaranteed(3000));
        grow(&mut host, "pod/sidecar", 6000, 6000).unwrap_err();
        restart(&mut host, lost);
        host.delete("other");
        let grant = host.resize("pod/sidecar", 6000).unwrap();
        assert_eq!([grant, host.exclusive()].map(|list| cpus(&list).len()), [2, 6], "{lost:?}");
    }
}

#[test]
fn a_container_that_returns_with_the_size_of_its_pod_keeps_it() {
    for lost in LOSSES {
        let mut host = Host::new(W8, "");
        start_pod(&mut host, 4000, &[("app", guaranteed(2000)), ("other", guaranteed(2000))]);
        host.stop("pod/app");
        host.restart_corepin();
        assert_eq!(cpus(&host.start("pod/app", guaranteed(4000).in_pod_of(4000))).len(), 4);
        assert_restart_changes_nothing(&mut host, lost);
    }
}

#[test]
fn a_container_with_only_a_request_keeps_its_part_of_the_pods_cpus() {
    for lost in LOSSES {
        let mut host = Host::new(W8, "");
        start_neighbours(&mut host);
        start_pod(&mut host, 4000, &[("sidecar", guaranteed(500).with_limit(4000)), ("app", guaranteed(3000))]);
        assert_restart_changes_nothing(&mut host, lost);

        let mut host = Host::new(W8, "");
        let modest = guaranteed(1000).with_limit(2000);
        start_pod(&mut host, 2000, &[("own", guaranteed(1000)), ("modest", modest), ("bare", guaranteed(2000))]);
        assert_restart_changes_nothing(&mut host, lost);
    }
}

#[test]
fn a_pod_level_grant_stays_on_a_cpu_that_kubelet_has_since_reserved() {
    let pods: [&[(&str, Ask)]; 2] =
        [&[("a", guaranteed(1000).with_limit(4000))], &[("a", guaranteed(4000)), ("own", guaranteed(1000))]];
    for (lost, containers) in LOSSES.into_iter().flat_map(|lost| pods.map(|containers| (lost, containers))) {
        let mut host = Host::new(W8, "");
        start_pod(&mut host, 4000, containers);
        let cpu = *cpus(&host.cpus("pod/a")).last().unwrap();
        put(
            host.corepin.path("kubelet/config.yaml"),
            format!("kind: KubeletConfiguration\nreservedSystemCPUs: 0,{cpu}"),
        );
        assert_restart_changes_nothing(&mut host, lost);
    }
}

#[test]
fn a_resized_pod_gets_the_sum_of_its_containers_limits_back() {
    for lost in LOSSES {
        let mut host = Host::new(W8, "");
        start_pod(&mut host, 2200, &[("app", guaranteed(2000)), ("sidecar", guaranteed(200))]);
        grow(&mut host, "pod/app", 3000, 3200).unwrap();
        assert_restart_changes_nothing(&mut host, lost);
        assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
        assert_eq!([host.quota("pod/app"), host.pod_quota("pod/app")], ["300000", "320000"], "{lost:?}");
    }
}

#[test]
fn containers_that_are_found_on_the_same_cpus_without_a_grant_in_common_are_parted() {
    for lost in LOSSES {
        let mut host = Host::new(W8, "");
        start_pod(&mut host, 4000, &[("a", guaranteed(2000)), ("b", guaranteed(2000))]);
        host.tamper("pod/b", "cpuset.cpus", &host.cpus("pod/a"));
        restart(&mut host, lost);
        assert_eq!(cpus(&host.exclusive()).len(), 4, "{lost:?}");
        assert!(cpus(&host.cpus("pod/a")).is_disjoint(&cpus(&host.cpus("pod/b"))), "{lost:?}");
    }
}

#[test]
fn a_container_keeps_its_limit_while_its_pods_grant_is_larger_than_that() {
    let mut host = Host::new(W8, "");
    start_pod(&mut host, 2000, &[("a", guaranteed(2000)), ("b", guaranteed(2000))]);
    grow(&mut host, "pod/a", 4000, 4000).unwrap();
    assert_eq!([host.cpus("pod/b"), host.quota("pod/b")], [host.cpus("pod/a"), "200000".into()]);
    host.resize("pod/b", 4000).unwrap();
    assert_eq!([host.quota("pod/b"), host.pod_quota("pod/b")], ["max"; 2]);
}

/// kubelet gives no container a quota below 1 ms, which is a limit of 10m.
#[test]
fn a_sidecars_rounded_quota_does_not_keep_the_pods_in_place() {
    let mut host = Host::new(W8, "");
    start_pod(&mut host, 2005, &[("app", guaranteed(2000)), ("sidecar", guaranteed(5).with_limit(10))]);
    assert_eq!([host.quota("pod/sidecar"), host.pod_quota("pod/app")], ["1000", "max"]);
}

#[test]
fn any_pod_can_keep_its_quotas() {
    let mut host = Host::new(W8, "");
    assert_eq!(host.start("pod", guaranteed(2000).annotated("quota.corepin.nri", "keep")), "2-3");
    host.runtime.begin_resize("pod", cpu_of(&guaranteed(3000))).unwrap();
    host.runtime.confirm_resize("pod");
    assert_eq!([host.cpus("pod"), host.quota("pod"), host.pod_quota("pod")], ["1-3", "300000", "200000"]);
    assert_restart_changes_nothing(&mut host, Lost::Both);
}

#[test]
fn a_pods_quota_from_before_a_shrink_that_was_not_saved_is_not_put_back() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(4000));
    host.stop_corepin();
    let outdated = fs::read(host.corepin.path("state/state.json")).unwrap();
    host.start_corepin();
    host.resize("db", 2000).unwrap();
    host.set_pod_weight("db", 2000);
    host.tamper("db", "../cpu.max", "200000 100000");
    until("max", || host.pod_quota("db"));
    host.stop_corepin();
    fs::write(host.corepin.path("state/state.json"), outdated).unwrap();
    host.start_corepin();
    assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
    assert_eq!(host.pod_quota("db"), "200000");
}
