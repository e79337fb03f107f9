//! What makes this process the node's one corepin: the locks and the admin socket.
//!
//! They are files, and files get deleted. A thread looks at them every second and puts back what is gone.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail};
use tokio::sync::mpsc;

use super::Paths;
use super::signals::Signals;
use crate::edge::admin;
use crate::edge::store::lock::{Lock, Outcome};

/// Long enough for a predecessor that was told to stop, unless it has to wait for a slow disk or for systemd.
const LOCK_WAIT: Duration = Duration::from_secs(3);
const LOCK_RETRY: Duration = Duration::from_millis(50);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Instance {
    state_dir: PathBuf,
    state_lock: Lock,
    socket_lock: Lock,
}

impl Instance {
    /// Takes both locks. Returns `None` if SIGTERM or SIGINT comes while it waits for them.
    pub fn lock(paths: &Paths, signals: &Signals) -> Result<Option<Self>> {
        let state_dir = paths.state.state_dir.clone();
        let mut state_lock = Lock::on_state_dir(&state_dir);
        let mut socket_lock = Lock::beside_socket(&paths.socket);
        let deadline = Instant::now() + LOCK_WAIT;
        for lock in [&mut socket_lock, &mut state_lock] {
            while lock.take() == Outcome::HeldByAnother {
                if signals.take_stop() {
                    return Ok(None);
                }
                if Instant::now() >= deadline {
                    bail!(
                        "another corepin is already running and holds the lock on {}; stop it first, since two would \
                         fail every container",
                        lock.path().display()
                    );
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
