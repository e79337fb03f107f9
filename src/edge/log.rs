//! Logging that never makes the daemon wait: when stderr's reader stalls, lines are dropped and counted.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::engine::model::{Kind, Notice};

const QUEUED_LINES: usize = 2048;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone)]
pub struct Log {
    dropped: ErrorCounter,
}

/// The thread that writes the queued lines.
pub struct LogWriter(WorkerGuard);

impl LogWriter {
    /// Waits for the queued lines, but not for a stalled reader.
    pub fn finish(self) {
        // With a full queue the guard prints a complaint to stdout, which may be the same stalled pipe.
        // So it is dropped on a thread that can be left behind.
        let (done, finished) = mpsc::channel();
        let _ = thread::Builder::new().spawn(move || {
            drop(self.0);
            let _ = done.send(());
        });
        let _ = finished.recv_timeout(FLUSH_TIMEOUT);
    }
}

impl Log {
    pub fn start(format: Format, level: LevelFilter) -> io::Result<(Self, LogWriter)> {
        // A descriptor of its own, so that a stalled write does not hold the lock on stderr at exit.
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let (writer, guard) = NonBlockingBuilder::default()
            .lossy(true)
            .buffered_lines_limit(QUEUED_LINES)
            .thread_name("log")
            .finish(stderr);
        let log = Self { dropped: writer.error_counter() };
        let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
        let layer = if format == Format::Json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
        let _ = tracing_subscriber::registry()
            .with(layer.with_filter(Targets::new().with_target("corepin", level)))
            .try_init();
        Ok((log, LogWriter(guard)))
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.dropped_lines() as u64
    }
}

pub fn notice(notice: &Notice) {
    let (kind, container, message) = (notice.kind, notice.subject.as_ref().map(ToString::to_string), &notice.message);
    if kind.is_warning() {
        tracing::warn!(kind = kind.name(), container, "{message}");
    } else if kind == Kind::Shared {
        tracing::debug!(kind = kind.name(), container, "{message}");
    } else {
        tracing::info!(kind = kind.name(), container, "{message}");
    }
}
