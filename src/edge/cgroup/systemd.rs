//! Tells systemd of values written to its units' cgroups, from a thread of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::dbus::{Connection, Value};
use crate::engine::ledger::Change;
use crate::util::mailbox::Mailbox;

/// Without it, every write would set off another attempt.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Systemd {
    socket: PathBuf,
    queue: Queue,
    /// Started with the first write, which under the cgroupfs driver never comes.
    sender: Option<Mailbox<()>>,
}

/// Only the latest values of each unit, with its cgroup's folder.
#[derive(Clone, Default)]
struct Queue(Arc<Mutex<BTreeMap<String, (PathBuf, Change)>>>);

impl Queue {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, (PathBuf, Change)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `newer`, with what only `older` sets.
fn merged(newer: Change, older: Change) -> Change {
    Change {
        id: newer.id,
        cpus: newer.cpus.or(older.cpus),
        mems: newer.mems.or(older.mems),
        quota: newer.quota.or(older.quota),
    }
}

impl Systemd {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.to_owned(), queue: Queue::default(), sender: None }
    }

    pub fn set(&mut self, unit: &str, dir: PathBuf, change: Change) {
        if change.is_empty() {
            return;
        }
        if self.sender.is_none() {
            let (socket, queue) = (self.socket.clone(), self.queue.clone());
            let mut not_before = Instant::now();
            let paced = move |(): &()| {
                std::thread::sleep(not_before.saturating_duration_since(Instant::now()));
                work(&socket, &queue).inspect_err(|_| not_before = Instant::now() + PAUSE_AFTER_FAILURE)
            };
            self.sender = Mailbox::spawn("systemd", paced).ok();
        }
        let mut units = self.queue.lock();
        let change = units.remove(unit).map(|(_, older)| older).into_iter().fold(change, merged);
        units.insert(unit.to_owned(), (dir, change));
        self.sender.iter().for_each(|sender| sender.post(()));
    }

    pub fn is_busy(&self) -> bool {
        // In this order, because a unit leaves the queue while it is being sent.
        let queued = !self.queue.lock().is_empty();
        queued || self.sender.as_ref().is_some_and(Mailbox::is_busy)
    }

    pub fn trouble(&self) -> Option<String> {
        self.sender.as_ref()?.error()
    }

    pub fn drain(&self, patience: Duration) {
        self.sender.iter().for_each(|sender| sender.drain(patience));
    }
}

fn work(socket: &Path, queue: &Queue) -> Result<(), String> {
    let Err(error) = send_all(socket, queue) else { return Ok(()) };
    // Outside the lock, which a reply may be waiting for.
    let queued: Vec<_> = queue.lock().iter().map(|(unit, (dir, _))| (unit.clone(), dir.clone())).collect();
    queued.iter().filter(|(_, dir)| !dir.exists()).for_each(|(unit, _)| drop(queue.lock().remove(unit)));
    if queue.lock().is_empty() {
        return Ok(());
    }
    let socket = socket.display();
    Err(format!("cannot reach systemd at {socket}: {error}; a daemon-reload undoes cgroup writes until the next audit"))
}

/// Connects for each batch, because systemd sends a direct peer every signal that it emits.
fn send_all(socket: &Path, queue: &Queue) -> std::io::Result<()> {
    if queue.lock().is_empty() {
        return Ok(());
    }
    let mut connection = Connection::open(socket)?;
    loop {
        let Some((unit, (dir, change))) = queue.lock().pop_first() else { return Ok(()) };
        // Naming a unit that is gone would bring it back as a stub.
        if !dir.exists() {
            continue;
        }
        match connection.set_unit_properties(&unit, &properties(&change)) {
            Ok(Err(why)) if dir.exists() => tracing::warn!(unit, "systemd refused a unit's new properties: {why}"),
            Ok(_) => {}
            Err(error) => {
                let mut units = queue.lock();
                let change = match units.remove(&unit) {
                    Some((_, newer)) => merged(newer, change),
                    None => change,
                };
                units.insert(unit, (dir, change));
                return Err(error);
            }
        }
    }
}

fn properties(change: &Change) -> Vec<(&'static str, Value)> {
    // systemd keeps whole percents, so round up.
    let per_second = |millis: u64| millis.div_ceil(10).saturating_mul(10_000);
    let all = [
        change.cpus.as_ref().map(|cpus| ("AllowedCPUs", Value::Bytes(cpus.to_bytes()))),
        change.mems.as_ref().map(|mems| ("AllowedMemoryNodes", Value::Bytes(mems.to_bytes()))),
        change.quota.map(|quota| ("CPUQuotaPerSecUSec", Value::Number(quota.millis().map_or(u64::MAX, per_second)))),
    ];
    all.into_iter().flatten().collect()
}
