//! Puts what an input has led to into notices. They say what each container has at the end of that input.

use std::collections::BTreeSet;

use super::{annotations, describe, shortfall, words};
use crate::engine::ledger::{Cause, End, Entry, Grant, Ledger, LedgerEvent, MAX_CONTAINERS, Mode, Reason};
use crate::engine::model::{ContainerId, Kind, MAX_SHARES, Notice, TroubleKind};
use crate::engine::sharing::{self, HomeChange, WhyMoved};
use crate::engine::{Decided, Decider};
use crate::util::text;

pub fn notices(Decider { ledger, .. }: &Decider, decided: &Decided) -> Vec<Notice> {
    let mut notices = Notices { ledger, all: Vec::new(), judged: BTreeSet::new() };
    if decided.took_over {
        notices.all.push(Notice::node(Kind::TookOver, "kubelet's policy is none; corepin manages the CPUs"));
    }
    for event in &decided.events {
        notices.add_event(event);
    }
    for HomeChange { id, home, why } in &decided.home_changes {
        let why = if *why == WhyMoved::TooSmall { "its home had become too small" } else { "it was waiting for CPU" };
        let nodes = ledger.pools.topology().nodes_of(home);
        notices.add(
            id,
            Kind::HomeChanged,
            format!("now runs on the shared CPUs among {home}, NUMA node {nodes}, because {why}"),
        );
    }
    notices.all
}

struct Notices<'a> {
    ledger: &'a Ledger,
    all: Vec<Notice>,
    /// The containers whose shortfalls have been told.
    judged: BTreeSet<ContainerId>,
}

impl Notices<'_> {
    fn add(&mut self, id: &ContainerId, kind: Kind, message: String) {
        if let Some(entry) = self.ledger.containers.get(id) {
            self.all.push(Notice::about(entry.container.subject(), kind, message));
        }
    }

    fn add_event(&mut self, event: &LedgerEvent) {
        let ledger = self.ledger;
        match event {
            LedgerEvent::Assigned { id, cause } => self.add_assignment(id, cause),
            LedgerEvent::TurnedUp(id) => self.add_ignored_annotations(id),
            LedgerEvent::GrewWhileRunning(_) => {}
            LedgerEvent::ResizeUndone { id, to } => {
                self.add(id, Kind::Expired, format!("the runtime never confirmed its resize to {to}, which is undone"));
            }
            LedgerEvent::Ended { subject, end, was_pinned, freed } => {
                let kind = if *end == End::NeverStarted && *was_pinned { Kind::Expired } else { Kind::Stopped };
                let freed = if freed.is_empty() { String::new() } else { format!("; CPUs {freed} are shared again") };
                self.all.push(Notice::about(subject.clone(), kind, format!("{end}{freed}")));
            }
            LedgerEvent::Refused { subject, refusal } => {
                self.all.push(Notice::about(
                    subject.clone(),
                    Kind::Refused(words::label(refusal)),
                    refusal.to_string(),
                ));
            }
            LedgerEvent::PastTheLimit(subject) => {
                let cpus = sharing::reserved_pool(ledger);
                let message =
                    format!("is past the limit of {MAX_CONTAINERS} containers, so it runs on the reserved CPUs {cpus}");
                self.all.push(Notice::about(subject.clone(), Kind::Trouble(TroubleKind::TooManyContainers), message));
            }
            LedgerEvent::PodSettled(uid) => {
                let Some(entry) = ledger.containers.of_pod(uid).next().filter(|_| ledger.mode() == Mode::Active) else {
                    return;
                };
                for message in annotations::for_unknown_containers(ledger, entry) {
                    self.add(&entry.container.id, Kind::AnnotationIgnored, message);
                }
            }
            LedgerEvent::ClaimPrepared(uid) | LedgerEvent::ClaimShrank(uid) => {
                let Some(prepared) = ledger.claims.get(uid) else { return };
                let is_degraded = prepared.is_short() && ledger.mode() == Mode::Active;
                let kind = if is_degraded { Kind::Degraded } else { Kind::ClaimPrepared };
                let message = format!("has the claim {}", describe::claim(ledger, prepared));
                self.all.push(Notice::about(prepared.claim.subject(), kind, message));
            }
            LedgerEvent::ClaimReleased(claim) => {
                let message = format!("its claim {} has ended", claim.id.name);
                self.all.push(Notice::about(claim.subject(), Kind::ClaimReleased, message));
            }
            LedgerEvent::MachineChanged { before } => {
                let message = format!("pods can now use CPUs {}, where they had {before}", ledger.pools.machine());
                self.all.push(Notice::node(Kind::MachineChanged, message));
            }
        }
    }

    fn add_assignment(&mut self, id: &ContainerId, cause: &Cause) {
        let ledger = self.ledger;
        let Some(entry) = ledger.containers.get(id) else { return };
        let arrival = if entry.is_pinned() { Kind::Pinned } else { Kind::Shared };
        let (kind, what_happened) = match cause {
            Cause::Created => (arrival, "created".into()),
            Cause::Restarted => (arrival, "restarted".into()),
            Cause::Found => (arrival, "was found".into()),
            Cause::Reconsidered => (arrival, "is now".into()),
            Cause::Resized { from, to } => (Kind::Resized, format!("resized from {from} to {to}, now")),
            Cause::Refitted { from } => (Kind::Resized, format!("went from CPUs {from} to what it is due,")),
            Cause::GaveUp(cpus) => (Kind::Resized, format!("gave up CPUs {cpus}, and is now")),
            Cause::Lost(cpus) => (Kind::Moved, format!("lost CPUs {cpus}, and is now")),
            Cause::LostToSibling(cpus, name) => {
                (Kind::Resized, format!("lost CPUs {cpus} to container {name}, and is now"))
            }
            Cause::FollowedSibling(name) => (Kind::Resized, format!("followed container {name}, and is now")),
            Cause::Sandboxed => (Kind::Degraded, "has its limit back, and is now".into()),
        };
        let place = match (ledger.containers.grant(entry), sharing::why_reserved(ledger, entry)) {
            (Some(grant), _) => describe_grant(ledger, entry, grant),
            (None, Some(why_reserved)) => format!("on the reserved CPUs: {}, and {why_reserved}", entry.assignment),
            (None, None) => format!("in the shared pool: {}", entry.assignment),
        };
        self.add(id, kind, format!("{what_happened} {place}"));

        if self.judged.insert(id.clone()) {
            if let Some(shortfall) = shortfall::in_words(ledger, entry) {
                self.add(id, Kind::Degraded, shortfall);
            }
            // Whoever resizes a container in place knows that its environment stays as it is.
            if let Some(fault) =
                shortfall::stale_environment(ledger, entry).filter(|_| !matches!(cause, Cause::Resized { .. }))
            {
                self.add(id, Kind::StaleEnvironment, format!("{fault}; have it call sched_getaffinity, or restart it"));
            }
        }
        if matches!(cause, Cause::Created | Cause::Restarted) {
            self.add_ignored_annotations(id);
        }
    }

    fn add_ignored_annotations(&mut self, id: &ContainerId) {
        let entry = self.ledger.containers.get(id).filter(|_| self.ledger.mode() == Mode::Active);
        for message in entry.map(annotations::ignored).unwrap_or_default() {
            self.add(id, Kind::AnnotationIgnored, message);
        }
    }
}

