//! The pod templates in each kind of object, and how many pods each stands for.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::manifest::{check_spelling, word};
use crate::engine::ledger::MAX_CONTAINERS;
use crate::util::text;

const KNOWN: [&str; 10] = [
    "Pod",
    "Deployment",
    "StatefulSet",
    "ReplicaSet",
    "ReplicationController",
    "DaemonSet",
    "Job",
    "CronJob",
    "LimitRange",
    "Scenario",
];

pub struct Template {
    /// With `metadata` and `spec`, as a Pod has.
    pub pod: Value,
    /// `None` for the one pod that has the object's own name.
    pub copies: Option<usize>,
    /// Keys above it that look like counts, and that `copies` leaves out.
    pub unread_counts: Vec<String>,
}

/// Volcano has a Job too, and Knative a Service. A custom resource's API group always has a dot.
pub fn is_built_in(object: &Value) -> bool {
    let group = object["apiVersion"].as_str().and_then(|version| version.split_once('/')).map(|(group, _)| group);
    group.is_none_or(|group| !group.contains('.') || group.ends_with(".k8s.io"))
}

/// Whether the count is a guess at what an operator does.
pub fn is_custom(object: &Value, kind: &str) -> bool {
    !is_built_in(object) || !KNOWN.contains(&kind)
}

/// Empty for a kind that makes no pods.
pub fn templates(object: &Value, kind: &str) -> Result<Vec<Template>> {
    let spec = &object["spec"];
    if kind == "LeaderWorkerSet" {
        return leaders_and_workers(spec);
    }
    if is_custom(object, kind) {
        let mut found = Vec::new();
        // These hold patterns and blueprints of pods, and start none.
        if !kind.ends_with("Policy") && !kind.ends_with("Template") {
            search(spec, 1, &[], &mut found)?;
        }
        check_kind(object, kind, !found.is_empty())?;
        return Ok(found);
    }
    check_spelling(spec, &["replicas", "parallelism"])?;
    let job = if kind == "CronJob" { &spec["jobTemplate"]["spec"] } else { spec };
    let (pod, copies) = match kind {
        "Pod" if matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) => (object, Some(0)),
        "Pod" => (object, None),
        "DaemonSet" => (&spec["template"], None),
        "Job" | "CronJob" if spec["suspend"] == true || has_finished(object) => (&job["template"], Some(0)),
        "Job" | "CronJob" => (&job["template"], Some(pods_at_once(job)?)),
        "Deployment" | "StatefulSet" | "ReplicaSet" | "ReplicationController" => {
            (&spec["template"], Some(count(&spec["replicas"])?))
        }
        _ => return Ok(Vec::new()),
    };
    Ok(vec![Template { pod: essentials(pod), copies, unread_counts: Vec::new() }])
}

/// Leaves out the status and `managedFields`, which are most of a pod from `kubectl get`.
fn essentials(pod: &Value) -> Value {
    let mut essentials = serde_json::json!({ "spec": pod["spec"], "metadata": {} });
    for (key, value) in pod["metadata"].as_object().into_iter().flatten() {
        if key != "managedFields" {
            essentials["metadata"][key] = value.clone();
        }
    }
    essentials
}

fn has_finished(job: &Value) -> bool {
    let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| {
        matches!(condition["type"].as_str(), Some("Complete" | "Failed")) && condition["status"] == "True"
    })
}

fn pods_at_once(job: &Value) -> Result<usize> {
    let completions = word(&job["completions"]).and_then(|number| number.parse().ok());
    Ok(count(&job["parallelism"])?.min(completions.unwrap_or(usize::MAX)))
}

/// The API server's default is 1.
fn count(value: &Value) -> Result<usize> {
    if value.is_null() {
        return Ok(1);
    }
    let count = word(value).and_then(|number| number.parse().ok()).filter(|count| *count <= MAX_CONTAINERS);
    count.with_context(|| {
        format!("the number of pods must be from 0 to {MAX_CONTAINERS}, not {}", text::excerpt(&value.to_string()))
    })
}

