//! What a pod's annotations ask for, and how much of it the policy allows.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::engine::model::policy::{Choice, CoreKind, Isolcpus, Lend, Memory, Numa, Placement, Policy, Pool, Smt};
use crate::engine::model::{CrioAnnotations, MAX_CPUS};
use crate::util::text;

const ANNOTATION_DOMAIN: &str = ".corepin.nri";
const KEYS: [&str; 13] = [
    "pool",
    "numa",
    "distribute",
    "smt",
    "core-kind",
    "isolcpus",
    "memory",
    "quota",
    "grow-to",
    "cpu-files",
    "podresources",
    "lend",
    "wake-latency",
];
/// The kernel keeps a resume latency in 31 bits, and takes the largest value for "no limit".
const MAX_WAKE_LATENCY: u32 = i32::MAX as u32 - 1;
/// Each complaint becomes an Event, and a pod may carry thousands of annotations.
const MAX_COMPLAINTS: usize = 8;
const MAX_NAMED_CONTAINERS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Annotations {
    pub pool: Option<Pool>,
    numa: Option<Numa>,
    distribute: Option<bool>,
    smt: Option<Smt>,
    core_kind: Option<CoreKind>,
    isolcpus: Option<Isolcpus>,
    memory: Option<Memory>,
    pub keeps_quota: bool,
    pub grow_to: Option<usize>,
    pub cpu_files: Option<bool>,
    pub podresources: Option<bool>,
    pub lend: Option<Lend>,
    /// In microseconds.
    pub wake_latency: Option<u32>,
    pub crio: CrioAnnotations,
    /// The other containers that the pod's annotations name, each with one of those annotations.
    pub for_others: BTreeMap<String, String>,
    malformed: Vec<String>,
}

/// The policy as it applies to one container.
pub struct Rules {
    pub placement: Placement,
    pub memory: Memory,
    /// Why each annotation that has no effect was ignored.
    pub ignored: Vec<String>,
}

impl Annotations {
    /// Whether `parse` needs to see a pod's annotation of this name.
    pub fn concerns_corepin(name: &str) -> bool {
        name.contains(CrioAnnotations::DOMAIN) || is_meant_for_corepin(name)
    }

