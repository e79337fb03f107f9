//! Keeps current what corepin mounts into containers, and what it tells podresources clients.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;

use super::Options;
use crate::edge::mounts::{self, MountedFiles};
use crate::edge::podresources::{self, PodResources};
use crate::engine::Engine;
use crate::engine::model::{Trouble, TroubleKind};
use crate::engine::outputs::mounts::{PlannedMount, Setup, Source};

#[derive(Clone, Debug, Args)]
pub struct MountOptions {
    /// Serve kubelet's podresources API on this socket, with corepin's CPUs in it
    #[arg(long, env = "COREPIN_PODRESOURCES_SOCKET", value_name = "PATH")]
    pub podresources_socket: Option<PathBuf>,
}

pub struct Mounts {
    files: MountedFiles,
    podresources: Option<PodResources>,
}

impl Mounts {
    /// Also returns what the engine has to know in order to plan mounts.
    pub fn start(options: &Options) -> anyhow::Result<(Self, Setup)> {
        let root = mounts::root(&options.paths.nri.socket)?;
        let kubelet_dir = &options.paths.kubelet_dir;
        let mut podresources = None;
        if let Some(socket) = &options.mounts.podresources_socket {
            // Containers get a directory with only a socket in it, whatever lies beside the one that the flag names.
            let for_containers = root.join(Source::PodResources.path()).join(podresources::SOCKET_NAME);
            podresources = Some(PodResources::start(vec![socket.clone(), for_containers], kubelet_dir)?);
        }
        let setup = Setup {
            root: root.to_str().context("the path of --socket is not valid UTF-8")?.into(),
            kubelet_dir: kubelet_dir.clone(),
            serves_podresources: podresources.is_some(),
        };
        Ok((Self { files: MountedFiles::new(root), podresources }, setup))
    }

    /// Writes the files, and waits for that. Takes out of `planned`, and returns, the sources that are not there.
    pub fn write_before_reply(&mut self, engine: &Engine, planned: &mut Vec<PlannedMount>) -> Vec<(Source, String)> {
        self.write_files(engine);
        self.files.wait();
        let failure = |mount: &PlannedMount| Some((mount.source.clone(), self.files.check(&mount.source).err()?));
        let failed: Vec<(Source, String)> = planned.iter().filter_map(failure).collect();
        planned.retain(|mount| failed.iter().all(|(source, _)| *source != mount.source));
        failed
    }

    pub fn publish(&mut self, engine: &Engine) {
        self.write_files(engine);
        self.publish_cpu_ids(engine);
    }

    pub fn publish_cpu_ids(&self, engine: &Engine) {
        if let Some(podresources) = &self.podresources
            && let Some(cpu_ids) = engine.cpu_ids()
        {
            podresources.publish(cpu_ids);
        }
    }

    fn write_files(&mut self, engine: &Engine) {
        if let Some(contents) = engine.mounted_files() {
            self.files.post(contents);
        }
    }

    pub fn troubles(&self) -> Vec<Trouble> {
        let mut troubles = self.files.troubles();
        if let Some(why) = self.podresources.as_ref().and_then(PodResources::trouble) {
            troubles.retain(|trouble| trouble.kind != TroubleKind::PodResourcesUnavailable);
            troubles.push(Trouble::new(TroubleKind::PodResourcesUnavailable, why));
        }
        troubles
    }

    pub fn finish(&self, timeout: Duration) {
        self.files.finish(timeout);
    }
}
