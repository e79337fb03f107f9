//! Which containers ask for exclusive CPUs, and under which rules. This looks at one container and the policy only.

use super::{Mode, WhyShared};
use crate::engine::model::policy::{Lend, Lending, Policy, Pool};
use crate::engine::model::{Container, Isolation, KubeVirt, Qos, Rules};

const UNTRUSTED: &str = "the namespace is not in trustedNamespaces";

pub(super) fn is_trusted(container: &Container, policy: &Policy) -> bool {
    policy.trusted_namespaces.matches(&container.pod.namespace)
}

/// KubeVirt pins a virtual machine's threads to the CPUs that it finds at its start, and never looks again.
pub(super) fn is_virtual_machine(container: &Container, policy: &Policy) -> bool {
    let pod = &container.pod;
    policy.kubevirt && pod.kubevirt == Some(KubeVirt::Launcher) && pod.qos == Some(Qos::Guaranteed)
}

/// The policy, with what the container's annotations are allowed to change.
pub(super) fn rules(container: &Container, policy: &Policy) -> Rules {
    container.annotations.rules(policy, is_trusted(container, policy))
}

/// Why the container may not choose `pool`, if it may not.
fn objection(pool: Pool, container: &Container, policy: &Policy) -> Option<&'static str> {
    let needs_trust = matches!(pool, Pool::Mixed | Pool::Reserved);
    if pool != Pool::Exclusive && is_virtual_machine(container, policy) {
        Some("a virtual machine with dedicated CPUs cannot share any")
    } else if needs_trust && !is_trusted(container, policy) {
        Some(UNTRUSTED)
    } else if needs_trust && container.is_sandboxed() {
        Some("the containers of a sandbox all run on the same CPUs")
    } else {
        None
    }
}

/// The pool in the container's annotation, if it may choose that one.
pub(super) fn chosen_pool(container: &Container, policy: &Policy) -> Option<Pool> {
    container.annotations.pool.filter(|pool| objection(*pool, container, policy).is_none())
}

pub(super) fn is_mixed(container: &Container, policy: &Policy) -> bool {
    chosen_pool(container, policy) == Some(Pool::Mixed)
}

/// Whether the container may have exclusive CPUs at all, whatever its size.
pub(super) fn may_have_cpus(container: &Container, policy: &Policy, mode: Mode) -> Result<(), WhyShared> {
    match mode {
        Mode::Standby => return Err(WhyShared::Standby),
        Mode::Unpinned => return Err(WhyShared::Unpinned),
        Mode::Active => {}
    }
    let pool = chosen_pool(container, policy);
    let opts_in = matches!(pool, Some(Pool::Exclusive | Pool::Mixed));
    match container.pod.qos {
        None => return Err(WhyShared::UnknownClass),
        Some(Qos::BestEffort) => return Err(WhyShared::BestEffort),
        Some(Qos::Burstable) if opts_in && is_trusted(container, policy) => {}
        Some(Qos::Burstable) => return Err(WhyShared::Burstable),
        Some(Qos::Guaranteed) if pool.is_some() && !opts_in => return Err(WhyShared::OptedOut),
        Some(Qos::Guaranteed) => {}
    }
    match container.pod.isolation {
        Isolation::Gvisor => Err(WhyShared::Gvisor),
        Isolation::Detected => Err(WhyShared::OutsideItsCgroup),
        Isolation::None | Isolation::Kata => Ok(()),
    }
}

/// The exclusive CPUs for a request. A mixed container has the shared pool for a fraction that is left.
pub(super) fn whole_cpus(millis: u64, is_mixed: bool) -> Result<usize, WhyShared> {
    if millis < 1000 || !(is_mixed || millis.is_multiple_of(1000)) {
        return Err(WhyShared::Fractional { millis });
    }
    Ok(usize::try_from(millis / 1000).unwrap_or(usize::MAX))
}

/// How many exclusive CPUs the container asks for, leaving aside the others in its pod.
pub(super) fn requested_cpus(container: &Container, policy: &Policy, mode: Mode) -> Result<usize, WhyShared> {
    may_have_cpus(container, policy, mode)?;
    whole_cpus(container.shown_millis(), is_mixed(container, policy))
}

/// Why the container lends nothing whatever it asks for, if that is so.
fn cannot_lend(container: &Container, policy: &Policy) -> Option<&'static str> {
    if policy.lending == Lending::None {
        Some("lending is none on this node")
    } else if is_virtual_machine(container, policy) {
        Some("a virtual machine never lends")
    } else if container.is_sandboxed() || is_mixed(container, policy) {
        Some("corepin cannot tell how much a mixed or sandboxed container uses its own CPUs")
    } else {
        None
    }
}

/// What the container has agreed to lend.
pub(super) fn lend(container: &Container, policy: &Policy) -> Lend {
    let annotations = &container.annotations;
    let wants_quiet = annotations.wake_latency.is_some() || !annotations.crio.requests().is_empty();
    let default = match policy.lending {
        Lending::Spare if !wants_quiet => Lend::Spare,
        Lending::All if !wants_quiet => Lend::All,
        _ => Lend::None,
    };
    if cannot_lend(container, policy).is_some() { Lend::None } else { annotations.lend.unwrap_or(default) }
}

/// A message for each of the container's annotations that has no effect.
pub(super) fn ignored_annotations(container: &Container, policy: &Policy) -> Vec<String> {
    let annotations = &container.annotations;
    let mut ignored = rules(container, policy).ignored;
    let mut ignore = |key: &str, value: String, why: &str| {
        ignored.push(format!("annotation {key}.corepin.nri: \"{value}\" is ignored: {why}"));
    };
    if let Some(pool) = annotations.pool {
        if let Some(why) = objection(pool, container, policy) {
            ignore("pool", pool.to_string(), why);
        } else if matches!(pool, Pool::Exclusive | Pool::Mixed)
            && let Err(why) = requested_cpus(container, policy, Mode::Active)
        {
            let and = if why == WhyShared::Burstable { format!(" and {UNTRUSTED}") } else { String::new() };
            ignore("pool", pool.to_string(), &format!("{why}{and}; here the valid value is shared"));
        }
    }
    if let Some(lend) = annotations.lend.filter(|lend| *lend != Lend::None)
        && let Some(why) = cannot_lend(container, policy)
    {
        ignore("lend", lend.to_string(), why);
    }
    ignored
}