fn describe_grant(ledger: &Ledger, entry: &Entry, grant: &Grant) -> String {
    let plural = |count: usize| if count == 1 { "" } else { "s" };
    let mut words = format!("on exclusive CPU{} {}", plural(grant.cpus.len()), grant.cpus);
    if let Some(nodes) = ledger.pools.topology().nodes_of(&grant.cpus).non_empty() {
        words += &format!(", NUMA node{} {nodes}", plural(nodes.len()));
    }
    if let Some(idle) = (&grant.cpus - &ledger.cpus_in_use(entry)).non_empty() {
        words += &format!(", of which it leaves {idle} idle");
    }
    if entry.rules.is_mixed() {
        words += ", and on shared CPUs too";
    }
    for reason in [Reason::LostOldCpus, Reason::DeviceUnknown].iter().filter(|reason| grant.reasons.contains(reason)) {
        words += &format!("; {reason}");
    }

    // What corepin could not know when it chose the grant.
    let (container, mut caveats) = (&entry.container, String::new());
    if container.locality.by_index && ledger.allocator().cpus_near_devices(container).is_some() {
        caveats += "; its GPU indices were taken to be in PCI order, and the device plugin's DEVICE_ID_STRATEGY=uuid \
                    would make that certain";
    }
    if container.resources.shares == MAX_SHARES && container.resources.quota.is_none() {
        caveats += "; whether it asked for more than 256 CPUs is unknown, because CPU shares stop there and it has no \
                    CFS quota; set cpuCFSQuota: true in kubelet if it did";
    }
    text::bounded(&words, 900 - caveats.len()) + &caveats
}
