//! One client's connection.

use std::convert::Infallible;

use bytes::Bytes;
use futures::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tonic::body::Body;
use tonic::server::{Grpc, UnaryService};
use tonic::{Request, Response, Status};

use super::{Raw, Service, authority};

/// A client queues any further calls itself.
const MAX_CALLS: u32 = 32;
const PIPE_BYTES: usize = 16 << 10;

/// Returns when the client hangs up or breaks the protocol.
pub async fn serve(service: impl Service, client: UnixStream) {
    let (from_client, to_client) = client.into_split();
    let (requests, to_server) = tokio::io::duplex(PIPE_BYTES);
    let connection = http2::Builder::new(TokioExecutor::new()).max_concurrent_streams(MAX_CALLS).serve_connection(
        TokioIo::new(tokio::io::join(requests, to_client)),
        service_fn(move |request| route(service.clone(), request)),
    );
    tokio::select! {
        _ = connection => {}
        _ = authority::copy_without(from_client, to_server) => {}
    }
}

async fn route<S: Service>(service: S, request: hyper::Request<Incoming>) -> Result<hyper::Response<Body>, Infallible> {
    let method = match S::method(request.uri().path()) {
        Ok(method) => method,
        Err(status) => return Ok(status.into_http()),
    };
    let mut grpc = Grpc::new(Raw).max_decoding_message_size(S::MAX_REQUEST_BYTES);
    Ok(grpc.unary(Call { service, method }, request).await)
}

struct Call<S: Service> {
    service: S,
    method: S::Method,
}

impl<S: Service> UnaryService<Bytes> for Call<S> {
    type Response = Bytes;
    type Future = BoxFuture<'static, Result<Response<Bytes>, Status>>;

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        let answer = self.service.clone().answer(self.method, request.into_inner());
        Box::pin(async { answer.await.map(Response::new) })
    }
}
