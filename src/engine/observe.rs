//! Step 1: reads as much of the node as an input calls for. The ledger is not changed here.

use std::collections::BTreeSet;

use super::enforce::Exit;
use super::ledger::{Entry, Mode, Readings};
use super::model::{CgroupPath, Container, CpuSet, Id, Isolation, Phase, Pod, Resources, Time, Topology};
use super::recovery::{self, Survey};
use super::{Cgroups, Devices, Engine, Event, Input, KubeletSettings, ListedContainer, Listing, sandboxes};

/// What the node shows that no event has said.
#[derive(Default)]
pub(super) struct Observed {
    pub is_audit: bool,
    /// Given when it has changed.
    pub topology: Option<Topology>,
    /// The CPUs that pods can use, if that was read. It is empty while the pods' root cgroup is not known.
    pub pods_cpuset: Option<CpuSet>,
    /// The cpuset of kubelet's system partition, if that was read. It is empty where there is none.
    pub system_cpuset: Option<CpuSet>,
    pub kernel_keeps_affinity: bool,
    pub can_write_cgroups: bool,
    /// The counters of shared containers, at an audit.
    pub shared_usage: Option<Readings>,
    /// The counters of the containers that lend, when a sample is due.
    pub owner_usage: Option<Readings>,
    pub exits: Vec<Exit>,
    pub has_read_all_cgroups: bool,
    /// The UID of a pod that has turned out to run in a sandbox.
    pub new_sandbox: Option<Id>,
    /// By UID: pods without a live container whose cgroup is gone.
    pub deleted_pods: BTreeSet<Id>,
    /// Resizes that will not be confirmed, each with whether the runtime has applied it.
    pub unconfirmed_resizes: Vec<(Id, bool)>,
    /// Given when the ledger has to be rebuilt.
    pub survey: Option<Survey>,
}

/// Which containers' cgroups to read.
enum Scope {
    Nothing,
    One(Id),
    /// Whether pinned containers have exited and empty pods are gone. A late event must not keep their CPUs from a new one.
    ExitsOfPinned,
    All,
}

impl Engine {
    pub(super) fn observe(
        &mut self,
        now: Time,
        input: &mut Input,
        cgroups: &mut dyn Cgroups,
        devices: &dyn Devices,
    ) -> Observed {
        let mut observed = Observed {
            kernel_keeps_affinity: cgroups.keeps_affinity(),
            can_write_cgroups: cgroups.obstacle().is_none(),
            ..Observed::default()
        };
        let pods_root_before = self.pods_root.clone();
        match input {
            Input::Event(event) => self.observe_event(now, event, &mut observed, cgroups, devices),
            Input::Connected(quirks) => self.enforcer.connected(*quirks),
            Input::Disconnected => {
                self.is_synchronized = false;
                self.enforcer.disconnected();
            }
            Input::CallReturned { succeeded } => self.enforcer.call_returned(*succeeded, now),
            Input::Kubelet(settings) => observed.survey = self.observe_kubelet(settings, cgroups),
            Input::Stopping => self.is_synchronized = false,
            Input::Tick | Input::Sample | Input::Reload(_) | Input::Hotplug(_) | Input::UnpinAll => {}
        }

        // The audit goes along with whichever input comes first, so a busy node cannot put it off.
        observed.is_audit = self.is_synchronized && observed.survey.is_none() && now >= self.next_audit;
        if observed.is_audit {
            self.next_audit = now + self.audit_interval;
            self.give_up_on_overdue_events(&mut observed, cgroups);
        }
        observed.topology = self.observe_topology(input, &observed, devices);
        if observed.is_audit || self.pods_root != pods_root_before || observed.topology.is_some() {
            observed.pods_cpuset = Some(self.observe_pods_cpuset(now, &observed, cgroups));
        }

        observed.system_cpuset = self.observe_system_partition(input, &observed, cgroups);
        self.observe_usage(now, &mut observed, cgroups);

        match self.scope(input, &observed) {
            Scope::Nothing => {}
            Scope::One(id) => observed.exits.extend(self.enforcer.read_cgroup(&id, now, cgroups)),
            Scope::ExitsOfPinned => {
                for entry in self.ledger.entries().filter(|entry| !entry.held().is_empty()) {
                    observed.exits.extend(self.enforcer.find_exited(&entry.container.id, cgroups));
                }
                observed.deleted_pods = self.deleted_pods(&observed.exits, cgroups);
            }
            Scope::All => {
                observed.exits = self.enforcer.read_all(now, cgroups);
                observed.has_read_all_cgroups = true;
                observed.deleted_pods = self.deleted_pods(&observed.exits, cgroups);
            }
        }
        if let Input::Event(Event::PostStart(container) | Event::PostResize(container)) = input {
            self.enforcer.settle_doubt(&container.id, &container.resources);
        }
        observed
    }

