//! The flags of `corepin run`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tracing::level_filters::LevelFilter;

use super::fleet::FleetOptions;
use super::mounts::MountOptions;
use super::queries::ViewOptions;
use crate::edge::http::Listen;
use crate::edge::kube::KubeletUrl;
use crate::edge::kubelet::KubeletFiles;
use crate::edge::log;

#[derive(Clone, Debug, Args)]
pub struct StateDir {
    /// Holds the state file, the lock and the admin socket
    #[arg(long, env = "COREPIN_STATE_DIR", default_value = "/var/lib/corepin", value_name = "DIR")]
    pub state_dir: PathBuf,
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
    /// The runtime's NRI socket
    #[arg(long, env = "COREPIN_SOCKET", default_value = "/var/run/nri/nri.sock", value_name = "PATH")]
    pub socket: PathBuf,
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

#[derive(Clone, Debug, Args)]
pub struct Options {
    #[command(flatten)]
    pub paths: Paths,
    /// Where to serve /metrics, /healthz and /readyz, or "off" [default: 127.0.0.1:9742]
    #[arg(long, env = "COREPIN_HTTP_LISTEN", value_name = "ADDR:PORT")]
    pub http_listen: Option<Listen>,
    /// This node's name in Kubernetes; turns Events on
    #[arg(long, env = "COREPIN_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    /// Credentials for the API server [default: the pod's service account]
    #[arg(long, env = "COREPIN_KUBECONFIG", value_name = "FILE", requires = "node_name")]
    pub kubeconfig: Option<PathBuf>,
    /// Ask kubelet there for its settings, and else the Node, e.g. https://127.0.0.1:10250 [default: only read files]
    #[arg(long, env = "COREPIN_KUBELET_URL", value_name = "URL", requires = "node_name")]
    pub kubelet_url: Option<KubeletUrl>,
    /// Send no Events, even with --node-name
    #[arg(long, env = "COREPIN_NO_EVENTS")]
    pub no_events: bool,
    /// Publish a NodeResourceTopology object for topology-aware scheduling
    #[arg(long, env = "COREPIN_PUBLISH_TOPOLOGY", requires = "node_name")]
    pub publish_topology: bool,
    #[command(flatten)]
    pub fleet: FleetOptions,
    #[command(flatten)]
    pub views: ViewOptions,
    #[command(flatten)]
    pub mounts: MountOptions,
    /// How often every cgroup is compared with the ledger
    #[arg(long, env = "COREPIN_AUDIT_INTERVAL", default_value = "10", value_name = "SECONDS", value_parser = seconds)]
    pub audit_interval: Duration,
    /// How log lines are written to stderr
    #[arg(long, env = "COREPIN_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    pub log_format: log::Format,
    /// error, warn, info or debug
    #[arg(long, env = "COREPIN_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    pub log_level: LevelFilter,
}

pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim_end_matches('s').parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("write a number of seconds from 0.1 to 3600")
}
