//! The locks that keep a second corepin from registering.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

/// A lock belongs to an inode, so it guards nothing once its path has been deleted. `take` then locks anew.
pub struct Lock {
    path: PathBuf,
    open: fn(&Path) -> io::Result<File>,
    held: Option<File>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    AlreadyHeld,
    Taken,
    HeldByAnother,
    /// The path cannot be made or locked. corepin works without this lock.
    Unavailable,
}

impl Lock {
    /// Locks the directory itself, which works on a full or read-only disk too. Makes it if it is missing.
    pub fn on_state_dir(dir: &Path) -> Self {
        let open = |dir: &Path| {
            super::create_dir(dir);
            File::open(dir)
        };
        Self { path: dir.to_owned(), open, held: None }
    }

    /// Locks a file beside the runtime's NRI socket, which holds while the state directory is gone.
    pub fn beside_socket(socket: &Path) -> Self {
        Self::on_file(socket.with_added_extension("corepin-lock"))
    }

    /// Makes the file if it is missing.
    pub fn on_file(path: PathBuf) -> Self {
        let open = |file: &Path| {
            let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
            File::options().append(true).create(true).mode(0o600).custom_flags(flags.bits()).open(file)
        };
        Self { path, open, held: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Does not wait for another holder.
    pub fn take(&mut self) -> Outcome {
        if self.is_held() {
            return Outcome::AlreadyHeld;
        }
        let Ok(file) = (self.open)(&self.path) else { return Outcome::Unavailable };
        match file.try_lock() {
            Ok(()) => {
                self.held = Some(file);
                Outcome::Taken
            }
            Err(TryLockError::WouldBlock) => Outcome::HeldByAnother,
            Err(TryLockError::Error(_)) => Outcome::Unavailable,
        }
    }

    /// Whether the path still leads to the inode that was locked.
    fn is_held(&self) -> bool {
        let Some(file) = &self.held else { return false };
        match (file.metadata(), fs::metadata(&self.path)) {
            (Ok(locked), Ok(present)) => locked.dev() == present.dev() && locked.ino() == present.ino(),
            _ => false,
        }
    }
}
