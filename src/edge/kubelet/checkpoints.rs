//! The state files of kubelet's CPU and memory managers. kubelet does not start if one names another policy than its own.

use std::path::Path;

use serde_json::Value;

use super::files::read_text;
use crate::engine::model::CpuSet;

pub const CPU_MANAGER: &str = "cpu_manager_state";
pub const MEMORY_MANAGER: &str = "memory_manager_state";

fn read(file: &Path) -> Option<Value> {
    let state: Value = serde_json::from_str(&read_text(file).ok()?).ok()?;
    // From Kubernetes 1.37 the content is JSON in a string. The keys beside it are only for older kubelets.
    match state["data"].as_str() {
        Some(content) => serde_json::from_str(content).ok(),
        None => Some(state),
    }
}

/// `None` while the file is missing or half written.
pub fn is_static(file: &Path) -> Option<bool> {
    Some(read(file)?["policyName"].as_str()?.eq_ignore_ascii_case("static"))
}

/// The exclusive CPUs that the static policy has given out, each with the pod's UID and the container's name.
pub fn grants(root: &Path) -> Vec<(String, String, CpuSet)> {
    let state = read(&root.join(CPU_MANAGER)).unwrap_or_default();
    let mut grants = Vec::new();
    for (uid, containers) in state["entries"].as_object().into_iter().flatten() {
        for (name, cpus) in containers.as_object().into_iter().flatten() {
            let cpus = cpus.as_str().and_then(|cpus| cpus.parse().ok());
            grants.extend(cpus.map(|cpus| (uid.clone(), name.clone(), cpus)));
        }
    }
    grants
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_content_is_found_under_data() {
        let dir = tempfile::tempdir().unwrap();
        let content = r#"{"policyName":"static","defaultCpuSet":"0","entries":{"uid":{"app":"1-2"}}}"#;
        let state = serde_json::json!({ "data": content, "dataChecksum": 1 });
        std::fs::write(dir.path().join(CPU_MANAGER), state.to_string()).unwrap();
        assert_eq!(is_static(&dir.path().join(CPU_MANAGER)), Some(true));
        assert_eq!(grants(dir.path()), [("uid".into(), "app".into(), "1-2".parse().unwrap())]);
    }
}
