//! Deletes corepin's files from a node that it leaves.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::lock::{Lock, Outcome};
use crate::util::text;

/// Deletes the lock files, and `names` in the state directory. That directory is a setting and could hold other things
/// too, so they stay, and their names are returned.
pub fn purge(state_dir: &Path, names: &[&str], nri_socket: &Path) -> Result<Vec<String>> {
    let (mut state_lock, mut socket_lock) = (Lock::on_state_dir(state_dir), Lock::beside_socket(nri_socket));
    for lock in [&mut state_lock, &mut socket_lock] {
        ensure!(lock.take() != Outcome::HeldByAnother, "a corepin is running on this node; stop it first");
    }
    let mut others = Vec::new();
    for entry in fs::read_dir(state_dir).with_context(|| format!("cannot read {}", state_dir.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        // A damaged file is set aside under its name with this added.
        let original = name.split_once(".aside").map_or(&*name, |(original, _)| original);
        // A write that was cut short leaves its temporary file.
        if names.contains(&original) || names.contains(&&*name.replace(".tmp", ".json")) {
            remove(&entry.path())?;
        } else {
            others.push(text::name(&name));
        }
    }
    // It stays if it is not empty, or if it is a pod's mount.
    let _ = fs::remove_dir(state_dir);
    super::successors::remove_dead(nri_socket);
    if socket_lock.path().exists() {
        remove(socket_lock.path())?;
    }
    others.sort();
    Ok(others)
}

fn remove(path: &Path) -> Result<()> {
    let removed = if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.with_context(|| format!("cannot delete {}", path.display()))
}
