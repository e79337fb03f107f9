//! What the host should keep away from exclusive CPUs: interrupts, unbound workqueues and deep idle states.

use std::collections::BTreeMap;

use crate::engine::ledger::Ledger;
use crate::engine::model::CpuSet;
use crate::engine::model::policy::{Interrupts, Workqueues};
use crate::engine::sharing;

/// Where one kind of the kernel's work should run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steer {
    /// Empty gives all of it its own CPUs back.
    pub avoid: CpuSet,
    /// For work that has no other CPU.
    pub fallback: CpuSet,
    pub online: CpuSet,
    /// The CPUs of each NUMA node.
    pub nodes: Vec<CpuSet>,
}

/// By CPU: the most microseconds that it may take to leave an idle state.
pub type WakeLatencies = BTreeMap<usize, u32>;

/// It is worked out from all grants each time, so no order of starts and stops can leave a CPU behind.
#[derive(Debug, Default)]
pub struct QuietTarget {
    pub interrupts: Steer,
    pub workqueues: Steer,
    pub wake_latencies: WakeLatencies,
}

impl Steer {
    /// Where work should run that would run on `original` without corepin.
    pub fn cpus_for(&self, original: &CpuSet) -> CpuSet {
        if !original.intersects(&self.avoid) {
            return original.clone();
        }
        // The kernel's masks also name CPUs that are offline or absent, and it refuses one with only those.
        let rest = original - &self.avoid;
        if rest.intersects(&self.online) { rest } else { self.fallback.clone() }
    }
}

pub(crate) fn target(ledger: &Ledger) -> QuietTarget {
    let (policy, topology) = (ledger.policy(), ledger.pools.topology());
    let steer = |is_on: bool| Steer {
        avoid: if is_on { ledger.containers.exclusive().clone() } else { CpuSet::new() },
        fallback: sharing::shared_pool(ledger),
        online: topology.online.clone(),
        nodes: topology.nodes.iter().map(|node| node.cpus.clone()).collect(),
    };
    let mut wake_latencies = WakeLatencies::new();
    for (entry, grant) in ledger.containers.pinned() {
        let Some(micros) = entry.rules.wake_latency else { continue };
        for cpu in grant.cpus.iter() {
            // Containers on one pod-level grant can ask for different limits.
            let limit = wake_latencies.entry(cpu).or_insert(micros);
            *limit = micros.min(*limit);
        }
    }
    let interrupts = steer(policy.interrupts == Interrupts::Steer);
    QuietTarget { interrupts, workqueues: steer(policy.workqueues == Workqueues::Steer), wake_latencies }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    #[test]
    fn work_keeps_its_other_cpus_unless_none_of_them_is_online() {
        let steer = Steer { avoid: set("2-3"), fallback: set("0-1"), online: set("0-5"), nodes: Vec::new() };
        for (original, steered) in [("0-31", "0-1,4-31"), ("5", "5"), ("2", "0-1"), ("3,6-7", "0-1"), ("", "")] {
            assert_eq!(steer.cpus_for(&set(original)), set(steered), "{original}");
        }
    }
}
