//! `corepin doctor`: whether this node can run corepin. It changes nothing.

pub mod findings;
mod quiet;

use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use findings::{Findings, Level};
use tokio::sync::mpsc;

use super::{affinity, processes, report};
use crate::cli::{Output, screen, status};
use crate::edge::cgroup::CgroupFs;
use crate::edge::nri::{self, Endpoint, Identity, Message, Peer};
use crate::edge::sysfs::Sysfs;
use crate::engine::ledger::Ledger;
use crate::engine::model::Topology;
use crate::engine::model::policy::{Fences, Isolcpus, Partitions, Policy};
use crate::engine::report::KubeletReport;
use crate::engine::{Cgroups, Kubelet, KubeletReserved, KubeletSettings};
use crate::paths::Paths;
use crate::util::text::count;

/// By the start of their process names.
const OTHER_MANAGERS: [(&str, &str); 5] = [
    ("nri-resource-po", "an nri-plugins resource policy"),
    ("cri-resmgr", "CRI Resource Manager"),
    ("dracpu", "the DRA CPU driver"),
    ("koordlet", "Koordinator"),
    ("katalyst-agent", "Katalyst"),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<bool> {
    let paths = &args.paths;
    let mut found = Findings::default();
    let topology = Sysfs::new(&paths.sys.sysfs).topology()?;
    let policy = match paths.config.as_deref().map(|file| crate::cli::config::load(file, Some(&topology.online))) {
        Some(Err(error)) => {
            found.add(Level::Fail, "config", error.to_string(), "mend the file; the checks below assume the defaults");
            Policy::default()
        }
        loaded => loaded.and_then(Result::ok).unwrap_or_default(),
    };
    let kubelet = read_kubelet(paths);
    let peer = check_runtime(&mut found, &paths.nri.socket);
    check_cgroups(&mut found, paths, &policy, peer.is_some_and(|peer| peer.is_crio()));
    check_kubelet(&mut found, &kubelet, &paths.kubelet_dir);
    check_neighbours(&mut found, &paths.proc.proc_root, &policy);
    quiet::check(&mut found, paths, &policy, &topology);
    check_affinity(&mut found, paths, &topology);
    check_capacity(&mut found, topology, policy, kubelet);
    args.output.show(&found, |found| found.draw(screen::width()))?;
    Ok(!found.has_failed())
}

fn check_runtime(found: &mut Findings, socket: &Path) -> Option<Peer> {
    let peer = match std::fs::metadata(socket) {
        Ok(metadata) if metadata.file_type().is_socket() => ask_runtime_version(socket),
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(error.into()),
        _ => {
            found.add(Level::Fail, "nri", format!("there is no socket at {}", socket.display()), nri::HOW_TO_ENABLE);
            return None;
        }
    };
    let remedy = "run this as root, and check that the runtime is up and takes external plugins";
    let peer = match peer {
        Ok(peer) => peer,
        Err(why) => {
            found.add(Level::Fail, "nri", format!("{} does not answer: {why}", socket.display()), remedy);
            return None;
        }
    };
    found.ok("nri", format!("enabled at {}", socket.display()));
    match peer.known_fault() {
        Some(fault) => found.add(
            Level::Warn,
            "runtime",
            format!("{peer}: {fault}"),
            "upgrade to containerd 1.7.26 or 2.0.4, or CRI-O 1.32",
        ),
        None => found.ok("runtime", peer.to_string()),
    }
    if !peer.can_fail_closed() {
        let message = "while corepin is down, new containers start on all CPUs that no fence keeps them off";
        found.add(
            Level::Note,
            "runtime",
            message,
            "use partitions, or required_plugins on containerd 2.2 or CRI-O 1.34",
        );
    }
    Some(peer)
}

/// Learns the runtime's version from Configure, and declines there: the runtime neither synchronizes nor sends events.
fn ask_runtime_version(socket: &Path) -> Result<Peer> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let ((sender, mut messages), (_unsolicited, to_send)) = (mpsc::channel(4), mpsc::channel(1));
        let identity = Identity { name: "corepin-doctor".into(), index: "99".into(), only_creations: true };
        tokio::spawn(nri::serve(Endpoint::Socket(socket.to_owned()), identity, sender, to_send));
        match tokio::time::timeout(Duration::from_secs(5), messages.recv()).await {
            Ok(Some(Message::Configure { peer, answer, .. })) => {
                let _ = answer.send(Err("corepin doctor only asked for the version".into()));
                let _ = tokio::time::timeout(Duration::from_millis(50), messages.recv()).await;
                Ok(peer)
            }
            Ok(Some(Message::Down(why))) => Err(anyhow!(why)),
            _ => Err(anyhow!("no answer in 5 s")),
        }
    })
}

