//! What makes this process the node's one corepin: the locks and the admin socket.
//!
//! They are files, and files get deleted. A thread looks at them every second and puts back what is gone.

use std::io::Write;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, ensure};
use tokio::sync::mpsc;

use super::signals::Signals;
use crate::edge::admin;
use crate::edge::store::lock::{Lock, Outcome};
use crate::paths::Paths;

/// After this long, the holder of the lock is more than a predecessor that is on its way out.
const SHORT_WAIT: Duration = Duration::from_secs(3);
const LOCK_RETRY: Duration = Duration::from_millis(10);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Instance {
    state_dir: PathBuf,
    state_lock: Lock,
    socket_lock: Lock,
}

impl Instance {
    /// Takes both locks, however long that takes if it `may_wait`. Returns `None` if SIGTERM or SIGINT comes first.
    pub fn lock(paths: &Paths, signals: &Signals, may_wait: bool) -> Result<Option<Self>> {
        let state_dir = paths.state.state_dir.clone();
        let mut state_lock = Lock::on_state_dir(&state_dir);
        let mut socket_lock = Lock::beside_socket(&paths.socket);
        let mut short_wait_ends = Some(Instant::now() + SHORT_WAIT);
        for lock in [&mut socket_lock, &mut state_lock] {
            while lock.take() == Outcome::HeldByAnother {
                if signals.take_stop() {
                    return Ok(None);
                }
                if short_wait_ends.take_if(|end| Instant::now() >= *end).is_some() {
                    let cause =
                        format!("another corepin is already running and holds the lock on {}", lock.path().display());
                    ensure!(may_wait, "{cause}; stop it first, since two would fail every container");
                    // The log is not set up yet.
                    let _ = writeln!(io::stderr(), "{cause}; this one waits, and takes over when that one ends");
                }
                thread::sleep(LOCK_RETRY);
            }
        }
        Ok(Some(Self { state_dir, state_lock, socket_lock }))
    }

    /// Holds the locks until the process ends. Returns the admin socket, and each later replacement of it.
    pub fn maintain(mut self, admin: io::Result<UnixListener>) -> io::Result<mpsc::Receiver<UnixListener>> {
        let (sender, listeners) = mpsc::channel(1);
        match admin {
            Ok(listener) => drop(sender.try_send(listener)),
            Err(error) => tracing::warn!(%error, "cannot make the admin socket, so `corepin status` will not work"),
        }
        thread::Builder::new().name("instance".into()).spawn(move || {
            loop {
                thread::sleep(CHECK_INTERVAL);
                if let Some(listener) = self.restore() {
                    tracing::warn!(dir = %self.state_dir.display(), "the admin socket was gone, and has been made again");
                    let _ = sender.blocking_send(listener);
                }
            }
        })?;
        Ok(listeners)
    }

    /// Returns a new admin socket if one was needed.
    fn restore(&mut self) -> Option<UnixListener> {
        self.socket_lock.take();
        let needs_socket = match self.state_lock.take() {
            // It is a new directory, so any socket in it is not this process's.
            Outcome::Taken => true,
            Outcome::AlreadyHeld => !admin::socket_exists(&self.state_dir),
            Outcome::HeldByAnother | Outcome::Unavailable => false,
        };
        if needs_socket { admin::listen(&self.state_dir).ok() } else { None }
    }
}
