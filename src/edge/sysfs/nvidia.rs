//! NVIDIA's GPUs. The driver registers nothing in sysfs, but describes each GPU under `/proc`.

use std::fs;
use std::path::{Path, PathBuf};

use super::text;
use crate::util::background::Background;

/// The driver's files. Reading one can take seconds while a GPU wakes up, and for ever when it has failed.
pub struct Driver {
    dir: PathBuf,
    /// Started when the first container with a GPU comes.
    reader: Option<Background<Gpus>>,
    last: Gpus,
}

impl Driver {
    pub fn new(proc_root: &Path) -> Self {
        Self { dir: proc_root.join("driver/nvidia/gpus"), reader: None, last: Gpus::default() }
    }

    /// As they are now or, if the driver is slow to say, as they were last.
    pub fn gpus(&mut self) -> Gpus {
        if self.reader.is_none() {
            let dir = self.dir.clone();
            self.reader = Background::spawn("nvidia", move || Gpus::read(&dir)).ok();
        }
        if let Some(gpus) = self.reader.as_mut().and_then(Background::read) {
            self.last = gpus;
        }
        self.last.clone()
    }

    /// Listing the directory does not involve the GPUs.
    pub fn pci_addresses(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }
}

#[derive(Clone)]
pub struct Gpu {
    pub pci_address: String,
    uuid: Option<String>,
    minor: Option<i64>,
}

/// In the order of their PCI addresses.
#[derive(Clone, Default)]
pub struct Gpus(Vec<Gpu>);

impl Gpus {
    fn read(dir: &Path) -> Self {
        let mut gpus = Vec::new();
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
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
