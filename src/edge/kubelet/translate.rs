//! A KubeletConfiguration as corepin's configuration.

use serde_json::{Value, json};

use crate::engine::ledger::Reservation;
use crate::util::text;

#[derive(Debug)]
pub struct Translation {
    /// Only the keys that differ from the defaults.
    pub config: Value,
    /// What was not carried over, or needs no key.
    pub notes: Vec<String>,
}

pub fn translate(kubelet: &Value) -> Result<Translation, String> {
    let mut config = json!({ "version": 1 });
    let mut notes = Vec::new();
    match super::reservation(kubelet)?.0 {
        Some(Reservation::Cpus(cpus)) => config["reserved"]["cpus"] = json!(cpus),
        Some(Reservation::Count(count)) => config["reserved"]["count"] = json!(count),
        None => {}
    }
    let unknown = |what: &str, name: &str| format!("not carried over: {what} \"{}\" is not known", text::excerpt(name));

    for option in enabled(&kubelet["cpuManagerPolicyOptions"]) {
        match option {
            "full-pcpus-only" => config["placement"]["smt"] = json!("whole-cores"),
            "distribute-cpus-across-cores"
                if enabled(&kubelet["cpuManagerPolicyOptions"]).any(|other| other == "full-pcpus-only") =>
            {
                notes.push("not carried over: distribute-cpus-across-cores contradicts full-pcpus-only".into());
            }
            "distribute-cpus-across-cores" => config["placement"]["smt"] = json!("spread"),
            "distribute-cpus-across-numa" => {
                config["placement"]["distribute"] = json!(true);
                // kubelet's option also sends small containers to the emptiest node.
                config["placement"]["nodeOrder"] = json!("balance");
            }
            "strict-cpu-reservation" => config["reserved"]["strict"] = json!(true),
            "align-by-socket" | "prefer-align-cpus-by-uncorecache" => {
                notes.push(format!("{option} needs no key: corepin always does this"))
            }
            other => notes.push(unknown("the CPU manager option", other)),
        }
    }
    for option in enabled(&kubelet["topologyManagerPolicyOptions"]) {
        notes.push(match option {
            "prefer-closest-numa-nodes" => format!("{option} needs no key: corepin always does this"),
            "max-allowable-numa-nodes" => format!("{option} needs no key: corepin takes any number of nodes"),
            other => unknown("the topology manager option", other),
        });
    }
    match kubelet["topologyManagerPolicy"].as_str() {
        None | Some("" | "best-effort") => {}
        Some("none") => {
            notes.push("topologyManagerPolicy none becomes best-effort, which aligns but never refuses".into())
        }
        Some(policy @ ("restricted" | "single-numa-node")) => {
            config["placement"]["numa"] = json!(policy);
            notes.push(
                "not carried over: kubelet also refuses CPUs away from a device; corepin grants and reports them"
                    .into(),
            );
        }
        Some(other) => notes.push(unknown("the topology manager policy", other)),
    }
    if kubelet["topologyManagerScope"] == "pod" {
        config["placement"]["scope"] = json!("pod");
    }
    if kubelet["memoryManagerPolicy"] == "Static" {
        config["memory"] = json!("local");
        notes.push("while kubelet's memoryManagerPolicy stays Static, its nodes bind corepin; set it to None".into());
    }
    if kubelet["featureGates"]["DisableCPUQuotaWithExclusiveCPUs"] == false {
        config["quota"] = json!("keep");
    }
    if kubelet["reservedMemory"].as_array().is_some_and(|nodes| !nodes.is_empty()) {
        notes.push("not carried over: reservedMemory; corepin counts all of a node's memory".into());
    }
    if kubelet["cpuManagerReconcilePeriod"].as_str().is_some_and(|period| !matches!(period, "0s" | "10s")) {
        notes
            .push("not carried over: cpuManagerReconcilePeriod; corepin acts at once, and see --audit-interval".into());
    }
    Ok(Translation { config, notes })
}

fn enabled(options: &Value) -> impl Iterator<Item = &str> {
    let is_off = |value: &Value| {
        *value == false || value.as_str().is_some_and(|word| matches!(&*word.to_lowercase(), "false" | "f" | "0"))
    };
    options.as_object().into_iter().flatten().filter(move |(_, value)| !is_off(value)).map(|(name, _)| name.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_is_carried_over_or_named() {
        let translation = translate(&json!({
            "reservedSystemCPUs": "0,8",
            "cpuManagerPolicyOptions": {
                "full-pcpus-only": "true", "distribute-cpus-across-numa": "true", "strict-cpu-reservation": true,
                "distribute-cpus-across-cores": "false", "align-by-socket": "true", "from-the-future": "true",
            },
            "topologyManagerPolicy": "restricted",
            "topologyManagerScope": "pod",
            "memoryManagerPolicy": "Static",
            "reservedMemory": [{ "numaNode": 0 }],
            "featureGates": { "DisableCPUQuotaWithExclusiveCPUs": false },
        }))
        .unwrap();
        let placement = json!({ "smt": "whole-cores", "distribute": true, "nodeOrder": "balance", "numa": "restricted", "scope": "pod" });
        let reserved = json!({ "cpus": "0,8", "strict": true });
        assert_eq!(
            translation.config,
            json!({ "version": 1, "reserved": reserved, "placement": placement, "memory": "local", "quota": "keep" })
        );
        serde_json::from_value::<crate::engine::model::policy::Policy>(translation.config).unwrap();
        for named in ["align-by-socket", "from-the-future", "reservedMemory"] {
            assert!(translation.notes.iter().any(|note| note.contains(named)), "{named}");
        }
    }
}
