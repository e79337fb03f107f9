//! Steers movable interrupts away from exclusive CPUs, and gives them back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::irqbalance::Irqbalance;
use super::journal::{self, Changed, Journal, Journals};
use super::mask;
use crate::engine::model::CpuSet;
use crate::engine::outputs::quiet::Steer;
use crate::util::worker::Job;
use crate::util::{files, text};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Entries {
    moved: BTreeMap<u32, Changed<CpuSet>>,
    /// The affinity that a new interrupt starts with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    default: Option<Changed<CpuSet>>,
}

pub struct Steering {
    proc_root: PathBuf,
    journal: Journal<Entries>,
    irqbalance: Irqbalance,
    is_steering: bool,
    /// Per-CPU and kernel-managed interrupts.
    immovable: BTreeSet<u32>,
    /// Tests put the kernel's errors here.
    write_affinity: fn(&Path, &CpuSet) -> io::Result<()>,
}

pub fn affinity_file(proc_root: &Path, irq: u32) -> PathBuf {
    proc_root.join(format!("irq/{irq}/smp_affinity_list"))
}

pub fn default_file(proc_root: &Path) -> PathBuf {
    proc_root.join("irq/default_smp_affinity")
}

/// Where an interrupt that appears later may run.
pub fn read_default(proc_root: &Path) -> io::Result<CpuSet> {
    mask::read(&default_file(proc_root))
}

/// Where each interrupt may run.
pub fn read_affinities(proc_root: &Path) -> io::Result<BTreeMap<u32, CpuSet>> {
    let mut affinities = BTreeMap::new();
    for entry in fs::read_dir(proc_root.join("irq"))?.flatten() {
        if let Ok(irq) = entry.file_name().to_string_lossy().parse()
            && let Ok(list) = files::read_value(&affinity_file(proc_root, irq))
            && let Ok(cpus) = list.parse()
        {
            affinities.insert(irq, cpus);
        }
    }
    Ok(affinities)
}

impl Steering {
    pub fn new(proc_root: &Path, journals: &mut Journals) -> Self {
        Self {
            proc_root: proc_root.to_owned(),
            journal: journals.open(journal::INTERRUPTS),
            irqbalance: Irqbalance::new(proc_root, journals),
            is_steering: false,
            immovable: BTreeSet::new(),
            write_affinity: |file, cpus| fs::write(file, cpus.to_string()),
        }
    }

    fn plan(&mut self, steer: &Steer) -> io::Result<Entries> {
        let affinities = read_affinities(&self.proc_root)?;
        // The number of an interrupt that is gone may be given to a movable one.
        self.immovable.retain(|irq| affinities.contains_key(irq));
        let known = self.journal.entries();
        let wanted = |original: &CpuSet| steer.cpus_for(original);
        let default = match read_default(&self.proc_root) {
            Ok(current) => Some(Changed::plan(known.default.as_ref(), current, wanted)),
            // A kernel without SMP has none.
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let mut moved = BTreeMap::new();
        for (irq, current) in affinities.into_iter().filter(|(irq, _)| !self.immovable.contains(irq)) {
            let entry = known.moved.get(&irq).cloned().or_else(|| inherited(known.default.as_ref()?, &current, steer));
            moved.insert(irq, Changed::plan(entry.as_ref(), current, wanted));
        }
        Ok(Entries { moved, default })
    }

    fn apply(&mut self, steer: &Steer) -> Result<()> {
        if steer.avoid.is_empty() && *self.journal.entries() == Entries::default() {
            return self.journal.save(Entries::default());
        }
        let mut entries = self.plan(steer).map_err(|error| {
            anyhow!("cannot steer interrupts: {}: {error}; check --proc-root", self.proc_root.join("irq").display())
        })?;
        // Giving back needs no new entry, and must work on a full disk.
        let mut changes = entries.moved.values().chain(&entries.default);
        if changes.any(|change| change.to_write().is_some() && !change.ends_as_original()) {
            self.journal.save(entries.clone())?;
        }

        let mut failures = Vec::new();
        // The default goes first, so that no interrupt starts with the old one while the others are moved.
        if let Some(change) = &entries.default {
            let file = default_file(&self.proc_root);
            match change.to_write().map_or(Ok(()), |cpus| mask::write(&file, cpus)) {
                Ok(()) if change.ends_as_original() => entries.default = None,
                Ok(()) => {}
                Err(error) => failures.push((file, error)),
            }
        }
        entries.moved.retain(|irq, change| {
            // Without an entry, it would later be taken for an interrupt that got its affinity from that default.
            let looks_inherited =
                entries.default.as_ref().is_some_and(|default| inherited(default, &change.original, steer).is_some());
            let file = affinity_file(&self.proc_root, *irq);
            match change.to_write().map_or(Ok(()), |cpus| (self.write_affinity)(&file, cpus)) {
                Ok(()) => !change.ends_as_original() || looks_inherited,
                // Its device has just been removed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => false,
                Err(error) if is_immovable(&file, &error) => {
                    self.immovable.insert(*irq);
                    false
                }
                // Its own CPUs have gone offline, and then the kernel would have moved it too.
                Err(_) if change.ends_as_original() && !change.original.intersects(&steer.online) => false,
                Err(error) => {
                    failures.push((file, error));
                    true
                }
            }
        });
        self.journal.save(entries)?;

        let Some((file, error)) = failures.first() else { return Ok(()) };
        let remedy = match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::ENOSPC) => "the other CPUs have no free interrupt vectors, so pin fewer CPUs",
            Some(Errno::EROFS | Errno::EACCES) => "run corepin as root with /proc/irq writable",
            _ => "corepin keeps trying",
        };
        let count = text::count(failures.len(), "interrupt");
        Err(anyhow!("cannot steer {count}: {}: {error}; {remedy}", file.display()))
    }
}

