//! What the ledger knows of one container.

use super::{Grant, Holder};
use crate::engine::model::policy::{Policy, Smt};
use crate::engine::model::{Container, CpuSet, NodeSet, Phase, Requester, Resources, Rules, Time, Topology, WhyShared};
use crate::engine::placement::Shortage;

#[derive(Clone, Debug)]
pub struct Entry {
    /// Its `resources` are what kubelet asked for last, not what corepin made of them.
    pub container: Container,
    pub rules: Rules,
    pub requester: Requester,
    pub assignment: Assignment,
    pub phase: Phase,
    /// The `cpuset.mems` that corepin set.
    pub bound_mems: Option<NodeSet>,
    /// Its CPU shares before any resize.
    pub created_shares: u64,
    /// corepin has taken its quota away at some time, and so has to give the quota back when the grant ends.
    pub quota_was_removed: bool,
    /// When it reached its phase.
    pub(super) since: Time,
    /// An earlier instance has run, so this one is never refused.
    pub(super) is_restart: bool,
    pub(super) resize: Option<Box<Resize>>,
}

/// A container that the runtime already has, with what corepin did to it earlier.
pub struct Existing {
    pub container: Container,
    pub phase: Phase,
    pub bound_mems: Option<NodeSet>,
    pub created_shares: u64,
    pub quota_was_removed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Assignment {
    /// It runs on the grant of its `holder`.
    Pinned,
    /// It should be pinned, and runs in the shared pool meanwhile.
    Waiting(Wait),
    Shared(WhyShared),
    /// It is new to the ledger. This never outlasts the input that brought it.
    Undecided,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    Shortage(Shortage),
    LostCpus(CpuSet),
}

/// A resize that the runtime has not confirmed yet, with what to go back to if it fails.
#[derive(Clone, Debug)]
pub(super) struct Resize {
    pub old_assignment: Assignment,
    /// Nobody else may have these CPUs until the resize ends.
    pub old_grant: Option<Grant>,
    pub old_resources: Resources,
    pub since: Time,
}

impl Entry {
    pub(super) fn new(container: Container, requester: Requester, policy: &Policy, now: Time) -> Self {
        Self {
            rules: Rules::of(&container, policy),
            requester,
            assignment: Assignment::Undecided,
            phase: Phase::Creating,
            bound_mems: None,
            created_shares: container.resources.shares,
            quota_was_removed: false,
            since: now,
            is_restart: container.restarts > 0,
            resize: None,
            container,
        }
    }

    pub(super) fn existing(existing: Existing, requester: Requester, policy: &Policy, now: Time) -> Self {
        let Existing { container, phase, bound_mems, created_shares, quota_was_removed } = existing;
        Self { phase, bound_mems, created_shares, quota_was_removed, ..Self::new(container, requester, policy, now) }
    }

    /// Whose grant the container runs on when it is pinned.
    pub fn holder(&self) -> Holder {
        if self.requester.is_pod_level() {
            Holder::Pod(self.container.pod.uid.clone())
        } else {
            Holder::Container(self.container.id.clone())
        }
    }

    /// How many exclusive CPUs it asks for, leaving aside the mode and the others in its pod.
    pub fn requested_cpus(&self) -> Result<usize, WhyShared> {
        self.rules.requested_cpus(&self.container)
    }

    /// Under `smt: one-thread`: the whole cores that it holds, if `cpuset` is one thread of each.
    pub fn grant_behind(&self, cpuset: &CpuSet, topology: &Topology) -> Option<CpuSet> {
        if self.rules.placement.smt != Smt::OneThread {
            return None;
        }
        let cores = topology.cores_of(cpuset);
        let fits = self.requested_cpus().is_ok_and(|count| cores.len() <= count);
        (fits && topology.first_threads(&cores) == *cpuset).then_some(cores)
    }

    /// The resources without a resize that the runtime has yet to confirm.
    pub fn confirmed_resources(&self) -> &Resources {
        self.resize.as_ref().map_or(&self.container.resources, |resize| &resize.old_resources)
    }

    pub fn is_pinned(&self) -> bool {
        self.assignment == Assignment::Pinned
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.assignment, Assignment::Waiting(_))
    }

    pub fn is_resizing(&self) -> bool {
        self.resize.is_some()
    }
}
