//! Small helpers that know nothing of CPUs or containers.

pub mod files;
pub mod mailbox;
pub mod quantity;
pub mod query;
pub mod text;
pub mod yaml;
