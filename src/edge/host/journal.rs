//! What corepin has changed on the host. It is saved before the change is made, so that a crash loses no original.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::util::files;

pub const INTERRUPTS: &str = "interrupts.json";
pub const IRQBALANCE: &str = "irqbalance.json";
pub const WORKQUEUES: &str = "workqueues.json";
pub const WAKE_LATENCY: &str = "wake-latency.json";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 16 << 20;

/// The journals in the state directory. Each is there only while something has yet to be given back.
pub fn present(state_dir: &Path) -> Vec<&'static str> {
    let all = [INTERRUPTS, IRQBALANCE, WORKQUEUES, WAKE_LATENCY];
    all.into_iter().filter(|name| state_dir.join(name).exists()).collect()
}

/// After `unpin-all`: waits for at most `timeout` until the host is as corepin found it.
pub fn await_given_back(state_dir: &Path, timeout: Duration) -> Result<()> {
    let deadline = Instant::now() + timeout;
    loop {
        let left = present(state_dir);
        if left.is_empty() {
            return Ok(());
        }
        if Instant::now() >= deadline {
            let (left, dir) = (left.join(" and "), state_dir.display());
            bail!("the host's settings that are recorded in {left} in {dir} have not been given back");
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// One of the kernel's settings, which corepin changes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Changed<V> {
    pub original: V,
    /// The value before and after the latest write. Any other was set by someone else, and is the new original.
    pub ours: [V; 2],
}

impl<V: Clone + PartialEq> Changed<V> {
    /// The entry for the next write. `wanted` turns the original into the value that the setting should have.
    pub fn plan(known: Option<&Self>, current: V, wanted: impl FnOnce(&V) -> V) -> Self {
        let known = known.filter(|known| known.ours.contains(&current));
        let original = known.map_or(&current, |known| &known.original).clone();
        let target = wanted(&original);
        Self { original, ours: [current, target] }
    }

    /// `None` if the setting has that value already.
    pub fn to_write(&self) -> Option<&V> {
        let [current, target] = &self.ours;
        (current != target).then_some(target)
    }

    /// Whether the setting is as it was once this has been written.
    pub fn ends_as_original(&self) -> bool {
        self.ours[1] == self.original
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Saved<T> {
    version: u32,
    /// A reboot has undone everything.
    boot_id: String,
    #[serde(flatten)]
    entries: T,
}

/// A file in the state directory. It does not exist while the entries are `T::default()`.
pub struct Journal<T> {
    path: PathBuf,
    boot_id: String,
    entries: T,
}

/// Opens journals.
pub struct Journals {
    state_dir: PathBuf,
    proc_root: PathBuf,
    /// A message for each journal that could not be used.
    pub set_aside: Vec<String>,
}

impl Journals {
    pub fn new(state_dir: &Path, proc_root: &Path) -> Self {
        Self { state_dir: state_dir.to_owned(), proc_root: proc_root.to_owned(), set_aside: Vec::new() }
    }

    pub fn open<T: Default + DeserializeOwned>(&mut self, name: &str) -> Journal<T> {
        let path = self.state_dir.join(name);
        let boot_id = files::read_value(&self.proc_root.join("sys/kernel/random/boot_id")).unwrap_or_default();
        let entries = Self::read(&path, &boot_id).unwrap_or_else(|why| {
            let aside = path.with_extension("json.aside");
            let fate = match fs::rename(&path, &aside) {
                Ok(()) => format!("is now {}", aside.display()),
                Err(error) => format!("cannot be set aside either ({error})"),
            };
            self.set_aside.push(format!(
                "{} cannot be used ({why}) and {fate}; what it recorded stays changed until you restore it or reboot",
                path.display()
            ));
            T::default()
        });
        Journal { path, boot_id, entries }
    }

    fn read<T: Default + DeserializeOwned>(path: &Path, boot_id: &str) -> io::Result<T> {
        let bytes = match files::read(path, MAX_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
            bytes => bytes?,
        };
        // In two passes, because serde cannot read numbers as keys through `flatten`.
        let header: Saved<()> = serde_json::from_slice(&bytes)?;
        if header.boot_id != boot_id {
            return Ok(T::default());
        }
        if header.version != VERSION {
            return Err(io::Error::other(format!("version {} is not known to this release", header.version)));
        }
        Ok(serde_json::from_slice(&bytes)?)
    }
}

impl<T: Default + PartialEq + Serialize> Journal<T> {
    pub fn entries(&self) -> &T {
        &self.entries
    }

    pub fn save(&mut self, entries: T) -> Result<()> {
        let outcome = if entries == T::default() {
            if self.path.exists() { fs::remove_file(&self.path) } else { Ok(()) }
        } else if entries != self.entries || !self.path.exists() {
            let saved = Saved { version: VERSION, boot_id: self.boot_id.clone(), entries: &entries };
            serde_json::to_vec(&saved).map_err(io::Error::from).and_then(|bytes| files::replace(&self.path, &bytes))
        } else {
            Ok(())
        };
        outcome.map_err(|error| {
            anyhow!(
                "cannot save {}: {error}; corepin changes nothing that it could not undo, so make the state directory \
                 writable",
                self.path.display()
            )
        })?;
        self.entries = entries;
        Ok(())
    }

    /// The file was deleted. If the state directory went with it, this waits until that is back.
    pub fn is_lost(&self) -> bool {
        self.entries != T::default() && !self.path.exists() && self.path.parent().is_some_and(Path::exists)
    }
}
