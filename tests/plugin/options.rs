//! Settings that need more than placement alone: pod scope, memory, devices and interrupts.

use std::fs;

use crate::support::host::Host;
use crate::support::machine::{D16, W8, put};
use crate::support::nri::Device;
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, guaranteed, until};

const GIB: i64 = 1 << 30;

#[test]
fn pod_scope_chooses_the_node_for_the_whole_request_and_keeps_the_room() {
    let mut host = Host::new(D16, "placement: {scope: pod, numa: single-numa-node}");
    let ask = |millis| guaranteed(millis).in_pod_of(8000);
    assert_eq!(host.start("pod/a", ask(2000)), "4,12", "alone it would fit more tightly on node 0");
    assert_eq!(host.start("other", guaranteed(2000)), "1,9");
    assert_eq!(host.start("pod/b", ask(6000)), "5-7,13-15");
}

/// NRI does not say how much of a pod's request is for containers that will be pinned.
#[test]
fn pod_scope_refuses_no_pod_for_what_may_be_its_sidecars() {
    let mut host = Host::new(D16, "placement: {scope: pod, numa: single-numa-node}");
    let ask = |millis| guaranteed(millis).in_pod_of(9000);
    assert_eq!(host.start("pod/app", ask(8000)), "4-7,12-15");
    assert_eq!([host.start("pod/log", ask(500)), host.start("pod/proxy", ask(500))], ["0-3,8-11"; 2]);
}

#[test]
fn pod_scope_refuses_a_later_container_that_does_not_fit_on_its_pods_node() {
    let mut host = Host::new(D16, "placement: {scope: pod, numa: single-numa-node}");
    let ask = |millis| guaranteed(millis).in_pod_of(10_000);
    assert_eq!(host.start("pod/a", ask(6000)).len(), "4-6,12-14".len());
    assert_contains(&host.try_start("pod/b", ask(4000)).unwrap_err(), "asked for 4 exclusive CPUs");
}

#[test]
fn memory_is_bound_at_creation_and_afterwards_only_widens() {
    let mut host = Host::new(D16, "memory: local");
    let mems = |host: &Host, name| host.file(name, "cpuset.mems");
    assert_eq!([host.start("a", guaranteed(2000).with_memory(12 * GIB)), mems(&host, "a")], ["1,9", "0"]);
    assert_eq!([host.start("b", guaranteed(2000).with_memory(8 * GIB)), mems(&host, "b")], ["4,12", "1"]);
    host.start("c", guaranteed(2000).with_memory(10 * GIB));
    assert_eq!(mems(&host, "c"), "0-1");
    host.delete("c");
    host.restart_corepin();
    host.resize("a", 10_000).unwrap();
    host.resize("a", 2000).unwrap();
    assert_eq!([mems(&host, "a"), mems(&host, "b")], ["0-1", "1"]);
    host.reload("memory: unbound");
    assert_eq!(mems(&host, "b"), "0-1");
}

#[test]
fn mems_that_arrive_with_a_container_bind_its_cpus_and_are_kept() {
    let mut host = Host::new(D16, "memory: local");
    let mut bound = host.runtime.prepare("bound", &guaranteed(2000).with_memory(20 * GIB));
    bound.cpu.mems = "1".into();
    assert_eq!([host.launch("bound", bound).unwrap(), host.file("bound", "cpuset.mems")], ["4,12", "1"]);
    assert_contains(&host.resize("bound", 10_000).unwrap_err(), "on NUMA node 1, to which it is bound");
}

