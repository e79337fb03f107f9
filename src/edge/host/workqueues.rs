//! Steers the kernel's unbound workqueues away from exclusive CPUs, and gives them back.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::journal::{self, Changed, Journal, Journals};
use super::mask;
use crate::engine::model::CpuSet;
use crate::engine::outputs::quiet::Steer;
use crate::util::worker::Job;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Entries {
    cpumask: Option<Changed<CpuSet>>,
}

pub struct Workqueues {
    file: PathBuf,
    journal: Journal<Entries>,
}

pub fn mask_file(sysfs: &Path) -> PathBuf {
    sysfs.join("devices/virtual/workqueue/cpumask")
}

/// Where unbound workqueues may run.
pub fn cpus(sysfs: &Path) -> io::Result<CpuSet> {
    mask::read(&mask_file(sysfs))
}

impl Workqueues {
    pub fn new(sysfs: &Path, journals: &mut Journals) -> Self {
        Self { file: mask_file(sysfs), journal: journals.open(journal::WORKQUEUES) }
    }

    /// `cpumask` leaves out isolated partitions, so writing it back would keep their CPUs out for good. From Linux
    /// 6.8 another file shows what was written.
    fn read_requested(&self) -> io::Result<CpuSet> {
        mask::read(&self.file.with_file_name("cpumask_requested")).or_else(|_| mask::read(&self.file))
    }

    fn failure(&self, error: io::Error) -> anyhow::Error {
        anyhow!("cannot steer workqueues: {}: {error}; run corepin as root with /sys writable", self.file.display())
    }
}

impl Job<Steer> for Workqueues {
    fn run(&mut self, steer: &Steer) -> Result<()> {
        let known = self.journal.entries().cpumask.as_ref();
        if known.is_none() && steer.avoid.is_empty() {
            return self.journal.save(Entries::default());
        }
        let current = self.read_requested().map_err(|error| self.failure(error))?;
        let change = Changed::plan(known, current, |original| steer.cpus_for(original));
        // Giving back needs no new entry, and must work on a full disk.
        if !change.ends_as_original() {
            self.journal.save(Entries { cpumask: Some(change.clone()) })?;
        }
        if let Some(cpus) = change.to_write() {
            mask::write(&self.file, cpus).map_err(|error| self.failure(error))?;
        }
        if change.ends_as_original() {
            self.journal.save(Entries::default())?;
        }
        Ok(())
    }

    fn needs_rerun(&self) -> bool {
        self.journal.is_lost()
    }
}