    /// Runtimes lose updates, and other programs write cgroups. So whenever a container may be about to run on CPUs
    /// that are newly its own, every cgroup is read, to be sure that all its neighbours have left.
    fn scope(&self, input: &Input, observed: &Observed) -> Scope {
        if observed.survey.is_some() {
            // The survey has just read them all.
            return Scope::Nothing;
        }
        if matches!(input, Input::Sample) && !observed.is_audit {
            return Scope::Nothing;
        }
        if observed.is_audit {
            return Scope::All;
        }
        let event = match input {
            Input::Event(event) => event,
            Input::Reload(_) | Input::Hotplug(_) | Input::UnpinAll | Input::CallReturned { .. } => return Scope::All,
            _ => return Scope::Nothing,
        };
        let Some(container) = event.container() else { return Scope::Nothing };
        let entry = self.ledger.get(&container.id);
        let is_pinned = match entry {
            Some(entry) => entry.grant().is_some(),
            None => self.ledger.requested_cpus(container).is_ok(),
        };
        match event {
            Event::Create(_) if is_pinned => Scope::ExitsOfPinned,
            Event::Create(_) => Scope::Nothing,
            Event::Start(_) if is_pinned => Scope::All,
            Event::Resize(..) | Event::PostResize(_) if container.may_be_pinned() => Scope::All,
            // Its earlier events were missed, so it may be running already.
            _ if is_pinned && entry.is_none() => Scope::All,
            _ => Scope::One(container.id.clone()),
        }
    }

    fn observe_event(
        &mut self,
        now: Time,
        event: &mut Event,
        observed: &mut Observed,
        cgroups: &mut dyn Cgroups,
        devices: &dyn Devices,
    ) {
        self.enforcer.request_arrived(now);
        if let Event::Synchronize(listing) = event {
            for listed in &mut listing.containers {
                self.look_up_new_container(&mut listed.container, cgroups, devices);
            }
            for pod in &mut listing.pods {
                pod.isolation = self.ledger.policy().sandbox_handlers.isolation(&pod.handler);
            }
            let detected = sandboxes::mark_listed(&mut listing.containers, &self.checkpoint(), cgroups);
            for listed in listing.containers.iter().filter(|listed| detected.contains(&listed.container.pod.uid)) {
                if self.ledger.mode() == Mode::Active {
                    self.enforcer.release_from_own_cgroup(&listed.container, cgroups);
                }
            }
            self.is_synchronized = true;
            observed.survey =
                Some(recovery::survey(std::mem::take(listing), &self.saved, &self.ledger, &mut self.enforcer, cgroups));
            return;
        }

        let phase = event.phase();
        let Some(container) = event.container_mut() else { return };
        let known_phase = self.ledger.get(&container.id).map(|entry| entry.phase);
        if known_phase.is_none() {
            self.look_up_new_container(container, cgroups, devices);
        }
        // A container that is first heard of in a resize is taken to be running.
        self.enforcer.advance(container, phase.or(known_phase).unwrap_or(Phase::Running));
        match event {
            Event::Start(container) => observed.new_sandbox = self.detect_sandbox(container, cgroups),
            Event::PostResize(container) => self.enforcer.resize_confirmed(&container.id, &container.resources),
            Event::Resize(container, _) => {
                // kubelet sends one resize at a time, so the one before will not be confirmed any more.
                if let Some(entry) = self.ledger.get(&container.id).filter(|entry| entry.is_resizing()) {
                    let applied = resize_was_applied(entry, Some(&container.resources), cgroups);
                    observed.unconfirmed_resizes.push((container.id.clone(), applied));
                    self.enforcer.resize_unconfirmed(&container.id);
                }
            }
            _ => {}
        }
    }

    /// Returns the UID of the container's pod if that turns out to run in a sandbox.
    fn detect_sandbox(&mut self, started: &Container, cgroups: &mut dyn Cgroups) -> Option<Id> {
        let container = self.ledger.get(&started.id).map_or(started, |entry| &entry.container);
        let members = || self.ledger.entries_of_pod(&container.pod.uid).map(|entry| &entry.container);
        let siblings = || members().filter(|other| other.id != container.id);
        if self.ledger.mode() != Mode::Active || !sandboxes::starts_in_sandbox(container, siblings(), cgroups) {
            return None;
        }
        for member in siblings().chain([container]) {
            self.enforcer.release_from_own_cgroup(member, cgroups);
        }
        Some(container.pod.uid.clone())
    }

