//! What the policy and a container's annotations mean for that container. This is the one place that weighs the two
//! against each other, and the one place that asks whether a namespace is trusted.

use std::fmt::Display;

use super::annotations::valid_values;
use super::policy::{Choice, Lend, Lending, Memory, Placement, Policy, Pool, QuotaPolicy, Smt};
use super::{Annotations, Container, Isolation, KubeVirt, Millicores, Qos};

pub const UNTRUSTED: &str = "the namespace is not in trustedNamespaces";

/// None of this depends on the container's size, so it holds until the policy changes.
#[derive(Clone, Debug)]
pub struct Rules {
    /// Whether the container may have exclusive CPUs at all.
    pub eligibility: Result<(), WhyShared>,
    /// The pool in its annotation, if it may choose that one.
    pub pool: Option<Pool>,
    pub placement: Placement,
    /// Whether a grant also binds its memory, and takes its CFS quota away.
    pub binds_memory: bool,
    pub removes_quota: bool,
    /// KubeVirt pins a virtual machine's threads to the CPUs that it finds at its start, and never looks again.
    pub is_virtual_machine: bool,
    pub is_in_reserved_namespace: bool,
    /// Whether it may be given mounts that show other pods' CPUs.
    pub may_see_the_node: bool,
    pub lend: Lend,
    /// In microseconds.
    pub wake_latency: Option<u32>,
    /// A message for each annotation that is ignored.
    pub ignored: Vec<String>,
}

/// Why a container is due no exclusive CPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhyShared {
    Burstable,
    BestEffort,
    UnknownClass,
    Fractional(Millicores),
    OptedOut,
    /// In a pod with pod-level resources, its own limit is above its own request.
    LimitAboveRequest,
    /// It has its pod's request, and the pod's other containers hold all of that.
    NothingLeftInPod,
    /// See `Requester::BurstablePod`.
    NoRequest,
    Gvisor,
    /// See `Isolation::Detected`.
    OutsideItsCgroup,
    /// It is one of several containers in a virtual machine.
    PartOfVirtualMachine,
    Standby,
    Unpinned,
}

impl Rules {
    pub fn of(container: &Container, policy: &Policy) -> Self {
        let (pod, asked) = (&container.pod, &container.annotations);
        let is_trusted = policy.trusted_namespaces.matches(&pod.namespace);
        let is_virtual_machine =
            policy.kubevirt && pod.kubevirt == Some(KubeVirt::Launcher) && pod.qos == Some(Qos::Guaranteed);
        let mut ignored = Ignored(asked.malformed.clone());
        let mut placement = placement(asked, policy.placement, is_trusted, &mut ignored);

        let pool = ignored.unless("pool", asked.pool, |pool| {
            let needs_trust = matches!(pool, Pool::Mixed | Pool::Reserved);
            if pool != Pool::Exclusive && is_virtual_machine {
                Some("a virtual machine with dedicated CPUs cannot share any")
            } else if needs_trust && !is_trusted {
                Some(UNTRUSTED)
            } else if needs_trust && container.is_sandboxed() {
                Some("the containers of a sandbox all run on the same CPUs")
            } else {
                None
            }
        });

        // A virtual machine needs a CPU for each of its own, and a mixed container is meant to have more, not fewer.
        let needs_every_thread = is_virtual_machine || container.is_sandboxed() || pool == Some(Pool::Mixed);
        if placement.smt == Smt::OneThread && needs_every_thread {
            ignored.unless("smt", asked.smt.filter(|smt| *smt == Smt::OneThread), |_| {
                Some("a virtual machine or a mixed container runs on every thread of its cores")
            });
            placement.smt = Smt::WholeCores;
        }

        let cannot_lend = if policy.lending == Lending::None {
            Some("lending is none on this node")
        } else if is_virtual_machine {
            Some("a virtual machine never lends")
        } else if placement.smt == Smt::OneThread {
            Some("under smt: one-thread its idle threads are meant to stay idle")
        } else if container.is_sandboxed() || pool == Some(Pool::Mixed) {
            Some("corepin cannot tell how much a mixed or sandboxed container uses its own CPUs")
        } else {
            None
        };
        let lends_by_default = match policy.lending {
            _ if cannot_lend.is_some() || asked.wake_latency.is_some() => Lend::None,
            Lending::Spare => Lend::Spare,
            Lending::All => Lend::All,
            Lending::None | Lending::OptIn => Lend::None,
        };
        let lend = ignored.unless("lend", asked.lend, |lend| cannot_lend.filter(|_| lend != Lend::None));

        Self {
            eligibility: eligibility(container, pool, is_trusted),
            pool,
            placement,
            binds_memory: asked.memory.unwrap_or(policy.memory) == Memory::Local,
            // A sandbox is sized and limited by its quotas.
            removes_quota: policy.quota == QuotaPolicy::Remove && !asked.keeps_quota && !container.is_sandboxed(),
            is_virtual_machine,
            is_in_reserved_namespace: policy.reserved.namespaces.matches(&pod.namespace),
            may_see_the_node: is_trusted,
            lend: lend.unwrap_or(lends_by_default),
            wake_latency: ignored.unless("wake-latency", asked.wake_latency, |_| (!is_trusted).then_some(UNTRUSTED)),
            ignored: ignored.0,
        }
    }

    pub fn is_mixed(&self) -> bool {
        self.pool == Some(Pool::Mixed)
    }

