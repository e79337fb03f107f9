//! Carries the engine's wishes for quiet CPUs to the thread that changes the host.

use std::time::Duration;

use clap::Args;

use super::Options;
use crate::edge::host::interrupts::{self, Steering};
use crate::engine::Engine;
use crate::engine::model::policy::Interrupts;
use crate::engine::model::{Kind, Notice};
use crate::engine::quiet::InterruptTarget;
use crate::util::worker::Worker;

#[derive(Clone, Debug, Args)]
pub struct QuietOptions {}

#[derive(Default)]
pub struct Quiet {
    interrupts: Option<Worker<InterruptTarget>>,
}

impl Quiet {
    pub fn publish(&mut self, engine: &Engine, options: &Options) {
        let Some(target) = engine.interrupt_target() else { return };
        let paths = &options.paths;
        let steers = engine.ledger().policy().interrupts == Interrupts::Steer;
        // The thread is started only if it has work, which may be to undo an earlier process's.
        if self.interrupts.is_none() && (steers || interrupts::are_steered(&paths.state.state_dir)) {
            let steering = Steering::new(&paths.proc.proc_root, &paths.state.state_dir);
            self.interrupts = Worker::spawn("interrupts", steering).ok();
        }
        if let Some(worker) = &self.interrupts {
            worker.post(target);
        }
    }

    pub fn troubles(&self, _engine: &Engine) -> Vec<Notice> {
        let error = self.interrupts.as_ref().and_then(Worker::error);
        error.map(|message| Notice::node(Kind::InterruptsUnavailable, message)).into_iter().collect()
    }

    pub fn finish(&self, timeout: Duration) {
        if let Some(worker) = &self.interrupts {
            worker.drain(timeout);
        }
    }
}
