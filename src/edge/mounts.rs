//! The edge that keeps the files which are mounted into containers.
//!
//! They lie beside the NRI socket, not in the state directory. That is a tmpfs, so no disk is involved, and it lasts
//! exactly as long as containers can. A mount stays on its inode: once deleted, a directory is lost to its container.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::engine::model::{ContainerId, Trouble, TroubleKind};
use crate::engine::outputs::mounts::{Contents, CpuLists, Source};
use crate::util::files;
use crate::util::worker::{Job, Worker};

/// The most that a reply waits for files, a quarter of the runtime's deadline. On a tmpfs they take microseconds.
const MAX_REPLY_WAIT: Duration = Duration::from_millis(500);
/// In the order in which they are written: who sees `exclusive` change finds the others changed already.
const LISTS: [&str; 3] = ["numa-nodes", "shared", "exclusive"];
/// The list of every second CPU of 8192 is shorter.
const MAX_FILE_BYTES: usize = 32 << 10;
/// Every container may read files with this SELinux label, as kubelet gives it to its own sockets.
const SELINUX_LABEL: &str = "system_u:object_r:container_file_t:s0";

/// The directory that holds all sources.
pub fn root(nri_socket: &Path) -> io::Result<PathBuf> {
    Ok(std::path::absolute(nri_socket)?.with_file_name("corepin-mounts"))
}

/// How the last attempt at each source went.
#[derive(Clone, Default)]
struct Outcomes(Arc<Mutex<BTreeMap<Source, Result<(), String>>>>);

impl Outcomes {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Source, Result<(), String>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The daemon's handle on the files. Its thread starts when there is something to write or to remove.
pub struct MountedFiles {
    root: PathBuf,
    worker: Option<Worker<Contents>>,
    posted: Option<Contents>,
    outcomes: Outcomes,
    /// The thread has not finished since a wait for it ran out.
    is_stalled: bool,
}

impl MountedFiles {
    pub fn new(root: PathBuf) -> Self {
        // If no earlier process left files, empty contents need no write and no thread.
        let posted = (!root.join(Source::CPU_FILES).exists()).then(Contents::default);
        Self { root, worker: None, posted, outcomes: Outcomes::default(), is_stalled: false }
    }

    /// Returns at once.
    pub fn post(&mut self, contents: Contents) {
        self.is_stalled = self.is_stalled && self.is_busy();
        if self.posted.as_ref() == Some(&contents) {
            return;
        }
        if self.worker.is_none() {
            let writer = Writer { root: self.root.clone(), outcomes: self.outcomes.clone(), written: None };
            self.worker = Worker::spawn("mounts", writer).ok();
        }
        if let Some(worker) = &self.worker {
            worker.post(contents.clone());
            self.posted = Some(contents);
        }
    }

    /// Waits briefly for what was posted. A file system that hangs is waited for only once.
    pub fn wait(&mut self) {
        if !self.is_stalled {
            self.finish(MAX_REPLY_WAIT);
            self.is_stalled = self.is_busy();
        }
    }

    pub fn finish(&self, timeout: Duration) {
        if let Some(worker) = &self.worker {
            worker.drain(timeout);
        }
    }

    fn is_busy(&self) -> bool {
        self.worker.as_ref().is_some_and(Worker::is_busy)
    }

    /// The error says why the source cannot be mounted.
    pub fn check(&self, source: &Source) -> Result<(), String> {
        let outcome = self.outcomes.lock().get(source).cloned();
        outcome.unwrap_or_else(|| Err(self.too_slow()))
    }

    fn too_slow(&self) -> String {
        format!("writing in {} takes too long; it should be on a tmpfs", self.root.display())
    }

