//! Carries the engine's target for quiet CPUs to the threads that change the host.

use std::time::Duration;

use super::Options;
use crate::edge::host::interrupts::Steering;
use crate::edge::host::journal::{self, Journals};
use crate::edge::host::wake_latency::WakeLatency;
use crate::edge::host::workqueues::Workqueues;
use crate::engine::Engine;
use crate::engine::model::{Kind, Notice, Trouble, TroubleKind};
use crate::engine::outputs::quiet::{Steer, WakeLatencies};
use crate::util::worker::{Job, Worker};

#[derive(Default)]
pub struct Quiet {
    interrupts: LazyWorker<Steer>,
    workqueues: LazyWorker<Steer>,
    wake_latency: LazyWorker<WakeLatencies>,
    /// The journals that an earlier process left. They are looked for once.
    inherited: Option<Vec<&'static str>>,
}

/// A thread that is started when it first has work.
#[derive(Default)]
struct LazyWorker<T> {
    worker: Option<Worker<T>>,
    spawn_error: Option<String>,
}

impl<T: Send + 'static> LazyWorker<T> {
    fn post<J: Job<T>>(&mut self, name: &str, value: T, has_work: bool, job: impl FnOnce() -> J) {
        if self.worker.is_none() && has_work {
            let spawned = Worker::spawn(name, job());
            self.spawn_error = spawned.as_ref().err().map(|error| format!("cannot start the thread {name}: {error}"));
            self.worker = spawned.ok();
        }
        if let Some(worker) = &self.worker {
            worker.post(value);
        }
    }

    fn trouble(&self, kind: TroubleKind) -> Option<Trouble> {
        let error = self.worker.as_ref().map_or_else(|| self.spawn_error.clone(), Worker::error);
        error.map(|message| Trouble::new(kind, message))
    }

    fn drain(&self, timeout: Duration) {
        if let Some(worker) = &self.worker {
            worker.drain(timeout);
        }
    }
}

impl Quiet {
    /// Returns a notice for each journal that had to be set aside.
    pub fn publish(&mut self, engine: &Engine, options: &Options) -> Vec<Notice> {
        let Some(target) = engine.quiet_target() else { return Vec::new() };
        let paths = &options.paths;
        let (state_dir, proc_root, sysfs) = (&paths.state.state_dir, &paths.proc.proc_root, &paths.sys.sysfs);
        let inherited = self.inherited.get_or_insert_with(|| journal::present(state_dir));
        let must_undo = |name| inherited.contains(&name);
        let mut journals = Journals::new(state_dir, proc_root);

        let has_work =
            !target.interrupts.avoid.is_empty() || must_undo(journal::INTERRUPTS) || must_undo(journal::IRQBALANCE);
        self.interrupts.post("interrupts", target.interrupts, has_work, || Steering::new(proc_root, &mut journals));
        let has_work = !target.workqueues.avoid.is_empty() || must_undo(journal::WORKQUEUES);
        self.workqueues.post("workqueues", target.workqueues, has_work, || Workqueues::new(sysfs, &mut journals));
        let has_work = !target.wake_latencies.is_empty() || must_undo(journal::WAKE_LATENCY);
        self.wake_latency
            .post("wake-latency", target.wake_latencies, has_work, || WakeLatency::new(sysfs, &mut journals));
        journals.set_aside.into_iter().map(|message| Notice::node(Kind::StateSetAside, message)).collect()
    }

    pub fn troubles(&self) -> Vec<Trouble> {
        let troubles = [
            self.interrupts.trouble(TroubleKind::InterruptsUnavailable),
            self.workqueues.trouble(TroubleKind::WorkqueuesUnavailable),
            self.wake_latency.trouble(TroubleKind::WakeLatencyUnavailable),
        ];
        troubles.into_iter().flatten().collect()
    }

    pub fn finish(&self, timeout: Duration) {
        self.interrupts.drain(timeout);
        self.workqueues.drain(timeout);
        self.wake_latency.drain(timeout);
    }
}
