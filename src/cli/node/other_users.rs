//! Who else has run on a pinned container's CPUs, from two readings of each thread's CPU time.
//!
//! The kernel tells only on which CPU a thread ran last, so all of its time between the readings is counted for that
//! one. A process that begins and ends between them is missed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::processes;
use crate::cli::screen;
use crate::engine::model::CgroupPath;
use crate::engine::report::{ContainerReport, Report};
use crate::util::{files, text};

const MOST_NAMED: usize = 5;

/// The nanoseconds that each thread has run, by its folder in `/proc`.
#[derive(Default)]
pub struct ThreadTimes(BTreeMap<PathBuf, u64>);

#[derive(Serialize)]
pub struct OtherUser {
    /// Of its processes.
    pub name: String,
    pub millis: f64,
}

/// A thread that has run, and was on an exclusive CPU last.
struct Run {
    name: String,
    cpu: usize,
    nanos: u64,
    /// The text of its `cgroup` file.
    cgroups: String,
}

pub struct Runs(Vec<Run>);

impl ThreadTimes {
    /// Reads nothing on a node without exclusive CPUs.
    pub fn read(report: &Report, proc_root: &Path) -> Self {
        if report.pools.exclusive.is_empty() {
            return Self::default();
        }
        let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        // `self` is this process once more.
        let processes = entries(proc_root).filter(|dir| !dir.is_symlink());
        let time = |thread: PathBuf| {
            let nanos = files::read_value(&thread.join("schedstat")).ok()?.split(' ').next()?.parse().ok()?;
            Some((thread, nanos))
        };
        Self(processes.flat_map(|process| entries(&process.join("task"))).filter_map(time).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn since(&self, earlier: &Self, report: &Report) -> Runs {
        let run = |(thread, nanos): (&PathBuf, &u64)| {
            let nanos = nanos.checked_sub(earlier.0.get(thread).copied().unwrap_or(0)).filter(|nanos| *nanos > 0)?;
            let cpu = last_cpu(thread).filter(|cpu| report.pools.exclusive.contains(*cpu))?;
            let name = text::name(&files::read_value(&thread.join("../../comm")).ok()?);
            Some(Run { name, cpu, nanos, cgroups: files::read_value(&thread.join("cgroup")).ok()? })
        };
        Runs(self.0.iter().filter(|_| !earlier.is_empty()).filter_map(run).collect())
    }
}

fn last_cpu(thread: &Path) -> Option<usize> {
    let stat = files::read_value(&thread.join("stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(36)?.parse().ok()
}

impl Runs {
    /// The busiest first. The containers on the same grant are no others.
    pub fn beside(&self, container: &ContainerReport, report: &Report) -> Vec<OtherUser> {
        let owners = report.containers.iter().filter(|other| other.exclusive_cpus == container.exclusive_cpus);
        let own: Vec<CgroupPath> = owners.filter_map(|owner| CgroupPath::parse(owner.cgroup.as_deref()?)).collect();
        if own.is_empty() {
            // Nothing tells a virtual machine's threads from others.
            return Vec::new();
        }
        let mut by_name = BTreeMap::<&str, u64>::new();
        for run in self.0.iter().filter(|run| container.exclusive_cpus.contains(run.cpu)) {
            if !own.iter().any(|cgroup| processes::is_in(&run.cgroups, cgroup)) {
                *by_name.entry(&run.name).or_default() += run.nanos;
            }
        }
        let user = |(name, nanos): (&str, u64)| OtherUser { name: name.into(), millis: (nanos / 1000) as f64 / 1000.0 };
        let mut users: Vec<OtherUser> = by_name.into_iter().map(user).collect();
        users.sort_by(|one, other| other.millis.total_cmp(&one.millis));
        users
    }
}

pub fn in_words(users: &[OtherUser]) -> Option<String> {
    let names: Vec<String> = users.iter().map(|user| format!("{} ({:.1} ms)", user.name, user.millis)).collect();
    (!names.is_empty()).then(|| format!("these also ran on its CPUs: {}", screen::first_few(&names, MOST_NAMED)))
}
