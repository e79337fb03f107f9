//! The configuration file, however it changes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, until};

const STRICT: &str = "reserved: {cpus: 0-1, strict: true}\n";

/// As kubelet updates a ConfigMap's volume.
fn publish_config_map(dir: &Path, version: &str, config: &str) {
    put(dir.join(version).join("config.yaml"), config);
    symlink(version, dir.join("..data_tmp")).unwrap();
    fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
}

#[test]
fn a_config_maps_swap_reaches_running_containers() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let dir = host.corepin.path("etc");
    publish_config_map(&dir, "..1", "version: 1");
    fs::remove_file(dir.join("config.yaml")).unwrap();
    symlink("..data/config.yaml", dir.join("config.yaml")).unwrap();
    host.start_corepin();
    host.start("web", burstable(500));
    assert_eq!(host.start("cache", guaranteed(1000)), "1");
    publish_config_map(&dir, "..2", STRICT);
    until(["2", "3-7"], || [host.cpus("cache"), host.cpus("web")]);
    assert_contains(&host.corepin.told("Moved"), "lost CPUs 1, and is now on exclusive CPU 2");
    host.start("next", burstable(500));
    assert_eq!(host.runtime.instances["cache"].cpu.cpus, "2", "the next reply brings the record up to date");
}

#[test]
fn sighup_reloads_and_does_not_end_the_process() {
    let mut host = Host::new(W8, "");
    host.start("web", burstable(500));
    // A write through another name raises no event in the watched directory.
    fs::hard_link(host.corepin.path("etc/config.yaml"), host.corepin.path("alias")).unwrap();
    // Polling finds the change too, so ask the log whether it was the signal. If polling won, try another change.
    let mut signals = 0;
    until(true, || {
        signals += 1;
        let mut alias = File::options().write(true).open(host.corepin.path("alias")).unwrap();
        alias.write_all(format!("{STRICT}# {signals}\n").as_bytes()).unwrap();
        drop(alias);
        host.corepin.signal(Signal::SIGHUP);
        until(signals, || host.corepin.log().matches("received SIGHUP").count());
        host.corepin.log().contains("received SIGHUP reloaded=true")
    });
    until("2-7", || host.cpus("web"));
}

#[test]
fn a_truncated_file_is_judged_as_it_stands_and_blocks_no_later_reload() {
    let mut host = Host::new(W8, &format!("{STRICT}quota: keep\n"));
    host.start("web", burstable(500));
    let path = host.corepin.path("etc/config.yaml");
    // truncate(2) modifies the file without opening it, so no close follows.
    nix::unistd::truncate(&path, STRICT.len() as i64).unwrap();
    until(STRICT, || host.saved_state()["lastGoodConfig"].clone());
    nix::unistd::truncate(&path, 0).unwrap();
    until(true, || host.corepin.trouble("ConfigRejected").contains("it is empty"));
    host.reload("reserved: {cpus: 0-2, strict: true}");
    assert_eq!(host.cpus("web"), "3-7");
}

#[test]
fn a_config_maps_swap_is_taken_whatever_was_done_to_the_old_file() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let dir = host.corepin.path("etc");
    let path = dir.join("config.yaml");
    publish_config_map(&dir, "..1", "version: 1");
    fs::remove_file(&path).unwrap();
    symlink("..data/config.yaml", &path).unwrap();
    host.start_corepin();
    host.start("web", burstable(500));

    nix::unistd::truncate(&path, 0).unwrap();
    publish_config_map(&dir, "..2", STRICT);
    until("2-7", || host.cpus("web"));

    let mut never_closed = File::create(&path).unwrap();
    never_closed.write_all(b"version: 1\n").unwrap();
    publish_config_map(&dir, "..3", "reserved: {cpus: 0-2, strict: true}");
    until("3-7", || host.cpus("web"));
}

#[test]
fn a_rejected_file_leaves_the_last_good_one_in_force_across_a_restart() {
    let mut host = Host::before_corepin(CONTAINERD, W8, STRICT);
    host.corepin.serve_http();
    host.start_corepin();
    host.start("web", burstable(500));
    host.corepin.configure("reserved: {cpus: 0}\nquota: kep\n");
    until(1.0, || host.corepin.metric("corepin_config_rejected"));
    host.restart_corepin();
    assert_contains(&host.corepin.trouble("ConfigRejected"), "config.yaml:2: unknown value \"kep\"");
    assert_eq!([host.cpus("web"), host.start("new", burstable(500))], ["2-7"; 2]);
    host.reload("reserved: {cpus: 0}\nquota: keep\n");
    assert_eq!((host.cpus("web"), host.corepin.metric("corepin_config_rejected")), ("0-7".into(), 0.0));
}

#[test]
fn a_file_turned_down_for_a_running_containers_sake_stays_so_across_a_restart() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(6000));
    host.corepin.configure("reserved: {cpus: 0-3}");
    until(true, || host.corepin.trouble("ConfigRejected").contains("default/db/app holds"));
    host.restart_corepin();
    until(true, || host.corepin.trouble("ConfigRejected").contains("default/db/app holds"));
    assert_eq!(host.corepin.status()["pools"]["reserved"], "0");
}

#[test]
fn a_half_written_empty_or_missing_file_is_not_taken_for_the_defaults() {
    let mut host = Host::new(W8, STRICT);
    host.start("web", burstable(500));
    let path = host.corepin.path("etc/config.yaml");
    let mut editor = File::create(&path).unwrap();
    editor.write_all(b"version: 1\n").unwrap();
    host.corepin.signal(Signal::SIGHUP);
    std::thread::sleep(Duration::from_millis(2500));
    assert_eq!(host.cpus("web"), "2-7");
    editor.write_all(b"reserved: {cpus: 0-2, strict: true}\n").unwrap();
    drop(editor);
    until("3-7", || host.cpus("web"));

    fs::write(&path, "").unwrap();
    until(true, || host.corepin.trouble("ConfigRejected").contains("it is empty"));
    fs::remove_file(&path).unwrap();
    until(true, || host.corepin.trouble("ConfigRejected").contains("cannot be read"));
    assert_eq!(host.cpus("web"), "3-7");
}

#[test]
fn a_bad_file_stops_the_first_start() {
    let oversized = "#".repeat(300_000);
    for (config, message) in [
        ("\nplacment: {}", "config.yaml:2: unknown key \"placment\"; did you mean \"placement\"?"),
        ("reserved:\n  cpus: 0-x", "config.yaml:2: \"0-x\" is not a CPU number or range; write a list such as"),
        ("reserved:\n  cpus: 6-9", "config.yaml:2: reserved.cpus names 8-9, which this machine does not have online"),
        (&oversized, "it is larger than the limit of 256 KiB"),
    ] {
        let host = Host::before_corepin(CONTAINERD, W8, config);
        let path = host.corepin.path("etc/config.yaml");
        for arguments in [&["run"][..], &["config", "check", path.to_str().unwrap()]] {
            let outcome = host.corepin.run(arguments);
            assert_eq!((outcome.code, &*outcome.stdout), (1, ""));
            assert_contains(&outcome.stderr, message);
        }
    }
}

#[test]
fn a_reserved_cpu_that_is_offline_does_not_stop_a_restart() {
    let mut host = Host::new(W8, "reserved: {cpus: 7}");
    host.set_online("0-6");
    host.restart_corepin();
    assert_contains(
        &host.corepin.trouble("ReservationUnmet"),
        "the reserved CPUs 7 are not available; 0 stay reserved",
    );
}
