//! The DRA driver, between a made-up kubelet and a made-up API server.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::mock_http::MockHttp;
use crate::support::dra::{self, RegistrationStatus};
use crate::support::host::Host;
use crate::support::machine::{Machine, W8};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, until};

/// Node 0 is 0-3, of which 0 is reserved, and node 1 is 4-7.
const TWO_NODES: Machine = Machine { nodes: 2, cores: 2, ..W8 };
const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";
const CLAIMS: &str = "GET /apis/resource.k8s.io/v1/namespaces/default/resourceclaims";

struct Node {
    host: Host,
    api: MockHttp,
}

impl Node {
    fn new() -> Self {
        let mut host = Host::before_corepin(CONTAINERD, TWO_NODES, "reserved: {cpus: 0}");
        host.set_kubelet_policy("none");
        host.corepin.set("DRA", "true");
        host.corepin.set("RESCHEDULE_AFTER", "0.1");
        let api = MockHttp::api_server_of(&mut host.corepin);
        api.answer("GET /api/v1/nodes/n1", 200, json!({ "metadata": { "uid": "node-uid" } }));
        let bookmark = json!({ "apiVersion": "v1", "kind": "ResourceSlice", "metadata": { "resourceVersion": "7" } });
        api.answer(&format!("GET {SLICES}"), 200, json!({ "type": "BOOKMARK", "object": bookmark }));
        let stored = json!({ "spec": { "devices": [{ "allowMultipleAllocations": true }] } });
        api.answer(&format!("PATCH {SLICES}"), 200, stored);
        Self { host, api }
    }

    fn started() -> Self {
        let mut node = Self::new();
        node.host.start_corepin();
        node
    }

    /// The claim has the pod's name, and that is its UID too.
    fn allocated(&mut self, pod: &str, numa_node: usize, cpus: &str) -> Value {
        let uid = self.host.runtime.prepare(pod, &guaranteed(1000)).pod.uid;
        let of_a_gpu = json!({ "request": "gpu", "driver": "gpu.example", "pool": "n1", "device": "gpu-0" });
        let result = json!({
            "request": "cpus",
            "driver": "cpu.corepin.nri",
            "pool": format!("n1/numa-{numa_node}"),
            "device": format!("numa-{numa_node}"),
            "consumedCapacity": { "cpu": cpus },
        });
        let status = json!({
            "allocation": { "devices": { "results": [of_a_gpu, result] } },
            "reservedFor": [{ "resource": "pods", "name": pod, "uid": uid }],
        });
        json!({ "metadata": { "uid": pod }, "spec": {}, "status": status })
    }

    fn prepare(&self, pod: &str, claim: Value) -> Result<(), String> {
        self.api.answer(&format!("{CLAIMS}/{pod}"), 200, claim);
        dra::prepare(&self.host.corepin, pod, pod)
    }

    fn claim(&mut self, pod: &str, numa_node: usize, cpus: &str) {
        let claim = self.allocated(pod, numa_node, cpus);
        self.prepare(pod, claim).unwrap();
    }

    fn writes(&self) -> usize {
        self.api.requests(&format!("PATCH {SLICES}")).len()
    }

    /// Of each NUMA node, as it was written last.
    fn capacity(&self) -> String {
        let of_node = |id| {
            let is_about_it = |head: &str| head.contains(&format!("n1-corepin-numa-{id}")) && !head.contains("dryRun");
            let last = self.api.requests("").into_iter().rfind(|request| is_about_it(&request.head));
            let value = last.map(|request| request.body["spec"]["devices"][0]["capacity"]["cpu"]["value"].clone());
            value.unwrap_or_default().as_str().unwrap_or("none").to_owned()
        };
        format!("{} {}", of_node(0), of_node(1))
    }