    pub fn parse<'a>(annotations: impl IntoIterator<Item = (&'a str, &'a str)>, container: &str) -> Self {
        let mut parsed = Self::default();
        let mut applicable = BTreeMap::new();
        for (name, value) in annotations {
            parsed.crio.add(name, value, container);
            let (prefix, scope) = name.split_once('/').map_or((name, None), |(prefix, scope)| (prefix, Some(scope)));
            let Some(key) = prefix.strip_suffix(ANNOTATION_DOMAIN) else {
                if is_meant_for_corepin(name) {
                    let why = format!("write it as KEY{ANNOTATION_DOMAIN}, where KEY is one of {}", KEYS.join(", "));
                    parsed.complain(name, value, &why);
                }
                continue;
            };
            let specificity = match scope.map(|scope| (scope, scope.strip_prefix("container."))) {
                None => 0,
                Some(("pod", _)) => 1,
                Some((_, Some(named))) if named == container => 2,
                Some((_, Some(other))) => {
                    if parsed.for_others.len() < MAX_NAMED_CONTAINERS {
                        parsed.for_others.insert(text::name(other), text::name(name));
                    }
                    continue;
                }
                Some(_) => {
                    parsed.complain(name, value, "it may end only in /pod or /container.NAME");
                    continue;
                }
            };
            applicable.insert((specificity, key), (name, value));
        }
        // The most specific comes last and so wins.
        for ((_, key), (name, value)) in applicable {
            let outcome = match key {
                "pool" => choose(&mut parsed.pool, value),
                "numa" => choose(&mut parsed.numa, value),
                "distribute" => choose(&mut parsed.distribute, value),
                "smt" => choose(&mut parsed.smt, value),
                "core-kind" => choose(&mut parsed.core_kind, value),
                "isolcpus" => choose(&mut parsed.isolcpus, value),
                "memory" => choose(&mut parsed.memory, value),
                "quota" if value.trim() == "keep" => {
                    parsed.keeps_quota = true;
                    Ok(())
                }
                "quota" => Err("the valid value is keep".into()),
                "grow-to" => number(&mut parsed.grow_to, value, 1..=MAX_CPUS, "CPUs"),
                "cpu-files" => choose(&mut parsed.cpu_files, value),
                "podresources" => choose(&mut parsed.podresources, value),
                "lend" => choose(&mut parsed.lend, value),
                "wake-latency" => number(&mut parsed.wake_latency, value, 0..=MAX_WAKE_LATENCY, "microseconds"),
                _ => Err(format!("the valid keys are {}", KEYS.join(", "))),
            };
            if let Err(why) = outcome {
                parsed.complain(name, value, &why);
            }
        }
        parsed
    }

    fn complain(&mut self, name: &str, value: &str, why: &str) {
        if self.malformed.len() < MAX_COMPLAINTS {
            let (name, value) = (text::name(name), text::excerpt(value));
            self.malformed.push(format!("annotation {name}: \"{value}\" is ignored: {why}"));
        }
    }

    pub fn rules(&self, policy: &Policy, trusted: bool) -> Rules {
        const UNTRUSTED: &str = "the namespace is not in trustedNamespaces";
        const LOOSER: &str = "it would loosen the node's rule";
        let node = policy.placement;
        let mut ignored = self.malformed.clone();
        let placement = Placement {
            numa: allowed("numa", self.numa, node.numa, &mut ignored, |numa| (numa < node.numa).then_some(LOOSER)),
            distribute: allowed("distribute", self.distribute, node.distribute, &mut ignored, |distribute| {
                (distribute && !trusted).then_some(UNTRUSTED)
            }),
            smt: allowed("smt", self.smt, node.smt, &mut ignored, |smt| match smt {
                _ if node.smt == Smt::WholeCores => Some(LOOSER),
                Smt::Spread if !trusted => Some(UNTRUSTED),
                _ => None,
            }),
            isolcpus: allowed("isolcpus", self.isolcpus, node.isolcpus, &mut ignored, |isolcpus| {
                (isolcpus > node.isolcpus && !trusted).then_some(UNTRUSTED)
            }),
            core_kind: self.core_kind.unwrap_or(node.core_kind),
            ..node
        };
        Rules { placement, memory: self.memory.unwrap_or(policy.memory), ignored }
    }
}

/// Whether the part before the slash has the word corepin in it, with at most one slip. The part after it is often
/// a container's name, and corepin's own container is called that.
fn is_meant_for_corepin(name: &str) -> bool {
    let prefix = name.split('/').next().unwrap_or_default();
    let mut words = prefix.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| (6..=8).contains(&word.len()));
    words.any(|word| strsim::osa_distance(&word.to_ascii_lowercase(), "corepin") <= 1)
}

fn choose<T: Choice>(asked: &mut Option<T>, value: &str) -> Result<(), String> {
    let found = T::WORDS.iter().find(|(word, _)| *word == value.trim());
    *asked = Some(found.ok_or_else(|| valid_values::<T>(|_| true))?.1);
    Ok(())
}

fn number<T>(asked: &mut Option<T>, value: &str, range: RangeInclusive<T>, unit: &str) -> Result<(), String>
where
    T: FromStr + PartialOrd + Display,
{
    let Some(number) = value.trim().parse().ok().filter(|number| range.contains(number)) else {
        return Err(format!("write a whole number of {unit} from {} to {}", range.start(), range.end()));
    };
    *asked = Some(number);
    Ok(())
}

fn valid_values<T: Choice>(keep: impl Fn(T) -> bool) -> String {
    let words: Vec<&str> = T::WORDS.iter().filter(|(_, value)| keep(*value)).map(|(word, _)| *word).collect();
    format!("the valid values are {}", words.join(", "))
}

