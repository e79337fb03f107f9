//! Step 1: reads as much of the node as an input calls for, and returns it as a value. Nothing is changed here.

mod containers;
mod host;
mod sandboxes;

use super::enforce::{Seen, workload_cgroup};
use super::ledger::{End, Entry, Mode};
use super::model::{CgroupPath, Container, ContainerId, Isolation, PodUid, PodsCpuset, Time, Topology};
use super::recovery::{self, Survey};
use super::sharing::{Meters, Readings};
use super::{Cgroups, Devices, Engine, Event, Input, KubeletSettings, ListedContainer, Listing};

/// An input, and what the node shows that the input does not say.
#[derive(Default)]
pub struct Observed {
    /// Its containers have been completed with what the runtime does not say of them.
    pub(super) input: Input,
    pub(super) is_synchronized: bool,
    pub(super) is_audit: bool,
    pub(super) pods_root: Option<CgroupPath>,
    /// Given when it has changed.
    pub(super) topology: Option<Topology>,
    pub(super) pods_cpuset: Option<PodsCpuset>,
    pub(super) kernel_resets_affinity: bool,
    pub(super) can_write_cgroups: bool,
    /// The counters of shared containers, at an audit.
    pub(super) shared_usage: Option<Readings>,
    /// The counters of the containers that lend, when a sample is due.
    pub(super) lender_usage: Option<Readings>,
    /// The containers that have exited, although no event has said so.
    pub(super) exits: Vec<(ContainerId, End)>,
    /// The pods without a live container whose cgroup is gone.
    pub(super) deleted_pods: Vec<PodUid>,
    /// A pod that has turned out to run in a sandbox.
    pub(super) new_sandbox: Option<PodUid>,
    /// Given when the ledger has to be rebuilt.
    pub(super) survey: Option<Survey>,
    /// What the containers' cgroups hold.
    pub(super) seen: Seen,
}

impl Observed {
    /// For a node that exists only on paper, where there is nothing to read.
    pub fn nothing_but(input: Input) -> Self {
        let topology = if let Input::Hotplug(topology) = &input { Some(topology.clone()) } else { None };
        Self { input, topology, ..Self::default() }
    }
}

impl Engine {
    pub(super) fn observe(&self, now: Time, input: Input, cgroups: &dyn Cgroups, devices: &dyn Devices) -> Observed {
        let mut observed = Observed {
            is_synchronized: match input {
                Input::Event(Event::Synchronize(_)) => true,
                Input::Disconnected | Input::Stopping => false,
                _ => self.is_synchronized,
            },
            pods_root: self.pods_root.clone(),
            kernel_resets_affinity: !cgroups.keeps_affinity(),
            can_write_cgroups: cgroups.obstacle().is_none(),
            ..Observed::default()
        };
        observed.input = self.complete(input, &mut observed, cgroups, devices);

        // The audit goes along with whichever input comes first, so a busy node cannot put it off.
        // `MountFailed` comes while a reply is waiting to be sent, which an audit could make out of date.
        let may_audit = observed.survey.is_none() && !matches!(observed.input, Input::MountFailed { .. });
        observed.is_audit = observed.is_synchronized && may_audit && now >= self.schedule.next_audit;
        observed.topology = self.observe_topology(&observed, devices);
        if observed.is_audit || observed.pods_root != self.pods_root || observed.topology.is_some() {
            observed.pods_cpuset = self.observe_pods_cpuset(&observed, cgroups);
        }
        self.observe_containers(now, &mut observed, cgroups);

        let ledger = &self.decider.ledger;
        if observed.is_audit {
            observed.shared_usage = Some(read_usage(Meters::wanted(ledger), cgroups));
        }
        if self.next_sample().is_some_and(|due| now >= due) {
            let lenders = self.decider.sharing.lending.lenders().filter_map(|id| ledger.containers.get(id));
            observed.lender_usage = Some(read_usage(lenders, cgroups));
        }
        observed
    }

