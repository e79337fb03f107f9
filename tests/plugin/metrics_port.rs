//! An address that cannot be had costs the metrics, and nothing else.

use std::net::TcpListener;

use crate::support::host::Host;
use crate::support::machine::W8;
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, guaranteed, until};

fn probes(host: &Host) -> [i32; 2] {
    ["live", "ready"].map(|probe| host.corepin.run(&["probe", probe]).code)
}

#[test]
fn a_taken_port_is_a_trouble_until_it_comes_free() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.serve_http();
    let squatter = TcpListener::bind(host.corepin.http_address()).unwrap();
    host.start_corepin();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    assert_contains(&host.corepin.trouble("MetricsUnavailable"), "Address already in use");
    assert_eq!(probes(&host), [0, 0]);

    drop(squatter);
    until("", || host.corepin.trouble("MetricsUnavailable"));
    assert_eq!(host.corepin.metric("corepin_pinning_requests_total"), 1.0);
}

#[test]
fn a_pod_ip_that_is_missing_or_not_the_nodes_is_a_trouble() {
    for (address, cause) in [
        ("[]:9742", "has no address"),
        ("[$(POD_IP)]:9742", "has no address"),
        // Set aside for documentation, so no machine has it.
        ("[203.0.113.77]:9742", "203.0.113.77:9742: "),
    ] {
        let mut host = Host::before_corepin(CONTAINERD, W8, "");
        host.corepin.set("HTTP_LISTEN", address);
        host.start_corepin();
        assert_eq!(host.start("db", guaranteed(2000)), "2-3");
        assert_contains(&host.corepin.trouble("MetricsUnavailable"), cause);
    }
}

#[test]
fn it_is_live_without_the_runtime_and_ready_only_with_it() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    assert_eq!(probes(&host), [3, 3]);
    host.set_kubelet_policy("static");
    host.corepin.start();
    until([0, 1], || probes(&host));
    host.reconnect();
    assert_eq!(probes(&host), [0, 0]);
}
