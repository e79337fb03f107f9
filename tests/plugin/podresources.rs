//! kubelet's podresources API with corepin's CPUs in it, between a stand-in kubelet and a client.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prost::Message;

use crate::support::corepin::Corepin;
use crate::support::host::Host;
use crate::support::kubelet::{
    Allocatable, Container, Devices, Get, Kubelet, Memory, NumaNode, Pod, Pods, State, Topology,
};
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{Ask, assert_contains, burstable, grpc, guaranteed, until};

const LIST: &str = "v1.PodResourcesLister/List";
const TROUBLE: &str = "PodResourcesUnavailable";
const FIXED_PATH: &str = "/var/lib/kubelet/pod-resources";

struct Node {
    host: Host,
    kubelet: Option<Kubelet>,
    state: Arc<Mutex<State>>,
    socket: PathBuf,
}

/// The container `app` of `default/db`, whose sidecar requests 100m.
fn db() -> Ask {
    guaranteed(2000).in_pod_of(2100)
}

fn memory_on_node_0(size: u64) -> Vec<Memory> {
    vec![Memory { kind: "memory".into(), size, topology: Some(Topology { nodes: vec![NumaNode { id: 0 }] }) }]
}

fn gpus() -> Vec<Devices> {
    vec![Devices { resource: "example.com/gpu".into(), ids: vec!["a".into(), "b".into()] }]
}

fn pod(namespace: &str, name: &str, containers: &[&str]) -> Pod {
    let container =
        |name: &&str| Container { name: name.to_string(), devices: gpus(), future: -7, ..Default::default() };
    let containers = containers.iter().map(container).collect();
    Pod { name: name.into(), namespace: namespace.into(), containers, cpu_ids: vec![], future: 8 }
}

impl Node {
    /// kubelet lists `default/db`, `default/web` and `other/db`. corepin is not started.
    fn before_corepin(config: &str) -> Self {
        let mut host = Host::before_corepin(CONTAINERD, W8, config);
        let socket = host.corepin.path("state/api.sock");
        host.corepin.set("PODRESOURCES_SOCKET", socket.to_str().unwrap());
        let pods = vec![
            pod("default", "db", &["sidecar", "app"]),
            pod("default", "web", &["app"]),
            pod("other", "db", &["app"]),
        ];
        let state = State {
            pods: Pods { pods, future: "kept".into() },
            allocatable: Allocatable { devices: gpus(), ..Default::default() },
            ..State::default()
        };
        let mut node = Self { host, kubelet: None, state: Arc::new(Mutex::new(state)), socket };
        node.start_kubelet();
        node
    }

    fn new(config: &str) -> Self {
        let mut node = Self::before_corepin(config);
        node.host.start_corepin();
        until(true, || node.list().is_ok());
        node
    }

    fn start_kubelet(&mut self) {
        let socket = self.host.corepin.path("kubelet/pod-resources/kubelet.sock");
        self.kubelet = Some(Kubelet::start(&socket, self.state.clone()));
    }

    fn kubelets_list(&self) -> Pods {
        self.state.lock().unwrap().pods.clone()
    }

    fn list(&self) -> Result<Pods, String> {
        list(&self.socket)
    }

    fn get(&self, name: &str) -> Result<Pod, String> {
        let request = Get { name: name.into(), namespace: "default".into() }.encode_to_vec();
        let answer = grpc::call(&self.socket, "v1.PodResourcesLister/Get", &request)?;
        Ok(Pods::decode(&*answer).unwrap().pods.remove(0))
    }

    fn allocatable(&self) -> Result<Allocatable, String> {
        let answer = grpc::call(&self.socket, "v1.PodResourcesLister/GetAllocatableResources", &[])?;
        Ok(Allocatable::decode(&*answer).unwrap())
    }

    /// Those of `default/db`'s container `app`.
    fn cpu_ids(&self) -> Result<Vec<i64>, String> {
        Ok(self.list()?.pods.remove(0).containers.remove(1).cpu_ids)
    }
}

fn list(socket: &Path) -> Result<Pods, String> {
    grpc::call(socket, LIST, &[]).map(|answer| Pods::decode(&*answer).unwrap())
}

