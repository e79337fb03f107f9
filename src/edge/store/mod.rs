//! The edge that keeps the state directory: the single-instance lock and the state file.

pub mod format;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};

use crate::engine::ledger::Checkpoint;
use crate::engine::model::{Kind, Notice};
use crate::util::files;
use crate::util::mailbox::Mailbox;

const MAX_STATE_BYTES: usize = 32 << 20;
/// Long enough for a predecessor that was told to stop.
const LOCK_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub ledger: Checkpoint,
    /// kubelet's last known policy, for while its own state file is missing.
    pub kubelet_static: Option<bool>,
    pub partitioned: bool,
    pub last_good_config: Option<String>,
    pub rejected_config: Option<String>,
}

/// Held for as long as it lives. It locks the directory itself, which works on a full or read-only disk.
pub struct Lock {
    _handle: Option<File>,
}

pub fn lock(dir: &Path) -> Result<Lock> {
    let _ = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    // Without the directory corepin still works, and says so when it cannot save.
    let Ok(handle) = File::open(dir) else { return Ok(Lock { _handle: None }) };
    let deadline = Instant::now() + LOCK_WAIT;
    while let Err(TryLockError::WouldBlock) = handle.try_lock() {
        if Instant::now() >= deadline {
            bail!(
                "another corepin is already running and holds the lock on {}; stop it first, since two would fail every container",
                dir.display()
            );
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(Lock { _handle: Some(handle) })
}

/// The stored state, or an empty one and what became of the file.
pub struct Loaded {
    pub state: State,
    pub notice: Option<Notice>,
    path: PathBuf,
    /// Where an unusable file must go before anything is written in its place.
    to_set_aside: Option<PathBuf>,
}

pub fn load(dir: &Path) -> Loaded {
    let path = dir.join("state.json");
    let decoded = match files::read(&path, MAX_STATE_BYTES) {
        Ok(bytes) => format::decode(&bytes).map_err(|why| why.to_string()),
        Err(_) if fs::symlink_metadata(&path).is_err() => Ok(State::default()),
        Err(error) => Err(format!("it cannot be read ({error})")),
    };
    match decoded {
        Ok(state) => Loaded { state, notice: None, path, to_set_aside: None },
        Err(why) => {
            let aside = unused_name(dir);
            let message = format!(
                "{} is set aside as {}: {why}; grants are adopted from the runtime",
                path.display(),
                aside.display()
            );
            let to_set_aside = fs::rename(&path, &aside).is_err().then_some(aside);
            Loaded {
                state: State::default(),
                notice: Some(Notice::node(Kind::StateSetAside, message)),
                path,
                to_set_aside,
            }
        }
    }
}

pub struct Store {
    writer: Mailbox<State>,
    saved: Option<State>,
}

impl Store {
    pub fn start(loaded: &Loaded) -> io::Result<Self> {
        let (path, mut to_set_aside) = (loaded.path.clone(), loaded.to_set_aside.clone());
        let writer = Mailbox::spawn("store", move |state: &State| {
            let moved = to_set_aside.iter().filter(|_| path.exists()).try_for_each(|aside| fs::rename(&path, aside));
            to_set_aside.take_if(|_| moved.is_ok());
            moved.and_then(|()| files::replace(&path, &format::encode(state))).map_err(|error| {
                format!("cannot save {}: {error}; after a restart, grants are adopted from the cgroups", path.display())
            })
        })?;
        Ok(Self { writer, saved: None })
    }

    /// Returns at once, and writes only what has changed.
    pub fn save(&mut self, state: State) {
        if self.saved.as_ref() != Some(&state) {
            self.saved = Some(state.clone());
            self.writer.post(state);
        }
    }

    pub fn trouble(&self) -> Option<String> {
        self.writer.error()
    }

    pub fn finish(&self, patience: Duration) {
        self.writer.drain(patience);
    }
}

fn unused_name(dir: &Path) -> PathBuf {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let name = |stamp: u64| dir.join(format!("state.json.aside-{stamp}"));
    (now..).map(name).find(|name| !name.exists()).unwrap_or_else(|| name(now))
}
