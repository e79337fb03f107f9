//! `corepin probe`: `/healthz` and `/readyz` through the admin socket, which no other program can take as it can a port.

use anyhow::{Result, ensure};

use crate::daemon::StateDir;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Probe {
    /// It answers, whatever the runtime does
    Live,
    /// It is registered and synchronized, also on standby
    Ready,
}

#[derive(clap::Args)]
pub struct Args {
    probe: Probe,
    #[command(flatten)]
    state: StateDir,
}

pub fn run(args: &Args) -> Result<()> {
    let report = super::fetch_report(&args.state)?;
    if args.probe == Probe::Ready {
        let disconnected = report.troubles.iter().find(|trouble| trouble.kind == "Disconnected");
        let why = disconnected.map_or("waiting for the runtime to synchronize", |trouble| &trouble.message);
        ensure!(report.synchronized, "{why}");
    }
    super::print("ok\n")
}
