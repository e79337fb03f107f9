//! The admin socket: a one-word request, and an answer that starts with a line `ok` or `no`.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;

use crate::util::clients::{Clients, PAUSE_AFTER_ACCEPT_ERROR};
use crate::util::query::{Asker, Question};

const SOCKET: &str = "admin.sock";
const WORDS: [(&str, Question); 6] = [
    ("status", Question::Status),
    ("unpin-all", Question::UnpinAll),
    ("ready", Question::Ready),
    ("fate", Question::Fate),
    ("downgrade", Question::Downgrade),
    ("uninstall", Question::Uninstall),
];

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("corepin is not running with the state directory {0}; start it, or pass --state-dir")]
    NotRunning(PathBuf),
    #[error("only root may use the admin socket in {0}; try again with sudo")]
    NotRoot(PathBuf),
    #[error("corepin does not answer on its admin socket in {0}: {1}")]
    Silent(PathBuf, io::Error),
    #[error("{0}")]
    Refused(String),
}

/// A socket's address holds only 107 bytes, so a deep directory is reached through its descriptor.
fn with_address<T>(dir: &Path, use_it: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(SOCKET);
    if path.as_os_str().len() < 100 {
        return use_it(&path);
    }
    let dir = File::open(dir)?;
    use_it(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd())))
}

/// For a directory on a full or read-only disk: an address that needs no file.
fn abstract_address(dir: &Path) -> io::Result<SocketAddr> {
    let dir = fs::metadata(dir)?;
    SocketAddr::from_abstract_name(format!("corepin/{}/{}", dir.dev(), dir.ino()))
}

/// No file permissions guard the abstract address, so each side checks the other.
fn is_trusted(peer: &impl AsFd) -> bool {
    getsockopt(peer, sockopt::PeerCredentials)
        .is_ok_and(|peer| [0, nix::unistd::geteuid().as_raw()].contains(&peer.uid()))
}

/// The caller must hold the state directory's lock.
pub fn listen(dir: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(dir.join(SOCKET));
    let listener = match with_address(dir, |address| UnixListener::bind(address)) {
        Ok(listener) => fs::set_permissions(dir.join(SOCKET), Permissions::from_mode(0o600)).map(|()| listener)?,
        Err(error) => abstract_address(dir).and_then(|address| UnixListener::bind_addr(&address)).map_err(|_| error)?,
    };
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn socket_exists(dir: &Path) -> bool {
    dir.join(SOCKET).exists()
}

fn connect(dir: &Path) -> io::Result<UnixStream> {
    let error = match with_address(dir, |address| UnixStream::connect(address)) {
        Ok(daemon) => return Ok(daemon),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
        Err(error) => error,
    };
    match abstract_address(dir).and_then(|address| UnixStream::connect_addr(&address)) {
        Ok(daemon) if is_trusted(&daemon) => Ok(daemon),
        _ => Err(error),
    }
}

/// Serves the latest of `listeners`. A new one comes when the socket's file had to be made again.
pub async fn serve(mut listeners: mpsc::Receiver<UnixListener>, daemon: Asker) {
    let mut clients = Clients::default();
    let mut listener = None;
    loop {
        tokio::select! {
            Some(new) = listeners.recv() => listener = tokio::net::UnixListener::from_std(new).ok(),
            accepted = accept(listener.as_ref()) => match accepted {
                Ok(client) => clients.add(answer(client, daemon.clone())).await,
                Err(_) => tokio::time::sleep(PAUSE_AFTER_ACCEPT_ERROR).await,
            },
        }
    }
}

async fn accept(listener: Option<&tokio::net::UnixListener>) -> io::Result<tokio::net::UnixStream> {
    let Some(listener) = listener else { return std::future::pending().await };
    let (client, _) = listener.accept().await?;
    Ok(client)
}

async fn answer(mut client: tokio::net::UnixStream, daemon: Asker) -> io::Result<()> {
    if !is_trusted(&client) {
        return Ok(());
    }
    let mut word = String::new();
    BufReader::new((&mut client).take(64)).read_line(&mut word).await?;
    let answer = match WORDS.iter().find(|(known, _)| *known == word.trim()) {
        Some((_, question)) => daemon.ask(*question).await,
        None => Err("the running corepin does not know this request; use the same release for both".into()),
    };
    client.write_all(if answer.is_ok() { b"ok\n" } else { b"no\n" }).await?;
    client.write_all(answer.unwrap_or_else(|why| why).as_bytes()).await
}

pub fn ask(dir: &Path, question: Question) -> Result<String, AdminError> {
    let exchange = || {
        let mut daemon = connect(dir)?;
        daemon.set_read_timeout(Some(Duration::from_secs(15)))?;
        let word = WORDS.iter().find(|(_, known)| *known == question).map_or("", |(word, _)| word);
        daemon.write_all(format!("{word}\n").as_bytes())?;
        let mut answer = String::new();
        daemon.read_to_string(&mut answer).map(|_| answer)
    };
    let answer = exchange().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => AdminError::NotRunning(dir.into()),
        io::ErrorKind::PermissionDenied => AdminError::NotRoot(dir.into()),
        _ => AdminError::Silent(dir.into(), error),
    })?;
    match answer.split_once('\n') {
        Some(("ok", body)) => Ok(body.to_owned()),
        Some((_, why)) => Err(AdminError::Refused(why.to_owned())),
        None => Err(AdminError::Silent(dir.into(), io::ErrorKind::UnexpectedEof.into())),
    }
}
