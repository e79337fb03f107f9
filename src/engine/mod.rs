//! Decides who has which CPUs, and what to do about it. There is no system call, clock, async or protobuf in here.
//!
//! `Engine::handle` is the one entrance, and every input takes the same four steps through it. The daemon and the
//! simulation run this same code, each with its own `Cgroups` and `Devices`. `corepin simulate` runs the `Decider`.

mod boot;
mod decide;
mod enforce;
mod input;
mod kubelet;
pub mod ledger;
pub mod model;
mod node;
mod observe;
pub mod outputs;
pub mod placement;
mod queries;
mod recovery;
pub mod report;
mod schedule;
pub mod sharing;
#[cfg(test)]
mod simulation;
mod targets;
#[cfg(test)]
mod tests;
mod usable_cpus;

use std::time::Duration;

pub use boot::BootGate;
pub use decide::{Decided, Decider, Refused};
use enforce::{Actions, Enforcer, Pass};
pub use input::{
    Adjustment, Environment, Event, Input, KubeletConfig, KubeletReserved, KubeletSettings, ListedContainer, Listing,
    Output, Pinning, Reading, Reply,
};
pub use kubelet::Kubelet;
use ledger::Mode;
use model::policy::{Enforcement, Policy};
use model::{CgroupPath, Time, Topology};
#[cfg(test)]
use node::Unreachable;
pub use node::{CgroupError, Cgroups, Devices};
pub use observe::Observed;
use outputs::Outputs;
pub use recovery::{Checkpoint, SavedContainer};
use schedule::Schedule;

/// What the engine needs to know of corepin's flags.
#[derive(Clone)]
pub struct Options {
    /// An audit compares every cgroup with its target, and ends what has expired.
    pub audit_interval: Duration,
    /// How long a refused pod waits before it is deleted. `None` where there is no API server to ask.
    pub reschedule_after: Option<Duration>,
    pub mounts: outputs::mounts::Setup,
    /// Whether corepin is a DRA driver. If not, nothing would end the claims of an earlier run, so they are dropped.
    pub serves_claims: bool,
}

pub struct Engine {
    decider: Decider,
    outputs: Outputs,
    enforcer: Enforcer,
    schedule: Schedule,
    serves_claims: bool,
    /// Whether the runtime is connected and has listed its containers.
    is_synchronized: bool,
    /// The cgroup that holds all pods, once a container has shown where it is.
    pods_root: Option<CgroupPath>,
}

impl Engine {
    pub fn new(topology: Topology, policy: Policy, mut saved: Checkpoint, options: Options) -> Self {
        saved.claims.retain(|_| options.serves_claims);
        Self {
            enforcer: Enforcer::new(topology.online.clone(), saved.partitioned),
            decider: Decider::new(topology, policy, saved),
            outputs: Outputs::new(options.mounts, options.reschedule_after),
            schedule: Schedule::new(options.audit_interval),
            serves_claims: options.serves_claims,
            is_synchronized: false,
            pods_root: None,
        }
    }

    pub fn handle(&mut self, now: Time, input: Input, cgroups: &mut dyn Cgroups, devices: &dyn Devices) -> Output {
        // 1. Observe: read as much of the node as this input calls for. This changes nothing.
        let observed = self.observe(now, input, cgroups, devices);
        self.is_synchronized = observed.is_synchronized;
        self.pods_root = observed.pods_root.clone();

        // 2. Decide who has which CPUs, and what else follows from that.
        let decided = self.decider.decide(now, &observed);
        let side_effects = self.outputs.follow(now, &observed.input, &decided, &self.decider);

        // 3. Enforce: write cgroups and choose updates, until every container has its target.
        let actions = self.enforce(now, &observed, &decided, cgroups);
        self.schedule.update(now, &observed, [self.decider.recheck_at(), actions.follow_up]);

        // 4. Report: gather the reply, and put what has happened into words. This changes nothing either.
        report::output(&self.decider, &observed, decided, side_effects, actions)
    }

    fn enforce(&mut self, now: Time, observed: &Observed, decided: &Decided, cgroups: &mut dyn Cgroups) -> Actions {
        if decided.is_idle && !self.enforcer.has_due_loans() {
            return Actions { is_idle: true, ..Actions::default() };
        }
        let pass = Pass {
            now,
            input: &observed.input,
            seen: &observed.seen,
            targets: &targets::targets(&self.decider.ledger, &self.decider.sharing),
            reply: &decided.reply,
            setting: self.enforcement(),
            must_check_neighbours: decided.has_grown_a_running_container(),
            past_the_limit: &decided.past_the_limit,
            cpus_past_the_limit: &sharing::reserved_pool(&self.decider.ledger),
            pods_root: self.pods_root.as_ref(),
            is_synchronized: self.is_synchronized,
        };
        self.enforcer.enforce(&pass, cgroups)
    }

    fn enforcement(&self) -> Enforcement {
        let ledger = &self.decider.ledger;
        match ledger.mode() {
            // corepin is about to be removed, and nobody will repair what an outdated record undoes after that.
            Mode::Unpinned if self.enforcer.quirks().rewrites_whole_record => Enforcement::Updates,
            Mode::Unpinned => Enforcement::Direct,
            Mode::Active | Mode::Standby => ledger.policy().enforcement,
        }
    }
}
