//! `corepin probe`: checks that answer with an exit status.
//!
//! `live` and `ready` go through the admin socket, because another program may have taken the HTTP port.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use super::report;
use crate::edge::store::successors;
use crate::edge::sysfs::Sysfs;
use crate::engine::model::CpuSet;
use crate::paths::{NriSocket, OwnPod, StateDir, SysfsRoot};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Probe {
    /// It answers, whatever the runtime does
    Live,
    /// It is registered and synchronized, also on standby; or it waits for another, and could take over
    Ready,
    /// This command's own container runs on exactly the CPUs that it was granted, as `helm test` checks
    Pinned,
}

#[derive(clap::Args)]
pub struct Args {
    probe: Probe,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    nri: NriSocket,
    #[command(flatten)]
    pod: OwnPod,
    /// With pinned, also check that this configuration is valid for this machine
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    sys: SysfsRoot,
}

pub fn run(args: &Args) -> Result<()> {
    if args.probe == Probe::Pinned {
        if let Some(file) = &args.config {
            // corepin would go on pinning by its last good configuration, and so hide this.
            let online = Sysfs::new(&args.sys.sysfs).topology()?.online;
            crate::cli::config::load(file, Some(&online)).context("corepin rejects its configuration on this node")?;
        }
        return check_pinned();
    }
    let own_pod = &args.pod.pod_name;
    if let Some(readiness) = own_pod.as_ref().and_then(|name| successors::readiness_of(&args.nri.socket, name)) {
        if let Some(why) = readiness.err().filter(|_| args.probe == Probe::Ready) {
            bail!("corepin could not take over from the one that is running: {why}");
        }
        return crate::cli::print("ok: waiting to take over\n");
    }
    let report = report::fetch(&args.state)?;
    ensure!(
        own_pod.is_none() || report.pod == *own_pod,
        "only another pod's corepin answers; this one's has not started"
    );
    if args.probe == Probe::Ready {
        let disconnected = report.troubles.iter().find(|trouble| trouble.kind == "Disconnected");
        let why = disconnected.map_or("waiting for the runtime to synchronize", |trouble| &trouble.message);
        ensure!(report.synchronized, "{why}");
    }
    crate::cli::print("ok\n")
}

fn check_pinned() -> Result<()> {
    let allowed = own_affinity()?;
    let granted = env::var("COREPIN_CPUS").ok().with_context(|| {
        format!(
            "this container was not pinned: it has no COREPIN_CPUS, and may run on CPUs {allowed}; see its pod's \
             Events, and run corepin doctor on its node"
        )
    })?;
    let granted: CpuSet = granted.parse().context("COREPIN_CPUS is not what corepin sets")?;
    ensure!(
        granted == allowed,
        "this container was granted CPUs {granted}, but may run on CPUs {allowed}; run corepin verify on its node"
    );
    crate::cli::print(&format!("ok: pinned to CPUs {granted}\n"))
}

/// Read from `/proc`, since the C library's mask ends at 1,024 CPUs.
fn own_affinity() -> Result<CpuSet> {
    let status = fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    Ok(list.context("/proc/self/status has no Cpus_allowed_list")?.parse()?)
}