fn check_cgroups(found: &mut Findings, paths: &Paths, policy: &Policy, is_crio: bool) {
    let cgroups = CgroupFs::new(&paths.cgroup_root);
    let controllers = std::fs::read_to_string(paths.cgroup_root.join("cgroup.controllers")).unwrap_or_default();
    match cgroups.obstacle() {
        Some(why) => found.add(
            Level::Warn,
            "cgroups",
            why,
            "run as root with the host's cgroups mounted read-write; lost updates cannot be repaired otherwise",
        ),
        None if cgroups.is_unified() && !controllers.contains("cpuset") => {
            found.add(
                Level::Fail,
                "cgroups",
                "the cpuset controller is not available",
                "boot without cgroup_disable=cpuset, or delegate it to this node",
            );
        }
        None => found.ok("cgroups", format!("{}, writable", if cgroups.is_unified() { "v2" } else { "v1" })),
    }
    match policy.fences {
        Fences::None => found.ok("fences", "none, as configured"),
        _ if !cgroups.is_unified() => found.ok("fences", "none, because this node has cgroup v1"),
        Fences::All if !cgroups.keeps_affinity() => {
            found.ok("fences", "only around pods, because the host's need Linux 6.2")
        }
        Fences::All => found.ok("fences", "around the host, and Burstable and BestEffort pods"),
        Fences::Pods => found.ok("fences", "around Burstable and BestEffort pods"),
    }
    if policy.partitions == Partitions::None {
        return;
    }
    let release =
        nix::sys::utsname::uname().map(|names| names.release().to_string_lossy().into_owned()).unwrap_or_default();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).take(2).collect();
    // Only the true root lacks this file.
    let nested = paths.cgroup_root.join("cgroup.type").exists();
    if !cgroups.is_unified() || version < vec![6, 11] || nested {
        found.add(
            Level::Warn,
            "partitions",
            "they need cgroup v2, Linux 6.11 and a node that is not nested",
            "set partitions: none, or upgrade the node",
        );
    } else if is_crio {
        found.add(
            Level::Warn,
            "partitions",
            "CRI-O's performance hooks write the same files",
            "do not use cpu-load-balancing.crio.io on pinned pods",
        );
    } else {
        found.ok("partitions", format!("available on Linux {release}"));
    }
}

/// A running corepin has asked kubelet itself. Without one there are only the files.
fn read_kubelet(paths: &Paths) -> KubeletReport {
    if let Some(report) = report::fetch(&paths.state).ok().and_then(|report| report.kubelet) {
        return report;
    }
    let mut files = paths.kubelet_files();
    let mut kubelet = Kubelet::default();
    kubelet.update(&KubeletSettings {
        runs_static: files.runs_static(),
        files: files.read_if_changed().unwrap_or_default(),
        ..KubeletSettings::default()
    });
    kubelet.report()
}

