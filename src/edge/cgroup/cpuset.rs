//! Writing `cpuset.cpus` or `cpuset.mems` of a container that may have child cgroups, as with Docker in Docker.
//!
//! On cgroup v1 a child's set must lie within its parent's at every moment, or the write fails. So the
//! children are moved too. On v2 the kernel confines them by itself.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::CRUN_LEAF;
use super::file::{read_list, write};
use crate::engine::CgroupError;
use crate::engine::model::CpuSet;

/// One cgroup's set, now and afterwards.
struct Move {
    dir: PathBuf,
    old: CpuSet,
    new: CpuSet,
}

pub fn write_cpuset(container: &Path, file: &str, set: &CpuSet, unified: bool) -> Result<(), CgroupError> {
    for (dir, set) in plan(container, file, set, unified)? {
        match write(&dir.join(file), &set.to_string()) {
            // A child that has just been removed must not pass for the container's exit.
            Err(CgroupError::Missing) if dir != container => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// The writes in order: first every cgroup grows, from the top down, and then shrinks, from the leaves up.
pub(super) fn plan(
    container: &Path,
    file: &str,
    set: &CpuSet,
    unified: bool,
) -> Result<Vec<(PathBuf, CpuSet)>, CgroupError> {
    let crun_leaf = container.join(CRUN_LEAF);
    let has_children = if unified { crun_leaf.join(file).exists() } else { !subdirectories(container).is_empty() };
    if !has_children {
        return Ok(vec![(container.to_owned(), set.clone())]);
    }

    // A parent comes before its children.
    let mut moves = Vec::new();
    let mut pending =
        vec![Move { dir: container.to_owned(), old: read_list(&container.join(file))?, new: set.clone() }];
    while let Some(parent) = pending.pop() {
        for dir in subdirectories(&parent.dir) {
            let is_crun_leaf = dir == crun_leaf;
            if unified && !is_crun_leaf {
                continue;
            }
            let old = match read_list(&dir.join(file)) {
                Err(CgroupError::Missing) => continue,
                outcome => outcome?,
            };
            // crun's leaf is the container itself, whatever it holds now.
            let new = if is_crun_leaf { set.clone() } else { new_set_of_child(&old, &parent) };
            pending.push(Move { dir, old, new });
        }
        moves.push(parent);
    }

    let mut writes = Vec::new();
    for Move { dir, old, new } in &moves {
        if !new.is_subset(old) {
            writes.push((dir.clone(), old | new));
        }
    }
    for Move { dir, old, new } in moves.into_iter().rev() {
        if !old.is_subset(&new) {
            writes.push((dir, new));
        }
    }
    Ok(writes)
}

fn new_set_of_child(old: &CpuSet, parent: &Move) -> CpuSet {
    // Its owner has not set it up yet, and no process can be in it.
    if old.is_empty() {
        return CpuSet::new();
    }
    // A narrower child keeps what it can. The kernel refuses to leave its processes with nothing.
    let kept = old & &parent.new;
    if *old == parent.old || kept.is_empty() { parent.new.clone() } else { kept }
}

fn subdirectories(dir: &Path) -> Vec<PathBuf> {
    // A directory has two links, and one more for each subdirectory. That saves listing nearly every cgroup.
    if fs::metadata(dir).is_ok_and(|metadata| metadata.nlink() == 2) {
        return Vec::new();
    }
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}
