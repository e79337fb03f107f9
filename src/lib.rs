//! corepin gives whole-CPU containers of Guaranteed pods exclusive, NUMA-aligned CPUs.
//!
//! This is a program, not a library: its interfaces are the command line, the configuration file,
//! pod annotations, JSON output and metrics. `docs/architecture.md` describes the modules.

// The core: no I/O, clock, async or protobuf.
mod ledger;
mod manager;
mod notice;
mod placement;
mod policy;
mod report;
mod topology;

// The edges: none imports another.
mod admin;
mod cgroup;
mod config;
mod interrupts;
mod kube;
mod kubelet;
mod nri;
mod privileges;
mod store;
mod sysfs;
mod telemetry;

// Small helpers that edges share.
mod files;
mod mailbox;
mod quantity;
mod query;
mod text;
mod yaml;

mod cli;
mod daemon;

/// Runs the `corepin` command.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}

/// For this repository's benchmarks and fuzz targets only. It changes without notice.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::ledger::Wishes;
    pub use crate::nri::frames::Demux;
    pub use crate::placement::{Layout, MemoryRoom, Request, place};
    pub use crate::policy::{Numa, Placement, Policy};
    pub use crate::store::format as state_format;
    pub use crate::sysfs::Sysfs;
    pub use crate::topology::{CpuSet, Shape, Topology};
}
