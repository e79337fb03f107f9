//! How far a migration has come. It is saved before each step, and exists only while the migration is unfinished.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::containers::Container;
use super::plan::{Plan, Step};
use crate::util::files;

const FILE: &str = "migration.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// The step that was begun last.
    pub step: Step,
    /// Why the steps are being undone, if they are.
    pub going_back: Option<String>,
    pub plan: Plan,
    /// As they were before the first step.
    pub containers: Vec<Container>,
}

/// Keeps a second run out for as long as the file is open.
pub fn lock(state_dir: &Path) -> Result<File> {
    let path = state_dir.join("migration.lock");
    let file = File::create(&path).with_context(|| {
        format!("cannot create {}; run this as root on a node where corepin is installed", path.display())
    })?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another corepin migrate is at work on this node; wait until it ends"),
        locked => locked.with_context(|| format!("cannot lock {}", path.display()))?,
    }
    Ok(file)
}

impl Progress {
    pub fn new(plan: Plan, containers: Vec<Container>) -> Self {
        Self { step: Step::BackUp, going_back: None, plan, containers }
    }

    pub fn load(state_dir: &Path) -> Result<Option<Self>> {
        let path = state_dir.join(FILE);
        let bytes = match files::read(&path, 64 << 20) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {}; run this as root", path.display()))?,
        };
        serde_json::from_slice(&bytes).with_context(|| {
            format!(
                "{} is damaged; delete it and run this again, or put back kubelet's files from kubelet-backup-* beside it",
                path.display()
            )
        })
    }

    pub fn save(&self, state_dir: &Path) -> Result<()> {
        let path = state_dir.join(FILE);
        files::replace(&path, &serde_json::to_vec(self)?).with_context(|| format!("cannot save {}", path.display()))
    }

    /// The backup stays.
    pub fn finish(&self, state_dir: &Path) -> Result<()> {
        let path = state_dir.join(FILE);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    /// For a run that has changed nothing, and whose backup may be incomplete.
    pub fn discard(&self, state_dir: &Path) -> Result<()> {
        let _ = fs::remove_dir_all(&self.plan.backup_dir);
        self.finish(state_dir)
    }
}