    fn claimed(&self) -> String {
        let status = self.host.corepin.status();
        let claims = status["claims"].as_array().unwrap().iter();
        claims.map(|claim| claim["cpus"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn it_registers_once_it_could_pin_and_leaves_no_socket() {
    let mut node = Node::new();
    node.host.corepin.start();
    until("connecting", || node.host.corepin.status()["state"].clone());
    assert!(dra::info(&node.host.corepin).is_none() && node.writes() == 0);
    node.host.reconnect();
    until(true, || dra::info(&node.host.corepin).is_some());
    let info = dra::info(&node.host.corepin).unwrap();
    assert_eq!([&*info.kind, &info.name, &info.versions[0]], ["DRAPlugin", "cpu.corepin.nri", "v1.DRAPlugin"]);

    let refusal = RegistrationStatus { registered: false, error: "no such\nversion".into() };
    dra::registration(&node.host.corepin, "NotifyRegistrationStatus", &refusal).unwrap();
    assert_contains(&node.host.corepin.trouble("DraUnavailable"), "kubelet refuses the driver: no such");
    node.host.stop_corepin();
    assert!(!node.host.corepin.path(dra::REGISTRATION_SOCKET).exists() && !fs::exists(info.endpoint).unwrap());
}

#[test]
fn a_claim_holds_its_cpus_for_its_pod_alone_and_binds_it_to_their_node() {
    let mut node = Node::started();
    node.host.start("web", burstable(500));
    node.claim("db", 1, "2");
    node.claim("db", 1, "2");
    assert_eq!((node.claimed(), node.host.cpus("web")), ("4-5".into(), "0-7".into()));
    assert_contains(&node.host.try_start("big", guaranteed(6000)).unwrap_err(), "2 that other pods have claimed");
    assert_eq!(node.host.start("db", guaranteed(2000)), "4-5", "2-3 would fit better");
    assert_contains(
        &node.host.corepin.run(&["explain", "db"]).stdout,
        "claim db for 2 CPUs on NUMA node 1, holding 4-5",
    );
    assert_contains(&node.host.corepin.run(&["status"]).stdout, "claim default/db has db for 2 CPUs");

    node.host.delete("db");
    assert_eq!(node.claimed(), "4-5", "kubelet may yet make the pod another sandbox");
    dra::unprepare(&node.host.corepin, "db", "db");
    dra::unprepare(&node.host.corepin, "db", "db");
    assert_eq!(node.host.start("big", guaranteed(6000)), "2-7");
}

#[test]
fn the_capacity_follows_all_that_the_scheduler_does_not_count() {
    let mut node = Node::started();
    until("3 4", || node.capacity());
    assert_eq!(node.host.start("plain", guaranteed(1000)), "1");
    until("2 4", || node.capacity());
    let writes = node.writes();
    node.claim("db", 1, "2");
    node.host.start("db", guaranteed(2000));
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(node.writes(), writes, "a claim has changed a slice");

    assert_eq!(node.host.resize("db", 4000).unwrap(), "4-7");
    until("2 2", || node.capacity());
    assert_contains(&node.host.resize("db", 5000).unwrap_err(), "on NUMA node 1, to which it is bound");
    assert_eq!(node.host.resize("db", 1000).unwrap(), "4");
    until("2 4", || node.capacity());
    assert_eq!(node.claimed(), "4-5");

    node.host.set_online("0-6");
    until("2 3", || node.capacity());
    node.host.reload("{reserved: {cpus: '0,2'}, placement: {smt: whole-cores}}");
    // With its sibling offline, CPU 6 is a whole core.
    until("none 3", || node.capacity());
    node.host.set_kubelet_policy("static");
    until("none none", || node.capacity());
}

#[test]
fn a_slice_that_kubelet_has_deleted_is_written_again() {
    let node = Node::started();
    until("3 4", || node.capacity());
    let real_writes = || node.api.requests(&format!("PATCH {SLICES}/n1-corepin-numa-1?&force")).len();
    assert_eq!(real_writes(), 1);
    let slice = json!({ "metadata": { "name": "n1-corepin-numa-1", "resourceVersion": "8" } });
    node.api.answer_once(&format!("GET {SLICES}"), 200, json!({ "type": "DELETED", "object": slice }));
    until(2, real_writes);
}

#[test]
fn without_the_feature_gate_nothing_is_published_and_status_names_it() {
    let mut node = Node::new();
    node.api.answer(&format!("PATCH {SLICES}"), 200, json!({ "spec": { "devices": [{}] } }));
    node.host.start_corepin();
    until(true, || node.host.corepin.trouble("ClusterUnavailable").contains("gate DRAConsumableCapacity is off"));
    assert_eq!((node.capacity(), node.host.start("db", guaranteed(2000))), ("none none".into(), "2-3".into()));
}

#[test]
fn a_claim_outlives_a_crash_a_reboot_and_the_state_file_but_not_the_option() {
    let mut node = Node::started();
    node.claim("db", 1, "2");
    node.host.corepin.stop(Signal::SIGKILL);
    node.host.start_corepin();
    assert_eq!(node.claimed(), "4-5");
    assert_eq!(node.host.start("db", guaranteed(2000)), "4-5");

    node.host.crash_and_lose_state();
    node.host.start_corepin();
    assert_eq!(node.claimed(), "4-5");
    until("3 4", || node.capacity());

    node.host.corepin.set("DRA", "false");
    node.host.restart_corepin();
    assert_eq!((node.claimed(), node.host.cpus("db")), (String::new(), "4-5".into()));
}

#[test]
fn a_pod_that_loses_the_race_is_first_in_line_and_is_handed_back() {
    let mut node = Node::started();
    assert_eq!(node.host.start("plain", guaranteed(4000)), "4-7");
    node.claim("db", 1, "2");
    assert_contains(&node.host.corepin.told("Degraded"), "waiting for 2 to come free");
    let uid = node.host.runtime.prepare("db", &guaranteed(2000)).pod.uid;
    let owner = json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "rs", "uid": "u", "controller": true });
    let pod = json!({ "metadata": { "uid": uid, "ownerReferences": [owner] }, "status": { "phase": "Pending" } });
    node.api.answer("PATCH /api/v1/namespaces/default/pods/db/status", 200, pod);
    until(false, || {
        assert_contains(&node.host.try_start("db", guaranteed(2000)).unwrap_err(), "on NUMA node 1");
        std::thread::sleep(std::time::Duration::from_millis(200));
        node.api.requests("DELETE /api/v1/namespaces/default/pods/db").is_empty()
    });
    node.host.delete("plain");
    assert!(node.host.try_start("next", guaranteed(7000)).is_err());
    assert_eq!(node.host.start("db", guaranteed(2000)), "4-5");
}

#[test]
fn a_malformed_or_foreign_claim_gets_its_cause_and_changes_nothing() {
    const CPUS: &str = "/status/allocation/devices/results/1";
    let mut node = Node::started();
    node.claim("good", 0, "2000m");
    let pod = json!({ "resource": "pods", "name": "a", "uid": "a" });
    let cases = [
        ("/metadata/uid".into(), json!("another"), "does not exist any more"),
        ("/status/allocation".into(), Value::Null, "allocated nothing of cpu.corepin.nri"),
        ("/status/reservedFor".into(), json!([pod, pod]), "exactly one pod"),
        ("/status/reservedFor".into(), json!([]), "exactly one pod"),
        (format!("{CPUS}/driver"), json!("other.example"), "allocated nothing"),
        (format!("{CPUS}/pool"), json!("n2/numa-1"), "n2/numa-1 is not on the node n1"),
        (format!("{CPUS}/pool"), json!("n1/numa-99999999999"), "is not on the node n1"),
        (format!("{CPUS}/consumedCapacity"), Value::Null, "DRAConsumableCapacity"),
        (format!("{CPUS}/consumedCapacity/cpu"), json!("1500m"), "ask for a whole number"),
        (format!("{CPUS}/consumedCapacity/cpu"), json!("0"), "ask for a whole number"),
        (format!("{CPUS}/consumedCapacity/cpu"), json!("1Ti"), "ask for a whole number"),
        ("/status".into(), json!("words"), "invalid type"),
    ];
    for (path, value, cause) in cases {
        let mut claim = node.allocated("db", 1, "2");
        *claim.pointer_mut(&path).unwrap() = value;
        assert_contains(&node.prepare("db", claim).unwrap_err(), cause);
    }
    assert_contains(&dra::prepare(&node.host.corepin, "../../secrets", "x").unwrap_err(), "does not exist");
    node.api.answer(&format!("{CLAIMS}/db"), 403, Value::Null);
    assert_contains(&dra::prepare(&node.host.corepin, "db", "db").unwrap_err(), "right to get resourceclaims");
    assert_contains(&node.host.corepin.told("ClaimRejected"), "cannot prepare the claim default/db");
    assert_eq!(node.claimed(), "2-3");
}

#[test]
fn isolcpus_are_not_on_offer() {
    let mut node = Node::new();
    Machine { isolated: "6-7", ..TWO_NODES }.write(&node.host.corepin.path("sys"));
    node.host.start_corepin();
    until("3 2", || node.capacity());
}
