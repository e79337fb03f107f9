//! Fills in a `Report` from the decisions.

use super::{ClaimReport, ContainerReport, ContainerState, HomeReport, Pools, Report, State, WaitingReport};
use super::{annotations, map, shortfall, span, words};
use crate::engine::enforce::workload_cgroup;
use crate::engine::ledger::{Assignment, Entry, Ledger, Mode, PreparedClaim, Reason, Waiting};
use crate::engine::model::policy::{Fences, Lend};
use crate::engine::model::{CgroupPath, CpuSet, Phase};
use crate::engine::sharing::{self, Lending};
use crate::engine::{Cgroups, Decider, targets};

/// The parts of the report that follow from the decisions alone.
pub fn describe(decider: &Decider) -> Report {
    let Decider { ledger, sharing, .. } = decider;
    let (shared, allocator) = (sharing::shared_pool(ledger), ledger.allocator());
    let grants_cpus = ledger.mode() == Mode::Active;
    let waiting = |waiting: &Waiting| WaitingReport {
        subject: waiting.container.subject(),
        cpus: waiting.count,
        since: waiting.since.as_secs(),
    };
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION").into(),
        state: match ledger.mode() {
            Mode::Active => State::Active,
            Mode::Standby => State::Standby,
            Mode::Unpinned => State::Unpinned,
        },
        partitions: ledger.policy().partitions,
        containers: ledger.containers.iter().map(|entry| container(decider, entry, &shared)).collect(),
        pools: Pools {
            machine: ledger.pools.machine().clone(),
            reserved: ledger.pools.reserved().clone(),
            exclusive: ledger.containers.exclusive().clone(),
            free: if grants_cpus { allocator.free() } else { CpuSet::new() },
            parked: allocator.parked(),
            isolated: ledger.pools.topology().isolated.clone(),
            shared,
            lent: sharing.lending.lent().clone(),
        },
        waiting: ledger.queue.iter().map(waiting).collect(),
        claims: ledger.claims.iter().map(|prepared| claim(ledger, prepared)).collect(),
        largest_single_node_request: if grants_cpus { allocator.largest_single_node_request() } else { 0 },
        reclaimed_cpu_seconds: sharing.lending.reclaimed().as_secs_f64(),
        locality: ledger.policy().shared.locality,
        map: map(ledger.pools.topology()),
        ..Report::default()
    };
    report.sort_containers();
    report
}

pub(super) fn claim(ledger: &Ledger, PreparedClaim { claim, cpus, .. }: &PreparedClaim) -> ClaimReport {
    ClaimReport {
        namespace: claim.id.namespace.clone(),
        name: claim.id.name.clone(),
        pod: claim.pod.clone(),
        size: claim.size(),
        nodes: claim.nodes(),
        cpus: cpus.clone(),
        unused: cpus - ledger.containers.exclusive(),
    }
}

/// The fences that this node has while a container is pinned, and why those are fewer than the setting asks for.
pub fn fences(Decider { ledger, sharing, .. }: &Decider, cgroups: &dyn Cgroups) -> (Fences, Option<String>) {
    let (fences, why) = if cgroups.can_fence() {
        (sharing.fences(ledger), "the host's need Linux 6.2")
    } else {
        (Fences::None, "they need a writable cgroup v2")
    };
    (fences, (fences != ledger.policy().fences).then(|| why.into()))
}

fn container(Decider { ledger, sharing, .. }: &Decider, entry: &Entry, shared: &CpuSet) -> ContainerReport {
    let (container, topology) = (&entry.container, ledger.pools.topology());
    let target = targets::target(ledger, sharing, entry, shared);
    let exclusive_cpus = ledger.containers.granted(entry);
    // While corepin pins nothing, a reason of the container's own to be shared comes first.
    let assignment = match entry.requested_cpus() {
        Err(why) if ledger.mode() != Mode::Active => Assignment::Shared(why),
        _ => entry.assignment.clone(),
    };
    let home = |_| {
        let caches = topology.llcs.iter().filter(|cache| cache.intersects(&target.cpus)).count();
        HomeReport { nodes: topology.nodes_of(&target.cpus), caches }
    };
    let absolute = |cgroup: &CgroupPath| format!("/{}", cgroup.as_str());
    ContainerReport {
        id: crate::util::text::name(&container.id),
        subject: container.subject(),
        pool: sharing::pool(ledger, entry),
        cpus: if ledger.mode() == Mode::Standby { CpuSet::new() } else { &target.cpus | &target.borrowed },
        home: sharing.homes.of(container).map(home),
        grow_to: container.annotations.grow_to,
        growth_cpus: ledger.growth.of(entry),
        lends: Some(Lending::offer(ledger, entry)).filter(|lend| *lend != Lend::None),
        lent: &exclusive_cpus & sharing.lending.lent(),
        borrowed: target.borrowed,
        idle_threads: &exclusive_cpus - &ledger.cpus_in_use(entry),
        exclusive_cpus,
        cpu_files: container.annotations.cpu_files == Some(true),
        mems: entry.bound_mems.clone(),
        request_millis: container.resources.request().0,
        restarts: container.restarts,
        state: match entry.phase {
            _ if entry.is_resizing() => ContainerState::Resizing,
            Phase::Running => ContainerState::Running,
            _ => ContainerState::Creating,
        },
        quota_removed: targets::removes_quota(ledger, entry),
        span: ledger.containers.grant(entry).map(|grant| span(ledger, grant)),
        reasons: reasons(ledger, entry, &assignment),
        remedy: words::remedy(&assignment).map(str::to_owned),
        ignored_annotations: [annotations::ignored(entry), annotations::for_unknown_containers(ledger, entry)].concat(),
        degraded: shortfall::in_words(ledger, entry),
        stale_environment: shortfall::stale_environment(ledger, entry),
        should_be_pinned: entry.is_waiting(),
        lacks_variables: entry.is_pinned() && container.cpus_variable.is_none(),
        has_unlisted_devices: container.has_unlisted_devices(),
        cgroup: workload_cgroup(container).map(absolute),
        pod_cgroup: container.pod.cgroup.as_ref().map(absolute),
        ..ContainerReport::default()
    }
}

/// Why the container has its CPUs.
fn reasons(ledger: &Ledger, entry: &Entry, assignment: &Assignment) -> Vec<String> {
    let Some(grant) = ledger.containers.grant(entry) else {
        let reserved =
            sharing::why_reserved(ledger, entry).map(|why| format!("it runs on the reserved CPUs because {why}"));
        return [assignment.to_string()].into_iter().chain(reserved).collect();
    };
    // The only container of an ordinary pod is on a pod-level grant too, but nobody thinks of it so.
    let has_siblings = ledger.containers.of_pod(&entry.container.pod.uid).nth(1).is_some();
    let has_pods_limit = entry.container.effective_request() > entry.container.resources.request();
    let pod_level = (entry.requester.is_pod_level() && (has_siblings || has_pods_limit)).then_some(&Reason::PodLevel);
    grant.reasons.iter().chain(pod_level).map(ToString::to_string).collect()
}
