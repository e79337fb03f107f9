//! What a migration has to change on this node, and the steps that do it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Stored by name while a migration is unfinished.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    BackUp,
    Stop,
    Edit,
    RemoveState,
    Start,
    AwaitKubelet,
    AwaitCorepin,
    Compare,
}

impl Step {
    pub const ALL: [Self; 8] = [
        Self::BackUp,
        Self::Stop,
        Self::Edit,
        Self::RemoveState,
        Self::Start,
        Self::AwaitKubelet,
        Self::AwaitCorepin,
        Self::Compare,
    ];

    pub fn number(self) -> usize {
        self as usize + 1
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::BackUp => "Back up kubelet's files",
            Self::Stop => "Stop kubelet; containers keep running",
            Self::Edit => "Turn kubelet's CPU and memory managers off",
            Self::RemoveState => "Remove their state files",
            Self::Start => "Start kubelet",
            Self::AwaitKubelet => "Wait until kubelet is healthy and stays up",
            Self::AwaitCorepin => "Wait until corepin has taken over",
            Self::Compare => "Confirm that no container moved or restarted",
        }
    }

    /// Where to go on after an interruption at this step. kubelet may have been started or stopped since.
    pub fn resumes_at(self) -> Self {
        match self {
            Self::Stop | Self::Edit | Self::RemoveState | Self::Start => Self::Stop,
            Self::AwaitKubelet => Self::Start,
            Self::AwaitCorepin | Self::Compare => Self::AwaitCorepin,
            Self::BackUp => self,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub unit: String,
    /// kubelet's root directory.
    pub root: PathBuf,
    pub healthz: Option<SocketAddr>,
    pub edits: Vec<FileEdit>,
    /// Flags on kubelet's command line that are in none of its files, as the changes that they need.
    pub stray_flags: Vec<String>,
    /// Those that name a static policy.
    pub state_files: Vec<PathBuf>,
    /// It gets a copy of each file, under that file's whole path.
    pub backup_dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileEdit {
    pub path: PathBuf,
    pub changes: Vec<String>,
    /// `None` if it has to be edited by hand.
    pub new_text: Option<String>,
    pub is_unit_file: bool,
}

impl Plan {
    /// Whether kubelet's managers are off already.
    pub fn is_empty(&self) -> bool {
        self.edits.is_empty() && self.stray_flags.is_empty() && self.state_files.is_empty()
    }

    /// All that are changed or removed.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.edits.iter().map(|edit| &edit.path).chain(&self.state_files)
    }

    pub fn backup_of(&self, file: &Path) -> PathBuf {
        self.backup_dir.join(file.strip_prefix("/").unwrap_or(file))
    }

    /// Whether systemd has to be told of a change, by corepin or by hand.
    pub fn needs_reload(&self) -> bool {
        self.edits_unit_file() || !self.stray_flags.is_empty()
    }

    pub fn edits_unit_file(&self) -> bool {
        self.edits.iter().any(|edit| edit.is_unit_file)
    }
}
