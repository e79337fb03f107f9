//! SIGHUP, SIGTERM and SIGINT.
//!
//! They are blocked from the first moment and read from a descriptor. A blocked signal waits, even
//! across `exec`, so none kills corepin or gets lost while it starts or executes itself again.

use std::io;
use std::os::fd::AsFd;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::net::unix::pipe::Receiver;

use super::{Daemon, Exit, Goal};

pub const UNPIN_INTERRUPTED: &str = "interrupted before everything was unpinned; run unpin-all again";

pub struct Signals {
    all: SignalFd,
    /// Reading from it leaves a SIGHUP waiting.
    stop: SignalFd,
}

impl Signals {
    /// Call it before there is a second thread: threads inherit what is blocked.
    pub fn block() -> io::Result<Self> {
        let stop = Signal::SIGTERM | Signal::SIGINT;
        let all = stop | Signal::SIGHUP;
        all.thread_block()?;
        let open = |signals: &SigSet| SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC);
        Ok(Self { all: open(&all)?, stop: open(&stop)? })
    }

    /// Whether SIGTERM or SIGINT has come.
    pub fn take_stop(&self) -> bool {
        matches!(self.stop.read_signal(), Ok(Some(_)))
    }

    pub fn into_stream(self) -> io::Result<SignalStream> {
        let readiness = Receiver::from_owned_fd_unchecked(self.all.as_fd().try_clone_to_owned()?)?;
        Ok(SignalStream { signals: self.all, readiness })
    }
}

pub struct SignalStream {
    signals: SignalFd,
    /// A second descriptor for the same queue, only to wait until it is readable.
    readiness: Receiver,
}

impl SignalStream {
    /// Safe to cancel.
    pub async fn next(&self) -> io::Result<Signal> {
        loop {
            self.readiness.readable().await?;
            let read = || self.signals.read_signal()?.ok_or(io::Error::from(io::ErrorKind::WouldBlock));
            match self.readiness.try_io(read) {
                Ok(info) => return Ok(Signal::try_from(info.ssi_signo as i32)?),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Daemon {
    pub(super) fn on_signal(&mut self, signal: Signal) {
        if signal == Signal::SIGHUP {
            let before = self.settings.good.clone();
            self.reload();
            tracing::info!(reloaded = self.settings.good != before, "received SIGHUP");
        } else if self.goal == Goal::UnpinAll {
            self.exit = Some(Exit::Failed(anyhow::anyhow!(UNPIN_INTERRUPTED)));
        } else {
            self.exit = Some(Exit::Done);
        }
    }
}
