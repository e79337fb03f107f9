//! Tells systemd of values written to its units' cgroups, from a thread of its own.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::dbus::{Connection, Value};
use crate::engine::model::Change;
use crate::util::worker::{Job, Worker};

/// Without it, every cgroup write would set off another attempt.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Systemd {
    socket: PathBuf,
    queue: Queue,
    /// Started with the first write, which under the cgroupfs driver never comes.
    worker: Option<Worker<()>>,
}

/// The latest values of each unit that systemd has not accepted yet, by the unit's name.
#[derive(Clone, Default)]
struct Queue(Arc<Mutex<BTreeMap<String, Pending>>>);

struct Pending {
    cgroup_dir: PathBuf,
    change: Change,
}

impl Queue {
    /// A reply may be waiting for this lock, so no I/O is done under it.
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Pending>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, unit: &str, mut newer: Pending) {
        let mut units = self.lock();
        if let Some(older) = units.remove(unit) {
            newer.change = newer.change.or(older.change);
        }
        units.insert(unit.to_owned(), newer);
    }

    /// Returns values that could not be sent. Any that were pushed meanwhile win.
    fn put_back(&self, unit: &str, mut older: Pending) {
        let mut units = self.lock();
        if let Some(newer) = units.remove(unit) {
            older.change = newer.change.or(older.change);
        }
        units.insert(unit.to_owned(), older);
    }

    /// Forgets the units whose cgroup is gone, and returns the names of the others.
    fn live_units(&self) -> Vec<String> {
        let queued: Vec<_> =
            self.lock().iter().map(|(unit, pending)| (unit.clone(), pending.cgroup_dir.clone())).collect();
        let mut live = Vec::new();
        for (unit, cgroup_dir) in queued {
            if cgroup_dir.exists() {
                live.push(unit);
            } else {
                self.lock().remove(&unit);
            }
        }
        live
    }
}

impl Systemd {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.to_owned(), queue: Queue::default(), worker: None }
    }

    pub fn set(&mut self, unit: &str, cgroup_dir: PathBuf, change: Change) {
        if change.is_empty() {
            return;
        }
        if self.worker.is_none() {
            self.worker = Worker::spawn("systemd", Sender::new(&self.socket, self.queue.clone())).ok();
        }
        self.queue.push(unit, Pending { cgroup_dir, change });
        if let Some(worker) = &self.worker {
            worker.post(());
        }
    }

    pub fn is_busy(&self) -> bool {
        // A unit is out of the queue while it is being sent, and back in it if that fails.
        let is_queued = || !self.queue.lock().is_empty();
        is_queued() || self.worker.as_ref().is_some_and(Worker::is_busy) || is_queued()
    }

    pub fn trouble(&self) -> Option<String> {
        self.worker.as_ref()?.error()
    }

    pub fn drain(&self, timeout: Duration) {
        if let Some(worker) = &self.worker {
            worker.drain(timeout);
        }
    }
}

struct Sender {
    socket: PathBuf,
    queue: Queue,
    /// Pauses every unit.
    unreachable: Option<Failure>,
    /// Each pauses only its own unit.
    refusals: BTreeMap<String, Failure>,
}

struct Failure {
    why: String,
    at: Instant,
}

impl Failure {
    fn is_recent(&self, now: Instant) -> bool {
        now < self.at + PAUSE_AFTER_FAILURE
    }
}

impl Job<()> for Sender {
    fn run(&mut self, (): &()) -> Result<()> {
        self.send_due(Instant::now())
    }
}

impl Sender {
    fn new(socket: &Path, queue: Queue) -> Self {
        Self { socket: socket.to_owned(), queue, unreachable: None, refusals: BTreeMap::new() }
    }

    /// Sends what is not paused. Fails for as long as any unit is left over.
    fn send_due(&mut self, now: Instant) -> Result<()> {
        let is_paused = |failure: Option<&Failure>| failure.is_some_and(|failure| failure.is_recent(now));
        if !is_paused(self.unreachable.as_ref()) {
            let mut units = self.queue.live_units();
            self.refusals.retain(|unit, _| units.contains(unit));
            units.retain(|unit| !is_paused(self.refusals.get(unit)));
            self.unreachable = self.send(&units, now).err().map(|error| Failure { why: error.to_string(), at: now });
        }
        let cause = if let Some(Failure { why, .. }) = &self.unreachable {
            format!("cannot reach systemd at {}: {why}", self.socket.display())
        } else if let Some((unit, Failure { why, .. })) = self.refusals.first_key_value() {
            format!("systemd refuses the new properties of {unit}: {why} (see journalctl -u {unit})")
        } else {
            return Ok(());
        };
        Err(anyhow!("{cause}; a daemon-reload undoes cgroup writes until the next audit, and no loan begins"))
    }

    /// Connects for each batch, because systemd sends a direct peer every signal that it emits.
    fn send(&mut self, units: &[String], now: Instant) -> io::Result<()> {
        if units.is_empty() {
            return Ok(());
        }
        let mut connection = Connection::open(&self.socket)?;
        for unit in units {
            let Some(pending) = self.queue.lock().remove(unit) else { continue };
            self.refusals.remove(unit);
            // Naming a unit that is gone would bring it back as a stub.
            if !pending.cgroup_dir.exists() {
                continue;
            }
            match connection.set_unit_properties(unit, &properties(&pending.change)) {
                Ok(Ok(())) => {}
                // The container has just exited.
                Ok(Err(_)) if !pending.cgroup_dir.exists() => {}
                Ok(Err(why)) => {
                    self.queue.put_back(unit, pending);
                    self.refusals.insert(unit.clone(), Failure { why, at: now });
                }
                Err(error) => {
                    self.queue.put_back(unit, pending);
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

fn properties(change: &Change) -> Vec<(&'static str, Value)> {
    // systemd keeps whole percents, so round up.
    let per_second = |millis: u64| millis.div_ceil(10).saturating_mul(10_000);
    let all = [
        change.cpus.as_ref().map(|cpus| ("AllowedCPUs", Value::Bytes(cpus.to_bytes()))),
        change.mems.as_ref().map(|mems| ("AllowedMemoryNodes", Value::Bytes(mems.to_bytes()))),
        change.quota.map(|quota| {
            ("CPUQuotaPerSecUSec", Value::Number(quota.limit().map_or(u64::MAX, |limit| per_second(limit.0))))
        }),
    ];
    all.into_iter().flatten().collect()
}
