//! Where kubelet's policy and reservation come from, and what happens while they are unknown.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::mock_http::MockHttp;
use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, guaranteed, until};

const CONFIGZ: &str = "GET /configz ";

struct Node {
    host: Host,
    kubelet: MockHttp,
    api: MockHttp,
}

impl Node {
    fn new() -> Self {
        let mut host = Host::before_corepin(CONTAINERD, W8, "");
        let api = MockHttp::api_server_of(&mut host.corepin);
        let kubelet = MockHttp::new();
        host.corepin.set("KUBELET_URL", &kubelet.url());
        Self { host, kubelet, api }
    }

    fn serve_configz(&self, config: Value) {
        self.kubelet.answer(CONFIGZ, 200, json!({ "kubeletconfig": config }));
    }

    fn set_allocatable(&self, cpu: &str) {
        let node = json!({ "status": { "capacity": { "cpu": "8" }, "allocatable": { "cpu": cpu } } });
        self.api.answer("GET /api/v1/nodes/n1 ", 200, node);
    }

    fn restart_kubelet(&self) {
        put(self.host.corepin.path("kubelet/device-plugins/kubelet.sock"), "");
    }
}

/// The reserved CPUs, and the source of kubelet's reservation.
fn reserved(host: &Host) -> String {
    let status = host.corepin.status();
    let source = status["kubelet"]["reservedSource"].as_str().unwrap_or("unknown");
    format!("{} {source}", status["pools"]["reserved"].as_str().unwrap())
}

fn point_at(host: &mut Host, variable: &str, file: &str) {
    host.corepin.set(variable, host.corepin.path(file).to_str().unwrap());
}

#[test]
fn configz_outranks_the_files_and_is_asked_again_only_when_kubelet_restarts() {
    let mut node = Node::new();
    put(node.host.corepin.path("kubelet/config.yaml"), "reservedSystemCPUs: 7");
    node.serve_configz(json!({ "reservedSystemCPUs": "0-3", "staticPodURLHeader": { "a": ["hush"] } }));
    node.host.corepin.set("LOG_LEVEL", "debug");
    node.host.start_corepin();
    until("0-3 configz", || reserved(&node.host));
    assert_eq!(node.host.start("db", guaranteed(2000)), "4-5");
    for command in ["status", "doctor"] {
        assert_contains(&node.host.corepin.run(&[command]).stdout, "it reserves CPUs 0-3 (from /configz)");
    }

    node.serve_configz(json!({ "kubeReserved": { "cpu": "1100m" } }));
    node.restart_kubelet();
    until("0-1 configz", || reserved(&node.host));
    let requests = node.kubelet.requests("");
    assert_eq!((requests.len(), node.api.requests("GET ").len()), (2, 0));
    assert_contains(&requests[0].head, "Bearer made-up");
    assert!(!node.host.corepin.log().contains("hush"));
}

#[test]
fn the_last_answer_holds_through_an_outage() {
    let mut node = Node::new();
    node.serve_configz(json!({ "reservedSystemCPUs": "0-3" }));
    node.host.start_corepin();
    until("0-3 configz", || reserved(&node.host));
    for (status, problem) in [(401, "401 Unauthorized"), (200, "is no kubelet's")] {
        node.kubelet.answer(CONFIGZ, status, json!("hush"));
        node.restart_kubelet();
        until(true, || node.host.corepin.status()["kubelet"]["problems"].to_string().contains(problem));
        assert_eq!(reserved(&node.host), "0-3 configz");
    }
    assert_eq!(node.host.start("db", guaranteed(2000)), "4-5");
    assert!(!node.host.corepin.status().to_string().contains("hush"));
}

#[test]
fn where_configz_is_closed_the_node_gives_the_count_and_the_files_the_cpus() {
    let mut node = Node::new();
    node.host.set_kubelet_policy("none");
    node.kubelet.answer(CONFIGZ, 403, Value::Null);
    node.set_allocatable("5900m");
    node.host.start_corepin();
    until("0-2 node", || reserved(&node.host));
    assert_eq!(node.host.corepin.trouble("KubeletUnknown"), "");

    put(node.host.corepin.path("kubelet/config.yaml"), "reservedSystemCPUs: 6-7");
    node.set_allocatable("6");
    node.restart_kubelet();
    until("6-7 nodeAndFiles", || reserved(&node.host));
}

#[test]
fn the_static_policy_is_seen_without_its_state_file() {
    let mut node = Node::new();
    node.serve_configz(json!({ "cpuManagerPolicy": "static" }));
    node.host.start_corepin();
    assert_eq!(node.host.start("db", guaranteed(2000)), "0-7");
    until("static", || node.host.corepin.status()["kubelet"]["policy"].clone());

    node.serve_configz(json!({ "cpuManagerPolicy": "none" }));
    node.restart_kubelet();
    until("2-3", || node.host.cpus("db"));
}

