//! The command line.

mod affinity;
mod chart_values;
mod config;
mod doctor;
mod explain;
mod fleet;
mod map;
mod migrate;
mod other_users;
mod pre_stop;
mod probe;
mod processes;
mod screen;
mod simulate;
mod status;
mod top;
mod topology;
mod uninstall;
mod unpin_all;
mod verify;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::daemon::{self, Goal};
use crate::edge::admin::{self, AdminError};
use crate::edge::nri;
use crate::engine::report::Report;
use crate::util::query::Question;
use crate::util::text;

/// A CPU manager for Kubernetes: exclusive, NUMA-aligned CPUs, changed in place.
#[derive(Parser)]
#[command(
    name = "corepin",
    version,
    max_term_width = 100,
    after_help = "Examples:
  corepin doctor                    Can this node run corepin?
  corepin simulate pods.yaml        Which CPUs would these pods get here?
  corepin status                    Who has which CPU?
  corepin explain shop/db-0         Why?

Exit codes: 0 success, 1 an error or a finding, 2 wrong usage, 3 corepin is not reachable."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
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
    /// Try pod manifests or a scenario on a machine, without a runtime
    #[command(after_help = "Examples:
  corepin simulate examples/walk-through.yaml
  corepin simulate --shape sockets=2,cores=8,threads=2 deployment.yaml
  corepin simulate --fail-on-refusal --device-nodes trainer=1 job.yaml
  kubectl get pods -o yaml | corepin simulate --sysfs capture/sys -")]
    Simulate(simulate::Args),
    /// Show the machine as corepin reads it
    #[command(after_help = "Example:\n  corepin topology --sysfs capture/sys -o json")]
    Topology(topology::Args),
    /// Check, describe or translate a configuration
    #[command(subcommand)]
    Config(config::Command),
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
    /// Act as the kubectl plugin, as this program does under the name kubectl-corepin
    #[command(disable_help_flag = true)]
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(corepin completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
struct Output {
    /// For people or for scripts
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

impl Output {
    /// Prints `value` as JSON, or what `draw` makes of it.
    fn show<T: serde::Serialize>(&self, value: &T, draw: impl FnOnce(&T) -> String) -> Result<()> {
        print(&match self.output {
            Format::Json => serde_json::to_string_pretty(value)? + "\n",
            Format::Text => draw(value),
        })
    }
}

/// A reader that has gone, as in `| head`, neither stops the command nor changes its exit code.
fn print(text: &str) -> Result<()> {
    match print_update(text) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// For `--watch`, which ends when its reader has gone. It strips colour for pipes and under `NO_COLOR`.
fn print_update(text: &str) -> io::Result<()> {
    let mut stdout = anstream::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

fn note(message: &str) {
    let _ = writeln!(io::stderr(), "{}", text::bounded(message, 2000));
}

fn fetch_report(state: &crate::paths::StateDir) -> Result<Report> {
    let mut report: Report = serde_json::from_str(&admin::ask(&state.state_dir, Question::Status)?)?;
    if !report.cgroup_root.exists() {
        // The daemon is in a pod, and this command on the node.
        report.cgroup_root = "/sys/fs/cgroup".into();
    }
    Ok(report)
}

fn parse_command() -> Command {
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    if Path::new(&program).ends_with(fleet::PROGRAM) {
        return Command::Kubectl { arguments: arguments.collect() };
    }
    if daemon::is_boot_plugin() {
        return Command::BootPlugin;
    }
    // A runtime launches a pre-installed plugin without arguments.
    let launched = nri::launched_by_runtime() && arguments.len() == 0;
    if launched { Cli::parse_from(["corepin", "run"]) } else { Cli::parse() }.command
}

pub fn main() -> ExitCode {
    match run(parse_command()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(&format!("error: {error:#}"));
            let unreachable =
                error.downcast_ref::<AdminError>().is_some_and(|error| !matches!(error, AdminError::Refused(_)));
            ExitCode::from(if unreachable { 3 } else { 1 })
        }
    }
}

/// Returns false for a finding that has already been printed.
fn run(command: Command) -> Result<bool> {
    match command {
        Command::Status(args) => return status::run(&args),
        Command::Verify(args) => return verify::run(&args),
        Command::Doctor(args) => return doctor::run(&args),
        Command::Migrate(args) => return migrate::run(&args),
        Command::Top(args) => top::run(&args)?,
        Command::Run(options) => drop(daemon::run(options, Goal::Serve)?),
        Command::Probe(args) => probe::run(&args)?,
        Command::Explain(args) => explain::run(&args)?,
        Command::Simulate(args) => simulate::run(&args)?,
        Command::Topology(args) => topology::run(&args)?,
        Command::Config(command) => config::run(command)?,
        Command::UnpinAll(options) => unpin_all::run(options)?,
        Command::Uninstall(args) => uninstall::run(args)?,
        Command::PreStop(args) => pre_stop::run(&args)?,
        Command::BootPlugin => daemon::run_boot_plugin()?,
        Command::Idle => uninstall::idle(),
        Command::Kubectl { arguments } => return fleet::run(arguments.into_iter()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "corepin", &mut script);
            print(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(true)
}
