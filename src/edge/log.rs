//! Logging that never makes the daemon wait: when stderr's reader stalls, lines are dropped and counted.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::engine::model::Notice;

const QUEUED_LINES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone)]
pub struct Log {
    lines: SyncSender<Vec<u8>>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    queued: AtomicU64,
    written: AtomicU64,
    dropped: AtomicU64,
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let count = if self.lines.try_send(line.to_vec()).is_ok() { &self.counts.queued } else { &self.counts.dropped };
        count.fetch_add(1, Ordering::Relaxed);
        Ok(line.len())
    }

    /// Waits for the queue, but not for a stalled reader.
    fn flush(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + Duration::from_millis(500);
        while self.counts.written.load(Ordering::Relaxed) < self.counts.queued.load(Ordering::Relaxed)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

impl Log {
    pub fn start(format: Format, level: LevelFilter) -> io::Result<Self> {
        let (lines, queue) = mpsc::sync_channel::<Vec<u8>>(QUEUED_LINES);
        let log = Self { lines, counts: Arc::default() };
        let counts = log.counts.clone();
        // A descriptor of its own, so that a stalled write does not hold the lock on stderr at exit.
        let mut stderr = std::os::fd::AsFd::as_fd(&io::stderr()).try_clone_to_owned().map(std::fs::File::from)?;
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for line in queue {
                let _ = stderr.write_all(&line);
                counts.written.fetch_add(1, Ordering::Relaxed);
            }
        })?;
        let writer = log.clone();
        let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || writer.clone());
        let layer = if format == Format::Json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
        let _ = tracing_subscriber::registry()
            .with(layer.with_filter(Targets::new().with_target("corepin", level)))
            .try_init();
        Ok(log)
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Ordering::Relaxed)
    }
}

pub fn notice(notice: &Notice) {
    let (kind, container, message) = (notice.kind, notice.subject.as_ref().map(ToString::to_string), &notice.message);
    if kind.is_warning() {
        tracing::warn!(kind = kind.name(), container, "{message}");
    } else if kind == crate::engine::model::Kind::Shared {
        tracing::debug!(kind = kind.name(), container, "{message}");
    } else {
        tracing::info!(kind = kind.name(), container, "{message}");
    }
}
