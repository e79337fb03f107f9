//! Tells when the configuration file is worth reading again, and when it is being written.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify};
use tokio::net::unix::pipe::Receiver;
use tokio::time::Instant;

/// An editor's save is several events.
const QUIET: Duration = Duration::from_millis(100);

pub struct Watch {
    path: PathBuf,
    /// Without it, only the daemon's own polling finds changes.
    inotify: Option<(Inotify, Receiver)>,
    /// The file's name and that of its link target.
    names: BTreeSet<OsString>,
    writing: bool,
    quiet_at: Option<Instant>,
}

impl Watch {
    pub fn new(path: &Path) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        // A second descriptor for the same queue, only to wait until it is readable.
        let readiness = |inotify: &Inotify| Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?);
        let inotify = inotify.and_then(|inotify| readiness(&inotify).ok().map(|ready| (inotify, ready)));
        let mut watch = Self { path: path.to_owned(), inotify, names: BTreeSet::new(), writing: false, quiet_at: None };
        watch.aim();
        watch
    }

    /// Watches directories, because both editors and ConfigMaps replace the file.
    fn aim(&mut self) {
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
        self.writing || self.quiet_at.is_some()
    }

    fn drain(&mut self) {
        let Some((inotify, ready)) = &self.inotify else { return };
        // Readiness is cleared only by a read that would block.
        let _ = ready.try_io(|| Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
        while let Ok(events) = inotify.read_events() {
            for event in events {
                let is_ours = event.name.as_ref().is_some_and(|name| self.names.contains(name));
                if is_ours {
                    self.writing = event.mask.contains(Flags::IN_MODIFY);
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
                    self.aim();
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
