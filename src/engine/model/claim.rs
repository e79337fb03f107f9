//! A claim of Dynamic Resource Allocation (DRA), which the scheduler has allocated on this node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ClaimUid, NodeSet, PodUid, Subject};

/// The name of corepin's DRA driver, and of its DeviceClass.
pub const DRIVER: &str = "cpu.corepin.nri";

/// How kubelet names a ResourceClaim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
    pub uid: ClaimUid,
}

/// So many CPUs on these NUMA nodes, for this pod. It is stored in the state file and on containers: add keys to it,
/// and never rename one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub id: ClaimName,
    pub pod: String,
    pub pod_uid: PodUid,
    pub cpus_by_node: BTreeMap<usize, usize>,
}

impl Claim {
    pub fn size(&self) -> usize {
        self.cpus_by_node.values().fold(0, |sum, count| sum.saturating_add(*count))
    }

    pub fn nodes(&self) -> NodeSet {
        self.cpus_by_node.keys().copied().collect()
    }

    pub fn subject(&self) -> Subject {
        Subject {
            namespace: self.id.namespace.clone(),
            pod: self.pod.clone(),
            uid: self.pod_uid.to_string(),
            container: String::new(),
        }
    }
}