#[test]
fn the_answers_are_kubelets_with_exclusive_cpus_added_and_nothing_lost() {
    let mut node = Node::new("");
    node.host.start("db/sidecar", guaranteed(100).in_pod_of(2100));
    node.host.start("db", guaranteed(2000).in_pod_of(2100));
    node.host.start("web", burstable(500));
    let mut wanted = node.kubelets_list();
    wanted.pods[0].containers[1].cpu_ids = vec![2, 3];
    wanted.pods[0].containers[1].memory = memory_on_node_0(64 << 20);
    until(Ok(wanted.clone()), || node.list());
    assert_eq!(node.get("db"), Ok(wanted.pods[0].clone()));
    assert_eq!(node.get("absent").unwrap_err(), "code 2: pod absent in namespace default not found");
    let allocatable = node.allocatable().unwrap();
    assert_eq!((allocatable.devices, allocatable.cpu_ids), (gpus(), (1..8).collect()));
    let old = grpc::call(&node.socket, "v1alpha1.PodResourcesLister/List", &[]);
    assert_contains(&old.unwrap_err(), "code 12");
    assert_eq!(node.host.corepin.trouble(TROUBLE), "");

    node.host.resize("db", 1000).unwrap();
    until(Ok(vec![node.host.cpus("db").parse().unwrap()]), || node.cpu_ids());
    node.host.stop("db");
    until(Ok(node.kubelets_list()), || node.list());
    node.host.reload("reserved: {cpus: 0-3}");
    until(vec![4, 5, 6, 7], || node.allocatable().unwrap().cpu_ids);
}

#[test]
fn a_pod_level_grant_is_listed_once_and_only_for_its_own_pod() {
    let mut node = Node::new("");
    node.host.start("db/sidecar", guaranteed(2000).in_pod_of(2000));
    node.host.start("db", guaranteed(2000).in_pod_of(2000));
    node.host.start("web", guaranteed(2000));
    let (db, web) = (node.get("db").unwrap(), node.get("web").unwrap());
    assert_eq!([&db.cpu_ids, &db.containers[0].cpu_ids, &db.containers[1].cpu_ids], [&vec![2, 3], &vec![], &vec![]]);
    assert_eq!([&web.cpu_ids, &web.containers[0].cpu_ids], [&vec![], &vec![4, 5]]);
}

#[test]
fn the_ids_are_there_as_soon_as_the_creation_is_answered() {
    let mut node = Node::new("");
    for _ in 0..20 {
        let instance = node.host.runtime.prepare("db", &db());
        node.host.runtime.create("db", instance).unwrap();
        assert_eq!(node.cpu_ids(), Ok(vec![2, 3]));
        node.host.delete("db");
        until(Ok(vec![]), || node.cpu_ids());
    }
}

#[test]
fn memory_is_listed_by_numa_node_where_kubelet_lists_none() {
    let mut node = Node::new("");
    node.host.start("db", db().with_memory(1 << 30));
    assert_eq!(node.get("db").unwrap().containers[1].memory, memory_on_node_0(1 << 30));
    assert_eq!(node.allocatable().unwrap().memory, memory_on_node_0(16 << 30));
}

#[test]
fn an_empty_directory_that_a_clients_volume_left_at_the_sockets_path_is_replaced() {
    let mut node = Node::before_corepin("");
    fs::create_dir_all(&node.socket).unwrap();
    node.host.start_corepin();
    until(Ok(node.kubelets_list()), || node.list());
}

#[test]
fn a_client_gets_its_mount_on_standby_too_and_one_without_is_counted() {
    let mut node = Node::before_corepin("trustedNamespaces: [ovn]");
    node.host.set_kubelet_policy("static");
    assert_eq!(start_client(&mut node.host, "early", "ovn", FIXED_PATH), Some(FIXED_PATH.into()));
    node.host.start_corepin();
    let dir = start_client(&mut node.host, "late", "ovn", FIXED_PATH).unwrap();
    until(Ok(node.kubelets_list()), || list(&dir.join("kubelet.sock")));
    let status = node.host.corepin.run(&["status"]).stdout;
    assert_contains(&status, "variables or mounts until they restart: ovn/early/app ");
    assert_contains(&node.host.corepin.run(&["migrate"]).stdout, "would see no CPUs: ovn/early ");
}

#[test]
fn kubelets_own_cpus_pass_through_while_corepin_stands_by() {
    let mut node = Node::before_corepin("");
    node.host.set_kubelet_policy("static");
    node.state.lock().unwrap().pods.pods[0].containers[1].cpu_ids = vec![6, 7];
    node.state.lock().unwrap().allocatable.cpu_ids = vec![5, 6, 7];
    node.host.start_corepin();
    until(Ok(node.kubelets_list()), || node.list());
    assert_eq!(node.allocatable().unwrap().cpu_ids, [5, 6, 7]);
}

