//! Carries a migration out, or undoes it. Each step can be taken twice, so any of them can be interrupted.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::signal::{SigSet, Signal};

use super::by_hand::quoted;
use super::checks::{CHANGE_THE_SOURCE, SOURCE_OF_FILES};
use super::files::{apply, back_up, copy, remove_state};
use super::plan::{FileEdit, Plan, Step};
use super::progress::Progress;
use super::service::{self, Service};
use super::{clients, containers};
use crate::cli::node::doctor::findings::Level;
use crate::cli::node::report;
use crate::cli::screen;
use crate::edge::kubelet::checkpoints::{self, CPU_MANAGER};
use crate::engine::report::{Report, State};
use crate::paths::Paths;

/// kubelet answers on `/healthz` before its managers start, and one that cannot start ends it seconds later.
const STAYS_UP_FOR: Duration = Duration::from_secs(10);
const MOST_STARTS: usize = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Migration<'a> {
    progress: Progress,
    service: Service,
    paths: &'a Paths,
    timeout: Duration,
}

/// A terminal that has gone must not stop the work.
fn say(text: &str) {
    let _ = crate::cli::print(text);
}

/// A signal that is held back arrives when it no longer is. A lost ssh connection never ends the run.
fn hold_back_signals(is_kubelet_down: bool) {
    let held = if is_kubelet_down { Signal::SIGHUP | Signal::SIGINT | Signal::SIGTERM } else { Signal::SIGHUP.into() };
    let _ = SigSet::thread_set_mask(&held);
}

