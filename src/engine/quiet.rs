//! What the host should keep away from exclusive CPUs: interrupts, unbound workqueues and deep idle states.

use std::collections::BTreeMap;

use super::Engine;
use super::ledger::{Entry, Mode};
use super::model::crio_annotations::{C_STATES, CPU_LOAD_BALANCING, IRQ_LOAD_BALANCING};
use super::model::policy::{Interrupts, Partitions, Workqueues};
use super::model::{Container, CpuSet, Kind, Notice};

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

/// Which of a container's CPUs take no interrupts.
#[derive(Clone, Copy, Default)]
enum Shielded {
    #[default]
    None,
    All,
    /// CRI-O's `housekeeping`.
    AllButFirstCore,
}

/// What a container's annotations get it once it is pinned.
#[derive(Default)]
struct Request {
    shielded: Shielded,
    wake_latency: Option<u32>,
    /// Why each annotation that has no effect was ignored.
    ignored: Vec<String>,
}

impl Request {
    fn ignore(&mut self, key: &str, value: &str, why: &str) {
        self.ignored.push(format!("annotation {key}: \"{value}\" is ignored: {why}"));
    }

    /// `true` is CRI-O's old spelling of `disable`.
    fn add_crio(&mut self, key: &str, value: &str, partitions: Partitions) -> Result<(), &'static str> {
        match (key, value) {
            (IRQ_LOAD_BALANCING, "disable" | "true") => self.shielded = Shielded::All,
            (IRQ_LOAD_BALANCING, "housekeeping") => self.shielded = Shielded::AllButFirstCore,
            (IRQ_LOAD_BALANCING, _) => return Err("the valid values are disable, housekeeping"),
            (CPU_LOAD_BALANCING, "disable" | "true") if partitions == Partitions::Isolated => {}
            (CPU_LOAD_BALANCING, "disable" | "true") => return Err("it needs partitions: isolated on the node"),
            (CPU_LOAD_BALANCING, _) => return Err("the valid value is disable"),
            (C_STATES, "disable") => self.wake_latency = Some(0),
            (C_STATES, _) => {
                let micros = value.strip_prefix("max_latency:").and_then(|micros| micros.parse().ok());
                // The kernel takes the largest 31-bit number for "no limit".
                let micros = micros.filter(|micros| *micros < i32::MAX as u32);
                self.wake_latency =
                    Some(micros.ok_or("the valid values are enable, disable, max_latency:MICROSECONDS")?);
            }
            _ => return Err("corepin sets no frequency governor; set it for the whole node"),
        }
        Ok(())
    }
}

impl Engine {
    /// `None` until the grants are known.
    pub fn quiet_target(&self) -> Option<QuietTarget> {
        if !self.is_synchronized {
            return None;
        }
        let policy = self.ledger.policy();
        let nothing = Steer {
            avoid: CpuSet::new(),
            fallback: self.ledger.shared(),
            online: self.ledger.topology().online.clone(),
            nodes: self.ledger.topology().nodes.iter().map(|node| node.cpus.clone()).collect(),
        };
        let mut target = QuietTarget { interrupts: nothing.clone(), workqueues: nothing, ..QuietTarget::default() };
        if policy.interrupts == Interrupts::Steer {
            target.interrupts.avoid = self.ledger.exclusive().clone();
        }
        if policy.workqueues == Workqueues::Steer {
            target.workqueues.avoid = self.ledger.exclusive().clone();
        }
        for entry in self.ledger.entries() {
            let Some(grant) = entry.grant() else { continue };
            let request = self.quiet_request(&entry.container);
            target.interrupts.avoid |= &self.shielded_cpus(&grant.cpus, request.shielded);
            let Some(micros) = request.wake_latency else { continue };
            for cpu in grant.cpus.iter() {
                // Containers on one pod-level grant can ask for different limits.
                let limit = target.wake_latencies.entry(cpu).or_insert(micros);
                *limit = micros.min(*limit);
            }
        }
        Some(target)
    }

    /// A notice for each annotation about quiet CPUs that has no effect on this container.
    pub(super) fn ignored_quiet_annotations(&self, id: &str) -> Vec<Notice> {
        let entry = self.ledger.get(id).filter(|_| self.ledger.mode() == Mode::Active);
        let Some(Entry { container, .. }) = entry else { return Vec::new() };
        let notice = |message| Notice::about(container.subject(), Kind::AnnotationIgnored, message);
        self.quiet_request(container).ignored.into_iter().map(notice).collect()
    }

    fn quiet_request(&self, container: &Container) -> Request {
        let objection = if !self.ledger.is_trusted(container) {
            Some("the namespace is not in trustedNamespaces")
        } else if self.ledger.requested_cpus(container).is_err() {
            Some("it applies only to containers with exclusive CPUs")
        } else {
            None
        };
        let mut request = Request::default();
        // CRI-O acts on its annotations itself, and only where the runtime handler allows them.
        if !self.enforcer.quirks().handles_crio_annotations {
            for (key, value) in container.annotations.crio.requests() {
                let outcome = match objection {
                    Some(why) => Err(why),
                    None => request.add_crio(key, value, self.ledger.policy().partitions),
                };
                if let Err(why) = outcome {
                    request.ignore(key, value, why);
                }
            }
        }
        // Last, so that corepin's own annotation wins.
        match (container.annotations.wake_latency, objection) {
            (Some(micros), Some(why)) => request.ignore("wake-latency.corepin.nri", &micros.to_string(), why),
            (Some(micros), None) => request.wake_latency = Some(micros),
            (None, _) => {}
        }
        request
    }

    fn shielded_cpus(&self, grant: &CpuSet, shielded: Shielded) -> CpuSet {
        match shielded {
            Shielded::None => CpuSet::new(),
            Shielded::All => grant.clone(),
            Shielded::AllButFirstCore => {
                let is_first = |core: &&CpuSet| grant.first().is_some_and(|cpu| core.contains(cpu));
                let first_core = self.ledger.topology().cores.iter().find(is_first);
                first_core.map_or_else(CpuSet::new, |core| grant - core)
            }
        }
    }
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