#[test]
fn either_side_can_restart_and_no_answer_lacks_the_cpus() {
    let mut node = Node::new("");
    node.host.start("db", db());
    node.kubelet = None;
    assert_contains(&node.list().unwrap_err(), "code 14: corepin: cannot ask kubelet at");
    assert_contains(&node.host.corepin.trouble(TROUBLE), "check that it runs");
    node.start_kubelet();
    until("", || node.host.corepin.trouble(TROUBLE));
    assert_eq!(node.cpu_ids(), Ok(vec![2, 3]));

    node.host.corepin.stop(nix::sys::signal::Signal::SIGKILL);
    node.host.corepin.start();
    until(true, || UnixStream::connect(&node.socket).is_ok());
    assert_contains(&node.list().unwrap_err(), "code 14: corepin has not heard from the container runtime");
    node.host.reconnect();
    assert_eq!(node.cpu_ids(), Ok(vec![2, 3]));

    node.host.runtime.restart();
    until("connecting", || node.host.corepin.status()["state"].clone());
    assert_eq!(node.cpu_ids(), Ok(vec![2, 3]));
    fs::remove_file(&node.socket).unwrap();
    until(Ok(vec![2, 3]), || node.cpu_ids());
}

#[test]
fn a_kubelet_that_hangs_holds_up_no_container() {
    let mut node = Node::new("");
    let before = node.state.lock().unwrap().calls.len();
    node.state.lock().unwrap().hangs = true;
    let socket = node.socket.clone();
    let client = std::thread::spawn(move || list(&socket));
    until(true, || node.state.lock().unwrap().calls.len() > before);
    assert_eq!(node.host.start("db", db()), "2-3");
    assert_contains(&client.join().unwrap().unwrap_err(), "no answer in 3 s");
    node.state.lock().unwrap().hangs = false;
    until(Ok(vec![2, 3]), || node.cpu_ids());
}

#[test]
fn a_crowd_of_clients_stays_within_kubelets_rate_limit_and_gets_fresh_answers() {
    let node = Node::new("");
    std::thread::scope(|scope| {
        for client in 0..20 {
            let node = &node;
            scope.spawn(move || {
                for round in 0..10 {
                    let name = format!("pod-{client}-{round}");
                    node.state.lock().unwrap().pods.pods.push(pod("default", &name, &["app"]));
                    assert!(node.list().unwrap().pods.iter().any(|pod| pod.name == name), "the answer is stale");
                }
                node.get("db").unwrap();
            });
        }
    });
    let calls = node.state.lock().unwrap().calls.clone();
    assert!(calls.len() < 200, "no answer was shared");
    // kubelet's bucket holds 10 calls, and refills in 100 ms. A slow machine only spreads the calls further.
    assert!(calls.windows(11).all(|burst| burst[10] - burst[0] > Duration::from_millis(100)));
}

/// A frame of HTTP/2 on stream 1, or for settings on stream 0.
fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let stream = u8::from(kind != 4);
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

/// Calls `List` by hand, with padding and priorities. Returns the first frame of data, or `None` for a reset.
fn list_with_authority(socket: &Path, authority: &str) -> Option<Pods> {
    let path = format!("/{LIST}");
    let fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", &path),
        (":authority", authority),
        ("content-type", "application/grpc"),
    ];
    let mut headers = vec![0, 0, 0, 0, 16];
    for (name, value) in fields {
        headers.extend([&[0x40, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat());
    }
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    let padded_message = [2, 0, 0, 0, 0, 0, 0, 0];
    let frames = [frame(4, 0, &[]), frame(2, 0, &[0; 5]), frame(1, 0x24, &headers), frame(0, 0x09, &padded_message)];
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.write_all(&[preface, frames.concat()].concat()).unwrap();
    loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        stream.read_exact(&mut payload).unwrap();
        match head[3] {
            0 => return Some(Pods::decode(&payload[5..]).unwrap()),
            3 => return None,
            _ => {}
        }
    }
}

#[test]
fn a_client_may_send_the_sockets_path_as_its_authority() {
    let node = Node::new("");
    for authority in ["localhost", "/var/lib/kubelet/pod-resources/kubelet.sock", "%2Fvar%2Flib%2Fkubelet.sock", ""] {
        assert_eq!(list_with_authority(&node.socket, authority), Some(node.kubelets_list()), "{authority}");
    }
}

