//! Pause containers, which NRI cannot change.

use std::fs;

use crate::support::node::{Node, SLEEPER};
use crate::support::{Cpus, burstable, cpus, until};

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_pause_container_runs_on_the_reserved_cpu_until_unpin_all() {
    let node = Node::new();
    let corepin = node.started_corepin("");
    // CRI-O starts a pause container only for a pod whose containers share a PID namespace.
    let pod = node.edited_pod("web", &burstable(100), |config| {
        config.linux.as_mut().unwrap().security.as_mut().unwrap().namespaces.as_mut().unwrap().pid = 0;
    });
    let web = node.run_in(&pod, SLEEPER).unwrap();
    let pause = pod.child_cgroup(&pod.id, "cpuset");
    let allowed = || -> Cpus {
        let pid = fs::read_to_string(pause.join("cgroup.procs")).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", pid.trim())).unwrap();
        cpus(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap())
    };
    assert_eq!((allowed(), node.allowed(&web)), (cpus("0"), node.online.clone()));
    corepin.run(&["unpin-all"]);
    until(node.online.clone(), allowed);
}
