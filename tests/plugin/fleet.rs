//! Rescheduling, the start-up taint, the node condition and the CpuMap, against a mock of the API server.
//! `hack/e2e-fleet` tries them against a real one.

mod kubectl;

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::mock_http::MockHttp;
use crate::support::host::Host;
use crate::support::machine::{Machine, W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, until};

const CPUMAPS: &str = "/apis/corepin.nri/v1alpha1/cpumaps";
const BIG: &str = "/api/v1/namespaces/default/pods/big";
const BACK_OFF: &str = "/api/v1/namespaces/default/events/corepin-rescheduled-rs-uid";

fn node(machine: Machine, config: &str, settings: &[(&str, &str)]) -> (Host, MockHttp) {
    let mut host = Host::before_corepin(CONTAINERD, machine, &format!("reserved: {{count: 1}}\n{config}"));
    host.set_kubelet_policy("none");
    let api = MockHttp::api_server_of(&mut host.corepin);
    api.answer("GET /api/v1/nodes/n1", 200, json!({ "metadata": { "uid": "node-uid" } }));
    for start in [format!("POST {CPUMAPS}"), format!("PUT {CPUMAPS}/n1")] {
        api.answer(&start, 200, json!({ "metadata": { "name": "n1", "resourceVersion": "1" } }));
    }
    settings.iter().for_each(|(name, value)| host.corepin.set(name, value));
    (host, api)
}

/// A node on which the API server knows the pod `big` as a ReplicaSet's. Also returns its UID.
fn rescheduling_node() -> (Host, MockHttp, String) {
    let (mut host, api) = node(W8, "onShortage: reschedule", &[("RESCHEDULE_AFTER", "0.1")]);
    let uid = host.runtime.prepare("big", &guaranteed(8000)).pod.uid;
    let owner =
        json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "rs", "uid": "rs-uid", "controller": true });
    let pod = json!({ "metadata": { "uid": uid, "ownerReferences": [owner] }, "status": { "phase": "Pending" } });
    api.answer(&format!("PATCH {BIG}/status"), 200, pod);
    api.answer(&format!("DELETE {BIG}"), 200, json!({}));
    host.start_corepin();
    (host, api, uid)
}

/// Plays kubelet, which asks again and again.
fn refuse_until(host: &mut Host, is_done: impl Fn(&Host) -> bool) {
    until(true, || {
        host.try_start("big", guaranteed(8000)).unwrap_err();
        std::thread::sleep(std::time::Duration::from_millis(200));
        is_done(host)
    });
}

/// The status that was written last.
fn cpumap(api: &MockHttp) -> Value {
    let writes = api.requests("").into_iter().filter(|request| request.body["kind"] == "CpuMap");
    writes.map(|write| write.body["status"].clone()).next_back().unwrap_or_default()
}

#[test]
fn a_refused_pod_is_marked_and_deleted_by_its_uid_and_the_other_nodes_are_told() {
    let (mut host, api, uid) = rescheduling_node();
    let now = k8s_openapi::jiff::Timestamp::now().to_string();
    api.answer(&format!("GET {BACK_OFF}"), 200, json!({ "count": 2, "lastTimestamp": now }));
    refuse_until(&mut host, |host| !host.corepin.told("Rescheduled").is_empty());

    let patches = api.requests(&format!("PATCH {BIG}"));
    let real: Vec<_> = patches.iter().filter(|patch| !patch.head.contains("dryRun=All")).collect();
    assert_eq!((real.len(), &real[0].body["status"]["conditions"][0]["type"]), (1, &json!("DisruptionTarget")));
    let deletions: Vec<Value> = api.requests("DELETE ").into_iter().map(|request| request.body).collect();
    assert_eq!(deletions, [json!({ "preconditions": { "uid": uid } })]);
    assert_eq!(api.requests(&format!("PATCH {BACK_OFF}"))[0].body["count"], 3);
}

#[test]
fn a_denied_deletion_is_a_trouble() {
    let (mut host, api, _) = rescheduling_node();
    api.answer(&format!("DELETE {BIG}"), 403, json!({ "code": 403, "message": "no such right" }));
    refuse_until(&mut host, |host| host.corepin.trouble("ClusterUnavailable").contains("403: no such right"));
    assert_eq!(host.corepin.told("Rescheduled"), "");
}

#[test]
fn rescheduling_without_an_api_server_is_a_trouble() {
    let host = Host::new(W8, "onShortage: reschedule");
    assert_contains(&host.corepin.trouble("ClusterUnavailable"), "needs --node-name");
}

#[test]
fn the_taint_goes_only_once_corepin_manages_the_node_and_the_condition_follows() {
    let (mut host, api) = node(W8, "", &[("STARTUP_TAINT", "x.io/wait"), ("NODE_CONDITION", "true")]);
    let taints = json!([{ "key": "other" }, { "key": "x.io/wait" }]);
    api.answer("GET /api/v1/nodes/n1", 200, json!({ "spec": { "taints": taints } }));
    api.answer("PATCH ", 200, json!({}));
    let reason = || {
        let last = api.requests("PATCH /api/v1/nodes/n1/status").pop();
        last.map_or(Value::Null, |patch| patch.body["status"]["conditions"][0]["reason"].clone())
    };
    let removals = || api.requests("PATCH /api/v1/nodes/n1 ");
    host.set_kubelet_policy("static");
    host.start_corepin();
    until("Standby", reason);
    assert!(removals().is_empty());

    host.set_kubelet_policy("none");
    until(false, || removals().is_empty());
    let test_and_replace = json!([
        { "op": "test", "path": "/spec/taints", "value": taints },
        { "op": "replace", "path": "/spec/taints", "value": [{ "key": "other" }] },
    ]);
    assert_eq!((&removals()[0].body, reason()), (&test_and_replace, json!("Active")));
    host.stop_corepin();
    assert_eq!(reason(), "Stopped");
}

