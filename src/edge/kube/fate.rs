//! When corepin's pod is about to be stopped: finds out whether another is meant to follow it on this node.
//!
//! The DaemonSets say so. But an uninstall also deletes corepin's rights to read them, and a refusal alone proves
//! nothing. So corepin keeps a watch on a ConfigMap: a watch that is open outlasts the rights that opened it.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt as _;
use kube::Client;
use kube::api::{GetParams, ListParams, WatchEvent};
use kube::core::Request;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use super::api::{self, LONGEST_SILENCE, NODES, Troubles};
use super::selection::selects;
use crate::util::text;

/// The chart of each release that has fences and the boot plugin puts this annotation on the ConfigMap.
const KNOWS_FENCES: &str = "corepin.nri/knows-fences";
/// Some tools replace an object by deleting it and creating it again, so one look is not enough.
const LOOKS: usize = 3;
const PAUSE_BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// It delays a shutdown of the node, when the API server may be gone.
const TIME_FOR_A_LOOK: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum Fate {
    /// An upgrade, an eviction or a shutdown. This is also the answer whenever there is doubt.
    Replaced,
    /// A rollback to a release that would leave fences and the boot plugin as they are for ever.
    Downgraded,
    /// No DaemonSet of corepin's in this namespace selects the node any more.
    Uninstalled,
}

/// The release's DaemonSet for nodes in no group. Its ConfigMap has the same name, and unlike a group's it goes only
/// with the release.
#[derive(Clone, Debug)]
pub struct DaemonSetName {
    namespace: String,
    name: String,
}

impl FromStr for DaemonSetName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text
            .split_once('/')
            .filter(|(namespace, name)| text::is_object_name(namespace) && text::is_object_name(name));
        let (namespace, name) = parts.ok_or("write NAMESPACE/NAME, such as kube-system/corepin")?;
        Ok(Self { namespace: namespace.into(), name: name.into() })
    }
}

pub(super) struct FateFinder<'a> {
    client: &'a Client,
    node: &'a str,
    main: &'a DaemonSetName,
    by_config_map: watch::Sender<Fate>,
}

impl<'a> FateFinder<'a> {
    pub fn new(client: &'a Client, node: &'a str, main: &'a DaemonSetName) -> Self {
        Self { client, node, main, by_config_map: watch::Sender::new(Fate::Replaced) }
    }

    pub async fn serve(&self, mut questions: mpsc::Receiver<oneshot::Sender<Fate>>, troubles: &Troubles) {
        let answer = async {
            while let Some(asker) = questions.recv().await {
                let _ = asker.send(self.find().await);
            }
        };
        let watch = async {
            let remedy = "an uninstall would go unnoticed; check corepin's Role, which helm upgrade restores";
            let mut retries = troubles.retries_of("watch its ConfigMap", remedy);
            loop {
                let outcome = self.watch_config_map(|| _ = retries.after(Ok(()))).await;
                tokio::time::sleep(retries.after(outcome).unwrap_or(PAUSE_BETWEEN_LOOKS)).await;
            }
        };
        tokio::join!(answer, watch);
    }

    /// Returns when the API server ends the watch, which it does after 30 to 60 minutes.
    async fn watch_config_map(&self, opened: impl FnOnce()) -> Result<()> {
        let DaemonSetName { namespace, name } = self.main;
        let (objects, selector) =
            (format!("/api/v1/namespaces/{namespace}/configmaps"), format!("metadata.name%3D{name}"));
        let mut events = std::pin::pin!(api::watch(self.client, &objects, &selector, "0").await?);
        let mut opened = Some(opened);
        while let Ok(Some(event)) = tokio::time::timeout(LONGEST_SILENCE, events.next()).await {
            match event? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    let knows_fences = object["metadata"]["annotations"][KNOWS_FENCES] == "true";
                    self.by_config_map.send_replace(if knows_fences { Fate::Replaced } else { Fate::Downgraded });
                }
                WatchEvent::Deleted(_) => _ = self.by_config_map.send_replace(Fate::Uninstalled),
                WatchEvent::Bookmark(_) => {}
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            }
            if let Some(opened) = opened.take() {
                opened();
            }
        }
        Ok(())
    }

    async fn find(&self) -> Fate {
        let if_replaced = || Some(*self.by_config_map.borrow()).filter(|fate| *fate == Fate::Downgraded);
        let mut fate = Fate::Replaced;
        for look in 0..LOOKS {
            if look > 0 {
                tokio::time::sleep(PAUSE_BETWEEN_LOOKS).await;
            }
            fate = match tokio::time::timeout(TIME_FOR_A_LOOK, self.is_selected()).await {
                Ok(Ok(false)) => Fate::Uninstalled,
                Ok(Err(error)) if is_denied(&error) => *self.by_config_map.borrow(),
                Ok(Ok(true) | Err(_)) | Err(_) => return if_replaced().unwrap_or(Fate::Replaced),
            };
        }
        fate
    }

    async fn is_selected(&self) -> Result<bool> {
        let all = Request::new(format!("/apis/apps/v1/namespaces/{}/daemonsets", self.main.namespace));
        let list =
            api::send(self.client, all.list(&ListParams::default().labels("app.kubernetes.io/name=corepin"))?).await?;
        let daemonsets = list["items"].as_array().context("the answer is no list")?;
        let staying: Vec<&Value> =
            daemonsets.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null()).collect();
        if staying.is_empty() {
            return Ok(false);
        }
        let node = api::send(self.client, Request::new(NODES).get_metadata(self.node, &GetParams::default())?).await?;
        Ok(staying.iter().any(|daemonset| selects(daemonset, &node)))
    }
}

fn is_denied(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if [401, 403].contains(&status.code))
}
