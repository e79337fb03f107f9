//! `corepin migrate`: moves a node from kubelet's static policy to corepin, while its containers keep running.

mod by_hand;
mod checks;
mod clients;
mod containers;
mod edit;
mod files;
mod plan;
mod progress;
mod service;
mod steps;
mod survey;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use plan::{Plan, Step};
use progress::Progress;
use serde::Serialize;
use steps::Migration;
use survey::Survey;

use super::doctor::findings::{Findings, Level};
use super::report;
use crate::cli::Output;
use crate::cli::screen::{self, BOLD, paint, wrap};
use crate::paths::Paths;

#[derive(clap::Args)]
pub struct Args {
    /// Carry the steps out, or go on with those of an interrupted run
    #[arg(long, conflicts_with = "output")]
    apply: bool,
    /// Put kubelet back as it was before a run that did not finish
    #[arg(long, conflicts_with_all = ["apply", "output"])]
    undo: bool,
    /// kubelet's systemd unit
    #[arg(long, default_value = "kubelet", value_name = "NAME")]
    unit: String,
    /// How long kubelet may take to come back, and corepin to take over
    #[arg(long, default_value = "120", value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
    #[command(flatten)]
    output: Output,
    #[command(flatten, next_help_heading = "Paths (kubelet's own flags go first)")]
    paths: Paths,
}

/// What is printed without `--apply`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Proposal {
    #[serde(flatten)]
    findings: Findings,
    steps: Vec<Instruction>,
    can_apply: bool,
}

#[derive(Serialize)]
struct Instruction {
    title: &'static str,
    /// Commands, and comments that start with `#`.
    lines: Vec<String>,
}

pub fn run(args: &Args) -> Result<bool> {
    let state_dir = &args.paths.state.state_dir;
    if !args.apply && !args.undo {
        let proposal = match Progress::load(state_dir)? {
            Some(progress) => Proposal::to_go_on(&progress),
            None => Proposal::new(&Survey::of_node(args)?, args),
        };
        args.output.show(&proposal, |proposal| proposal.draw(screen::width()) + proposal.advice())?;
        return Ok(!proposal.findings.has_failed());
    }

    let _lock = progress::lock(state_dir)?;
    let timeout = Duration::from_secs(args.timeout);
    match Progress::load(state_dir)? {
        Some(progress) if args.undo => return Migration::new(progress, &args.paths, timeout).undo(),
        None if args.undo => {
            bail!("no migration is unfinished here; to return to the static policy after one, see docs/migrate.md")
        }
        // With nothing changed yet, the checks and the backup are better made afresh.
        Some(progress) if progress.step == Step::BackUp => progress.discard(state_dir)?,
        Some(progress) => return Migration::new(progress, &args.paths, timeout).resume(),
        None => {}
    }
    let survey = Survey::of_node(args)?;
    if !survey.plan.is_empty() {
        // If they do not come back in time, the checks say so.
        let _ = steps::await_restarts(&args.paths, timeout, clients::to_restart_first);
    }
    let proposal = Proposal::new(&survey, args);
    crate::cli::print(&(proposal.findings.draw(screen::width()) + "\n"))?;
    if survey.plan.is_empty() {
        return Ok(!proposal.findings.has_failed());
    }
    ensure!(
        proposal.can_apply,
        "nothing was changed; mend what the checks name, or follow the steps of corepin migrate"
    );
    let containers = containers::read(&report::fetch(&args.paths.state)?, &survey.plan, &args.paths);
    Migration::new(Progress::new(survey.plan, containers), &args.paths, timeout).carry_out()
}

impl Proposal {
    fn new(survey: &Survey, args: &Args) -> Self {
        let findings = checks::all(survey, &args.paths);
        let can_apply = !survey.plan.is_empty() && !findings.has_failed() && survey.obstacles.is_empty();
        let steps = if survey.plan.is_empty() { Vec::new() } else { instructions(&survey.plan, Step::BackUp) };
        Self { findings, steps, can_apply }
    }

    fn to_go_on(progress: &Progress) -> Self {
        let mut findings = Findings::default();
        let (message, steps) = match &progress.going_back {
            Some(why) => (format!("an earlier run was interrupted as it undid its changes, because {why}"), Vec::new()),
            None => (
                format!("an earlier run stopped at step {}, and kubelet may be down", progress.step.number()),
                instructions(&progress.plan, progress.step.resumes_at()),
            ),
        };
        findings.add(Level::Fail, "unfinished", message, "go on with --apply, or undo its changes with --undo");
        Self { findings, steps, can_apply: true }
    }

    fn draw(&self, width: usize) -> String {
        let mut text = self.findings.draw(width);
        // The steps that are left are the last ones.
        let first_number = Step::ALL.len() + 1 - self.steps.len();
        for (number, step) in (first_number..).zip(&self.steps) {
            text += &format!("\n{}", wrap(&format!("{number}. "), &paint(BOLD, step.title), width));
            // Not wrapped, so that they can be pasted.
            text.extend(step.lines.iter().map(|line| format!("   {line}\n")));
        }
        text
    }

    fn advice(&self) -> &'static str {
        match self.can_apply {
            true => "\nNothing was changed. To carry this out: corepin migrate --apply\n",
            false => "",
        }
    }
}

fn instructions(plan: &Plan, from: Step) -> Vec<Instruction> {
    let left = Step::ALL.into_iter().filter(|step| *step >= from);
    left.map(|step| Instruction { title: step.title(), lines: plan.by_hand(step) }).collect()
}
