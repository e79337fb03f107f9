//! One connection to the runtime, from registration until it breaks.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use futures::StreamExt as _;
use protobuf::Message as _;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, mpsc};
use ttrpc::asynchronous::transport::{Listener, Socket};
use ttrpc::asynchronous::{Client, Server};

use super::frames::{self, Connection, Demux, TTRPC_HEADER_BYTES};
use super::{Identity, Message, reply, service, wire};
use crate::engine::model::Change;
use crate::util::text;

const BUFFER_BYTES: usize = 64 << 10;

/// Returns why the connection ended.
pub async fn run(
    socket: UnixStream,
    identity: &Identity,
    daemon: &mpsc::Sender<Message>,
    unsolicited: &mut mpsc::Receiver<Vec<Change>>,
) -> String {
    let (plugin, served) = tokio::io::duplex(BUFFER_BYTES);
    let (runtime, called) = tokio::io::duplex(BUFFER_BYTES);
    let (broken, mut breaks) = mpsc::channel(1);
    // The server panics at shutdown if its listener has ended.
    let only_connection = futures::stream::once(async { Ok(served) }).chain(futures::stream::pending());
    let mut server = Server::new().add_listener(Listener::new(only_connection)).register_service(service::services(
        daemon.clone(),
        broken,
        identity.only_creations,
    ));
    // Configure can arrive before RegisterPlugin returns, so serve first.
    if let Err(error) = server.start().await {
        return error.to_string();
    }
    let client = Client::new(Socket::new(called));

    let (from_runtime, to_runtime) = socket.into_split();
    let to_runtime = Mutex::new(to_runtime);
    let ((plugin_out, plugin_in), (runtime_out, runtime_in)) = (tokio::io::split(plugin), tokio::io::split(runtime));
    let why = tokio::select! {
        biased;
        Some(why) = breaks.recv() => why,
        Err(error) = send(Connection::Plugin, plugin_out, &to_runtime) => error.to_string(),
        Err(error) = receive(from_runtime, plugin_in, runtime_in) => error.to_string(),
        Err(error) = send(Connection::Runtime, runtime_out, &to_runtime) => error.to_string(),
        why = call_runtime(&client, identity, daemon, unsolicited) => why,
    };
    drop((to_runtime, breaks));
    let _ = tokio::time::timeout(Duration::from_secs(1), server.shutdown()).await;
    why
}

async fn receive(
    mut socket: OwnedReadHalf,
    mut plugin: WriteHalf<DuplexStream>,
    mut runtime: WriteHalf<DuplexStream>,
) -> io::Result<Infallible> {
    let mut demux = Demux::default();
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let length = socket.read(&mut buffer).await?;
        if length == 0 {
            return Err(io::Error::other("the runtime closed the connection"));
        }
        let mut input = &buffer[..length];
        while let Some((connection, bytes)) = demux.next(&mut input).map_err(io::Error::other)? {
            if connection == Connection::Plugin { &mut plugin } else { &mut runtime }.write_all(bytes).await?;
        }
    }
}

async fn send(
    connection: Connection,
    mut messages: ReadHalf<DuplexStream>,
    socket: &Mutex<OwnedWriteHalf>,
) -> io::Result<Infallible> {
    loop {
        let mut header = [0; TTRPC_HEADER_BYTES];
        messages.read_exact(&mut header).await?;
        let mut bytes = frames::frames_before_body(connection, &header);
        let start = bytes.len();
        bytes.resize(start + frames::body_length(&header), 0);
        messages.read_exact(&mut bytes[start..]).await?;
        socket.lock().await.write_all(&bytes).await?;
    }
}

/// Registers, and then sends the updates that the daemon has for it. Neither has a time limit: a runtime that waits
/// for a slow stop delays both, and reconnecting would only start the wait again.
async fn call_runtime(
    client: &Client,
    identity: &Identity,
    daemon: &mpsc::Sender<Message>,
    unsolicited: &mut mpsc::Receiver<Vec<Change>>,
) -> String {
    let call = |method: &str, payload: protobuf::Result<Vec<u8>>| {
        let service = "nri.pkg.api.v1alpha1.Runtime".to_owned();
        client.request(ttrpc::Request {
            service,
            method: method.into(),
            payload: payload.unwrap_or_default(),
            ..Default::default()
        })
    };
    // What was meant for an earlier connection is out of date.
    while unsolicited.try_recv().is_ok() {}
    let (plugin_name, plugin_idx) = (identity.name.clone(), identity.index.clone());
    let registration = wire::RegisterPluginRequest { plugin_name, plugin_idx, ..Default::default() };
    if let Err(error) = call("RegisterPlugin", registration.write_to_bytes()).await {
        return format!("the registration failed: {}", text::bounded(&error.to_string(), 500));
    }
    while let Some(changes) = unsolicited.recv().await {
        let succeeded = call("UpdateContainers", reply::updates(&changes, None)).await.is_ok();
        let _ = daemon.send(Message::CallReturned { succeeded }).await;
    }
    "corepin is stopping".into()
}
