//! `corepin verify`: the ledger against the cgroups and the processes' real affinity.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;

use super::affinity::{self, Narrow};
use super::screen::{self, BAD, GOOD, WARN, paint, wrap};
use super::{Output, processes};
use crate::daemon::{ProcRoot, StateDir};
use crate::edge::cgroup::CgroupFs;
use crate::engine::Cgroups;
use crate::engine::model::{CgroupPath, CpuSet};
use crate::engine::report::Report;
use crate::util::text::count;

const OTHERS_NAMED: usize = 30;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    proc: ProcRoot,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Verdict {
    ok: bool,
    exclusive: CpuSet,
    containers_checked: usize,
    processes_checked: usize,
    mismatches: Vec<String>,
    /// Containers whose threads keep to a part of their CPUs, seemingly on purpose.
    narrow_affinity: Vec<String>,
    /// Containers whose cgroup could not be read.
    unchecked: Vec<String>,
    /// Processes outside the ledger that may run on exclusive CPUs: their ids, by name.
    others: BTreeMap<String, Vec<u32>>,
}

pub fn run(args: &Args) -> Result<bool> {
    let mut verdict = compare(&super::fetch_report(&args.state)?, args)?;
    if !verdict.ok {
        // The runtime may have been in the middle of applying updates.
        std::thread::sleep(Duration::from_millis(300));
        let again = compare(&super::fetch_report(&args.state)?, args)?;
        verdict = if again.ok { again } else { verdict };
    }
    args.output.show(&verdict, |verdict| draw(verdict, screen::width()))?;
    Ok(verdict.ok)
}

fn compare(report: &Report, args: &Args) -> Result<Verdict> {
    if matches!(report.state.as_str(), "standby" | "connecting") {
        bail!("corepin's state is \"{}\", so it has no ledger to verify; corepin status says why", report.state);
    }
    let mut cgroups = CgroupFs::new(&report.cgroup_root);
    let mut processes = processes::list(&args.proc.proc_root);
    let (mut mismatches, mut unchecked) = (Vec::new(), Vec::new());
    let mut narrow_affinity = Vec::new();
    let (mut containers_checked, mut processes_checked) = (0, 0);
    for container in &report.containers {
        let cgroup = container.cgroup.as_deref().and_then(CgroupPath::parse);
        let suffix = cgroup.as_ref().map(|cgroup| format!("/{}", cgroup.name()));
        let is_inside = |process: &mut processes::Process| {
            let paths = process.cgroups.lines();
            paths
                .filter_map(|path| Some(path.split_once(suffix.as_ref()?)?.1))
                .any(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let inside: Vec<_> = processes.extract_if(.., is_inside).collect();
        if container.state != "running" {
            continue;
        }
        let (who, wanted) = (&container.subject, &container.cpus);
        let Some((cgroup, cpus)) = cgroup.and_then(|cgroup| cgroups.cpus(&cgroup).ok().map(|cpus| (cgroup, cpus)))
        else {
            unchecked.push(who.to_string());
            continue;
        };
        containers_checked += 1;
        processes_checked += inside.len();
        let cpus = cpus.non_empty().unwrap_or_else(|| report.pools.machine.clone());
        let effective = cgroups.effective_cpus(&cgroup).unwrap_or_else(|| cpus.clone());
        if cpus != *wanted {
            mismatches.push(format!("{who}: its cgroup has CPUs {cpus}, and the ledger says {wanted}"));
        } else if effective != *wanted {
            mismatches.push(format!(
                "{who}: its effective cpuset is {effective}, and the ledger says {wanted}; look for a narrower cpuset \
                 in a cgroup above it, or for a partition that has the missing CPUs"
            ));
        }
        match affinity::of_container(&inside, &(&effective & wanted), container.is_pinned()) {
            Some(Narrow::Mismatch(what)) => mismatches.push(format!("{who}: {what}")),
            Some(Narrow::Note(what)) => narrow_affinity.push(format!("{who}: {what}")),
            None => {}
        }
        if container.quota_removed && cgroups.quota(&cgroup).is_some_and(|quota| quota.micros.is_some()) {
            mismatches.push(format!("{who}: its cgroup has a CFS quota, and the ledger says none"));
        }
        if let Some(stray) = inside.iter().find(|process| !(&process.allowed & &report.pools.machine).is_subset(wanted))
        {
            mismatches.push(format!(
                "{who}: process {} ({}) may run on CPUs {}, and the ledger says {wanted}",
                stray.pid, stray.name, stray.allowed
            ));
        }
    }
    if containers_checked == 0 && !unchecked.is_empty() {
        bail!(
            "no container's cgroup can be read under {}; run corepin with the host's cgroups at --cgroup-root",
            report.cgroup_root.display()
        );
    }

    let exclusive: CpuSet =
        report.containers.iter().filter(|c| c.is_pinned() && c.state == "running").map(|c| &c.cpus).collect();
    let mut others = BTreeMap::<String, Vec<u32>>::new();
    for process in processes.into_iter().filter(|process| process.allowed.intersects(&exclusive)) {
        others.entry(process.name).or_default().push(process.pid);
    }
    let partitioned =
        report.partitions != "none" && report.troubles.iter().all(|trouble| trouble.kind != "PartitionsUnavailable");
    if partitioned && !others.is_empty() {
        mismatches.push("partitions are on, and yet other processes may run on exclusive CPUs".into());
    }
    Ok(Verdict {
        ok: mismatches.is_empty(),
        exclusive,
        containers_checked,
        processes_checked,
        mismatches,
        narrow_affinity,
        unchecked,
        others,
    })
}

fn draw(verdict: &Verdict, width: usize) -> String {
    let mut text: String =
        verdict.mismatches.iter().map(|mismatch| wrap(&paint(BAD, "MISMATCH  "), mismatch, width)).collect();
    if verdict.ok {
        let processes =
            format!("{} process{}", verdict.processes_checked, if verdict.processes_checked == 1 { "" } else { "es" });
        let agrees = format!(
            "the kernel agrees with the ledger: {}, {processes}",
            count(verdict.containers_checked, "container")
        );
        text += &wrap(&paint(GOOD, "ok        "), &agrees, width);
    }
    let mut note = |message: String| text += &wrap(&paint(WARN, "note      "), &message, width);
    if !verdict.unchecked.is_empty() {
        note(format!("no cgroup was found for {}", verdict.unchecked.join(", ")));
    }
    if verdict.processes_checked == 0 && verdict.containers_checked > 0 {
        note("no container's process is visible; run this in the host's PID namespace".into());
    }
    if !verdict.others.is_empty() {
        let named = verdict
            .others
            .iter()
            .map(|(name, pids)| if pids.len() > 1 { format!("{name} ({})", pids.len()) } else { name.clone() });
        let mut names: Vec<String> = named.take(OTHERS_NAMED).collect();
        names.extend((verdict.others.len() > OTHERS_NAMED).then(|| "and more (-o json has all)".into()));
        note(format!(
            "these may also run on the exclusive CPUs {}: {}. Only partitions keep them off.",
            verdict.exclusive,
            names.join(", ")
        ));
    }
    verdict.narrow_affinity.iter().cloned().for_each(note);
    text
}
