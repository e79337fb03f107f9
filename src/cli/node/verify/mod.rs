//! `corepin verify`: the ledger against the cgroups and the processes' real affinity, and how quiet pinned CPUs are.

mod noise;
mod quiet;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use quiet::Quiet;
use serde::Serialize;

use super::affinity::{self, Narrow};
use super::other_users::{self, OtherUser, ThreadTimes};
use super::processes::Process;
use super::{processes, report};
use crate::cli::Output;
use crate::cli::screen::{self, BAD, GOOD, WARN, paint, wrap};
use crate::edge::cgroup::CgroupFs;
use crate::engine::Cgroups;
use crate::engine::model::policy::{Partitions, Pool};
use crate::engine::model::{CgroupPath, CpuSet};
use crate::engine::report::{ContainerReport, ContainerState, Report, State};
use crate::paths::{ProcRoot, StateDir, SysfsRoot};
use crate::util::text::count;

const OTHERS_NAMED: usize = 30;
/// A mismatch is always looked at twice, and more often only while the ledger keeps changing.
const MAX_ATTEMPTS: usize = 6;
/// For how long it looks who runs on exclusive CPUs.
const WATCH_FOR: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    proc: ProcRoot,
    #[command(flatten)]
    sys: SysfsRoot,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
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
    /// By pinned container: who else has run on its CPUs while this command watched.
    others_that_ran: BTreeMap<String, Vec<OtherUser>>,
    quiet: Quiet,
}

pub fn run(args: &Args) -> Result<bool> {
    let mut report = report::fetch(&args.state)?;
    let mut verdict = compare(&report, args)?;
    for attempt in 1..MAX_ATTEMPTS {
        if verdict.ok {
            break;
        }
        // The runtime may have been in the middle of applying updates, or a loan may just have begun or ended.
        std::thread::sleep(Duration::from_millis(300));
        let newer = report::fetch(&args.state)?;
        if attempt > 1 && cpus_by_container(&newer) == cpus_by_container(&report) {
            break;
        }
        report = newer;
        verdict = compare(&report, args)?;
    }
    verdict.others_that_ran = watch_for_others(&report, &args.proc.proc_root);
    args.output.show(&verdict, |verdict| draw(verdict, screen::width()))?;
    Ok(verdict.ok)
}

fn watch_for_others(report: &Report, proc_root: &Path) -> BTreeMap<String, Vec<OtherUser>> {
    let earlier = ThreadTimes::read(report, proc_root);
    if earlier.is_empty() {
        return BTreeMap::new();
    }
    std::thread::sleep(WATCH_FOR);
    let runs = ThreadTimes::read(report, proc_root).since(&earlier, report);
    let pinned = report.containers.iter().filter(|container| container.is_pinned());
    pinned.map(|container| (container.subject.to_string(), runs.beside(container, report))).collect()
}

fn cpus_by_container(report: &Report) -> BTreeMap<&str, &CpuSet> {
    report.containers.iter().map(|container| (container.id.as_str(), &container.cpus)).collect()
}

fn compare(report: &Report, args: &Args) -> Result<Verdict> {
    if matches!(report.state, State::Standby | State::Connecting) {
        bail!("corepin's state is \"{}\", so it has no ledger to verify; corepin status says why", report.state);
    }
    let mut cgroups = CgroupFs::new(&report.cgroup_root);
    let mut processes = processes::list(&args.proc.proc_root);
    let mut verdict = Verdict::default();
    for container in &report.containers {
        let cgroup = container.cgroup.as_deref().and_then(CgroupPath::parse);
        let is_inside = |process: &mut Process| cgroup.as_ref().is_some_and(|cgroup| process.is_in(cgroup));
        let inside: Vec<_> = processes.extract_if(.., is_inside).collect();
        if container.state == ContainerState::Running {
            verdict.exclusive |= &container.exclusive_cpus;
            verdict.check(container, cgroup, &inside, &report.pools.machine, &mut cgroups);
        }
    }
    if verdict.containers_checked == 0 && !verdict.unchecked.is_empty() {
        bail!(
            "no container's cgroup can be read under {}; run corepin with the host's cgroups at --cgroup-root",
            report.cgroup_root.display()
        );
    }

    processes.retain(|process| process.allowed.intersects(&verdict.exclusive));
    for process in &processes {
        verdict.others.entry(process.name.clone()).or_default().push(process.pid);
    }
    let partitioned = partitioned_cpus(report);
    if processes.iter().any(|process| process.allowed.intersects(&partitioned)) {
        verdict.mismatches.push("partitions are on, and yet other processes may run on exclusive CPUs".into());
    }
    verdict.quiet = Quiet::survey(report, &processes, &args.proc.proc_root, &args.sys.sysfs);
    verdict.ok = verdict.mismatches.is_empty();
    Ok(verdict)
}

