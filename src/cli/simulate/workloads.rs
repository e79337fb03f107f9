//! The pods that Kubernetes would run for a set of objects.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::kinds::{self, Template};
use super::manifest::{PodSpec, check_spelling, word};
use super::notes::Notes;
use super::resources::LimitRange;
use crate::engine::ledger::MAX_CONTAINERS;
use crate::util::text;
use crate::util::yaml::Problem;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    namespace: String,
    kind: String,
    name: String,
}

struct Object {
    file: PathBuf,
    /// The items of a list have the same number.
    document: usize,
    key: Key,
    owners: Vec<Key>,
    templates: Vec<Template>,
    is_custom: bool,
    /// It has only a `generateName`, so each copy of it is another object.
    is_generated: bool,
    /// A pod that exists already has all its defaults.
    is_admitted: bool,
}

#[derive(Default)]
pub struct Workloads {
    /// Read, but not yet turned into pods: an owner or a LimitRange may still follow.
    waiting: Vec<Object>,
    ranges: Vec<LimitRange>,
    /// By the name of their RuntimeClass.
    handlers: BTreeMap<String, String>,
    /// The kind of object that each pod so far came from, by `namespace/name`.
    origins: BTreeMap<String, String>,
    document_count: usize,
    pod_count: usize,
    pub notes: Notes,
}

impl Workloads {
    /// An object, or a list of them.
    pub fn add(&mut self, file: &Path, document: Value) -> Result<()> {
        self.document_count += 1;
        self.add_items(file, document)
    }

