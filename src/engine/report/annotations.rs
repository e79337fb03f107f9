//! The annotations that have no effect on a container.

use crate::engine::ledger::{Entry, Ledger};
use crate::engine::model::WhyShared;
use crate::engine::model::policy::Pool;
use crate::engine::model::rules::{UNTRUSTED, ignored_annotation};
use crate::util::text;

/// Each unknown container name becomes an Event, so their number is limited.
const MAX_UNKNOWN_CONTAINERS: usize = 8;

/// Those that the rules reject, and those that need exclusive CPUs which the container does not ask for.
pub(super) fn ignored(entry: &Entry) -> Vec<String> {
    let mut ignored = entry.rules.ignored.clone();
    let Err(why) = entry.requested_cpus() else { return ignored };
    if let Some(pool @ (Pool::Exclusive | Pool::Mixed)) = entry.rules.pool {
        let and = if why == WhyShared::Burstable { format!(" and {UNTRUSTED}") } else { String::new() };
        ignored.push(ignored_annotation("pool", pool, &format!("{why}{and}; here the valid value is shared")));
    }
    if let Some(micros) = entry.rules.wake_latency {
        ignored.push(ignored_annotation("wake-latency", micros, "it applies only to containers with exclusive CPUs"));
    }
    ignored
}

/// NRI does not list a pod's containers, so only time shows that an annotation names one that does not exist.
pub(super) fn for_unknown_containers(ledger: &Ledger, entry: &Entry) -> Vec<String> {
    let uid = &entry.container.pod.uid;
    let named = &entry.container.annotations.for_others;
    if named.is_empty() || !ledger.pods.has_settled(uid) {
        return Vec::new();
    }
    let mut names = ledger.pods.container_names(uid);
    let refused = ledger.queue.iter().filter(|waiting| waiting.container.pod.uid == *uid);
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
