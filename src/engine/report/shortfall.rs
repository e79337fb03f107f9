//! How a container falls short of what it asked for. It is worked out from the present facts and not stored, so it
//! ends when its cause does.

use std::fmt;

use crate::engine::ledger::{Assignment, Entry, Grant, Ledger, Reason};
use crate::engine::model::policy::{Isolcpus, Numa, Partitions};
use crate::engine::model::{CpuSet, DeviceKind, NodeSet};
use crate::engine::placement::Span;

#[derive(Debug, PartialEq)]
pub enum Shortfall {
    Unpinned(Assignment),
    BreaksHardRules,
    AwayFromDevices {
        away: usize,
        of: usize,
        nodes: NodeSet,
        kind: Option<DeviceKind>,
    },
    /// It has CPUs outside these NUMA nodes of its pod's claims.
    AwayFromClaim(NodeSet),
    OnIsolcpus(CpuSet),
    MemoryUnbound,
    MemorySpans(NodeSet),
    /// It has no CPUs on these NUMA nodes of its devices.
    DevicesLeftOut(NodeSet),
    TooFew {
        has: usize,
        due: usize,
    },
    OnReserved {
        cpus: CpuSet,
        is_virtual_machine: bool,
    },
    SpansNodes {
        has: usize,
        fewest: usize,
    },
    NoPartition,
}

/// What a grant spans. A grant that follows its devices over several nodes is judged node by node.
pub fn span(ledger: &Ledger, grant: &Grant) -> Span {
    let mut span = ledger.pools.span(&grant.cpus);
    if grant.reasons.contains(&Reason::SpreadOverDevices) {
        let parts = ledger.pools.topology().nodes.iter().filter_map(|node| (&node.cpus & &grant.cpus).non_empty());
        let fewest_caches: usize = parts.map(|part| ledger.pools.span(&part).fewest_caches).sum();
        // A cache can serve two nodes, and is then counted twice.
        span.fewest_caches = fewest_caches.min(span.caches);
        span.fewest_nodes = span.node_count;
    }
    span
}

pub fn shortfalls(ledger: &Ledger, entry: &Entry) -> Vec<Shortfall> {
    let Some(grant) = ledger.containers.grant(entry) else {
        return entry.is_waiting().then(|| Shortfall::Unpinned(entry.assignment.clone())).into_iter().collect();
    };
    let (topology, rules) = (ledger.pools.topology(), &entry.rules);
    let (has, span) = (grant.cpus.len(), span(ledger, grant));
    let was_waived = grant.reasons.contains(&Reason::RulesWaived);
    let isolated = (&grant.cpus & &topology.isolated).non_empty();
    let is_unbound = entry.bound_mems.is_none() && entry.container.resources.mems.is_empty();
    let is_widened = grant.reasons.contains(&Reason::MemoryWidened);
    let due = ledger.allocator().grant_size(entry).unwrap_or(0);
    let forbidden = ledger.pools.forbidden(&grant.cpus).non_empty();
    let should_be_partition = ledger.policy().partitions != Partitions::None;
    let claimed_nodes = ledger.claims.nodes_of_pod(&entry.container.pod.uid).non_empty();
    let all = [
        claimed_nodes.filter(|nodes| !span.nodes.is_subset(nodes)).map(Shortfall::AwayFromClaim),
        (was_waived && breaks_hard_rules(ledger, entry, grant)).then_some(Shortfall::BreaksHardRules),
        away_from_devices(ledger, entry, grant),
        isolated.filter(|_| has > 1 && rules.placement.isolcpus != Isolcpus::Prefer).map(Shortfall::OnIsolcpus),
        (is_unbound && rules.binds_memory && topology.memory_nodes().len() > 1).then_some(Shortfall::MemoryUnbound),
        entry.bound_mems.clone().filter(|_| is_widened).map(Shortfall::MemorySpans),
        devices_left_out(ledger, entry, grant).map(Shortfall::DevicesLeftOut),
        (has < due).then_some(Shortfall::TooFew { has, due }),
        forbidden.map(|cpus| Shortfall::OnReserved { cpus, is_virtual_machine: rules.is_virtual_machine }),
        (span.node_count > span.fewest_nodes)
            .then_some(Shortfall::SpansNodes { has: span.node_count, fewest: span.fewest_nodes }),
        (should_be_partition && ledger.containers.shares_grant(entry)).then_some(Shortfall::NoPartition),
    ];
    all.into_iter().flatten().collect()
}

/// All of them in one sentence, if there are any.
pub(super) fn in_words(ledger: &Ledger, entry: &Entry) -> Option<String> {
    let sentences: Vec<String> = shortfalls(ledger, entry).iter().map(ToString::to_string).collect();
    (!sentences.is_empty()).then(|| sentences.join("; "))
}

