//! `corepin simulate`: the real ledger, with no root and no runtime.

mod annotations;
mod devices;
mod kinds;
mod manifest;
mod node;
mod notes;
mod resources;
mod scenario;
mod steps;
mod summary;
mod workloads;

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use devices::DeviceNodes;
use node::Node;
use scenario::Script;

use super::{Output, screen};
use crate::edge::sysfs::Sysfs;
use crate::engine::model::policy::Policy;
use crate::engine::model::{Shape, Topology};
use crate::util::text;
use crate::util::yaml::Problem;

const MAX_STEPS: usize = 20_000;
/// A whole report lists every container, so one for each step grows with the square of the input.
const MAX_WHOLE_STEPS: usize = 1000;
const MAX_WHOLE_STEPS_UNASKED: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Kubernetes manifests or a Scenario, in YAML or JSON; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A made-up machine, each count per unit of the one before: sockets=2,nodes=1,caches=4,cores=8,threads=2
    #[arg(long, conflicts_with = "sysfs")]
    shape: Option<Shape>,
    /// A copy of a machine's sysfs [default: the scenario's shape, else this machine]
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// corepin's configuration [default: the scenario's, else built-in settings]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Take the configuration from a values file of the Helm chart
    #[arg(long, value_name = "FILE", conflicts_with = "config")]
    values: Option<PathBuf>,
    /// The node group in those values that the machine is in [default: none]
    #[arg(long, value_name = "NAME", requires = "values")]
    group: Option<String>,
    /// The NUMA node of each device of a pod, or of all pods of a workload: trainer=0,0,1. Can be repeated
    #[arg(long, value_name = "[NAMESPACE/]NAME=NODES")]
    device_nodes: Vec<DeviceNodes>,
    /// Exit with 1 if a container or a resize is refused
    #[arg(long)]
    fail_on_refusal: bool,
    /// Show the whole node after every step, even if there are more than 50
    #[arg(long)]
    every_step: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let mut script = Script::read(&args.files)?;
    args.device_nodes.iter().try_for_each(|given| given.apply(&mut script.pods()))?;
    let unplaced = script.pods().into_iter().filter(|pod| devices::are_unplaced(pod));
    script.workloads.notes.without_device_nodes = unplaced.map(|pod| pod.key()).collect();
    script.workloads.notes.lines().iter().for_each(|line| super::note(line));

    let step_count = script.actions.len();
    if !(1..=MAX_STEPS).contains(&step_count) {
        bail!("found {step_count} pods or steps to simulate; give from 1 to {MAX_STEPS}");
    }
    if args.every_step && step_count > MAX_WHOLE_STEPS {
        bail!("--every-step shows up to {MAX_WHOLE_STEPS} steps, and there are {step_count}; leave it out");
    }
    let mut machine = machine(args, &script)?;
    for pod in script.pods() {
        devices::check(pod, &machine)?;
        devices::add_gpus(pod, &mut machine);
    }
    let policy = policy(args, &script, &machine)?;

    let every_step = args.every_step || step_count <= MAX_WHOLE_STEPS_UNASKED;
    let simulation = steps::play(Node::new(machine, policy), &script.actions, every_step)?;
    args.output.show(&simulation, |simulation| simulation.draw(screen::width()))?;
    if args.fail_on_refusal && !simulation.summary.refused.is_empty() {
        bail!("{}, and --fail-on-refusal is set", text::count(simulation.summary.refused.len(), "refusal"));
    }
    Ok(())
}

fn machine(args: &Args, script: &Script) -> Result<Topology> {
    Ok(match (args.shape, &args.sysfs, &script.shape) {
        (Some(shape), ..) => shape.build(),
        (_, None, Some(shape)) => shape.parse::<Shape>().map_err(|why| anyhow!("the scenario's shape: {why}"))?.build(),
        (_, sysfs, _) => Sysfs::new(sysfs.as_deref().unwrap_or("/sys".as_ref())).topology()?,
    })
}

fn policy(args: &Args, script: &Script, machine: &Topology) -> Result<Policy> {
    if let Some(file) = &args.values {
        return super::chart_values::load(file, args.group.as_deref(), Some(&machine.online));
    }
    Ok(match (&args.config, &script.config) {
        (Some(file), _) => super::config::load(file, Some(&machine.online))?,
        (None, Some((text, file))) => {
            let located = |problem: Problem| Problem::new(format!("under config: {}", problem.message)).in_file(file);
            crate::edge::config::parse(text, Some(&machine.online)).map_err(located)?.unwrap_or_default()
        }
        (None, None) => Policy::default(),
    })
}
