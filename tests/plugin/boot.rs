//! The boot plugin: corepin leaves it on the node, and the runtime starts it after a reboot.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::support::corepin::Corepin;
use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::nri::Wire;
use crate::support::stand_in::{CONTAINERD, Flavour, StandIn};
use crate::support::{Ask, assert_contains, burstable, guaranteed, until};

pub fn program(host: &Host) -> PathBuf {
    host.corepin.path("proc/1/root/opt/nri/plugins/00-corepin-boot")
}

pub fn is_installed(host: &Host) -> bool {
    fs::metadata(program(host)).is_ok_and(|metadata| metadata.permissions().mode() & 0o100 != 0)
}

pub fn turn_on(host: &mut Host) {
    fs::create_dir_all(host.corepin.path("proc/1/root/opt")).unwrap();
    host.corepin.set("BOOT_PLUGIN", "true");
}

fn before_corepin(flavour: Flavour) -> Host {
    let mut host = Host::before_corepin(flavour, W8, "trustedNamespaces: [default]");
    turn_on(&mut host);
    host
}

/// Starts the boot plugin as a runtime does. Returns its process, and the runtime's end.
fn reboot(host: &mut Host) -> (Corepin, StandIn) {
    until(true, || is_installed(host));
    host.stop_corepin();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut launch = Command::new("/bin/sh");
    launch.args(["-c", "exec \"$0\" 3<&0 </dev/null"]).arg(program(host)).stdin(OwnedFd::from(theirs)).env_clear();
    launch.envs([("NRI_PLUGIN_NAME", "corepin-boot"), ("NRI_PLUGIN_IDX", "00"), ("NRI_PLUGIN_SOCKET", "3")]);
    let mut plugin = Corepin::new();
    plugin.spawn(&mut launch);
    let mut runtime = StandIn::new(CONTAINERD, plugin.path("nri.sock"), plugin.path("cgroup"));
    runtime.greet(Wire::new(ours), "").unwrap();
    runtime.synchronize();
    (plugin, runtime)
}

fn create(runtime: &mut StandIn, name: &str, ask: Ask) -> Result<(), String> {
    let instance = runtime.prepare(name, &ask);
    runtime.create(name, instance)
}

#[test]
fn it_holds_back_what_is_to_be_pinned_and_exits_when_corepin_is_back() {
    let mut host = before_corepin(CONTAINERD);
    host.start_corepin();
    assert_eq!(host.corepin.status()["unguardedAtBoot"], serde_json::Value::Null);
    let (mut plugin, mut runtime) = reboot(&mut host);
    assert_eq!(runtime.events, 0x8, "it asks for more than creations");
    assert_contains(&create(&mut runtime, "db", guaranteed(2000)).unwrap_err(), "waits until corepin has started");
    // Only the last configuration says that this one is pinned.
    create(&mut runtime, "cache", burstable(1000).annotated("pool.corepin.nri", "exclusive")).unwrap_err();
    create(&mut runtime, "web", burstable(500)).unwrap();
    create(&mut runtime, "etcd", guaranteed(2000).annotated("kubernetes.io/config.source", "file")).unwrap();
    assert_eq!(runtime.instances["web"].cpu.cpus, "");

    host.start_corepin();
    assert!(plugin.wait().success());
    assert!(is_installed(&host));
}

#[test]
fn it_gives_up_and_leaves_nothing_behind() {
    let mut host = before_corepin(CONTAINERD);
    host.corepin.set("BOOT_WAIT", "1");
    host.start_corepin();
    let (mut plugin, mut runtime) = reboot(&mut host);
    create(&mut runtime, "db", guaranteed(2000)).unwrap_err();
    assert!(plugin.wait().success());
    assert_eq!(fs::read_dir(host.corepin.path("proc/1/root/opt")).unwrap().count(), 0);
}

#[test]
fn it_is_there_only_while_corepin_manages_the_node_and_other_plugins_stay() {
    let mut host = before_corepin(CONTAINERD);
    let other = program(&host).with_file_name("10-other");
    put(&other, "");
    host.start_corepin();
    until(true, || is_installed(&host));
    host.set_kubelet_policy("static");
    until(false, || program(&host).exists());
    host.set_kubelet_policy("none");
    until(true, || is_installed(&host));

    host.corepin.set("BOOT_PLUGIN", "false");
    host.restart_corepin();
    assert_eq!(fs::read_dir(other.parent().unwrap()).unwrap().count(), 1);
    assert_contains(&host.corepin.run(&["status"]).stdout, "a reboot can start pods unpinned (the boot plugin is off)");
}

#[test]
fn status_says_why_a_node_cannot_have_it_and_that_is_no_trouble() {
    let gap = |host: &Host| host.corepin.status()["unguardedAtBoot"].as_str().unwrap_or_default().to_owned();
    let mut old = before_corepin(Flavour { version: "v1.7.24", ..CONTAINERD });
    old.start_corepin();
    assert_eq!(gap(&old), "containerd v1.7.24 is too old for the boot plugin");
    old.stop_corepin();
    assert!(!program(&old).exists());

    let mut unwritable = before_corepin(CONTAINERD);
    put(unwritable.corepin.path("proc/1/root/opt/nri"), "");
    unwritable.start_corepin();
    until(true, || gap(&unwritable).starts_with("cannot put the boot plugin into /opt/nri/plugins"));
    assert_eq!(unwritable.corepin.run(&["status"]).code, 0);

    let mut elsewhere = before_corepin(CONTAINERD);
    elsewhere.start_corepin();
    until(true, || is_installed(&elsewhere));
    let note = fs::File::open(program(&elsewhere).with_extension("json")).unwrap();
    note.set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
    elsewhere.runtime.restart();
    elsewhere.reconnect();
    until(true, || gap(&elsewhere).contains("the runtime has started without the boot plugin"));
}
