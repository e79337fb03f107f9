//! From the engine's changes to the bytes of a reply.

use protobuf::{Message, MessageField};

use super::{CPUS_VARIABLE, NODES_VARIABLE, SHARED_CPUS_VARIABLE, notes, wire};
use crate::engine::model::{Change, Mount};
use crate::engine::{Adjustment, Environment, Reply};

/// The response to CreateContainer.
pub fn created(reply: &Reply) -> protobuf::Result<Vec<u8>> {
    let mut adjust = MessageField::from_option(reply.adjustment.as_ref().map(adjustment));
    if !reply.mounts.is_empty() {
        adjust.mut_or_insert_default().mounts =
            reply.mounts.iter().flat_map(|planned| &planned.mounts).map(bind_mount).collect();
    }
    let updates = reply.updates.iter().map(|change| update(change, None)).collect();
    wire::CreateContainerResponse { adjust, updates, ..Default::default() }.write_to_bytes()
}

/// The response to the last part of a Synchronize.
pub fn synchronized(reply: &Reply) -> protobuf::Result<Vec<u8>> {
    let updates = reply.updates.iter().map(|change| update(change, None)).collect();
    wire::SynchronizeResponse { updates, ..Default::default() }.write_to_bytes()
}

/// The response to UpdateContainer or StopContainer, or the request of UpdateContainers.
pub fn updates(changes: &[Change], resized: Option<&str>) -> protobuf::Result<Vec<u8>> {
    let updates = changes.iter().map(|change| update(change, resized)).collect();
    wire::ContainerUpdates { updates, ..Default::default() }.write_to_bytes()
}

fn update(change: &Change, resized: Option<&str>) -> wire::ContainerUpdate {
    let mut update = wire::ContainerUpdate::new();
    update.container_id = change.id.to_string();
    update.linux.mut_or_insert_default().resources = resources(change);
    // Updating a neighbour fails if it is just exiting. That must not fail the runtime's whole request.
    update.ignore_failure = Some(&*change.id) != resized;
    update
}

fn resources(change: &Change) -> MessageField<wire::LinuxResources> {
    let cpus = change.cpus.clone().unwrap_or_default().to_string().into_bytes();
    let mems = change.mems.clone().unwrap_or_default().to_string().into_bytes();
    let mut cpu = wire::LinuxCPU { cpus, mems, ..Default::default() };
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
    if !adjustment.change.is_empty() {
        converted.linux.mut_or_insert_default().resources = resources(&adjustment.change);
    }
    if let Some(Environment { exclusive, nodes, shared }) = &adjustment.environment {
        converted.env = vec![variable(CPUS_VARIABLE, exclusive), variable(NODES_VARIABLE, nodes)];
        converted.env.extend(shared.as_ref().map(|shared| variable(SHARED_CPUS_VARIABLE, shared)));
    }
    converted.annotations = notes::annotations(adjustment);
    converted
}

fn bind_mount(mount: &Mount) -> wire::Mount {
    wire::Mount {
        destination: mount.destination.clone().into(),
        kind: "bind".into(),
        source: mount.source.clone().into(),
        options: mount.options.iter().map(|option| option.clone().into()).collect(),
        ..Default::default()
    }
}

fn variable(name: &str, value: &impl ToString) -> wire::KeyValue {
    wire::KeyValue { key: name.into(), value: value.to_string().into_bytes(), ..Default::default() }
}
