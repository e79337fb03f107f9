//! Removes the CFS quota from a pod's own cgroup, and puts it back. NRI cannot do either, so it is always written.

use std::collections::{BTreeMap, BTreeSet};

use super::{Pass, Recheck};
use crate::engine::model::{Change, ContainerId, Millicores, PodQuota, PodTarget, PodUid, Quota};
use crate::engine::node::{CgroupError, Cgroups};

/// On cgroup v2, sizes that are this close can have the same weight.
const WEIGHT_STEP: Millicores = Millicores(26);

/// Only pods whose quota corepin may remove are here.
#[derive(Default)]
pub(super) struct PodQuotas(BTreeMap<PodUid, PodState>);

#[derive(Default)]
struct PodState {
    /// The target that was enforced last.
    target: Option<PodTarget>,
    /// kubelet's quota, while the cgroup may be without it.
    removed: Option<Quota>,
    /// `removed` is from before a Synchronize, and kubelet may have resized the pod since.
    may_be_outdated: bool,
    write_error: Option<String>,
}

impl PodQuotas {
    pub fn removed(&self) -> BTreeMap<PodUid, Quota> {
        self.0.iter().filter_map(|(uid, pod)| Some((uid.clone(), pod.removed?))).collect()
    }

    pub fn restore(&mut self, removed: &BTreeMap<PodUid, Quota>) {
        let state = |quota: &Quota| PodState { removed: Some(*quota), may_be_outdated: true, ..PodState::default() };
        self.0 = removed.iter().map(|(uid, quota)| (uid.clone(), state(quota))).collect();
    }

    pub fn write_error(&self) -> Option<&str> {
        self.0.values().find_map(|pod| pod.write_error.as_deref())
    }

    /// systemd is not told of writes to the pods whose UIDs are in `files_only`.
    pub fn enforce(&mut self, pass: &Pass<'_>, files_only: &BTreeSet<&str>, cgroups: &mut dyn Cgroups) {
        let targets = &pass.targets.pods;
        self.0
            .retain(|uid, pod| targets.get(uid).is_some_and(|target| pod.removed.is_some() || may_be_removed(target)));
        for (uid, target) in targets {
            if !may_be_removed(target) && !self.0.contains_key(uid) {
                continue;
            }
            let pod = self.0.entry(uid.clone()).or_default();
            let is_rechecked = match &pass.seen.recheck {
                Recheck::Nothing => false,
                Recheck::Pod(rechecked) => rechecked == uid,
                Recheck::Everything => true,
            };
            if is_rechecked || pod.target.as_ref() != Some(target) {
                pod.enforce(target, pass, files_only.contains(&**uid), cgroups);
            }
        }
    }
}

/// Whether the pod's quota may have to be removed, or may have been by a process whose state file is lost.
fn may_be_removed(target: &PodTarget) -> bool {
    matches!(target.quota, PodQuota::UnlimitedIfAtLeast(_)) || target.assumed_limit.is_some()
}

impl PodState {
    fn enforce(&mut self, target: &PodTarget, pass: &Pass<'_>, files_only: bool, cgroups: &mut dyn Cgroups) {
        self.target = Some(target.clone());
        self.write_error = None;
        let Some(found) = cgroups.quota(&target.cgroup) else { return };
        let is_unlimited = found.micros.is_none();
        if let Some(shown) = target.assumed_limit.filter(|_| self.may_be_outdated && target.weight_agrees) {
            self.removed.take_if(|saved| saved.limit().is_some_and(|limit| limit.0.abs_diff(shown.0) > WEIGHT_STEP.0));
            self.may_be_outdated = false;
        }
        self.may_be_outdated &= is_unlimited;
        // A quota on the cgroup is kubelet's latest, so it outranks what was remembered.
        let assumed = target.assumed_limit.map(|limit| Quota::of_limit(limit, found.period));
        let kubelets = if is_unlimited { self.removed.or(assumed) } else { Some(found) };
        let Some(kubelets) = kubelets else { return };
        // The remembered quota can be from before a resize that was not saved.
        // On cgroup v1 that would even fail the containers' quotas.
        let is_too_low = kubelets.limit() < Some(target.least_limit);
        let to_restore = if is_too_low { Quota::of_limit(target.least_limit, kubelets.period) } else { kubelets };

        let should_be_unlimited = match target.quota {
            PodQuota::Unchanged => is_unlimited,
            // The quota may come from a resize that corepin could not hear of, so the target may be outdated.
            PodQuota::UnlimitedIfAtLeast(_) if !is_unlimited && !pass.is_synchronized => false,
            PodQuota::UnlimitedIfAtLeast(least) => to_restore.limit() >= Some(least),
            PodQuota::Limited => false,
        };
        // It is remembered until the cgroup is found with its quota, so a write that fails or is undone is repeated.
        self.removed = (should_be_unlimited || is_unlimited).then_some(kubelets);
        if should_be_unlimited == is_unlimited {
            return;
        }
        let quota = if should_be_unlimited { Quota { micros: None, period: found.period } } else { to_restore };
        let change = Change::of_quota(ContainerId::default(), quota);
        let written = if files_only {
            cgroups.write_files(&target.cgroup, &change)
        } else {
            cgroups.write(&target.cgroup, &change)
        };
        if let Err(CgroupError::Failed(why)) = written {
            self.write_error = Some(why);
        }
    }
}
