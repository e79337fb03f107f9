//! What else follows from the decisions: mounts, the podresources API, quiet CPUs, what a scheduler is told, and
//! deleting a refused pod. Each reads the decisions and changes none. The daemon carries the results to the edges.

pub mod capacity;
pub mod mounts;
pub mod podresources;
pub mod quiet;
pub mod reschedule;
pub mod zones;

use std::time::Duration;

use mounts::{PlannedMount, Planner, Setup};
use reschedule::{Rescheduler, Task};

use super::enforce::ReplyKind;
use super::model::policy::OnShortage;
use super::model::{Notice, Time};
use super::{Decided, Decider, Input};

/// The outputs that have to remember something. The others are plain functions.
pub(super) struct Outputs {
    pub mounts: Planner,
    pub rescheduler: Option<Rescheduler>,
}

/// What one input calls for besides changes to cgroups.
#[derive(Default)]
pub(super) struct SideEffects {
    pub mounts: Vec<PlannedMount>,
    pub awaits_mounted_files: bool,
    pub task: Option<Task>,
    pub notices: Vec<Notice>,
}

impl Outputs {
    pub fn new(mounts: Setup, reschedule_after: Option<Duration>) -> Self {
        Self { mounts: Planner::new(mounts), rescheduler: reschedule_after.map(Rescheduler::new) }
    }

    pub fn follow(&mut self, now: Time, input: &Input, decided: &Decided, decider: &Decider) -> SideEffects {
        let mut effects = SideEffects::default();
        if decided.is_idle {
            return effects;
        }
        match (&decided.reply, input) {
            (ReplyKind::Create { id, .. }, _) => {
                effects.mounts = self.mounts.create(decider, id);
                effects.awaits_mounted_files = !effects.mounts.is_empty();
            }
            // A container's files change before the runtime changes its cgroup.
            (ReplyKind::Resize { id, .. }, _) => effects.awaits_mounted_files = self.mounts.has_cpu_files(id),
            (_, Input::MountFailed { id, source, why }) => self.mounts.failed(&decider.ledger, id, source, why),
            _ => {}
        }
        effects.notices = self.mounts.follow(decider);

        if let Some(rescheduler) = &mut self.rescheduler {
            if let Input::TaskDone(outcome) = input {
                rescheduler.finish(now, outcome.clone());
            }
            let is_on = decider.ledger.policy().on_shortage == OnShortage::Reschedule;
            effects.task =
                rescheduler.next_task(now, decider.ledger.queue.iter().filter(|one| is_on || one.has_lost_a_race));
            effects.notices.extend(rescheduler.take_notices());
        }
        effects
    }
}
