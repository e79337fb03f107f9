//! Reads the containers' cgroups, which is how lost updates, lost stop events and sandboxes come to light.

use super::{Observed, sandboxes};
use crate::engine::enforce::{CgroupReading, Recheck};
use crate::engine::ledger::{End, Entry, Mode};
use crate::engine::model::{Container, ContainerId, Phase, Pod, PodUid, Resources, Time};
use crate::engine::{Cgroups, Engine, Event, Input};

/// Which containers' cgroups to read.
#[derive(PartialEq)]
enum Scope {
    Nothing,
    /// That of the event's container.
    Own,
    /// Only whether pinned containers have exited. A late stop event must not keep their CPUs from a new container.
    ExitsOfPinned,
    All,
}

impl Engine {
    pub(super) fn observe_containers(&self, now: Time, observed: &mut Observed, cgroups: &dyn Cgroups) {
        let containers = &self.decider.ledger.containers;
        let event = if let Input::Event(event) = &observed.input { Some(event) } else { None };
        let seen = &mut observed.seen;
        if let Some(Event::Start(container)) = event {
            seen.newly_sandboxed = self.detect_sandbox(container, cgroups);
            observed.new_sandbox = seen.newly_sandboxed.first().map(|member| member.pod.uid.clone());
        }
        // This event can come after the container's stop, which corepin forgets when it restarts.
        if let Some(Event::PostStart(container)) = event
            && containers.get(&container.id).is_none()
            && let Some(end) = sandboxes::end_of_unseen(container, cgroups)
        {
            observed.exits.push((container.id.clone(), end));
        }
        // kubelet sends one resize at a time, so the one before will not be confirmed any more.
        if let Some(Event::Resize(container, _)) = event
            && let Some(entry) = containers.get(&container.id).filter(|entry| entry.is_resizing())
        {
            seen.unconfirmed_resizes
                .insert(container.id.clone(), resize_was_applied(entry, Some(&container.resources), cgroups));
        }
        for entry in containers.iter().filter(|_| observed.is_audit) {
            let id = &entry.container.id;
            if entry.has_overdue_resize(now) {
                seen.unconfirmed_resizes.entry(id.clone()).or_insert_with(|| resize_was_applied(entry, None, cgroups));
            }
            if entry.phase == Phase::Starting && entry.is_overdue(now) {
                seen.unconfirmed_starts.push(id.clone());
            }
        }

        let scope = self.scope(observed);
        observed.seen.recheck = recheck(observed);
        let readings = &mut observed.seen.readings;
        if scope == Scope::All {
            *readings = self.enforcer.read_all(cgroups);
            observed.seen.has_read_all = true;
        } else if scope == Scope::ExitsOfPinned {
            for (entry, _) in containers.pinned() {
                let id = &entry.container.id;
                readings.extend(self.enforcer.read_liveness(id, cgroups).map(|reading| (id.clone(), reading)));
            }
        }
        if let (Scope::Own | Scope::All, Input::Event(event)) = (&scope, &observed.input)
            && let Some(container) = event.container().filter(|container| !readings.contains_key(&container.id))
        {
            let reading = self.enforcer.read(container, event.phase().unwrap_or(Phase::Running), cgroups);
            readings.extend(reading.map(|reading| (container.id.clone(), reading)));
        }
        for (id, reading) in readings.iter().filter(|(id, reading)| self.enforcer.has_exited(id, reading)) {
            let end = if matches!(reading, CgroupReading::Missing) { End::CgroupGone } else { End::CgroupEmpty };
            observed.exits.push((id.clone(), end));
        }
        if matches!(scope, Scope::All | Scope::ExitsOfPinned) {
            observed.deleted_pods = self.deleted_pods(&observed.exits, cgroups);
        }
    }

    /// Runtimes lose updates, and other programs write cgroups. So whenever a container may be about to run on CPUs
    /// that are newly its own, every cgroup is read, to be sure that all its neighbours have left.
    fn scope(&self, observed: &Observed) -> Scope {
        let event = match &observed.input {
            // The survey has just read them all.
            _ if observed.survey.is_some() => return Scope::Nothing,
            _ if observed.is_audit => return Scope::All,
            Input::Event(event) => event,
            Input::Reload(_) | Input::Hotplug(_) | Input::UnpinAll | Input::CallReturned { .. } => return Scope::All,
            Input::Prepare(_) | Input::Unprepare(_) => return Scope::ExitsOfPinned,
            _ => return Scope::Nothing,
        };
        let Some(container) = event.container() else { return Scope::Nothing };
        let entry = self.decider.ledger.containers.get(&container.id);
        let may_be_pinned = entry.map_or(container.may_be_pinned(), Entry::is_pinned);
        match event {
            Event::Create(_) if may_be_pinned => Scope::ExitsOfPinned,
            Event::Create(_) => Scope::Nothing,
            Event::Start(_) if may_be_pinned => Scope::All,
            Event::Resize(..) | Event::PostResize(_) if container.may_be_pinned() => Scope::All,
            // Its earlier events were missed, so it may be running already.
            _ if may_be_pinned && entry.is_none() => Scope::All,
            _ => Scope::Own,
        }
    }

