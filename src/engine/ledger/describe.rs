//! The ledger in words: what a container has, how that falls short, and what is wrong with the pools.

use super::{Assignment, Entry, Grant, Ledger, Mode, Reason, WhyShared, eligibility};
use crate::engine::model::policy::{Isolcpus, Numa, Partitions, Pool, Smt};
use crate::engine::model::{CpuSet, Kind, Notice};
use crate::engine::placement::Span;
use crate::util::text;

/// Each unknown container name becomes an Event, so their number is limited.
const MAX_UNKNOWN_CONTAINERS: usize = 8;

impl Ledger {
    /// How a container falls short of what it asked for, if it does. It is worked out from the present facts and
    /// not stored, so it ends when its cause does.
    pub fn shortfall(&self, entry: &Entry) -> Option<String> {
        let grant = match &entry.assignment {
            Assignment::Shared(why @ WhyShared::Waiting(_)) => return Some(format!("runs in the shared pool: {why}")),
            Assignment::Shared(_) => return None,
            Assignment::Pinned(grant) => grant,
        };
        let span = self.span(grant);
        let mut faults = Vec::new();
        if grant.reasons.contains(&Reason::RulesWaived) && self.breaks_hard_rules(entry, &self.pools.span(&grant.cpus))
        {
            faults.push(Reason::RulesWaived.to_string());
        }
        faults.extend(self.cpus_away_from_devices(entry, grant));
        let isolated = &grant.cpus & &self.topology().isolated;
        let asks_for_isolcpus =
            eligibility::rules(&entry.container, &self.policy).placement.isolcpus == Isolcpus::Prefer;
        if grant.cpus.len() > 1 && !isolated.is_empty() && !asks_for_isolcpus {
            faults.push(format!(
                "too few other CPUs were free, and the kernel balances no load onto the isolcpus {isolated}"
            ));
        }
        let is_unbound = entry.bound_mems.is_none() && entry.container.resources.mems.is_empty();
        if is_unbound && self.binds_memory(&entry.container) && self.topology().memory_nodes().len() > 1 {
            faults.push("its memory is not bound, because it was running when it came to be pinned; restart it".into());
        }
        if let Some(mems) = entry.bound_mems.as_ref().filter(|_| grant.reasons.contains(&Reason::MemoryWidened)) {
            faults.push(format!("its memory spans NUMA nodes {mems}, since those of its CPUs cannot hold it"));
        }
        faults.extend(self.devices_left_out(entry, grant));
        let has = grant.cpus.len();
        if let Some(count) = self.allocator().grant_size(entry).ok().filter(|count| *count > has) {
            faults.push(format!("it has {has} of its {count} CPUs, and gets the rest when they come free"));
        }
        if let Some(reserved) = self.pools.forbidden(&grant.cpus).non_empty() {
            let until = if self.is_virtual_machine(&entry.container) { "it stops" } else { "others come free" };
            faults.push(format!("it stays on the reserved CPUs {reserved} until {until}"));
        }
        if span.node_count > span.fewest_nodes {
            faults.push(format!(
                "it spans {} NUMA nodes where {} would do on an empty machine",
                span.node_count, span.fewest_nodes
            ));
        }
        if self.policy.partitions != Partitions::None && self.shares_grant(entry) {
            faults.push("it is no partition, because other containers of its pod run on the same CPUs".into());
        }
        if faults.is_empty() { None } else { Some(faults.join("; ")) }
    }

    /// Why the container has the CPUs of `grant`.
    pub fn reasons(&self, entry: &Entry, grant: &Grant) -> Vec<Reason> {
        let mut reasons = grant.reasons.clone();
        // The only container of an ordinary pod has a pod-level grant too, but nobody thinks of it so.
        let has_siblings = self.containers.of_pod(&entry.container.pod.uid).count() > 1;
        let limit_is_the_pods = entry.container.shown_millis() > entry.container.resources.millis();
        if entry.is_pod_level() && (has_siblings || limit_is_the_pods) {
            reasons.push(Reason::PodLevel);
        }
        reasons
    }

    fn breaks_hard_rules(&self, entry: &Entry, span: &Span) -> bool {
        let rules = eligibility::rules(&entry.container, &self.policy).placement;
        let most_nodes = match rules.numa {
            Numa::BestEffort => usize::MAX,
            Numa::Restricted => span.fewest_nodes,
            Numa::SingleNode => 1,
        };
        let near_devices =
            self.allocator().cpus_near_devices(&entry.container).filter(|_| rules.numa != Numa::BestEffort);
        let is_away = near_devices.is_some_and(|near| !near.intersects(&entry.assignment.cpus()));
        is_away || span.node_count > most_nodes || (rules.smt == Smt::WholeCores && span.split_cores > 0)
    }

    /// How a pinned container's `COREPIN_CPUS` differs from its CPUs, if it does.
    pub fn stale_environment(entry: &Entry) -> Option<String> {
        let grant = entry.grant()?;
        match &entry.container.cpus_variable {
            Some(cpus) if *cpus == grant.cpus => None,
            Some(cpus) => Some(format!("COREPIN_CPUS says {cpus}, from its creation, but it has CPUs {}", grant.cpus)),
            None => Some("COREPIN_CPUS is not set, because corepin did not pin it at its creation".into()),
        }
    }

