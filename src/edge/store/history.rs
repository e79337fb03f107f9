//! The file that keeps the history across a restart. It is apart from the state file: losing it costs nothing but
//! old messages, and it changes far more often.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use crate::engine::report::Item;
use crate::util::files;
use crate::util::worker::{Job, Worker};

const FILE: &str = "history.json";
/// Only the latest damaged file is kept.
const ASIDE: &str = "history.json.aside";
const VERSION: u32 = 1;
/// More than the longest history takes, with every name and message at its limit.
const MAX_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    /// Oldest first.
    items: Vec<Item>,
}

/// The saved history. A file that cannot be used is set aside, and the error says so.
pub fn load(dir: &Path) -> Result<Vec<Item>> {
    let path = dir.join(FILE);
    if fs::symlink_metadata(&path).is_err() {
        return Ok(Vec::new());
    }
    read(&path).map_err(|why| {
        let fate = match fs::rename(&path, dir.join(ASIDE)) {
            Ok(()) => format!("is set aside as {ASIDE}"),
            Err(_) => "is ignored".into(),
        };
        anyhow!("{} {fate}: {why}; only the earlier history is lost", path.display())
    })
}

fn read(path: &Path) -> Result<Vec<Item>> {
    let bytes = files::read(path, MAX_BYTES).map_err(|error| anyhow!("it cannot be read ({error})"))?;
    // Without serde's message, which quotes the file.
    let saved: Saved =
        serde_json::from_slice(&bytes).map_err(|error| anyhow!("it is damaged at line {}", error.line()))?;
    if saved.version != VERSION {
        bail!("it has version {}, and this release reads version {VERSION}", saved.version);
    }
    Ok(saved.items)
}

struct HistoryFile(PathBuf);

impl Job<Saved> for HistoryFile {
    fn run(&mut self, saved: &Saved) -> Result<()> {
        let written =
            serde_json::to_vec(saved).map_err(io::Error::from).and_then(|json| files::replace(&self.0, &json));
        written.map_err(|error| cannot_save(&self.0, &error))
    }
}

fn cannot_save(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot save {}: {error}; pinning goes on, but a restart loses the history", path.display())
}

/// Writes the file on a thread of its own. `Err` is why there is no such thread.
pub struct HistoryStore(Result<Worker<Saved>>);

impl HistoryStore {
    pub fn start(dir: &Path) -> Self {
        let path = dir.join(FILE);
        Self(Worker::spawn("history", HistoryFile(path.clone())).map_err(|error| cannot_save(&path, &error)))
    }

    /// Returns at once.
    pub fn save(&self, items: Vec<Item>) {
        if let Ok(writer) = &self.0 {
            writer.post(Saved { version: VERSION, items });
        }
    }

    pub fn trouble(&self) -> Option<String> {
        match &self.0 {
            Ok(writer) => writer.error(),
            Err(why) => Some(why.to_string()),
        }
    }

    pub fn finish(&self, timeout: Duration) {
        if let Ok(writer) = &self.0 {
            writer.drain(timeout);
        }
    }
}
