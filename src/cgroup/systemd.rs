//! Tells systemd of values written to its units' cgroups, from a thread of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use zbus::zvariant::Value;

use crate::ledger::Change;

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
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

    pub fn trouble(&self) -> Option<String> {
        self.shared.lock().trouble.clone()
    }

    pub fn drain(&self) {
        let pending = |queue: &mut Queue| (queue.busy || !queue.units.is_empty()) && queue.trouble.is_none();
        drop(self.shared.changed.wait_timeout_while(self.shared.lock(), RETRY_AFTER, pending));
    }
}

fn work(socket: &Path, shared: &Shared) {
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else { return };
    loop {
        let waited = shared.changed.wait_while(shared.lock(), |queue| queue.units.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).busy = true;
        let error = runtime.block_on(send_all(socket, shared)).err();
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
async fn send_all(socket: &Path, shared: &Shared) -> anyhow::Result<()> {
    let stream = tokio::net::UnixStream::connect(socket).await?;
    let connecting = zbus::connection::Builder::unix_stream(stream).p2p().build();
    let connection = tokio::time::timeout(CALL_TIMEOUT, connecting).await??;
    loop {
        let Some((unit, (dir, change))) = shared.lock().units.pop_first() else { return Ok(()) };
        // Naming a unit that is gone would bring it back as a stub.
        if !dir.exists() {
            continue;
        }
        let mut properties: Vec<(&str, Value<'_>)> = Vec::new();
        properties.extend(change.cpus.as_ref().map(|cpus| ("AllowedCPUs", cpus.to_bytes().into())));
        properties.extend(change.mems.as_ref().map(|mems| ("AllowedMemoryNodes", mems.to_bytes().into())));
        // systemd keeps whole percents, so round up.
        let per_second = |millis: u64| millis.div_ceil(10).saturating_mul(10_000);
        properties.extend(
            change.quota.map(|quota| ("CPUQuotaPerSecUSec", quota.millis().map_or(u64::MAX, per_second).into())),
        );
        let arguments = (unit.as_str(), true, properties);
        let (path, manager) = ("/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager");
        let call = connection.call_method(
            Some("org.freedesktop.systemd1"),
            path,
            Some(manager),
            "SetUnitProperties",
            &arguments,
        );
        let error = match answered(&connection, call).await {
            Ok(()) => continue,
            Err(error) => error,
        };
        if matches!(error.downcast_ref(), Some(zbus::Error::MethodError(..))) {
            if dir.exists() {
                tracing::warn!(unit, %error, "systemd refused a unit's new properties");
            }
            continue;
        }
        let mut queue = shared.lock();
        let change = match queue.units.remove(&unit) {
            Some((_, newer)) => merged(newer, Some(change)),
            None => change,
        };
        queue.units.insert(unit, (dir, change));
        return Err(error);
    }
}

/// systemd overlooks a call that arrives together with the end of the handshake until more bytes
/// come, so a call that stays unanswered is followed by a ping.
async fn answered(
    connection: &zbus::Connection,
    call: impl Future<Output = zbus::Result<zbus::Message>>,
) -> anyhow::Result<()> {
    let nudge = async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let _ = connection.call_method(None::<&str>, "/", Some("org.freedesktop.DBus.Peer"), "Ping", &()).await;
        std::future::pending::<()>().await;
    };
    tokio::select! {
        reply = tokio::time::timeout(CALL_TIMEOUT, call) => Ok(drop(reply??)),
        () = nudge => Ok(()),
    }
}
