//! What can be asked of the engine between two inputs. None of it changes anything.

use super::enforce::Method;
use super::ledger::{Ledger, MAX_CONTAINERS, Mode};
use super::model::{CgroupPath, CpuSet, Kind, Notice, Time};
use super::report::Report;
use super::{Cgroups, Checkpoint, Engine};
use crate::util::text;

impl Engine {
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn is_synchronized(&self) -> bool {
        self.is_synchronized
    }

    /// Whether the state file names containers that no Synchronize has accounted for yet. Until one has, a new
    /// configuration cannot be checked against their grants.
    pub fn awaits_recovery(&self) -> bool {
        !self.saved.containers.is_empty()
    }

    /// When to send `Input::Tick`, unless another input comes first.
    pub fn next_audit(&self) -> Option<Time> {
        self.is_synchronized.then_some(self.next_audit)
    }

    /// Whether the runtime may still be applying updates.
    pub fn runtime_is_busy(&self, now: Time) -> bool {
        self.enforcer.runtime_is_busy(now)
    }

    pub fn stale_records(&self, now: Time) -> usize {
        self.enforcer.stale_records(now)
    }

    /// What the state file should hold.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = self.saved.clone();
        checkpoint.add(&self.ledger, &self.enforcer);
        checkpoint.kubelet_static = self.kubelet.is_static();
        checkpoint.partitioned = self.enforcer.may_have_partitions();
        checkpoint
    }

    /// What is wrong on the node right now.
    pub fn troubles(&self, cgroups: &dyn Cgroups) -> Vec<Notice> {
        let mut troubles = self.ledger.troubles();
        if self.ledger.mode() == Mode::Active {
            troubles.extend_from_slice(self.machine.troubles());
        }
        if self.ledger.mode() != Mode::Standby {
            troubles.extend(self.enforcer.troubles(cgroups));
        } else if self.kubelet.is_static().is_none() {
            // The Standby trouble says that the policy is static. Here it is unknown, as KubeletUnknown says.
            troubles.retain(|trouble| trouble.kind != Kind::Standby);
        }
        if self.past_the_limit > 0 {
            let (count, cpus) = (text::count(self.past_the_limit, "container"), self.ledger.reserved_pool());
            let message = format!(
                "the runtime listed {count} past the limit of {MAX_CONTAINERS}, which run on the reserved CPUs {cpus}; \
                 run fewer, and restart corepin"
            );
            troubles.push(Notice::node(Kind::TooManyContainers, message));
        }
        troubles.extend(self.ledger.lending_trouble(cgroups.obstacle()));
        let reserved = &self.ledger.policy().reserved;
        troubles.extend(self.kubelet.trouble(reserved.cpus.is_some() || reserved.count.is_some()));
        troubles
    }

    /// After `Input::UnpinAll`: whether all that corepin did has been undone, and if not, why.
    pub fn check_unpinned(&self, now: Time, cgroups: &dyn Cgroups) -> Result<(), String> {
        const REMEDY: &str = "give corepin the host's cgroups, writable, at --cgroup-root and run unpin-all again";
        if let Some(why) = self.enforcer.write_error(cgroups).or(self.enforcer.partition_error()) {
            return Err(format!("some cpusets, quotas or partitions may be left: {why}; {REMEDY}"));
        }
        match self.enforcer.waiting_for_runtime(now) {
            0 => Ok(()),
            count => Err(format!(
                "cannot find the cgroups of {}, which stay pinned until any container starts or stops here; {REMEDY}",
                text::count(count, "container")
            )),
        }
    }

    /// A write can fail, and the runtime can undo one. So a loan is shown only as far as the cgroups have it.
    fn keep_real_loans(&self, report: &mut Report, cgroups: &dyn Cgroups) {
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

    /// The parts of `corepin status` that the engine knows.
    pub fn status(&self, now: Time, cgroups: &dyn Cgroups) -> Report {
        let state = match self.ledger.mode() {
            Mode::Standby => "standby",
            Mode::Unpinned => "unpinned",
            Mode::Active if self.is_synchronized => "active",
            Mode::Active => "connecting",
        };
        let shared_containers = self.ledger.entries().filter(|entry| entry.grant().is_none()).count();
        let enforcement = match self.enforcer.method(self.enforcement(), shared_containers, cgroups) {
            Method::Updates => "updates",
            Method::Direct => "direct",
        };
        let mut report = Report::of(&self.ledger);
        for container in &mut report.containers {
            let ignored = self.ignored_quiet_annotations(&container.id);
            container.ignored_annotations.extend(ignored.into_iter().map(|notice| notice.message));
        }
        self.keep_real_loans(&mut report, cgroups);
        Report {
            state: state.into(),
            synchronized: self.is_synchronized,
            kubelet: Some(self.kubelet.report()),
            enforcement: enforcement.into(),
            stale_records: self.stale_records(now),
            time: now.as_secs(),
            ..report
        }
    }
}
