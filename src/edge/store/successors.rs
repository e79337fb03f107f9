//! How a corepin that waits for the locks shows itself: by a locked file beside the NRI socket.
//!
//! Its pod's probes read that file, since the admin socket still belongs to the corepin that it waits for.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::lock::Lock;
use crate::util::{files, text};

const PREFIX: &str = "corepin-waiting-";
const READY: &str = "ready";

/// The file goes when this does.
pub struct Successor(Lock);

impl Successor {
    pub fn new(nri_socket: &Path, name: &str) -> Self {
        Self(Lock::on_file(path(nri_socket, name)))
    }

    /// `Err` is why it could not take over yet.
    pub fn show(&mut self, readiness: &Result<(), String>) {
        self.0.take();
        let words = readiness.as_ref().map_or_else(String::as_str, |()| READY);
        if files::read_value(self.0.path()).ok().as_deref() != Some(words) {
            let _ = fs::write(self.0.path(), words);
        }
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0.path());
    }
}

fn path(nri_socket: &Path, name: &str) -> PathBuf {
    nri_socket.with_file_name(format!("{PREFIX}{name}"))
}

fn is_locked(file: &Path) -> bool {
    File::open(file).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn all_files(nri_socket: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(nri_socket.with_file_name(".")).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
    ours.map(|entry| entry.path()).collect()
}

/// What the corepin of this name has shown, if it waits.
pub fn readiness_of(nri_socket: &Path, name: &str) -> Option<Result<(), String>> {
    let file = Some(path(nri_socket, name)).filter(|file| is_locked(file))?;
    let words = files::read_value(&file).ok()?;
    Some(if words == READY { Ok(()) } else { Err(text::bounded(&words, 1000)) })
}

pub fn anyone_waits(nri_socket: &Path) -> bool {
    all_files(nri_socket).iter().any(|file| is_locked(file))
}

/// Deletes the files of those that were killed while they waited.
pub fn remove_dead(nri_socket: &Path) {
    for file in all_files(nri_socket).iter().filter(|file| !is_locked(file)) {
        let _ = fs::remove_file(file);
    }
}
