//! `/run/corepin`, as a container that is not root sees it.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::node::{Container, Node, variable};
use crate::support::{Ask, assert_contains, guaranteed, list, until};

/// It reads with the shell's own `read`, which fails on a text without its final newline, and logs each change.
const TIGHT_READER: &str = r#"last=none; while :; do
    read -r cpus </run/corepin/exclusive || cpus=broken
    [ "$cpus" = "$last" ] || echo "saw [$cpus]"
    last=$cpus
done"#;

fn asking(millis: i64) -> Ask {
    Ask { user: Some(65534), ..guaranteed(millis) }.annotated("cpu-files.corepin.nri", "true")
}

fn root() -> PathBuf {
    PathBuf::from(variable("NRI_SOCKET")).with_file_name("corepin-mounts")
}

fn seen(reader: &Container) -> Vec<String> {
    let log = reader.log();
    log.lines().filter_map(|line| Some(line.split_once("saw [")?.1.strip_suffix(']')?.to_owned())).collect()
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_tight_reader_follows_resizes_through_restarts() {
    let node = Node::new();
    let mut corepin = node.started_corepin("");
    let reader = node.run_in(&node.pod("reader", &asking(1000)), TIGHT_READER).unwrap();
    until(vec![list(&node.cpuset(&reader))], || seen(&reader));
    assert_eq!(node.exec(&reader, "echo /run/corepin/*").replace("/run/corepin/", ""), "exclusive numa-nodes shared");
    assert_contains(&node.exec(&reader, "grep Uid /proc/1/status"), "Uid: 65534");
    assert_contains(&node.exec(&reader, "grep /run/corepin /proc/1/mountinfo"), "/run/corepin ro,");

    let mut grants = BTreeSet::from([String::new()]);
    for round in 0..20 {
        node.resize(&reader, &guaranteed(900)).unwrap();
        until(Some(String::new()), || seen(&reader).pop());
        until(list(&node.online), || node.exec(&reader, "cat /run/corepin/shared"));
        node.resize(&reader, &guaranteed(1000)).unwrap();
        let grant = list(&node.cpuset(&reader));
        until(Some(grant.clone()), || seen(&reader).pop());
        grants.insert(grant);
        if round % 5 == 0 {
            corepin.stop(if round % 10 == 0 { Signal::SIGKILL } else { Signal::SIGTERM });
            corepin.start();
            node.await_plugin(&corepin);
        }
    }
    // An empty file would have shown as `broken`, and any other flicker as a further change.
    assert_eq!((BTreeSet::from_iter(seen(&reader)), seen(&reader).len()), (grants, 41));
    assert_eq!(corepin.told("CpuFilesUnavailable"), "");

    let dir = root().join("cpu-files").join(&reader.id);
    corepin.stop(Signal::SIGKILL);
    node.stop(&reader);
    assert!(dir.exists());
    corepin.start();
    until(false, || dir.exists());
}

struct Tmpfs;

impl Tmpfs {
    fn mount(&self, options: &str) {
        assert!(
            Command::new("mount").args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(root()).status().unwrap().success()
        );
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(root()).status();
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_full_or_read_only_file_system_fails_no_container() {
    // One page has no room for three files.
    for (options, error) in [("size=1", "No space left on device"), ("ro", "Read-only file system")] {
        let node = Node::new();
        fs::create_dir_all(root()).unwrap();
        let tmpfs = Tmpfs;
        tmpfs.mount(options);
        let corepin = node.started_corepin("");
        let pinned = node.start("pinned", asking(1000));
        assert_eq!(pinned.first_cpus().len(), 1);
        assert_eq!(node.exec(&pinned, "[ -e /run/corepin ] || echo absent"), "absent");
        assert_contains(&corepin.trouble("CpuFilesUnavailable"), error);
    }
}
