//! A neighbour with cgroups of its own, as Docker in Docker makes them.

use std::fs;
use std::path::Path;

use crate::support::node::{Node, is_unified};
use crate::support::{Cpus, burstable, cpus, guaranteed, list, until};
use crate::{MODES, assert_runs_on};

/// The runtime removes it with the container.
fn make_child(dir: &Path, cpus: &Cpus) {
    fs::create_dir(dir).unwrap();
    // On v2 a child has no cpuset of its own unless its parent hands the controller down.
    if !is_unified() {
        fs::write(dir.join("cpuset.mems"), fs::read(dir.join("../cpuset.mems")).unwrap()).unwrap();
        fs::write(dir.join("cpuset.cpus"), list(cpus)).unwrap();
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_neighbour_with_child_cpusets_leaves_the_exclusive_cpu() {
    for mode in MODES {
        let node = Node::new();
        let _corepin = node.started_corepin(mode);
        let neighbour = node.start("neighbour", burstable(500));
        let outer = neighbour.cgroup("cpuset");
        let [docker, inner, narrow] = ["docker", "docker/inner", "docker/narrow"].map(|name| outer.join(name));
        make_child(&docker, &node.online);
        make_child(&inner, &node.online);
        make_child(&narrow, &(&node.online - &cpus("0")));
        fs::write(inner.join("cgroup.procs"), neighbour.main_process().to_string()).unwrap();

        let pinned = node.start("pinned", guaranteed(1000));
        let grant = pinned.first_cpus();
        assert_eq!(grant.len(), 1);
        assert_runs_on(&node, &neighbour, &(&node.online - &grant));
        if !is_unified() {
            let left = cpus(&fs::read_to_string(narrow.join("cpuset.cpus")).unwrap());
            assert!(!left.is_empty() && left.is_disjoint(&grant), "{mode}: {left:?}");
        }

        node.stop(&pinned);
        until(node.online.clone(), || node.cpuset(&neighbour));
        // An update through the runtime widens only the container's own cgroup.
        if mode == "enforcement: direct" {
            until(node.online.clone(), || node.allowed(&neighbour));
        }
    }
}
