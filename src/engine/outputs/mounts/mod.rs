//! What corepin mounts into containers: who gets which mount, and what the mounted files say.
//!
//! A mount can be added only at a container's creation. Its source is a path on the host, which outlives corepin.

mod contents;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use contents::{Contents, CpuLists};
pub use rules::{CPU_MANAGER_STATE, POD_RESOURCES, Setup, VIRT_HANDLER, concerns_corepin};

use crate::engine::ledger::{Entry, Ledger, Mode};
use crate::engine::model::{Container, ContainerId, Kind, Mount, Notice, PodUid, TroubleKind};
use crate::engine::{Decider, sharing};

/// Something that can be mounted into a container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The directory with the CPU lists of the container with this id.
    CpuFiles(ContainerId),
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

    pub fn trouble_kind(&self) -> TroubleKind {
        match self {
            Self::CpuFiles(_) => TroubleKind::CpuFilesUnavailable,
            Self::PodResources => TroubleKind::PodResourcesUnavailable,
            Self::CpuManagerState => TroubleKind::KubeVirtUnavailable,
        }
    }

    /// Says that the container goes without this mount, and why.
    fn not_mounted(&self, container: &Container, why: &str) -> Notice {
        let message = format!("corepin's {} is not mounted: {why}", self.destination());
        Notice::about(container.subject(), Kind::Trouble(self.trouble_kind()), message)
    }
}

/// The mounts that give a container one source.
#[derive(Debug)]
pub struct PlannedMount {
    pub source: Source,
    pub mounts: Vec<Mount>,
}

/// Follows the containers that ask for mounts.
pub struct Planner {
    setup: Setup,
    /// The requests that have been granted or reported, each with whether this process has made the mount.
    answered: BTreeMap<(ContainerId, Source), bool>,
    /// The latest instance of each container with CPU files, by pod and name, with the lists that it had at first.
    cpu_files: BTreeMap<(PodUid, String), (ContainerId, CpuLists)>,
    /// A virt-handler may have `Source::CpuManagerState`, which then has to follow the policy.
    has_state_file: bool,
    notices: Vec<Notice>,
}

impl Planner {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            answered: BTreeMap::new(),
            cpu_files: BTreeMap::new(),
            has_state_file: false,
            notices: Vec::new(),
        }
    }

    /// What to mount into a container that the ledger has just admitted.
    pub fn create(&mut self, decider: &Decider, id: &ContainerId) -> Vec<PlannedMount> {
        let Some(entry) = decider.ledger.containers.get(id) else { return Vec::new() };
        let mut planned = Vec::new();
        for source in self.new_requests(&decider.ledger, entry) {
            let verdict = self.setup.check(decider, entry, &source);
            self.answered.insert((id.clone(), source.clone()), verdict.is_ok());
            match verdict {
                Ok(()) => planned.push(PlannedMount { mounts: self.setup.mounts(&entry.container, &source), source }),
                Err(why) => self.notices.push(source.not_mounted(&entry.container, &why)),
            }
        }
        planned
    }

    /// The source of a planned mount could not be written, and the container runs without that mount.
    pub fn failed(&mut self, ledger: &Ledger, id: &ContainerId, source: &Source, why: &str) {
        let Some(entry) = ledger.containers.get(id) else { return };
        self.answered.insert((id.clone(), source.clone()), false);
        self.notices.push(source.not_mounted(&entry.container, &format!("{why}; restart the pod when that is mended")));
    }

    /// Call it after every change of the ledger. Returns a notice for each container that newly lacks a mount.
    pub fn follow(&mut self, decider: &Decider) -> Vec<Notice> {
        const TOO_LATE: &str = "the container was created while corepin could not add it; restart the pod";
        let ledger = &decider.ledger;
        self.answered.retain(|(id, _), _| ledger.containers.get(id).is_some());
        // The ledger forgets a container that is slow to start. Its start would fail without the directory, so that
        // stays until the container has stopped or its pod is gone.
        self.cpu_files.retain(|(uid, _), (id, _)| {
            ledger.containers.get(id).is_some() || (!ledger.stopped.contains(id) && ledger.pods.get(uid).is_some())
        });
        for entry in ledger.containers.iter() {
            let container = &entry.container;
            for source in self.new_requests(ledger, entry) {
                self.answered.insert((container.id.clone(), source.clone()), false);
                if !self.setup.is_mounted(container, &source) {
                    let why = self.setup.check(decider, entry, &source).err().unwrap_or_else(|| TOO_LATE.into());
                    self.notices.push(source.not_mounted(container, &why));
                }
            }
            if rules::keeps_cpu_files(container) {
                let key = (container.pod.uid.clone(), container.name.clone());
                if self.cpu_files.get(&key).is_none_or(|(id, _)| *id != container.id) {
                    let lists = CpuLists::of(decider, entry, &sharing::shared_pool(ledger));
                    self.cpu_files.insert(key, (container.id.clone(), lists));
                }
            }
            if rules::is_virt_handler(container) {
                self.has_state_file |=
                    ledger.policy().kubevirt || self.setup.is_mounted(container, &Source::CpuManagerState);
            }
        }
        std::mem::take(&mut self.notices)
    }

    /// Nothing is mounted after `unpin-all`. On standby it is, so that the container is ready for the takeover.
    fn new_requests(&self, ledger: &Ledger, Entry { container, .. }: &Entry) -> Vec<Source> {
        let mut sources = rules::requests(container, ledger.policy());
        let is_new = |source: &Source| !self.answered.contains_key(&(container.id.clone(), source.clone()));
        sources.retain(|source| ledger.mode() != Mode::Unpinned && is_new(source));
        sources
    }

    /// Where the container lacks a mount that a restart would give it.
    pub fn missing(&self, decider: &Decider, entry: &Entry) -> Vec<String> {
        let container = &entry.container;
        let is_missing = |source: &&Source| {
            let was_made = self.answered.get(&(container.id.clone(), (*source).clone())) == Some(&true);
            !was_made && !self.setup.is_mounted(container, source) && self.setup.check(decider, entry, source).is_ok()
        };
        let requests = rules::requests(container, decider.ledger.policy());
        requests.iter().filter(is_missing).map(|source| source.destination().to_owned()).collect()
    }

    pub fn has_cpu_files(&self, id: &ContainerId) -> bool {
        self.cpu_files.values().any(|(instance, _)| instance == id)
    }

    /// What the sources should hold now.
    pub fn contents(&self, decider: &Decider) -> Contents {
        let ledger = &decider.ledger;
        let shared = sharing::shared_pool(ledger);
        let lists = |(id, at_first): &(ContainerId, CpuLists)| {
            let present = ledger.containers.get(id).map(|entry| CpuLists::of(decider, entry, &shared));
            (id.clone(), present.unwrap_or_else(|| at_first.clone()))
        };
        let asks_for_socket = |entry: &Entry| entry.container.annotations.podresources == Some(true);
        Contents {
            cpu_files: self.cpu_files.values().map(lists).collect(),
            pod_resources: self.setup.serves_podresources && ledger.containers.iter().any(asks_for_socket),
            has_cpu_manager: self.has_state_file.then_some(ledger.policy().kubevirt && ledger.mode() != Mode::Unpinned),
        }
    }
}