    /// The containers of the pod, if `started` shows that the pod runs in a sandbox.
    fn detect_sandbox(&self, started: &Container, cgroups: &dyn Cgroups) -> Vec<Container> {
        let ledger = &self.decider.ledger;
        let container = ledger.containers.get(&started.id).map_or(started, |entry| &entry.container);
        let members = ledger.containers.of_pod(&container.pod.uid).map(|entry| &entry.container);
        let siblings: Vec<&Container> = members.filter(|other| other.id != container.id).collect();
        if ledger.mode() != Mode::Active || !sandboxes::starts_in_sandbox(container, &siblings, cgroups) {
            return Vec::new();
        }
        siblings.into_iter().chain([container]).cloned().collect()
    }

    /// containerd sends no event for a pod that is older than its own last restart, and goes on listing a stopped
    /// pod for a while. But the pod's pause container exits, and kubelet removes its cgroup before it lets the pod go.
    fn deleted_pods(&self, exits: &[(ContainerId, End)], cgroups: &dyn Cgroups) -> Vec<PodUid> {
        let is_deleted = |pod: &&Pod| {
            if self.enforcer.pause_container_has_exited(&pod.uid, cgroups) {
                return true;
            }
            let Some(cgroup) = &pod.cgroup else { return false };
            // If its parent is missing too, it is all cgroups that are out of reach.
            !cgroups.exists(cgroup) && cgroup.parent().is_some_and(|parent| cgroups.exists(&parent))
        };
        let ledger = &self.decider.ledger;
        let has_exited = |entry: &Entry| exits.iter().any(|(id, _)| *id == entry.container.id);
        let pods_of_exited = exits.iter().filter_map(|(id, _)| Some(&ledger.containers.get(id)?.container.pod));
        let emptied = pods_of_exited.filter(|pod| ledger.containers.of_pod(&pod.uid).all(has_exited));
        ledger.empty_pods().chain(emptied).filter(is_deleted).map(|pod| pod.uid.clone()).collect()
    }
}

/// kubelet rewrites a pod's quota at times that corepin cannot see, so it is checked at each of the pod's events.
fn recheck(observed: &Observed) -> Recheck {
    match &observed.input {
        _ if observed.is_audit || observed.survey.is_some() => Recheck::Everything,
        Input::Event(Event::PostResizePod(uid)) => Recheck::Pod(uid.clone()),
        Input::Event(event) => event.container().map_or(Recheck::Nothing, |one| Recheck::Pod(one.pod.uid.clone())),
        Input::Reload(_) | Input::Hotplug(_) | Input::UnpinAll => Recheck::Everything,
        _ => Recheck::Nothing,
    }
}

/// Whether the runtime has applied a resize that it never confirmed: by the cgroup, or else by what it has `reported`.
fn resize_was_applied(entry: &Entry, reported: Option<&Resources>, cgroups: &dyn Cgroups) -> bool {
    let (old, new) = (entry.confirmed_resources(), &entry.container.resources);
    let cgroup = entry.container.cgroup.as_ref();
    let quota = cgroup.and_then(|cgroup| cgroups.quota(cgroup)).and_then(|quota| quota.micros);
    if old.shares == new.shares {
        // Only a limit has changed. Without a quota to go by, the likelier outcome is taken.
        return quota.is_none() || quota == new.quota;
    }
    match cgroup.and_then(|cgroup| cgroups.weight(cgroup)) {
        // Runtimes have two formulas for the weight, and one's weight for the old size can be the other's for the new.
        Some(weight) if weight.fits_container(old.shares) => {
            weight.fits_container(new.shares) && quota.is_some() && quota == new.quota
        }
        Some(weight) => weight.fits_container(new.shares),
        None => reported.is_some_and(|reported| reported.shares == new.shares),
    }
}
