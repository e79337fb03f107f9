//! Takes a configuration out of a values file of the Helm chart.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::config::read_text;
use crate::edge::config;
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Policy;
use crate::util::text;
use crate::util::yaml::{self, Problem};

const MAX_VALUES_BYTES: usize = 4 << 20;

/// The chart checks the other values.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Values {
    config: Option<Value>,
    node_groups: Option<Vec<NodeGroup>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeGroup {
    name: String,
    config: Option<Value>,
    #[serde(rename = "nodeSelector")]
    _node_selector: IgnoredAny,
    #[serde(rename = "paths")]
    _paths: Option<IgnoredAny>,
    #[serde(rename = "resources")]
    _resources: Option<IgnoredAny>,
}

/// Checks every configuration in the file. Returns that of `group`, or of the nodes in no group, which also has to fit
/// the machine with these `online` CPUs.
pub fn load(file: &Path, group: Option<&str>, online: Option<&CpuSet>) -> Result<Policy> {
    choose(&read_text(file, MAX_VALUES_BYTES)?, group, online).map_err(|problem| problem.in_file(file))
}

fn choose(text: &str, group: Option<&str>, online: Option<&CpuSet>) -> Result<Policy, Problem> {
    check_keys(text)?;
    let Values { config, node_groups } = yaml::documents::<Values>(text)?.pop().unwrap_or_default();
    let groups = node_groups.unwrap_or_default();
    let mut names = BTreeSet::new();
    if let Some(twice) = groups.iter().find(|group| !names.insert(group.name.as_str())) {
        return Err(Problem::new(format!("two node groups are named {}; rename one", text::name(&twice.name))));
    }
    let mut chosen = None;
    let of_groups = groups.iter().map(|group| (Some(group.name.as_str()), &group.config));
    for (name, config) in of_groups.chain([(None, &config)]) {
        let text = config.as_ref().map(Value::to_string).unwrap_or_default();
        let policy = config::parse(&text, online.filter(|_| name == group)).map_err(|problem| {
            let of_group = name.map(|name| format!(" of the group {}", text::name(name))).unwrap_or_default();
            Problem::new(format!("in the config{of_group}: {}", problem.message))
        })?;
        if name == group {
            chosen.get_or_insert(policy.unwrap_or_default());
        }
    }
    chosen.ok_or_else(|| {
        let others: String = names.iter().map(|name| format!(", or choose {name}")).collect();
        let asked = text::name(group.unwrap_or_default());
        Problem::new(format!("it has no node group {asked}; leave --group out{}", text::bounded(&others, 500)))
    })
}

/// A file in which nothing is found must not pass for one that means the defaults.
fn check_keys(text: &str) -> Result<(), Problem> {
    const KEYS: [&str; 2] = ["config", "nodeGroups"];
    let mut documents = yaml::documents::<Value>(text)?;
    if documents.len() > 1 {
        return Err(Problem::new(format!("it holds {} YAML documents; merge them into one", documents.len())));
    }
    let values = documents.pop().unwrap_or_default();
    for key in KEYS {
        if let Some(typed) = yaml::misspelling(&values, key) {
            return Err(Problem::new(format!("the chart has no value {}; did you mean {key}?", text::name(typed))));
        }
    }
    if KEYS.iter().all(|key| values.get(key).is_none()) {
        return Err(Problem::new(
            "it has neither config nor nodeGroups at its top level; leave --values out for a plain configuration, or \
             write config: {} for the defaults",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    const VALUES: &str = "image: {tag: v1}
config: {reserved: {count: 2}}
nodeGroups:
  - {name: big, nodeSelector: {size: big}, config: {reserved: {cpus: 0-15}}}
  - {name: plain, nodeSelector: {size: small}, config: {}}";

    #[test]
    fn only_the_chosen_group_has_to_fit_the_machine_and_it_inherits_nothing() {
        let on_eight = |group| choose(VALUES, group, Some(&set("0-7"))).map_err(|problem| problem.message);
        assert_eq!(on_eight(None).unwrap().reserved.count, Some(2));
        assert_eq!(on_eight(Some("plain")), Ok(Policy::default()));
        assert!(
            on_eight(Some("big")).unwrap_err().starts_with("in the config of the group big: reserved.cpus names 8-15")
        );
        assert!(on_eight(Some("bog")).unwrap_err().ends_with("or choose big, or choose plain"));
    }

    #[test]
    fn a_fault_anywhere_is_found() {
        for (right, wrong, cause) in [
            ("config: {}", "config: {quoat: keep}", "in the config of the group plain: "),
            ("config: {}", "confg: {}", "confg"),
            ("nodeSelector: {size: big}", "nodeselector: {}", "nodeselector"),
            ("nodeGroups", "nodegroups", "did you mean nodeGroups"),
            ("name: plain", "name: big", "two node groups are named big"),
            (VALUES, "placement: {smt: pack}", "leave --values out"),
        ] {
            let problem = choose(&VALUES.replace(right, wrong), None, None).unwrap_err();
            assert!(problem.message.contains(cause), "{}", problem.message);
        }
    }
}
