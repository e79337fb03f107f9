//! Whether a DaemonSet is meant to run on a Node, by its `nodeSelector` and its required node affinity.
//!
//! Taints are left out. One that evicts corepin's pod is no wish to uninstall it.

use serde_json::{Value, json};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn selects(daemonset: &Value, node: &Value) -> bool {
    let (pod, labels) = (&daemonset["spec"]["template"]["spec"], &node["metadata"]["labels"]);
    let has_labels = pod["nodeSelector"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value);
    let fields = json!({ "metadata.name": node["metadata"]["name"] });
    let matches = |term: &Value| {
        items(&term["matchExpressions"]).all(|requirement| is_met(requirement, labels))
            && items(&term["matchFields"]).all(|requirement| is_met(requirement, &fields))
    };
    let affinity = &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    has_labels && (affinity.is_null() || items(&affinity["nodeSelectorTerms"]).any(matches))
}

fn is_met(requirement: &Value, labels: &Value) -> bool {
    let label = &labels[requirement["key"].as_str().unwrap_or_default()];
    let is_listed = items(&requirement["values"]).any(|value| value == label);
    let number = |value: &Value| value.as_str()?.parse::<i64>().ok();
    let numbers = number(label).zip(number(&requirement["values"][0]));
    match requirement["operator"].as_str() {
        Some("In") => is_listed,
        Some("NotIn") => !is_listed,
        Some("Exists") => !label.is_null(),
        Some("DoesNotExist") => label.is_null(),
        Some("Gt") => numbers.is_some_and(|(has, bound)| has > bound),
        Some("Lt") => numbers.is_some_and(|(has, bound)| has < bound),
        // What is not understood must not count as an uninstall.
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selects_the_node(pod: Value) -> bool {
        let node = json!({ "metadata": { "name": "n1", "labels": { "pool": "dpdk", "cores": "64" } } });
        selects(&json!({ "spec": { "template": { "spec": pod } } }), &node)
    }

    fn with_terms(terms: Value) -> Value {
        let required = json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } });
        json!({ "affinity": { "nodeAffinity": required } })
    }

    #[test]
    fn every_label_of_the_selector_and_any_term_of_the_affinity_has_to_match() {
        assert!(selects_the_node(json!({})));
        assert!(selects_the_node(json!({ "nodeSelector": { "pool": "dpdk" } })));
        assert!(!selects_the_node(json!({ "nodeSelector": { "pool": "dpdk", "gpu": "yes" } })));
        let by_name = |name| json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [name] }] });
        assert!(selects_the_node(with_terms(json!([by_name("n2"), by_name("n1")]))));
        assert!(!selects_the_node(with_terms(json!([by_name("n2")]))));
    }

    #[test]
    fn each_operator_means_what_it_does_to_kubernetes() {
        let cases = [
            ("pool", "In", "dpdk", true),
            ("gpu", "In", "dpdk", false),
            ("pool", "NotIn", "dpdk", false),
            ("gpu", "NotIn", "dpdk", true),
            ("gpu", "Exists", "", false),
            ("gpu", "DoesNotExist", "", true),
            ("cores", "Gt", "8", true),
            ("cores", "Lt", "8", false),
            ("pool", "Gt", "8", false),
            ("pool", "FromTheFuture", "", true),
        ];
        for (key, operator, value, expected) in cases {
            let term = json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": [value] }] });
            assert_eq!(selects_the_node(with_terms(json!([term]))), expected, "{key} {operator} {value}");
        }
    }
}