#[test]
fn the_cpumap_is_written_on_change_and_made_again_for_a_new_node() {
    let (mut host, api) = node(W8, "", &[("PUBLISH_CPUMAP", "true")]);
    let owners = || {
        let creations = api.requests(&format!("POST {CPUMAPS}"));
        creations.iter().map(|it| it.body["metadata"]["ownerReferences"][0]["uid"].clone()).collect::<Value>()
    };
    host.start_corepin();
    until(json!(["node-uid"]), owners);
    assert_eq!(cpumap(&api)["summary"]["freeCpus"], 7);

    api.answer("GET /api/v1/nodes/n1", 200, json!({ "metadata": { "uid": "new-uid" } }));
    api.fail_once(&format!("PUT {CPUMAPS}/n1"), 404);
    host.start("db", guaranteed(2000));
    until(json!(["node-uid", "new-uid"]), owners);
    let db = &cpumap(&api)["pinned"][0];
    assert_eq!(json!([db["name"], db["requestMillis"], db["cpus"]]), json!(["default/db/app", 2000, "2-3"]));
    assert_eq!(api.requests("PUT ").len(), 1);

    host.stop_corepin();
    let last = api.requests("PUT ").pop().unwrap().body;
    assert_eq!((&last["status"]["state"], &last["metadata"]["resourceVersion"]), (&json!("stopped"), &json!("1")));
}

#[test]
fn the_cpumap_counts_unpinned_containers_and_has_no_figures_on_standby() {
    let (mut host, api) = node(W8, "", &[("PUBLISH_CPUMAP", "true")]);
    host.start("early", guaranteed(6000));
    host.start("too-many", guaranteed(6000));
    host.start_corepin();
    let summary = |keys: [&str; 2]| json!(keys.map(|key| cpumap(&api)["summary"][key].clone()));
    until(json!([1, 1]), || summary(["unpinnedContainers", "incompleteContainers"]));
    host.set_kubelet_policy("static");
    until(json!("standby"), || cpumap(&api)["state"].clone());
    assert_eq!(summary(["freeCpus", "exclusiveCpus"]), json!([null, null]));
}

#[test]
fn the_advice_for_a_failed_write_fits_its_cause() {
    for (code, advice) in [(403, "check its CRD and corepin's rights"), (503, "overloaded or failing")] {
        let (mut host, api) = node(W8, "", &[("PUBLISH_CPUMAP", "true")]);
        api.answer(&format!("POST {CPUMAPS}"), code, json!({ "code": code, "message": "no" }));
        host.start_corepin();
        until(true, || host.corepin.trouble("ClusterUnavailable").contains(advice));
    }
}

/// docs/reference/cluster.md has these sizes. `--nocapture` prints them.
#[test]
fn the_cpumap_of_a_full_large_node_stays_small() {
    let small = Machine { nodes: 2, cores: 16, threads: 2, split: true, isolated: "" };
    let large = Machine { nodes: 8, cores: 24, ..small };
    for (machine, pinned, shared, limit) in [(small, 6, 24, 10_000), (large, 90, 160, 80_000)] {
        let (mut host, api) = node(machine, "", &[("PUBLISH_CPUMAP", "true")]);
        host.start_corepin();
        let name = |number: i64| format!("checkout-service-7d9f8b6c5d-{number:05}/server");
        for number in 0..pinned {
            host.start(&name(number), guaranteed([2000, 4000, 6000][number as usize % 3]));
        }
        for number in pinned..pinned + shared {
            host.start(&name(number), burstable(100 + number));
        }
        until(false, || cpumap(&api).is_null());
        host.stop_corepin();
        let text = cpumap(&api).to_string();
        println!("{} CPUs, {pinned} pinned and {shared} shared containers: {} bytes", machine.all().len(), text.len());
        assert_eq!(text.matches("checkout-service").count() as i64, pinned + shared);
        assert!(text.len() < limit, "{text}");
    }
}

#[test]
fn pinning_works_while_the_api_server_hangs_or_is_down() {
    let settings = [("PUBLISH_CPUMAP", "true"), ("STARTUP_TAINT", "wait"), ("NODE_CONDITION", "true")];
    let (mut host, api) = node(W8, "onShortage: reschedule", &settings);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = std::fs::read_to_string(host.corepin.path("kubeconfig")).unwrap();
    let address = silent.local_addr().unwrap().to_string();
    put(host.corepin.path("kubeconfig"), kubeconfig.replace(&api.address.to_string(), &address));
    host.start_corepin();
    let unanswered = silent.accept().unwrap();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");

    drop((unanswered, silent));
    for action in ["cannot write the CpuMap", "cannot update the Node"] {
        until(true, || host.corepin.trouble("ClusterUnavailable").contains(action));
    }
    let trouble = host.corepin.trouble("ClusterUnavailable");
    assert!(trouble.contains("can reach the API server") && !trouble.contains("rights"), "{trouble}");
    assert_eq!(host.start("cache", guaranteed(2000)), "4-5");
    host.stop_corepin();
}

#[test]
fn with_the_features_off_a_refusal_makes_no_request_but_its_event() {
    let (mut host, api) = node(W8, "", &[("RESCHEDULE_AFTER", "0.1")]);
    host.start_corepin();
    refuse_until(&mut host, |host| host.corepin.log().matches("Refused").count() > 20);
    host.stop_corepin();
    assert_eq!(api.requests("").len(), api.requests("POST /api/v1/namespaces/default/events").len());
}
