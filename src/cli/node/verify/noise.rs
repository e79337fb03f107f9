//! Everything on the node that can take time from an exclusive CPU, and the remedy for each kind.

use std::fs;
use std::path::Path;

use serde::Serialize;

use crate::cli::node::processes::{self, Process};
use crate::edge::host::{interrupts, workqueues};
use crate::engine::model::CpuSet;
use crate::engine::report::Report;
use crate::util::{files, text};

/// The names are public, as values in `verify -o json`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    Processes,
    Borrowers,
    Interrupts,
    ManagedInterrupts,
    NewInterrupts,
    Workqueues,
    KernelThreads,
    PerCpuThreads,
    TimerTick,
}

impl Kind {
    pub fn title(self) -> &'static str {
        match self {
            Self::Processes => "Other processes",
            Self::Borrowers => "Containers that borrow idle CPUs",
            Self::Interrupts => "Interrupts",
            Self::ManagedInterrupts => "Interrupts that only the kernel moves",
            Self::NewInterrupts => "Interrupts that appear later",
            Self::Workqueues => "Unbound workqueues",
            Self::KernelThreads => "Unbound kernel threads",
            Self::PerCpuThreads => "Per-CPU kernel threads",
            Self::TimerTick => "The scheduler's tick",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Processes => {
                "fences keep most of them off, and corepin status says if there are none; partitions: root keeps all off"
            }
            Self::Borrowers => "this is no fault; to end the loan, annotate the owner with lend.corepin.nri: none",
            Self::Interrupts => "set interrupts: steer; if that is set, corepin status says why they stay",
            Self::ManagedInterrupts => {
                "boot with isolcpus=managed_irq,CPUS or give the device fewer queues; a disk's queue interrupts a CPU \
                 only after I/O from the CPUs that it serves"
            }
            Self::NewInterrupts => "set interrupts: steer",
            Self::Workqueues => "set workqueues: steer",
            Self::KernelThreads => "set partitions: isolated, or boot with isolcpus=CPUS",
            Self::PerCpuThreads => {
                "they cannot be moved, and run only when their CPU has work for them; boot with rcu_nocbs=CPUS to take \
                 RCU's work away"
            }
            Self::TimerTick => "boot with nohz_full=CPUS, and run one thread on each CPU",
        }
    }
}

pub struct Source {
    pub kind: Kind,
    /// `None` where the kind says it all.
    pub name: Option<String>,
    /// Where it may run.
    pub cpus: CpuSet,
}

#[derive(Default)]
pub struct Sources {
    pub found: Vec<Source>,
    /// What could not be looked at, and why.
    pub unknown: Vec<String>,
}

impl Sources {
    /// `others` are the processes that belong to no container.
    pub fn find(report: &Report, others: &[Process], proc_root: &Path, sysfs: &Path) -> Self {
        let mut sources = Self::default();
        for process in others {
            sources.add(Kind::Processes, Some(process.name.clone()), process.allowed.clone());
        }
        for container in &report.containers {
            sources.add(Kind::Borrowers, Some(container.subject.to_string()), container.borrowed.clone());
        }
        sources.add_interrupts(proc_root);
        sources.add_kernel_threads(proc_root);
        match workqueues::cpus(sysfs) {
            Ok(cpus) => sources.add(Kind::Workqueues, None, cpus),
            Err(error) => {
                sources.unknown.push(format!("workqueues: {}: {error}", workqueues::mask_file(sysfs).display()))
            }
        }
        // The file is missing, empty or "(null)" where every CPU has a tick.
        let tickless = files::read_value(&sysfs.join("devices/system/cpu/nohz_full")).unwrap_or_default();
        sources.add(Kind::TimerTick, None, &report.pools.machine - &tickless.parse().unwrap_or_default());
        sources
    }

    fn add(&mut self, kind: Kind, name: Option<String>, cpus: CpuSet) {
        self.found.push(Source { kind, name, cpus });
    }

    fn add_interrupts(&mut self, proc_root: &Path) {
        let read =
            interrupts::read_affinities(proc_root).and_then(|all| Ok((all, interrupts::read_default(proc_root)?)));
        let (affinities, default) = match read {
            Ok(read) => read,
            Err(error) => {
                return self.unknown.push(format!("interrupts: {}: {error}", proc_root.join("irq").display()));
            }
        };
        self.add(Kind::NewInterrupts, None, default);
        for (irq, cpus) in affinities {
            let file = interrupts::affinity_file(proc_root, irq);
            let Some(handlers) = file.parent().and_then(handlers) else { continue };
            let name = Some(format!("{irq} ({handlers})"));
            if fs::metadata(&file).is_ok_and(|metadata| metadata.permissions().readonly()) {
                // Its mask has all the CPUs that its queue serves, and the kernel has chosen among them.
                let chosen = files::read_value(&file.with_file_name("effective_affinity_list")).unwrap_or_default();
                let chosen = chosen.parse().ok().and_then(CpuSet::non_empty);
                self.add(Kind::ManagedInterrupts, name, chosen.unwrap_or(cpus));
            } else {
                self.add(Kind::Interrupts, name, cpus);
            }
        }
    }

    fn add_kernel_threads(&mut self, proc_root: &Path) {
        let threads = processes::kernel_threads(proc_root);
        if threads.is_empty() {
            self.unknown.push("kernel threads: none is visible; run this in the host's PID namespace".into());
        }
        for thread in threads {
            // These go where their interrupt or their workqueue goes. An idle one can still have an older mask.
            let follows = thread.name.starts_with("irq/") || (thread.is_workqueue_worker() && !thread.is_per_cpu());
            if !follows {
                let kind = if thread.is_per_cpu() { Kind::PerCpuThreads } else { Kind::KernelThreads };
                self.add(kind, Some(thread.name), thread.allowed);
            }
        }
    }
}

/// An interrupt's folder has a subfolder for each handler. `None` for an interrupt that no driver uses.
fn handlers(dir: &Path) -> Option<String> {
    let folders = fs::read_dir(dir).ok()?.flatten().filter(|entry| entry.path().is_dir());
    let mut names: Vec<String> = folders.map(|entry| text::name(&entry.file_name().to_string_lossy())).collect();
    names.sort();
    (!names.is_empty()).then(|| names.join(" "))
}
