//! What corepin shows on its Node: the condition `CorepinReady`, and the absence of the start-up taint.

use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{GetParams, Patch, PatchParams};
use kube::core::Request;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::api::{self, NODES, RECHECK_INTERVAL, Troubles};
use crate::engine::report::NODE_CONDITION;
use crate::util::text;

/// Whatever registers the node can add the taint a little late.
const FIRST_RECHECK: Duration = Duration::from_secs(10);
const SHORTEST_GAP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    Active,
    Connecting,
    Standby,
    Unpinned,
    Stopped,
    Uninstalled,
}

impl Readiness {
    fn condition(self) -> Value {
        let (status, reason, message) = match self {
            Self::Uninstalled => return json!({ "type": NODE_CONDITION, "$patch": "delete" }),
            Self::Active => ("True", "Active", "corepin manages this node's CPUs"),
            Self::Connecting => ("False", "Connecting", "corepin is not connected to the container runtime"),
            Self::Standby => ("False", "Standby", "kubelet's CPU manager policy is static, or unknown"),
            Self::Unpinned => ("False", "Unpinned", "unpin-all was run; nothing is pinned until corepin restarts"),
            Self::Stopped => ("False", "Stopped", "corepin has stopped; running containers keep their CPUs"),
        };
        json!({ "type": NODE_CONDITION, "status": status, "reason": reason, "message": message })
    }
}

#[derive(Clone, Debug)]
pub struct TaintKey(String);

impl FromStr for TaintKey {
    type Err = &'static str;

    fn from_str(key: &str) -> Result<Self, Self::Err> {
        let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if (1..=63).contains(&name.len()) && name.bytes().all(is_allowed) && prefix.is_none_or(text::is_object_name) {
            Ok(Self(key.to_owned()))
        } else {
            Err("write only the taint's key, without a value or an effect, such as corepin.nri/not-ready")
        }
    }
}

pub struct NodeWriter<'a> {
    pub client: &'a Client,
    pub node: &'a str,
    pub startup_taint: Option<&'a TaintKey>,
    pub sets_condition: bool,
}

impl NodeWriter<'_> {
    /// Returns once corepin has stopped and the Node says so.
    pub async fn keep_current(&self, mut latest: watch::Receiver<Option<Readiness>>, troubles: &Troubles) {
        let mut retries = troubles.retries_of("update the Node", "check corepin's rights to its Node");
        let mut recheck_after = RECHECK_INTERVAL;
        let mut pause = RECHECK_INTERVAL;
        loop {
            match tokio::time::timeout(api::spread(pause, self.node), latest.changed()).await {
                Ok(Ok(())) if self.startup_taint.is_some() => recheck_after = FIRST_RECHECK,
                Ok(Ok(())) => {}
                Ok(Err(_)) => return,
                Err(_) => recheck_after = RECHECK_INTERVAL.min(recheck_after * 3),
            }
            let Some(readiness) = *latest.borrow_and_update() else { continue };
            let outcome = self.show(readiness).await;
            if matches!(readiness, Readiness::Stopped | Readiness::Uninstalled) {
                return;
            }
            pause = retries.after(outcome).unwrap_or(recheck_after);
            tokio::time::sleep(SHORTEST_GAP).await;
        }
    }

    async fn show(&self, readiness: Readiness) -> Result<()> {
        let taint = self.startup_taint.filter(|_| readiness == Readiness::Active);
        if taint.is_none() && !self.sets_condition {
            return Ok(());
        }
        let node = api::send(self.client, Request::new(NODES).get(self.node, &GetParams::default())?).await?;
        // Neither waits for the other to succeed.
        let condition_set = if self.sets_condition { self.set_condition(&node, readiness).await } else { Ok(()) };
        if let Some(key) = taint {
            self.remove_taint(&node, key).await?;
        }
        condition_set
    }

    async fn set_condition(&self, node: &Value, readiness: Readiness) -> Result<()> {
        let mut wanted = readiness.condition();
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        let present = conditions.find(|condition| condition["type"] == NODE_CONDITION).unwrap_or(&Value::Null);
        if present["status"] == wanted["status"] && present["reason"] == wanted["reason"] {
            return Ok(());
        }
        let now = json!(meta::Time(Timestamp::now()));
        if present["status"] != wanted["status"] {
            wanted["lastTransitionTime"] = now.clone();
        }
        wanted["lastHeartbeatTime"] = now;
        let patch = Patch::Strategic(json!({ "status": { "conditions": [wanted] } }));
        let request = Request::new(NODES).patch_subresource("status", self.node, &PatchParams::default(), &patch)?;
        api::send(self.client, request).await.map(drop)
    }

    async fn remove_taint(&self, node: &Value, TaintKey(key): &TaintKey) -> Result<()> {
        let Some(taints) = node["spec"]["taints"].as_array() else { return Ok(()) };
        let others: Vec<&Value> = taints.iter().filter(|taint| taint["key"] != **key).collect();
        if others.len() == taints.len() {
            return Ok(());
        }
        // The test makes the patch fail, rather than undo a change that someone made to the taints meanwhile.
        let patch = json!([
            { "op": "test", "path": "/spec/taints", "value": taints },
            { "op": "replace", "path": "/spec/taints", "value": others },
        ]);
        let request = hyper::Request::patch(format!("{NODES}/{}", self.node))
            .header("content-type", "application/json-patch+json")
            .body(patch.to_string().into_bytes())?;
        api::send(self.client, request).await?;
        tracing::info!(key, "removed the start-up taint");
        Ok(())
    }
}
