//! Whether the node has what quiet CPUs need.

use std::path::Path;

use nix::unistd::{AccessFlags, access};

use super::findings::{Findings, Level};
use crate::cli::node::processes;
use crate::edge::host::{interrupts, irqbalance, wake_latency, workqueues};
use crate::engine::model::Topology;
use crate::engine::model::policy::{Interrupts, Policy, Workqueues};
use crate::paths::Paths;

pub fn check(found: &mut Findings, paths: &Paths, policy: &Policy, topology: &Topology) {
    let (proc_root, sysfs) = (&paths.proc.proc_root, &paths.sys.sysfs);
    if policy.interrupts == Interrupts::Steer {
        check_writable(found, Level::Warn, "interrupts", &interrupts::default_file(proc_root));
    }
    check_irqbalance(found, proc_root, policy);
    if policy.workqueues == Workqueues::Steer {
        check_writable(found, Level::Warn, "workqueues", &workqueues::mask_file(sysfs));
    }
    // Only pods of trusted namespaces can ask for it, and they may never do so.
    if let Some(cpu) = topology.online.first().filter(|_| !policy.trusted_namespaces.is_empty()) {
        check_writable(found, Level::Note, "idle states", &wake_latency::limit_file(sysfs, cpu));
    }
}

fn check_writable(found: &mut Findings, level: Level, check: &'static str, file: &Path) {
    match access(file, AccessFlags::W_OK) {
        Ok(()) => found.ok(check, format!("{} can be written", file.display())),
        Err(error) => found.add(
            level,
            check,
            format!("{} cannot be written: {}", file.display(), error.desc()),
            "run as root or in a privileged pod, on a kernel that has this file",
        ),
    }
}

fn check_irqbalance(found: &mut Findings, proc_root: &Path, policy: &Policy) {
    let hosts = irqbalance::find(proc_root);
    if hosts.is_none() && processes::list(proc_root).iter().all(|process| process.name != "irqbalance") {
        return;
    }
    if policy.interrupts == Interrupts::Leave {
        let message = "irqbalance is running and may use exclusive CPUs";
        return found.add(Level::Note, "interrupts", message, "set interrupts: steer, if that matters");
    }
    let Some(pid) = hosts else {
        let message = "irqbalance is running and undoes corepin's steering, unless it lacks the right to: corepin talks \
                       only to one that runs as root in the host's PID namespace";
        return found.add(Level::Warn, "interrupts", message, "run it there, or stop it");
    };
    match irqbalance::current_ban(proc_root, pid) {
        Ok(_) => found.ok("interrupts", format!("irqbalance (process {pid}) can be told which CPUs to avoid")),
        Err(error) => {
            let (message, remedy) = irqbalance::failure(pid, &error);
            found.add(Level::Warn, "interrupts", message, remedy);
        }
    }
}
