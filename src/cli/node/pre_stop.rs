//! `corepin pre-stop`, the pod's preStop hook: if no other pod is meant to follow, it has corepin leave the node.
//!
//! This cannot wait for SIGTERM. Leaving takes a new registration, which containerd holds up while it stops a container.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::report;
use crate::edge::admin;
use crate::edge::kube::Fate;
use crate::edge::store::lock::Lock;
use crate::edge::store::successors;
use crate::paths::{NriSocket, OwnPod, StateDir};
use crate::util::query::Question;

/// If the release is uninstalled during a rollout, the pod that waits is being stopped too.
const TIME_FOR_SUCCESSOR_TO_END: Duration = Duration::from_secs(3);
/// Within the chart's grace period.
const TIME_TO_UNINSTALL: Duration = Duration::from_secs(45);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    nri: NriSocket,
    #[command(flatten)]
    pod: OwnPod,
}

pub fn run(args: &Args) -> Result<()> {
    let (state_dir, socket) = (&args.state.state_dir, &args.nri.socket);
    // While this pod's corepin waits, it is another pod's that answers.
    if !report::fetch(&args.state).is_ok_and(|report| report.pod == args.pod.pod_name) {
        return Ok(());
    }
    match admin::ask(state_dir, Question::Fate)?.parse()? {
        Fate::Replaced => {}
        Fate::Downgraded => drop(admin::ask(state_dir, Question::Downgrade)?),
        Fate::Uninstalled if comes_true(TIME_FOR_SUCCESSOR_TO_END, || !successors::anyone_waits(socket)) => {
            // corepin may be gone before it has answered.
            let _ = admin::ask(state_dir, Question::Uninstall);
            let lock = Lock::beside_socket(socket);
            let has_left = comes_true(TIME_TO_UNINSTALL, || !lock.path().exists());
            ensure!(has_left, "corepin has not finished cleaning this node; run corepin uninstall on it");
        }
        // A release in another namespace takes over.
        Fate::Uninstalled => {}
    }
    Ok(())
}

fn comes_true(within: Duration, condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + within;
    while !condition() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    condition()
}
