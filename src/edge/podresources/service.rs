//! The answer to one call.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::Status;

use super::answers::{self, Method};
use super::kubelet::Kubelet;
use crate::engine::outputs::podresources::CpuIds;
use crate::util::grpc;

/// How long a call waits for a corepin that has just started to learn the grants.
const WAIT_FOR_GRANTS: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Service {
    pub kubelet: Arc<Kubelet>,
    pub cpu_ids: watch::Receiver<Option<Arc<CpuIds>>>,
}

impl grpc::Service for Service {
    const NAME: &str = "podresources";
    /// The largest request holds a pod's name and namespace.
    const MAX_REQUEST_BYTES: usize = 4 << 10;
    type Method = Method;

    fn method(path: &str) -> Result<Method, Status> {
        Method::from_path(path)
            .ok_or_else(|| Status::unimplemented("corepin serves List, Get and GetAllocatableResources"))
    }

    async fn answer(mut self, method: Method, request: Bytes) -> Result<Bytes, Status> {
        // Some clients ask for the allocatable CPUs only once, so an error is better than an answer without CPUs.
        let _ = timeout(WAIT_FOR_GRANTS, self.cpu_ids.wait_for(Option::is_some)).await;
        let answer = self.kubelet.call(method, request).await?;
        let Some(cpu_ids) = self.cpu_ids.borrow().clone() else {
            return Err(Status::unavailable("corepin has not heard from the container runtime; see corepin status"));
        };
        answers::fill_in(method, answer, &cpu_ids)
            .map_err(|error| Status::internal(format!("corepin cannot read kubelet's answer: {error}")))
    }
}
