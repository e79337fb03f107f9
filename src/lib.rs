//! corepin gives whole-CPU containers of Guaranteed pods exclusive, NUMA-aligned CPUs.
//!
//! This is a program, not a library: its interfaces are the command line, the configuration file,
//! pod annotations, JSON output and metrics. `docs/dev/architecture.md` describes the modules.

// Off Linux this is only the client, which leaves the node's share of the engine unused.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod cli;
#[cfg(target_os = "linux")]
mod daemon;
mod edge;
mod engine;
mod paths;
mod util;

/// Runs the `corepin` command.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}

/// For this repository's benchmarks, fuzz targets and end-to-end tests only. It changes without notice.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::edge::nri::frames::Demux;
    pub use crate::edge::store::format as state_format;
    pub use crate::edge::sysfs::Sysfs;
    pub use crate::engine::model::policy::{Numa, Placement, Policy, SharedLocality};
    pub use crate::engine::model::{Annotations, Container, Pod, Qos, Resources, Rules};
    pub use crate::engine::model::{CpuSet, Shape, Topology};
    pub use crate::engine::placement::{Layout, MemoryRoom, Request, RestOfPod, place};
    pub use crate::engine::report::span;
    pub use crate::engine::sharing::shared_pool;
    pub use crate::engine::{Checkpoint, Decider, Event, Input, Observed};
    pub use crate::util::grpc;
}
