//! Tells when the configuration file is worth reading again, and when it is being written.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify};
use tokio::net::unix::pipe::Receiver;
use tokio::time::Instant;

use super::writers::is_open_for_writing;

/// An editor's save is several events.
const QUIET: Duration = Duration::from_millis(100);
/// Where the kernel cannot tell whether the file is still open, a writer counts as gone after this long.
const WRITER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Watch {
    path: PathBuf,
    /// Without it, only the daemon's own polling finds changes.
    inotify: Option<(Inotify, Receiver)>,
    /// The file's name and that of its link target.
    names: BTreeSet<OsString>,
    /// When the file was last modified, if no close has followed.
    unclosed_write: Option<Instant>,
    quiet_at: Option<Instant>,
}

impl Watch {
    pub fn new(path: &Path) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        // A second descriptor for the same queue, only to wait until it is readable.
        let readiness = |inotify: &Inotify| Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?);
        let inotify = inotify.and_then(|inotify| readiness(&inotify).ok().map(|ready| (inotify, ready)));
        let mut watch =
            Self { path: path.to_owned(), inotify, names: BTreeSet::new(), unclosed_write: None, quiet_at: None };
        watch.add_watches();
        watch
    }

    /// Watches directories, because both editors and ConfigMaps replace the file.
    fn add_watches(&mut self) {
        let events =
            Flags::IN_MODIFY | Flags::IN_CLOSE_WRITE | Flags::IN_MOVED_TO | Flags::IN_CREATE | Flags::IN_DELETE;
        let paths = [std::path::absolute(&self.path), self.path.canonicalize()];
        self.names.clear();
        for path in paths.iter().flatten() {
            self.names.extend(path.file_name().map(OsString::from));
            if let Some(((inotify, _), dir)) = self.inotify.as_ref().zip(path.parent()) {
                let _ = inotify.add_watch(dir, events);
            }
        }
    }

    /// Whether a writer has changed the file and not closed it, or has only just finished.
    pub fn is_unsettled(&mut self) -> bool {
        self.drain();
        // No close need ever follow: truncate(2) opens nothing, and the file may have been replaced since.
        if let Some(modified) = self.unclosed_write {
            let is_open = is_open_for_writing(&self.path).unwrap_or(modified.elapsed() < WRITER_TIMEOUT);
            if !is_open {
                self.unclosed_write = None;
                // The writer may have finished just now, after the caller read the file.
                self.drain();
            }
        }
        self.unclosed_write.is_some() || self.quiet_at.is_some()
    }

    fn drain(&mut self) {
        let Some((inotify, ready)) = &self.inotify else { return };
        // Readiness is cleared only by a read that would block.
        let _ = ready.try_io(|| Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
        while let Ok(events) = inotify.read_events() {
            for event in events {
                let is_ours = event.name.as_ref().is_some_and(|name| self.names.contains(name));
                if is_ours {
                    self.unclosed_write = event.mask.contains(Flags::IN_MODIFY).then(Instant::now);
                }
                if is_ours || event.name.is_some_and(|name| name == "..data") {
                    self.quiet_at = Some(Instant::now() + QUIET);
                }
            }
        }
    }

    /// Resolves when the file has changed and come to rest. Safe to cancel.
    pub async fn changed(&mut self) {
        loop {
            let Some((_, ready)) = &self.inotify else { return std::future::pending().await };
            tokio::select! {
                Ok(()) = ready.readable() => {}
                () = tokio::time::sleep_until(self.quiet_at.unwrap_or_else(Instant::now)), if self.quiet_at.is_some() => {
                    self.quiet_at = None;
                    self.add_watches();
                    if !self.is_unsettled() {
                        return;
                    }
                }
                else => return std::future::pending().await,
            }
            self.drain();
        }
    }
}