#[test]
fn bad_requests_get_errors_and_too_many_clients_are_reported() {
    let node = Node::new("");
    assert_contains(&grpc::call(&node.socket, "v1.PodResourcesLister/Watch", &[]).unwrap_err(), "code 12");
    assert_contains(&node.get(&"x".repeat(5000)).unwrap_err(), "too large");
    let mut stream = UnixStream::connect(&node.socket).unwrap();
    stream.write_all(b"GET /pods HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let _ = stream.read_to_end(&mut Vec::new());

    let mut idle = Vec::new();
    until(true, || {
        idle.extend((0..10).map(|_| UnixStream::connect(&node.socket).unwrap()));
        node.host.corepin.trouble(TROUBLE).contains("has 64 connections")
    });
    drop(idle);
    until(Ok(node.kubelets_list()), || node.list());
    until("", || node.host.corepin.trouble(TROUBLE));
}

#[test]
fn nothing_but_a_dead_socket_is_replaced() {
    let mut node = Node::before_corepin("");
    put(&node.socket, "precious");
    node.host.start_corepin();
    until(true, || node.host.corepin.trouble(TROUBLE).contains("is not a socket"));
    assert_eq!(fs::read_to_string(&node.socket).unwrap(), "precious");
    let other = UnixListener::bind(node.socket.with_extension("other")).unwrap();
    fs::rename(node.socket.with_extension("other"), &node.socket).unwrap();
    until(true, || node.host.corepin.trouble(TROUBLE).contains("another program listens there"));
    assert_eq!(node.host.start("db", db()), "2-3");
    drop(other);
    until(Ok(vec![2, 3]), || node.cpu_ids());
}

#[test]
fn kubelets_own_socket_is_refused() {
    let corepin = Corepin::new();
    W8.write(&corepin.path("sys"));
    fs::create_dir_all(corepin.path("kubelet/pod-resources")).unwrap();
    let alias = corepin.path("sys/../kubelet/pod-resources/kubelet.sock");
    let outcome = corepin.run(&["run", "--podresources-socket", alias.to_str().unwrap()]);
    assert_eq!(outcome.code, 1);
    assert_contains(&outcome.stderr, "names kubelet's own socket");
}

/// Starts a client that mounts `volume`. Returns the host's side of its podresources directory.
fn start_client(host: &mut Host, name: &str, namespace: &'static str, volume: &str) -> Option<PathBuf> {
    let ask = burstable(10).in_namespace(namespace).annotated("podresources.corepin.nri", "true");
    let instance = host.runtime.prepare(name, &ask).with_volume(volume, &["rbind", "rprivate", "rw"]);
    host.launch(name, instance).unwrap();
    host.runtime.instances[name].mount(FIXED_PATH).map(|mount| mount.source.clone().into())
}

#[test]
fn a_client_with_a_fixed_path_gets_the_socket_if_it_asks_and_is_trusted() {
    let mut node = Node::new("trustedNamespaces: [ovn]");
    let dir = start_client(&mut node.host, "trusted", "ovn", FIXED_PATH).unwrap();
    node.host.start("db", db());
    node.host.restart_corepin();
    until(Ok(vec![2, 3]), || list(&dir.join("kubelet.sock")).map(|list| list.pods[0].containers[1].cpu_ids.clone()));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "the client sees more than the socket");
    assert_eq!(start_client(&mut node.host, "whole", "ovn", "/var/lib/kubelet"), Some(dir));
    assert_eq!(node.host.corepin.told(TROUBLE), "");

    let unasked = node.host.runtime.prepare("unasked", &burstable(10).in_namespace("ovn")).with_volume(FIXED_PATH, &[]);
    node.host.launch("unasked", unasked).unwrap();
    assert_eq!(node.host.runtime.instances["unasked"].mount(FIXED_PATH).unwrap().source, FIXED_PATH);
    assert_eq!(start_client(&mut node.host, "untrusted", "default", FIXED_PATH), Some(FIXED_PATH.into()));
    until(true, || node.host.corepin.told(TROUBLE).contains("the namespace is not in trustedNamespaces"));
    assert_eq!(start_client(&mut node.host, "file", "ovn", &format!("{FIXED_PATH}/kubelet.sock")), None);
    until(true, || node.host.corepin.told(TROUBLE).contains("has a volume at"));
}

#[test]
fn without_the_flag_a_client_keeps_kubelets_socket() {
    let mut host = Host::new(W8, "trustedNamespaces: [ovn]");
    assert_eq!(start_client(&mut host, "client", "ovn", FIXED_PATH), Some(FIXED_PATH.into()));
    until(true, || host.corepin.told(TROUBLE).contains("corepin runs without --podresources-socket"));
    assert!(!host.corepin.path("corepin-mounts").exists());
}
