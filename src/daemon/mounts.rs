//! Keeps current what corepin mounts into containers.

use std::time::Duration;

use clap::Args;

use super::Options;
use crate::engine::Engine;
use crate::engine::model::Notice;

#[derive(Clone, Debug, Args)]
pub struct MountOptions {}

pub struct Mounts;

impl Mounts {
    pub fn start(_options: &Options) -> anyhow::Result<Self> {
        Ok(Self)
    }

    pub fn publish(&mut self, _engine: &Engine) {}

    pub fn troubles(&self) -> Vec<Notice> {
        Vec::new()
    }

    pub fn finish(&self, _timeout: Duration) {}
}
