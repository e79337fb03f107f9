//! Plays the actions, and shows what each one did.

use anyhow::{Result, anyhow};
use serde::Serialize;

use super::node::Node;
use super::scenario::Action;
use super::summary::{Refusal, Summary};
use crate::cli::map::{self, Keys};
use crate::cli::screen::{self, BOLD, WARN, paint, wrap};
use crate::cli::status::{containers, pools};
use crate::engine::report::{Item, Report};

#[derive(Serialize)]
pub struct Simulation {
    steps: Vec<Step>,
    pub summary: Summary,
}

#[derive(Serialize)]
struct Step {
    title: String,
    status: Status,
}

/// Its history holds what the step caused.
#[derive(Serialize)]
#[serde(untagged)]
enum Status {
    /// As `corepin status` would give it.
    Whole(Box<Report>),
    /// For all but the last step of a long run.
    Brief { troubles: Vec<Item>, history: Vec<Item> },
}

pub fn play(mut node: Node, actions: &[Action], every_step: bool) -> Result<Simulation> {
    let (mut steps, mut refused) = (Vec::new(), Vec::new());
    for (number, action) in (1..).zip(actions) {
        let title = node.play(action).map_err(|error| anyhow!("step {number}: {error}"))?;
        let history = node.take_history();
        refused.extend(history.iter().filter(|item| item.kind == "Refused").map(|item| Refusal {
            step: number,
            subject: item.subject.clone().unwrap_or_default(),
            reason: item.message.clone(),
        }));
        let status = if every_step || number == actions.len() {
            Status::Whole(Box::new(Report { history, ..node.report() }))
        } else {
            Status::Brief { troubles: node.troubles(), history }
        };
        steps.push(Step { title, status });
    }
    let summary = Summary::new(&node, refused);
    Ok(Simulation { steps, summary })
}

impl Step {
    fn report(&self) -> Option<&Report> {
        match &self.status {
            Status::Whole(report) => Some(report),
            Status::Brief { .. } => None,
        }
    }
}

impl Simulation {
    pub fn draw(&self, width: usize) -> String {
        let keys = Keys::new(self.steps.iter().filter_map(Step::report));
        let mut text = String::new();
        for (number, step) in (1..).zip(&self.steps) {
            text += &wrap(&paint(BOLD, format!("{number}. ")), &step.title, width);
            text += &match &step.status {
                Status::Whole(report) => {
                    notices(&report.history, &report.troubles, width) + &machine(report, &keys, width)
                }
                Status::Brief { troubles, history } => notices(history, troubles, width),
            };
        }
        if let Some(last) = self.steps.last().and_then(Step::report) {
            let tables = [
                pools::draw(last, true, width),
                containers::waiting(last, false, width),
                containers::running(last, &keys, true, width),
            ];
            text.extend(tables.into_iter().filter(|table| !table.is_empty()).map(|table| table + "\n"));
        }
        text + &self.summary.draw(width)
    }
}

fn notices(history: &[Item], troubles: &[Item], width: usize) -> String {
    let line = |item: &Item| {
        let kind = if item.warning { format!("{}: ", paint(WARN, &item.kind)) } else { String::new() };
        let who = item.subject.as_ref().map(|subject| format!("{}/{} ", subject.pod, subject.container));
        wrap("   ", &format!("{kind}{}{}", who.unwrap_or_default(), item.message), width)
    };
    history.iter().chain(troubles).map(line).collect()
}

/// The map, and whose each mark is.
fn machine(report: &Report, keys: &Keys, width: usize) -> String {
    const INDENT: &str = "       ";
    let pinned = report.containers.iter().filter(|container| container.is_pinned());
    let mut legend: Vec<String> =
        pinned.map(|owner| format!("{} {}/{}", keys.of(owner), owner.subject.pod, owner.subject.container)).collect();
    // The map shows the pool as well, so a long list is left out.
    let shared = format!("shared pool {}", report.pools.shared);
    if INDENT.len() + shared.len() <= width {
        legend.push(shared);
    }
    format!("\n{}{}\n", map::draw(report, keys, width), screen::flow(INDENT, legend, "   ", width))
}
