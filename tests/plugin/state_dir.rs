//! The state directory, or a file in it, is deleted while corepin runs.

use std::fs::{self, File};

use nix::sys::signal::Signal;

use crate::support::corepin::Corepin;
use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{guaranteed, until};

#[test]
fn a_deleted_state_directory_comes_back_whole() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "interrupts: steer");
    let affinity = host.corepin.path("proc/irq/24/smp_affinity_list");
    put(&affinity, "0-7");
    host.corepin.set("AUDIT_INTERVAL", "3600");
    host.start_corepin();
    host.start("db", guaranteed(2000));
    until("0-1,4-7", || fs::read_to_string(&affinity).unwrap());
    let dir = host.corepin.path("state");
    let holds = |file: &str, text: &str| fs::read_to_string(dir.join(file)).is_ok_and(|saved| saved.contains(text));
    let assert_whole = || {
        until("active", || host.corepin.status()["state"].clone());
        until(true, || holds("state.json", "2-3") && holds("interrupts.json", "0-7"));
        assert!(File::open(&dir).unwrap().try_lock().is_err(), "the directory is not locked");
        until(Some(0), || host.corepin.status()["troubles"].as_array().map(Vec::len));
    };
    assert_whole();

    until(true, || fs::remove_dir_all(&dir).is_ok());
    assert_whole();
    for file in ["admin.sock", "state.json", "interrupts.json"] {
        fs::remove_file(dir.join(file)).unwrap();
    }
    assert_whole();
}

#[test]
fn a_second_instance_is_kept_out_while_the_state_directory_is_gone() {
    let mut host = Host::new(W8, "");
    // Stopped, the first cannot put the directory back.
    host.corepin.signal(Signal::SIGSTOP);
    until(true, || fs::remove_dir_all(host.corepin.path("state")).is_ok());
    let mut second = Corepin::new();
    second.environment = host.corepin.environment.clone();
    second.start();
    until(true, || second.log().contains("another corepin is already running"));
    assert!(!host.corepin.path("state/admin.sock").exists());

    host.corepin.signal(Signal::SIGCONT);
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    until("active", || host.corepin.status()["state"].clone());
}
