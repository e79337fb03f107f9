//! What corepin mounts into containers: who gets which mount, and what the mounted files say.
//!
//! A mount can be added only at a container's creation. Its source is a path on the host, which outlives corepin.

mod contents;
mod cpu_ids;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use contents::{Contents, CpuLists};
pub use cpu_ids::{ContainerCpus, CpuIds, PodCpus};
pub use rules::{CPU_MANAGER_STATE, POD_RESOURCES, Setup, VIRT_HANDLER, concerns_corepin};

use super::Engine;
use super::ledger::{Ledger, Mode};
use super::model::{Container, Id, Kind, Mount, Notice};

/// Something that can be mounted into a container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The directory with the CPU lists of the container with this id.
    CpuFiles(Id),
    /// The directory with corepin's podresources socket.
    PodResources,
    /// The file that virt-handler takes for kubelet's.
    CpuManagerState,
}

impl Source {
    /// The directory that holds each container's `CpuFiles`.
    pub const CPU_FILES: &str = "cpu-files";

    /// Where it is on the host, below `Setup::root`.
    pub fn path(&self) -> String {
        match self {
            Self::CpuFiles(id) => format!("{}/{id}", Self::CPU_FILES),
            Self::PodResources => "pod-resources".into(),
            Self::CpuManagerState => "cpu_manager_state".into(),
        }
    }

    /// Where the container sees it.
    fn destination(&self) -> &'static str {
        match self {
            Self::CpuFiles(_) => rules::CPU_FILES,
            Self::PodResources => rules::POD_RESOURCES,
            Self::CpuManagerState => rules::CPU_MANAGER_STATE,
        }
    }

    pub fn trouble_kind(&self) -> Kind {
        match self {
            Self::CpuFiles(_) => Kind::CpuFilesUnavailable,
            Self::PodResources => Kind::PodResourcesUnavailable,
            Self::CpuManagerState => Kind::KubeVirtUnavailable,
        }
    }

    /// Says that the container goes without this mount, and why.
    fn not_mounted(&self, container: &Container, why: &str) -> Notice {
        let message = format!("corepin's {} is not mounted: {why}", self.destination());
        Notice::about(container.subject(), self.trouble_kind(), message)
    }
}

/// Follows the containers that ask for mounts.
pub struct Planner {
    setup: Setup,
    /// Each container's requests that were granted or have been reported.
    answered: BTreeSet<(Id, Source)>,
    /// Those that this process has mounted.
    mounted: BTreeSet<(Id, Source)>,
    /// The latest instance of each container with CPU files, by pod UID and name.
    cpu_files: BTreeMap<(Id, String), (Id, CpuLists)>,
    /// A virt-handler may have `Source::CpuManagerState`, which then has to follow the policy.
    has_state_file: bool,
    notices: Vec<Notice>,
}

impl Planner {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            answered: BTreeSet::new(),
            mounted: BTreeSet::new(),
            cpu_files: BTreeMap::new(),
            has_state_file: false,
            notices: Vec::new(),
        }
    }

    /// What to mount into a container that the engine has just admitted.
    pub fn create(&mut self, engine: &Engine, container: &Container) -> Vec<Source> {
        let mut granted = Vec::new();
        for source in self.new_requests(engine.ledger(), container) {
            match self.setup.check(engine, container, &source) {
                Ok(()) => granted.push(source),
                Err(why) => self.notices.push(source.not_mounted(container, &why)),
            }
        }
        granted
    }

    /// The mounts for a source that `create` has granted. If it could not be written, the container runs without it.
    pub fn mount(&mut self, container: &Container, source: &Source, written: Result<(), String>) -> Vec<Mount> {
        match written {
            Ok(()) => {
                self.mounted.insert((container.id.clone(), source.clone()));
                self.setup.mounts(container, source)
            }
            Err(why) => {
                self.notices
                    .push(source.not_mounted(container, &format!("{why}; restart the pod when that is mended")));
                Vec::new()
            }
        }
    }

    /// Where the container lacks a mount that a restart would give it.
    pub fn missing(&self, engine: &Engine, container: &Container) -> Vec<String> {
        let is_missing = |source: &&Source| {
            let has_it = self.setup.is_mounted(container, source)
                || self.mounted.contains(&(container.id.clone(), (*source).clone()));
            !has_it && self.setup.check(engine, container, source).is_ok()
        };
        let requests = rules::requests(container, engine.ledger().policy());
        requests.iter().filter(is_missing).map(|source| source.destination().to_owned()).collect()
    }

    pub fn has_cpu_files(&self, id: &str) -> bool {
        self.cpu_files.values().any(|(instance, _)| **instance == *id)
    }

    /// Reports the containers that lack a mount which they should have, as after a creation while corepin was down.
    pub fn review(&mut self, engine: &Engine) {
        const TOO_LATE: &str = "the container was created while corepin could not add it; restart the pod";
        let ledger = engine.ledger();
        self.answered.retain(|(id, _)| ledger.get(id).is_some());
        self.mounted.retain(|(id, _)| ledger.get(id).is_some());
        for container in ledger.entries().map(|entry| &entry.container) {
            for source in self.new_requests(ledger, container) {
                if !self.setup.is_mounted(container, &source) {
                    let why = self.setup.check(engine, container, &source).err().unwrap_or_else(|| TOO_LATE.into());
                    self.notices.push(source.not_mounted(container, &why));
                }
            }
        }
    }

    /// Nothing is mounted after `unpin-all`. On standby it is, so that the container is ready for the takeover.
    fn new_requests(&mut self, ledger: &Ledger, container: &Container) -> Vec<Source> {
        if ledger.mode() == Mode::Unpinned {
            return Vec::new();
        }
        let mut sources = rules::requests(container, ledger.policy());
        sources.retain(|source| self.answered.insert((container.id.clone(), source.clone())));
        sources
    }

    /// What the sources should hold now. `None` until the runtime has said which containers exist.
    pub fn contents(&mut self, engine: &Engine) -> Option<Contents> {
        if !engine.is_synchronized() {
            return None;
        }
        let ledger = engine.ledger();
        // The ledger forgets a container that is slow to start. Its start would fail without the directory, so that
        // stays until the container has stopped or its pod is gone.
        self.cpu_files.retain(|(uid, _), (id, _)| {
            ledger.get(id).is_some() || (!ledger.has_stopped(id) && ledger.pods().any(|pod| pod.uid == *uid))
        });
        let shared = ledger.shared();
        let kubevirt = ledger.policy().kubevirt;
        let mut contents = Contents::default();
        for entry in ledger.entries() {
            let container = &entry.container;
            if rules::keeps_cpu_files(container) {
                let key = (container.pod.uid.clone(), container.name.clone());
                self.cpu_files.insert(key, (container.id.clone(), CpuLists::of(ledger, entry, &shared)));
            }
            contents.pod_resources |=
                self.setup.serves_podresources && container.annotations.podresources == Some(true);
            if rules::is_virt_handler(container) {
                self.has_state_file |= kubevirt || self.setup.is_mounted(container, &Source::CpuManagerState);
            }
        }
        contents.has_cpu_manager = self.has_state_file.then_some(kubevirt && ledger.mode() != Mode::Unpinned);
        contents.cpu_files = self.cpu_files.values().cloned().collect();
        Some(contents)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}
