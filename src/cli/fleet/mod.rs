//! `kubectl corepin`: this binary under the name `kubectl-corepin`, on a workstation.

mod cpumaps;
mod explain;
mod invocation;
mod kubectl;
mod overview;
mod plugin_pods;
mod status;
mod uninstall;

use std::ffi::OsString;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use invocation::Invocation;
use kubectl::Kubectl;

use crate::util::text;

/// kubectl finds a plugin by this name.
pub const PROGRAM: &str = "kubectl-corepin";

/// Look at corepin across a cluster, and remove it.
#[derive(Parser)]
#[command(
    name = "kubectl corepin",
    bin_name = "kubectl corepin",
    version,
    max_term_width = 100,
    after_help = "NODE can be left out in a cluster where corepin runs on only one.
status and explain need only the right to read CpuMaps. uninstall changes the release with your rights.
The others run in corepin's pod, through kubectl exec."
)]
struct Plugin {
    #[command(flatten)]
    kubectl: Kubectl,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show all nodes, or who has which CPU on one
    #[command(after_help = "Examples:\n  kubectl corepin status\n  kubectl corepin status worker-1 --all")]
    Status(status::Args),
    /// Show why a pod's containers have their CPUs
    #[command(after_help = "Example:\n  kubectl corepin explain -n shop db-0")]
    Explain(explain::Args),
    /// Show who uses its CPUs on a node, and who waits for more
    Top(OnNode),
    /// Check that a node's kernel agrees with the ledger
    Verify(OnNode),
    /// Check whether a node can run corepin
    Doctor(OnNode),
    /// Show a node's machine as corepin reads it
    Topology(OnNode),
    /// Give every container on a node all CPUs and its quota back
    UnpinAll(OnNode),
    /// Undo everything on every node, and remove corepin from the cluster
    Uninstall(uninstall::Args),
}

#[derive(clap::Args)]
struct OnNode {
    #[arg(value_parser = parse_name)]
    node: Option<String>,
    /// For the command of the same name in corepin's pod; "-- --help" lists them
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,
}

/// Where `status` and `explain` get their answer.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Source {
    /// The pod if you may exec into it, and else the CpuMap
    Auto,
    /// corepin's pod, which also has the history and throttling
    Pod,
    /// The node's CpuMap, which can be a minute behind
    Cpumap,
}

/// `words` are the arguments after the program's name. Returns false for a finding that has already been printed.
pub fn run(words: impl Iterator<Item = OsString>) -> Result<bool> {
    let words: Result<Vec<String>, _> = words.map(OsString::into_string).collect();
    let words = words.unwrap_or_else(|_| wrong_usage("an argument is not valid UTF-8"));
    let Plugin { kubectl, command } = Plugin::parse_from(Invocation::split(words).into_arguments());
    let (name, on_node) = match command {
        Command::Status(args) => return status::run(&kubectl, &args),
        Command::Explain(args) => return explain::run(&kubectl, &args).map(|()| true),
        Command::Uninstall(args) => return uninstall::run(&kubectl, &args),
        Command::Top(on_node) => ("top", on_node),
        Command::Verify(on_node) => ("verify", on_node),
        Command::Doctor(on_node) => ("doctor", on_node),
        Command::Topology(on_node) => ("topology", on_node),
        Command::UnpinAll(on_node) => ("unpin-all", on_node),
    };
    let node = on_node.node.as_deref();
    let pods = plugin_pods::list(&kubectl, kubectl.namespace.as_deref(), node)?;
    Err(plugin_pods::only_one(pods, name, node)?.exec(&kubectl, name, &on_node.flags))
}

/// Exits with code 2.
fn wrong_usage(message: &str) -> ! {
    Plugin::command().error(ErrorKind::InvalidValue, message).exit()
}

/// Names end up in URLs and in kubectl's arguments.
fn parse_name(name: &str) -> Result<String, &'static str> {
    if text::is_object_name(name) { Ok(name.to_owned()) } else { Err("no Kubernetes object can have that name") }
}

/// The flags of `corepin status` or `corepin explain`, for when the answer is drawn here and not in the pod.
fn parse_flags<T: clap::Args>(command: &'static str, words: impl IntoIterator<Item = String>) -> T {
    let parser = T::augment_args(clap::Command::new(command).no_binary_name(true));
    T::from_arg_matches(&parser.get_matches_from(words)).unwrap_or_else(|error| error.exit())
}
