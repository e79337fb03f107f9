//! Containers in a CpuMap. Most differ only in name and size, so what they have in common is written once.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::engine::model::{CpuSet, Subject};
use crate::engine::report::ContainerReport;

#[derive(Debug, Serialize, Deserialize)]
pub struct Group {
    containers: Vec<Member>,
    /// Keys of `ContainerReport`. Those with their default value are left out.
    #[serde(flatten)]
    common: Map<String, Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Member {
    /// `NAMESPACE/POD/CONTAINER`.
    name: String,
    /// Its CPU request.
    millis: u64,
    /// Its grant.
    #[serde(skip_serializing_if = "CpuSet::is_empty")]
    cpus: CpuSet,
    #[serde(skip_serializing_if = "is_zero")]
    restarts: u32,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

pub fn subject_of(name: &str) -> Subject {
    let mut parts = name.splitn(3, '/').map(str::to_owned);
    let mut next = || parts.next().unwrap_or_default();
    Subject { namespace: next(), pod: next(), container: next(), uid: String::new() }
}

fn fields(container: &ContainerReport) -> Map<String, Value> {
    match json!(container) {
        Value::Object(fields) => fields,
        _ => Map::new(),
    }
}

/// The CPUs that a container has unless its group says otherwise.
fn usual_cpus<'a>(grant: &'a CpuSet, shared_pool: &'a CpuSet) -> &'a CpuSet {
    if grant.is_empty() { shared_pool } else { grant }
}

pub fn group(containers: Vec<ContainerReport>, shared_pool: &CpuSet) -> Vec<Group> {
    let defaults = fields(&ContainerReport::default());
    let mut groups: Vec<Group> = Vec::new();
    for container in containers {
        let own_cpus = &container.cpus - &container.borrowed;
        let is_usual = own_cpus == *usual_cpus(&container.exclusive_cpus, shared_pool);
        let member = Member {
            name: container.subject.to_string(),
            millis: container.request_millis,
            cpus: container.exclusive_cpus,
            restarts: container.restarts,
        };
        let mut common = fields(&ContainerReport {
            pool: container.pool,
            home: container.home,
            grow_to: container.grow_to,
            growth_cpus: container.growth_cpus,
            cpu_files: container.cpu_files,
            lends: container.lends,
            mems: container.mems,
            quota_removed: container.quota_removed,
            span: container.span,
            reasons: container.reasons,
            remedy: container.remedy,
            degraded: container.degraded,
            stale_environment: container.stale_environment,
            should_be_pinned: container.should_be_pinned,
            lacks_variables: container.lacks_variables,
            missing_mounts: container.missing_mounts,
            ignored_annotations: container.ignored_annotations,
            ..ContainerReport::default()
        });
        common.retain(|key, value| defaults.get(key) != Some(value));
        if !is_usual {
            common.insert("cpus".into(), json!(own_cpus));
        }
        match groups.iter_mut().find(|group| group.common == common) {
            Some(group) => group.containers.push(member),
            None => groups.push(Group { containers: vec![member], common }),
        }
    }
    groups
}

impl Group {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.containers.iter().map(|member| member.name.as_str())
    }

    pub fn into_containers(self, shared_pool: &CpuSet) -> serde_json::Result<Vec<ContainerReport>> {
        let is_usual = !self.common.contains_key("cpus");
        let mut all_fields = fields(&ContainerReport::default());
        all_fields.extend(self.common);
        let common: ContainerReport = serde_json::from_value(all_fields.into())?;
        let container = |member: Member| ContainerReport {
            subject: subject_of(&member.name),
            request_millis: member.millis,
            restarts: member.restarts,
            cpus: if is_usual { usual_cpus(&member.cpus, shared_pool) } else { &common.cpus }.clone(),
            exclusive_cpus: member.cpus,
            ..common.clone()
        };
        Ok(self.containers.into_iter().map(container).collect())
    }
}