/// Waits until `to_restart` names no pod any more.
pub fn await_restarts(paths: &Paths, timeout: Duration, to_restart: impl Fn(&Report) -> Option<String>) -> Result<()> {
    let deadline = Instant::now() + timeout;
    let mut named = None;
    while let Some(pods) = to_restart(&report::fetch(&paths.state)?) {
        ensure!(Instant::now() < deadline, "these pods have not been restarted after {} s: {pods}", timeout.as_secs());
        if named.as_ref() != Some(&pods) {
            say(&format!("Waiting for you to restart {pods}\n"));
            named = Some(pods);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

impl<'a> Migration<'a> {
    pub fn new(progress: Progress, paths: &'a Paths, timeout: Duration) -> Self {
        Self { service: Service { unit: progress.plan.unit.clone() }, progress, paths, timeout }
    }

    fn plan(&self) -> &Plan {
        &self.progress.plan
    }

    fn state_dir(&self) -> &Path {
        &self.paths.state.state_dir
    }

    pub fn resume(mut self) -> Result<bool> {
        if let Some(why) = self.progress.going_back.clone() {
            return self.give_up(why);
        }
        say(&format!("An earlier run stopped at step {}.\n", self.progress.step.number()));
        self.progress.step = self.progress.step.resumes_at();
        self.carry_out()
    }

    pub fn carry_out(mut self) -> Result<bool> {
        let first = self.progress.step;
        for step in Step::ALL.into_iter().filter(|step| *step >= first) {
            hold_back_signals((Step::Stop..=Step::Start).contains(&step));
            self.progress.step = step;
            let outcome = self.progress.save(self.state_dir()).and_then(|()| {
                say(&format!("[{}/{}] {}\n", step.number(), Step::ALL.len(), step.title()));
                self.take(step)
            });
            match (outcome, step) {
                (Ok(()), _) => {}
                (Err(error), Step::BackUp) => {
                    self.progress.discard(self.state_dir())?;
                    bail!("{error:#}; nothing was changed");
                }
                // kubelet is well and every container has its CPUs, so there is time for the operator to choose.
                (Err(error), Step::AwaitCorepin | Step::Compare) => {
                    bail!(
                        "{error:#}; new pods may not be pinned, so mend that and run this again, or run it with --undo"
                    )
                }
                (Err(error), _) => return self.give_up(format!("{error:#}")),
            }
        }
        self.conclude()
    }

    fn take(&self, step: Step) -> Result<()> {
        let plan = self.plan();
        match step {
            Step::BackUp => plan.files().try_for_each(|file| back_up(file, plan)),
            Step::Stop => self.service.stop().map_err(anyhow::Error::msg),
            Step::Edit => plan.edits.iter().try_for_each(|edit| apply(edit, plan)),
            Step::RemoveState => plan.state_files.iter().try_for_each(|file| remove_state(file, plan)),
            Step::Start => self.service.start(plan.edits_unit_file()).map_err(anyhow::Error::msg),
            Step::AwaitKubelet => self.await_kubelet(Some(false)),
            Step::AwaitCorepin => {
                self.await_corepin()?;
                await_restarts(self.paths, self.timeout, |report| clients::to_restart_afterwards(report, self.paths))
            }
            // That is `conclude`, which has a result of its own.
            Step::Compare => Ok(()),
        }
    }

    /// `is_static` is what its state file must say, if that is known.
    fn await_kubelet(&self, is_static: Option<bool>) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        let state_file = self.plan().root.join(CPU_MANAGER);
        let mut pids = Vec::new();
        let mut well_since = None;
        loop {
            let pid = self.service.describe().map_err(anyhow::Error::msg)?.pid;
            if let Some(pid) = pid.filter(|pid| pids.last() != Some(pid)) {
                pids.push(pid);
                well_since = None;
            }
            ensure!(pids.len() <= MOST_STARTS, "kubelet exits again and again");
            let fault = if pid.is_none() {
                Some("it does not run")
            } else if !self.plan().healthz.is_none_or(service::is_healthy) {
                Some("its /healthz does not say ok")
            } else if is_static.is_some() && checkpoints::is_static(&state_file) != is_static {
                Some("its state file does not name the policy none")
            } else {
                None
            };
            if let Some(fault) = fault {
                well_since = None;
                ensure!(Instant::now() < deadline, "kubelet is not back after {} s: {fault}", self.timeout.as_secs());
            } else if well_since.get_or_insert_with(Instant::now).elapsed() >= STAYS_UP_FOR {
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn await_corepin(&self) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        loop {
            let why = match report::fetch(&self.paths.state) {
                Ok(report) if report.state == State::Active => return Ok(()),
                Ok(report) => format!("its state is {}, and corepin status says why", report.state),
                Err(error) => format!("{error:#}"),
            };
            ensure!(Instant::now() < deadline, "corepin has not taken over after {} s: {why}", self.timeout.as_secs());
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn conclude(&self) -> Result<bool> {
        let now = containers::read(&report::fetch(&self.paths.state)?, self.plan(), self.paths);
        let mut found = containers::compare(&self.progress.containers, &now);
        found.add(Level::Note, "next", SOURCE_OF_FILES, CHANGE_THE_SOURCE);
        say(&format!("\n{}", found.draw(screen::width())));
        say(&format!("\ncorepin manages this node. kubelet's old files are in {}\n", quoted(&self.plan().backup_dir)));
        self.progress.finish(self.state_dir())?;
        Ok(!found.has_failed())
    }

    fn give_up(&mut self, why: String) -> Result<bool> {
        say(&format!("Undoing the changes, because {why}\n"));
        self.go_back(&why)?;
        bail!("{why}; kubelet runs with its old settings again, and journalctl -u {} may say more", self.service.unit)
    }

    pub fn undo(mut self) -> Result<bool> {
        if self.progress.step == Step::BackUp {
            self.progress.discard(self.state_dir())?;
        } else {
            self.go_back("--undo asked for it")?;
        }
        say("kubelet has its old settings.\n");
        Ok(true)
    }

    fn go_back(&mut self, why: &str) -> Result<()> {
        hold_back_signals(true);
        self.progress.going_back = Some(why.to_owned());
        // A full disk may be the very reason for going back.
        let _ = self.progress.save(self.state_dir());
        // Whatever could not be put back, a kubelet that tries to start is better than one that is stopped.
        let restored = self.restore();
        let started = self.service.start(self.plan().edits_unit_file()).map_err(anyhow::Error::msg);
        hold_back_signals(false);
        let backup_dir = self.plan().backup_dir.display();
        restored.and(started).map_err(|error| {
            anyhow!("{why}, and undoing the changes failed: {error:#}; run this again, or copy the files back from {backup_dir}")
        })?;
        let outcome = self.await_kubelet(None);
        self.progress.finish(self.state_dir())?;
        outcome.map_err(|error| {
            anyhow!("{why}; its old files are back, and still {error:#}; see journalctl -u {}", self.service.unit)
        })
    }

    fn restore(&self) -> Result<()> {
        let plan = self.plan();
        let differs = |edit: &&FileEdit| fs::read(&edit.path).ok() != fs::read(plan.backup_of(&edit.path)).ok();
        let edited: Vec<&FileEdit> = plan.edits.iter().filter(differs).collect();
        let removed = || plan.state_files.iter().filter(|file| checkpoints::is_static(file) != Some(true));
        if edited.is_empty() && removed().next().is_none() {
            return Ok(());
        }
        self.service.stop().map_err(anyhow::Error::msg)?;
        for FileEdit { path, new_text, .. } in edited {
            // Only the backed-up settings are known to fit the state files, but nobody's work is thrown away.
            if path.exists() && fs::read_to_string(path).ok() != *new_text {
                let kept = plan.backup_of(path).with_added_extension("changed");
                copy(path, &kept)?;
                say(&format!("Somebody has changed {}; that version is kept as {}\n", quoted(path), quoted(&kept)));
            }
            copy(&plan.backup_of(path), path)?;
        }
        removed().try_for_each(|file| copy(&plan.backup_of(file), file))
    }
}
