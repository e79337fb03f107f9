//! Decides who has which CPUs, and what to do about it. No system call, clock, async or protobuf.

pub mod ledger;
pub mod manager;
pub mod model;
pub mod placement;
pub mod report;
