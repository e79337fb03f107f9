//! Decides who has which CPUs, and what to do about it. There is no system call, clock, async or protobuf in here.
//!
//! `Engine::handle` is the one entrance, and every input takes the same four steps through it. The daemon,
//! `corepin simulate` and the simulation all run this same code, each with its own `Cgroups` and `Devices`.

mod decide;
mod enforce;
pub mod history;
mod input;
mod kubelet;
pub mod ledger;
pub mod load;
mod machine;
pub mod model;
pub mod mounts;
mod node;
mod observe;
mod observe_host;
mod observe_usage;
pub mod placement;
mod queries;
pub mod quiet;
mod recovery;
pub mod report;
pub mod reschedule;
mod sandboxes;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::time::Duration;

use decide::Decided;
use enforce::{Actions, Enforcer, Pass};
pub use input::{
    Adjustment, Environment, Event, Input, KubeletSettings, ListedContainer, Listing, Output, Pinning, Reply,
};
pub use input::{KubeletConfig, KubeletReserved, Reading};
pub use kubelet::Kubelet;
use ledger::{Ledger, Mode};
use machine::Machine;
use model::policy::{Enforcement, Policy};
use model::{CgroupPath, Change, Notice, Time, Topology};
pub use node::{CgroupError, Cgroups, Devices, Unreachable};
pub use recovery::{Checkpoint, SavedContainer};

pub struct Engine {
    ledger: Ledger,
    enforcer: Enforcer,
    machine: Machine,
    /// The state file as it was read. It is emptied when the first Synchronize has accounted for it.
    saved: Checkpoint,
    /// Whether the runtime is connected and has listed its containers.
    is_synchronized: bool,
    /// `unpin-all` was run, which holds until corepin restarts.
    is_unpinned: bool,
    kubelet: Kubelet,
    /// The cgroup that holds all pods, once a container has shown where it is.
    pods_root: Option<CgroupPath>,
    /// An audit compares every cgroup with its target, and ends what has expired.
    audit_interval: Duration,
    next_audit: Time,
    next_sample: Time,
    /// How many containers of the last Synchronize the ledger had no room for.
    past_the_limit: usize,
    notices: Vec<Notice>,
}

impl Engine {
    pub fn new(topology: Topology, policy: Policy, saved: Checkpoint, audit_interval: Duration) -> Self {
        Self {
            enforcer: Enforcer::new(topology.online.clone(), saved.partitioned),
            ledger: Ledger::new(topology, policy),
            machine: Machine::new(&saved),
            is_synchronized: false,
            is_unpinned: false,
            kubelet: Kubelet::new(saved.kubelet_static),
            saved,
            pods_root: None,
            audit_interval,
            next_audit: Time::ZERO,
            next_sample: Time::ZERO,
            past_the_limit: 0,
            notices: Vec::new(),
        }
    }

    pub fn handle(&mut self, now: Time, mut input: Input, cgroups: &mut dyn Cgroups, devices: &dyn Devices) -> Output {
        self.ledger.set_time(now);
        // 1. Observe: read as much of the node as this input calls for.
        let observed = self.observe(now, &mut input, cgroups, devices);
        // 2. Decide: tell the ledger, which works out what every container should have.
        let decided = self.decide(now, input, observed);
        // 3. Enforce: write cgroups and choose updates, until every container has that.
        let actions = self.enforce(now, &decided, cgroups);
        // 4. Report: gather the reply, and what an operator should hear.
        self.report(decided, actions)
    }

    fn enforce(&mut self, now: Time, decided: &Decided, cgroups: &mut dyn Cgroups) -> Actions {
        if decided.is_idle {
            return Actions::default();
        }
        if decided.must_check_neighbours && !self.enforcer.read_all(now, cgroups).is_empty() {
            // Some have exited, which the audit will tell the ledger.
            self.audit_by(now);
        }
        let pass = Pass {
            now,
            targets: &self.ledger.targets(),
            reply: &decided.reply_kind,
            setting: self.enforcement(),
            recheck: &decided.recheck,
            pods_root: self.pods_root.as_ref(),
            is_synchronized: self.is_synchronized,
        };
        let mut actions = self.enforcer.enforce(&pass, cgroups);
        if self.ledger.mode() == Mode::Active {
            enforce::confine_untracked(&decided.past_the_limit, &self.ledger.reserved_pool(), &mut actions, cgroups);
        }
        if let Some(time) = actions.follow_up {
            self.audit_by(time);
        }
        actions
    }

    fn enforcement(&self) -> Enforcement {
        match self.ledger.mode() {
            // corepin is about to be removed, and nobody will repair what an outdated record undoes after that.
            Mode::Unpinned if self.enforcer.quirks().rewrites_whole_record => Enforcement::Updates,
            Mode::Unpinned => Enforcement::Direct,
            Mode::Active | Mode::Standby => self.ledger.policy().enforcement,
        }
    }

    fn audit_by(&mut self, time: Time) {
        self.next_audit = self.next_audit.min(time);
    }

    fn adjustment(&self, change: Change) -> Adjustment {
        let entry = self.ledger.get(&change.id).filter(|entry| entry.container.may_be_pinned());
        let environment = entry.and_then(|entry| {
            let exclusive = entry.grant()?.cpus.clone();
            let shared = self.ledger.shared_cpus(entry, &self.ledger.shared()).non_empty();
            Some(Environment { nodes: self.ledger.topology().nodes_of(&exclusive), exclusive, shared })
        });
        Adjustment { change, environment, requester: entry.map(|entry| entry.requester) }
    }

    fn report(&mut self, decided: Decided, actions: Actions) -> Output {
        let mut reply = Reply { adjustment: None, updates: actions.updates };
        reply.adjustment = actions.adjustment.or(decided.untracked).map(|change| self.adjustment(change));
        if let Some(id) = decided.reply_kind.created() {
            let environment = reply.adjustment.as_ref().and_then(|adjustment| adjustment.environment.as_ref());
            self.ledger.answer_creation(id, environment.map(|environment| environment.exclusive.clone()));
        }
        let mut notices = std::mem::take(&mut self.notices);
        notices.extend(self.ledger.take_notices());
        notices.extend(self.enforcer.take_notices());
        Output {
            reply: decided.refusal.map_or(Ok(reply), Err),
            unsolicited: actions.unsolicited,
            notices,
            pinning: decided.pinning,
            audited: decided.audited,
            is_idle: decided.is_idle,
        }
    }
}
