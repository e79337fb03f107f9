//! NVIDIA's GPUs. The driver registers nothing in sysfs, but describes each GPU under `/proc`.

use std::fs;
use std::path::Path;

use super::text;

pub struct Gpu {
    pub pci_address: String,
    uuid: Option<String>,
    minor: Option<i64>,
}

/// In the order of their PCI addresses.
pub struct Gpus(Vec<Gpu>);

impl Gpus {
    pub fn read(proc_root: &Path) -> Self {
        let mut gpus = Vec::new();
        for entry in fs::read_dir(proc_root.join("driver/nvidia/gpus")).into_iter().flatten().flatten() {
            let information = text(&entry.path().join("information")).unwrap_or_default();
            let field = |name: &str| information.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            // The driver lists a GPU that it was told to leave alone, but gives it no index.
            if field("GPU Excluded:") == Some("Yes") {
                continue;
            }
            gpus.push(Gpu {
                pci_address: entry.file_name().to_string_lossy().into_owned(),
                uuid: field("GPU UUID:").map(str::to_owned),
                minor: field("Device Minor:").and_then(|minor| minor.parse().ok()),
            });
        }
        gpus.sort_by(|a, b| a.pci_address.cmp(&b.pci_address));
        Self(gpus)
    }

    pub fn with_minor(&self, minor: i64) -> Option<&Gpu> {
        self.0.iter().find(|gpu| gpu.minor == Some(minor))
    }

    /// By UUID or by index. A MIG instance is not found, as only NVIDIA's library knows its GPU.
    pub fn with_id(&self, id: &str) -> Option<&Gpu> {
        match index(id) {
            Some(index) => self.0.get(index),
            None => self.0.iter().find(|gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.eq_ignore_ascii_case(id))),
        }
    }
}

/// An index is `nvidia-smi`'s, which is not the device's minor number.
pub fn index(id: &str) -> Option<usize> {
    id.parse().ok()
}
