//! The commands that run on a node, and so need Linux.

mod affinity;
mod doctor;
mod migrate;
mod other_users;
mod pre_stop;
mod probe;
mod processes;
mod report;
mod top;
mod uninstall;
mod unpin_all;
mod verify;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;

use super::{explain, status};
use crate::daemon::{self, Goal};
use crate::edge::admin::AdminError;
use crate::edge::nri;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Parser)]
pub enum Command {
    /// Run the plugin
    #[command(after_help = "Example:\n  corepin run --config /etc/corepin/config.yaml --log-format json")]
    Run(daemon::Options),
    /// Show who has which CPU
    #[command(after_help = "Examples:\n  corepin status --watch\n  corepin status -o json | jq .pools")]
    Status(status::Args),
    /// Show why a pod's containers have their CPUs
    #[command(after_help = "Example:\n  corepin explain shop/db-0")]
    Explain(explain::Args),
    /// Show who uses its CPUs, and who waits for more
    Top(top::Args),
    /// Check that the kernel agrees with the ledger
    #[command(after_help = "Example:\n  corepin verify || echo mismatch")]
    Verify(verify::Args),
    /// Check whether this node can run corepin
    #[command(after_help = "Example:\n  sudo corepin doctor --config config.yaml")]
    Doctor(doctor::Args),
    /// Move this node from kubelet's static policy to corepin, without a drain
    #[command(after_help = "Examples:
  sudo corepin migrate            Check the node, and print the steps
  sudo corepin migrate --apply    Carry them out, or go on after an interruption")]
    Migrate(migrate::Args),
    /// Check the running corepin, as kubelet's probes do
    #[command(after_help = "Example:\n  corepin probe ready")]
    Probe(probe::Args),
    /// Give every container all CPUs and its quota back, before uninstalling
    #[command(after_help = "A running corepin does this itself, and then pins nothing until it is restarted.
Without one, this command registers with the runtime, unpins and exits.")]
    UnpinAll(daemon::Options),
    /// Undo everything that corepin did on this node, and delete its files
    #[command(after_help = "Stop corepin first. For a whole cluster there is kubectl corepin uninstall.")]
    Uninstall(uninstall::Args),
    /// Leave the node if corepin is being uninstalled, as its pod's preStop hook does
    #[command(hide = true)]
    PreStop(pre_stop::Args),
    /// Hold back pinned containers until corepin is up, as this program does when the runtime starts it at boot
    #[command(hide = true)]
    BootPlugin,
    /// Do nothing, in the pod of a node that has been cleaned
    #[command(hide = true)]
    Idle,
}

/// The command, if the runtime has started this program as a pre-installed plugin. It passes no arguments.
pub fn started_by_runtime(arguments: usize) -> Option<Command> {
    if daemon::is_boot_plugin() {
        Some(Command::BootPlugin)
    } else if nri::launched_by_runtime() && arguments == 0 {
        Some(Command::parse_from(["corepin", "run"]))
    } else {
        None
    }
}

pub fn is_unreachable(error: &anyhow::Error) -> bool {
    error.downcast_ref::<AdminError>().is_some_and(|error| !matches!(error, AdminError::Refused(_)))
}

/// Returns false for a finding that has already been printed.
pub fn run(command: Command) -> Result<bool> {
    match command {
        Command::Status(args) => {
            return status::show(&args, WATCH_INTERVAL, || report::fetch_with_cgroups(&args.state));
        }
        Command::Verify(args) => return verify::run(&args),
        Command::Doctor(args) => return doctor::run(&args),
        Command::Migrate(args) => return migrate::run(&args),
        Command::Top(args) => top::run(&args)?,
        Command::Run(options) => drop(daemon::run(options, Goal::Serve)?),
        Command::Probe(args) => probe::run(&args)?,
        Command::Explain(args) => explain::show(report::fetch_with_cgroups(&args.state)?, &args.pod, &args.output)?,
        Command::UnpinAll(options) => unpin_all::run(options)?,
        Command::Uninstall(args) => uninstall::run(args)?,
        Command::PreStop(args) => pre_stop::run(&args)?,
        Command::BootPlugin => daemon::run_boot_plugin()?,
        Command::Idle => uninstall::idle(),
    }
    Ok(true)
}