#[test]
fn it_stands_by_while_the_policy_is_unknown_and_needs_no_network_to_pin() {
    let mut node = Node::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    node.host.corepin.set("KUBELET_URL", &format!("http://{}", silent.local_addr().unwrap()));
    node.host.start_corepin();
    assert_eq!(node.host.start("db", guaranteed(2000)), "0-7");
    assert_contains(&node.host.corepin.trouble("KubeletUnknown"), "policy is unknown, so corepin stands by");
    assert_eq!(node.host.corepin.trouble("Standby"), "");

    node.host.set_kubelet_policy("none");
    until("2-3", || node.host.cpus("db"));
    assert_contains(&node.host.corepin.trouble("KubeletUnknown"), "reserved CPUs are unknown");
    assert_contains(&node.host.corepin.run(&["status"]).stdout, "its reservation is unknown");
}

#[test]
fn kubelet_is_never_asked_through_a_proxy() {
    let mut node = Node::new();
    let proxy = MockHttp::new();
    node.host.corepin.environment.push(("HTTPS_PROXY".into(), proxy.url()));
    node.serve_configz(json!({ "reservedSystemCPUs": "7" }));
    node.host.start_corepin();
    until("7 configz", || reserved(&node.host));
    assert!(proxy.requests(&format!("CONNECT {} ", node.kubelet.address)).is_empty());
}

#[test]
fn drop_ins_and_flag_files_count_and_a_half_written_one_changes_nothing() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let (drop_in, flags) = (host.corepin.path("conf.d/40-node.conf"), host.corepin.path("default/kubelet"));
    put(host.corepin.path("kubelet/config.yaml"), "reservedSystemCPUs: 1");
    put(&drop_in, "reservedSystemCPUs: 2-3");
    put(&flags, "");
    point_at(&mut host, "KUBELET_CONFIG_DIR", "conf.d");
    point_at(&mut host, "KUBELET_FLAGS", "default/kubelet");
    host.start_corepin();
    assert_eq!(reserved(&host), "2-3 files");
    for (half_written, problem) in [("", "40-node.conf: it has become empty"), ("reservedSystemCPUs: \"2", "quot")] {
        put(&drop_in, half_written);
        until(true, || host.corepin.trouble("KubeletUnknown").contains(problem));
        assert_eq!(reserved(&host), "2-3 files");
    }
    put(&drop_in, "reservedSystemCPUs: 2-3");
    put(&flags, "KUBELET_EXTRA_ARGS=--reserved-cpus=6-7");
    until("6-7 files", || reserved(&host));
    assert_eq!(host.corepin.trouble("KubeletUnknown"), "");
}

#[test]
fn each_distributions_kind_of_file_is_enough_on_its_own() {
    for (variable, file, text) in [
        ("KUBELET_CONFIG", "eks/config.json", r#"{"kind": "KubeletConfiguration", "kubeReserved": {"cpu": "2"}}"#),
        ("KUBELET_CONFIG", "openshift/kubelet.conf", "kind: KubeletConfiguration\nsystemReserved: {cpu: 1500m}"),
        ("KUBELET_FLAGS", "aks/kubelet", "KUBELET_FLAGS=--v=2 --kube-reserved=cpu=1180m,memory=1Gi\n"),
        ("KUBELET_FLAGS", "microk8s/kubelet", "--root-dir=${SNAP_COMMON}/var/lib/kubelet\n--reserved-cpus=0-1\n"),
        ("KUBELET_FLAGS", "k3s/config.yaml", "kubelet-arg: [reserved-cpus=0-1]\n"),
    ] {
        let mut host = Host::before_corepin(CONTAINERD, W8, "");
        put(host.corepin.path(file), text);
        point_at(&mut host, variable, file);
        host.start_corepin();
        assert_eq!(reserved(&host), "0-1 files", "{file}");
    }
}

#[test]
fn a_named_file_that_is_missing_is_not_taken_for_nothing_reserved() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.set_kubelet_policy("none");
    point_at(&mut host, "KUBELET_CONFIG", "typo.yaml");
    assert_contains(&host.corepin.run(&["doctor"]).stdout, "its reservation is unknown");
    host.start_corepin();
    assert_eq!(reserved(&host), "0 unknown");
    assert_contains(&host.corepin.trouble("KubeletUnknown"), "typo.yaml: cannot be read");
}

#[test]
fn a_file_of_kubelets_that_hangs_holds_up_no_reply() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.set_kubelet_policy("none");
    host.start_corepin();
    let fifo = host.corepin.path("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::fs::rename(fifo, host.corepin.path("kubelet/cpu_manager_state")).unwrap();
    for (name, cpus) in [("a", "2-3"), ("b", "4-5"), ("c", "6-7")] {
        std::thread::sleep(std::time::Duration::from_millis(600));
        assert_eq!(host.start(name, guaranteed(2000)), cpus);
    }
}
