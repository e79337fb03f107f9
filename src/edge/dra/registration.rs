//! kubelet's plugin registration API.

use bytes::Bytes;
use tonic::Status;

use super::{decode, encode, wire};
use crate::engine::model::DRIVER;
use crate::util::fault::Fault;
use crate::util::{grpc, text};

#[derive(Clone)]
pub struct Registration {
    pub endpoint: String,
    pub refusal: Fault,
}

#[derive(Clone, Copy)]
pub enum Method {
    GetInfo,
    NotifyStatus,
}

impl grpc::Service for Registration {
    const NAME: &str = "kubelet's plugin registration";
    const MAX_REQUEST_BYTES: usize = 16 << 10;
    type Method = Method;

    fn method(path: &str) -> Result<Method, Status> {
        match path {
            "/pluginregistration.Registration/GetInfo" => Ok(Method::GetInfo),
            "/pluginregistration.Registration/NotifyRegistrationStatus" => Ok(Method::NotifyStatus),
            _ => Err(Status::unimplemented("corepin serves GetInfo and NotifyRegistrationStatus here")),
        }
    }

    async fn answer(self, method: Method, request: Bytes) -> Result<Bytes, Status> {
        match method {
            Method::GetInfo => encode(&wire::PluginInfo {
                kind: "DRAPlugin".into(),
                name: DRIVER.into(),
                endpoint: self.endpoint,
                supported_versions: vec!["v1.DRAPlugin".into()],
                ..Default::default()
            }),
            Method::NotifyStatus => {
                let status: wire::RegistrationStatus = decode(&request)?;
                let why = text::bounded(&status.error, 300);
                let refusal = format!("kubelet refuses the driver: {why}; it needs Kubernetes 1.34 or later");
                self.refusal.set((!status.registered).then_some(refusal));
                Ok(Bytes::new())
            }
        }
    }
}