fn check_kubelet(found: &mut Findings, kubelet: &KubeletReport, dir: &Path) {
    let switch = "on the node, corepin migrate prints the steps to cpuManagerPolicy: none, or carries them out";
    let policy = format!("its CPU manager policy {}", status::kubelet_policy(kubelet));
    match (kubelet.policy.as_deref(), kubelet.configured_policy.as_deref()) {
        (Some("static"), _) => found.add(Level::Warn, "kubelet", format!("{policy}, so corepin stands by"), switch),
        (_, Some("static")) => found.add(
            Level::Warn,
            "kubelet",
            "it is configured for the static policy, under which corepin stands by",
            switch,
        ),
        (None, _) => found.add(
            Level::Warn,
            "kubelet",
            format!("{policy}: its state file was not found in {}", dir.display()),
            "pass --kubelet-dir, if this is a Kubernetes node",
        ),
        _ => found.ok("kubelet", policy),
    }
    let reservation = status::kubelet_reservation(kubelet);
    if kubelet.reserved_millis.is_some() {
        found.ok("kubelet", reservation);
    } else {
        found.add(
            Level::Warn,
            "kubelet",
            format!("{reservation}; the check of capacity assumes that there is none"),
            "name its files with --kubelet-config, --kubelet-config-dir and --kubelet-flags",
        );
    }
    for problem in &kubelet.problems {
        found.add(Level::Warn, "kubelet", problem, "mend it, or set reserved in corepin's configuration");
    }
    let given_up =
        "under the none policy, its podresources lists no CPU ids and devices are picked without regard to CPUs";
    found.add(
        Level::Note,
        "kubelet",
        given_up,
        "corepin serves that API with CPU ids at --podresources-socket, and follows the devices instead",
    );
}

fn check_capacity(found: &mut Findings, topology: Topology, policy: Policy, kubelet: KubeletReport) {
    let (online, unused) = (
        topology.online.len(),
        if policy.placement.isolcpus == Isolcpus::Never { topology.isolated.clone() } else { Default::default() },
    );
    let mut ledger = Ledger::new(topology, policy);
    let millis = kubelet.reserved_millis.unwrap_or(0);
    ledger.set_kubelets_reservation(KubeletReserved { millis, cpus: kubelet.reserved_cpus }.reservation());
    let grantable = (&ledger.pools.grantable() - &unused).len();
    let allocatable = (online as u64 * 1000).saturating_sub(millis);
    if allocatable / 1000 > grantable as u64 {
        let message = format!(
            "kubelet offers {allocatable}m, and corepin can grant {}: the scheduler can send pods that are refused",
            count(grantable, "CPU")
        );
        let kept_back = ledger.pools.reserved() | &unused;
        found.add(
            Level::Warn,
            "capacity",
            message,
            format!("set reservedSystemCPUs: \"{kept_back}\" in kubelet's configuration, or onShortage: share"),
        );
    } else {
        found.ok(
            "capacity",
            format!("{} to grant; the reserved set is {}", count(grantable, "CPU"), ledger.pools.reserved()),
        );
    }
}

fn check_affinity(found: &mut Findings, paths: &Paths, topology: &Topology) {
    let processes = processes::list(&paths.proc.proc_root);
    if let Some(narrow) = affinity::of_runtime(&processes, topology, &CgroupFs::new(&paths.cgroup_root)) {
        found.add(
            Level::Warn,
            "affinity",
            format!(
                "{narrow}; from Linux 6.2, containers inherit it under an old runc or crun and crowd onto those CPUs"
            ),
            "use runc 1.2.7 or 1.3.1, crun 1.9.2, or later; or remove CPUAffinity from its unit and from system.conf",
        );
    }
}

fn check_neighbours(found: &mut Findings, proc_root: &Path, policy: &Policy) {
    let processes = processes::list(proc_root);
    let running =
        |start: &str| processes.iter().find(|process| process.name.starts_with(start)).map(|process| process.pid);
    let managers: Vec<String> = OTHER_MANAGERS
        .iter()
        .filter_map(|(start, name)| Some(format!("{name} (process {})", running(start)?)))
        .collect();
    if managers.is_empty() {
        found.ok("rivals", "no other CPU manager is running");
    } else {
        found.add(
            Level::Fail,
            "rivals",
            format!("another CPU manager is running: {}", managers.join(", ")),
            "remove it from this node; two would fight over every cpuset",
        );
    }
    if running("virt-handler").is_some() && !policy.kubevirt {
        found.add(
            Level::Warn,
            "kubevirt",
            "KubeVirt sees no CPU manager under the none policy",
            "set kubevirt: true, or keep virtual machines with dedicated CPUs on other nodes",
        );
    }
}
