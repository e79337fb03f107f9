//! The ResourceSlices, which tell the scheduler how many CPUs each NUMA node has for claims.
//!
//! Each NUMA node has a slice and a pool of its own, with one device that many claims can draw on. Kubernetes 1.34
//! allocates wrongly from a pool with several such devices. kubelet deletes all slices when it starts, so they are watched.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt as _;
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, WatchEvent};
use kube::core::Request;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::api::{self, LONGEST_SILENCE, Troubles};
use crate::engine::model::{DRIVER, MAX_CPUS};
use crate::engine::outputs::capacity::Capacity;

const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";
/// The name of each device's capacity.
pub const CPU: &str = "cpu";
/// Drivers for GPUs and NICs publish it too, so one claim can match their devices with CPUs.
const NUMA_NODE: &str = "resource.kubernetes.io/numaNode";
const SHORTEST_GAP: Duration = Duration::from_millis(200);

/// `None` if the pool is not one of this node's.
pub fn numa_node_of(pool: &str, node: &str) -> Option<usize> {
    pool.strip_prefix(node)?.strip_prefix("/numa-")?.parse().ok().filter(|id| *id < MAX_CPUS)
}

/// The slices' specs, by their names. The chart's admission policy knows the forms of the names and pools.
fn describe(node: &str, Capacity { cpus_by_node, step }: &Capacity) -> BTreeMap<String, Value> {
    let step = step.to_string();
    let spec = |id: usize, count: usize| {
        // The API server wants room for one step above the minimum, and a node may have no more than that.
        let policy = json!({ "default": step, "validRange": { "min": "0", "step": step } });
        json!({
            "driver": DRIVER,
            "nodeName": node,
            "pool": { "name": format!("{node}/numa-{id}"), "generation": 1, "resourceSliceCount": 1 },
            "devices": [{
                "name": format!("numa-{id}"),
                "allowMultipleAllocations": true,
                "attributes": { NUMA_NODE: { "int": id } },
                "capacity": { CPU: { "value": count.to_string(), "requestPolicy": policy } },
            }],
        })
    };
    cpus_by_node.iter().map(|(id, count)| (format!("{node}-corepin-numa-{id}"), spec(*id, *count))).collect()
}

/// A slice that the API server has.
#[derive(Default)]
struct Known {
    /// As corepin wrote it, or null if anyone else may have written it since.
    spec: Value,
    generation: i64,
}

struct Publisher<'a> {
    client: &'a Client,
    node: &'a str,
    known: BTreeMap<String, Known>,
    /// Where the next watch goes on.
    resource_version: String,
    /// The Node, once the API server has shown that it takes these slices.
    owner: Option<Value>,
}

/// `latest` is `None` until corepin knows its containers. What an earlier corepin published stays until then.
pub async fn keep_current(
    client: &Client,
    node: &str,
    mut latest: watch::Receiver<Option<Capacity>>,
    troubles: &Troubles,
) {
    let remedy = "DRA needs Kubernetes 1.34 with DRAConsumableCapacity, and the rights that dra.enabled gives";
    let mut retries = troubles.retries_of("publish its ResourceSlices", remedy);
    let anew = || Publisher { client, node, known: BTreeMap::new(), resource_version: "0".into(), owner: None };
    let mut publisher = anew();
    while latest.wait_for(Option::is_some).await.is_ok() {
        let outcome = publisher.follow(&mut latest, || _ = retries.after(Ok(()))).await;
        if outcome.is_err() {
            publisher = anew();
        }
        tokio::time::sleep(retries.after(outcome).unwrap_or(SHORTEST_GAP)).await;
    }
}

impl Publisher<'_> {
    /// Returns when the API server ends the watch, which it does after 30 to 60 minutes.
    async fn follow(
        &mut self,
        latest: &mut watch::Receiver<Option<Capacity>>,
        mut is_working: impl FnMut(),
    ) -> Result<()> {
        let selector = format!("spec.nodeName%3D{},spec.driver%3D{DRIVER}", self.node);
        let mut events = std::pin::pin!(api::watch(self.client, SLICES, &selector, &self.resource_version).await?);
        loop {
            let wanted = describe(self.node, &latest.borrow_and_update().clone().unwrap_or_default());
            self.write(wanted).await?;
            tokio::select! {
                changed = latest.changed() => changed?,
                event = tokio::time::timeout(LONGEST_SILENCE, events.next()) => match event {
                    Ok(Some(event)) => self.note(event?).map(|()| is_working())?,
                    Ok(None) | Err(_) => return Ok(()),
                },
            }
        }
    }

    fn note(&mut self, event: WatchEvent<Value>) -> Result<()> {
        let (object, is_deleted) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
            WatchEvent::Deleted(object) => (object, true),
            WatchEvent::Bookmark(bookmark) => {
                self.resource_version = bookmark.metadata.resource_version;
                return Ok(());
            }
            WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
        };
        let field = |key: &str| object["metadata"][key].as_str().unwrap_or_default().to_owned();
        self.resource_version = field("resourceVersion");
        if is_deleted {
            self.known.remove(&field("name"));
            // The Node may have been deleted and have registered anew, with another UID.
            self.owner = None;
        } else {
            let known = self.known.entry(field("name")).or_default();
            if generation(&object) > known.generation {
                known.spec = Value::Null;
            }
        }
        Ok(())
    }

    async fn write(&mut self, wanted: BTreeMap<String, Value>) -> Result<()> {
        let unwanted: Vec<String> = self.known.keys().filter(|name| !wanted.contains_key(*name)).cloned().collect();
        for name in unwanted {
            api::send_if_exists(self.client, Request::new(SLICES).delete(&name, &DeleteParams::default())?).await?;
            self.known.remove(&name);
        }
        let mut has_written = false;
        for (name, spec) in wanted {
            if self.known.get(&name).is_some_and(|known| known.spec == spec) {
                continue;
            }
            if self.owner.is_none() {
                // Without its feature gate the API server drops this field, and the first claim would take all CPUs.
                let tried = self.apply(&name, &spec, PatchParams::apply("corepin").dry_run()).await?;
                let is_divisible = tried["spec"]["devices"][0]["allowMultipleAllocations"] == true;
                ensure!(is_divisible, "the API server's feature gate DRAConsumableCapacity is off");
                self.owner = Some(api::owner_reference(self.client, self.node).await?);
            }
            let stored = self.apply(&name, &spec, PatchParams::apply("corepin")).await?;
            self.known.insert(name, Known { spec, generation: generation(&stored) });
            has_written = true;
        }
        if has_written {
            tokio::time::sleep(SHORTEST_GAP).await;
        }
        Ok(())
    }

    async fn apply(&self, name: &str, spec: &Value, params: PatchParams) -> Result<Value> {
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": { "name": name, "ownerReferences": Vec::from_iter(&self.owner) },
            "spec": spec,
        });
        api::send(self.client, Request::new(SLICES).patch(name, &params.force(), &Patch::Apply(slice))?).await
    }
}

fn generation(object: &Value) -> i64 {
    object["metadata"]["generation"].as_i64().unwrap_or_default()
}