impl Job<Steer> for Steering {
    fn run(&mut self, steer: &Steer) -> Result<()> {
        self.is_steering = !steer.avoid.is_empty();
        // The ban goes first, so that irqbalance moves nothing back.
        let outcomes = [self.irqbalance.ban(&steer.avoid), self.apply(steer)];
        let errors: Vec<String> = outcomes.into_iter().filter_map(|outcome| Some(outcome.err()?.to_string())).collect();
        if errors.is_empty() { Ok(()) } else { Err(anyhow!(errors.join("; "))) }
    }

    fn needs_rerun(&self) -> bool {
        self.journal.is_lost() || (self.is_steering && self.irqbalance.needs_attention())
    }
}

/// If `affinity` is what an interrupt starts with under the steered default, an entry that leads back to what it would
/// have started with otherwise. The kernel narrows the default to the NUMA node of the device, if that has one.
fn inherited(default: &Changed<CpuSet>, affinity: &CpuSet, steer: &Steer) -> Option<Changed<CpuSet>> {
    let within = |node: &CpuSet| Changed {
        original: &default.original & node,
        ours: default.ours.each_ref().map(|mask| mask & node),
    };
    let mut entries = [default.clone()].into_iter().chain(steer.nodes.iter().map(within));
    entries.find(|entry| entry.ours.contains(affinity)).filter(|entry| entry.original != *affinity)
}

/// The kernel refuses to move a per-CPU or managed interrupt with EPERM, or in older releases EIO, and may
/// make its file read-only. Other errors are temporary: ENOSPC (no free vector), EBUSY (a move is under way).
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
        let avoid = |cpus: &str| steering(root).apply(&avoiding(cpus)).unwrap();

        avoid("2-3");
        assert_eq!(affinities(), ["0-1,4-7", "0-1", "5", "4"]);
        avoid("3");
        assert_eq!(affinities(), ["0-2,4-7", "2", "5", "2,4"]);
        fs::write(file(3), "7").unwrap();
        avoid("");
        assert_eq!(affinities(), ["0-7", "2", "5", "7"]);
        assert!(!are_steered(root));
    }

    #[test]
    fn an_interrupt_that_appears_on_a_numa_node_gets_that_node_back() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        let appear = |irq, cpus: &str| {
            fs::create_dir_all(affinity_file(root, irq).parent().unwrap()).unwrap();
            fs::write(affinity_file(root, irq), cpus).unwrap();
        };
        appear(1, "0-1");
        fs::write(default_file(root), "ff").unwrap();
        steering(root).apply(&avoiding("2-3")).unwrap();
        appear(2, "0-1");
        appear(3, "4-7");
        steering(root).apply(&avoiding("")).unwrap();
        assert_eq!([1, 2, 3].map(|irq| fs::read_to_string(affinity_file(root, irq)).unwrap()), ["0-1", "0-3", "4-7"]);
    }

    /// One interrupt, 24, that may use CPUs 0-7.
    fn one_interrupt(root: &Path) -> (Steering, PathBuf) {
        let file = affinity_file(root, 24);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, "0-7").unwrap();
        (steering(root), file)
    }

    fn fail<const ERRNO: i32>(_: &Path, _: &CpuSet) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(ERRNO))
    }

    fn avoiding(cpus: &str) -> Steer {
        Steer { avoid: set(cpus), fallback: set("0-1"), online: set("0-7"), nodes: vec![set("0-3"), set("4-7")] }
    }

    fn steering(root: &Path) -> Steering {
        Steering::new(root, &mut Journals::new(root, root))
    }

    fn are_steered(root: &Path) -> bool {
        !journal::present(root).is_empty()
    }

    #[test]
    fn a_failed_move_is_a_trouble_until_a_retry_succeeds() {
        for failing in [fail::<ENOSPC>, fail::<EBUSY>, fail::<EROFS>, fail::<EACCES>] {
            let dir = tempfile::tempdir().unwrap();
            let (mut steering, file) = one_interrupt(dir.path());
            let working = steering.write_affinity;
            for (avoid, expected) in [("2-3", "0-1,4-7"), ("", "0-7")] {
                steering.write_affinity = failing;
                assert!(steering.apply(&avoiding(avoid)).unwrap_err().to_string().contains("irq/24/smp_affinity_list"));
                steering.write_affinity = working;
                steering.apply(&avoiding(avoid)).unwrap();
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
            steering.apply(&avoiding("2-3")).unwrap();
            assert!(!are_steered(dir.path()));
        }
    }
}
