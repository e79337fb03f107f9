//! Looks up refused pods and deletes them. `engine/outputs/reschedule` says which, and when.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Event;
use kube::Client;
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, Preconditions};
use kube::core::Request;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::api::{self, FailureLog};
use crate::engine::model::{Kind, Subject, Time};
use crate::engine::outputs::reschedule::{BackOff, Outcome, Owner, PodKind, Task};
use crate::util::text;

pub struct Pods<'a> {
    client: &'a Client,
    node: &'a str,
    /// Each owner's back-off is kept in one Event on the owner, where every node finds it. Without Events, each node
    /// knows only its own.
    shares_back_off: bool,
    event_failures: FailureLog,
}

impl<'a> Pods<'a> {
    pub fn new(client: &'a Client, node: &'a str, shares_back_off: bool) -> Self {
        let event_failures = FailureLog::new("share an owner's back-off with the other nodes through an Event");
        Self { client, node, shares_back_off, event_failures }
    }

    pub async fn serve(mut self, mut tasks: mpsc::Receiver<Task>, outcomes: mpsc::Sender<Outcome>) {
        while let Some(task) = tasks.recv().await {
            let failed = |error| Outcome::Failed(api::describe_with_remedy(&error, "check corepin's rights to pods"));
            let outcome = self.carry_out(task).await.unwrap_or_else(failed);
            let _ = outcomes.send(outcome).await;
        }
    }

    async fn carry_out(&mut self, task: Task) -> Result<Outcome> {
        let (Task::LookUp(pod) | Task::Delete { pod, .. }) = &task;
        let Some(kind) = self.look_up(pod).await? else { return Ok(Outcome::Gone) };
        match (&task, &kind) {
            // It may have been orphaned while it waited.
            (Task::Delete { owner, back_off, .. }, PodKind::Owned(present)) if owner == present => {
                self.delete(pod, owner, *back_off).await
            }
            (_, PodKind::Owned(owner)) if self.shares_back_off => {
                let recorded = self.read_back_off(pod, owner).await;
                Ok(Outcome::Found(kind, self.event_failures.check(recorded).unwrap_or_default()))
            }
            _ => Ok(Outcome::Found(kind, BackOff::default())),
        }
    }

    /// `None` if the pod is gone or going.
    async fn look_up(&self, pod: &Subject) -> Result<Option<PodKind>> {
        if !text::is_object_name(&pod.namespace) || !text::is_object_name(&pod.pod) {
            // Kubernetes did not make it.
            return Ok(Some(PodKind::Bare));
        }
        // A dry run returns the pod as a read would. Unlike a read, an admission policy can confine it to this node.
        let dry_run = PatchParams::default().dry_run();
        let request = pods_of(pod).patch_subresource("status", &pod.pod, &dry_run, &Patch::Strategic(json!({})))?;
        Ok(api::send_if_exists(self.client, request).await?.and_then(|found| kind_of(&found, &pod.uid)))
    }

    async fn delete(&mut self, pod: &Subject, owner: &Owner, back_off: BackOff) -> Result<Outcome> {
        // With this condition a Job's podFailurePolicy can tell that the pod was not at fault.
        let condition = json!({
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "NoExclusiveCpus",
            "message": format!("corepin has no exclusive CPUs for container {} on this node", pod.container),
            "lastTransitionTime": api::timestamp(back_off.last),
        });
        let patch =
            Patch::Strategic(json!({ "metadata": { "uid": pod.uid }, "status": { "conditions": [condition] } }));
        let mark = pods_of(pod).patch_subresource("status", &pod.pod, &PatchParams::default(), &patch)?;
        // A StatefulSet's next pod has the same name.
        let this_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let delete = pods_of(pod).delete(&pod.pod, &DeleteParams::default().preconditions(this_pod))?;
        for request in [mark, delete] {
            if api::send_if_exists(self.client, request).await?.is_none() {
                return Ok(Outcome::Gone);
            }
        }
        if self.shares_back_off {
            let written = self.write_back_off(pod, owner, back_off).await;
            self.event_failures.check(written);
        }
        Ok(Outcome::Deleted)
    }

    async fn read_back_off(&self, pod: &Subject, owner: &Owner) -> Result<BackOff> {
        let request = events_of(pod).get(&event_name(owner)?, &GetParams::default())?;
        let Some(found) = api::send_if_exists(self.client, request).await? else { return Ok(BackOff::default()) };
        let event: Event = serde_json::from_value(found)?;
        let last = event.last_timestamp.context("it has no time")?.0.as_second();
        Ok(BackOff { rounds: event.count.unwrap_or(0).try_into()?, last: Time::from_secs(last.try_into()?) })
    }

    async fn write_back_off(&self, pod: &Subject, owner: &Owner, back_off: BackOff) -> Result<()> {
        let name = event_name(owner)?;
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": { "name": name, "namespace": pod.namespace },
            "involvedObject": {
                "apiVersion": owner.api_version,
                "kind": owner.kind,
                "namespace": pod.namespace,
                "name": owner.name,
                "uid": owner.uid,
            },
            "type": "Warning",
            "reason": Kind::Rescheduled.name(),
            "message": format!("Deleted pod {}, for which node {} had no exclusive CPUs", pod.pod, self.node),
            "source": { "component": "corepin", "host": self.node },
            "count": back_off.rounds,
            "firstTimestamp": api::timestamp(back_off.last),
            "lastTimestamp": api::timestamp(back_off.last),
        });
        let request = events_of(pod).patch(&name, &PatchParams::apply("corepin").force(), &Patch::Apply(event))?;
        api::send(self.client, request).await.map(drop)
    }
}

fn pods_of(pod: &Subject) -> Request {
    Request::new(format!("/api/v1/namespaces/{}/pods", pod.namespace))
}

fn events_of(pod: &Subject) -> Request {
    Request::new(format!("/api/v1/namespaces/{}/events", pod.namespace))
}

/// The chart's admission policy knows this prefix.
fn event_name(owner: &Owner) -> Result<String> {
    let name = format!("corepin-rescheduled-{}", owner.uid);
    // Whoever makes a pod writes its owner reference.
    ensure!(text::is_object_name(&name), "{owner} has a malformed UID");
    Ok(name)
}

/// `None` if `pod` is going, or is another pod than the one with this UID.
fn kind_of(pod: &Value, uid: &str) -> Option<PodKind> {
    let metadata = &pod["metadata"];
    // The API server has only a mirror of a static pod, under another UID.
    if metadata["annotations"]["kubernetes.io/config.mirror"].is_string() {
        return Some(PodKind::Static);
    }
    if metadata["uid"] != uid || !metadata["deletionTimestamp"].is_null() {
        return None;
    }
    if pod["status"]["phase"] != "Pending" {
        return Some(PodKind::Started);
    }
    let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
    let Some(controller) = owners.find(|owner| owner["controller"] == true) else { return Some(PodKind::Bare) };
    let field = |key: &str| text::name(controller[key].as_str().unwrap_or_default());
    Some(PodKind::Owned(Owner {
        api_version: field("apiVersion"),
        kind: field("kind"),
        name: field("name"),
        uid: field("uid"),
    }))
}
