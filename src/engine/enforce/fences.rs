//! Writes the fences, and puts back what each cgroup had when its fence ends.

use std::collections::{BTreeMap, BTreeSet};

use super::Pass;
use crate::engine::model::{CgroupPath, CpuSet, Fence, FenceTargets, Qos, SavedFence, SavedFences};
use crate::engine::node::{CgroupError, Cgroups};

/// How many of its own values corepin remembers for one cgroup while systemd has not caught up.
const MOST_REMEMBERED: usize = 16;

#[derive(Default)]
pub(super) struct Fences {
    /// `None` before the first Synchronize. Until then the lack of grants does not mean that no fence is needed.
    saved: Option<SavedFences>,
    /// What was enforced last, and below which root of the pods.
    enforced: Option<(FenceTargets, Option<CgroupPath>)>,
    /// What this process has told systemd of each cgroup.
    told: BTreeMap<CgroupPath, CpuSet>,
    gaps: BTreeMap<CgroupPath, Vec<Gap>>,
    error: Option<String>,
}

/// Exclusive CPUs that a fence has to let through.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    /// The host would have too few others.
    TooFewLeft(CpuSet),
    /// The administrator has bound this cgroup to them.
    BoundTo(CpuSet, CgroupPath),
}

/// What one cgroup holds, and should hold. An empty set is no cpuset.
struct Step {
    cgroup: CgroupPath,
    found: CpuSet,
    original: CpuSet,
    for_systemd: CpuSet,
    for_file: CpuSet,
}

impl Fences {
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    pub fn gaps(&self) -> BTreeSet<&Gap> {
        self.gaps.values().flatten().collect()
    }

    pub fn enforce(&mut self, pass: &Pass<'_>, cgroups: &mut dyn Cgroups) {
        let targets = &pass.targets.fences;
        let is_enforced =
            |(before, root): &(FenceTargets, Option<CgroupPath>)| before == targets && root.as_ref() == pass.pods_root;
        let has_nothing_to_do = !pass.seen.has_read_all && self.enforced.as_ref().is_some_and(is_enforced);
        if !cgroups.can_fence() || has_nothing_to_do || (self.saved.is_none() && !pass.is_synchronized) {
            return;
        }
        self.error = None;
        let mut saved = self.saved.take().unwrap_or_else(|| cgroups.saved_fences());
        let wanted = pass.pods_root.map(|root| wanted_fences(targets, root, cgroups)).unwrap_or_default();
        self.gaps.clear();

        let mut steps = Vec::new();
        for cgroup in wanted.keys().chain(saved.keys()).cloned().collect::<BTreeSet<_>>() {
            match self.plan(&cgroup, wanted.get(&cgroup).copied(), saved.get(&cgroup), targets, cgroups) {
                Ok(step) => steps.push(step),
                // What is saved of it stays, because systemd gives a unit that starts again its last fence.
                Err(CgroupError::Missing) => drop(self.told.remove(&cgroup)),
                Err(CgroupError::Failed(why)) => self.error = Some(why),
            }
        }
        let systemd_has_caught_up = !cgroups.has_pending_writes();
        steps.retain(|step| self.remember(step, systemd_has_caught_up, &targets.isolated, &mut saved));

        let is_saved = cgroups.save_fences(&saved).map_err(|error| self.error = Some(error.to_string())).is_ok();
        for mut step in steps {
            if !is_saved {
                // A new fence could not be undone after a crash, and the old one would go out of date.
                (step.for_file, step.for_systemd) = (step.original.clone(), step.original.clone());
            }
            if let Err(CgroupError::Failed(why)) = self.write(step, targets, cgroups) {
                self.error = Some(why);
            }
        }
        self.saved = Some(saved);
        self.enforced = Some((targets.clone(), pass.pods_root.cloned()));
    }

    fn plan(
        &mut self,
        cgroup: &CgroupPath,
        fence: Option<&Fence>,
        saved: Option<&SavedFence>,
        targets: &FenceTargets,
        cgroups: &dyn Cgroups,
    ) -> Result<Step, CgroupError> {
        let mut found = cgroups.cpus(cgroup)?;
        if targets.possible.is_subset(&found) {
            found = CpuSet::new();
        }
        let is_ours = |saved: &&SavedFence| saved.written.contains(&found);
        let original = saved.filter(is_ours).map_or(&found, |saved| &saved.original).clone();
        let (mut for_systemd, mut for_file) = (original.clone(), original.clone());
        if let Some(fence) = fence {
            let allowed = (&original & &targets.online).non_empty().unwrap_or_else(|| targets.online.clone());
            let cpus = self.cpus_for(cgroup, fence, &allowed, targets, cgroups);
            let with_borrowed = &cpus | &(&fence.borrowed & &allowed);
            let unless_all = |cpus: CpuSet| if cpus == allowed { original.clone() } else { cpus };
            (for_systemd, for_file) = (unless_all(cpus), unless_all(with_borrowed));
        }
        Ok(Step { cgroup: cgroup.clone(), found, original, for_systemd, for_file })
    }

