//! Takes the header `:authority` out of a client's requests.
//!
//! A gRPC client that dials a socket by its bare path, as kubelet's own client library does, sends that path as the
//! authority. kubelet does not mind, but h2 resets such a request and has no setting against that. Headers are
//! compressed over the whole connection, so each frame has to be decoded and encoded again, which h2's codec does.

use std::future::poll_fn;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use futures::StreamExt;
use h2::Codec;
use h2::frame::{Data, Frame, Headers};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// What an HTTP/2 client sends before its first frame.
const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const MAX_HEADER_BYTES: usize = 16 << 10;

/// Copies what the client sends to the server, until either hangs up.
pub async fn copy_without(mut client: impl AsyncRead + Unpin, mut server: impl AsyncWrite + Unpin) -> Result<()> {
    let mut preface = [0; PREFACE.len()];
    client.read_exact(&mut preface).await?;
    ensure!(preface == *PREFACE, "the client does not speak HTTP/2");
    server.write_all(PREFACE).await?;

    let mut decoder: Codec<_, Bytes> = Codec::new(io::join(client, io::sink()));
    decoder.set_max_recv_header_list_size(MAX_HEADER_BYTES);
    let mut encoder: Codec<_, Bytes> = Codec::new(io::join(io::empty(), server));
    while let Some(frame) = decoder.next().await {
        let Some(frame) = rebuild(frame.map_err(h2::Error::from)?)? else { continue };
        poll_fn(|context| encoder.poll_ready(context)).await?;
        encoder.buffer(frame)?;
        poll_fn(|context| encoder.flush(context)).await?;
    }
    Ok(())
}

/// The encoder writes neither padding nor priorities, so frames that may be flagged as having them are made anew.
fn rebuild(frame: Frame) -> Result<Option<Frame>> {
    Ok(Some(match frame {
        Frame::Headers(headers) => {
            ensure!(!headers.is_over_size(), "the client's headers are too large");
            let (stream, is_last) = (headers.stream_id(), headers.is_end_stream());
            let (mut pseudo, fields) = headers.into_parts();
            pseudo.authority = None;
            let mut headers = Headers::new(stream, pseudo, fields);
            if is_last {
                headers.set_end_stream();
            }
            headers.into()
        }
        Frame::Data(data) => {
            let (stream, is_last) = (data.stream_id(), data.is_end_stream());
            let mut data = Data::new(stream, data.into_payload());
            data.set_end_stream(is_last);
            data.into()
        }
        Frame::Priority(_) => return Ok(None),
        Frame::PushPromise(_) => bail!("only a server may push"),
        Frame::Settings(_) | Frame::Ping(_) | Frame::GoAway(_) | Frame::WindowUpdate(_) | Frame::Reset(_) => frame,
    }))
}
