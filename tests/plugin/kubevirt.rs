//! The file that shows virt-handler a CPU manager.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::host::Host;
use crate::support::machine::W8;
use crate::support::stand_in::CONTAINERD;
use crate::support::{Ask, burstable, until};

const ON: &str = "{kubevirt: true, trustedNamespaces: [kubevirt]}";
const KUBELET_DIR: &str = "/var/lib/kubelet";

fn node(config: &str) -> Host {
    let mut host = Host::before_corepin(CONTAINERD, W8, config);
    host.set_kubelet_policy("none");
    host.start_corepin();
    host
}

fn handler() -> Ask {
    burstable(10).in_namespace("kubevirt").labelled("kubevirt.io", "virt-handler")
}

/// Starts a container that mounts kubelet's directory. Returns what it has in place of kubelet's state file.
fn start(host: &mut Host, name: &str, ask: Ask, propagation: &str) -> Option<PathBuf> {
    let instance = host.runtime.prepare(name, &ask).with_volume(KUBELET_DIR, &["rbind", propagation, "rw"]);
    host.launch(name, instance).unwrap();
    let mount = host.runtime.instances[name].mount("/var/lib/kubelet/cpu_manager_state")?;
    assert!(mount.options.contains(&"ro".into()));
    Some(mount.source.clone().into())
}

/// As virt-handler reads it.
fn policy(file: &Path) -> serde_json::Value {
    serde_json::from_slice::<serde_json::Value>(&fs::read(file).unwrap()).unwrap()["policyName"].take()
}

#[test]
fn only_virt_handler_in_a_trusted_namespace_sees_a_cpu_manager() {
    let mut host = node(ON);
    let file = start(&mut host, "real/virt-handler", handler(), "rslave").unwrap();
    assert_eq!(policy(&file), "static");
    assert_eq!(policy(&host.corepin.path("kubelet/cpu_manager_state")), "none");
    fs::remove_file(&file).unwrap();
    until(true, || file.exists());

    assert_eq!(start(&mut host, "real/virt-launcher", handler(), "rslave"), None);
    assert_eq!(start(&mut host, "unlabelled/virt-handler", burstable(10).in_namespace("kubevirt"), "rslave"), None);
    assert_eq!(start(&mut host, "untrusted/virt-handler", handler().in_namespace("default"), "rslave"), None);
    let why = "corepin's /var/lib/kubelet/cpu_manager_state is not mounted: the namespace is not in trustedNamespaces";
    until(why, || host.corepin.told("KubeVirtUnavailable"));
}

#[test]
fn a_bidirectional_volume_is_made_one_way_so_that_the_file_cannot_reach_the_host() {
    let mut host = node(ON);
    start(&mut host, "old/virt-handler", handler(), "rshared").unwrap();
    let volume = host.runtime.instances["old/virt-handler"].mount(KUBELET_DIR).unwrap();
    assert_eq!((&*volume.source, volume.options.join(",")), (KUBELET_DIR, "rbind,rw,rslave".into()));
}

#[test]
fn the_file_follows_the_setting_in_place() {
    let mut host = node("trustedNamespaces: [kubevirt]");
    assert_eq!(start(&mut host, "early/virt-handler", handler(), "rshared"), None);
    assert!(!host.corepin.path("corepin-mounts").exists());
    host.reload(ON);
    until(true, || host.corepin.told("KubeVirtUnavailable").contains("restart the pod"));

    // A mount holds on to the inode, as this link does.
    let mounted = host.corepin.path("as-mounted");
    fs::hard_link(start(&mut host, "new/virt-handler", handler(), "rslave").unwrap(), &mounted).unwrap();
    host.stop_corepin();
    host.corepin.configure("trustedNamespaces: [kubevirt]");
    host.start_corepin();
    until("none", || policy(&mounted));
    host.reload(ON);
    until("static", || policy(&mounted));
    assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
    until("none", || policy(&mounted));
}

#[test]
fn there_is_no_mount_where_the_runtime_would_have_to_make_kubelets_file() {
    let mut host = node(ON);
    fs::remove_file(host.corepin.path("kubelet/cpu_manager_state")).unwrap();
    assert_eq!(start(&mut host, "handler/virt-handler", handler(), "rslave"), None);
    until(true, || host.corepin.told("KubeVirtUnavailable").contains("has no cpu_manager_state"));
}

#[test]
fn a_kubevirt_that_would_not_see_the_file_is_reported() {
    let mut host = node(ON);
    host.start("old/virt-handler", handler());
    until(true, || host.corepin.told("KubeVirtUnavailable").contains("KubeVirt does so from version 1.5"));
    assert!(host.runtime.instances["old/virt-handler"].container.mounts.is_empty());
}
