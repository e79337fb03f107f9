//! What can be asked of the engine between two inputs. None of it changes anything.

use super::ledger::Mode;
use super::model::policy::Policy;
use super::model::{CgroupPath, Claim, CpuSet, Time, Trouble};
use super::outputs::capacity::{self, Capacity};
use super::outputs::mounts::Contents;
use super::outputs::podresources::{self, CpuIds};
use super::outputs::quiet::{self, QuietTarget};
use super::outputs::zones::{self, Zones};
use super::report::{self, Report, State};
use super::{Cgroups, Checkpoint, Engine};
use crate::util::text;

impl Engine {
    pub fn state(&self) -> State {
        match self.decider.ledger.mode() {
            Mode::Standby => State::Standby,
            Mode::Unpinned => State::Unpinned,
            Mode::Active if self.is_synchronized => State::Active,
            Mode::Active => State::Connecting,
        }
    }

    pub fn is_synchronized(&self) -> bool {
        self.is_synchronized
    }

    pub fn policy(&self) -> &Policy {
        self.decider.ledger.policy()
    }

    pub fn online_cpus(&self) -> &CpuSet {
        &self.decider.ledger.pools.topology().online
    }

    pub fn container_count(&self) -> usize {
        self.decider.ledger.containers.count()
    }

    /// Whether the state file names containers that no Synchronize has accounted for yet. Until one has, a new
    /// configuration cannot be checked against their grants.
    pub fn awaits_recovery(&self) -> bool {
        !self.decider.saved.containers.is_empty()
    }

    /// When to send `Input::Tick`, unless another input comes first.
    pub fn next_audit(&self) -> Option<Time> {
        self.is_synchronized.then_some(self.schedule.next_audit)
    }

    /// When to send `Input::Sample`, unless another input comes first.
    pub fn next_sample(&self) -> Option<Time> {
        self.decider.sharing.lending.lenders().next().map(|_| self.schedule.next_sample)
    }

    /// Whether the runtime may still be applying updates.
    pub fn runtime_is_busy(&self, now: Time) -> bool {
        self.enforcer.runtime_is_busy(now)
    }

    /// What the state file should hold.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = self.decider.saved.clone();
        checkpoint.add_decisions(&self.decider.ledger, &self.decider.sharing);
        checkpoint.add_enforcement(&self.enforcer);
        checkpoint.kubelet_static = self.decider.kubelet.is_static();
        checkpoint
    }

    // The outputs. Each is `None` until the runtime has said which containers exist.

    pub fn mounted_files(&self) -> Option<Contents> {
        self.is_synchronized.then(|| self.outputs.mounts.contents(&self.decider))
    }

    pub fn cpu_ids(&self) -> Option<CpuIds> {
        (self.state() != State::Connecting).then(|| podresources::cpu_ids(&self.decider.ledger))
    }

    pub fn quiet_target(&self) -> Option<QuietTarget> {
        self.is_synchronized.then(|| quiet::target(&self.decider.ledger))
    }

    pub fn zones(&self) -> Option<Zones> {
        self.is_synchronized.then(|| zones::zones(&self.decider.ledger))
    }

    pub fn capacity(&self) -> Option<Capacity> {
        self.is_synchronized.then(|| capacity::capacity(&self.decider.ledger))
    }

    /// If the API server says that one of these has ended, send `Input::Unprepare`.
    pub fn claims_to_verify(&self, now: Time) -> Vec<Claim> {
        let ledger = &self.decider.ledger;
        if self.is_synchronized { ledger.claims.to_verify(&ledger.containers, now) } else { Vec::new() }
    }

    /// Why a refused pod could not be deleted.
    pub fn reschedule_error(&self) -> Option<&str> {
        self.outputs.rescheduler.as_ref()?.trouble()
    }

    /// What is wrong on the node right now.
    pub fn troubles(&self, cgroups: &dyn Cgroups) -> Vec<Trouble> {
        let mut troubles = report::troubles(&self.decider, cgroups.obstacle());
        if self.state() != State::Standby {
            troubles.extend(self.enforcer.troubles(cgroups));
        }
        troubles
    }

    /// After `Input::UnpinAll`: fails unless all that corepin did has been undone.
    pub fn check_unpinned(&self, now: Time, cgroups: &dyn Cgroups) -> anyhow::Result<()> {
        const REMEDY: &str = "give corepin the host's cgroups, writable, at --cgroup-root and run unpin-all again";
        let enforcer = &self.enforcer;
        if let Some(why) = enforcer.write_error(cgroups).or(enforcer.partition_error()).or(enforcer.fence_error()) {
            anyhow::bail!("some cpusets, quotas or partitions may be left: {why}; {REMEDY}");
        }
        let count = self.enforcer.waiting_for_runtime(now);
        anyhow::ensure!(
            count == 0,
            "cannot find the cgroups of {}, which stay pinned until any container starts or stops here; {REMEDY}",
            text::count(count, "container")
        );
        Ok(())
    }

    /// The parts of `corepin status` that the engine knows.
    pub fn status(&self, now: Time, cgroups: &dyn Cgroups) -> Report {
        let containers = &self.decider.ledger.containers;
        let mut report = report::describe(&self.decider);
        for container in &mut report.containers {
            if let Some(entry) = containers.get(&container.id.as_str().into()) {
                container.missing_mounts = self.outputs.mounts.missing(&self.decider, entry);
            }
        }
        keep_real_loans(&mut report, cgroups);
        let shared_containers = containers.iter().filter(|entry| !entry.is_pinned()).count();
        let (fences, fences_limited_by) = report::fences(&self.decider, cgroups);
        Report {
            state: self.state(),
            synchronized: self.is_synchronized,
            kubelet: Some(self.decider.kubelet.report()),
            enforcement: self.enforcer.method(self.enforcement(), shared_containers, cgroups),
            stale_records: self.enforcer.stale_records(now),
            fences,
            fences_limited_by,
            time: now.as_secs(),
            ..report
        }
    }
}

/// A write can fail, and the runtime can undo one. So a loan is shown only as far as the cgroups have it.
fn keep_real_loans(report: &mut Report, cgroups: &dyn Cgroups) {
    let mut lent = CpuSet::new();
    for container in report.containers.iter_mut().filter(|container| !container.borrowed.is_empty()) {
        let cgroup = container.cgroup.as_deref().and_then(CgroupPath::parse);
        let found = cgroup.and_then(|cgroup| cgroups.cpus(&cgroup).ok()).unwrap_or_default();
        container.cpus = &container.cpus - &(&container.borrowed - &found);
        container.borrowed = &container.borrowed & &found;
        lent |= &container.borrowed;
    }
    for container in &mut report.containers {
        container.lent = &container.lent & &lent;
    }
    report.pools.lent = lent;
}
