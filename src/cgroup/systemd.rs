//! Tells systemd of values written to its units' cgroups, from a thread of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::dbus::{Connection, Value};
use crate::ledger::Change;

const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Systemd {
    socket: PathBuf,
    shared: Arc<Shared>,
    started: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// Only the latest values of each unit, with its cgroup's folder.
    units: BTreeMap<String, (PathBuf, Change)>,
    busy: bool,
    trouble: Option<String>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `newer`, with what only `older` sets.
fn merged(newer: Change, older: Option<Change>) -> Change {
    let Some(older) = older else { return newer };
    Change {
        id: newer.id,
        cpus: newer.cpus.or(older.cpus),
        mems: newer.mems.or(older.mems),
        quota: newer.quota.or(older.quota),
    }
}

impl Systemd {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.to_owned(), shared: Arc::default(), started: false }
    }

    pub fn set(&mut self, unit: &str, dir: PathBuf, change: Change) {
        if change.cpus.is_none() && change.mems.is_none() && change.quota.is_none() {
            return;
        }
        if !self.started {
            let (socket, shared) = (self.socket.clone(), self.shared.clone());
            self.started =
                std::thread::Builder::new().name("systemd".into()).spawn(move || work(&socket, &shared)).is_ok();
        }
        let mut queue = self.shared.lock();
        let older = queue.units.remove(unit).map(|(_, older)| older);
        queue.units.insert(unit.to_owned(), (dir, merged(change, older)));
        self.shared.changed.notify_all();
    }

    pub fn is_busy(&self) -> bool {
        let queue = self.shared.lock();
        queue.busy || !queue.units.is_empty()
    }

    pub fn trouble(&self) -> Option<String> {
        self.shared.lock().trouble.clone()
    }

    pub fn drain(&self) {
        let pending = |queue: &mut Queue| (queue.busy || !queue.units.is_empty()) && queue.trouble.is_none();
        drop(self.shared.changed.wait_timeout_while(self.shared.lock(), RETRY_AFTER, pending));
    }
}

fn work(socket: &Path, shared: &Shared) {
    loop {
        let waited = shared.changed.wait_while(shared.lock(), |queue| queue.units.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).busy = true;
        let error = send_all(socket, shared).err();
        let mut queue = shared.lock();
        queue.busy = false;
        queue.units.retain(|_, (dir, _)| dir.exists());
        queue.trouble = error.as_ref().filter(|_| !queue.units.is_empty()).map(|error| {
            format!(
                "cannot reach systemd at {}: {error}; a daemon-reload undoes cgroup writes until the next audit",
                socket.display()
            )
        });
        drop(queue);
        shared.changed.notify_all();
        if error.is_some() {
            std::thread::sleep(RETRY_AFTER);
        }
    }
}

/// Connects for each batch, because systemd sends a direct peer every signal that it emits.
fn send_all(socket: &Path, shared: &Shared) -> std::io::Result<()> {
    let mut connection = Connection::open(socket)?;
    loop {
        let Some((unit, (dir, change))) = shared.lock().units.pop_first() else { return Ok(()) };
        // Naming a unit that is gone would bring it back as a stub.
        if !dir.exists() {
            continue;
        }
        match connection.set_unit_properties(&unit, &properties(&change)) {
            Ok(Err(why)) if dir.exists() => tracing::warn!(unit, "systemd refused a unit's new properties: {why}"),
            Ok(_) => {}
            Err(error) => {
                let mut queue = shared.lock();
                let change = match queue.units.remove(&unit) {
                    Some((_, newer)) => merged(newer, Some(change)),
                    None => change,
                };
                queue.units.insert(unit, (dir, change));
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
