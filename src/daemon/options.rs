//! The flags of `corepin run`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tracing::level_filters::LevelFilter;

use super::boot::BootOptions;
use super::fleet::FleetOptions;
use super::mounts::MountOptions;
use super::queries::ViewOptions;
use crate::edge::http::Listen;
use crate::edge::kube::KubeletUrl;
use crate::edge::log;
use crate::paths::{OwnPod, Paths};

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
    #[command(flatten)]
    pub pod: OwnPod,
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
    /// Be the DRA driver cpu.corepin.nri: publish the CPUs of each NUMA node, and serve claims
    #[arg(long, env = "COREPIN_DRA", requires = "node_name")]
    pub dra: bool,
    #[command(flatten)]
    pub fleet: FleetOptions,
    #[command(flatten)]
    pub views: ViewOptions,
    #[command(flatten)]
    pub mounts: MountOptions,
    #[command(flatten)]
    pub boot: BootOptions,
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
