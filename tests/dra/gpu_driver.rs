//! A made-up DRA driver for kubelet. It gives every claim the node's one GPU, whose CDI file the test writes.

use bytes::Bytes;
use corepin::internals::grpc;
use prost::Message;
use tonic::Status;

use crate::support::dra::{Claims, Device, PluginInfo, Prepared, Results};

pub const DRIVER: &str = "gpu.example.com";

#[derive(Clone)]
struct GpuDriver;

impl grpc::Service for GpuDriver {
    const NAME: &str = DRIVER;
    const MAX_REQUEST_BYTES: usize = 4 << 10;
    type Method = &'static str;

    fn method(path: &str) -> Result<&'static str, Status> {
        let methods = ["GetInfo", "NotifyRegistrationStatus", "NodePrepareResources", "NodeUnprepareResources"];
        methods.into_iter().find(|method| path.ends_with(method)).ok_or_else(|| Status::unimplemented(path))
    }

    async fn answer(self, method: &'static str, request: Bytes) -> Result<Bytes, Status> {
        let for_each_claim = |result: Prepared| {
            let claims = Claims::decode(&*request).unwrap().claims;
            Results { claims: claims.into_iter().map(|claim| (claim.uid, result.clone())).collect() }.encode_to_vec()
        };
        let gpu = Device { pool: "numa".into(), name: "gpu".into(), cdi_ids: vec!["example.com/gpu=0".into()] };
        let versions = vec!["v1.DRAPlugin".into()];
        let response = match method {
            // Without an endpoint kubelet calls this same socket.
            "GetInfo" => {
                PluginInfo { kind: "DRAPlugin".into(), name: DRIVER.into(), endpoint: String::new(), versions }
                    .encode_to_vec()
            }
            "NodePrepareResources" => for_each_claim(Prepared { devices: vec![gpu], error: String::new() }),
            "NodeUnprepareResources" => for_each_claim(Prepared::default()),
            _ => Vec::new(),
        };
        Ok(response.into())
    }
}

pub fn run() {
    let socket = format!("/var/lib/kubelet/plugins_registry/{DRIVER}-reg.sock");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(grpc::serve(socket.into(), GpuDriver, Default::default()));
}