    fn cpus_for(
        &mut self,
        cgroup: &CgroupPath,
        fence: &Fence,
        allowed: &CpuSet,
        targets: &FenceTargets,
        cgroups: &dyn Cgroups,
    ) -> CpuSet {
        let mut cpus = fence.within(allowed, &targets.isolated);
        // Below kubelet's cgroups all cpusets are corepin's own, and keep everyone off whatever is let through.
        if cgroup.class_of_pods().is_some() {
            return cpus;
        }
        let mut gaps = Vec::new();
        match (&cpus - &fence.cpus).non_empty() {
            Some(added) if *allowed == targets.online => gaps.push(Gap::TooFewLeft(added)),
            Some(added) => gaps.push(Gap::BoundTo(added, cgroup.clone())),
            None => {}
        }
        // The kernel would move a service that has none of its CPUs left to all the others, and say nothing.
        let without_them = cpus.clone();
        for (service, bound_to) in cgroups.bound_below(cgroup) {
            if let Some(bound_to) = (&bound_to & allowed).non_empty().filter(|own| !own.intersects(&without_them)) {
                cpus |= &bound_to;
                gaps.push(Gap::BoundTo(bound_to, service));
            }
        }
        self.gaps.insert(cgroup.clone(), gaps);
        cpus
    }

    /// Enters the step's values in `saved`. Returns false if nothing is left to do about its cgroup.
    fn remember(
        &mut self,
        step: &Step,
        systemd_has_caught_up: bool,
        isolated: &CpuSet,
        saved: &mut SavedFences,
    ) -> bool {
        let was_fenced = saved.contains_key(&step.cgroup);
        let is_told = self.told.get(&step.cgroup) == Some(&step.for_systemd);
        let is_settled = step.found == step.for_file && is_told && systemd_has_caught_up;
        if step.for_systemd == step.original && (is_settled || !was_fenced) {
            saved.remove(&step.cgroup);
            self.told.remove(&step.cgroup);
            return false;
        }
        let entry = saved.entry(step.cgroup.clone()).or_default();
        entry.original = step.original.clone();
        if is_settled {
            entry.written.clear();
        }
        for cpus in [&step.for_systemd, &(&step.for_file - isolated), &step.for_file] {
            if !cpus.is_empty() && !entry.written.contains(cpus) {
                entry.written.push(cpus.clone());
            }
        }
        // A systemd that does not answer still has the oldest, and the file has the newest.
        while entry.written.len() > MOST_REMEMBERED {
            entry.written.remove(MOST_REMEMBERED / 2);
        }
        true
    }

    fn write(&mut self, step: Step, targets: &FenceTargets, cgroups: &mut dyn Cgroups) -> Result<(), CgroupError> {
        let Step { cgroup, found, original, for_systemd, for_file } = step;
        // Threads that have to leave their CPU may be put on any other, and would never be moved off an isolated one.
        if found != for_file
            && for_file != original
            && for_file.intersects(&targets.isolated)
            && let Some(ordinary) = (&for_file - &targets.isolated).non_empty()
            && cgroups.bound_below(&cgroup).iter().all(|(_, bound_to)| bound_to.intersects(&ordinary))
        {
            cgroups.write_fence(&cgroup, &ordinary)?;
        }
        if found != for_file {
            match cgroups.write_fence(&cgroup, &for_file) {
                // Up to Linux 6.12 at least, a cgroup with processes cannot go back to having no cpuset.
                Err(CgroupError::Failed(_)) if for_file.is_empty() => {
                    cgroups.write_fence(&cgroup, &targets.possible)?
                }
                outcome => outcome?,
            }
        }
        // If someone else has changed the file, it may have been through systemd.
        let is_loan = found != original && for_systemd.is_subset(&found);
        if self.told.get(&cgroup) != Some(&for_systemd) || (found != for_file && !is_loan) {
            cgroups.tell_systemd_of_fence(&cgroup, &for_systemd);
            self.told.insert(cgroup, for_systemd);
        }
        Ok(())
    }
}

/// The host's cgroups are all those beside the pods' root cgroup, and beside each of its ancestors.
fn wanted_fences<'a>(
    targets: &'a FenceTargets,
    pods_root: &CgroupPath,
    cgroups: &dyn Cgroups,
) -> BTreeMap<CgroupPath, &'a Fence> {
    let mut wanted = BTreeMap::new();
    if let Some(fence) = &targets.host {
        for holds_pods in std::iter::successors(Some(pods_root.clone()), CgroupPath::parent) {
            for cgroup in cgroups.children(holds_pods.parent().as_ref()) {
                let is_exempt = targets.unfenced.iter().any(|name| name == cgroup.name());
                // After a change of the cgroup driver, a second root of the pods is left.
                if cgroup != holds_pods && !cgroup.is_pods_root() && !is_exempt {
                    wanted.insert(cgroup, fence);
                }
            }
        }
    }
    for (qos, fence) in [(Qos::Burstable, &targets.burstable), (Qos::BestEffort, &targets.best_effort)] {
        wanted.extend(fence.as_ref().and_then(|fence| Some((pods_root.of_class(qos)?, fence))));
    }
    wanted
}
