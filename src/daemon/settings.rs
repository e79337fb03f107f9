//! Which configuration is in force: the file's, or the last good one while the file is rejected.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::edge::config::{self, Watch};
use crate::edge::store::State;
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Policy;
use crate::util::background::Background;
use crate::util::yaml::Problem;

/// Editors remove or truncate a file for a moment while they save it.
const ABSENCE_TOLERATED: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Settings {
    pub path: Option<PathBuf>,
    watch: Option<Watch>,
    reader: Option<Background<File>>,
    /// The text in force.
    pub good: Option<String>,
    /// The text that was turned down, if the file could be read.
    pub rejected: Option<String>,
    problem: Option<Problem>,
    absent_since: Option<Instant>,
}

struct File {
    text: Result<String, Problem>,
    exists: bool,
}

fn empty() -> Problem {
    Problem::new("it is empty; for the defaults, write version: 1")
}

impl Settings {
    /// A bad file stops start-up, unless an earlier run left a good one to go on with.
    pub fn at_start(path: Option<PathBuf>, state: &State, online: &CpuSet) -> Result<(Self, Policy)> {
        let Some(file) = &path else { return Ok((Self::default(), Policy::default())) };
        let text = config::read(file);
        // It fitted the machine once, and a CPU that has gone offline since must not stop a restart.
        let earlier = state.last_good_config.as_ref().and_then(|text| config::parse(text, None).ok());
        let outcome = text.clone().and_then(|text| match (config::parse(&text, Some(online)), &earlier) {
            (_, Some(earlier)) if Some(&text) == state.last_good_config.as_ref() => Ok(earlier.clone()),
            (Ok(None), Some(_)) => Err(empty()),
            (Ok(_), Some(_)) if Some(&text) == state.rejected_config.as_ref() => {
                Err(Problem::new("it has yet to be checked against the running containers"))
            }
            (parsed, _) => parsed,
        });
        match (outcome, earlier) {
            (Ok(policy), _) => Ok((Self { path, good: text.ok(), ..Self::default() }, policy.unwrap_or_default())),
            (Err(problem), Some(policy)) => {
                let good = state.last_good_config.clone();
                Ok((
                    Self { path, good, rejected: text.ok(), problem: Some(problem), ..Self::default() },
                    policy.unwrap_or_default(),
                ))
            }
            (Err(problem), None) => Err(problem.in_file(file)),
        }
    }

    pub fn start_watching(&mut self) -> std::io::Result<()> {
        let Some(path) = self.path.clone() else { return Ok(()) };
        self.watch = Some(Watch::new(&path));
        let read = move || File { text: config::read(&path), exists: path.exists() };
        self.reader = Some(Background::spawn("config", read)?);
        Ok(())
    }

    pub async fn changed(&mut self) {
        match &mut self.watch {
            Some(watch) => watch.changed().await,
            None => std::future::pending().await,
        }
    }

    /// Reads the file and, if it is new, has `apply` put it in force. Returns true if that happened, or if a rejected
    /// file is back to the text in force.
    /// A rejected file is tried again each time, because the grants in its way may have gone.
    pub fn reload(&mut self, online: &CpuSet, apply: impl FnOnce(Policy) -> Result<(), String>) -> bool {
        let Some(File { text, exists }) = self.reader.as_mut().and_then(Background::read) else { return false };
        if self.watch.as_mut().is_some_and(Watch::is_unsettled) {
            return false;
        }
        if text.as_ref().ok() == self.good.as_ref() {
            self.absent_since = None;
            self.rejected = None;
            return self.problem.take().is_some();
        }
        let parsed = text.clone().and_then(|text| config::parse(&text, Some(online)));
        if matches!(parsed, Ok(None)) || !exists {
            if self.absent_since.get_or_insert_with(Instant::now).elapsed() < ABSENCE_TOLERATED {
                return false;
            }
        } else {
            self.absent_since = None;
        }
        self.problem = parsed.and_then(|policy| apply(policy.ok_or_else(empty)?).map_err(Problem::new)).err();
        if self.problem.is_some() {
            self.rejected = text.ok();
        } else {
            self.good = text.ok();
            self.rejected = None;
        }
        self.problem.is_none()
    }

    pub fn trouble(&self) -> Option<String> {
        Some(format!(
            "{}; the last good configuration stays in force",
            self.problem.as_ref()?.in_file(self.path.as_ref()?)
        ))
    }
}
