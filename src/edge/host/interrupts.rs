//! The edge that steers movable interrupts away from exclusive CPUs, and gives them back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::engine::model::CpuSet;
use crate::util::files;

const JOURNAL: &str = "interrupts.json";

#[derive(Clone, Debug, PartialEq)]
pub struct Goal {
    /// Empty gives everything back.
    pub avoid: CpuSet,
    /// For an interrupt that has no other CPU.
    pub refuge: CpuSet,
}

/// Written before any interrupt is moved, so that a crash loses no original.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Journal {
    version: u32,
    boot_id: String,
    moved: BTreeMap<u32, Moved>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Moved {
    original: CpuSet,
    /// The affinity before and after the latest move. Any other was set by someone else.
    ours: [CpuSet; 2],
}

pub struct Steering {
    proc_root: PathBuf,
    path: PathBuf,
    journal: Journal,
    /// Per-CPU and kernel-managed interrupts.
    immovable: BTreeSet<u32>,
}

/// Whether an earlier run left interrupts that have to be given back.
pub fn are_steered(state_dir: &Path) -> bool {
    state_dir.join(JOURNAL).exists()
}

impl Steering {
    pub fn new(proc_root: &Path, state_dir: &Path) -> Self {
        let path = state_dir.join(JOURNAL);
        let boot_id =
            fs::read_to_string(proc_root.join("sys/kernel/random/boot_id")).unwrap_or_default().trim().to_owned();
        let stored = files::read(&path, 16 << 20).ok().and_then(|bytes| serde_json::from_slice::<Journal>(&bytes).ok());
        let journal = stored.filter(|journal| journal.boot_id == boot_id).unwrap_or(Journal {
            version: 1,
            boot_id,
            moved: BTreeMap::new(),
        });
        Self { proc_root: proc_root.to_owned(), path, journal, immovable: BTreeSet::new() }
    }

    pub fn apply(&mut self, goal: &Goal) -> Result<(), String> {
        let dir = self.proc_root.join("irq");
        let file = |irq: u32| dir.join(format!("{irq}/smp_affinity_list"));
        let entries =
            fs::read_dir(&dir).map_err(|error| format!("cannot steer interrupts: {}: {error}", dir.display()))?;
        let mut journal = Journal { moved: BTreeMap::new(), ..self.journal.clone() };
        let mut moves = Vec::new();
        for irq in entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            let Some(current) = fs::read_to_string(file(irq)).ok().and_then(|list| list.parse::<CpuSet>().ok()) else {
                continue;
            };
            let known = self.journal.moved.get(&irq).filter(|moved| moved.ours.contains(&current));
            let original = known.map_or(&current, |moved| &moved.original).clone();
            let target = (&original - &goal.avoid).non_empty().unwrap_or_else(|| goal.refuge.clone());
            if target != current && !original.is_empty() && !self.immovable.contains(&irq) {
                journal.moved.insert(irq, Moved { original, ours: [current, target.clone()] });
                moves.push((irq, target));
            } else if let Some(moved) = known.filter(|_| current != original) {
                journal.moved.insert(irq, moved.clone());
            }
        }
        // Giving back needs no new entry, and must work on a full disk.
        if !goal.avoid.is_empty() {
            self.record(journal.clone())?;
        }
        let mut trouble = None;
        for (irq, target) in moves {
            match fs::write(file(irq), target.to_string()) {
                Ok(()) if target != journal.moved[&irq].original => continue,
                Ok(()) => {}
                Err(error) if error.kind() == std::io::ErrorKind::ReadOnlyFilesystem => {
                    trouble = Some(format!("cannot steer interrupts: {}: {error}", dir.display()))
                }
                Err(_) if journal.moved[&irq].ours[0] == journal.moved[&irq].original => self.immovable.extend([irq]),
                Err(_) => continue,
            }
            journal.moved.remove(&irq);
        }
        self.record(journal).and(trouble.map_or(Ok(()), Err))
    }

    fn record(&mut self, journal: Journal) -> Result<(), String> {
        if journal.moved.is_empty() {
            let _ = fs::remove_file(&self.path);
        } else if journal != self.journal {
            let bytes = serde_json::to_vec(&journal).unwrap_or_default();
            files::replace(&self.path, &bytes)
                .map_err(|error| format!("interrupts are left alone: cannot save {}: {error}", self.path.display()))?;
        }
        self.journal = journal;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    #[test]
    fn interrupts_leave_and_come_back_after_a_crash_unless_someone_else_moved_them() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        let file = |irq: usize| root.join(format!("irq/{irq}/smp_affinity_list"));
        for (irq, list) in ["0-7", "2", "5", "2-4"].iter().enumerate() {
            fs::create_dir_all(file(irq).parent().unwrap()).unwrap();
            fs::write(file(irq), list).unwrap();
        }
        let affinities = || [0, 1, 2, 3].map(|irq| fs::read_to_string(file(irq)).unwrap());
        let avoid =
            |cpus: &str| Steering::new(root, root).apply(&Goal { avoid: set(cpus), refuge: set("0-1") }).unwrap();

        avoid("2-3");
        assert_eq!(affinities(), ["0-1,4-7", "0-1", "5", "4"]);
        avoid("3");
        assert_eq!(affinities(), ["0-2,4-7", "2", "5", "2,4"]);
        fs::write(file(3), "7").unwrap();
        avoid("");
        assert_eq!(affinities(), ["0-7", "2", "5", "7"]);
        assert!(!are_steered(root));
    }
}
