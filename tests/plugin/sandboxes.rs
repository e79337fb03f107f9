//! Containers that cannot be moved like others: under gVisor, under Kata, and with GPUs that a hook has opened.

use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::nri::Device;
use crate::support::stand_in::{CONTAINERD, CRIO};
use crate::support::{Ask, assert_contains, burstable, guaranteed};

fn start_under_gvisor(host: &mut Host, name: &str, ask: Ask) {
    let instance = host.runtime.prepare(name, &ask);
    put(instance.cgroup.with_file_name("cpuset.cpus"), "\n");
    host.launch(name, instance).unwrap();
}

#[test]
fn a_gvisor_pod_keeps_its_quotas_and_is_moved_by_its_pods_cgroup() {
    for config in ["enforcement: updates", "enforcement: direct"] {
        let mut host = Host::new(W8, config);
        start_under_gvisor(&mut host, "sandboxed", guaranteed(2000).under("runsc"));
        assert_eq!([host.exclusive(), host.quota("sandboxed"), host.pod_quota("sandboxed")], ["", "200000", "200000"]);
        assert_contains(&host.corepin.run(&["explain", "sandboxed"]).stdout, "gVisor runs the whole pod");

        assert_eq!([host.start("db", guaranteed(2000)), host.file("sandboxed", "../cpuset.cpus")], ["2-3", "0-1,4-7"]);
        host.restart_corepin();
        host.delete("db");
        assert_eq!((host.file("sandboxed", "../cpuset.cpus"), host.updates("sandboxed")), ("0-7".into(), 0));
        assert_eq!(host.corepin.told("Repaired"), "");
    }
}

#[test]
fn a_gvisor_pod_that_was_pinned_before_its_handler_was_known_gets_its_limit_back() {
    let mut host = Host::new(W8, "");
    start_under_gvisor(&mut host, "sandboxed", guaranteed(2000).under("untrusted"));
    assert_eq!([host.exclusive(), host.pod_quota("sandboxed")], ["2-3", "max"]);
    host.reload("sandboxHandlers: {gvisor: [untrusted]}");
    host.restart_corepin();
    assert_eq!([host.exclusive(), host.pod_quota("sandboxed")], ["", "200000"]);
}

/// Its container's cgroup has no process, since the sandbox runs the workload elsewhere.
fn start_under_unknown_sandbox(host: &mut Host, name: &str, handler: &'static str) {
    let instance = host.runtime.prepare(name, &guaranteed(2000).under(handler));
    put(instance.cgroup.with_file_name("cpuset.cpus"), "\n");
    put(instance.cgroup.join("cgroup.events"), "populated 0");
    host.launch(name, instance).unwrap();
}

#[test]
fn a_sandbox_under_an_unknown_handler_keeps_its_limit_and_is_confined() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    start_under_unknown_sandbox(&mut host, "listed", "untrusted");
    host.start_corepin();
    start_under_unknown_sandbox(&mut host, "created", "untrusted");
    assert_eq!(host.exclusive(), "");
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    for name in ["listed", "created"] {
        assert_eq!([host.pod_quota(name), host.file(name, "../cpuset.cpus")], ["200000", "0-1,4-7"], "{name}");
    }
}

#[test]
fn a_sandbox_under_the_default_handler_is_still_confined_after_a_restart_of_corepin() {
    for runtime in [CONTAINERD, CRIO] {
        let mut host = Host::before_corepin(runtime, W8, "");
        host.start_corepin();
        start_under_unknown_sandbox(&mut host, "sandboxed", "");
        host.restart_corepin();
        assert_eq!(host.exclusive(), "");
        assert_eq!(host.start("db", guaranteed(2000).under("runc")), "2-3");
        assert_eq!([host.pod_quota("sandboxed"), host.file("sandboxed", "../cpuset.cpus")], ["200000", "0-1,4-7"]);
    }
}

#[test]
fn a_container_that_has_only_just_exited_is_no_sandbox() {
    let mut host = Host::before_corepin(CRIO, W8, "");
    for (name, populated) in [("job", 0), ("web", 1)] {
        host.start(name, guaranteed(2000));
        host.tamper(name, "cgroup.events", &format!("populated {populated}"));
    }
    host.start_corepin();
    host.start("job/next", guaranteed(1000));
    assert_eq!(host.quota("job/next"), "max");
}

/// kubevirt/kubevirt#14825
#[test]
fn a_virtual_machine_is_moved_by_file_writes_alone_so_that_its_hot_plugged_disks_stay_open() {
    let mut host = Host::new(W8, "enforcement: updates");
    host.start("vm/compute", burstable(500).labelled("kubevirt.io", "virt-launcher"));
    host.start("db", guaranteed(2000));
    assert_eq!((host.cpus("vm/compute"), host.updates("vm/compute")), ("0-1,4-7".into(), 0));
}

#[test]
fn a_kata_pod_keeps_its_quotas_and_is_pinned_only_as_a_whole() {
    let mut host = Host::new(W8, "enforcement: direct");
    let part = |millis| guaranteed(millis).in_pod_of(2500).under("kata-qemu");
    assert_eq!([host.start("parts/app", part(2000)), host.start("parts/sidecar", part(500))], ["0-7"; 2]);
    assert_contains(&host.corepin.run(&["explain", "parts"]).stdout, "a part of a virtual machine");

    assert_eq!(host.start("whole", guaranteed(2000).under("kata")), "2-3");
    assert_eq!([host.quota("whole"), host.pod_quota("whole")], ["200000"; 2]);
    // Only what the runtime is told reaches the virtual machine.
    assert_eq!(host.runtime.instances["parts/app"].cpu.cpus, "0-1,4-7");
}

#[test]
fn other_handlers_are_no_sandboxes() {
    let mut host = Host::new(W8, "");
    for (handler, cpus) in [("nvidia", "2-3"), ("crun", "4-5")] {
        assert_eq!([host.start(handler, guaranteed(2000).under(handler)), host.quota(handler)], [cpus, "max"]);
    }
}

/// `hack/e2e-numa` shows what an update or a word to systemd does to such a container.
#[test]
fn a_container_whose_gpus_come_from_a_hook_is_moved_by_file_writes_alone() {
    for config in ["", "enforcement: updates", "enforcement: direct"] {
        let mut host = Host::before_corepin(CONTAINERD, W8, config);
        let start = |host: &mut Host, name, gpus: &str, devices: Vec<Device>| {
            let mut instance = host.runtime.prepare(name, &burstable(500));
            instance.container.env = vec![format!("NVIDIA_VISIBLE_DEVICES={gpus}")];
            instance.container.linux.as_mut().unwrap().devices = devices;
            host.launch(name, instance).unwrap();
        };
        start(&mut host, "listed", "all", Vec::new());
        host.start_corepin();
        start(&mut host, "created", "GPU-1", Vec::new());
        start(&mut host, "no-gpu", "void", Vec::new());
        let node = Device { path: "/dev/nvidia0".into(), kind: "c".into(), major: 195, minor: 0 };
        start(&mut host, "in-spec", "GPU-1", vec![node]);

        host.start("db", guaranteed(2000));
        // Records catch up in later replies.
        host.start("later", burstable(500));
        let names = ["listed", "created", "no-gpu", "in-spec"];
        assert_eq!(names.map(|name| host.cpus(name)), ["0-1,4-7"; 4]);
        assert_eq!(names.map(|name| host.updates(name)), [0, 0, 1, 1], "{config}");
    }
}
