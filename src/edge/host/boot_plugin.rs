//! The *boot plugin*: a copy of this binary in the directory from which the runtime starts plugins by itself.
//!
//! That directory is reached through the root of the host's first process. A `hostPath` volume would keep corepin's
//! pod from starting on every node where the directory is missing and cannot be made.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use serde::{Deserialize, Serialize};

use crate::util::files;
use crate::util::worker::Job;

/// The runtime calls the plugin by its file's name, less the number. With the lowest it is asked before all others.
pub const NAME: &str = "corepin-boot";
const PROGRAM: &str = "00-corepin-boot";
/// The runtime passes a plugin no arguments, and skips files that are not executable.
const NOTE: &str = "00-corepin-boot.json";
/// The runtime makes its socket just after it has started its plugins.
const TIME_TO_START_PLUGINS: Duration = Duration::from_secs(60);

/// What the boot plugin has to know. A later release may add keys, and must keep these.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    pub state_dir: PathBuf,
    pub wait_seconds: f64,
    /// How many levels of the directory corepin has made, and so removes again.
    pub made_dirs: usize,
}

pub struct PluginDir {
    path: PathBuf,
    /// As the host names it.
    shown: PathBuf,
    /// `path` leads through this descriptor.
    _host_root: Option<File>,
}

impl PluginDir {
    /// Call it before capabilities are dropped: it takes `CAP_SYS_PTRACE`.
    pub fn on_host(dir: &Path, proc_root: &Path) -> Result<Self> {
        let root = proc_root.join("1/root");
        let host_root = File::open(&root).with_context(|| format!("cannot open {}", root.display()))?;
        let relative = dir.strip_prefix("/").unwrap_or(dir);
        let path = Path::new("/proc/self/fd").join(host_root.as_raw_fd().to_string()).join(relative);
        Ok(Self { path, shown: dir.to_owned(), _host_root: Some(host_root) })
    }

    /// For the boot plugin itself. It also leaves a sign that it has been started.
    pub fn of_this_process() -> Result<(Self, Note)> {
        let path = std::env::current_exe()?.parent().context("this program is in no directory")?.to_owned();
        let dir = Self { shown: path.clone(), path, _host_root: None };
        let note = dir.note().with_context(|| format!("cannot read {NOTE}"))?;
        let _ = File::open(dir.path.join(NOTE)).and_then(|file| file.set_modified(SystemTime::now()));
        Ok((dir, note))
    }

    fn note(&self) -> Option<Note> {
        serde_json::from_slice(&files::read(&self.path.join(NOTE), 64 << 10).ok()?).ok()
    }

    /// Removes the boot plugin that belongs to this state directory, if there is one.
    pub fn remove(&self, state_dir: &Path) -> Result<()> {
        let Some(note) = self.note().filter(|note| note.state_dir == state_dir) else { return Ok(()) };
        for file in [self.path.join(PROGRAM), self.path.join(PROGRAM).with_extension("tmp"), self.path.join(NOTE)] {
            if file.exists() {
                fs::remove_file(&file)
                    .with_context(|| format!("cannot delete {PROGRAM} in {}", self.shown.display()))?;
            }
        }
        // One that others have put files in stays.
        let _ = self.path.ancestors().take(note.made_dirs).try_for_each(fs::remove_dir);
        Ok(())
    }

    fn install(&self, note: &Note) -> Result<()> {
        let missing = self.path.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(&self.path)?;
        let before = self.note();
        let note = Note { made_dirs: before.as_ref().map_or(missing, |before| before.made_dirs), ..note.clone() };
        if before.as_ref() != Some(&note) {
            files::replace(&self.path.join(NOTE), &serde_json::to_vec(&note)?)?;
        }
        ensure!(!statvfs(&self.path)?.flags().contains(FsFlags::ST_NOEXEC), "it is mounted noexec");

        let (own, program) = (Path::new("/proc/self/exe"), self.path.join(PROGRAM));
        if !have_same_contents(own, &program).unwrap_or(false) {
            // It becomes executable last: one with a name that the runtime cannot parse would keep that from starting.
            let temporary = program.with_extension("tmp");
            let mut copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
            io::copy(&mut File::open(own)?, &mut copy)?;
            copy.sync_all()?;
            drop(copy);
            fs::rename(&temporary, &program)?;
        }
        fs::set_permissions(&program, Permissions::from_mode(0o700))?;
        Ok(File::open(&program)?.sync_all()?)
    }

    /// Whether the runtime has started since the boot plugin was put there, without starting that.
    fn was_passed_over(&self, nri_socket: &Path) -> bool {
        let modified = |path: &Path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
        let times = modified(&self.path.join(NOTE)).zip(modified(nri_socket));
        times.is_some_and(|(last_run, runtime_started)| last_run + TIME_TO_START_PLUGINS < runtime_started)
    }
}

fn have_same_contents(one: &Path, other: &Path) -> io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(File::open(one)?), BufReader::new(File::open(other)?));
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left.is_empty() && right.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}

/// Its value says whether the boot plugin should be there.
pub struct Installer {
    pub dir: PluginDir,
    pub note: Note,
    pub nri_socket: PathBuf,
    pub is_wanted: bool,
}

impl Job<bool> for Installer {
    fn run(&mut self, is_wanted: &bool) -> Result<()> {
        self.is_wanted = *is_wanted;
        if !is_wanted {
            return self.dir.remove(&self.note.state_dir);
        }
        let shown = self.dir.shown.display();
        if !self.dir.was_passed_over(&self.nri_socket) || !self.dir.path.join(PROGRAM).exists() {
            self.dir.install(&self.note).with_context(|| format!("cannot put the boot plugin into {shown}"))?;
        }
        ensure!(
            !self.dir.was_passed_over(&self.nri_socket),
            "the runtime has started without the boot plugin in {shown}; set --nri-plugin-dir (Helm: \
             paths.nriPluginDir) to its plugin_path"
        );
        Ok(())
    }

    /// It removes itself when it has given up waiting.
    fn needs_rerun(&self) -> bool {
        self.is_wanted && !self.dir.path.join(PROGRAM).exists()
    }
}
