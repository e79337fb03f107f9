//! A gRPC client on a Unix socket, written on bare HTTP/2 and so apart from corepin's.

use std::path::Path;
use std::time::Duration;

use bytes::Bytes;

/// A call that takes longer than this means that the server has hung.
const HUNG: Duration = Duration::from_secs(60);

/// A message with gRPC's prefix.
pub fn framed(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

/// One connection for each call, so that threads and restarts need no care. `method` is `SERVICE/METHOD`.
/// An error from the server reads `code NUMBER: MESSAGE`.
pub fn call(socket: &Path, method: &str, request: &[u8]) -> Result<Vec<u8>, String> {
    let exchange = async {
        let (client, connection) = h2::client::handshake(tokio::net::UnixStream::connect(socket).await?).await?;
        tokio::spawn(connection);
        let head = http::Request::post(format!("http://localhost/{method}"));
        let head = head.header("content-type", "application/grpc").header("te", "trailers").body(())?;
        let (response, mut body) = client.ready().await?.send_request(head, false)?;
        body.send_data(framed(request), true)?;
        let (head, mut body) = response.await?.into_parts();
        let mut bytes = Vec::new();
        let mut trailers = head.headers;
        if !trailers.contains_key("grpc-status") {
            while let Some(chunk) = body.data().await {
                let chunk = chunk?;
                body.flow_control().release_capacity(chunk.len())?;
                bytes.extend(chunk);
            }
            trailers = body.trailers().await?.unwrap_or_default();
        }
        let value = |name| trailers.get(name).map_or("".into(), |value| String::from_utf8_lossy(value.as_bytes()));
        if value("grpc-status") != "0" {
            anyhow::bail!("code {}: {}", value("grpc-status"), value("grpc-message").replace("%20", " "));
        }
        Ok(bytes[5..].to_vec())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let outcome = runtime.block_on(async { tokio::time::timeout(HUNG, exchange).await });
    outcome.unwrap_or_else(|_| panic!("the server hangs in {method}")).map_err(|error| error.to_string())
}
