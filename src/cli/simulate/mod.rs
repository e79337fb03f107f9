//! `corepin simulate`: the real ledger, with no root and no runtime.

mod manifest;
mod node;
mod scenario;

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use node::Node;
use scenario::Script;
use serde::Serialize;

use super::screen::{self, BOLD, WARN, paint, wrap};
use super::{Output, map, status};
use crate::edge::sysfs::Sysfs;
use crate::engine::model::Shape;
use crate::engine::report::{Item, Report};
use crate::util::yaml::Problem;

/// Each step keeps a whole report.
const MAX_STEPS: usize = 1000;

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
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Simulation {
    steps: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    title: String,
    /// As `status` would give it; its history holds what this step caused.
    status: Report,
}

pub fn run(args: &Args) -> Result<()> {
    let mut script = Script::default();
    args.files.iter().try_for_each(|file| script.read(file))?;
    if !script.skipped.is_empty() {
        super::note(&format!("note: skipped, as they make no running pods: {}", script.skipped.join(", ")));
    }
    if !(1..=MAX_STEPS).contains(&script.actions.len()) {
        bail!("found {} pods or steps to simulate; give from 1 to {MAX_STEPS}", script.actions.len());
    }
    let machine = match (args.shape, &args.sysfs, &script.shape) {
        (Some(shape), ..) => shape.build(),
        (_, None, Some(shape)) => shape.parse::<Shape>().map_err(|why| anyhow!("the scenario's shape: {why}"))?.build(),
        (_, sysfs, _) => Sysfs::new(sysfs.as_deref().unwrap_or("/sys".as_ref())).topology()?,
    };
    let policy = match (&args.config, &script.config) {
        (Some(file), _) => super::config::load(file, Some(&machine.online))?,
        (None, Some((text, file))) => {
            let located =
                |problem: Problem| anyhow!(Problem::new(format!("under config: {}", problem.message)).in_file(file));
            crate::edge::config::parse(text, Some(&machine.online)).map_err(located)?.unwrap_or_default()
        }
        (None, None) => Default::default(),
    };

    let mut node = Node::new(machine, policy);
    let mut steps = Vec::new();
    for (index, action) in script.actions.iter().enumerate() {
        let title = node.play(action).map_err(|error| anyhow!("step {}: {error}", index + 1))?;
        let history = node.manager.take_notices().iter().map(|notice| Item::new(node.now, notice)).collect();
        let ledger = node.manager.ledger();
        let troubles = ledger.pool_troubles().iter().map(|trouble| Item::new(node.now, trouble)).collect();
        steps.push(Step { title, status: Report { history, troubles, state: "active".into(), ..Report::of(ledger) } });
    }
    args.output.show(&Simulation { steps }, |simulation| draw(&simulation.steps, screen::width()))
}

fn draw(steps: &[Step], width: usize) -> String {
    let mut text = String::new();
    for (index, Step { title, status }) in steps.iter().enumerate() {
        text += &wrap(&paint(BOLD, format!("{}. ", index + 1)), title, width);
        for item in status.history.iter().chain(&status.troubles) {
            let kind = if item.warning { format!("{}: ", paint(WARN, &item.kind)) } else { String::new() };
            let who = item
                .subject
                .as_ref()
                .map(|subject| format!("{}/{} ", subject.pod, subject.container))
                .unwrap_or_default();
            text += &wrap("   ", &format!("{kind}{who}{}", item.message), width);
        }
        text += &format!("\n{}", map::draw(status, width));
        let pinned = status.containers.iter().filter(|container| container.is_pinned()).enumerate();
        let keys = pinned.map(|(position, container)| {
            format!("{} {}/{}", map::key(position), container.subject.pod, container.subject.container)
        });
        let keys: Vec<String> =
            keys.chain([format!("shared pool {}", screen::shorten(&status.pools.shared.to_string(), 50))]).collect();
        text += &(screen::flow("       ", keys, "   ", width) + "\n");
    }
    steps.last().iter().fold(text, |text, last| {
        format!("{text}{}\n{}", status::pools(&last.status, width), status::containers(&last.status, true, width))
    })
}
