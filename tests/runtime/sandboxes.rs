//! Pods under gVisor's real `runsc`, and under a handler that is no sandbox.

use std::fs;

use nix::sys::signal::Signal;

use crate::assert_runs_on;
use crate::support::node::{Container, Node, Pod, SLEEPER};
use crate::support::{Cpus, cpus, guaranteed, until};

const QUOTA: u64 = 100_000;

/// Where the sandbox's processes are. That depends on the shim and the cgroup driver.
#[derive(Clone, Copy, Debug)]
enum Home {
    PodCgroup,
    PauseCgroup,
}

/// A pod that would be pinned under runc.
fn gvisor_pod(node: &Node, home: Home, handler: &'static str) -> Pod {
    let pod = node.edited_pod("sandboxed", &guaranteed(1000).with_memory(512 << 20).under(handler), |config| {
        if let Home::PodCgroup = home {
            // gVisor's own shim adds this.
            let cgroup = config.linux.as_ref().unwrap().cgroup_parent.clone();
            config.annotations.insert("dev.gvisor.spec.cgroup-parent".into(), cgroup);
        }
    });
    pod.set_quota(QUOTA);
    pod
}

fn run(node: &Node, pod: &Pod, name: &str) -> Container {
    let container = node.create_named(pod, name, &["sh", "-c", SLEEPER]).unwrap();
    node.cri.on("StartContainer", &container.id).unwrap();
    assert_eq!(node.exec(&container, "busybox dmesg | grep -c 'Starting gVisor'"), "1");
    container
}

/// Every CPU on which the host lets some thread of the sandbox run. What a container sees inside is made up.
fn sandbox_cpus(pod: &Pod, home: Home) -> Cpus {
    let cgroup = match home {
        Home::PodCgroup => pod.cgroup("cpuset"),
        Home::PauseCgroup => pod.cgroup("cpuset").join(&pod.id),
    };
    let processes = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap();
    let is_sandbox = |pid: &str| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with("runsc-sandbox"))
    };
    assert!(processes.lines().any(is_sandbox), "the sandbox is not in {cgroup:?}");

    // Processes and threads come and go.
    let threads = processes.lines().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten().flatten();
    let mut allowed = Cpus::new();
    for status in threads.flat_map(|thread| fs::read_to_string(thread.path().join("status"))) {
        allowed.extend(status.lines().filter_map(|line| line.strip_prefix("Cpus_allowed_list:")).flat_map(cpus));
    }
    allowed
}

fn keeps_its_quota_and_makes_way(home: Home) {
    for mode in ["enforcement: auto", "enforcement: updates", "enforcement: direct"] {
        let node = Node::new();
        let mut corepin = node.corepin(mode);
        // The audit must not be what puts it right.
        corepin.set("AUDIT_INTERVAL", "3600");
        corepin.start();
        node.await_plugin(&corepin);
        let pod = gvisor_pod(&node, home, "runsc");
        let seen = || (sandbox_cpus(&pod, home), pod.quota());
        let everywhere = (node.online.clone(), Some(QUOTA));
        let app = run(&node, &pod, "app");
        assert_eq!(seen(), everywhere, "{mode}");

        // It has left before the neighbour's first instruction.
        let pinned = node.create(&node.pod("pinned", &guaranteed(1000)), &["sh", "-c", SLEEPER]).unwrap();
        let at_creation = seen();
        node.cri.on("StartContainer", &pinned.id).unwrap();
        let grant = pinned.first_cpus();
        let narrowed = (&node.online - &grant, Some(QUOTA));
        assert_eq!((grant.len(), &at_creation), (1, &narrowed), "{mode}");

        // On cgroup v1 a container cannot start with CPUs that its pod lacks.
        run(&node, &pod, "sidecar");
        node.stop(&app);
        run(&node, &pod, "app");
        assert_eq!(seen(), narrowed, "{mode}");

        corepin.stop(Signal::SIGKILL);
        corepin.start();
        node.await_plugin(&corepin);
        assert_eq!(seen(), narrowed, "{mode}");

        let late = gvisor_pod(&node, home, "runsc");
        run(&node, &late, "app");
        assert_eq!((sandbox_cpus(&late, home), late.quota()), narrowed, "{mode}");

        node.stop(&pinned);
        until(everywhere, seen);
        until(node.online.clone(), || sandbox_cpus(&late, home));
    }
}

#[test]
#[ignore = "needs root, a real runtime and runsc: run hack/test"]
fn gvisor_in_its_pods_cgroup_keeps_its_quota_and_makes_way() {
    keeps_its_quota_and_makes_way(Home::PodCgroup);
}

#[test]
#[ignore = "needs root, a real runtime and runsc: run hack/test"]
fn gvisor_in_its_pause_cgroup_keeps_its_quota_and_makes_way() {
    keeps_its_quota_and_makes_way(Home::PauseCgroup);
}

#[test]
#[ignore = "needs root, a real runtime and runsc: run hack/test"]
fn gvisor_under_an_unknown_handler_keeps_its_quota_and_makes_way() {
    for home in [Home::PodCgroup, Home::PauseCgroup] {
        let node = Node::new();
        let mut corepin = node.started_corepin("");
        let pod = gvisor_pod(&node, home, "untrusted");
        run(&node, &pod, "app");
        let seen = || (sandbox_cpus(&pod, home), pod.quota());
        assert_eq!(seen(), (node.online.clone(), Some(QUOTA)), "{home:?}");

        let grant = node.start("pinned", guaranteed(1000)).first_cpus();
        let narrowed = (&node.online - &grant, Some(QUOTA));
        assert_eq!((grant.len(), &seen()), (1, &narrowed), "{home:?}");
        corepin.stop(Signal::SIGKILL);
        corepin.start();
        node.await_plugin(&corepin);
        assert_eq!(seen(), narrowed, "{home:?}");
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_handler_that_is_plain_runc_is_pinned_as_usual() {
    let node = Node::new();
    let _corepin = node.started_corepin("");
    let pod = node.pod("pinned", &guaranteed(1000).under("nvidia"));
    pod.set_quota(QUOTA);
    let pinned = node.run_in(&pod, SLEEPER).unwrap();
    let grant = pinned.first_cpus();
    assert_eq!((grant.len(), pinned.quota(), pod.quota()), (1, None, None));
    assert_runs_on(&node, &pinned, &grant);
}
