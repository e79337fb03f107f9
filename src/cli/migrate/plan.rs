//! What a migration has to change on this node, and the steps that do it.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::Args;
use crate::cli::processes;
use crate::edge::kubelet::checkpoints::{self, CPU_MANAGER, MEMORY_MANAGER};
use crate::edge::kubelet::edit::{self, Edit, SWITCHES};
use crate::edge::kubelet::installation::{Installation, Locations};
use crate::edge::kubelet::service::{Service, Unit};
use crate::util::text;
use crate::util::yaml::Problem;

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

/// The node as it is now.
pub struct Survey {
    pub kubelet: Installation,
    pub plan: Plan,
    /// Why the steps can only be followed by hand.
    pub obstacles: Vec<String>,
}

impl Survey {
    pub fn of_node(args: &Args) -> Result<Self> {
        let (paths, proc_root) = (&args.paths, &args.paths.proc.proc_root);
        if is_in_container(proc_root) {
            return Err(anyhow!(
                "this is a container, which does not have kubelet's files where kubelet does; run the command on the \
                 node, as root: /proc/$(pgrep -xo corepin)/exe migrate"
            ));
        }
        let mut obstacles = Vec::new();
        let unit = match (Service { unit: args.unit.clone() }).describe() {
            Ok(unit) if unit.is_loaded => unit,
            other => {
                let why = other.err().unwrap_or_else(|| format!("systemd has no unit {}", text::name(&args.unit)));
                obstacles.push(format!("kubelet cannot be restarted ({why}); --unit names its unit"));
                Unit::default()
            }
        };
        let kubelets: Vec<u32> = processes::list(proc_root)
            .iter()
            .filter(|process| process.name == "kubelet")
            .map(|process| process.pid)
            .collect();
        let pid = if unit.is_loaded { unit.pid } else { kubelets.first().copied() };
        let is_wrapped = pid.is_some_and(|pid| !kubelets.contains(&pid));
        if is_wrapped {
            obstacles.push(format!("the main process of the unit {} is not kubelet itself", text::name(&args.unit)));
        }

        let kubeadm_flags = [paths.kubelet_dir.join("kubeadm-flags.env")];
        let locations = Locations {
            root: paths.kubelet_dir.clone(),
            config: paths.kubelet_config.clone(),
            drop_in_dir: paths.kubelet_config_dir.clone(),
            flag_files: [&unit.unit_files[..], &kubeadm_flags, &unit.environment_files, &paths.kubelet_flags].concat(),
        };
        let process = pid.filter(|_| !is_wrapped).map(|pid| proc_root.join(pid.to_string()));
        let kubelet = Installation::find(process.as_deref(), locations).map_err(anyhow::Error::msg)?;
        let plan = Plan::new(&kubelet, &unit, args).map_err(anyhow::Error::msg)?;
        for edit in plan.edits.iter().filter(|edit| edit.new_text.is_none()) {
            obstacles.push(Problem::new("its layout is one that corepin cannot edit safely").in_file(&edit.path));
        }
        if !plan.stray_flags.is_empty() {
            let changes = plan.stray_flags.join(", ");
            obstacles.push(format!("no file has the flags that must change ({changes}); --kubelet-flags names it"));
        }
        Ok(Self { kubelet, plan, obstacles })
    }
}

/// Whether this process has another root directory than the host's first one.
fn is_in_container(proc_root: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|root| (root.dev(), root.ino()));
    identity(&proc_root.join("1/root")).is_some_and(|hosts| Some(hosts) != identity(Path::new("/")))
}

