//! `corepin uninstall`: undoes on one node what corepin did, and deletes its files.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;

use super::unpin_all::for_unpinning;
use crate::daemon::{self, Goal, OnStandby, Options};
use crate::edge::cgroup::CgroupFs;
use crate::edge::host::journal;
use crate::edge::store;
use crate::engine::Cgroups;
use crate::engine::model::SavedFences;
use crate::util::text;

/// What corepin keeps in the state directory. The backups of `corepin migrate` are the operator's, and stay.
const OWN_FILES: [&str; 9] = [
    "state.json",
    "history.json",
    "admin.sock",
    "pod-resources",
    "migration.lock",
    journal::INTERRUPTS,
    journal::IRQBALANCE,
    journal::WORKQUEUES,
    journal::WAKE_LATENCY,
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Unpin nothing, and only delete corepin's files, as on a node that has no containers
    #[arg(long)]
    files_only: bool,
    /// Wait for SIGTERM afterwards, as corepin's pod does
    #[arg(long, hide = true)]
    then_wait: bool,
}

pub fn run(args: Args) -> Result<()> {
    if args.files_only {
        delete_files(&args.options)?;
        if args.then_wait {
            // An exit would kill the preStop hook, and kubelet would report that as a failure.
            let stop = Signal::SIGTERM | Signal::SIGINT;
            stop.thread_block()?;
            stop.wait()?;
        }
        return Ok(());
    }
    match daemon::run(for_unpinning(args.options), Goal::UnpinAll) {
        // The pins are kubelet's, and stay.
        Err(error) if error.is::<OnStandby>() => {}
        outcome => drop(outcome?),
    }
    // The daemon's threads put back files that are deleted. They end only with the program.
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0("corepin").args(std::env::args_os().skip(1)).arg("--files-only");
    Err(command.exec()).context("cannot execute corepin again; run corepin uninstall --files-only")
}

fn delete_files(options: &Options) -> Result<()> {
    let paths = &options.paths;
    let dir = &paths.state.state_dir;
    if let Err(why) = journal::await_given_back(dir, Duration::ZERO) {
        bail!("{why}; run corepin uninstall without --files-only, or delete that record to leave them until a reboot");
    }
    let mut cgroups = CgroupFs::new(&paths.cgroup_root).with_fences(&paths.nri.socket, &paths.proc.proc_root);
    if let Some(cgroup) = cgroups.standing_fences().first() {
        bail!("/{} is still fenced; run corepin uninstall without --files-only", text::name(cgroup.as_str()));
    }
    let others = store::purge::purge(dir, &OWN_FILES, &paths.nri.socket)?;
    cgroups.save_fences(&SavedFences::new())?;
    if let Ok(plugin_dir) = options.plugin_dir() {
        options.remove_boot_plugin(&plugin_dir)?;
    }
    if !others.is_empty() {
        crate::cli::note(&format!("These stay in {}: {}", dir.display(), others.join(", ")));
    }
    crate::cli::print("corepin has left this node.\n")
}

/// What a pod does once its node is clean, until it is deleted.
pub fn idle() -> ! {
    loop {
        std::thread::park();
    }
}
