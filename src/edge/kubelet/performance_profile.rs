//! What an OpenShift PerformanceProfile means for kubelet, beyond the keys that it passes on.

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::settings::merge_patch;
use super::shapes::Part;
use crate::engine::model::CpuSet;
use crate::util::text;

/// Adds what OpenShift's tuning operator would, and a note for each key about CPUs that has no equivalent.
pub fn complete(part: &mut Part, spec: &Value) -> Result<()> {
    let mut stated = part.config.take().unwrap_or(json!({}));
    for (key, value) in spec["cpu"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let note = match key.as_str() {
            // Every CPU that is not reserved can be granted.
            "reserved" | "isolated" => continue,
            "balanceIsolated" if *value == true => continue,
            "shared" => {
                reserve(&mut stated, key, value)?;
                "spec.cpu.shared is added to reserved.cpus, so that it is never granted; a container that wants \
                 exclusive and shared CPUs needs the annotation pool.corepin.nri: mixed"
                    .into()
            }
            "ovsDpdk" => {
                reserve(&mut stated, key, value)?;
                "spec.cpu.ovsDpdk is added to reserved.cpus, so that it is never granted; set reserved.strict to keep \
                 shared containers off it too"
                    .into()
            }
            "balanceIsolated" => "not carried over: spec.cpu.balanceIsolated; see placement.isolcpus".into(),
            "offlined" => "spec.cpu.offlined needs no key: corepin never grants a CPU that is offline".into(),
            other => format!("not carried over: spec.cpu.{} is not known", text::excerpt(other)),
        };
        part.notes.push(note);
    }
    if spec["globallyDisableIrqLoadBalancing"] == true {
        part.notes.push("not carried over: spec.globallyDisableIrqLoadBalancing; see interrupts: steer".into());
    }
    if stated != json!({}) {
        part.config = Some(with_implied_policies(&stated));
    }
    Ok(())
}

fn reserve(config: &mut Value, key: &str, more: &Value) -> Result<()> {
    let cpus = |key: &str, list: &Value| {
        let list = if list.is_null() { String::new() } else { list.as_str().map_or(list.to_string(), str::to_owned) };
        list.parse::<CpuSet>().map_err(|why| anyhow!("under spec.cpu.{key}: {why}"))
    };
    config["reservedSystemCPUs"] = json!(&cpus("reserved", &config["reservedSystemCPUs"])? | &cpus(key, more)?);
    Ok(())
}

fn with_implied_policies(stated: &Value) -> Value {
    let mut config = json!({ "cpuManagerPolicy": "static", "topologyManagerPolicy": "best-effort" });
    let policy = &stated["topologyManagerPolicy"];
    if policy == "restricted" || policy == "single-numa-node" {
        config["memoryManagerPolicy"] = json!("Static");
    }
    if policy == "single-numa-node" {
        config["cpuManagerPolicyOptions"] = json!({ "full-pcpus-only": "true" });
    }
    merge_patch(&mut config, stated);
    config
}