/// Each of the `replicas` is a group of `size` pods. One leads it, from the workers' template if it has none.
fn leaders_and_workers(spec: &Value) -> Result<Vec<Template>> {
    let group = &spec["leaderWorkerTemplate"];
    check_spelling(spec, &["replicas", "leaderWorkerTemplate"])?;
    check_spelling(group, &["size", "leaderTemplate", "workerTemplate"])?;
    let (groups, size) = (count(&spec["replicas"])?, count(&group["size"])?);
    let worker = &group["workerTemplate"];
    let leader = if group["leaderTemplate"].is_null() { worker } else { &group["leaderTemplate"] };
    let template = |pod: &Value, copies: usize| {
        Ok(Template { pod: essentials(pod), copies: Some(count(&copies.into())?), unread_counts: Vec::new() })
    };
    [template(leader, groups), template(worker, groups * size.saturating_sub(1))].into_iter().collect()
}

/// Finds an operator's pod templates at any depth. The counts on the way to one multiply, as in a JobSet.
fn search(node: &Value, mut copies: usize, unread: &[String], found: &mut Vec<Template>) -> Result<()> {
    if let Some(items) = node.as_array() {
        return items.iter().try_for_each(|item| search(item, copies, unread, found));
    }
    let number = |key: &str| word(&node[key])?.parse::<usize>().ok();
    let counted = ["replicas", "parallelism", "count"].into_iter().find(|key| number(key).is_some());
    // In a RayCluster each replica is that many pods.
    for key in counted.into_iter().chain(["numOfHosts"]) {
        copies = copies.saturating_mul(number(key).unwrap_or(1));
    }
    let fields = node.as_object().into_iter().flatten();
    let mut unread = unread.to_vec();
    for (key, _) in fields.clone() {
        let is_a_bound = counted.is_some() && (key.starts_with("min") || key.starts_with("max"));
        let is_read = Some(key.as_str()) == counted || key == "numOfHosts";
        if looks_like_a_count(key) && !is_read && !is_a_bound && number(key).is_some_and(|number| number != 1) {
            unread.push(text::excerpt(key));
        }
    }
    for (key, child) in fields {
        if key.to_lowercase().ends_with("template") && child["spec"]["containers"].is_array() {
            let copies = Some(count(&copies.into())?);
            found.push(Template { pod: with_container_names(child), copies, unread_counts: unread.clone() });
        } else {
            search(child, copies, &unread, found)?;
        }
    }
    Ok(())
}

fn looks_like_a_count(key: &str) -> bool {
    let words = ["replica", "count", "size", "num", "instance", "worker", "node", "shard", "member", "host", "pods"];
    words.iter().any(|word| key.to_lowercase().contains(word))
}

/// Some operators, such as Knative, name the containers themselves.
fn with_container_names(template: &Value) -> Value {
    let mut pod = essentials(template);
    for (index, container) in pod["spec"]["containers"].as_array_mut().into_iter().flatten().enumerate() {
        if let Some(container) = container.as_object_mut() {
            container.entry("name").or_insert(format!("container-{index}").into());
        }
    }
    pod
}

/// `Deploymnet` must not pass for an operator's kind, nor `pod` for one that makes no pods.
fn check_kind(object: &Value, kind: &str, has_template: bool) -> Result<()> {
    let has_known_content = has_template
        || object["spec"]["containers"].is_array()
        || object["spec"]["limits"].is_array()
        || object["steps"].is_array();
    if !is_built_in(object) || !has_known_content {
        return Ok(());
    }
    let one_slip_away = KNOWN.into_iter().find(|known| strsim::osa_distance(kind, known) == 1);
    match one_slip_away.or_else(|| text::nearest(kind, KNOWN)) {
        Some(meant) => {
            Err(anyhow!("unknown kind; did you mean \"{meant}\"? If it is an operator's, give its apiVersion"))
        }
        None if has_template => Ok(()),
        None => Err(anyhow!("unknown kind; valid here: {}, or an operator's with its apiVersion", KNOWN.join(", "))),
    }
}
