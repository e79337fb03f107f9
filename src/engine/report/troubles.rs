//! What is wrong with the mode, the machine or the pools right now.

use crate::engine::ledger::{Ledger, MAX_CONTAINERS, Mode};
use crate::engine::model::policy::{Lending, Partitions};
use crate::engine::model::{Millicores, Trouble, TroubleKind};
use crate::engine::{Decider, sharing};
use crate::util::text;

/// `cgroup_obstacle` is why no cgroup can be written, if none can.
pub fn troubles(decider: &Decider, cgroup_obstacle: Option<&str>) -> Vec<Trouble> {
    let ledger = &decider.ledger;
    let mut troubles = Vec::new();
    match ledger.mode() {
        Mode::Active => {
            troubles = of_pools(ledger, decider.sharing.reserved_requests.total());
            troubles.extend_from_slice(decider.usable_cpus.troubles());
            troubles.extend(of_lending(ledger, cgroup_obstacle));
        }
        // Its policy is unknown, as the trouble KubeletUnknown says.
        Mode::Standby if decider.kubelet.is_static().is_none() => {}
        Mode::Standby => {
            let message = "kubelet's CPU manager policy is static, so corepin changes nothing; on the node, corepin \
                           migrate prints the steps to set cpuManagerPolicy to none";
            troubles.push(Trouble::new(TroubleKind::Standby, message));
        }
        Mode::Unpinned => {
            troubles.push(Trouble::new(
                TroubleKind::Unpinned,
                "unpin-all was run; nothing is pinned until corepin restarts",
            ));
        }
    }
    if decider.count_past_the_limit > 0 {
        let (count, cpus) = (text::count(decider.count_past_the_limit, "container"), sharing::reserved_pool(ledger));
        let message = format!(
            "the runtime listed {count} past the limit of {MAX_CONTAINERS}, which run on the reserved CPUs {cpus}; run \
             fewer, and restart corepin"
        );
        troubles.push(Trouble::new(TroubleKind::TooManyContainers, message));
    }
    let reserved = &ledger.policy().reserved;
    troubles.extend(decider.kubelet.trouble(reserved.cpus.is_some() || reserved.count.is_some()));
    troubles
}

fn of_pools(ledger: &Ledger, on_reserved: Millicores) -> Vec<Trouble> {
    let (reserved, reserved_pool) = (ledger.pools.reserved(), sharing::reserved_pool(ledger));
    let mut troubles = Vec::new();
    if !sharing::has_own_shared_pool(ledger) {
        let message = format!(
            "no CPU is left for the shared pool, so shared containers run on the reserved CPUs {reserved_pool}"
        );
        troubles.push(Trouble::new(TroubleKind::SharedPoolEmpty, message));
    }
    if let Some(missing) =
        ledger.policy().reserved.cpus.as_ref().and_then(|cpus| (cpus - ledger.pools.machine()).non_empty())
    {
        let message = format!("the reserved CPUs {missing} are not available; {reserved} stay reserved");
        troubles.push(Trouble::new(TroubleKind::ReservationUnmet, message));
    }
    if ledger.pools.reserves_too_few() {
        let message = format!("only CPUs {reserved} are reserved, until more come free");
        troubles.push(Trouble::new(TroubleKind::ReservationUnmet, message));
    }
    if on_reserved > Millicores::of_cpus(reserved_pool.len()) {
        let message = format!(
            "the containers on the reserved CPUs {reserved_pool} request {on_reserved}, which is more than {}; reserve \
             more CPUs, or take a namespace out of reserved.namespaces",
            text::count(reserved_pool.len(), "CPU")
        );
        troubles.push(Trouble::new(TroubleKind::ReservedPoolOverloaded, message));
    }
    troubles
}

fn of_lending(ledger: &Ledger, cgroup_obstacle: Option<&str>) -> Option<Trouble> {
    let message = if ledger.policy().lending == Lending::None {
        return None;
    } else if let Some(why) = cgroup_obstacle {
        format!("nothing is lent, because {why}; give corepin the host's cgroups, or set lending to none")
    } else if ledger.policy().partitions != Partitions::None {
        "nothing is lent, because the kernel keeps borrowers out of partitions; set lending or partitions to none"
            .into()
    } else {
        return None;
    };
    Some(Trouble::new(TroubleKind::LendingUnavailable, message))
}