#[test]
fn a_container_follows_its_device_or_says_that_it_cannot() {
    let mut host = Host::new(D16, "");
    put(host.corepin.path("sys/dev/char/226:128/numa_node"), "1");
    put(host.corepin.path("sys/bus/pci/devices/0000:3b:02.1/numa_node"), "1");
    put(host.corepin.path("sys/bus/pci/devices/0000:3b:02.2/numa_node"), "-1");
    let mut start = |name, paths: &[&str], variable: &str| {
        let mut instance = host.runtime.prepare(name, &guaranteed(2000));
        let device = |path: &&str| Device { path: path.to_string(), kind: "c".into(), major: 226, minor: 128 };
        instance.container.linux.as_mut().unwrap().devices = paths.iter().map(device).collect();
        instance.container.env = vec![variable.into()];
        let cpus = host.launch(name, instance).unwrap();
        host.delete(name);
        cpus
    };
    assert_eq!(start("gpu", &["/dev/dri/renderD128"], "A=b"), "4,12");
    assert_eq!(start("sriov", &[], "PCIDEVICE_INTEL_COM_SRIOV=0000:3b:02.1"), "4,12");
    assert_eq!(start("privileged", &["/dev/dri/renderD128", "/dev/loop-control"], "A=b"), "1,9");
    assert_eq!(start("unknown", &[], "PCIDEVICE_X=0000:3b:02.2,../../x"), "1,9");
    assert_contains(&host.corepin.told("Pinned"), "the NUMA node of a device is unknown");
}

#[test]
fn a_device_is_followed_at_a_resize_and_after_a_synchronize() {
    let mut host = Host::new(D16, "");
    put(host.corepin.path("sys/bus/pci/devices/0000:3b:02.1/numa_node"), "1");
    let start = |host: &mut Host, name, millis| {
        let mut instance = host.runtime.prepare(name, &guaranteed(millis));
        instance.container.env = vec!["PCIDEVICE_INTEL_COM_SRIOV=0000:3b:02.1".into()];
        host.launch(name, instance).unwrap();
    };
    start(&mut host, "resized", 500);
    assert_eq!(host.resize("resized", 2000).unwrap(), "4,12");
    start(&mut host, "resized-later", 500);
    host.stop_corepin();
    start(&mut host, "found", 2000);
    host.start_corepin();
    assert_eq!([host.cpus("found"), host.resize("resized-later", 2000).unwrap()], ["5,13", "6,14"]);
}

#[test]
fn a_bad_annotation_is_reported_and_stops_nothing() {
    let mut host = Host::new(W8, "");
    let ask = (0..5000).fold(guaranteed(2000), |ask, index| ask.annotated(&format!("k{index}.corepin.nri"), "x"));
    assert_eq!(host.start("db", ask.annotated("a.corepin.nri", &"y".repeat(200_000))), "2-3");
    let told = host.corepin.told("AnnotationIgnored");
    assert!(told.len() < 2000, "{told}");
    assert_contains(&told, "the valid keys are pool, numa");
}

#[test]
fn interrupts_are_steered_and_given_back_after_a_crash() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "interrupts: steer");
    let file = host.corepin.path("proc/irq/24/smp_affinity_list");
    put(&file, "0-7");
    host.start_corepin();
    host.start("db", guaranteed(2000));
    until("0-1,4-7", || fs::read_to_string(&file).unwrap());
    host.corepin.stop(nix::sys::signal::Signal::SIGKILL);
    host.corepin.configure("interrupts: leave");
    host.start_corepin();
    until("0-7", || fs::read_to_string(&file).unwrap());
}

#[test]
fn where_partitions_cannot_be_had_it_says_so_and_pins_all_the_same() {
    let mut host = Host::new(W8, "partitions: root");
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    assert_contains(&host.corepin.trouble("PartitionsUnavailable"), "partitions need Linux 6.11");
}

#[test]
fn memory_that_cannot_be_bound_safely_or_spans_more_nodes_than_the_cpus_is_reported() {
    let mut host = Host::before_corepin(CONTAINERD, D16, "memory: local");
    host.start("early", guaranteed(2000));
    let created = host.runtime.prepare("created", &guaranteed(2000));
    host.runtime.create("created", created).unwrap();
    host.start_corepin();
    assert_contains(&host.corepin.told("Degraded"), "its memory is not bound");
    host.runtime.make_cgroup("created");
    host.runtime.start_hook("created");
    assert_eq!([host.file("early", "cpuset.mems"), host.file("created", "cpuset.mems")], ["", "0"]);

    host.start("large", guaranteed(2000).with_memory(20 * GIB));
    assert_contains(&host.corepin.told("Degraded"), "its memory spans NUMA nodes 0-1");
}
