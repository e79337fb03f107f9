//! The edge that speaks NRI. Protobuf types stop here.

mod convert;
mod devices;
pub mod frames;
mod notes;
mod peer;
mod reply;
mod service;
mod session;
include!(concat!(env!("OUT_DIR"), "/nri_wire.rs"));

use std::os::fd::{FromRawFd, RawFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, io};

pub use peer::Peer;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

use crate::engine::model::Change;
use crate::engine::{Event, Reply};

pub const HOW_TO_ENABLE: &str = "to enable NRI, set disable = false under [plugins.\"io.containerd.nri.v1.nri\"] in \
                                 containerd's configuration, or enable_nri = true under [crio.nri] in CRI-O's";
const CPUS_VARIABLE: &str = "COREPIN_CPUS";
const SHARED_CPUS_VARIABLE: &str = "COREPIN_SHARED_CPUS";
const NODES_VARIABLE: &str = "COREPIN_NUMA_NODES";
const FIRST_RETRY: Duration = Duration::from_millis(100);
/// Looking for an absent socket costs the runtime nothing.
const SLOWEST_DIAL: Duration = Duration::from_secs(1);
/// Each registration pauses the runtime, and can deadlock some versions.
const SLOWEST_REGISTRATION: Duration = Duration::from_secs(10);
/// A connection that lasted this long was not a failed attempt.
const HEALTHY_SESSION: Duration = Duration::from_secs(1);

pub enum Message {
    /// `config` is empty unless the runtime launched corepin.
    Configure {
        peer: Peer,
        config: Vec<u8>,
        answer: oneshot::Sender<Result<(), String>>,
    },
    Call(Box<Call>),
    /// The UpdateContainers call has returned.
    CallReturned {
        succeeded: bool,
    },
    /// There is no connection, and why.
    Down(String),
}

pub struct Call {
    pub method: &'static str,
    pub received: Instant,
    pub event: Event,
    pub answer: oneshot::Sender<Result<Reply, String>>,
}

pub struct Identity {
    pub name: String,
    pub index: String,
    /// It subscribes to no other event.
    pub only_creations: bool,
}

pub enum Endpoint {
    Socket(PathBuf),
    /// The runtime launched corepin as a pre-installed plugin, with one end of a socket pair.
    Inherited(std::os::unix::net::UnixStream),
}

impl Identity {
    /// The runtime names the plugins that it launches. With the last index, corepin sees what all others have set.
    pub fn from_environment() -> Self {
        let variable =
            |name, default: &str| env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or(default.into());
        Self {
            name: variable("NRI_PLUGIN_NAME", "corepin"),
            index: variable("NRI_PLUGIN_IDX", "99"),
            only_creations: false,
        }
    }
}

pub fn launched_by_runtime() -> bool {
    env::var_os("NRI_PLUGIN_SOCKET").is_some()
}

impl Endpoint {
    /// Call it once, before anything else is opened.
    pub fn new(socket: PathBuf) -> anyhow::Result<Self> {
        let Ok(number) = env::var("NRI_PLUGIN_SOCKET") else { return Ok(Self::Socket(socket)) };
        let is_socket = |fd: &RawFd| {
            let target = std::fs::read_link(format!("/proc/self/fd/{fd}"));
            *fd > 2 && target.is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
        };
        let Some(fd) = number.parse().ok().filter(is_socket) else {
            anyhow::bail!(
                "NRI_PLUGIN_SOCKET does not name an open socket; unset it unless the runtime launches corepin"
            );
        };
        // SAFETY: the descriptor is an open socket that was inherited, so nothing in this process owns it.
        #[allow(unsafe_code)]
        Ok(Self::Inherited(unsafe { std::os::unix::net::UnixStream::from_raw_fd(fd) }))
    }
}

/// Stays connected for as long as the daemon listens. An inherited socket serves only once.
pub async fn serve(
    endpoint: Endpoint,
    identity: Identity,
    daemon: mpsc::Sender<Message>,
    mut unsolicited: mpsc::Receiver<Vec<Change>>,
) {
    let path = match endpoint {
        Endpoint::Socket(path) => path,
        Endpoint::Inherited(socket) => {
            let why = match socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)) {
                Ok(socket) => session::run(socket, &identity, &daemon, &mut unsolicited).await,
                Err(error) => error.to_string(),
            };
            let _ = daemon.send(Message::Down(why)).await;
            return;
        }
    };
    let mut pause = FIRST_RETRY;
    loop {
        let (why, slowest) = match UnixStream::connect(&path).await {
            Ok(socket) => {
                let since = Instant::now();
                let why = session::run(socket, &identity, &daemon, &mut unsolicited).await;
                if since.elapsed() >= HEALTHY_SESSION {
                    pause = FIRST_RETRY;
                }
                (format!("{why}; reconnecting"), SLOWEST_REGISTRATION)
            }
            Err(error) => {
                let remedy = match error.kind() {
                    io::ErrorKind::PermissionDenied => "run corepin as root",
                    io::ErrorKind::ConnectionRefused => "check that the runtime is running",
                    _ => HOW_TO_ENABLE,
                };
                (format!("waiting for the NRI socket {}: {error}; {remedy}", path.display()), SLOWEST_DIAL)
            }
        };
        if daemon.send(Message::Down(why)).await.is_err() {
            return;
        }
        pause = pause.min(slowest);
        tokio::time::sleep(pause).await;
        pause *= 2;
    }
}