/// The value that the pod asked for, unless `objection` has a reason against it. Asking for the node's own setting is always allowed.
fn allowed<T: Choice + PartialEq + Display>(
    key: &str,
    asked: Option<T>,
    default: T,
    ignored: &mut Vec<String>,
    objection: impl Fn(T) -> Option<&'static str>,
) -> T {
    let objection = |value: T| objection(value).filter(|_| value != default);
    let asked = asked.unwrap_or(default);
    let Some(why) = objection(asked) else { return asked };
    let valid = valid_values(|value| objection(value).is_none());
    ignored.push(format!("annotation {key}{ANNOTATION_DOMAIN}: \"{asked}\" is ignored: {why}; here {valid}"));
    default
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(annotations: &[(&str, &str)], policy: &Policy, trusted: bool) -> Rules {
        Annotations::parse(annotations.iter().copied(), "app").rules(policy, trusted)
    }

    #[test]
    fn the_most_specific_valid_annotation_wins() {
        let mut annotations = vec![
            ("core-kind.corepin.nri/container.app", "any"),
            ("core-kind.corepin.nri/pod", "efficiency"),
            ("core-kind.corepin.nri", "performance"),
            ("core-kind.corepin.nri/container.other", "nonsense"),
        ];
        let kind = |annotations: &[_]| rules(annotations, &Policy::default(), false).placement.core_kind;
        assert_eq!(kind(&annotations), CoreKind::Any);
        annotations[0].1 = "fast";
        assert_eq!(kind(&annotations), CoreKind::Efficiency);
    }

    #[test]
    fn malformed_annotations_are_named_with_the_valid_values() {
        let annotations =
            [("smt.corepin.nri", "on\x1b"), ("nmua.corepin.nri", "x"), ("pool.corepin.nri/app", "shared")];
        assert_eq!(
            rules(&annotations, &Policy::default(), true).ignored,
            [
                "annotation pool.corepin.nri/app: \"shared\" is ignored: it may end only in /pod or /container.NAME",
                "annotation nmua.corepin.nri: \"x\" is ignored: the valid keys are pool, numa, distribute, smt, \
                 core-kind, isolcpus, memory, quota, grow-to, cpu-files, podresources, lend, wake-latency",
                "annotation smt.corepin.nri: \"on\\u{1b}\" is ignored: the valid values are pack, whole-cores, spread",
            ]
        );
    }

    #[test]
    fn a_misspelt_domain_is_reported_and_other_programs_annotations_are_not() {
        let complaints = |name: &str| {
            let seen = [(name, "shared")].into_iter().filter(|(name, _)| Annotations::concerns_corepin(name));
            Annotations::parse(seen, "app").rules(&Policy::default(), true).ignored.len()
        };
        for name in ["corepin.nri/pool", "pool.corepin.io", "pool.corpin.nri", "pool.CorePin.nri", "pool-corepin.nri"] {
            assert_eq!(complaints(name), 1, "{name}");
        }
        for name in
            ["pool.corepin.nri", "coredns.io/x", "tolerate-missing-nri-plugins.noderesource.dev/container.corepin"]
        {
            assert_eq!(complaints(name), 0, "{name}");
        }
    }

    #[test]
    fn numbers_are_whole_and_in_range() {
        let grow_to = |value| Annotations::parse([("grow-to.corepin.nri", value)], "app").grow_to;
        assert_eq!([" 4", "4000m", "0", "-1", "2.5", "99999999"].map(grow_to), [Some(4), None, None, None, None, None]);
    }

    #[test]
    fn only_trusted_pods_spread_distribute_or_ask_for_isolcpus() {
        let greedy =
            [("smt.corepin.nri", "spread"), ("distribute.corepin.nri", "true"), ("isolcpus.corepin.nri", "prefer")];
        let refused = rules(&greedy, &Policy::default(), false);
        assert_eq!((refused.placement, refused.ignored.len()), (Placement::default(), 3));
        let granted = rules(&greedy, &Policy::default(), true).placement;
        assert_eq!((granted.smt, granted.distribute, granted.isolcpus), (Smt::Spread, true, Isolcpus::Prefer));
    }

    #[test]
    fn a_hard_rule_can_be_tightened_but_not_loosened() {
        let mut policy = Policy::default();
        policy.placement.numa = Numa::Restricted;
        policy.placement.smt = Smt::WholeCores;
        let loose = rules(&[("numa.corepin.nri", "best-effort"), ("smt.corepin.nri", "pack")], &policy, true);
        assert_eq!(loose.placement, policy.placement);
        assert!(loose.ignored[0].ends_with("here the valid values are restricted, single-numa-node"));
        assert_eq!(rules(&[("numa.corepin.nri", "single-numa-node")], &policy, false).placement.numa, Numa::SingleNode);
    }
}
