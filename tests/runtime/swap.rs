//! A container that may swap. containerd loses that limit from a resize whose reply names the container.

use std::fs;

use crate::support::node::{Node, is_unified};
use crate::support::{burstable, guaranteed};

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_resize_after_a_move_keeps_the_swap_limit() {
    for mode in ["enforcement: direct", "enforcement: updates"] {
        let node = Node::new();
        let _corepin = node.started_corepin(mode);
        let ask = |millis| burstable(millis).with_swap(32 << 20);
        let web = node.start("web", ask(100));
        let (file, limit) =
            if is_unified() { ("memory.swap.max", 32 << 20) } else { ("memory.memsw.limit_in_bytes", 96 << 20) };
        let swap_limit = || fs::read_to_string(web.cgroup("memory").join(file)).unwrap().trim().parse::<u64>();
        assert_eq!(swap_limit(), Ok(limit));

        let grant = node.start("pinned", guaranteed(1000)).first_cpus();
        node.resize(&web, &ask(200)).unwrap();
        assert_eq!((swap_limit(), node.cpuset(&web)), (Ok(limit), &node.online - &grant), "{mode}");
    }
}
