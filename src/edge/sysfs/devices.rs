//! Which NUMA nodes a container's devices are attached to. It is read while the runtime waits.

use std::cell::{LazyCell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::nvidia::{self, Driver, Gpus};
use super::{Sysfs, nodes, number, text};
use crate::engine::Devices;
use crate::engine::model::{Device, DeviceKind, Locality, MAX_CPUS, NodeSet};

const NVIDIA_MAJOR: i64 = 195;
/// From here on NVIDIA's minor numbers are control nodes, such as `nvidiactl`.
const NVIDIA_CONTROL_MINOR: i64 = 254;
const DRM_MAJOR: i64 = 226;
const INFINIBAND_MAJOR: i64 = 231;

pub struct DeviceFiles {
    sysfs_root: PathBuf,
    nvidia: RefCell<Driver>,
    /// By their PCI class. Looking at every device takes too long for a reply, so it is done once.
    accelerator_nodes: NodeSet,
}

impl DeviceFiles {
    pub fn new(sysfs: &Sysfs, proc_root: &Path) -> Self {
        let functions = fs::read_dir(sysfs.root.join("bus/pci/devices")).into_iter().flatten().flatten();
        let accelerators = functions.map(|entry| entry.path()).filter(|function| is_accelerator(function));
        Self {
            sysfs_root: sysfs.root.clone(),
            nvidia: RefCell::new(Driver::new(proc_root)),
            accelerator_nodes: accelerators.filter_map(|function| Some(attachment(&function)?.1)).collect(),
        }
    }

    /// The sysfs folders of the hardware behind a device; none for a mere control node. `None` if it is not found.
    fn hardware(&self, device: &Device, gpus: &LazyCell<Gpus, impl FnOnce() -> Gpus>) -> Option<Vec<PathBuf>> {
        let root = &self.sysfs_root;
        let pci = |address: &str| vec![root.join("bus/pci/devices").join(address)];
        Some(match device {
            Device::Pci(address) => pci(address),
            Device::IommuGroup(group) => {
                let members = fs::read_dir(root.join(format!("kernel/iommu_groups/{group}/devices"))).ok()?;
                members.flatten().map(|member| member.path()).collect()
            }
            Device::Nvidia(id) => pci(&gpus.with_id(id)?.pci_address),
            Device::Char { major: NVIDIA_MAJOR, minor: NVIDIA_CONTROL_MINOR.. } => Vec::new(),
            Device::Char { major: NVIDIA_MAJOR, minor } => pci(&gpus.with_minor(*minor)?.pci_address),
            Device::Char { major, minor } => {
                // Drivers without a sysfs entry are control nodes, such as nvidia-uvm.
                let dir = root.join(format!("dev/char/{major}:{minor}"));
                if dir.exists() { vec![dir] } else { Vec::new() }
            }
            Device::Block { major, minor } => vec![root.join(format!("dev/block/{major}:{minor}"))],
        })
    }
}

impl Devices for DeviceFiles {
    fn locate(&self, devices: &[Device]) -> Locality {
        let gpus = LazyCell::new(|| self.nvidia.borrow_mut().gpus());
        // By PCI function, because one GPU or NIC has several device nodes and must count once.
        let mut found = BTreeMap::new();
        let mut unknown = false;
        for device in devices {
            let dirs = self.hardware(device, &gpus);
            unknown |= dirs.is_none();
            for dir in dirs.unwrap_or_default() {
                let real = fs::canonicalize(dir).unwrap_or_default();
                if real.ancestors().any(|dir| dir.ends_with("devices/virtual")) {
                    continue;
                }
                match attachment(&real) {
                    Some((function, node)) => drop(found.insert(function.to_owned(), (kind(device, function), node))),
                    None => unknown = true,
                }
            }
        }
        let by_index = devices.iter().any(|device| matches!(device, Device::Nvidia(id) if nvidia::index(id).is_some()));
        Locality { unknown, by_index, ..Locality::of(found.into_values()) }
    }

    fn accelerator_nodes(&self) -> Option<NodeSet> {
        let node = |address: String| Some(attachment(&self.sysfs_root.join("bus/pci/devices").join(address))?.1);
        let of_nvidia: NodeSet = self.nvidia.borrow().pci_addresses().into_iter().filter_map(node).collect();
        Some(&self.accelerator_nodes | &of_nvidia)
    }

    fn hugepage_bytes(&self, node: usize) -> Option<BTreeMap<u64, u64>> {
        nodes::hugepages(&self.sysfs_root.join(format!("devices/system/node/node{node}")))
    }
}

/// The nearest ancestor that names a node, which is the PCI function or its bridge, and that node.
fn attachment(device_dir: &Path) -> Option<(&Path, usize)> {
    let function = device_dir.ancestors().find(|dir| dir.join("numa_node").is_file())?;
    let node = number(&function.join("numa_node")).filter(|node| *node < MAX_CPUS as u64)?;
    Some((function, node as usize))
}

fn is_accelerator(function: &Path) -> bool {
    const NVIDIA: &str = "0x10de";
    const AMD: &str = "0x1002";
    match text(&function.join("class")).unwrap_or_default().get(..6) {
        // Every server has a VGA controller, for its console.
        Some("0x0300") => matches!(text(&function.join("vendor")).as_deref(), Some(NVIDIA | AMD)),
        Some(class) => class.starts_with("0x03") || class.starts_with("0x12"),
        None => false,
    }
}

fn kind(device: &Device, function: &Path) -> DeviceKind {
    // A PCI class begins with 02 for a network controller, 03 for a display and 12 for an accelerator.
    let class = text(&function.join("class")).unwrap_or_default();
    match (class.get(..4), device) {
        (Some("0x03" | "0x12"), _) => DeviceKind::Gpu,
        (Some("0x02"), _) => DeviceKind::Network,
        (_, Device::Nvidia(_) | Device::Char { major: NVIDIA_MAJOR | DRM_MAJOR, .. }) => DeviceKind::Gpu,
        (_, Device::Char { major: INFINIBAND_MAJOR, .. }) => DeviceKind::Network,
        _ => DeviceKind::Other,
    }
}
