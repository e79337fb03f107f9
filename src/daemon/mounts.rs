//! Keeps current what corepin mounts into containers, and what it tells podresources clients.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;

use super::{Daemon, Options};
use crate::edge::mounts::{self, MountedFiles};
use crate::edge::podresources::{self, PodResources};
use crate::engine::Engine;
use crate::engine::model::{Kind, Mount, Notice};
use crate::engine::mounts::{Planner, Setup, Source};
use crate::engine::report::Report;

#[derive(Clone, Debug, Args)]
pub struct MountOptions {
    /// Serve kubelet's podresources API on this socket, with corepin's CPUs in it
    #[arg(long, env = "COREPIN_PODRESOURCES_SOCKET", value_name = "PATH")]
    pub podresources_socket: Option<PathBuf>,
}

pub struct Mounts {
    planner: Planner,
    files: MountedFiles,
    podresources: Option<PodResources>,
}

impl Mounts {
    pub fn start(options: &Options) -> anyhow::Result<Self> {
        let root = mounts::root(&options.paths.socket)?;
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
        Ok(Self { planner: Planner::new(setup), files: MountedFiles::new(root), podresources })
    }

    /// The mounts for a container that is being created. Their sources exist when this returns.
    pub fn create(&mut self, engine: &Engine, id: &str) -> Vec<Mount> {
        let Some(entry) = engine.ledger().get(id) else { return Vec::new() };
        let sources = self.planner.create(engine, &entry.container);
        if sources.is_empty() {
            return Vec::new();
        }
        self.write_files(engine);
        self.files.wait();
        let mut mounts = Vec::new();
        for source in sources {
            mounts.extend(self.planner.mount(&entry.container, &source, self.files.check(&source)));
        }
        mounts
    }

    /// Lets a container's files change before the runtime changes its cgroup.
    pub fn resize(&mut self, engine: &Engine, id: &str) {
        if self.planner.has_cpu_files(id) {
            self.write_files(engine);
            self.files.wait();
        }
    }

    pub fn publish(&mut self, engine: &Engine) {
        self.write_files(engine);
        self.publish_cpu_ids(engine);
    }

    /// Call it before a reply too: network plugins ask as soon as a container has been created.
    pub fn publish_cpu_ids(&self, engine: &Engine) {
        if let Some(podresources) = &self.podresources
            && let Some(cpu_ids) = engine.cpu_ids()
        {
            podresources.publish(cpu_ids);
        }
    }

    fn write_files(&mut self, engine: &Engine) {
        if let Some(contents) = self.planner.contents(engine) {
            self.files.post(contents);
        }
    }

    pub fn add_to_report(&self, engine: &Engine, report: &mut Report) {
        for container in &mut report.containers {
            if let Some(entry) = engine.ledger().get(&container.id) {
                container.missing_mounts = self.planner.missing(engine, &entry.container);
            }
        }
    }

    pub fn troubles(&self) -> Vec<Notice> {
        let mut troubles = self.files.troubles();
        if let Some(why) = self.podresources.as_ref().and_then(PodResources::trouble) {
            troubles.retain(|trouble| trouble.kind != Kind::PodResourcesUnavailable);
            troubles.push(Notice::node(Kind::PodResourcesUnavailable, why));
        }
        troubles
    }

    pub fn finish(&self, timeout: Duration) {
        self.files.finish(timeout);
    }
}

impl Daemon {
    /// Tells of the containers that go without a mount.
    pub(super) fn report_mounts(&mut self) {
        self.mounts.planner.review(&self.engine);
        for notice in self.mounts.planner.take_notices() {
            self.reporters.notify(self.clock.now(), &notice);
        }
    }
}
