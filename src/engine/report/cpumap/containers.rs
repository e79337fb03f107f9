//! A container in a CpuMap: its `name`, and the keys of `ContainerReport` that last and do not have their default.

use serde::de::Error as _;
use serde_json::{Map, Value, json};

use crate::engine::model::{CpuSet, Subject};
use crate::engine::report::ContainerReport;

pub type Listed = Map<String, Value>;

/// The keys of a report that a CpuMap has too. Ids, counters and loans would change it all the time.
const PUBLISHED: [&str; 23] = [
    "pool",
    "cpus",
    "exclusiveCpus",
    "idleThreads",
    "home",
    "growTo",
    "growthCpus",
    "cpuFiles",
    "lends",
    "mems",
    "requestMillis",
    "restarts",
    "quotaRemoved",
    "span",
    "reasons",
    "remedy",
    "degraded",
    "ignoredAnnotations",
    "staleEnvironment",
    "shouldBePinned",
    "lacksVariables",
    "missingMounts",
    "hasUnlistedDevices",
];

pub fn subject_of(name: &str) -> Subject {
    let mut parts = name.splitn(3, '/').map(str::to_owned);
    let mut next = || parts.next().unwrap_or_default();
    Subject { namespace: next(), pod: next(), container: next(), uid: String::new() }
}

fn keys(container: &ContainerReport) -> Listed {
    match json!(container) {
        Value::Object(keys) => keys,
        _ => Map::new(),
    }
}

/// What a key means by its absence.
fn defaults(shared_pool: &CpuSet) -> Listed {
    keys(&ContainerReport { cpus: shared_pool.clone(), ..ContainerReport::default() })
}

pub fn list(containers: Vec<ContainerReport>, shared_pool: &CpuSet) -> Vec<Listed> {
    let defaults = defaults(shared_pool);
    let listed = |container: ContainerReport| {
        let name = container.subject.to_string();
        let mut listed = keys(&ContainerReport { cpus: &container.cpus - &container.borrowed, ..container });
        listed.retain(|key, value| PUBLISHED.contains(&key.as_str()) && defaults.get(key) != Some(value));
        listed.insert("name".into(), name.into());
        listed
    };
    containers.into_iter().map(listed).collect()
}

pub fn name(listed: &Listed) -> Option<&str> {
    listed.get("name")?.as_str()
}

pub fn read(listed: Listed, shared_pool: &CpuSet) -> serde_json::Result<ContainerReport> {
    let subject = subject_of(name(&listed).ok_or_else(|| serde_json::Error::missing_field("name"))?);
    let mut all_keys = defaults(shared_pool);
    all_keys.extend(listed);
    Ok(ContainerReport { subject, ..serde_json::from_value(all_keys.into())? })
}