    /// The first failure of each kind.
    pub fn troubles(&self) -> Vec<Trouble> {
        let mut troubles = Vec::new();
        if self.is_stalled && self.is_busy() {
            troubles.push(Trouble::new(TroubleKind::CpuFilesUnavailable, self.too_slow()));
        }
        for (source, outcome) in self.outcomes.lock().iter() {
            if let Err(why) = outcome {
                troubles.push(Trouble::new(source.trouble_kind(), why));
            }
        }
        troubles.dedup_by_key(|trouble| trouble.kind);
        troubles
    }
}

struct Writer {
    root: PathBuf,
    outcomes: Outcomes,
    /// What the last run wrote, if all went well. The next one then writes only what differs.
    written: Option<Contents>,
}

impl Job<Contents> for Writer {
    fn run(&mut self, contents: &Contents) -> anyhow::Result<()> {
        // This labels what the thread creates from now on. It fails where there is no SELinux, and no need.
        let _ = fs::write("/proc/thread-self/attr/fscreate", SELINUX_LABEL);
        // The same contents come again only when a file has been lost.
        let before = self.written.take().filter(|before| before != contents);
        let mut outcomes = if before.is_some() { self.outcomes.lock().clone() } else { BTreeMap::new() };
        outcomes.retain(|source, _| matches!(source, Source::CpuFiles(id) if contents.cpu_files.contains_key(id)));
        // Removals come first, as they make room.
        for (source, error) in self.remove_others(contents, before.as_ref()) {
            outcomes.insert(source, Err(format!("cannot clear up {}: {error}", self.root.display())));
        }
        let mut written = Vec::new();
        for (id, lists) in &contents.cpu_files {
            if before.as_ref().and_then(|before| before.cpu_files.get(id)) != Some(lists) {
                let source = Source::CpuFiles(id.clone());
                written.push((self.write_lists(&source, lists), source));
            }
        }
        if contents.pod_resources {
            written.push((self.make_dir(&Source::PodResources).map(drop), Source::PodResources));
        }
        if let Some(has_cpu_manager) = contents.has_cpu_manager {
            written.push((self.write_state(has_cpu_manager), Source::CpuManagerState));
        }
        for (outcome, source) in written {
            let explained = outcome.map_err(|error| format!("cannot write in {}: {error}", self.root.display()));
            outcomes.insert(source, explained);
        }
        let first_error = outcomes.values().find_map(|outcome| outcome.clone().err());
        *self.outcomes.lock() = outcomes;
        self.written = first_error.is_none().then(|| contents.clone());
        first_error.map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))
    }

    fn needs_rerun(&self) -> bool {
        let Some(written) = &self.written else { return false };
        let lacks_a_list = |id: &ContainerId| {
            let dir = self.root.join(Source::CpuFiles(id.clone()).path());
            LISTS.iter().any(|name| !dir.join(name).exists())
        };
        let lacks_state = written.has_cpu_manager.is_some() && !self.root.join(Source::CpuManagerState.path()).exists();
        lacks_state || written.cpu_files.keys().any(lacks_a_list)
    }
}

impl Writer {
    /// Removes the directories of containers that are gone. Returns those that would not go.
    fn remove_others(&self, contents: &Contents, before: Option<&Contents>) -> Vec<(Source, io::Error)> {
        let dir = self.root.join(Source::CPU_FILES);
        let present: Vec<ContainerId> = match before {
            Some(before) => before.cpu_files.keys().cloned().collect(),
            None => {
                let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
                entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
            }
        };
        let mut failures = Vec::new();
        for id in present.into_iter().filter(|id| !contents.cpu_files.contains_key(id)) {
            match fs::remove_dir_all(dir.join(&*id)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => failures.push((Source::CpuFiles(id), error)),
                _ => {}
            }
        }
        failures
    }

    /// Only root can reach a source on the host. In its container, any user can read it.
    fn make_dir(&self, source: &Source) -> io::Result<PathBuf> {
        let dir = self.root.join(source.path());
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        if fs::metadata(&dir)?.permissions().mode() & 0o777 != 0o755 {
            fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
        }
        Ok(dir)
    }

    fn write_lists(&self, source: &Source, lists: &CpuLists) -> io::Result<()> {
        let dir = self.make_dir(source)?;
        let lists = [lists.numa_nodes.to_string(), lists.shared.to_string(), lists.exclusive.to_string()];
        for (name, list) in LISTS.into_iter().zip(lists) {
            let (file, text) = (dir.join(name), format!("{list}\n"));
            if !holds(&file, &text) {
                self.replace(&file, &text)?;
            }
        }
        Ok(())
    }

    fn write_state(&self, has_cpu_manager: bool) -> io::Result<()> {
        // The file itself is mounted, so it has to be changed in place. Both texts have one length for that.
        let text = if has_cpu_manager { "{\"policyName\":\"static\"}\n" } else { "{\"policyName\":\"none\"  }\n" };
        let file = self.root.join(Source::CpuManagerState.path());
        if !file.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.root)?;
            self.replace(&file, text)?;
        } else if !holds(&file, text) {
            File::options().write(true).open(&file)?.write_all(text.as_bytes())?;
        }
        Ok(())
    }

    /// A reader sees the old text or the new. The unfinished file is outside every mounted directory.
    fn replace(&self, file: &Path, text: &str) -> io::Result<()> {
        let unfinished = self.root.join("unfinished");
        fs::write(&unfinished, text)?;
        fs::set_permissions(&unfinished, Permissions::from_mode(0o644))?;
        fs::rename(&unfinished, file)
    }
}

fn holds(file: &Path, text: &str) -> bool {
    files::read(file, MAX_FILE_BYTES).is_ok_and(|bytes| bytes == text.as_bytes())
}
