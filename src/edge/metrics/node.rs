//! The gauges that describe the node as it is now.

use std::collections::BTreeMap;

use prometheus_client::registry::Registry;

use super::series::{Labels, counters, counts, gauges, label, single};
use crate::engine::model::policy::Pool;
use crate::engine::model::{CpuSet, TroubleKind};
use crate::engine::report::load::{self, Group};
use crate::engine::report::{ContainerReport, Report};

pub fn register(registry: &mut Registry, report: &Report) {
    register_health(registry, report);
    register_containers(registry, report);
    // On standby the pools are not in force.
    if !report.is_standby() {
        register_pools(registry, report);
    }
    let help = "An estimate of the CPU time that borrowers have had on lent CPUs";
    counters(registry, "reclaimed_cpu_seconds", help, single(report.reclaimed_cpu_seconds));
}

fn register_health(registry: &mut Registry, report: &Report) {
    let mut troubles =
        BTreeMap::from([TroubleKind::ConfigRejected, TroubleKind::SharedPoolEmpty].map(|kind| (kind.name(), 0)));
    troubles.extend(report.troubles.iter().map(|trouble| (trouble.kind.as_str(), 1)));
    counts(registry, "build_info", "Always 1", vec![(label("version", &report.version), 1)]);
    for (name, help, value) in [
        ("connected", "1 while registered and synchronized with the runtime", report.synchronized.into()),
        ("standby", "1 while corepin stands by for kubelet", report.is_standby().into()),
        (
            "config_rejected",
            "1 while the configuration file is not in force",
            troubles[TroubleKind::ConfigRejected.name()],
        ),
        (
            "stale_records",
            "Containers whose cgroup is right, while the runtime has an older cpuset on record",
            report.stale_records,
        ),
    ] {
        counts(registry, name, help, single(value));
    }
    let troubles = troubles.into_iter().map(|(kind, on)| (label("kind", kind), on)).collect();
    counts(registry, "trouble", "1 for each kind of trouble that the node has", troubles);
}

fn register_containers(registry: &mut Registry, report: &Report) {
    let count = |wanted: &dyn Fn(&ContainerReport) -> bool| report.containers.iter().filter(|c| wanted(c)).count();
    let pools = [Pool::Exclusive, Pool::Mixed, Pool::Shared, Pool::Reserved];
    let by_pool = pools.map(|pool| (label("pool", pool), count(&|container| container.pool == pool)));
    counts(registry, "containers", "Containers in each pool", by_pool.into());
    let by_feature = [
        ("home", count(&|container| container.home.is_some())),
        ("grow_to", count(&|container| container.grow_to.is_some())),
        ("cpu_files", count(&|container| container.cpu_files)),
        ("lend", count(&|container| container.lends.is_some())),
        ("borrow", load::borrowers(report).count()),
    ];
    let by_feature = by_feature.map(|(feature, count)| (label("feature", feature), count));
    counts(registry, "feature_containers", "Containers that use each optional feature", by_feature.into());

    let degraded = count(&|container| container.degraded.is_some());
    let asked_for = report.waiting.iter().map(|waiting| waiting.cpus).sum();
    let longest_wait = report.waiting.iter().map(|waiting| report.time.saturating_sub(waiting.since)).max();
    for (name, help, value) in [
        ("degraded_containers", "Containers that have less than they asked for", degraded),
        ("unpinned_containers", "Containers that should be pinned and are not", report.unpinned_containers()),
        ("incomplete_containers", "Containers that lack their variables or mounts", report.incomplete_containers()),
        ("waiting_containers", "Containers that were refused and keep asking", report.waiting.len()),
        ("waiting_cpus", "Exclusive CPUs that the refused containers ask for", asked_for),
        (
            "longest_wait_seconds",
            "How long the first of the refused containers has waited",
            longest_wait.unwrap_or(0) as usize,
        ),
    ] {
        counts(registry, name, help, single(value));
    }
}

fn register_pools(registry: &mut Registry, report: &Report) {
    counts(registry, "pool_cpus", "CPUs in each pool, by NUMA node", pool_sizes(report));
    let requested = |group: &Group| group.requested_millis() as f64 / 1000.0;
    let requests = load::pools(report).map(|pool| (label("pool", pool.name), requested(&pool)));
    gauges(registry, "pool_requested_cpus", "The CPU requests of the containers in each pool", requests.into());

    let growth: CpuSet = report.containers.iter().map(|container| &container.growth_cpus).collect();
    let homes = load::homes(report);
    for (name, help, value) in [
        ("largest_single_node_cpus", "The largest request that fits one NUMA node", report.largest_single_node_request),
        ("lent_cpus", "Exclusive CPUs that BestEffort containers may use", report.pools.lent.len()),
        ("growth_cpus", "Free CPUs that containers with grow-to would grow onto", growth.len()),
        ("homes", "Different sets of CPUs that are the home of a shared container", homes.len()),
    ] {
        counts(registry, name, help, single(value));
    }
    let fullest = homes.iter().map(|home| requested(home) / home.cpus.len().max(1) as f64).fold(0.0, f64::max);
    gauges(registry, "fullest_home_ratio", "The highest ratio of CPU requests to CPUs in any home", single(fullest));
}

fn pool_sizes(report: &Report) -> Vec<(Labels, usize)> {
    let pools = [
        ("exclusive", &report.pools.exclusive),
        ("shared", &report.pools.shared),
        ("reserved", &report.pools.reserved),
        ("free", &report.pools.free),
    ];
    let mut sizes = Vec::new();
    for node in &report.map {
        let cpus: CpuSet = node.caches.iter().flatten().collect();
        let node = label("numa_node", node.id.map_or("none".to_owned(), |id| id.to_string()));
        for (name, pool) in pools {
            sizes.push(([label("pool", name), node.clone()].concat(), (pool & &cpus).len()));
        }
    }
    sizes
}
