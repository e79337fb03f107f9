//! Whether the node can be migrated without moving a container, and what the operator should know first.

use serde_json::Value;

use super::survey::Survey;
use crate::cli::node::doctor::findings::{Findings, Level};
use crate::cli::node::report;
use crate::edge::kubelet::checkpoints::{self, CPU_MANAGER};
use crate::edge::{config, kubelet};
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Policy;
use crate::engine::report::{Report, State};
use crate::paths::Paths;
use crate::util::{files, text};

pub fn all(survey: &Survey, paths: &Paths) -> Findings {
    let mut found = Findings::default();
    let root = &survey.plan.root;
    if survey.plan.is_empty() {
        if checkpoints::is_static(&root.join(CPU_MANAGER)).is_some() {
            found.ok("kubelet", "its CPU and memory managers are off, so there is nothing to migrate");
        } else {
            let message =
                format!("no static policy was found, but nor can {CPU_MANAGER} in {} be read", root.display());
            found.add(Level::Fail, "kubelet", message, "run this as root on the node, or pass --kubelet-dir");
        }
        return found;
    }
    let granted: CpuSet = checkpoints::grants(root).iter().map(|(_, _, cpus)| cpus).collect();
    match granted.is_empty() {
        true => found.ok("kubelet", "it has pinned no container"),
        false => {
            found.ok("kubelet", format!("it has pinned containers to CPUs {granted}, and corepin will adopt them"))
        }
    }
    if survey.kubelet.config_files.is_empty() && survey.kubelet.flags.is_empty() {
        let remedy = "name its files with --kubelet-config, --kubelet-config-dir and --kubelet-flags";
        found.add(Level::Fail, "kubelet", "its settings were not found", remedy);
    }
    for obstacle in &survey.obstacles {
        found.add(Level::Warn, "by hand", obstacle, "mend that for --apply, or follow the steps by hand");
    }
    if let Some((report, policy)) = check_corepin(&mut found, paths) {
        super::clients::check(&mut found, &report, &survey.plan, policy.kubevirt);
        check_reservation(&mut found, &policy, &granted);
        check_settings(&mut found, &policy, &survey.kubelet.settings);
    }
    if let Some(policy) = survey.kubelet.settings["topologyManagerPolicy"].as_str().filter(|policy| *policy != "none") {
        let policy = text::excerpt(policy);
        found.ok("topology", format!("topologyManagerPolicy stays {policy}, and from now on aligns only devices"));
    }
    found.add(Level::Note, "afterwards", SOURCE_OF_FILES, CHANGE_THE_SOURCE);
    found
}

pub const SOURCE_OF_FILES: &str =
    "kubelet will not start if an upgrade or a provisioning tool writes the old settings again";
pub const CHANGE_THE_SOURCE: &str =
    "make the same changes there; for kubeadm that is the ConfigMap kubelet-config in kube-system, and any patches";

/// Returns the report of the running corepin, and the configuration that it has in force.
fn check_corepin(found: &mut Findings, paths: &Paths) -> Option<(Report, Policy)> {
    let report = match report::fetch(&paths.state) {
        Ok(report) => report,
        Err(error) => {
            let remedy = "install it first: it stands by until kubelet lets go";
            found.add(Level::Fail, "corepin", format!("{error:#}"), remedy);
            return None;
        }
    };
    let running = report.containers.len();
    if !report.synchronized {
        found.add(Level::Fail, "corepin", "it is not connected to the runtime", "corepin doctor says why");
    } else if report.state == State::Unpinned {
        found.add(Level::Fail, "corepin", "it pins nothing since unpin-all", "restart it");
    } else {
        found
            .ok("corepin", format!("its state is {}, and it sees {}", report.state, text::count(running, "container")));
    }
    for trouble in report.troubles.iter().filter(|trouble| trouble.kind != "Standby") {
        found.add(Level::Warn, "corepin", &trouble.message, "corepin status shows when that is over");
    }
    let policy = policy_in_force(&report, paths);
    if policy.is_none() {
        let remedy = "make its state directory writable, and use the same release for both";
        found.add(Level::Fail, "settings", "corepin's configuration cannot be read from its state file", remedy);
    }
    Some((report, policy?))
}

/// The configuration file is in corepin's pod, but the state file has its text.
fn policy_in_force(report: &Report, paths: &Paths) -> Option<Policy> {
    let state = files::read(&paths.state.state_dir.join("state.json"), 64 << 20).unwrap_or_default();
    match serde_json::from_slice::<Value>(&state).unwrap_or_default()["lastGoodConfig"].as_str() {
        Some(text) => config::parse(text, None).ok().map(Option::unwrap_or_default),
        None => report.config.is_none().then(Policy::default),
    }
}

fn check_reservation(found: &mut Findings, policy: &Policy, granted: &CpuSet) {
    if let Some(taken) = policy.reserved.cpus.as_ref().and_then(|reserved| (reserved & granted).non_empty()) {
        let message = format!("corepin's reserved.cpus has CPUs {taken}, so it would move the containers on them");
        found.add(Level::Fail, "settings", message, "reserve the CPUs that kubelet does, or remove the key");
    }
}

/// Once kubelet's settings are gone, only corepin's say how new pods are placed.
fn check_settings(found: &mut Findings, policy: &Policy, kubelets: &Value) {
    let translation = match kubelet::translate(kubelets) {
        Ok(translation) => translation.config,
        Err(why) => {
            return found.add(
                Level::Warn,
                "settings",
                why.to_string(),
                "compare kubelet's settings with corepin's by hand",
            );
        }
    };
    let mut missing = Vec::new();
    differences(&translation, &serde_json::to_value(policy).unwrap_or_default(), "", &mut missing);
    if missing.is_empty() {
        found.ok("settings", "corepin's configuration matches kubelet's");
    } else {
        let remedy = format!("to keep kubelet's rules, set {} in corepin's configuration", missing.join(", "));
        found.add(Level::Warn, "settings", "corepin will place new pods by other rules than kubelet did", remedy);
    }
}

/// Adds `key: value` for each setting of `wanted` that `actual` has otherwise.
fn differences(wanted: &Value, actual: &Value, key: &str, missing: &mut Vec<String>) {
    // corepin follows kubelet's reservation by itself.
    let needs_no_key = matches!(key, "version" | "reserved.cpus" | "reserved.count");
    if let Some(keys) = wanted.as_object() {
        for (name, value) in keys {
            differences(value, &actual[name], format!("{key}.{name}").trim_start_matches('.'), missing);
        }
    } else if wanted != actual && !needs_no_key {
        missing.push(format!("{key}: {}", wanted.to_string().trim_matches('"')));
    }
}
