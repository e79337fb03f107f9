//! Takes a configuration out of a values file of the Helm chart.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::config::read_text;
use crate::edge::config;
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Policy;
use crate::util::text;
use crate::util::yaml::{self, Problem};

const MAX_VALUES_BYTES: usize = 4 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Values {
    config: Option<Value>,
    node_groups: Option<Vec<NodeGroup>>,
}

#[derive(Deserialize)]
struct NodeGroup {
    name: String,
    config: Option<Value>,
}

/// Checks every configuration in the file. Returns that of `group`, or of the nodes in no group, which also has to fit
/// the machine with these `online` CPUs.
pub fn load(file: &Path, group: Option<&str>, online: Option<&CpuSet>) -> Result<Policy> {
    choose(&read_text(file, MAX_VALUES_BYTES)?, group, online).map_err(|problem| problem.in_file(file))
}

fn choose(text: &str, group: Option<&str>, online: Option<&CpuSet>) -> Result<Policy, Problem> {
    let mut documents = yaml::documents::<Values>(text)?;
    if documents.len() > 1 {
        return Err(Problem::new(format!("it holds {} YAML documents; merge them into one", documents.len())));
    }
    let Values { config, node_groups } = documents.pop().unwrap_or_default();
    if config.is_none() && node_groups.is_none() {
        super::note("note: the values have neither config nor nodeGroups, so the defaults apply");
    }
    let groups = node_groups.unwrap_or_default();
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
        let names: Vec<&str> = groups.iter().map(|group| group.name.as_str()).collect();
        let (asked, names) = (text::name(group.unwrap_or_default()), text::bounded(&names.join(", "), 500));
        Problem::new(format!("it has no node group {asked}; leave --group out, or choose from: {names}"))
    })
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
        assert!(on_eight(Some("bog")).unwrap_err().ends_with("choose from: big, plain"));
    }

    #[test]
    fn a_fault_in_any_group_is_found() {
        let problem = choose(&VALUES.replace("config: {}", "config: {quoat: keep}"), None, None).unwrap_err();
        assert!(problem.message.starts_with("in the config of the group plain: "), "{}", problem.message);
    }
}
