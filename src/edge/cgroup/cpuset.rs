//! Writing `cpuset.cpus` or `cpuset.mems` of a container that may have child cgroups, as with Docker in Docker.
//!
//! On cgroup v1 a child's set must lie within its parent's at every moment, or the write fails. So the
//! children are moved too. On v2 the kernel confines them by itself.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::file::{read_list, write};
use crate::engine::CgroupError;
use crate::engine::model::{IdKind, IdSet};

/// Under systemd, crun puts the processes in a child of the container's scope, and limits both. A workload can make
/// a child of that name too, but beside others or beside its own processes.
pub fn crun_leaf(container: &Path) -> Option<PathBuf> {
    if container.extension()? != "scope" {
        return None;
    }
    let leaf = container.join("container");
    let has_processes = || fs::read(container.join("cgroup.procs")).is_ok_and(|listed| !listed.is_empty());
    (leaf.is_dir() && subdirectories(container).len() == 1 && !has_processes()).then_some(leaf)
}

/// One cgroup's set, now and afterwards.
struct Move<Of> {
    dir: PathBuf,
    old: IdSet<Of>,
    new: IdSet<Of>,
}

pub fn write_cpuset<Of: IdKind>(
    container: &Path,
    file: &str,
    set: &IdSet<Of>,
    unified: bool,
) -> Result<(), CgroupError> {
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
pub(super) fn plan<Of: IdKind>(
    container: &Path,
    file: &str,
    set: &IdSet<Of>,
    unified: bool,
) -> Result<Vec<(PathBuf, IdSet<Of>)>, CgroupError> {
    let crun_leaf = crun_leaf(container);
    let has_children = if unified {
        crun_leaf.as_ref().is_some_and(|leaf| leaf.join(file).exists())
    } else {
        !subdirectories(container).is_empty()
    };
    if !has_children {
        return Ok(vec![(container.to_owned(), set.clone())]);
    }

    // A parent comes before its children.
    let mut moves = Vec::new();
    let mut pending =
        vec![Move { dir: container.to_owned(), old: read_list(&container.join(file))?, new: set.clone() }];
    while let Some(parent) = pending.pop() {
        for dir in subdirectories(&parent.dir) {
            let is_crun_leaf = Some(&dir) == crun_leaf.as_ref();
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

fn new_set_of_child<Of: IdKind>(old: &IdSet<Of>, parent: &Move<Of>) -> IdSet<Of> {
    // Its owner has not set it up yet, and no process can be in it.
    if old.is_empty() {
        return IdSet::new();
    }
    // A narrower child keeps what it can. The kernel refuses to leave its processes with nothing.
    let kept = old & &parent.new;
    if *old == parent.old || kept.is_empty() { parent.new.clone() } else { kept }
}

pub(super) fn subdirectories(dir: &Path) -> Vec<PathBuf> {
    // A directory has two links, and one more for each subdirectory. That saves listing nearly every cgroup.
    if fs::metadata(dir).is_ok_and(|metadata| metadata.nlink() == 2) {
        return Vec::new();
    }
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}
