//! `corepin uninstall`: undoes on one node what corepin did, and deletes its files.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::unpin_all::for_unpinning;
use crate::daemon::{self, Goal, OnStandby, Options};
use crate::edge::host::journal;
use crate::edge::store;
use crate::paths::Paths;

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
}

pub fn run(args: Args) -> Result<()> {
    if args.files_only {
        return delete_files(&args.options.paths);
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

fn delete_files(paths: &Paths) -> Result<()> {
    let dir = &paths.state.state_dir;
    if let Err(why) = journal::await_given_back(dir, Duration::ZERO) {
        bail!("{why}; run corepin uninstall without --files-only, or delete that record to leave them until a reboot");
    }
    let others = store::purge::purge(dir, &OWN_FILES, &paths.socket)?;
    if !others.is_empty() {
        super::note(&format!("These stay in {}: {}", dir.display(), others.join(", ")));
    }
    super::print("corepin has left this node.\n")
}

/// What a pod does once its node is clean, until it is deleted.
pub fn idle() -> ! {
    loop {
        std::thread::park();
    }
}
