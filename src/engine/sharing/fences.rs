//! Decides which CPUs are left to the host, and to all Burstable and all BestEffort pods together.

use super::{Lending, reserved_pool, shared_pool};
use crate::engine::ledger::Ledger;
use crate::engine::model::policy::Fences;
use crate::engine::model::{CpuSet, Fence, FenceTargets, Qos};

/// The fences that the kernel can bear. One that `resets_affinity` would undo each host thread's choice of CPUs.
pub fn fences_in_force(ledger: &Ledger, kernel_resets_affinity: bool) -> Fences {
    match ledger.policy().fences {
        Fences::All if kernel_resets_affinity => Fences::Pods,
        setting => setting,
    }
}

/// A node without a grant has no fences.
pub fn fence_targets(ledger: &Ledger, lending: &Lending, setting: Fences) -> FenceTargets {
    let (topology, exclusive) = (ledger.pools.topology(), ledger.containers.exclusive());
    let mut targets = FenceTargets {
        online: topology.online.clone(),
        possible: &topology.online | &topology.offline,
        isolated: topology.isolated.clone(),
        ..FenceTargets::default()
    };
    if exclusive.is_empty() || setting == Fences::None {
        return targets;
    }

    // Pause containers run on the reserved CPUs, even where those are not in the shared pool.
    let unpinned = &shared_pool(ledger) | &reserved_pool(ledger);
    let burstable = ledger.containers.iter().filter(|entry| entry.container.pod.qos == Some(Qos::Burstable));
    let held_by_burstable = ledger.containers.held_by(burstable);
    targets.burstable = Some(Fence { cpus: &unpinned | &held_by_burstable, borrowed: CpuSet::new(), fewest: 0 });
    targets.best_effort = Some(Fence { cpus: unpinned, borrowed: lending.lent().clone(), fewest: 0 });

    if setting == Fences::All {
        // On one CPU, a busy kubelet and the runtime would starve each other.
        let fewest = if topology.online.len() >= 3 { 2 } else { 1 };
        targets.host = Some(Fence { cpus: &topology.online - exclusive, borrowed: CpuSet::new(), fewest });
        targets.unfenced = ledger.policy().unfenced.iter().map(|name| name.as_str().to_owned()).collect();
    }
    targets
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::ledger::tests::{ledger, start};
    use crate::engine::model::policy::Pool;
    use crate::engine::tests::model_node::guaranteed;

    fn cpus(ledger: &Ledger, kernel_resets_affinity: bool) -> [Option<String>; 3] {
        let targets = fence_targets(ledger, &Lending::default(), fences_in_force(ledger, kernel_resets_affinity));
        [targets.host, targets.burstable, targets.best_effort].map(|fence| Some(fence?.cpus.to_string()))
    }

    #[test]
    fn fences_begin_with_the_first_grant_and_let_a_burstable_pod_reach_its_own() {
        let mut ledger = ledger("cores=8", "{trustedNamespaces: ['*']}");
        assert_eq!(cpus(&ledger, false), [None, None, None]);
        start(&mut ledger, guaranteed("db", 2000));
        let mut opted_in = guaranteed("cache", 1000);
        (opted_in.pod.qos, opted_in.annotations.pool) = (Some(Qos::Burstable), Some(Pool::Exclusive));
        start(&mut ledger, opted_in);
        assert_eq!(cpus(&ledger, false), ["0,4-7", "0,3-7", "0,4-7"].map(|list| Some(list.into())));
        assert_eq!(cpus(&ledger, true), [None, Some("0,3-7".into()), Some("0,4-7".into())]);
    }
}
