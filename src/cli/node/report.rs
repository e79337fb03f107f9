//! Asks the running corepin for its report.

use anyhow::Result;

use crate::edge::admin;
use crate::edge::cgroup::CgroupFs;
use crate::engine::model::CgroupPath;
use crate::engine::report::Report;
use crate::paths::StateDir;
use crate::util::query::Question;

pub fn fetch(state: &StateDir) -> Result<Report> {
    let mut report: Report = serde_json::from_str(&admin::ask(&state.state_dir, Question::Status)?)?;
    if !report.cgroup_root.exists() {
        // The daemon is in a pod, and this command on the node.
        report.cgroup_root = "/sys/fs/cgroup".into();
    }
    Ok(report)
}

/// The report, with what only the cgroups know.
pub fn fetch_with_cgroups(state: &StateDir) -> Result<Report> {
    let mut report = fetch(state)?;
    let cgroups = CgroupFs::new(&report.cgroup_root);
    for container in &mut report.containers {
        let cgroup = container.cgroup.as_deref().and_then(CgroupPath::parse);
        let pod_cgroup = container.pod_cgroup.as_deref().and_then(CgroupPath::parse);
        let throttled = |cgroup: &CgroupPath| Some(cgroups.throttling(cgroup)?.throttled);
        container.throttled_periods = cgroup.as_ref().and_then(throttled);
        container.pod_throttled_periods = pod_cgroup.as_ref().and_then(throttled);
    }
    read_kubelets_cpus(&mut report, &cgroups);
    Ok(report)
}

/// On standby kubelet sets the containers' CPUs, so only their cgroups know them.
pub fn read_kubelets_cpus(report: &mut Report, cgroups: &CgroupFs) {
    if !report.is_standby() {
        return;
    }
    for container in &mut report.containers {
        let cgroup = container.cgroup.as_deref().and_then(CgroupPath::parse);
        container.cpus = cgroup.and_then(|cgroup| cgroups.effective_cpus(&cgroup)).unwrap_or_default();
    }
}
