//! kubelet's DRA API. A prepared claim has no CDI device: NRI pins the pod's containers as it does any other.

use bytes::Bytes;
use tonic::Status;

use super::{Driver, decode, encode, wire};
use crate::engine::model::ClaimName;
use crate::util::grpc;

#[derive(Clone)]
pub struct Plugin<D>(pub D);

#[derive(Clone, Copy)]
pub enum Method {
    Prepare,
    Unprepare,
}

impl<D: Driver> grpc::Service for Plugin<D> {
    const NAME: &str = "the DRA driver";
    /// A call has the claims of one pod.
    const MAX_REQUEST_BYTES: usize = 16 << 10;
    type Method = Method;

    fn method(path: &str) -> Result<Method, Status> {
        match path.strip_prefix("/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/") {
            Some("NodePrepareResources") => Ok(Method::Prepare),
            Some("NodeUnprepareResources") => Ok(Method::Unprepare),
            _ => Err(Status::unimplemented("corepin serves NodePrepareResources and NodeUnprepareResources here")),
        }
    }

    async fn answer(self, method: Method, request: Bytes) -> Result<Bytes, Status> {
        let wire::Claims { claims, .. } = decode(&request)?;
        match method {
            Method::Prepare => {
                let mut results = wire::PrepareResults::new();
                for wire::Claim { namespace, name, uid, .. } in claims {
                    let outcome = self.0.prepare(ClaimName { namespace, name, uid: uid.as_str().into() }).await;
                    results.claims.entry(uid).or_default().error = outcome.err().unwrap_or_default();
                }
                encode(&results)
            }
            Method::Unprepare => {
                let mut results = wire::UnprepareResults::new();
                for wire::Claim { uid, .. } in claims {
                    let outcome = self.0.unprepare(uid.as_str().into()).await;
                    results.claims.entry(uid).or_default().error = outcome.err().unwrap_or_default();
                }
                encode(&results)
            }
        }
    }
}
