//! The edge that registers with kubelet as a DRA driver, and takes its calls. gRPC types stop here.

mod plugin;
mod registration;
include!(concat!(env!("OUT_DIR"), "/dra_wire.rs"));

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytes::Bytes;
use plugin::Plugin;
use protobuf::Message;
use registration::Registration;
use tonic::Status;

use crate::engine::model::{ClaimName, ClaimUid, DRIVER};
use crate::util::fault::Fault;
use crate::util::grpc;

/// What the daemon does with kubelet's calls. kubelet shows an error on the pod, and tries again.
pub trait Driver: Clone + Send + Sync + 'static {
    fn prepare(&self, claim: ClaimName) -> impl Future<Output = Result<(), String>> + Send;

    fn unprepare(&self, uid: ClaimUid) -> impl Future<Output = Result<(), String>> + Send;
}

pub struct Server {
    /// kubelet watches this socket's directory, and asks there where to find the other.
    registration_socket: PathBuf,
    plugin_socket: String,
    faults: Vec<Fault>,
}

impl Server {
    pub fn new(kubelet_dir: &Path) -> Result<Self> {
        let kubelet_dir = std::path::absolute(kubelet_dir)?;
        let plugin_socket = kubelet_dir.join("plugins").join(DRIVER).join("dra.sock");
        Ok(Self {
            registration_socket: kubelet_dir.join("plugins_registry").join(format!("{DRIVER}-reg.sock")),
            plugin_socket: plugin_socket.to_str().context("the path of --kubelet-dir is not valid UTF-8")?.into(),
            faults: Vec::new(),
        })
    }

    pub fn is_serving(&self) -> bool {
        !self.faults.is_empty()
    }

    /// Spawns its tasks on the present runtime.
    pub fn serve(&mut self, driver: impl Driver) {
        let [of_plugin, of_registration, of_kubelet]: [Fault; 3] = Default::default();
        self.faults = vec![of_plugin.clone(), of_registration.clone(), of_kubelet.clone()];
        let registration = Registration { endpoint: self.plugin_socket.clone(), refusal: of_kubelet };
        tokio::spawn(grpc::serve(self.plugin_socket.clone().into(), Plugin(driver), of_plugin));
        tokio::spawn(grpc::serve(self.registration_socket.clone(), registration, of_registration));
    }

    pub fn trouble(&self) -> Option<String> {
        self.faults.iter().find_map(Fault::get)
    }

    /// kubelet deletes the ResourceSlices 30 s later, unless another corepin registers.
    pub fn remove_sockets(&self) {
        if self.is_serving() {
            let _ = std::fs::remove_file(&self.registration_socket);
            let _ = std::fs::remove_file(&self.plugin_socket);
        }
    }
}

fn decode<M: Message>(request: &[u8]) -> Result<M, Status> {
    M::parse_from_bytes(request).map_err(|error| Status::invalid_argument(format!("cannot read the request: {error}")))
}

fn encode(response: &impl Message) -> Result<Bytes, Status> {
    response.write_to_bytes().map(Bytes::from).map_err(|error| Status::internal(error.to_string()))
}
