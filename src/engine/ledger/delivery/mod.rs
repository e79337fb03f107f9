//! The gap between what a container should have and what the runtime and the kernel are believed to hold.

mod cgroups;
mod updates;

use std::borrow::Cow;

use super::{Entry, Ledger, Mode, Phase};
use crate::engine::model::policy::QuotaPolicy;
use crate::engine::model::{CpuSet, Id, NodeSet, Quota, Resources, Time};

/// New values for one container. `None` leaves a value alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub id: Id,
    pub cpus: Option<CpuSet>,
    pub mems: Option<NodeSet>,
    pub quota: Option<Quota>,
}

/// `None` is "not known". Empty `cpus` are "all".
#[derive(Clone, Debug, Default)]
struct Belief {
    cpus: Option<CpuSet>,
    mems: Option<NodeSet>,
    quota_off: Option<bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Delivery {
    /// The runtime's record of the container.
    record: Belief,
    cgroup: Belief,
    /// An update was sent, and the cgroup has not been seen to match since.
    unconfirmed: bool,
    /// An update was sent in one of the windows in which runtimes lose them.
    in_doubt: bool,
    /// Send the cpuset again even though the record looks right.
    resend: bool,
    /// Until then, the record may keep a quota that the cgroup has lost.
    quota_shown_until: Time,
    /// corepin has taken its quota away at some time, and so owes it back.
    pub(super) quota_touched: bool,
    /// Its cgroup has been seen, so its absence means that the container is gone.
    pub seen: bool,
    /// Its cgroup has been seen with processes, which under a sandboxing runtime it may never have.
    pub populated: bool,
    /// A write to its cgroup has worked.
    pub written: bool,
    pub write_failed: bool,
}

impl Change {
    pub fn is_empty(&self) -> bool {
        self.cpus.is_none() && self.mems.is_none() && self.quota.is_none()
    }
}

impl Belief {
    fn apply(&mut self, change: &Change) {
        for (held, new) in [(&mut self.cpus, &change.cpus), (&mut self.mems, &change.mems)] {
            if new.is_some() {
                held.clone_from(new);
            }
        }
        self.quota_off = change.quota.map(|quota| quota.micros.is_none()).or(self.quota_off);
    }
}

impl Delivery {
    pub(super) fn reported(resources: &Resources) -> Self {
        let belief = Belief {
            cpus: Some(resources.cpus.clone()),
            mems: Some(resources.mems.clone()),
            quota_off: Some(resources.quota_removed),
        };
        Self { record: belief.clone(), cgroup: belief, ..Self::default() }
    }

    /// Adds what the cgroup held at a Synchronize.
    pub(super) fn observed(&mut self, cpus: &CpuSet, quota_off: Option<bool>) {
        self.seen = true;
        if self.record.cpus.as_ref() != Some(cpus) && !self.record.cpus.as_ref().is_some_and(CpuSet::is_empty) {
            // One of the two missed a change, and so may have systemd.
            (self.cgroup.cpus, self.resend) = (None, true);
        } else {
            self.cgroup.cpus = Some(cpus.clone());
        }
        self.cgroup.quota_off = quota_off.or(self.cgroup.quota_off);
    }

    /// kubelet's request is about to pass through.
    pub(super) fn overwritten_by(&mut self, asked: &Resources) {
        for belief in [&mut self.record, &mut self.cgroup] {
            belief.cpus = asked.cpus.clone().non_empty().or(belief.cpus.take());
            belief.quota_off = asked.quota.map(|_| false).or(belief.quota_off);
        }
        self.quota_shown_until = Time::ZERO;
    }

    /// The container has left a window in which updates get lost, with `reported` on record.
    pub(super) fn confirmed_by(&mut self, reported: &Resources) {
        if std::mem::take(&mut self.in_doubt) {
            self.record = Self::reported(reported).record;
            self.resend |= !self.seen;
        }
    }

    pub(super) fn forget(&mut self) {
        let unknown = Belief { quota_off: (!self.quota_touched).then_some(false), ..Belief::default() };
        (self.record, self.cgroup, self.in_doubt) = (unknown.clone(), unknown, false);
    }

    /// Whether the runtime would put the container back on CPUs, nodes or a quota that it has lost.
    pub fn record_is_harmful(&self, change: &Change) -> bool {
        let too_wide =
            |wanted: &CpuSet| !self.record.cpus.as_ref().is_some_and(|r| !r.is_empty() && r.is_subset(wanted));
        change.cpus.as_ref().is_some_and(too_wide) || change.mems.is_some() || change.quota.is_some()
    }
}

impl Ledger {
    pub fn wanted_cpus<'a>(&self, entry: &'a Entry, shared: &'a CpuSet) -> Cow<'a, CpuSet> {
        match entry.seat.grant() {
            Some(grant) => Cow::Borrowed(&grant.cpus),
            // On its way out of the exclusive pool it may have what it is about to give up.
            None if entry.is_resizing() => Cow::Owned(self.shared_without(&(&self.exclusive - &entry.held()))),
            None => Cow::Borrowed(shared),
        }
    }

    pub fn wants_quota_off(&self, entry: &Entry) -> bool {
        self.policy.quota == QuotaPolicy::Remove && entry.seat.grant().is_some()
    }

    /// Whether corepin has any business with the container's quota.
    pub fn minds_quota(&self, entry: &Entry) -> bool {
        entry.container.resources.quota.is_some() && (entry.delivery.quota_touched || self.wants_quota_off(entry))
    }

    /// No cpuset at all is as good as one with every CPU.
    pub fn same_cpus(&self, held: &CpuSet, wanted: &CpuSet) -> bool {
        held == wanted || (held.is_empty() && *wanted == self.machine)
    }

    fn gap(&self, entry: &Entry, belief: &Belief, shared: &CpuSet, force_cpus: bool) -> Option<Change> {
        if self.mode == Mode::Standby {
            return None;
        }
        let wanted = self.wanted_cpus(entry, shared);
        let cpus_right = !force_cpus && belief.cpus.as_ref().is_some_and(|held| self.same_cpus(held, &wanted));
        let mems = entry.bound_mems.as_ref().filter(|mems| belief.mems.as_ref() != Some(mems));
        let quota_off = self.wants_quota_off(entry);
        let quota = (self.minds_quota(entry) && belief.quota_off != Some(quota_off)).then(|| {
            let limit = entry.container.resources.limit();
            Quota { micros: limit.micros.filter(|_| !quota_off), ..limit }
        });
        (!cpus_right || mems.is_some() || quota.is_some()).then(|| Change {
            id: entry.container.id.clone(),
            cpus: (!cpus_right).then(|| wanted.into_owned()),
            mems: mems.cloned(),
            quota,
        })
    }

    /// The workload runs. `reported` is the runtime's record, if the post-start event came.
    pub fn started(&mut self, id: &str, reported: Option<&Resources>) {
        self.reach(id, Phase::Running);
        self.edit(id, |entry| match reported {
            // The report is about to be overwritten; the resize's confirmation settles the doubt.
            _ if entry.is_resizing() => {}
            Some(reported) => entry.delivery.confirmed_by(reported),
            None if entry.delivery.in_doubt => entry.delivery.forget(),
            None => {}
        });
    }
}
