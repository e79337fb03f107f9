//! Which NUMA nodes a container's devices hang on. A few small reads, so it fits in a reply.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Sysfs, number, text};
use crate::engine::Devices;
use crate::engine::model::{Device, Locality, MAX_CPUS};

const NVIDIA_MAJOR: i64 = 195;

pub struct DeviceFiles {
    sysfs_root: PathBuf,
    proc_root: PathBuf,
}

impl DeviceFiles {
    pub fn new(sysfs: &Sysfs, proc_root: &Path) -> Self {
        Self { sysfs_root: sysfs.root.clone(), proc_root: proc_root.to_owned() }
    }
}

impl Devices for DeviceFiles {
    fn locate(&self, devices: &[Device]) -> Locality {
        let mut locality = Locality::default();
        for dir in devices.iter().flat_map(|device| hardware(&self.sysfs_root, &self.proc_root, device)) {
            // The nearest ancestor that knows a node is the PCI function or its bridge.
            let real = fs::canonicalize(dir).unwrap_or_default();
            if real.ancestors().any(|dir| dir.ends_with("devices/virtual")) {
                continue;
            }
            let file = real.ancestors().map(|dir| dir.join("numa_node")).find(|file| file.is_file());
            match file.and_then(|file| number(&file)).filter(|node| *node < MAX_CPUS as u64) {
                Some(node) => locality.nodes.insert(node as usize),
                None => locality.unknown = true,
            }
        }
        locality
    }
}

/// The sysfs folders of the hardware behind a device; none for a mere control node.
fn hardware(root: &Path, proc_root: &Path, device: &Device) -> Vec<PathBuf> {
    let pci = |address: &str| root.join("bus/pci/devices").join(address);
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    match device {
        Device::Pci(address) => vec![pci(address)],
        Device::IommuGroup(group) => {
            let members = entries(root.join(format!("kernel/iommu_groups/{group}/devices")));
            members.map(|member| member.path()).collect()
        }
        // NVIDIA's driver registers nothing in sysfs, but lists each GPU's minor by PCI address.
        Device::Char { major: NVIDIA_MAJOR, minor } => {
            let has_minor = |gpu: &fs::DirEntry| {
                let info = text(&gpu.path().join("information")).unwrap_or_default();
                let listed = info.lines().find_map(|line| line.strip_prefix("Device Minor:"));
                listed.is_some_and(|listed| listed.trim().parse() == Ok(*minor))
            };
            let gpus = entries(proc_root.join("driver/nvidia/gpus")).filter(has_minor);
            gpus.map(|gpu| pci(&gpu.file_name().to_string_lossy())).collect()
        }
        Device::Char { major, minor } => {
            // Drivers without a sysfs entry are control nodes, such as nvidia-uvm.
            Some(root.join(format!("dev/char/{major}:{minor}"))).filter(|dir| dir.exists()).into_iter().collect()
        }
        Device::Block { major, minor } => vec![root.join(format!("dev/block/{major}:{minor}"))],
    }
}
