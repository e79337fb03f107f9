//! Keeps CPUs out of idle states that take too long to leave, and lifts that limit again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::journal::{self, Changed, Journal, Journals};
use crate::engine::outputs::quiet::WakeLatencies;
use crate::util::worker::Job;
use crate::util::{files, text};

/// Microseconds, or `None` for no limit.
type Limit = Option<u32>;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Entries {
    cpus: BTreeMap<usize, Changed<Limit>>,
}

pub struct WakeLatency {
    sysfs: PathBuf,
    journal: Journal<Entries>,
}

pub fn limit_file(sysfs: &Path, cpu: usize) -> PathBuf {
    sysfs.join(format!("devices/system/cpu/cpu{cpu}/power/pm_qos_resume_latency_us"))
}

/// The kernel spells "no limit" as 0, and a limit of zero as n/a.
pub fn read(sysfs: &Path, cpu: usize) -> io::Result<Limit> {
    match files::read_value(&limit_file(sysfs, cpu))?.as_str() {
        "0" => Ok(None),
        "n/a" => Ok(Some(0)),
        micros => micros.parse().map(Some).map_err(io::Error::other),
    }
}

fn write(sysfs: &Path, cpu: usize, limit: Limit) -> io::Result<()> {
    let text = match limit {
        None => "0".to_owned(),
        Some(0) => "n/a".to_owned(),
        Some(micros) => micros.to_string(),
    };
    fs::write(limit_file(sysfs, cpu), text)
}

impl WakeLatency {
    pub fn new(sysfs: &Path, journals: &mut Journals) -> Self {
        Self { sysfs: sysfs.to_owned(), journal: journals.open(journal::WAKE_LATENCY) }
    }
}

impl Job<WakeLatencies> for WakeLatency {
    fn run(&mut self, wanted: &WakeLatencies) -> Result<()> {
        let known = &self.journal.entries().cpus;
        let mut planned = BTreeMap::new();
        let mut kept = BTreeMap::new();
        let mut failures = Vec::new();
        for &cpu in known.keys().chain(wanted.keys()).collect::<BTreeSet<_>>() {
            // A stricter limit that the administrator has set stays.
            let stricter = |original: &Limit| original.iter().chain(wanted.get(&cpu)).min().copied();
            match read(&self.sysfs, cpu) {
                Ok(current) => drop(planned.insert(cpu, Changed::plan(known.get(&cpu), current, stricter))),
                // The CPU has been removed, and its limit with it.
                Err(error) if error.kind() == io::ErrorKind::NotFound && !wanted.contains_key(&cpu) => {}
                Err(error) => {
                    kept.extend(known.get(&cpu).map(|change| (cpu, change.clone())));
                    failures.push((cpu, error));
                }
            }
        }
        kept.extend(planned.clone());
        // Giving back needs no new entry, and must work on a full disk.
        if planned.values().any(|change| change.to_write().is_some() && !change.ends_as_original()) {
            self.journal.save(Entries { cpus: kept.clone() })?;
        }
        for (cpu, change) in planned {
            match change.to_write().map_or(Ok(()), |limit| write(&self.sysfs, cpu, *limit)) {
                Ok(()) if change.ends_as_original() => drop(kept.remove(&cpu)),
                Ok(()) => {}
                Err(error) => failures.push((cpu, error)),
            }
        }
        self.journal.save(Entries { cpus: kept })?;

        let Some((cpu, error)) = failures.first() else { return Ok(()) };
        let remedy = match error.kind() {
            io::ErrorKind::NotFound => "it needs a kernel with CONFIG_PM",
            _ => "run corepin as root with /sys writable",
        };
        let (count, file) = (text::count(failures.len(), "CPU"), limit_file(&self.sysfs, *cpu));
        Err(anyhow!("cannot set the wake latency of {count}: {}: {error}; {remedy}", file.display()))
    }

    fn needs_rerun(&self) -> bool {
        self.journal.is_lost()
    }
}
