//! Small helpers that know nothing of CPUs or containers.

pub mod background;
pub mod clients;
pub mod fault;
pub mod files;
pub mod grpc;
pub mod quantity;
pub mod query;
pub mod text;
pub mod worker;
pub mod yaml;
