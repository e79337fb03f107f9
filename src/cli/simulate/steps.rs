//! Plays the actions, and shows what each one did.

use anyhow::{Result, anyhow};
use serde::Serialize;

use super::node::Node;
use super::scenario::Action;
use super::summary::{Refusal, Summary};
use crate::cli::screen::{self, BOLD, WARN, paint, wrap};
use crate::cli::{map, status};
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
    if actions.iter().all(|action| matches!(action, Action::Start(_))) {
        node.play_shared_pods_apart();
    }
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
    let summary = Summary::new(&node.report(), refused, node.whole_pods(), node.requested_millis());
    Ok(Simulation { steps, summary })
}

impl Simulation {
    pub fn draw(&self, width: usize) -> String {
        let mut text = String::new();
        for (number, step) in (1..).zip(&self.steps) {
            text += &wrap(&paint(BOLD, format!("{number}. ")), &step.title, width);
            text += &match &step.status {
                Status::Whole(report) => notices(&report.history, &report.troubles, width) + &machine(report, width),
                Status::Brief { troubles, history } => notices(history, troubles, width),
            };
        }
        if let Some(Step { status: Status::Whole(last), .. }) = self.steps.last() {
            text += &format!("{}\n{}\n", status::pools(last, width), status::containers(last, true, width));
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
fn machine(report: &Report, width: usize) -> String {
    let pinned = report.containers.iter().filter(|container| container.is_pinned()).enumerate();
    let keys = pinned.map(|(position, container)| {
        format!("{} {}/{}", map::key(position), container.subject.pod, container.subject.container)
    });
    let shared = format!("shared pool {}", screen::shorten(&report.pools.shared.to_string(), 50));
    format!("\n{}{}\n", map::draw(report, width), screen::flow("       ", keys.chain([shared]), "   ", width))
}
