//! Finds a container's devices in what the runtime says of it: device nodes, environment variables and mounts.

use super::convert::{string, variable};
use super::wire;
use crate::engine::model::Device;

/// A container with more device nodes is privileged: it has all of the host's, and they say nothing.
const MAX_DEVICES: usize = 64;
/// With its `volume-mounts` strategy, NVIDIA's plugin mounts `/dev/null` here under each GPU's id.
const NVIDIA_MOUNTS: &str = "/var/run/nvidia-container-devices";

pub fn of(container: &wire::Container) -> Vec<Device> {
    // GPUs come first, so that the limit never cuts them off.
    let devices = nvidia_gpus(container).into_iter().chain(sriov_functions(container)).chain(device_nodes(container));
    devices.take(MAX_DEVICES).collect()
}

fn device_nodes(container: &wire::Container) -> Vec<Device> {
    let nodes = &container.linux.devices;
    if nodes.len() > MAX_DEVICES || nodes.iter().any(|node| node.path == b"/dev/loop-control") {
        return Vec::new();
    }
    let device = |node: &wire::LinuxDevice| {
        let (major, minor) = (node.major, node.minor);
        match string(&node.path).strip_prefix("/dev/vfio/").and_then(|group| group.parse().ok()) {
            Some(group) => Device::IommuGroup(group),
            None if node.kind == b"b" => Device::Block { major, minor },
            None => Device::Char { major, minor },
        }
    };
    nodes.iter().map(device).collect()
}

/// An SR-IOV function that is used as a network interface has no device node, only a variable.
fn sriov_functions(container: &wire::Container) -> Vec<Device> {
    let mut functions = Vec::new();
    for entry in container.env.iter().filter(|entry| entry.starts_with(b"PCIDEVICE_")) {
        let entry = string(entry);
        let addresses = entry.split_once('=').map_or("", |(_, addresses)| addresses).split(',');
        functions
            .extend(addresses.filter(|address| is_pci_address(address)).map(|address| Device::Pci(address.into())));
    }
    functions
}

/// NVIDIA's toolkit adds the device nodes only after NRI. Like the toolkit, this prefers mounts to the variable.
fn nvidia_gpus(container: &wire::Container) -> Vec<Device> {
    let mounted: Vec<String> = container.mounts.iter().filter_map(mounted_gpu).take(MAX_DEVICES).collect();
    let list = variable(container, "NVIDIA_VISIBLE_DEVICES").unwrap_or_default();
    let ids: Vec<&str> = if mounted.is_empty() {
        // An id can be a CDI name, such as `nvidia.com/gpu=0`.
        list.split(',').map(|id| id.rsplit('=').next().unwrap_or(id).trim()).take(MAX_DEVICES).collect()
    } else {
        mounted.iter().map(String::as_str).collect()
    };
    // These name no particular GPU. Every CUDA image sets `all`, also where it is given none.
    if ids.iter().any(|id| matches!(*id, "all" | "none" | "void" | NVIDIA_MOUNTS)) {
        return Vec::new();
    }
    ids.into_iter().filter(|id| !id.is_empty()).map(|id| Device::Nvidia(id.into())).collect()
}

fn mounted_gpu(mount: &wire::Mount) -> Option<String> {
    let destination = string(&mount.destination);
    let name = destination.strip_prefix(NVIDIA_MOUNTS)?.strip_prefix('/')?;
    // An IMEX channel is no GPU.
    if mount.source != b"/dev/null" || name.starts_with("imex/") {
        return None;
    }
    // A CDI name is spelt `cdi/VENDOR/CLASS/ID`.
    let id = if name.starts_with("cdi/") { name.splitn(4, '/').nth(3)? } else { name };
    Some(id.to_owned())
}

/// Such as `0000:3b:02.1`.
fn is_pci_address(address: &str) -> bool {
    const PATTERN: &str = "0000:00:00.0";
    let matches = |(found, expected): (char, char)| match expected {
        '0' => found.is_ascii_hexdigit(),
        separator => found == separator,
    };
    address.len() == PATTERN.len() && address.chars().zip(PATTERN.chars()).all(matches)
}
