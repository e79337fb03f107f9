//! A KubeletConfiguration as corepin's configuration.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::flags::{self, Form};
use crate::engine::ledger::Reservation;
use crate::util::{text, yaml};

#[derive(Debug)]
pub struct Translation {
    /// Only the keys that differ from the defaults.
    pub config: Value,
    /// What was not carried over, or needs no key.
    pub notes: Vec<String>,
}

pub fn translate(kubelet: &Value) -> Result<Translation> {
    let mut config = json!({ "version": 1 });
    let mut notes = misspelt_keys(kubelet);
    check_forms(kubelet)?;
    match super::reserved(kubelet)?.reservation() {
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
        Some(policy @ ("restricted" | "single-numa-node")) => config["placement"]["numa"] = json!(policy),
        Some(other) => notes.push(unknown("the topology manager policy", other)),
    }
    match kubelet["topologyManagerScope"].as_str() {
        None | Some("" | "container") => {}
        Some("pod") => config["placement"]["scope"] = json!("pod"),
        Some(other) => notes.push(unknown("the topology manager scope", other)),
    }
    match kubelet["memoryManagerPolicy"].as_str() {
        None | Some("" | "None") => {}
        Some("Static") => {
            config["memory"] = json!("local");
            notes.push(
                "while kubelet's memoryManagerPolicy stays Static, its nodes bind corepin; set it to None and delete \
                 memory_manager_state in kubelet's directory, or kubelet will not start"
                    .into(),
            );
        }
        Some(other) => notes.push(unknown("the memory manager policy", other)),
    }
    if flags::boolean(&kubelet["featureGates"]["DisableCPUQuotaWithExclusiveCPUs"]) == Some(false) {
        config["quota"] = json!("keep");
    }
    if kubelet["reservedMemory"].as_array().is_some_and(|nodes| !nodes.is_empty()) {
        notes.push("not carried over: reservedMemory; corepin counts all of a node's memory".into());
    }
    if kubelet["cpuManagerReconcilePeriod"].as_str().is_some_and(|period| !matches!(period, "0s" | "10s")) {
        notes
            .push("not carried over: cpuManagerReconcilePeriod; corepin acts at once, and see --audit-interval".into());
    }
    if config == json!({ "version": 1 }) {
        notes.push("these settings reserve no CPUs and change no placement, so corepin's defaults apply".into());
    }
    Ok(Translation { config, notes })
}

fn enabled(options: &Value) -> impl Iterator<Item = &str> {
    let options = options.as_object().into_iter().flatten();
    options.filter(|(_, value)| flags::boolean(value) != Some(false)).map(|(name, _)| name.as_str())
}

/// kubelet ignores a key that it does not know, so the node may not run as its owner thinks.
fn misspelt_keys(kubelet: &Value) -> Vec<String> {
    let note = |typed: &str, key: &str| {
        format!("not carried over: kubelet does not know \"{}\"; did you mean \"{key}\"?", text::excerpt(typed))
    };
    let mut notes = Vec::new();
    for setting in flags::SETTINGS {
        notes.extend(yaml::misspelling(kubelet, setting.key).map(|typed| note(typed, setting.key)));
    }
    for key in ["kubeReserved", "systemReserved"] {
        notes.extend(yaml::misspelling(&kubelet[key], "cpu").map(|typed| note(typed, "cpu")));
    }
    notes
}

/// A value of the wrong form would otherwise read as one that is not set.
fn check_forms(kubelet: &Value) -> Result<()> {
    for setting in flags::SETTINGS {
        let (key, value) = (setting.key, &kubelet[setting.key]);
        let (fits, wanted) = match setting.form {
            Form::Word => (value.is_string(), "one word"),
            Form::Map | Form::Gates => (value.is_object(), "a map, with a `name: value` on each line below it"),
            Form::List => (value.is_array(), "a list"),
            Form::Cpus => continue,
        };
        if !fits && !value.is_null() {
            bail!("{key} is {}; write it as {wanted}", text::excerpt(&value.to_string()));
        }
    }
    for (option, value) in kubelet["cpuManagerPolicyOptions"].as_object().into_iter().flatten() {
        if flags::boolean(value).is_none() {
            let (option, value) = (text::excerpt(option), text::excerpt(&value.to_string()));
            bail!("the CPU manager option {option} is {value}; write \"true\" or \"false\"");
        }
    }
    Ok(())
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
