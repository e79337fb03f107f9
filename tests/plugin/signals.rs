//! Signals that come while corepin starts, or executes itself again.

use std::fs::{self, File};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::host::Host;
use crate::support::machine::W8;
use crate::support::stand_in::CONTAINERD;
use crate::support::{guaranteed, require_sys_admin, until};

/// A corepin that is waiting for its lock, and that lock.
fn waiting_for_the_lock() -> (Host, File) {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let dir = host.corepin.path("state");
    fs::create_dir(&dir).unwrap();
    let lock = File::open(&dir).unwrap();
    lock.lock().unwrap();
    host.corepin.start();
    // Until the exec is over, the process still has this test's descriptors.
    until("corepin", || host.corepin.process_field("Name"));
    until(true, || {
        let mut open = fs::read_dir(format!("/proc/{}/fd", host.corepin.pid())).unwrap().flatten();
        let is_lock = |path: std::path::PathBuf| path == dir || path.to_string_lossy().ends_with("corepin-lock");
        open.any(|fd| fs::read_link(fd.path()).is_ok_and(is_lock))
    });
    (host, lock)
}

#[test]
fn sighup_while_waiting_for_the_lock_does_not_end_the_process() {
    let (mut host, lock) = waiting_for_the_lock();
    host.corepin.signal(Signal::SIGHUP);
    lock.unlock().unwrap();
    host.reconnect();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
}

#[test]
fn sigterm_or_sigint_while_waiting_for_the_lock_is_a_clean_exit() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let (mut host, _lock) = waiting_for_the_lock();
        assert_eq!(host.corepin.stop(signal).code(), Some(0));
    }
}

#[test]
#[ignore = "needs CAP_SYS_ADMIN: run hack/test"]
fn with_sys_admin_sighup_does_not_end_the_process_while_it_executes_itself_again() {
    require_sys_admin();
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    let pid = Pid::from_raw(host.corepin.pid() as i32);
    std::thread::scope(|scope| {
        let restart = scope.spawn(|| {
            host.corepin.configure("partitions: root");
            until(2, || host.corepin.log().matches(" starting ").count());
        });
        while !restart.is_finished() {
            kill(pid, Signal::SIGHUP).unwrap();
            std::thread::sleep(Duration::from_micros(200));
        }
    });
    host.reconnect();
    assert_eq!(host.exclusive(), "2-3");
}
