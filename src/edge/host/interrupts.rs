//! The edge that steers movable interrupts away from exclusive CPUs, and gives them back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::engine::model::CpuSet;
use crate::engine::quiet::InterruptTarget;
use crate::util::worker::Job;
use crate::util::{files, text};

const JOURNAL: &str = "interrupts.json";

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
    /// Tests put the kernel's errors here.
    write_affinity: fn(&Path, &CpuSet) -> io::Result<()>,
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
        let write_affinity = |file: &Path, cpus: &CpuSet| fs::write(file, cpus.to_string());
        Self { proc_root: proc_root.to_owned(), path, journal, immovable: BTreeSet::new(), write_affinity }
    }

    fn affinity_file(&self, irq: u32) -> PathBuf {
        self.proc_root.join(format!("irq/{irq}/smp_affinity_list"))
    }

    fn read_affinities(&self) -> Result<BTreeMap<u32, CpuSet>, String> {
        let dir = self.proc_root.join("irq");
        let entries = fs::read_dir(&dir)
            .map_err(|error| format!("cannot steer interrupts: {}: {error}; check --proc-root", dir.display()))?;
        let mut affinities = BTreeMap::new();
        for irq in entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            if let Ok(list) = files::read_value(&self.affinity_file(irq))
                && let Ok(cpus) = list.parse()
            {
                affinities.insert(irq, cpus);
            }
        }
        Ok(affinities)
    }

    fn apply(&mut self, goal: &InterruptTarget) -> Result<(), String> {
        let affinities = self.read_affinities()?;
        // The number of an interrupt that is gone may be given to a movable one.
        self.immovable.retain(|irq| affinities.contains_key(irq));
        let mut journal = Journal { moved: BTreeMap::new(), ..self.journal.clone() };
        let mut moves = Vec::new();
        for (irq, current) in affinities {
            let known = self.journal.moved.get(&irq).filter(|moved| moved.ours.contains(&current));
            let original = known.map_or(&current, |moved| &moved.original).clone();
            let target = (&original - &goal.avoid).non_empty().unwrap_or_else(|| goal.fallback.clone());
            if target != current && !original.is_empty() && !self.immovable.contains(&irq) {
                let gives_back = target == original;
                journal.moved.insert(irq, Moved { original, ours: [current, target.clone()] });
                moves.push((irq, target, gives_back));
            } else if let Some(moved) = known.filter(|_| current != original) {
                journal.moved.insert(irq, moved.clone());
            }
        }
        // Giving back needs no new entry, and must work on a full disk.
        if !goal.avoid.is_empty() {
            self.record(journal.clone())?;
        }

        let mut failures = Vec::new();
        for (irq, target, gives_back) in moves {
            let file = self.affinity_file(irq);
            let keeps_entry = match (self.write_affinity)(&file, &target) {
                Ok(()) => !gives_back,
                // Its device has just been removed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => false,
                Err(error) if is_immovable(&file, &error) => {
                    self.immovable.insert(irq);
                    false
                }
                Err(error) => {
                    failures.push((file, error));
                    true
                }
            };
            if !keeps_entry {
                journal.moved.remove(&irq);
            }
        }
        self.record(journal)?;

        let Some((file, error)) = failures.first() else { return Ok(()) };
        let remedy = match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::ENOSPC) => "the other CPUs have no free interrupt vectors, so pin fewer CPUs",
            Some(Errno::EROFS | Errno::EACCES) => "run corepin as root with /proc/irq writable",
            _ => "corepin keeps trying",
        };
        let count = text::count(failures.len(), "interrupt");
        Err(format!("cannot steer {count}: {}: {error}; {remedy}", file.display()))
    }

    fn record(&mut self, journal: Journal) -> Result<(), String> {
        if journal.moved.is_empty() {
            let _ = fs::remove_file(&self.path);
        } else if journal != self.journal || !self.path.exists() {
            let bytes = serde_json::to_vec(&journal).unwrap_or_default();
            files::replace(&self.path, &bytes)
                .map_err(|error| format!("interrupts are left alone: cannot save {}: {error}", self.path.display()))?;
        }
        self.journal = journal;
        Ok(())
    }
}

