//! `corepin unpin-all`: gives every container all CPUs and its quota back.

use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::cli::print;
use crate::daemon::{self, Goal, Options};
use crate::edge::admin::{self, AdminError};
use crate::edge::config;
use crate::edge::host::journal;
use crate::edge::http::Listen;
use crate::edge::sysfs::Sysfs;
use crate::engine::report::{Method, Report};
use crate::util::query::Question;
use crate::util::text;

pub fn run(options: Options) -> Result<()> {
    let (containers, stale) = match admin::ask(&options.paths.state.state_dir, Question::UnpinAll) {
        Err(AdminError::NotRunning(_)) => (daemon::run(for_unpinning(options), Goal::UnpinAll)?, 0),
        answer => {
            let report: Report = serde_json::from_str(&answer?)?;
            journal::await_given_back(&options.paths.state.state_dir, Duration::from_secs(10))
                .map_err(|why| anyhow!("{why}; corepin status says why"))?;
            (report.containers.len(), if report.enforcement == Method::Direct { 0 } else { report.stale_records })
        }
    };
    print(&format!("Unpinned: {} may use all CPUs.\n", text::count(containers, "container")))?;
    if stale > 0 {
        print(&format!(
            "The runtime's record of {stale} of them catches up when any container starts or stops here.\n\
             Let that happen before uninstalling, or a later resize puts the old cpuset back.\n"
        ))?;
    }
    Ok(())
}

/// The options for a daemon that only unpins. It still asks kubelet for its policy, but writes nothing to the API server.
pub fn for_unpinning(mut options: Options) -> Options {
    options.http_listen = Some(Listen::Off);
    options.log_level = tracing::Level::ERROR.into();
    options.no_events = true;
    options.publish_topology = false;
    options.dra = false;
    options.fleet.publish_cpumap = false;
    options.fleet.node_condition = false;
    options.fleet.startup_taint = None;
    options.fleet.daemonset = None;
    // A configuration that keeps corepin from starting must not keep it from leaving.
    let online = Sysfs::new(&options.paths.sys.sysfs).online();
    options
        .paths
        .config
        .take_if(|file| config::read(file).and_then(|text| config::parse(&text, online.as_ref())).is_err());
    options
}