    fn add_items(&mut self, file: &Path, mut document: Value) -> Result<()> {
        let implied_kind = document["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
        let items = if document.is_array() { Some(&mut document) } else { document.get_mut("items") };
        let Some(items) = items.and_then(Value::as_array_mut) else { return self.add_object(file, &document) };
        for mut item in std::mem::take(items) {
            // The API server's own lists leave the kind off their items.
            if item.is_object() && item["kind"].is_null() {
                item["kind"] = implied_kind.clone().into();
            }
            self.add_items(file, item)?;
        }
        Ok(())
    }

    fn add_object(&mut self, file: &Path, object: &Value) -> Result<()> {
        check_spelling(object, &["kind", "metadata"])?;
        let kind = word(&object["kind"]).context("a document has no kind; give Kubernetes manifests or a Scenario")?;
        let metadata = &object["metadata"];
        let name = word(&metadata["name"]).or_else(|| word(&metadata["generateName"])).unwrap_or("unnamed".into());
        let namespace = word(&metadata["namespace"]).unwrap_or("default".into());
        let named = |why: anyhow::Error| anyhow!("{kind} {name}: {why}");
        if kind == "LimitRange" {
            self.ranges.extend(LimitRange::read(object, &namespace, &name).map_err(named)?);
            return Ok(());
        }
        if kind == "RuntimeClass" {
            let handler = word(&object["handler"]).ok_or_else(|| named(anyhow!("it has no handler")))?;
            self.handlers.insert(name, handler);
            return Ok(());
        }
        let templates = kinds::templates(object, &kind).map_err(named)?;
        self.waiting.push(Object {
            file: file.to_owned(),
            document: self.document_count,
            owners: owners(metadata, &namespace),
            is_custom: !kinds::is_built_in(object) || (!templates.is_empty() && kinds::is_custom(object, &kind)),
            is_generated: metadata["name"].is_null() && !metadata["generateName"].is_null(),
            is_admitted: kind == "Pod" && (metadata["uid"].is_string() || object["status"]["phase"].is_string()),
            templates,
            key: Key { namespace, kind, name },
        });
        Ok(())
    }

    /// The pods of each document that was added since the last call.
    pub fn take_pods(&mut self) -> Result<Vec<Vec<PodSpec>>> {
        let objects = std::mem::take(&mut self.waiting);
        let counted_below = owners_of_workloads(&objects);
        let mut groups = BTreeMap::<usize, Vec<PodSpec>>::new();
        for object in &objects {
            let title = format!("{} {}", object.key.kind, object.key.name);
            // A pod runs even if it owns others, as Spark's driver does.
            if object.key.kind != "Pod" && counted_below.contains(&object.key) {
                self.notes.owners.push(title);
                continue;
            }
            let located = |why| Problem::new(format!("{title}: {why}")).in_file(&object.file);
            let pods = self.pods_of(object).map_err(located)?;
            match (object.is_custom, pods.len()) {
                (true, _) if object.templates.is_empty() => self.notes.without_template.push(title),
                (_, 0) => self.notes.skipped.push(title),
                (true, count) => self.notes.guessed.push(format!("{title} ({})", text::count(count, "pod"))),
                (false, _) => {}
            }
            if !pods.is_empty() {
                groups.entry(object.document).or_default().extend(pods);
            }
        }
        Ok(groups.into_values().collect())
    }

    fn pods_of(&mut self, object: &Object) -> Result<Vec<PodSpec>> {
        let Key { namespace, kind, name } = &object.key;
        let ranges: Vec<&LimitRange> =
            self.ranges.iter().filter(|range| range.namespace == *namespace && !object.is_admitted).collect();
        let mut pods = Vec::new();
        for template in object.templates.iter().filter(|template| template.copies != Some(0)) {
            self.pod_count += template.copies.unwrap_or(1);
            if self.pod_count > MAX_CONTAINERS {
                bail!("that makes more than {MAX_CONTAINERS} pods; simulate one node's worth");
            }
            self.notes.nodes.extend(word(&template.pod["spec"]["nodeName"]));
            let unread_counts = template.unread_counts.iter().map(|key| format!("{key} in {kind} {name}"));
            self.notes.unread_counts.extend(unread_counts);
            let mut pod = PodSpec::read(&template.pod, namespace, name, &ranges)?;
            if let Some(class) = word(&template.pod["spec"]["runtimeClassName"]) {
                if !self.handlers.contains_key(&class) {
                    self.notes.runtime_classes.insert(format!("RuntimeClass {class}"));
                }
                pod.handler = self.handlers.get(&class).cloned().unwrap_or(class);
            }
            let Some(copies) = template.copies else {
                pods.push(pod);
                continue;
            };
            for _ in 0..copies {
                pods.push(PodSpec { name: format!("{name}-{}", pods.len()), ..pod.clone() });
            }
        }
        pods.iter_mut().for_each(|pod| self.make_name_unique(pod, object));
        Ok(pods)
    }

    /// A Deployment and a Job may have one name, and Kubernetes runs the pods of both.
    fn make_name_unique(&mut self, pod: &mut PodSpec, object: &Object) {
        let kind = &object.key.kind;
        let earlier = self.origins.get(&pod.key());
        if earlier.is_some() && object.is_generated {
            pod.name += &format!("-{}", self.origins.len());
        } else if earlier.is_some_and(|earlier| earlier != kind) {
            pod.name += &format!("-{}", kind.to_lowercase());
        }
        self.origins.insert(pod.key(), kind.clone());
    }
}

fn owners(metadata: &Value, namespace: &str) -> Vec<Key> {
    let key = |kind: &str, name: &str| Key { namespace: namespace.into(), kind: kind.into(), name: name.into() };
    let hash = word(&metadata["labels"]["pod-template-hash"]).unwrap_or_default();
    let mut owners = Vec::new();
    for reference in metadata["ownerReferences"].as_array().into_iter().flatten() {
        let (Some(kind), Some(name)) = (word(&reference["kind"]), word(&reference["name"])) else { continue };
        // `kubectl get deployments,pods` leaves out the ReplicaSet between them, which is named DEPLOYMENT-HASH.
        if let Some(deployment) = name.strip_suffix(&format!("-{hash}")).filter(|_| kind == "ReplicaSet") {
            owners.push(key("Deployment", deployment));
        }
        owners.push(key(&kind, &name));
    }
    owners
}

/// Everything that owns a pod or another workload among `objects`, at any remove. Counting these as well would count
/// their pods twice.
fn owners_of_workloads(objects: &[Object]) -> BTreeSet<&Key> {
    let by_key: BTreeMap<&Key, &Object> = objects.iter().map(|object| (&object.key, object)).collect();
    let workloads = objects.iter().filter(|object| !object.templates.is_empty());
    let mut to_visit: Vec<&Key> = workloads.flat_map(|object| &object.owners).collect();
    let mut owners = BTreeSet::new();
    while let Some(key) = to_visit.pop() {
        if owners.insert(key) {
            to_visit.extend(by_key.get(key).into_iter().flat_map(|object| &object.owners));
        }
    }
    owners
}
