//! Which containers ask for exclusive CPUs, and under which rules. This looks at one container and the policy only.

use super::pod_level::shown_millis;
use super::{Mode, WhyShared};
use crate::engine::model::policy::{Policy, Pool};
use crate::engine::model::{Container, Isolation, Qos, Rules};

pub(super) fn is_trusted(container: &Container, policy: &Policy) -> bool {
    policy.trusted_namespaces.contains(&container.pod.namespace)
}

/// The policy, with what the container's annotations are allowed to change.
pub(super) fn rules(container: &Container, policy: &Policy) -> Rules {
    container.annotations.rules(policy, is_trusted(container, policy))
}

/// Whether the container may have exclusive CPUs at all, whatever its size.
pub(super) fn may_have_cpus(container: &Container, policy: &Policy, mode: Mode) -> Result<(), WhyShared> {
    match mode {
        Mode::Standby => return Err(WhyShared::Standby),
        Mode::Unpinned => return Err(WhyShared::Unpinned),
        Mode::Active => {}
    }
    let pool = container.annotations.pool;
    match container.pod.qos {
        None => return Err(WhyShared::UnknownClass),
        Some(Qos::BestEffort) => return Err(WhyShared::BestEffort),
        Some(Qos::Burstable) if pool == Some(Pool::Exclusive) && is_trusted(container, policy) => {}
        Some(Qos::Burstable) => return Err(WhyShared::Burstable),
        Some(Qos::Guaranteed) if pool == Some(Pool::Shared) => return Err(WhyShared::OptedOut),
        Some(Qos::Guaranteed) => {}
    }
    if container.pod.isolation == Isolation::Gvisor {
        return Err(WhyShared::Gvisor);
    }
    Ok(())
}

pub(super) fn whole_cpus(millis: u64) -> Result<usize, WhyShared> {
    if millis == 0 || !millis.is_multiple_of(1000) {
        return Err(WhyShared::Fractional { millis });
    }
    Ok(usize::try_from(millis / 1000).unwrap_or(usize::MAX))
}

/// How many exclusive CPUs the container asks for, leaving aside the others in its pod.
pub(super) fn requested_cpus(container: &Container, policy: &Policy, mode: Mode) -> Result<usize, WhyShared> {
    may_have_cpus(container, policy, mode)?;
    whole_cpus(shown_millis(container))
}

/// A message for each of the container's annotations that has no effect.
pub(super) fn ignored_annotations(container: &Container, policy: &Policy) -> Vec<String> {
    let mut ignored = rules(container, policy).ignored;
    if container.annotations.pool == Some(Pool::Exclusive)
        && let Err(why) = requested_cpus(container, policy, Mode::Active)
    {
        let and = if why == WhyShared::Burstable { " and the namespace is not in trustedNamespaces" } else { "" };
        ignored.push(format!(
            "annotation pool.corepin.nri: \"exclusive\" is ignored: {why}{and}; here the valid value is shared"
        ));
    }
    ignored
}
