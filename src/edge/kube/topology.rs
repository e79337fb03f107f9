//! The NodeResourceTopology object, which tells a topology-aware scheduler what each NUMA node has left.

use std::time::Duration;

use anyhow::Result;
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::core::Request;
use serde_json::{Value, json};
use tokio::sync::watch;
use xxhash_rust::xxh64::xxh64;

use super::api::{self, FailureLog};
use crate::engine::outputs::zones::{Resource, Zone, Zones};

const OBJECTS: &str = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies";
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq)]
pub enum Wanted {
    /// Whatever an earlier corepin left stays, until this one knows its containers.
    Undecided,
    Object(Value),
    Deleted,
}

pub fn describe(node_name: &str, Zones { zones: all, placement, pods }: &Zones) -> Value {
    let name = |zone: &Zone| format!("node-{}", zone.id);
    let resource = |Resource { name, capacity, allocatable, available }: &Resource| {
        let [capacity, allocatable, available] = [capacity, allocatable, available].map(u64::to_string);
        json!({ "name": name, "capacity": capacity, "allocatable": allocatable, "available": available })
    };
    let zones = all.iter().map(|zone| {
        let costs =
            all.iter().zip(&zone.distances).map(|(to, distance)| json!({ "name": name(to), "value": distance }));
        let resources: Value = zone.resources.iter().map(resource).collect();
        json!({ "name": name(zone), "type": "Node", "resources": resources, "costs": costs.collect::<Value>() })
    });
    let attributes = [
        ("topologyManagerPolicy", placement.numa.to_string()),
        ("topologyManagerScope", placement.scope.to_string()),
        ("topologyManagerMaxNUMANodes", all.len().max(8).to_string()),
        (
            "nodeTopologyPodsFingerprint",
            fingerprint(pods.iter().map(|(namespace, name)| (namespace.as_str(), name.as_str()))),
        ),
        ("nodeTopologyPodsFingerprintMethod", "all".to_owned()),
    ];
    json!({
        "apiVersion": "topology.node.k8s.io/v1alpha2",
        "kind": "NodeResourceTopology",
        "metadata": { "name": node_name, "labels": { "app.kubernetes.io/managed-by": "corepin" } },
        "attributes": attributes.map(|(name, value)| json!({ "name": name, "value": value })),
        "zones": zones.collect::<Value>(),
    })
}

/// The scheduler computes the same over the pods that it has bound here, to know when the object is current.
fn fingerprint<'a>(pods: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut hashes: Vec<u64> =
        pods.map(|(namespace, name)| xxh64(name.as_bytes(), xxh64(namespace.as_bytes(), 0))).collect();
    hashes.sort_unstable();
    hashes.dedup();
    let bytes: Vec<u8> = hashes.into_iter().flat_map(u64::to_le_bytes).collect();
    format!("pfp0v001{:016x}", xxh64(&bytes, 0))
}

pub async fn publish(client: &Client, node: &str, mut latest: watch::Receiver<Wanted>) {
    let mut failures = FailureLog::new("write the NodeResourceTopology (is its CRD installed?)");
    let mut owner_failures = FailureLog::new("read the Node, to name it as the NodeResourceTopology's owner");
    let mut owner = None;
    loop {
        // Without a change it is written again now and then, in case someone has deleted it.
        let changed = tokio::time::timeout(api::spread(api::RECHECK_INTERVAL, node), latest.changed()).await;
        if let Ok(Err(_)) = changed {
            return;
        }
        let wanted = latest.borrow_and_update().clone();
        let outcome = match wanted {
            Wanted::Undecided => Ok(()),
            Wanted::Deleted => delete(client, node).await,
            Wanted::Object(mut object) => {
                // Read each time: a Node that registers anew has a new UID, and the old one would get the object deleted.
                owner = owner_failures.check(api::owner_reference(client, node).await).or(owner);
                if let Some(owner) = &owner {
                    object["metadata"]["ownerReferences"] = json!([owner]);
                }
                apply(client, node, object).await
            }
        };
        if failures.check(outcome).is_none() {
            latest.mark_changed();
            tokio::time::sleep(RETRY_AFTER).await;
        }
        tokio::time::sleep(SHORTEST_GAP).await;
    }
}

async fn apply(client: &Client, node: &str, object: Value) -> Result<()> {
    let request = Request::new(OBJECTS).patch(node, &PatchParams::apply("corepin").force(), &Patch::Apply(object))?;
    api::send(client, request).await.map(drop)
}

async fn delete(client: &Client, node: &str) -> Result<()> {
    let request = Request::new(OBJECTS).delete(node, &DeleteParams::default())?;
    api::send_if_exists(client, request).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::memory_resource;

    #[test]
    fn the_fingerprint_depends_on_the_pods_and_not_on_their_order() {
        // XXH64 of nothing.
        assert_eq!(fingerprint([].into_iter()), "pfp0v001ef46db3751d8e999");
        // As the scheduler's own library computes it.
        let pods = [("ns1", "n1"), ("ns1", "n2"), ("ns2", "n1"), ("ns3", "n1"), ("ns3", "n2")];
        assert_eq!(fingerprint(pods.into_iter()), "pfp0v001b92008c14168b3a6");
        let (a, b) = (("default", "a"), ("kube-system", "b"));
        assert_eq!(fingerprint([a, b].into_iter()), fingerprint([b, a].into_iter()));
        assert_ne!(fingerprint([a, b].into_iter()), fingerprint([a].into_iter()));
    }

    #[test]
    fn huge_pages_have_their_kubernetes_names() {
        assert_eq!(
            [64 << 10, 2 << 20, 1 << 30].map(memory_resource),
            ["hugepages-64Ki", "hugepages-2Mi", "hugepages-1Gi"]
        );
    }
}
