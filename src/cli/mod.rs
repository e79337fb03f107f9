//! The command line. All but `node` also builds for macOS.

mod chart_values;
mod config;
mod explain;
mod fleet;
mod map;
#[cfg(target_os = "linux")]
mod node;
mod screen;
mod simulate;
mod status;
mod topology;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::util::text;

const EXAMPLES: &str = if cfg!(target_os = "linux") {
    "Examples:
  corepin doctor                    Can this node run corepin?
  corepin simulate pods.yaml        Which CPUs would these pods get here?
  corepin status                    Who has which CPU?
  corepin explain shop/db-0         Why?

Exit codes: 0 success, 1 an error or a finding, 2 wrong usage, 3 corepin is not reachable."
} else {
    "Examples:
  corepin simulate --shape sockets=2,cores=8,threads=2 pods.yaml
  corepin config check --any-machine config.yaml

The commands for a node, such as status and explain, are in kubectl corepin."
};

/// A CPU manager for Kubernetes: exclusive, NUMA-aligned CPUs, changed in place.
#[derive(Parser)]
#[command(
    name = "corepin",
    version,
    max_term_width = 100,
    after_help = EXAMPLES
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    OnNode(Box<node::Command>),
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

fn parse_command() -> Command {
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    if Path::new(&program).ends_with(fleet::PROGRAM) {
        return Command::Kubectl { arguments: arguments.collect() };
    }
    #[cfg(target_os = "linux")]
    if let Some(command) = node::started_by_runtime(arguments.len()) {
        return Command::OnNode(Box::new(command));
    }
    Cli::parse().command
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
            #[cfg(target_os = "linux")]
            if node::is_unreachable(&error) {
                return ExitCode::from(3);
            }
            ExitCode::FAILURE
        }
    }
}

/// Returns false for a finding that has already been printed.
fn run(command: Command) -> Result<bool> {
    match command {
        #[cfg(target_os = "linux")]
        Command::OnNode(command) => return node::run(*command),
        Command::Simulate(args) => simulate::run(&args)?,
        Command::Topology(args) => topology::run(&args)?,
        Command::Config(command) => config::run(command)?,
        Command::Kubectl { arguments } => return fleet::run(arguments.into_iter()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "corepin", &mut script);
            print(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(true)
}
