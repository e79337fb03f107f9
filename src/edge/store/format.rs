//! The state file's format. A released version only ever gains optional keys, which older releases skip. So a
//! rollback opens the file too. Any other change needs a new version beside it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::State;
use crate::engine::ledger::{Park, PreparedClaim, Reason};
use crate::engine::model::policy::SharedLocality;
use crate::engine::model::{Claim, ContainerId, CpuSet, NodeSet, PodUid, Quota, Requester, SandboxId};
use crate::engine::{Checkpoint, SavedContainer};

const VERSION: u64 = 1;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("it has version {0}, from a newer release")]
    Newer(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct V1 {
    version: u64,
    containers: BTreeMap<ContainerId, ContainerV1>,
    parked: Vec<ParkV1>,
    pod_quotas: BTreeMap<PodUid, QuotaV1>,
    kubelet_static: Option<bool>,
    partitioned: bool,
    last_good_config: Option<String>,
    rejected_config: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    homes: Option<HomesV1>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    requesters: BTreeMap<PodUid, BTreeMap<String, Requester>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    claims: Vec<ClaimV1>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimV1 {
    claim: Claim,
    cpus: CpuSet,
    since_unix_seconds: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct HomesV1 {
    locality: SharedLocality,
    containers: BTreeMap<ContainerId, CpuSet>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerV1 {
    cpus: CpuSet,
    /// Names, so that one from a later release costs only itself.
    reasons: Vec<serde_json::Value>,
    bound_mems: Option<NodeSet>,
    shares: u64,
    created_shares: u64,
    quota_micros: Option<u64>,
    cgroup_seen: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    oldest_first: Vec<CpuSet>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ParkV1 {
    pod_uid: PodUid,
    container: String,
    instance: ContainerId,
    sandbox: SandboxId,
    cpus: CpuSet,
    since_unix_seconds: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct QuotaV1 {
    quota_micros: Option<u64>,
    period_micros: u64,
}

pub fn encode(state: &State) -> Vec<u8> {
    let State { checkpoint, last_good_config, rejected_config } = state.clone();
    let container = |saved: SavedContainer| ContainerV1 {
        cpus: saved.cpus,
        reasons: saved.reasons.iter().filter_map(|reason| serde_json::to_value(reason).ok()).collect(),
        bound_mems: saved.bound_mems,
        shares: saved.shares,
        created_shares: saved.created_shares,
        quota_micros: saved.quota,
        cgroup_seen: saved.cgroup_seen,
        oldest_first: saved.oldest_first,
    };
    let park = |Park { pod_uid, container, instance, sandbox, cpus, since }| {
        let since_unix_seconds = Duration::as_secs(&since);
        ParkV1 { pod_uid, container, instance, sandbox, cpus, since_unix_seconds }
    };
    let quota = |quota: Quota| QuotaV1 { quota_micros: quota.micros, period_micros: quota.period };
    let claim = |PreparedClaim { claim, cpus, since }| ClaimV1 { claim, cpus, since_unix_seconds: since.as_secs() };
    let file = V1 {
        version: VERSION,
        containers: checkpoint.containers.into_iter().map(|(id, saved)| (id, container(saved))).collect(),
        parked: checkpoint.parks.into_iter().map(park).collect(),
        pod_quotas: checkpoint.pod_quotas.into_iter().map(|(uid, saved)| (uid, quota(saved))).collect(),
        kubelet_static: checkpoint.kubelet_static,
        partitioned: checkpoint.partitioned,
        requesters: checkpoint.requesters,
        claims: checkpoint.claims.into_iter().map(claim).collect(),
        last_good_config,
        rejected_config,
        homes: (!checkpoint.homes.is_empty())
            .then_some(HomesV1 { locality: checkpoint.locality, containers: checkpoint.homes }),
    };
    let mut bytes = serde_json::to_vec_pretty(&file).unwrap_or_default();
    bytes.push(b'\n');
    bytes
}

pub fn decode(bytes: &[u8]) -> Result<State, Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let damaged = |error: serde_json::Error| Unreadable::Damaged(crate::util::text::bounded(&error.to_string(), 200));
    let file: V1 = match serde_json::from_slice::<Versioned>(bytes).map_err(damaged)?.version {
        VERSION => serde_json::from_slice(bytes).map_err(damaged)?,
        0 => return Err(Unreadable::Damaged("there is no version 0".into())),
        newer => return Err(Unreadable::Newer(newer)),
    };
    let container = |saved: ContainerV1| SavedContainer {
        cpus: saved.cpus,
        reasons: saved.reasons.iter().filter_map(|name| Reason::deserialize(name).ok()).collect(),
        bound_mems: saved.bound_mems,
        shares: saved.shares,
        created_shares: saved.created_shares,
        quota: saved.quota_micros,
        cgroup_seen: saved.cgroup_seen,
        oldest_first: saved.oldest_first,
    };
    let park = |ParkV1 { pod_uid, container, instance, sandbox, cpus, since_unix_seconds }| {
        let since = Duration::from_secs(since_unix_seconds);
        Park { pod_uid, container, instance, sandbox, cpus, since }
    };
    let quota = |saved: QuotaV1| Quota { micros: saved.quota_micros, period: saved.period_micros };
    let claim = |ClaimV1 { claim, cpus, since_unix_seconds }| PreparedClaim {
        claim,
        cpus,
        since: Duration::from_secs(since_unix_seconds),
    };
    let homes = file.homes.unwrap_or_default();
    Ok(State {
        checkpoint: Checkpoint {
            containers: file.containers.into_iter().map(|(id, saved)| (id, container(saved))).collect(),
            parks: file.parked.into_iter().map(park).collect(),
            pod_quotas: file.pod_quotas.into_iter().map(|(uid, saved)| (uid, quota(saved))).collect(),
            locality: homes.locality,
            homes: homes.containers,
            kubelet_static: file.kubelet_static,
            partitioned: file.partitioned,
            requesters: file.requesters,
            claims: file.claims.into_iter().map(claim).collect(),
        },
        last_good_config: file.last_good_config,
        rejected_config: file.rejected_config,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::{node_set, set};

    /// As released. Never edit it: every later release must open it whole.
    const RELEASED_V1: &[u8] = include_bytes!("../../../tests/data/state-v1.json");

    #[test]
    fn version_1_opens_whole() {
        let state = decode(RELEASED_V1).unwrap();
        let container = &state.checkpoint.containers[&"4f1c".into()];
        assert_eq!((&container.cpus, &container.bound_mems), (&set("2-5"), &Some(node_set("0"))));
        assert_eq!((container.shares, container.created_shares, container.quota), (4096, 2048, Some(400_000)));
        assert_eq!(container.reasons, [Reason::Resized, Reason::NearDevice]);
        assert_eq!(
            (&state.checkpoint.parks[0].cpus, state.checkpoint.parks[0].since.as_secs()),
            (&set("1"), 1_798_000_000)
        );
        assert_eq!(state.checkpoint.pod_quotas[&"uid-1".into()], Quota { micros: Some(450_000), period: 100_000 });
        assert_eq!(encode(&state), RELEASED_V1);
    }

    #[test]
    fn the_optional_keys_are_kept_and_the_version_stays() {
        let mut state = decode(RELEASED_V1).unwrap();
        state.checkpoint.locality = SharedLocality::Cache;
        state.checkpoint.homes.insert("9a".into(), set("8-15"));
        state.checkpoint.containers.get_mut(&"4f1c".into()).unwrap().oldest_first = vec![set("4-5"), set("2-3")];
        state.checkpoint.requesters.insert("uid-1".into(), [("app".into(), Requester::PodLimit)].into());
        let bytes = encode(&state);
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()["version"], 1);
        assert_eq!(decode(&bytes).unwrap(), state);
    }

    #[test]
    fn every_truncation_is_damage() {
        for length in 0..RELEASED_V1.len() - 1 {
            assert!(matches!(decode(&RELEASED_V1[..length]), Err(Unreadable::Damaged(_))), "{length}");
        }
    }

    #[test]
    fn a_later_version_is_told_from_damage() {
        assert_eq!(decode(br#"{"version": 2, "anything": []}"#), Err(Unreadable::Newer(2)));
    }
}
