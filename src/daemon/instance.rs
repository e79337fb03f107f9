//! What makes this process the node's one corepin: the locks and the admin socket.
//!
//! They are files, and files get deleted. A thread looks at them every second and puts back what is gone.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, ensure};
use tokio::sync::mpsc;

use super::Options;
use super::signals::Signals;
use crate::edge::admin;
use crate::edge::store::lock::{Lock, Outcome};
use crate::edge::store::successors::Successor;
use crate::paths::Paths;

/// After this long, the holder of the lock is more than a predecessor that is on its way out.
const SHORT_WAIT: Duration = Duration::from_secs(3);
/// During an upgrade, the node is unmanaged for this long more.
const LOCK_RETRY: Duration = Duration::from_millis(4);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Instance {
    state_dir: PathBuf,
    state_lock: Lock,
    socket_lock: Lock,
}

impl Instance {
    pub fn new(paths: &Paths) -> Self {
        let state_dir = paths.state.state_dir.clone();
        Self {
            state_lock: Lock::on_state_dir(&state_dir),
            socket_lock: Lock::beside_socket(&paths.nri.socket),
            state_dir,
        }
    }

    /// `Err` is a path that another corepin has locked.
    pub fn try_lock(&mut self) -> Result<(), &Path> {
        for lock in [&mut self.socket_lock, &mut self.state_lock] {
            if lock.take() == Outcome::HeldByAnother {
                return Err(lock.path());
            }
        }
        Ok(())
    }

    /// Takes both locks, however long that takes if it `may_wait`. Returns false if SIGTERM or SIGINT comes first.
    /// Meanwhile `could_take_over` is this pod's readiness, so a rollout ends the old pod only if that holds.
    pub fn wait_for_locks(
        &mut self,
        options: &Options,
        signals: &Signals,
        may_wait: bool,
        could_take_over: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        let name = options.pod.pod_name.clone().unwrap_or_else(|| std::process::id().to_string());
        let mut successor = Successor::new(&options.paths.nri.socket, &name);
        let mut short_wait_ends = Some(Instant::now() + SHORT_WAIT);
        let (mut next_check, mut readiness) = (Instant::now(), Ok(()));
        while let Err(locked) = self.try_lock() {
            if signals.take_stop() {
                return Ok(false);
            }
            if short_wait_ends.take_if(|end| Instant::now() >= *end).is_some() {
                let cause = format!("another corepin is already running and holds the lock on {}", locked.display());
                ensure!(may_wait, "{cause}; stop it first, since two would fail every container");
                tracing::info!("{cause}; this one waits, and takes over when that one ends");
            }
            if may_wait && Instant::now() >= next_check {
                next_check = Instant::now() + CHECK_INTERVAL;
                let before = std::mem::replace(&mut readiness, could_take_over().map_err(|why| format!("{why:#}")));
                if let Some(why) = readiness.as_ref().err().filter(|_| readiness != before) {
                    tracing::error!("not ready to take over: {why}");
                }
                successor.show(&readiness);
            }
            thread::sleep(LOCK_RETRY);
        }
        Ok(true)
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
