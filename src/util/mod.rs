//! Small helpers that know nothing of CPUs or containers.

pub mod background;
pub mod clients;
pub mod files;
pub mod quantity;
pub mod query;
pub mod text;
pub mod worker;
pub mod yaml;