    /// Looks up what the runtime does not say of the containers that are new, and surveys those of a Synchronize.
    fn complete(
        &self,
        mut input: Input,
        observed: &mut Observed,
        cgroups: &dyn Cgroups,
        devices: &dyn Devices,
    ) -> Input {
        let ledger = &self.decider.ledger;
        match &mut input {
            Input::Event(Event::Synchronize(listing)) => {
                let mut listing = std::mem::take(listing);
                for listed in &mut listing.containers {
                    self.look_up(&mut listed.container, observed, cgroups, devices);
                }
                for pod in &mut listing.pods {
                    pod.isolation = ledger.policy().sandbox_handlers.isolation(&pod.handler);
                }
                self.survey(listing, observed, cgroups);
            }
            Input::Event(event) => {
                if let Some(container) = event.container_mut().filter(|one| ledger.containers.get(&one.id).is_none()) {
                    self.look_up(container, observed, cgroups, devices);
                }
            }
            Input::Kubelet(settings) if self.is_synchronized && self.would_take_over(settings) => {
                let listed = |entry: &Entry| ListedContainer {
                    container: entry.container.clone(),
                    phase: entry.phase,
                    created_at: 0,
                };
                let containers = ledger.containers.iter().map(listed).collect();
                self.survey(Listing { pods: ledger.pods.iter().cloned().collect(), containers }, observed, cgroups);
            }
            _ => {}
        }
        input
    }

    fn look_up(
        &self,
        container: &mut Container,
        observed: &mut Observed,
        cgroups: &dyn Cgroups,
        devices: &dyn Devices,
    ) {
        let ledger = &self.decider.ledger;
        container.pod.isolation = ledger.policy().sandbox_handlers.isolation(&container.pod.handler);
        container.noted_claims.retain(|_| self.serves_claims);
        // A restart is looked at afresh, since an instance that has exited has an empty cgroup too.
        let is_detected = |sibling: &Entry| {
            sibling.container.pod.isolation == Isolation::Detected && sibling.container.name != container.name
        };
        // Under a plain handler, the sibling is more likely to have exited.
        let may_be_sandboxed = !container.is_sandboxed() && !sandboxes::has_plain_handler(container);
        if may_be_sandboxed && ledger.containers.of_pod(&container.pod.uid).any(is_detected) {
            container.pod.isolation = Isolation::Detected;
        }
        if container.may_be_pinned() {
            container.pod.weight = container.pod.cgroup.as_ref().and_then(|cgroup| cgroups.weight(cgroup));
        }
        // This is done for a shared container too, because a resize or a reload can pin it or give it a home.
        if !container.devices.is_empty() {
            container.locality = devices.locate(&container.devices);
        }
        if let Some((_, root)) = container.pod.cgroup.as_ref().and_then(CgroupPath::pod_class) {
            observed.pods_root = Some(root);
        }
    }

    /// Whether these settings end the standby. The containers are then surveyed as at a Synchronize.
    fn would_take_over(&self, settings: &KubeletSettings) -> bool {
        let mut kubelet = self.decider.kubelet.clone();
        kubelet.update(settings);
        self.decider.ledger.mode() == Mode::Standby && !kubelet.requires_standby()
    }

    fn survey(&self, mut listing: Listing, observed: &mut Observed, cgroups: &dyn Cgroups) {
        observed.seen.newly_sandboxed = sandboxes::mark_listed(&mut listing.containers, &self.checkpoint(), cgroups);
        let survey = recovery::survey(listing, &self.decider.saved, &self.decider.ledger, &self.enforcer, cgroups);
        observed.seen.listed = Some(survey.listed.clone());
        observed.seen.has_read_all = true;
        observed.survey = Some(survey);
    }
}

fn read_usage<'a>(entries: impl Iterator<Item = &'a Entry>, cgroups: &dyn Cgroups) -> Readings {
    let reading =
        |entry: &Entry| Some((entry.container.id.clone(), cgroups.usage(workload_cgroup(&entry.container)?)?));
    entries.filter_map(reading).collect()
}
