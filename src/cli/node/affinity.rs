//! Finds processes that their own CPU affinity keeps on fewer CPUs than their cgroup gives them.
//!
//! From Linux 6.2 a mask that a thread has set or inherited survives changes of its cpuset.

use super::processes::Process;
use crate::edge::cgroup::CgroupFs;
use crate::engine::model::{CgroupPath, CpuSet, Topology};

const RUNTIMES: [&str; 2] = ["containerd", "crio"];

pub enum Narrow {
    /// Some of the container's CPUs are out of reach of all its threads.
    Mismatch(String),
    /// It looks deliberate.
    Note(String),
}

/// Looks at the processes of one container, which should be able to use `cpus`. `housekeeping` is the cpuset of the
/// child cgroup in which KubeVirt keeps all threads but a virtual machine's CPUs.
pub fn of_container(
    processes: &[Process],
    cpus: &CpuSet,
    is_pinned: bool,
    housekeeping: Option<&CpuSet>,
) -> Option<Narrow> {
    let is_narrow = |process: &&Process| !process.allowed.is_empty() && !cpus.is_subset(&process.allowed);
    let first = processes.iter().find(is_narrow)?;
    let reached: CpuSet = processes.iter().map(|process| &process.allowed).collect();
    let unused = cpus - &reached;
    let is_deliberate = |mask: &CpuSet| mask.len() == 1 || Some(mask) == housekeeping;
    let mut narrow_masks = processes.iter().filter(is_narrow).flat_map(|process| &process.masks);
    // A mixed container keeps its other threads on its shared CPUs, which are not among `cpus`.
    let pins_its_threads = is_pinned && narrow_masks.all(|mask| is_deliberate(mask) || !mask.intersects(cpus));
    let confined = format!(
        "the affinity of process {} ({}) keeps it on CPUs {} out of {cpus}",
        first.pid, first.name, first.allowed
    );
    match (pins_its_threads, unused.is_empty()) {
        (true, true) => None,
        (true, false) => Some(Narrow::Note(format!("it pins each thread to one CPU, and none to CPUs {unused}"))),
        (false, true) => Some(Narrow::Note(confined)),
        (false, false) => Some(Narrow::Mismatch(format!(
            "{confined}, and no thread can use CPUs {unused}; have it reset its affinity or restart it, and let \
             corepin doctor check the runtime's"
        ))),
    }
}

/// Describes the container runtime's own affinity, if that is narrow enough to harm the containers that inherit it.
pub fn of_runtime(processes: &[Process], topology: &Topology, cgroups: &CgroupFs) -> Option<String> {
    // The kernel keeps every process off isolcpus to begin with.
    let ordinary = &topology.online - &topology.isolated;
    let has_own_mask = |process: &&Process| {
        // What only its cgroup forbids (AllowedCPUs) is not passed on to containers.
        let in_cgroup = cpuset_cgroup(process).and_then(|cgroup| cgroups.effective_cpus(&cgroup));
        let could_use = in_cgroup.map_or(ordinary.clone(), |cpus| &cpus & &ordinary);
        !process.allowed.is_empty() && !could_use.is_subset(&process.allowed)
    };
    let runtime = processes.iter().filter(|process| RUNTIMES.contains(&process.name.as_str())).find(has_own_mask)?;
    Some(format!("{} (process {}) has the CPU affinity {}", runtime.name, runtime.pid, runtime.allowed))
}

fn cpuset_cgroup(process: &Process) -> Option<CgroupPath> {
    let on_v1 = process.cgroups.lines().find_map(|line| Some(line.split_once(":cpuset:")?.1));
    let path = on_v1.or_else(|| process.cgroups.lines().find_map(|line| line.strip_prefix("0::")))?;
    // Seen from a cgroup namespace, the path first climbs out of it.
    CgroupPath::parse(path.trim_start_matches("/.."))
}
