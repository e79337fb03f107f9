//! A state directory on a file system that the kernel has made read-only.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::assert_runs_on;
use crate::support::corepin::Corepin;
use crate::support::node::Node;
use crate::support::{burstable, guaranteed, until};

struct Disk(PathBuf);

impl Disk {
    fn mount(&self, arguments: &[&str]) -> bool {
        Command::new("mount").args(arguments).arg(&self.0).status().unwrap().success()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_read_only_disk_costs_only_the_state_file() {
    let node = Node::new();
    let mut corepin = node.corepin("");
    let disk = Disk(corepin.path("state"));
    fs::create_dir(&disk.0).unwrap();
    assert!(disk.mount(&["-t", "tmpfs", "tmpfs"]));
    corepin.start();
    node.await_plugin(&corepin);
    let neighbour = node.start("neighbour", burstable(500));
    // It fails while a file is being written.
    until(true, || disk.mount(&["-o", "remount,ro"]));

    let pinned = node.start("pinned", guaranteed(1000));
    let grant = pinned.first_cpus();
    assert_eq!(grant.len(), 1);
    until(true, || corepin.trouble("StateUnavailable").contains("Read-only file system"));

    // The state file has not heard of the grant, and the dead admin socket cannot be replaced.
    corepin.stop(Signal::SIGKILL);
    corepin.start();
    node.await_plugin(&corepin);
    assert_runs_on(&node, &pinned, &grant);
    assert_runs_on(&node, &neighbour, &(&node.online - &grant));
    let mut second = Corepin::new();
    second.environment = corepin.environment.clone();
    second.start();
    until(true, || second.log().contains("another corepin is already running"));
    drop(second);

    assert!(disk.mount(&["-o", "remount,rw"]));
    until(true, || fs::read_to_string(disk.0.join("state.json")).is_ok_and(|state| state.contains(&pinned.id)));
    until("", || corepin.trouble("StateUnavailable"));
}