/// How a pinned container's `COREPIN_CPUS` differs from its CPUs, if it does.
pub fn stale_environment(ledger: &Ledger, entry: &Entry) -> Option<String> {
    let has = ledger.cpus_in_use(entry).non_empty()?;
    match &entry.container.cpus_variable {
        Some(cpus) if *cpus == has => None,
        Some(cpus) => Some(format!("COREPIN_CPUS says {cpus}, from its creation, but it has CPUs {has}")),
        None => Some("COREPIN_CPUS is not set, because corepin did not pin it at its creation".into()),
    }
}

fn breaks_hard_rules(ledger: &Ledger, entry: &Entry, grant: &Grant) -> bool {
    let (rules, span) = (entry.rules.placement, ledger.pools.span(&grant.cpus));
    let most_nodes = match rules.numa {
        Numa::BestEffort => usize::MAX,
        Numa::Restricted => span.fewest_nodes,
        Numa::SingleNode => 1,
    };
    let near_devices =
        ledger.allocator().cpus_near_devices(&entry.container).filter(|_| rules.numa != Numa::BestEffort);
    let is_away = near_devices.is_some_and(|near| !near.intersects(&grant.cpus));
    is_away || span.node_count > most_nodes || (rules.smt.needs_whole_cores() && span.split_cores > 0)
}

/// A grant that is larger than its devices' nodes cannot be all on them, and that is no shortfall.
fn away_from_devices(ledger: &Ledger, entry: &Entry, grant: &Grant) -> Option<Shortfall> {
    let near = ledger.allocator().cpus_near_devices(&entry.container)?;
    let away = (&grant.cpus - &near).non_empty()?;
    if away != grant.cpus && (&near & &ledger.pools.grantable()).len() < grant.cpus.len() {
        return None;
    }
    let locality = &entry.container.locality;
    Some(Shortfall::AwayFromDevices {
        away: away.len(),
        of: grant.cpus.len(),
        nodes: locality.nodes.clone(),
        kind: locality.kind,
    })
}

/// The nodes of its devices that a grant does not reach, though it is large enough for all.
fn devices_left_out(ledger: &Ledger, entry: &Entry, grant: &Grant) -> Option<NodeSet> {
    // A hard rule keeps a grant on few nodes on purpose.
    if !entry.rules.placement.follow_devices || entry.rules.placement.numa != Numa::BestEffort {
        return None;
    }
    let topology = ledger.pools.topology();
    let wanted = topology.nodes_of(&topology.cpus_of(&entry.container.locality.common_nodes)).non_empty()?;
    let threads = topology.cores.iter().map(|core| core.len()).max().unwrap_or(1);
    let has = topology.nodes_of(&grant.cpus);
    if !has.intersects(&wanted) || grant.cpus.len() < wanted.len() * threads {
        return None;
    }
    (&wanted - &has).non_empty()
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unpinned(why) => write!(f, "runs in the shared pool: {why}"),
            Self::BreaksHardRules => Reason::RulesWaived.fmt(f),
            Self::AwayFromDevices { away, of, nodes, kind } => {
                let kind = match kind {
                    Some(DeviceKind::Gpu) => " (GPU)",
                    Some(DeviceKind::Network) => " (NIC)",
                    Some(DeviceKind::Other) | None => "",
                };
                write!(f, "{}: {away} of its {of} CPUs are not on node {nodes}{kind}", Reason::AwayFromDevice)
            }
            Self::AwayFromClaim(nodes) => write!(f, "its claim is on NUMA node {nodes}, which had no room for it"),
            Self::OnIsolcpus(cpus) => {
                write!(f, "too few other CPUs were free, and the kernel balances no load onto the isolcpus {cpus}")
            }
            Self::MemoryUnbound => {
                f.write_str("its memory is not bound, because it was running when it came to be pinned; restart it")
            }
            Self::MemorySpans(nodes) => {
                write!(f, "its memory spans NUMA nodes {nodes}, since those of its CPUs cannot hold it")
            }
            Self::DevicesLeftOut(nodes) => {
                write!(f, "it has no CPUs on NUMA node {nodes}, where some of its devices are")
            }
            Self::TooFew { has, due } => {
                write!(f, "it has {has} of its {due} CPUs, and gets the rest when they come free")
            }
            Self::OnReserved { cpus, is_virtual_machine } => {
                let until = if *is_virtual_machine { "it stops" } else { "others come free" };
                write!(f, "it stays on the reserved CPUs {cpus} until {until}")
            }
            Self::SpansNodes { has, fewest } => {
                write!(f, "it spans {has} NUMA nodes where {fewest} would do on an empty machine")
            }
            Self::NoPartition => {
                f.write_str("it is no partition, because other containers of its pod run on the same CPUs")
            }
        }
    }
}
