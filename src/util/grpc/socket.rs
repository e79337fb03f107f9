//! One socket that clients connect to. It is made again when its file has been deleted.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use super::{Service, connection};
use crate::util::clients::PAUSE_AFTER_ACCEPT_ERROR;
use crate::util::fault::Fault;

/// Clients keep their connections for good, so none is ended to make room for another.
const MAX_CLIENTS: usize = 64;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub async fn serve<S: Service>(path: PathBuf, service: S, trouble: Fault) {
    let mut clients = JoinSet::new();
    let mut checks = interval(CHECK_INTERVAL);
    loop {
        checks.tick().await;
        let (listener, inode) = match bind(&path).await {
            Ok(bound) => bound,
            Err(error) => {
                trouble.set(Some(format!("cannot serve {} at {}: {error}", S::NAME, path.display())));
                continue;
            }
        };
        trouble.set(None);
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((client, _)) if clients.len() < MAX_CLIENTS => {
                        clients.spawn(connection::serve(service.clone(), client));
                    }
                    Ok(_) => trouble.set(Some(format!(
                        "{} has {MAX_CLIENTS} connections, and turns more away; look for a client that leaks them",
                        path.display()
                    ))),
                    Err(_) => sleep(PAUSE_AFTER_ACCEPT_ERROR).await,
                },
                Some(_) = clients.join_next() => trouble.set(None),
                _ = checks.tick() => {
                    if !fs::metadata(&path).is_ok_and(|file| file.ino() == inode) {
                        break;
                    }
                }
            }
        }
    }
}

/// Replaces a dead socket or an empty directory, and nothing else. Returns the new one with the inode of its file.
async fn bind(path: &Path) -> io::Result<(UnixListener, u64)> {
    // A runtime makes such a directory for a client that mounts the socket before it exists.
    let _ = fs::remove_dir(path);
    if let Ok(file) = fs::symlink_metadata(path) {
        if !file.file_type().is_socket() {
            return Err(io::Error::other("it exists and is not a socket; remove it, or choose another path"));
        }
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) => return Err(error),
            Ok(_) => return Err(io::Error::other("another program listens there; choose another path")),
        }
    }
    if let Some(dir) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    }
    let listener = UnixListener::bind(path)?;
    // As with kubelet's, only root may connect.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok((listener, fs::metadata(path)?.ino()))
}