    /// What is wrong with the mode or the pools right now.
    pub fn troubles(&self) -> Vec<Notice> {
        match self.mode {
            Mode::Active => {
                let mut troubles = self.pools.troubles(self.exclusive());
                troubles.extend(self.reserved_pool_trouble());
                troubles
            }
            Mode::Standby => {
                let message = "kubelet's CPU manager policy is static, so corepin changes nothing; on the node, \
                               corepin migrate prints the steps to set cpuManagerPolicy to none";
                vec![Notice::node(Kind::Standby, message)]
            }
            Mode::Unpinned => {
                vec![Notice::node(Kind::Unpinned, "unpin-all was run; nothing is pinned until corepin restarts")]
            }
        }
    }

    /// As `announce_assignment`, and warns if `COREPIN_CPUS` does not match.
    pub(super) fn announce(&mut self, kind: Kind, id: &str, verb: &str) {
        self.announce_assignment(kind, id, verb);
        self.report_stale_environment(id);
    }

    /// Reports what a container has now, in a sentence that begins with `verb`, and then any shortfall.
    pub(super) fn announce_assignment(&mut self, kind: Kind, id: &str, verb: &str) {
        let Some(entry) = self.containers.get(id) else { return };
        let shortfall = self.shortfall(entry);
        match &entry.assignment {
            Assignment::Pinned(grant) => self.notify(kind, id, format!("{verb} {}", self.describe_grant(entry, grant))),
            Assignment::Shared(why) => {
                let kind = if kind == Kind::Pinned { Kind::Shared } else { kind };
                let message = match self.why_reserved(entry) {
                    Some(why_reserved) => format!("{verb} on the reserved CPUs: {why}, and {why_reserved}"),
                    None => format!("{verb} in the shared pool: {why}"),
                };
                self.notify(kind, id, message);
            }
        }
        if let Some(shortfall) = shortfall {
            self.notify(Kind::Degraded, id, shortfall);
        }
    }

    fn describe_grant(&self, entry: &Entry, grant: &Grant) -> String {
        let plural = |set: &CpuSet| if set.len() == 1 { "" } else { "s" };
        let mut words = format!("on exclusive CPU{} {}", plural(&grant.cpus), grant.cpus);
        if let Some(nodes) = self.topology().nodes_of(&grant.cpus).non_empty() {
            words += &format!(", NUMA node{} {nodes}", plural(&nodes));
        }
        if self.pool(entry) == Pool::Mixed {
            words += ", and on shared CPUs too";
        }
        for reason in [Reason::LostOldCpus, Reason::DeviceUnknown] {
            if grant.reasons.contains(&reason) {
                words += &format!("; {reason}");
            }
        }
        let caveats = self.caveats(&entry.container);
        text::bounded(&words, 900 - caveats.len()) + &caveats
    }

    pub(super) fn report_stale_environment(&mut self, id: &str) {
        if self.unanswered.as_deref() == Some(id) {
            return;
        }
        if let Some(fault) = self.containers.get(id).and_then(Self::stale_environment) {
            let message = format!("{fault}; have it call sched_getaffinity, or restart it");
            self.notify(Kind::StaleEnvironment, id, message);
        }
    }

    /// Why the container is shared. While corepin pins nothing, a reason of the container's own comes first.
    pub fn why_shared(&self, entry: &Entry, why: &WhyShared) -> WhyShared {
        if self.mode != Mode::Active
            && let Err(own) = eligibility::requested_cpus(&entry.container, &self.policy, Mode::Active)
        {
            return own;
        }
        why.clone()
    }

    /// A message for each annotation that has no effect on the container.
    pub fn ignored_annotations(&self, entry: &Entry) -> Vec<String> {
        let mut ignored = eligibility::ignored_annotations(&entry.container, &self.policy);
        ignored.extend(self.unknown_containers(entry));
        ignored
    }

    /// NRI does not list a pod's containers, so only time shows that an annotation names one that does not exist.
    fn unknown_containers(&self, entry: &Entry) -> Vec<String> {
        let uid = &entry.container.pod.uid;
        let named = &entry.container.annotations.for_others;
        if named.is_empty() || !self.pods.has_settled(uid) {
            return Vec::new();
        }
        let mut names = self.pods.container_names(uid);
        let refused = self.waiting().filter(|waiting| waiting.container.pod.uid == *uid);
        names.extend(refused.map(|waiting| waiting.container.name.clone()));
        let listed = text::bounded(&names.join(", "), 300);
        let message = |(name, annotation)| {
            format!(
                "annotation {annotation} has had no effect: the pod has started no container named {name}, only \
                 {listed}; correct the name, unless that container is still to come"
            )
        };
        named.iter().filter(|(name, _)| !names.contains(name)).take(MAX_UNKNOWN_CONTAINERS).map(message).collect()
    }

    pub(super) fn report_unknown_containers(&mut self) {
        for uid in self.pods.settle(self.now) {
            let Some(entry) = self.containers.of_pod(&uid).next().filter(|_| self.mode == Mode::Active) else {
                continue;
            };
            for message in self.unknown_containers(entry) {
                self.notices.push(Notice::about(entry.container.subject(), Kind::AnnotationIgnored, message));
            }
        }
    }

    pub(super) fn report_ignored_annotations(&mut self, id: &str) {
        let Some(entry) = self.containers.get(id).filter(|_| self.mode == Mode::Active) else { return };
        for message in eligibility::ignored_annotations(&entry.container, &self.policy) {
            self.notify(Kind::AnnotationIgnored, id, message);
        }
    }
}
