//! Parked CPUs. No kernel file shows them, and two CPUs leave the next pod no choice, so this reads `status`.

use std::fs;
use std::path::Path;

use crate::support::node::{Node, Pod, is_unified};
use crate::support::{cri, guaranteed, list, until};

/// As kubelet does once a pod has stopped, long before it removes the sandbox.
fn remove_cgroup(pod: &Pod) {
    if is_unified() {
        return remove_tree(&pod.cgroup(""));
    }
    for hierarchy in fs::read_dir("/sys/fs/cgroup").unwrap() {
        remove_tree(&pod.cgroup(hierarchy.unwrap().file_name().to_str().unwrap()));
    }
}

/// CRI-O keeps the cgroups of stopped containers.
fn remove_tree(cgroup: &Path) {
    if cgroup.is_dir() {
        fs::read_dir(cgroup).unwrap().for_each(|entry| remove_tree(&entry.unwrap().path()));
        until(true, || fs::remove_dir(cgroup).is_ok());
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn parked_cpus_do_not_outlive_a_pod_that_is_older_than_the_runtime() {
    let node = Node::new();
    let mut corepin = node.corepin("");
    // The one audit that follows a Synchronize has to be enough.
    corepin.set("AUDIT_INTERVAL", "3600");
    corepin.start();
    node.await_plugin(&corepin);
    let parked = || corepin.status()["pools"]["parked"].clone();
    let pinned = node.start("pinned", guaranteed(1000));
    let grant = list(&pinned.first_cpus());
    node.kill_runtime();
    node.await_plugin(&corepin);
    node.stop(&pinned);
    until(grant.as_str(), parked);

    // containerd tells no plugin of this, and lists the stopped sandbox in its next Synchronize.
    node.cri.on("StopPodSandbox", &pinned.pod.id).unwrap();
    remove_cgroup(&pinned.pod);
    node.kill_runtime();
    node.await_plugin(&corepin);
    let listed = node.cri.call::<cri::Pods>("ListPodSandbox", &()).unwrap().items;
    assert!(listed.iter().any(|pod| pod.id == pinned.pod.id), "the stopped sandbox should still be there");
    until("", parked);
}