    /// Looks up what the runtime does not say of a container that is new, and learns where the pods' cgroups are.
    fn look_up_new_container(&mut self, container: &mut Container, cgroups: &mut dyn Cgroups, devices: &dyn Devices) {
        container.pod.isolation = self.ledger.policy().sandbox_handlers.isolation(&container.pod.handler);
        // A restart is looked at afresh, since an instance that has exited has an empty cgroup too.
        let is_detected = |entry: &Entry| {
            entry.container.pod.isolation == Isolation::Detected && entry.container.name != container.name
        };
        if !container.is_sandboxed() && self.ledger.entries_of_pod(&container.pod.uid).any(is_detected) {
            container.pod.isolation = Isolation::Detected;
        }
        if container.may_be_pinned() {
            container.pod.weight = container.pod.cgroup.as_ref().and_then(|cgroup| cgroups.weight(cgroup));
        }
        // It is done for a shared container too, because a resize or a reload can pin it or give it a home.
        if !container.devices.is_empty() {
            container.locality = devices.locate(&container.devices);
        }
        if let Some((_, root)) = container.pod.cgroup.as_ref().and_then(CgroupPath::pod_class) {
            self.pods_root = Some(root);
        }
    }

    /// If corepin is to take over from kubelet's static policy, surveys the containers as at a Synchronize.
    fn observe_kubelet(&mut self, settings: &KubeletSettings, cgroups: &mut dyn Cgroups) -> Option<Survey> {
        self.kubelet.update(settings);
        let takes_over = self.ledger.mode() == Mode::Standby && !self.kubelet.requires_standby();
        if !takes_over || !self.is_synchronized {
            return None;
        }
        let listed =
            |entry: &Entry| ListedContainer { container: entry.container.clone(), phase: entry.phase, created_at: 0 };
        let listing = Listing {
            pods: self.ledger.pods().cloned().collect(),
            containers: self.ledger.entries().map(listed).collect(),
        };
        Some(recovery::survey(listing, &self.saved, &self.ledger, &mut self.enforcer, cgroups))
    }

    fn give_up_on_overdue_events(&mut self, observed: &mut Observed, cgroups: &mut dyn Cgroups) {
        for id in self.ledger.overdue_starts() {
            self.enforcer.start_unconfirmed(&id);
        }
        for entry in self.ledger.overdue_resizes() {
            let id = &entry.container.id;
            observed.unconfirmed_resizes.push((id.clone(), resize_was_applied(entry, None, cgroups)));
            self.enforcer.resize_unconfirmed(id);
        }
    }

    /// containerd sends no event for a pod that is older than its own last restart, and goes on listing a stopped
    /// pod for a while. But its pause container exits, and kubelet removes its cgroup before it lets the pod go.
    fn deleted_pods(&self, exits: &[Exit], cgroups: &mut dyn Cgroups) -> BTreeSet<Id> {
        let is_deleted = |pod: &Pod| {
            if self.enforcer.pause_container_has_exited(&pod.uid, cgroups) {
                return true;
            }
            let Some(cgroup) = &pod.cgroup else { return false };
            // Without its parent, it is all cgroups that are out of reach.
            !cgroups.exists(cgroup) && cgroup.parent().is_some_and(|parent| cgroups.exists(&parent))
        };
        let has_exited = |entry: &Entry| exits.iter().any(|exit| exit.id == entry.container.id);
        let pods_of_exited = exits.iter().filter_map(|exit| Some(&self.ledger.get(&exit.id)?.container.pod));
        let emptied = pods_of_exited.filter(|pod| self.ledger.entries_of_pod(&pod.uid).all(has_exited));
        self.ledger.empty_pods().chain(emptied).filter(|pod| is_deleted(pod)).map(|pod| pod.uid.clone()).collect()
    }
}

/// Whether the runtime has applied a resize that it never confirmed: by the cgroup, or else by what it has `reported`.
fn resize_was_applied(entry: &Entry, reported: Option<&Resources>, cgroups: &mut dyn Cgroups) -> bool {
    let old = entry.confirmed_resources();
    let new = &entry.container.resources;
    let cgroup = entry.container.cgroup.as_ref();
    if old.shares == new.shares {
        // Only a limit has changed. Without a quota to go by, the likelier outcome is taken.
        let quota = cgroup.and_then(|cgroup| cgroups.quota(cgroup)).and_then(|quota| quota.micros);
        return quota.is_none() || quota == new.quota;
    }
    match cgroup.and_then(|cgroup| cgroups.weight(cgroup)) {
        Some(weight) => weight.fits_container(new.shares) && !weight.fits_container(old.shares),
        None => reported.is_some_and(|reported| reported.shares == new.shares),
    }
}