    /// How many exclusive CPUs the container asks for, leaving aside the others in its pod.
    pub fn requested_cpus(&self, container: &Container) -> Result<usize, WhyShared> {
        self.eligibility?;
        exclusive_cpus(container.effective_request(), self.is_mixed())
    }
}

/// The exclusive CPUs for a request. A mixed container has the shared pool for a fraction that is left.
pub fn exclusive_cpus(request: Millicores, is_mixed: bool) -> Result<usize, WhyShared> {
    if request.whole_cpus() == 0 || !(is_mixed || request.is_whole()) {
        return Err(WhyShared::Fractional(request));
    }
    Ok(request.whole_cpus())
}

fn eligibility(container: &Container, pool: Option<Pool>, is_trusted: bool) -> Result<(), WhyShared> {
    let opts_in = matches!(pool, Some(Pool::Exclusive | Pool::Mixed));
    match container.pod.qos {
        None => return Err(WhyShared::UnknownClass),
        Some(Qos::BestEffort) => return Err(WhyShared::BestEffort),
        Some(Qos::Burstable) if opts_in && is_trusted => {}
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

fn placement(asked: &Annotations, node: Placement, is_trusted: bool, ignored: &mut Ignored) -> Placement {
    const LOOSER: &str = "it would loosen the node's rule";
    Placement {
        numa: ignored.choice("numa", asked.numa, node.numa, |numa| (numa < node.numa).then_some(LOOSER)),
        distribute: ignored.choice("distribute", asked.distribute, node.distribute, |distribute| {
            (distribute && !is_trusted).then_some(UNTRUSTED)
        }),
        smt: ignored.choice("smt", asked.smt, node.smt, |smt| match smt {
            _ if node.smt.needs_whole_cores() && !smt.needs_whole_cores() => Some(LOOSER),
            Smt::Spread if !is_trusted => Some(UNTRUSTED),
            _ => None,
        }),
        isolcpus: ignored.choice("isolcpus", asked.isolcpus, node.isolcpus, |isolcpus| {
            (isolcpus > node.isolcpus && !is_trusted).then_some(UNTRUSTED)
        }),
        core_kind: asked.core_kind.unwrap_or(node.core_kind),
        ..node
    }
}

pub fn ignored_annotation(key: &str, value: impl Display, why: &str) -> String {
    format!("annotation {key}.corepin.nri: \"{value}\" is ignored: {why}")
}

/// Collects a message for each annotation that is not allowed.
struct Ignored(Vec<String>);

impl Ignored {
    /// The value that the pod asked for, unless `objection` has a reason against it.
    fn unless<T: Copy + Display>(
        &mut self,
        key: &str,
        asked: Option<T>,
        objection: impl Fn(T) -> Option<&'static str>,
    ) -> Option<T> {
        let value = asked?;
        let Some(why) = objection(value) else { return asked };
        self.0.push(ignored_annotation(key, value, why));
        None
    }

    /// As `unless`, for a setting that the node has too. Asking for the node's own value is always allowed.
    fn choice<T: Choice + PartialEq + Display>(
        &mut self,
        key: &str,
        asked: Option<T>,
        of_node: T,
        objection: impl Fn(T) -> Option<&'static str>,
    ) -> T {
        let objection = |value: T| objection(value).filter(|_| value != of_node);
        let value = asked.unwrap_or(of_node);
        let Some(why) = objection(value) else { return value };
        let valid = valid_values(|value| objection(value).is_none());
        self.0.push(ignored_annotation(key, value, &format!("{why}; here {valid}")));
        of_node
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::Names;
    use crate::engine::model::policy::{Isolcpus, Numa};

    fn rules(annotations: &[(&str, &str)], policy: &Policy) -> Rules {
        let annotations = Annotations::parse(annotations.iter().copied(), "app");
        Rules::of(&Container { annotations, ..Container::default() }, policy)
    }

    fn trusting() -> Policy {
        Policy { trusted_namespaces: Names::of(&["*"]), ..Policy::default() }
    }

    #[test]
    fn only_trusted_pods_get_what_costs_other_pods_something() {
        let greedy = [
            ("smt.corepin.nri", "spread"),
            ("distribute.corepin.nri", "true"),
            ("isolcpus.corepin.nri", "prefer"),
            ("pool.corepin.nri", "mixed"),
            ("wake-latency.corepin.nri", "5"),
        ];
        let refused = rules(&greedy, &Policy::default());
        assert_eq!((refused.placement, refused.pool, refused.wake_latency), (Placement::default(), None, None));
        assert_eq!(refused.ignored.len(), greedy.len());
        let Rules { placement, pool, wake_latency, ignored, .. } = rules(&greedy, &trusting());
        assert_eq!((placement.smt, placement.distribute, placement.isolcpus), (Smt::Spread, true, Isolcpus::Prefer));
        assert_eq!((pool, wake_latency, ignored.len()), (Some(Pool::Mixed), Some(5), 0));
    }

    #[test]
    fn a_hard_rule_can_be_tightened_but_not_loosened() {
        let mut policy = trusting();
        policy.placement.numa = Numa::Restricted;
        policy.placement.smt = Smt::WholeCores;
        let loose = rules(&[("numa.corepin.nri", "best-effort"), ("smt.corepin.nri", "pack")], &policy);
        assert_eq!(loose.placement, policy.placement);
        assert!(loose.ignored[0].ends_with("here the valid values are restricted, single-numa-node"));
        assert_eq!(rules(&[("numa.corepin.nri", "single-numa-node")], &policy).placement.numa, Numa::SingleNode);
    }
}
