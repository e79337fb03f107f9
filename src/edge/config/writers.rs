//! Asks the kernel whether a file is open for writing.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::libc::{self, c_int};

/// The libc crate lacks it for glibc.
const F_SETSIG: c_int = 10;

/// The kernel grants a read lease only on a file that nobody has open for writing.
/// `None` where there are no leases: on another user's file, and on some network file systems.
pub fn is_open_for_writing(path: &Path) -> Option<bool> {
    let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Ok(file) => file,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Some(false),
        Err(_) => return None,
    };
    // A writer that opens the file during the lease raises SIGIO, which would kill corepin. SIGURG is ignored.
    fcntl(&file, F_SETSIG, libc::SIGURG).ok()?;
    // The lease ends when `file` is closed, on return.
    match fcntl(&file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(_) => Some(false),
        Err(Errno::EAGAIN) => Some(true),
        Err(_) => None,
    }
}

#[allow(unsafe_code)]
fn fcntl(file: &File, command: c_int, argument: c_int) -> nix::Result<c_int> {
    // SAFETY: the descriptor is open, and both commands above take an integer and no pointer.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })
}
