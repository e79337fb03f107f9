//! The changes to kubelet's files. Each is whole or not made at all, and making it again does no harm.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::plan::{FileEdit, Plan};
use crate::edge::kubelet::checkpoints;

pub fn back_up(file: &Path, plan: &Plan) -> Result<()> {
    let backup = plan.backup_of(file);
    let dir = backup.parent().unwrap_or(&plan.backup_dir);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot create {}", dir.display()))?;
    copy(file, &backup)
}

pub fn apply(edit: &FileEdit, plan: &Plan) -> Result<()> {
    let name = edit.path.display();
    let new_text = edit.new_text.as_ref().with_context(|| format!("{name} has to be edited by hand"))?;
    let (current, metadata) = read(&edit.path)?;
    if current == new_text.as_bytes() {
        return Ok(());
    }
    ensure!(current == read(&plan.backup_of(&edit.path))?.0, "somebody has changed {name} since its backup");
    write(&edit.path, new_text.as_bytes(), &metadata)
}

pub fn remove_state(file: &Path, plan: &Plan) -> Result<()> {
    if checkpoints::is_static(file) != Some(true) {
        return Ok(());
    }
    // kubelet may have written it between the backup and its stop.
    back_up(file, plan)?;
    fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))
}

fn read(file: &Path) -> Result<(Vec<u8>, Metadata)> {
    let read = fs::read(file).and_then(|bytes| Ok((bytes, file.metadata()?)));
    read.with_context(|| format!("cannot read {}", file.display()))
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let (bytes, metadata) = read(from)?;
    write(to, &bytes, &metadata)
}

/// Whole or not at all, with the owner and mode of `like`. A link stays a link.
fn write(file: &Path, bytes: &[u8], like: &Metadata) -> Result<()> {
    let target = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let temporary = target.with_added_extension("corepin-tmp");
    let replace = || {
        let mut new = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        new.write_all(bytes)?;
        std::os::unix::fs::fchown(&new, Some(like.uid()), Some(like.gid()))?;
        new.set_permissions(like.permissions())?;
        new.sync_all()?;
        fs::rename(&temporary, &target)?;
        File::open(target.parent().unwrap_or(&target))?.sync_all()
    };
    let outcome = replace();
    let _ = fs::remove_file(&temporary);
    outcome.with_context(|| format!("cannot write {}", file.display()))
}
