//! How corepin reaches the API server, and the life of its NodeResourceTopology.

use serde_json::json;

use crate::mock_http::MockHttp;
use crate::support::host::Host;
use crate::support::machine::W8;
use crate::support::stand_in::CONTAINERD;
use crate::support::{guaranteed, until};

const EVENTS: &str = "POST /api/v1/namespaces/";
const DELETE: &str = "DELETE /apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies/n1";

fn node() -> (Host, MockHttp) {
    let mut host = Host::before_corepin(CONTAINERD, W8, "reserved: {count: 1}");
    host.set_kubelet_policy("none");
    let api = MockHttp::api_server_of(&mut host.corepin);
    (host, api)
}

fn behind_proxy(no_proxy: &str) -> (Host, MockHttp, MockHttp) {
    let (mut host, api) = node();
    let proxy = MockHttp::new();
    host.corepin.environment.extend([("HTTPS_PROXY".into(), proxy.url()), ("NO_PROXY".into(), no_proxy.into())]);
    host.start_corepin();
    host.start("db", guaranteed(2000));
    (host, api, proxy)
}

#[test]
fn a_kubeconfig_goes_through_https_proxy() {
    let (_host, api, proxy) = behind_proxy("");
    until(false, || proxy.requests(&format!("CONNECT {} ", api.address)).is_empty());
    assert!(api.requests("").is_empty());
}

#[test]
fn no_proxy_exempts_the_api_server() {
    let (_host, api, proxy) = behind_proxy("127.0.0.0/8");
    until(false, || api.requests(EVENTS).is_empty());
    assert!(proxy.requests("").is_empty());
}

#[test]
fn only_corepin_retries_an_event_and_not_its_client_library_too() {
    let (mut host, api) = node();
    api.fail_once(EVENTS, 503);
    host.start_corepin();
    host.start("db", guaranteed(2000));
    // A retry inside the library would succeed, and corepin would never hear of the failure.
    until(true, || host.corepin.log().contains("cannot send an Event"));
    until(2, || api.requests(EVENTS).len());
}

#[test]
fn the_topology_belongs_to_the_node_and_exists_only_while_corepin_manages() {
    let (mut host, api) = node();
    host.corepin.set("PUBLISH_TOPOLOGY", "true");
    api.answer("PATCH ", 200, json!({}));
    let register_node = |uid: &str| api.answer("GET /api/v1/nodes/n1", 200, json!({ "metadata": { "uid": uid } }));
    let owners = || api.requests("PATCH ").last().map(|patch| patch.body["metadata"]["ownerReferences"].clone());
    let owned_by = |uid: &str| Some(json!([{ "apiVersion": "v1", "kind": "Node", "name": "n1", "uid": uid }]));
    register_node("first");
    host.start_corepin();
    until(owned_by("first"), owners);

    host.set_kubelet_policy("static");
    until(1, || api.requests(DELETE).len());
    register_node("second");
    host.set_kubelet_policy("none");
    until(owned_by("second"), owners);

    assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
    until(2, || api.requests(DELETE).len());
    assert!(!host.corepin.log().contains("cannot write"), "an object that is gone already is no failure");
}
