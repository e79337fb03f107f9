//! From the core's changes to the bytes of a reply.

use protobuf::rt::{WireType, string_size};
use protobuf::{CodedOutputStream, Message, MessageField};

use super::wire;
use crate::engine::ledger::{Adjustment, Change};
use crate::engine::manager::Reply;
use crate::engine::model::CpuSet;

const CPUS_VARIABLE: &str = "COREPIN_CPUS";
const NODES_VARIABLE: &str = "COREPIN_NUMA_NODES";
/// `ContainerUpdate.container_id`.
const ID_FIELD: u32 = 1;
/// About the size of one update.
const UPDATE_BYTES: usize = 128;

/// A CreateContainerResponse.
pub fn created(reply: &Reply) -> protobuf::Result<Vec<u8>> {
    let adjust = MessageField::from_option(reply.adjustment.as_ref().map(adjustment));
    let start = wire::CreateContainerResponse { adjust, ..Default::default() }.write_to_bytes()?;
    append_updates(start, 2, &reply.updates, None)
}

/// The response to Synchronize, UpdateContainer or StopContainer, or an UpdateContainersRequest.
pub fn updates(changes: &[Change], resized: Option<&str>) -> protobuf::Result<Vec<u8>> {
    append_updates(Vec::new(), 1, changes, resized)
}

/// Hundreds of updates differ only in their id, so the rest is encoded once for all that are alike.
fn append_updates(
    mut bytes: Vec<u8>,
    field: u32,
    changes: &[Change],
    resized: Option<&str>,
) -> protobuf::Result<Vec<u8>> {
    bytes.reserve(changes.len() * UPDATE_BYTES);
    let mut output = CodedOutputStream::vec(&mut bytes);
    // Only the resized container may fail the request: a bystander that is exiting must not.
    let is_bystander = |change: &Change| Some(&*change.id) != resized;
    let are_alike = |a: &Change, b: &Change| {
        (&a.cpus, &a.mems, a.quota, is_bystander(a)) == (&b.cpus, &b.mems, b.quota, is_bystander(b))
    };
    for alike in changes.chunk_by(are_alike) {
        let mut rest = wire::ContainerUpdate { ignore_failure: is_bystander(&alike[0]), ..Default::default() };
        rest.linux.mut_or_insert_default().resources = resources(&alike[0]);
        let rest = rest.write_to_bytes()?;
        for change in alike {
            output.write_tag(field, WireType::LengthDelimited)?;
            output.write_raw_varint64(string_size(ID_FIELD, &change.id) + rest.len() as u64)?;
            output.write_string(ID_FIELD, &change.id)?;
            output.write_raw_bytes(&rest)?;
        }
    }
    output.flush()?;
    drop(output);
    Ok(bytes)
}

fn resources(change: &Change) -> MessageField<wire::LinuxResources> {
    let list = |set: &Option<CpuSet>| set.as_ref().map(|set| set.to_string().into_bytes()).unwrap_or_default();
    let mut cpu = wire::LinuxCPU { cpus: list(&change.cpus), mems: list(&change.mems), ..Default::default() };
    if let Some(quota) = change.quota {
        cpu.quota.mut_or_insert_default().value =
            quota.micros.and_then(|micros| i64::try_from(micros).ok()).unwrap_or(-1);
        // crun ignores a quota of -1 that comes without a period.
        cpu.period.mut_or_insert_default().value = quota.period;
    }
    MessageField::some(wire::LinuxResources { cpu: MessageField::some(cpu), ..Default::default() })
}

fn adjustment(adjustment: &Adjustment) -> wire::ContainerAdjustment {
    let mut converted = wire::ContainerAdjustment::new();
    converted.linux.mut_or_insert_default().resources = resources(&adjustment.change);
    if let Some((cpus, nodes)) = adjustment.change.cpus.as_ref().zip(adjustment.pinned_nodes.as_ref()) {
        converted.env.extend([(CPUS_VARIABLE, cpus), (NODES_VARIABLE, nodes)].map(|(key, set)| wire::KeyValue {
            key: key.into(),
            value: set.to_string().into_bytes(),
            ..Default::default()
        }));
    }
    converted
}
