//! A thread's own affinity, as the real kernel shows it.

use crate::support::node::Node;
use crate::support::{assert_contains, burstable, until};

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn verify_finds_a_shared_container_that_keeps_to_one_cpu() {
    let node = Node::new();
    let corepin = node.started_corepin("");
    let web = node.start("web", burstable(500));
    until(0, || corepin.run(&["verify"]).code);

    let cpu = node.online.first().unwrap();
    node.exec(&web, &format!("taskset -p -c {cpu} 1"));
    until(1, || corepin.run(&["verify"]).code);
    assert_contains(&corepin.run(&["verify"]).stdout, &format!("keeps it on CPUs {cpu} out of"));
}