impl Plan {
    fn new(kubelet: &Installation, unit: &Unit, args: &Args) -> Result<Self, String> {
        // Every file is edited that has such a setting, also one that is overridden today.
        let mut edits = Vec::new();
        let mut add = |path: &PathBuf, Edit { changes, text }| {
            if !changes.is_empty() {
                let is_unit_file = unit.unit_files.contains(path);
                edits.push(FileEdit { path: path.clone(), changes, new_text: text, is_unit_file });
            }
        };
        for (path, text) in &kubelet.config_files {
            add(path, edit::configuration(text).map_err(|problem| problem.in_file(path))?);
        }
        // A unit file need not be readable as flags unless it has one of these.
        for (path, text) in
            kubelet.flag_files.iter().filter(|(_, text)| text.replace('_', "-").contains("-manager-policy"))
        {
            add(path, edit::flag_file(text).map_err(|why| Problem::new(why).in_file(path))?);
        }
        let on_command_line =
            SWITCHES.iter().filter(|switch| kubelet.flags.iter().any(|flag| switch.is_needed_for(flag)));
        let mut stray_flags: Vec<String> = on_command_line.map(|switch| switch.describe_flag()).collect();
        stray_flags.retain(|change| edits.iter().all(|edit| !edit.changes.contains(change)));

        let mut state_files = [CPU_MANAGER, MEMORY_MANAGER].map(|name| kubelet.root.join(name)).to_vec();
        state_files.retain(|file| checkpoints::is_static(file) == Some(true));
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let backup_dir = |stamp| args.paths.state.state_dir.join(format!("kubelet-backup-{stamp}"));
        let backup_dir = (now..).map(backup_dir).find(|dir| !dir.exists()).unwrap_or_default();
        let (unit, root) = (args.unit.clone(), kubelet.root.clone());
        Ok(Self { unit, root, healthz: kubelet.healthz(), edits, stray_flags, state_files, backup_dir })
    }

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

    pub fn edits_unit_file(&self) -> bool {
        self.edits.iter().any(|edit| edit.is_unit_file)
    }

    /// The step as shell commands, and as comments where it takes an editor or a look.
    pub fn by_hand(&self, step: Step) -> Vec<String> {
        let (unit, backup_dir) = (quoted(Path::new(&self.unit)), quoted(&self.backup_dir));
        let mut lines = Vec::new();
        match step {
            Step::BackUp => {
                lines.push(format!("mkdir -m 700 {backup_dir}"));
                lines.extend(self.files().map(|file| format!("cp -pL --parents {} {backup_dir}", quoted(file))));
            }
            Step::Stop => lines.push(format!("systemctl stop {unit}")),
            Step::Edit => {
                let files = self.edits.iter().map(|edit| (format!("In {}", quoted(&edit.path)), &edit.changes));
                let strays = ("Wherever kubelet gets its flags".to_owned(), &self.stray_flags);
                for (place, changes) in files.chain([strays]).filter(|(_, changes)| !changes.is_empty()) {
                    lines.push(format!("# {place}:"));
                    lines.extend(changes.iter().map(|change| format!("#   {change}")));
                }
            }
            Step::RemoveState => lines.extend(self.state_files.iter().map(|file| format!("rm {}", quoted(file)))),
            Step::Start => {
                if self.edits_unit_file() || !self.stray_flags.is_empty() {
                    lines.push("systemctl daemon-reload".into());
                }
                lines.push(format!("systemctl start {unit}"));
            }
            Step::AwaitKubelet => {
                lines.push(format!("systemctl status {unit}"));
                lines.push("# If it does not stay up: stop it, copy the backed-up files back, and start it.".into());
            }
            Step::AwaitCorepin => lines.push("corepin status".into()),
            Step::Compare => {
                lines.push("corepin verify".into());
                for (uid, name, cpus) in checkpoints::grants(&self.root) {
                    lines.push(format!("# CPUs {cpus} stay with {} of pod {}", text::name(&name), text::name(&uid)));
                }
            }
        }
        if lines.is_empty() {
            lines.push("# There is nothing to do.".into());
        }
        lines
    }
}

/// As one word for a shell.
fn quoted(path: &Path) -> String {
    let word = text::bounded(&path.to_string_lossy(), 4096);
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-@".contains(c));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
