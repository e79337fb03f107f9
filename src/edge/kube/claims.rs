//! Reads ResourceClaims. kubelet only names a claim, and leaves it to the driver to look up what was allocated.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim, ResourceClaimConsumerReference};
use kube::Client;
use kube::api::GetParams;
use kube::core::Request;
use tokio::sync::{mpsc, oneshot};

use super::api;
use super::slices::{self, CPU};
use crate::engine::model::{Claim, ClaimName, DRIVER, MAX_CPUS};
use crate::util::{quantity, text};

/// The answer is `None` if no claim has that name and UID.
pub(super) type Question = (ClaimName, oneshot::Sender<Result<Option<ResourceClaim>, String>>);

/// The daemon's end.
#[derive(Clone)]
pub struct ClaimReader {
    pub(super) node: String,
    pub(super) questions: mpsc::Sender<Question>,
}

impl ClaimReader {
    pub async fn read(&self, id: &ClaimName) -> Result<Claim, String> {
        let found = self.ask(id).await?.ok_or("it does not exist any more; delete the pod")?;
        interpret(id, &found, &self.node).map_err(|error| error.to_string())
    }

    /// False in doubt, as when the API server is down.
    pub async fn has_ended(&self, claim: &Claim) -> bool {
        let is_in_use = |found: ResourceClaim| consumers(&found).iter().any(|pod| pod.uid == *claim.pod_uid);
        self.ask(&claim.id).await.is_ok_and(|found| !found.is_some_and(is_in_use))
    }

    async fn ask(&self, id: &ClaimName) -> Result<Option<ResourceClaim>, String> {
        let (asker, answer) = oneshot::channel();
        let _ = self.questions.send((id.clone(), asker)).await;
        answer.await.unwrap_or_else(|_| Err("corepin is stopping".into()))
    }
}

pub(super) async fn serve(client: &Client, mut questions: mpsc::Receiver<Question>) {
    while let Some((id, asker)) = questions.recv().await {
        let explain = |error| api::describe_with_remedy(&error, "check corepin's right to get resourceclaims");
        let _ = asker.send(get(client, &id).await.map_err(explain));
    }
}

async fn get(client: &Client, id: &ClaimName) -> Result<Option<ResourceClaim>> {
    if !text::is_object_name(&id.namespace) || !text::is_object_name(&id.name) {
        return Ok(None);
    }
    let claims = Request::new(format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims", id.namespace));
    let Some(found) = api::send_if_exists(client, claims.get(&id.name, &GetParams::default())?).await? else {
        return Ok(None);
    };
    let found: ResourceClaim = serde_json::from_value(found)?;
    Ok(Some(found).filter(|found| found.metadata.uid.as_deref() == Some(&id.uid)))
}

fn consumers(claim: &ResourceClaim) -> &[ResourceClaimConsumerReference] {
    claim.status.as_ref().and_then(|status| status.reserved_for.as_deref()).unwrap_or_default()
}

fn interpret(id: &ClaimName, found: &ResourceClaim, node: &str) -> Result<Claim> {
    let allocation = found.status.as_ref().and_then(|status| status.allocation.as_ref());
    let devices = allocation.and_then(|allocation| allocation.devices.as_ref());
    let results = devices.and_then(|devices| devices.results.as_deref()).unwrap_or_default();
    let mut cpus_by_node = BTreeMap::new();
    for result in results.iter().filter(|result| result.driver == DRIVER) {
        let (numa_node, count) = interpret_result(result, node)?;
        *cpus_by_node.entry(numa_node).or_default() += count;
    }
    ensure!(!cpus_by_node.is_empty(), "the scheduler has allocated nothing of {DRIVER} to it; delete the pod");
    let pod = match consumers(found) {
        [pod] if pod.resource == "pods" => pod,
        _ => bail!("it is not reserved for exactly one pod; give each pod its own, by a ResourceClaimTemplate"),
    };
    Ok(Claim { id: id.clone(), pod: text::name(&pod.name), pod_uid: text::name(&pod.uid).into(), cpus_by_node })
}

/// The NUMA node, and the number of CPUs.
fn interpret_result(result: &DeviceRequestAllocationResult, node: &str) -> Result<(usize, usize)> {
    let numa_node = slices::numa_node_of(&result.pool, node).with_context(|| {
        format!("its pool {} is not on the node {node}; delete the pod", text::excerpt(&result.pool))
    })?;
    ensure!(result.admin_access != Some(true), "CPUs have no admin access; take adminAccess out of the claim");
    let amount = result.consumed_capacity.as_ref().and_then(|consumed| consumed.get(CPU)).context(
        "it has no amount of CPUs; turn the feature gate DRAConsumableCapacity on in the scheduler and the API server",
    )?;
    let millis = quantity::parse_millis(&amount.0).filter(|millis| millis.is_multiple_of(1000));
    let count = millis.and_then(|millis| usize::try_from(millis / 1000).ok());
    let count = count.filter(|count| (1..=MAX_CPUS).contains(count)).with_context(|| {
        format!("it is for \"{}\" CPUs; ask for a whole number from 1 to {MAX_CPUS}", text::excerpt(&amount.0))
    })?;
    Ok((numa_node, count))
}
