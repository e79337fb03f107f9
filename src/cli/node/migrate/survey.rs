//! Looks at the node's kubelet, and works out the plan for it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow};

use super::Args;
use super::edit::{self, Edit, SWITCHES};
use super::plan::{FileEdit, Plan};
use super::service::{Service, Unit};
use crate::cli::node::processes;
use crate::edge::kubelet::checkpoints::{self, CPU_MANAGER, MEMORY_MANAGER};
use crate::edge::kubelet::installation::{Installation, Locations};
use crate::util::text;
use crate::util::yaml::Problem;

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
                let why = other.err().unwrap_or_else(|| anyhow!("systemd has no unit {}", text::name(&args.unit)));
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
            obstacles.push(
                Problem::new("its layout is one that corepin cannot edit safely").in_file(&edit.path).to_string(),
            );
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
    fn new(kubelet: &Installation, unit: &Unit, args: &Args) -> Result<Self> {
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
}
