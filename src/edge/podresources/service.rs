//! The gRPC server for one client's connection.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::body::Body;
use tonic::server::{Grpc, UnaryService};
use tonic::{Request, Response, Status};

use super::answers::{self, Method};
use super::authority;
use super::codec::Raw;
use super::kubelet::Kubelet;
use crate::engine::outputs::podresources::CpuIds;

/// The largest request holds a pod's name and namespace.
const MAX_REQUEST_BYTES: usize = 4 << 10;
/// For each connection. A client queues any further calls itself.
const MAX_CALLS: u32 = 32;
/// How long a call waits for a corepin that has just started to learn the grants.
const WAIT_FOR_GRANTS: Duration = Duration::from_secs(3);
const PIPE_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Service {
    kubelet: Arc<Kubelet>,
    cpu_ids: watch::Receiver<Option<Arc<CpuIds>>>,
}

impl Service {
    pub fn new(kubelet: Arc<Kubelet>, cpu_ids: watch::Receiver<Option<Arc<CpuIds>>>) -> Self {
        Self { kubelet, cpu_ids }
    }

    /// Returns when the client hangs up or breaks the protocol.
    pub async fn serve(self, client: UnixStream) {
        let (from_client, to_client) = client.into_split();
        let (requests, to_server) = tokio::io::duplex(PIPE_BYTES);
        let connection = http2::Builder::new(TokioExecutor::new()).max_concurrent_streams(MAX_CALLS).serve_connection(
            TokioIo::new(tokio::io::join(requests, to_client)),
            service_fn(|request| self.clone().route(request)),
        );
        tokio::select! {
            _ = connection => {}
            _ = authority::copy_without(from_client, to_server) => {}
        }
    }

    async fn route(self, request: hyper::Request<Incoming>) -> Result<hyper::Response<Body>, Infallible> {
        let Some(method) = Method::from_path(request.uri().path()) else {
            return Ok(Status::unimplemented("corepin serves List, Get and GetAllocatableResources").into_http());
        };
        let mut grpc = Grpc::new(Raw).max_decoding_message_size(MAX_REQUEST_BYTES);
        Ok(grpc.unary(Call { service: self, method }, request).await)
    }

    async fn answer(mut self, method: Method, request: Bytes) -> Result<Response<Bytes>, Status> {
        // Some clients ask for the allocatable CPUs only once, so an error is better than an answer without CPUs.
        let _ = timeout(WAIT_FOR_GRANTS, self.cpu_ids.wait_for(Option::is_some)).await;
        let answer = self.kubelet.call(method, request).await?;
        let Some(cpu_ids) = self.cpu_ids.borrow().clone() else {
            return Err(Status::unavailable("corepin has not heard from the container runtime; see corepin status"));
        };
        let filled = answers::fill_in(method, answer, &cpu_ids)
            .map_err(|error| Status::internal(format!("corepin cannot read kubelet's answer: {error}")))?;
        Ok(Response::new(filled))
    }
}

struct Call {
    service: Service,
    method: Method,
}

impl UnaryService<Bytes> for Call {
    type Response = Bytes;
    type Future = BoxFuture<'static, Result<Response<Bytes>, Status>>;

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        Box::pin(self.service.clone().answer(self.method, request.into_inner()))
    }
}
