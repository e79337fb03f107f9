//! The flags that say where the node keeps things. `corepin run` and the other commands share them.

use std::path::PathBuf;

use clap::Args;

use crate::edge::kubelet::KubeletFiles;
use crate::util::text;

#[derive(Clone, Debug, Args)]
pub struct StateDir {
    /// Holds the state file, the lock and the admin socket
    #[arg(long, env = "COREPIN_STATE_DIR", default_value = "/var/lib/corepin", value_name = "DIR")]
    pub state_dir: PathBuf,
}

#[derive(Clone, Debug, Args)]
pub struct NriSocket {
    /// The runtime's NRI socket
    #[arg(long, env = "COREPIN_SOCKET", default_value = "/var/run/nri/nri.sock", value_name = "PATH")]
    pub socket: PathBuf,
}

#[derive(Clone, Debug, Args)]
pub struct OwnPod {
    /// The pod that this runs in, to tell its corepin from another's during an upgrade
    #[arg(long, env = "COREPIN_POD_NAME", value_name = "NAME", value_parser = pod_name)]
    pub pod_name: Option<String>,
}

/// It becomes part of a file's name.
fn pod_name(name: &str) -> Result<String, &'static str> {
    if text::is_object_name(name) { Ok(name.to_owned()) } else { Err("no pod can have that name") }
}

#[derive(Clone, Debug, Args)]
pub struct SysfsRoot {
    /// A mounted sysfs, or a copy of one
    #[arg(long, env = "COREPIN_SYSFS", default_value = "/sys", value_name = "DIR")]
    pub sysfs: PathBuf,
}

#[derive(Clone, Debug, Args)]
pub struct ProcRoot {
    /// The host's /proc
    #[arg(long, env = "COREPIN_PROC_ROOT", default_value = "/proc", value_name = "DIR")]
    pub proc_root: PathBuf,
}

/// Where the node keeps things.
#[derive(Clone, Debug, Args)]
pub struct Paths {
    #[command(flatten)]
    pub nri: NriSocket,
    /// A YAML or JSON file, reloaded when it changes [default: built-in settings]
    #[arg(long, env = "COREPIN_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub state: StateDir,
    #[command(flatten)]
    pub sys: SysfsRoot,
    #[command(flatten)]
    pub proc: ProcRoot,
    /// Where the host's cgroups are mounted
    #[arg(long, env = "COREPIN_CGROUP_ROOT", default_value = "/sys/fs/cgroup", value_name = "DIR")]
    pub cgroup_root: PathBuf,
    /// kubelet's root directory
    #[arg(long, env = "COREPIN_KUBELET_DIR", default_value = "/var/lib/kubelet", value_name = "DIR")]
    pub kubelet_dir: PathBuf,
    /// kubelet's configuration [default: config.yaml in --kubelet-dir]
    #[arg(long, env = "COREPIN_KUBELET_CONFIG", value_name = "FILE")]
    pub kubelet_config: Option<PathBuf>,
    /// kubelet's --config-dir, the directory of its drop-ins
    #[arg(long, env = "COREPIN_KUBELET_CONFIG_DIR", value_name = "DIR")]
    pub kubelet_config_dir: Option<PathBuf>,
    /// Files with kubelet's flags, besides kubeadm-flags.env in --kubelet-dir
    #[arg(long, env = "COREPIN_KUBELET_FLAGS", value_name = "FILE,...", value_delimiter = ',')]
    pub kubelet_flags: Vec<PathBuf>,
    /// systemd's private socket, used with the systemd cgroup driver
    #[arg(long, env = "COREPIN_SYSTEMD_SOCKET", default_value = "/run/systemd/private", value_name = "PATH")]
    pub systemd_socket: PathBuf,
}

impl Paths {
    pub fn kubelet_files(&self) -> KubeletFiles {
        let (config, drop_in_dir) = (self.kubelet_config.clone(), self.kubelet_config_dir.clone());
        KubeletFiles::new(&self.kubelet_dir, config, drop_in_dir, self.kubelet_flags.clone())
    }
}
