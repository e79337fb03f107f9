//! Pinned pods come and go on made-up Nodes. The scheduler is the real one, and each Node has the real corepin
//! with a stand-in runtime. This plays the Nodes' kubelets, and reads the grants from the stand-in's cgroup files.
//!
//! Usage: scheduling claims|no-claims best-effort|single-numa-node PODS. It prints one row of a table.

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cluster::{Cluster, PODS};
use crate::gpu_driver;
use crate::support::host::Host;
use crate::support::machine::{Machine, W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{cpus, dra, guaranteed, until};

const NODES: usize = 20;
const MACHINE: Machine = Machine { nodes: 2, cores: 8, ..W8 };
const CPUS_PER_NUMA_NODE: usize = 16;
/// CPUs 0-1 are reserved.
const GRANTABLE: usize = 2 * CPUS_PER_NUMA_NODE - 2;
const SIZES: [usize; 10] = [1, 2, 2, 4, 4, 4, 6, 8, 8, 12];
/// The first two are on NUMA node 0.
const GPUS: usize = 4;
const DRA: &str = "/apis/resource.k8s.io/v1";
const NUMA_NODE: &str = "resource.kubernetes.io/numaNode";

struct Pending {
    size: usize,
    since: Instant,
    was_unschedulable: bool,
}

struct Running {
    name: String,
    node: String,
    size: usize,
    /// Its name and UID.
    claim: Option<(String, String)>,
}

#[derive(Default)]
struct Tally {
    refused: usize,
    spanning: usize,
    away_from_gpu: usize,
    with_gpu: usize,
    /// Of the pods that the scheduler could not place at once.
    waits: Vec<Duration>,
    /// At each arrival, once the cluster has filled.
    cpus_in_use: Vec<usize>,
}

struct Fleet {
    cluster: Cluster,
    changes: Receiver<Value>,
    with_claims: bool,
    hosts: BTreeMap<String, Host>,
    pending: BTreeMap<String, Pending>,
    running: Vec<Running>,
    tally: Tally,
}

pub fn run() {
    let [claims, numa, count] = [2, 3, 4].map(|index| std::env::args().nth(index).unwrap());
    let mut fleet = Fleet::new(claims == "claims", &numa);
    let (mut arrivals, mut departures) = (fastrand::Rng::with_seed(1), fastrand::Rng::with_seed(2));
    let mut has_filled = false;
    for index in 0..count.parse().unwrap() {
        let (size, has_gpu) = (arrivals.choice(SIZES).unwrap(), arrivals.u8(..4) == 0);
        while fleet.requested() + size > NODES * GRANTABLE * 8 / 10 {
            has_filled = true;
            fleet.end(departures.usize(..fleet.running.len()));
        }
        fleet.submit(&format!("pod-{index}"), size, has_gpu);
        if has_filled {
            fleet.tally.cpus_in_use.push(fleet.running.iter().map(|pod| pod.size).sum());
        }
    }
    let Tally { refused, spanning, away_from_gpu, with_gpu, mut waits, cpus_in_use } = fleet.tally;
    let delayed = waits.len() + fleet.pending.len();
    waits.sort();
    let seconds = |wait: Option<&Duration>| wait.map_or("-".into(), |wait| format!("{:.1} s", wait.as_secs_f64()));
    let (median, longest) = (seconds(waits.get(waits.len() / 2)), seconds(waits.last()));
    let in_use = 100.0 * cpus_in_use.iter().sum::<usize>() as f64 / (cpus_in_use.len() * NODES * GRANTABLE) as f64;
    println!(
        "| {claims} | {numa} | {refused} | {spanning} | {away_from_gpu} of {with_gpu} | {delayed} | {median} | {longest} \
         | {in_use:.1}% |"
    );
}

impl Fleet {
    fn new(with_claims: bool, numa: &str) -> Self {
        let cluster = Cluster::connect();
        for driver in ["cpu.corepin.nri", gpu_driver::DRIVER] {
            let selectors = json!([{ "cel": { "expression": format!("device.driver == '{driver}'") } }]);
            let class = json!({ "metadata": { "name": driver }, "spec": { "selectors": selectors } });
            cluster.create(&format!("{DRA}/deviceclasses"), class);
        }
        let names = (0..NODES).map(|index| format!("node-{index}"));
        let hosts = names.map(|name| (name.clone(), add_node(&cluster, &name, with_claims, numa))).collect();
        let slices = NODES * if with_claims { 3 } else { 1 };
        until(slices, || cluster.get(&format!("{DRA}/resourceslices")).get("items").unwrap().as_array().unwrap().len());
        for (size, has_gpu) in (1..=CPUS_PER_NUMA_NODE).flat_map(|size| [(size, false), (size, true)]) {
            let metadata = json!({ "name": format!("{size}-{has_gpu}") });
            let spec = json!({ "spec": { "devices": devices(with_claims.then_some(size), has_gpu) } });
            let templates = format!("{DRA}/namespaces/default/resourceclaimtemplates");
            cluster.create(&templates, json!({ "metadata": metadata, "spec": spec }));
        }
        let (pending, running, tally) = Default::default();
        Self { cluster, changes: Cluster::watch_pods(), with_claims, hosts, pending, running, tally }
    }

    fn requested(&self) -> usize {
        self.running.iter().map(|pod| pod.size).chain(self.pending.values().map(|pod| pod.size)).sum()
    }

    /// Returns when the scheduler has bound the pod, or has found no place for it.
    fn submit(&mut self, name: &str, size: usize, has_gpu: bool) {
        let limits = json!({ "cpu": size, "memory": "64Mi" });
        let mut spec = json!({
            "containers": [{ "name": "app", "image": "none", "resources": { "limits": limits } }],
            "tolerations": [{ "operator": "Exists" }],
            "automountServiceAccountToken": false,
        });
        if self.with_claims || has_gpu {
            spec["resourceClaims"] =
                json!([{ "name": "all", "resourceClaimTemplateName": format!("{size}-{has_gpu}") }]);
        }
        self.pending.insert(name.into(), Pending { size, since: Instant::now(), was_unschedulable: false });
        self.cluster.create(PODS, json!({ "metadata": { "name": name }, "spec": spec }));
        while self.pending.get(name).is_some_and(|pod| !pod.was_unschedulable) {
            let pod = self.changes.recv_timeout(Duration::from_secs(60)).expect("the scheduler is silent");
            self.follow(&pod);
        }
    }

    fn follow(&mut self, pod: &Value) {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let Some(pending) = self.pending.get_mut(name) else { return };
        let Some(node) = pod["spec"]["nodeName"].as_str() else {
            pending.was_unschedulable |= pod["status"]["conditions"][0]["reason"] == "Unschedulable";
            return;
        };
        self.tally.waits.extend(pending.was_unschedulable.then(|| pending.since.elapsed()));
        let size = self.pending.remove(name).unwrap().size;
        self.start(pod, Running { name: name.into(), node: node.into(), size, claim: None });
    }

    fn start(&mut self, pod: &Value, mut running: Running) {
        let host = self.hosts.get_mut(&running.node).unwrap();
        let mut instance = host.runtime.prepare(&running.name, &guaranteed(running.size as i64 * 1000));
        instance.pod.uid = pod["metadata"]["uid"].as_str().unwrap().into();
        let mut gpu = None;
        if let Some(name) = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str() {
            let claim = self.cluster.get(&format!("{DRA}/namespaces/default/resourceclaims/{name}"));
            let mut results = claim["status"]["allocation"]["devices"]["results"].as_array().unwrap().iter();
            gpu = results.find_map(|result| result["device"].as_str()?.strip_prefix("gpu-")?.parse::<usize>().ok());
            // Without a claim for CPUs, corepin follows the GPU if it can.
            instance.container.env.extend(gpu.map(|index| format!("PCIDEVICE_GPU={}", pci_address(index))));
            if self.with_claims {
                let uid = claim["metadata"]["uid"].as_str().unwrap();
                dra::prepare(&host.corepin, name, uid).unwrap();
                running.claim = Some((name.into(), uid.into()));
            }
        }
        let request = instance.request();
        let Ok(grant) = host.launch(&running.name, instance) else {
            // It is deleted at once, so that it holds up no other pod.
            self.tally.refused += 1;
            host.runtime.notify(2, "StopPodSandbox", request);
            return self.delete(&running);
        };
        let grant = cpus(&grant);
        assert_eq!(grant.len(), running.size, "{} is not pinned", running.name);
        let [first, last] = [grant.first(), grant.last()].map(|cpu| cpu.unwrap() / CPUS_PER_NUMA_NODE);
        self.tally.spanning += usize::from(first != last);
        if let Some(index) = gpu {
            self.tally.with_gpu += 1;
            self.tally.away_from_gpu += usize::from([first, last] != [numa_node_of_gpu(index); 2]);
        }
        self.running.push(running);
    }

    fn end(&mut self, index: usize) {
        let running = self.running.swap_remove(index);
        self.hosts.get_mut(&running.node).unwrap().delete(&running.name);
        self.delete(&running);
    }

    fn delete(&self, pod: &Running) {
        if let Some((name, uid)) = &pod.claim {
            dra::unprepare(&self.hosts[&pod.node].corepin, name, uid);
        }
        self.cluster.delete(&format!("{PODS}/{}", pod.name));
    }
}

fn pci_address(gpu: usize) -> String {
    format!("0000:3b:00.{gpu}")
}

fn numa_node_of_gpu(gpu: usize) -> usize {
    gpu * 2 / GPUS
}

fn add_node(cluster: &Cluster, name: &str, with_claims: bool, numa: &str) -> Host {
    let allocatable = json!({ "cpu": GRANTABLE, "memory": "32Gi", "pods": 110 });
    cluster.create("/api/v1/nodes", json!({ "metadata": { "name": name }, "status": { "capacity": allocatable } }));
    let gpu = |index| json!({ "name": format!("gpu-{index}"), "attributes": { NUMA_NODE: { "int": numa_node_of_gpu(index) } } });
    let spec = json!({
        "driver": gpu_driver::DRIVER,
        "nodeName": name,
        "pool": { "name": name, "generation": 1, "resourceSliceCount": 1 },
        "devices": (0..GPUS).map(gpu).collect::<Value>(),
    });
    cluster.create(&format!("{DRA}/resourceslices"), json!({ "metadata": { "name": name }, "spec": spec }));

    let config = format!("{{reserved: {{cpus: 0-1}}, placement: {{numa: {numa}}}}}");
    let mut host = Host::before_corepin(CONTAINERD, MACHINE, &config);
    for index in 0..GPUS {
        let file = format!("sys/bus/pci/devices/{}/numa_node", pci_address(index));
        put(host.corepin.path(&file), numa_node_of_gpu(index).to_string());
    }
    host.set_kubelet_policy("none");
    let (kubeconfig, dra) = (std::env::var("KUBECONFIG").unwrap(), with_claims.to_string());
    for (key, value) in [("NODE_NAME", name), ("KUBECONFIG", &kubeconfig), ("NO_EVENTS", "true"), ("DRA", &dra)] {
        host.corepin.set(key, value);
    }
    host.start_corepin();
    host
}

/// A claim's `devices`.
fn devices(cpus: Option<usize>, has_gpu: bool) -> Value {
    let mut requests = Vec::new();
    if has_gpu {
        requests.push(json!({ "name": "gpu", "exactly": { "deviceClassName": gpu_driver::DRIVER } }));
    }
    if let Some(count) = cpus {
        let exactly = json!({ "deviceClassName": "cpu.corepin.nri", "capacity": { "requests": { "cpu": count } } });
        requests.push(json!({ "name": "cpus", "exactly": exactly }));
    }
    json!({ "requests": requests, "constraints": [{ "matchAttribute": NUMA_NODE }] })
}
