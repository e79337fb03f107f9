//! Lending, with real counters.

use nix::sys::signal::Signal;

use crate::support::node::Node;
use crate::support::{best_effort, burstable, cpus, guaranteed, until};

const SIBLINGS: &str = "/sys/devices/system/cpu/cpu0/topology/thread_siblings_list";
/// It keeps one CPU busy while the file is there.
const OWNER: &str = "while sleep 0.2; do while [ -e /busy ]; do :; done; done";

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn an_idle_cpu_is_lent_to_best_effort_and_recalled_by_work_by_sigterm_and_after_a_crash() {
    let node = Node::new();
    let mut corepin = node.started_corepin("lending: all");
    // Only whole cores are lent.
    let threads = cpus(&std::fs::read_to_string(SIBLINGS).unwrap()).len();
    assert!(node.online.len() > threads, "this test needs two cores");
    let script = format!("{} wait", format!("({OWNER}) & ").repeat(threads));
    let owner = node.run_in(&node.pod("owner", &guaranteed(threads as i64 * 1000)), &script).unwrap();
    let (borrower, neighbour) = (node.start("batch", best_effort()), node.start("web", burstable(100)));
    let shared = &node.online - &node.cpuset(&owner);
    until(node.online.clone(), || node.allowed(&borrower));
    assert_eq!(node.allowed(&neighbour), shared);

    node.exec(&owner, "echo >/busy");
    until(shared.clone(), || node.allowed(&borrower));
    node.exec(&owner, "busybox rm /busy");
    until(node.online.clone(), || node.allowed(&borrower));

    corepin.stop(Signal::SIGKILL);
    assert_eq!(node.allowed(&borrower), node.online, "the documented limit: a killed corepin recalls nothing");
    corepin.start();
    until(shared.clone(), || node.cpuset(&borrower));
    until(node.online.clone(), || node.allowed(&borrower));

    assert!(corepin.stop(Signal::SIGTERM).success());
    assert_eq!(node.allowed(&borrower), shared);
}
