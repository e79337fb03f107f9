//! What a pod's annotations ask for. `rules.rs` says how much of it the policy allows.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::engine::model::MAX_CPUS;
use crate::engine::model::policy::{Choice, CoreKind, Isolcpus, Lend, Memory, Numa, Pool, Smt};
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
    pub numa: Option<Numa>,
    pub distribute: Option<bool>,
    pub smt: Option<Smt>,
    pub core_kind: Option<CoreKind>,
    pub isolcpus: Option<Isolcpus>,
    pub memory: Option<Memory>,
    pub keeps_quota: bool,
    pub grow_to: Option<usize>,
    pub cpu_files: Option<bool>,
    pub podresources: Option<bool>,
    pub lend: Option<Lend>,
    /// In microseconds.
    pub wake_latency: Option<u32>,
    /// The other containers that the pod's annotations name, each with one of those annotations.
    pub for_others: BTreeMap<String, String>,
    /// A message for each annotation that cannot be understood.
    pub malformed: Vec<String>,
}

impl Annotations {
    /// Whether `parse` needs to see a pod's annotation of this name.
    pub fn concerns_corepin(name: &str) -> bool {
        is_meant_for_corepin(name)
    }

    pub fn parse<'a>(annotations: impl IntoIterator<Item = (&'a str, &'a str)>, container: &str) -> Self {
        let mut parsed = Self::default();
        let mut applicable = BTreeMap::new();
        for (name, value) in annotations {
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

pub(super) fn valid_values<T: Choice>(keep: impl Fn(T) -> bool) -> String {
    let words: Vec<&str> = T::WORDS.iter().filter(|(_, value)| keep(*value)).map(|(word, _)| *word).collect();
    format!("the valid values are {}", words.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(annotations: &[(&str, &str)]) -> Annotations {
        Annotations::parse(annotations.iter().copied(), "app")
    }

    #[test]
    fn the_most_specific_valid_annotation_wins() {
        let mut annotations = vec![
            ("core-kind.corepin.nri/container.app", "any"),
            ("core-kind.corepin.nri/pod", "efficiency"),
            ("core-kind.corepin.nri", "performance"),
            ("core-kind.corepin.nri/container.other", "nonsense"),
        ];
        let kind = |annotations: &[_]| parse(annotations).core_kind.unwrap();
        assert_eq!(kind(&annotations), CoreKind::Any);
        annotations[0].1 = "fast";
        assert_eq!(kind(&annotations), CoreKind::Efficiency);
    }

    #[test]
    fn malformed_annotations_are_named_with_the_valid_values() {
        let annotations =
            [("smt.corepin.nri", "on\x1b"), ("nmua.corepin.nri", "x"), ("pool.corepin.nri/app", "shared")];
        assert_eq!(
            parse(&annotations).malformed,
            [
                "annotation pool.corepin.nri/app: \"shared\" is ignored: it may end only in /pod or /container.NAME",
                "annotation nmua.corepin.nri: \"x\" is ignored: the valid keys are pool, numa, distribute, smt, \
                 core-kind, isolcpus, memory, quota, grow-to, cpu-files, podresources, lend, wake-latency",
                "annotation smt.corepin.nri: \"on\\u{1b}\" is ignored: the valid values are pack, whole-cores, spread, one-thread",
            ]
        );
    }

    #[test]
    fn a_misspelt_domain_is_reported_and_other_programs_annotations_are_not() {
        let complaints = |name: &str| {
            let seen = [(name, "shared")].into_iter().filter(|(name, _)| Annotations::concerns_corepin(name));
            Annotations::parse(seen, "app").malformed.len()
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
    fn the_reference_has_a_row_for_each_key_and_no_other() {
        let reference = include_str!("../../../docs/reference/annotations.md");
        let rows = reference.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next()?.split('`').nth(1));
        assert_eq!(std::collections::BTreeSet::from_iter(rows), KEYS.into());
    }
}
