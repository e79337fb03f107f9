//! Keeps the boot plugin on the node for as long as corepin manages it.

mod gate;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
pub use gate::{is_boot_plugin, run_boot_plugin};

use super::{Options, options};
use crate::edge::host::boot_plugin::{Installer, Note, PluginDir};
use crate::edge::nri::{self, Peer};
use crate::engine::report::State;
use crate::util::worker::Worker;

#[derive(Clone, Debug, Args)]
pub struct BootOptions {
    /// Leave a plugin on the node that holds back pinned containers after a reboot, until corepin is up
    #[arg(long, env = "COREPIN_BOOT_PLUGIN")]
    pub boot_plugin: bool,
    /// How long that plugin waits for corepin
    #[arg(long, env = "COREPIN_BOOT_WAIT", default_value = "180", value_name = "SECONDS", value_parser = options::seconds)]
    pub boot_wait: Duration,
    /// The host's directory from which the runtime starts plugins
    #[arg(long, env = "COREPIN_NRI_PLUGIN_DIR", default_value = "/opt/nri/plugins", value_name = "DIR")]
    pub nri_plugin_dir: PathBuf,
}

pub struct Boot {
    /// `Err` is why there is none.
    installer: Result<Worker<bool>, String>,
    /// What the installer was told last since the runtime connected.
    posted: Option<bool>,
    /// Why the runtime must not have one.
    objection: Option<String>,
    is_withdrawn: bool,
}

impl Options {
    pub fn plugin_dir(&self) -> Result<PluginDir> {
        PluginDir::on_host(&self.boot.nri_plugin_dir, &self.paths.proc.proc_root)
    }

    pub fn remove_boot_plugin(&self, dir: &PluginDir) -> Result<()> {
        dir.remove(&std::path::absolute(&self.paths.state.state_dir)?)
    }
}

impl Boot {
    pub fn start(dir: Result<PluginDir>, options: &Options) -> Self {
        let installer = if options.boot.boot_plugin {
            Self::start_installer(dir, options).map_err(|why| format!("{why:#}; run corepin privileged, with hostPID"))
        } else {
            // It may have been on in the last run.
            let _ = dir.and_then(|dir| options.remove_boot_plugin(&dir));
            Err("the boot plugin is off".into())
        };
        Self { installer, posted: None, objection: None, is_withdrawn: false }
    }

    fn start_installer(dir: Result<PluginDir>, options: &Options) -> Result<Worker<bool>> {
        let state_dir = std::path::absolute(&options.paths.state.state_dir)?;
        let note = Note { state_dir, wait_seconds: options.boot.boot_wait.as_secs_f64(), made_dirs: 0 };
        let installer = Installer { dir: dir?, note, nri_socket: options.paths.nri.socket.clone(), is_wanted: false };
        Ok(Worker::spawn("boot-plugin", installer)?)
    }

    pub fn connected(&mut self, peer: &Peer) {
        // Up to NRI 0.6, one plugin that fails to start takes the whole runtime with it.
        self.objection = peer.known_fault().map(|_| format!("{peer} is too old for the boot plugin"));
        self.posted = None;
    }

    /// corepin is about to leave the node, or to be replaced by a release that would never remove the boot plugin.
    pub fn withdraw(&mut self) {
        self.is_withdrawn = true;
    }

    pub fn follow(&mut self, state: State) {
        if state == State::Connecting && !self.is_withdrawn {
            return;
        }
        let is_wanted = state == State::Active && self.objection.is_none() && !self.is_withdrawn;
        if let Ok(installer) = &self.installer
            && self.posted.replace(is_wanted) != Some(is_wanted)
        {
            installer.post(is_wanted);
        }
    }

    /// Why pods can start unpinned after a reboot, if they can.
    pub fn gap(&self) -> Option<String> {
        match &self.installer {
            // The runtime starts corepin itself, before any container.
            _ if nri::launched_by_runtime() => None,
            Ok(installer) => self.objection.clone().or_else(|| installer.error()),
            Err(why) => Some(why.clone()),
        }
    }

    pub fn finish(&self, timeout: Duration) {
        if let Ok(installer) = &self.installer {
            installer.drain(timeout);
        }
    }
}
