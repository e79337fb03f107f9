//! corepin's pod ends: a successor takes over, or the node is left as it was found.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::boot;
use crate::fences::{cpuset, set_cpuset};
use crate::mock_http::MockHttp;
use crate::support::corepin::Corepin;
use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, until};

const LIST: &str = "GET /apis/apps/v1/namespaces/kube-system/daemonsets";
const WATCH: &str = "GET /api/v1/namespaces/kube-system/configmaps";

fn daemonset(pool: &str) -> Value {
    json!({ "spec": { "template": { "spec": { "nodeSelector": { "pool": pool } } } } })
}

/// Returns when corepin has seen it.
fn show_config_map(api: &MockHttp, event: &str, annotations: Value) {
    api.answer(WATCH, 200, json!({ "type": event, "object": { "metadata": { "annotations": annotations } } }));
    let before = api.requests(WATCH).len();
    until(true, || api.requests(WATCH).len() >= before + 2);
}

fn pinned_node() -> (Host, MockHttp) {
    let mut host = Host::before_corepin(CONTAINERD, W8, "reserved: {count: 1}");
    host.set_kubelet_policy("none");
    let api = MockHttp::api_server_of(&mut host.corepin);
    api.answer("GET /api/v1/nodes/n1", 200, json!({ "metadata": { "name": "n1", "labels": { "pool": "a" } } }));
    api.answer(WATCH, 200, json!({ "type": "ADDED", "object": { "metadata": { "annotations": knows_fences() } } }));
    host.corepin.set("DAEMONSET", "kube-system/corepin");
    host.corepin.set("POD_NAME", "old");
    boot::turn_on(&mut host);
    set_cpuset(&host, "system.slice", "");
    host.start_corepin();
    host.start("web", burstable(500));
    host.start("db", guaranteed(2000));
    until(true, || boot::is_installed(&host));
    (host, api)
}

fn knows_fences() -> Value {
    json!({ "corepin.nri/knows-fences": "true" })
}

fn node(host: &Host) -> String {
    let fence = cpuset(host, "system.slice");
    format!("{} {} {} [{fence}] {}", host.cpus("db"), host.quota("db"), host.cpus("web"), boot::is_installed(host))
}

const PINNED: &str = "2-3 max 0-1,4-7 [0-1,4-7] true";

fn assert_pre_stop_changes_nothing(host: &Host) {
    assert_eq!(host.corepin.run(&["pre-stop"]).code, 0);
    assert_eq!(node(host), PINNED);
    assert_eq!(host.corepin.status()["state"], "active");
}

fn assert_pre_stop_uninstalls(mut host: Host) {
    let mut hook = host.corepin.command(&["pre-stop"]).spawn().unwrap();
    until(true, || host.corepin.log().contains("stopping; "));
    until("0-7 200000 0-7 [] false", || node(&host));
    host.reconnect();
    assert!(hook.wait().unwrap().success());
    assert_eq!(node(&host), "0-7 200000 0-7 [] false");
    assert_eq!(host.runtime.instances["db"].cpu.cpus, "0-7", "a resize would pin it again");
    assert!(!host.corepin.path("state").exists() && !host.corepin.path("proc/1/root/opt/nri").exists());
    assert!(host.corepin.stop(Signal::SIGTERM).success());
    let names = fs::read_dir(host.corepin.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().contains("corepin")).count(), 0);
}

fn successor_of(host: &Host) -> Corepin {
    let mut successor = Corepin::new();
    successor.environment = host.corepin.environment.clone();
    successor.set("POD_NAME", "new");
    successor
}

#[test]
fn an_upgrade_an_eviction_a_new_group_or_an_outage_is_no_uninstall() {
    let (host, api) = pinned_node();
    for daemonsets in [json!([daemonset("a")]), json!([daemonset("b"), daemonset("a")])] {
        api.answer(LIST, 200, json!({ "items": daemonsets }));
        assert_pre_stop_changes_nothing(&host);
    }
    // A token that has expired, rights that someone has taken away, and a failing API server.
    for status in [401, 403, 500] {
        api.answer(LIST, status, Value::Null);
        assert_pre_stop_changes_nothing(&host);
    }
    // Somebody has deleted the ConfigMap alone.
    api.answer(LIST, 200, json!({ "items": [daemonset("a")] }));
    show_config_map(&api, "DELETED", knows_fences());
    assert_pre_stop_changes_nothing(&host);
}

#[test]
fn a_daemonset_that_is_deleted_and_made_again_is_no_uninstall() {
    let (host, api) = pinned_node();
    api.answer(LIST, 200, json!({ "items": [daemonset("a")] }));
    api.answer_once(LIST, 200, json!({ "items": [] }));
    assert_pre_stop_changes_nothing(&host);
}

#[test]
fn a_node_that_leaves_the_selector_is_left_as_it_was_found() {
    let (host, api) = pinned_node();
    api.answer(LIST, 200, json!({ "items": [daemonset("b")] }));
    assert_pre_stop_uninstalls(host);
}

#[test]
fn so_is_a_node_whose_release_is_deleted_with_all_its_rights() {
    let (host, api) = pinned_node();
    show_config_map(&api, "DELETED", knows_fences());
    api.answer(LIST, 401, Value::Null);
    api.answer(WATCH, 401, Value::Null);
    assert_pre_stop_uninstalls(host);
}

#[test]
fn a_rollback_to_a_release_without_fences_keeps_the_grants_and_ends_the_fences() {
    let (host, api) = pinned_node();
    show_config_map(&api, "MODIFIED", json!({}));
    api.answer(LIST, 403, Value::Null);
    assert_eq!(host.corepin.run(&["pre-stop"]).code, 0);
    until("2-3 max 0-1,4-7 [] false", || node(&host));
}

#[test]
fn a_successor_is_ready_only_while_it_could_take_over_and_its_hook_leaves_the_other_alone() {
    let (mut host, api) = pinned_node();
    let mut successor = successor_of(&host);
    successor.configure("reserved: {cpus: 99}");
    assert_contains(&successor.run(&["probe", "ready"]).stderr, "only another pod's corepin answers");
    successor.start();
    until(0, || successor.run(&["probe", "live"]).code);
    until(true, || successor.run(&["probe", "ready"]).stderr.contains("reserved.cpus names 99"));
    put(successor.path("etc/config.yaml"), "reserved: {count: 1}");
    until(0, || successor.run(&["probe", "ready"]).code);

    // Its release is in another namespace.
    api.answer(LIST, 200, json!({ "items": [] }));
    assert_eq!(successor.run(&["pre-stop"]).code, 0);
    assert_pre_stop_changes_nothing(&host);

    host.stop_corepin();
    host.reconnect();
    assert_eq!(successor.status()["pod"], "new");
    assert_eq!(successor.run(&["probe", "ready"]).stdout, "ok\n");
    assert_eq!(node(&host), PINNED);
}
