//! Step 4: turns the engine's typed facts into replies, words and JSON. Nothing is changed here.

mod annotations;
pub mod cpumap;
mod describe;
pub mod history;
pub mod load;
mod notices;
pub(super) mod shortfall;
mod status;
mod troubles;
mod words;

pub use describe::{describe, fences};
pub use notices::notices;
pub use shortfall::span;
pub use status::{
    ClaimReport, ContainerReport, ContainerState, HomeReport, Item, KubeletReport, KubeletSource, MapNode, Pools,
    Report, State, WaitingReport, map,
};
pub use troubles::troubles;
pub use words::LIMIT_LABEL;

pub use super::enforce::Method;
use super::enforce::{Actions, ReplyKind};
use super::ledger::Assignment;
use super::model::Change;
use super::outputs::SideEffects;
use super::{Adjustment, Decided, Decider, Environment, Event, Input, Observed, Output, Pinning, Reply, sharing};

/// The type of the condition that corepin keeps on its Node.
pub const NODE_CONDITION: &str = "CorepinReady";

pub(super) fn output(
    decider: &Decider,
    observed: &Observed,
    decided: Decided,
    effects: SideEffects,
    actions: Actions,
) -> Output {
    let pinning = pinning(decider, &observed.input, &decided);
    let notices = [notices(decider, &decided), actions.notices, effects.notices].concat();
    let reply = Reply {
        adjustment: actions.adjustment.map(|change| adjustment(decider, change)),
        updates: actions.updates,
        mounts: effects.mounts,
        awaits_mounted_files: effects.awaits_mounted_files,
    };
    Output {
        reply: decided.refused.map_or(Ok(reply), Err),
        unsolicited: actions.unsolicited,
        task: effects.task,
        notices,
        pinning,
        audited: observed.is_audit,
        is_idle: actions.is_idle,
    }
}

fn adjustment(Decider { ledger, sharing, .. }: &Decider, change: Change) -> Adjustment {
    let entry = ledger.containers.get(&change.id).filter(|entry| entry.container.may_be_pinned());
    let environment = entry.and_then(|entry| {
        let exclusive = entry.container.cpus_variable.clone()?;
        let shared = sharing.cpus(ledger, entry, &sharing::shared_pool(ledger)).non_empty();
        Some(Environment { nodes: ledger.pools.topology().nodes_of(&exclusive), exclusive, shared })
    });
    let pod = ledger.containers.get(&change.id).map(|entry| &entry.container.pod);
    let claims =
        pod.iter().flat_map(|pod| ledger.claims.of_pod(&pod.uid)).map(|prepared| prepared.claim.clone()).collect();
    Adjustment { change, environment, requester: entry.map(|entry| entry.requester), claims }
}

/// How it went, if a new container has asked for exclusive CPUs.
fn pinning(Decider { ledger, .. }: &Decider, input: &Input, decided: &Decided) -> Option<Pinning> {
    if matches!(input, Input::Event(Event::Create(_))) && decided.refused.is_some() {
        return Some(Pinning::Failed);
    }
    let ReplyKind::Create { id, .. } = &decided.reply else { return None };
    let entry = ledger.containers.get(id)?;
    match entry.assignment {
        Assignment::Pinned => Some(Pinning::Granted(span(ledger, ledger.containers.grant(entry)?))),
        Assignment::Waiting(_) => Some(Pinning::Failed),
        Assignment::Shared(_) | Assignment::Undecided => None,
    }
}
