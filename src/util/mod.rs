//! Small helpers that know nothing of CPUs or containers.

pub mod background;
#[cfg(target_os = "linux")]
pub mod clients;
pub mod fault;
pub mod files;
#[cfg(target_os = "linux")]
pub mod grpc;
#[cfg(test)]
pub mod manual;
pub mod quantity;
#[cfg(target_os = "linux")]
pub mod query;
pub mod text;
#[cfg(target_os = "linux")]
pub mod worker;
pub mod yaml;
