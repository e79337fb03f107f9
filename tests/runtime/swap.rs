//! A container that may swap. containerd loses that limit from a resize whose reply names the container.

use std::fs;

use crate::support::node::{Container, Node, is_unified};
use crate::support::{Ask, burstable, guaranteed};

fn may_swap(millis: i64) -> Ask {
    burstable(millis).with_swap(32 << 20)
}

/// Beyond its memory limit.
fn swap_limit(container: &Container) -> u64 {
    let read = |file| fs::read_to_string(container.cgroup("memory").join(file)).unwrap().trim().parse::<u64>().unwrap();
    if is_unified() {
        read("memory.swap.max")
    } else {
        read("memory.memsw.limit_in_bytes") - read("memory.limit_in_bytes")
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_resize_after_a_move_keeps_the_swap_limit() {
    for mode in ["enforcement: direct", "enforcement: updates"] {
        let node = Node::new();
        // CRI-O takes the swap away at every resize, also without a plugin.
        let control = node.start("control", may_swap(100));
        node.resize(&control, &may_swap(200)).unwrap();
        let without_corepin = swap_limit(&control);
        assert!(without_corepin == 32 << 20 || node.runtime.name == "cri-o");

        let _corepin = node.started_corepin(mode);
        let web = node.start("web", may_swap(100));
        let grant = node.start("pinned", guaranteed(1000)).first_cpus();
        assert_eq!((swap_limit(&web), node.cpuset(&web)), (32 << 20, &node.online - &grant), "{mode}");
        node.resize(&web, &may_swap(200)).unwrap();
        assert_eq!((swap_limit(&web), node.cpuset(&web)), (without_corepin, &node.online - &grant), "{mode}");
    }
}