/// A mixed container is no partition, nor is a grant that several containers of a pod share.
fn partitioned_cpus(report: &Report) -> CpuSet {
    if report.partitions == Partitions::None
        || report.troubles.iter().any(|trouble| trouble.kind == "PartitionsUnavailable")
    {
        return CpuSet::new();
    }
    let exclusive = || report.containers.iter().filter(|c| c.pool == Pool::Exclusive);
    let is_alone = |c: &&ContainerReport| exclusive().all(|other| other.id == c.id || !other.cpus.intersects(&c.cpus));
    exclusive().filter(|c| c.state == ContainerState::Running).filter(is_alone).map(|c| &c.cpus).collect()
}

impl Verdict {
    /// Compares one running container with its cgroup, and with the processes `inside` it.
    fn check(
        &mut self,
        container: &ContainerReport,
        cgroup: Option<CgroupPath>,
        inside: &[Process],
        machine: &CpuSet,
        cgroups: &mut CgroupFs,
    ) {
        let (who, wanted) = (&container.subject, &container.cpus);
        let Some((cpus, cgroup)) = cgroup.and_then(|cgroup| Some((cgroups.cpus(&cgroup).ok()?, cgroup))) else {
            self.unchecked.push(who.to_string());
            return;
        };
        self.containers_checked += 1;
        self.processes_checked += inside.len();
        let cpus = cpus.non_empty().unwrap_or_else(|| machine.clone());
        let effective = cgroups.effective_cpus(&cgroup).unwrap_or_else(|| cpus.clone());
        if cpus != *wanted {
            self.mismatches.push(format!("{who}: its cgroup has CPUs {cpus}, and the ledger says {wanted}"));
        } else if effective != *wanted {
            self.mismatches.push(format!(
                "{who}: its effective cpuset is {effective}, and the ledger says {wanted}; look for a narrower cpuset \
                 in a cgroup above it, or for a partition that has the missing CPUs"
            ));
        }
        // Borrowed CPUs and a mixed container's shared ones come and go, and no thread has to follow them.
        let own = (&container.exclusive_cpus - &container.idle_threads)
            .non_empty()
            .unwrap_or_else(|| wanted - &container.borrowed);
        let housekeeping = housekeeping_cpus(&cgroup, cgroups);
        match affinity::of_container(inside, &(&effective & &own), container.is_pinned(), housekeeping.as_ref()) {
            Some(Narrow::Mismatch(what)) => self.mismatches.push(format!("{who}: {what}")),
            Some(Narrow::Note(what)) => self.narrow_affinity.push(format!("{who}: {what}")),
            None => {}
        }
        if container.quota_removed && cgroups.quota(&cgroup).is_some_and(|quota| quota.micros.is_some()) {
            self.mismatches.push(format!("{who}: its cgroup has a CFS quota, and the ledger says none"));
        }
        if let Some(stray) = inside.iter().find(|process| !(&process.allowed & machine).is_subset(wanted)) {
            self.mismatches.push(format!(
                "{who}: process {} ({}) may run on CPUs {}, and the ledger says {wanted}",
                stray.pid, stray.name, stray.allowed
            ));
        }
    }
}

/// crun puts a container's processes one level down, and KubeVirt's cgroup is then there.
fn housekeeping_cpus(container: &CgroupPath, cgroups: &mut CgroupFs) -> Option<CpuSet> {
    let child = |name: &str| CgroupPath::parse(&format!("/{}/{name}", container.as_str()));
    let mut children = ["housekeeping", "container/housekeeping"].into_iter().filter_map(child);
    children.find_map(|child| cgroups.cpus(&child).ok())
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
            "these may also run on the exclusive CPUs {}: {}. Fences keep most off, and partitions all.",
            verdict.exclusive,
            names.join(", ")
        ));
    }
    for (container, users) in &verdict.others_that_ran {
        if let Some(words) = other_users::in_words(users) {
            note(format!("{container}: within {WATCH_FOR:?}, {words}"));
        }
    }
    verdict.narrow_affinity.iter().cloned().for_each(note);
    text + &verdict.quiet.draw(width)
}