impl Job<InterruptTarget> for Steering {
    fn run(&mut self, goal: &InterruptTarget) -> Result<(), String> {
        self.apply(goal)
    }

    /// The journal was deleted. If the state directory went with it, this waits until that is back.
    fn needs_rerun(&self) -> bool {
        !self.journal.moved.is_empty() && !self.path.exists() && self.path.parent().is_some_and(Path::exists)
    }
}

/// The kernel refuses to move a per-CPU or managed interrupt with EPERM, or in older releases EIO, and may
/// make its file read-only. Other errors can pass: ENOSPC (no free vector), EBUSY (a move is under way).
fn is_immovable(file: &Path, error: &io::Error) -> bool {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EPERM | Errno::EIO) => true,
        Some(Errno::EACCES) => fs::metadata(file).is_ok_and(|metadata| metadata.permissions().readonly()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use nix::libc::{EACCES, EBUSY, EIO, ENOSPC, EPERM, EROFS};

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
        let avoid = |cpus: &str| {
            Steering::new(root, root).apply(&InterruptTarget { avoid: set(cpus), fallback: set("0-1") }).unwrap()
        };

        avoid("2-3");
        assert_eq!(affinities(), ["0-1,4-7", "0-1", "5", "4"]);
        avoid("3");
        assert_eq!(affinities(), ["0-2,4-7", "2", "5", "2,4"]);
        fs::write(file(3), "7").unwrap();
        avoid("");
        assert_eq!(affinities(), ["0-7", "2", "5", "7"]);
        assert!(!are_steered(root));
    }

    /// One interrupt, 24, that may use CPUs 0-7.
    fn one_interrupt(root: &Path) -> (Steering, PathBuf) {
        let steering = Steering::new(root, root);
        let file = steering.affinity_file(24);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, "0-7").unwrap();
        (steering, file)
    }

    fn fail<const ERRNO: i32>(_: &Path, _: &CpuSet) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(ERRNO))
    }

    fn avoiding(cpus: &str) -> InterruptTarget {
        InterruptTarget { avoid: set(cpus), fallback: set("0") }
    }

    #[test]
    fn a_failed_move_is_a_trouble_until_a_retry_succeeds() {
        for failing in [fail::<ENOSPC>, fail::<EBUSY>, fail::<EROFS>, fail::<EACCES>] {
            let dir = tempfile::tempdir().unwrap();
            let (mut steering, file) = one_interrupt(dir.path());
            let working = steering.write_affinity;
            for (avoid, expected) in [("2-3", "0-1,4-7"), ("", "0-7")] {
                steering.write_affinity = failing;
                assert!(steering.apply(&avoiding(avoid)).unwrap_err().contains("irq/24/smp_affinity_list"));
                steering.write_affinity = working;
                assert_eq!(steering.apply(&avoiding(avoid)), Ok(()));
                assert_eq!(fs::read_to_string(&file).unwrap(), expected);
            }
            assert!(!are_steered(dir.path()));
        }
    }

    #[test]
    fn an_interrupt_that_the_kernel_never_moves_is_no_trouble() {
        for (failing, mode) in [fail::<EPERM>, fail::<EIO>, fail::<EACCES>].into_iter().zip([0o644, 0o644, 0o444]) {
            let dir = tempfile::tempdir().unwrap();
            let (mut steering, file) = one_interrupt(dir.path());
            fs::set_permissions(file, fs::Permissions::from_mode(mode)).unwrap();
            steering.write_affinity = failing;
            assert_eq!(steering.apply(&avoiding("2-3")), Ok(()));
            assert!(!are_steered(dir.path()));
        }
    }
}
