//! The edge that keeps the state directory: the single-instance locks and the state file.

pub mod format;
pub mod history;
pub mod lock;
pub mod purge;
pub mod successors;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};

use crate::engine::Checkpoint;
use crate::engine::model::{Kind, Notice};
use crate::util::files;
use crate::util::worker::{Job, Worker};

const MAX_STATE_BYTES: usize = 32 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub checkpoint: Checkpoint,
    pub last_good_config: Option<String>,
    pub rejected_config: Option<String>,
}

/// A failure is left for the next save to report, since corepin works without the directory.
fn create_dir(dir: &Path) {
    let _ = DirBuilder::new().recursive(true).mode(0o700).create(dir);
}

/// The stored state, or an empty one and what became of the file.
pub struct Loaded {
    pub state: State,
    pub notice: Option<Notice>,
    path: PathBuf,
    /// Where an unusable file must go before anything is written in its place.
    to_set_aside: Option<PathBuf>,
}

/// The stored state, for a process that does not hold the locks. It changes nothing.
pub fn peek(dir: &Path) -> State {
    let bytes = files::read(&dir.join("state.json"), MAX_STATE_BYTES).unwrap_or_default();
    format::decode(&bytes).unwrap_or_default()
}

pub fn load(dir: &Path) -> Loaded {
    let path = dir.join("state.json");
    let decoded = match files::read(&path, MAX_STATE_BYTES) {
        Ok(bytes) => format::decode(&bytes).map_err(anyhow::Error::new),
        Err(_) if fs::symlink_metadata(&path).is_err() => Ok(State::default()),
        Err(error) => Err(anyhow!("it cannot be read ({error})")),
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

struct StateFile {
    path: PathBuf,
    to_set_aside: Option<PathBuf>,
}

impl StateFile {
    fn write(&mut self, state: &State) -> io::Result<()> {
        if let Some(dir) = self.path.parent() {
            create_dir(dir);
        }
        if let Some(aside) = &self.to_set_aside
            && self.path.exists()
        {
            fs::rename(&self.path, aside)?;
        }
        self.to_set_aside = None;
        files::replace(&self.path, &format::encode(state))
    }
}

impl Job<State> for StateFile {
    fn run(&mut self, state: &State) -> Result<()> {
        self.write(state).map_err(|error| {
            anyhow!(
                "cannot save {}: {error}; after a restart, grants are adopted from the cgroups",
                self.path.display()
            )
        })
    }

    fn needs_rerun(&self) -> bool {
        !self.path.exists()
    }
}

pub struct Store {
    writer: Worker<State>,
    saved: Option<State>,
}

impl Store {
    pub fn start(loaded: &Loaded) -> io::Result<Self> {
        let file = StateFile { path: loaded.path.clone(), to_set_aside: loaded.to_set_aside.clone() };
        let writer = Worker::spawn("store", file)?;
        Ok(Self { writer, saved: None })
    }

    /// Returns at once, and writes only what has changed.
    pub fn save(&mut self, state: State) {
        if self.saved.as_ref() != Some(&state) {
            self.saved = Some(state.clone());
            self.writer.post(state);
        }
    }

    pub fn saving(&self) -> Saving {
        Saving(self.writer.clone())
    }

    pub fn trouble(&self) -> Option<String> {
        self.writer.error()
    }

    pub fn finish(&self, timeout: Duration) {
        self.writer.drain(timeout);
    }
}

/// Lets a task wait until the latest state has been written, or has failed to be.
pub struct Saving(Worker<State>);

impl Saving {
    pub async fn wait(self, timeout: Duration) {
        let _ = tokio::task::spawn_blocking(move || self.0.drain(timeout)).await;
    }
}

fn unused_name(dir: &Path) -> PathBuf {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let name = |stamp: u64| dir.join(format!("state.json.aside-{stamp}"));
    (now..).map(name).find(|name| !name.exists()).unwrap_or_else(|| name(now))
}
