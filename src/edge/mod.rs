//! Everything that does I/O. An edge may use the engine's types and `util`, but never another edge.

pub mod admin;
pub mod cgroup;
pub mod config;
pub mod dra;
pub mod host;
pub mod http;
pub mod kube;
pub mod kubelet;
pub mod log;
pub mod metrics;
pub mod mounts;
pub mod nri;
pub mod podresources;
pub mod store;
pub mod sysfs;
