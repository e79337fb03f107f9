//! Just enough of a CRI client to play kubelet.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;

use super::nri::Map;

crate::messages! {
    Id { "1" id: String = (string), }
    Pods { "1" items: Vec<Id> = (message, repeated), }
    Version { "2" name: String = (string), "3" version: String = (string), }
    RunPod { "1" config: Option<PodConfig> = (message, optional), "2" handler: String = (string), }
    PodConfig { "1" metadata: Option<PodMetadata> = (message, optional), "3" log_directory: String = (string), "7" annotations: Map = (btree_map = "string, string"), "8" linux: Option<LinuxPod> = (message, optional), }
    PodMetadata { "1" name: String = (string), "2" uid: String = (string), "3" namespace: String = (string), }
    LinuxPod { "1" cgroup_parent: String = (string), "2" security: Option<PodSecurity> = (message, optional), "5" resources: Option<Resources> = (message, optional), }
    PodSecurity { "1" namespaces: Option<Namespaces> = (message, optional), }
    Namespaces { "1" network: i32 = (int32), "2" pid: i32 = (int32), }
    Create { "1" pod: String = (string), "2" config: Option<ContainerConfig> = (message, optional), "3" pod_config: Option<PodConfig> = (message, optional), }
    ContainerConfig { "1" metadata: Option<ContainerMetadata> = (message, optional), "2" image: Option<Id> = (message, optional), "3" command: Vec<String> = (string, repeated), "9" labels: Map = (btree_map = "string, string"), "10" annotations: Map = (btree_map = "string, string"), "11" log_path: String = (string), "15" linux: Option<LinuxContainer> = (message, optional), }
    ContainerMetadata { "1" name: String = (string), "2" attempt: u32 = (uint32), }
    LinuxContainer { "1" resources: Option<Resources> = (message, optional), "2" security: Option<ContainerSecurity> = (message, optional), }
    ContainerSecurity { "3" namespaces: Option<Namespaces> = (message, optional), }
    Resources { "1" period: i64 = (int64), "2" quota: i64 = (int64), "3" shares: i64 = (int64), "4" memory: i64 = (int64), }
    Resize { "1" id: String = (string), "2" resources: Option<Resources> = (message, optional), }
    Exec { "1" id: String = (string), "2" command: Vec<String> = (string, repeated), }
    Output { "1" stdout: String = (string), }
}

/// A call that takes longer than this means that the runtime has hung.
const HUNG: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Cri(pub PathBuf);

impl Cri {
    /// One connection for each call, so that threads and restarts need no care.
    pub fn call<R: Message + Default>(&self, method: &str, request: &impl Message) -> Result<R, String> {
        let exchange = async {
            let (client, connection) = h2::client::handshake(tokio::net::UnixStream::connect(&self.0).await?).await?;
            tokio::spawn(connection);
            let head = http::Request::post(format!("http://localhost/runtime.v1.RuntimeService/{method}"));
            let head = head.header("content-type", "application/grpc").header("te", "trailers").body(())?;
            let (response, mut body) = client.ready().await?.send_request(head, false)?;
            let message = request.encode_to_vec();
            body.send_data(Bytes::from([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat()), true)?;
            let (head, mut body) = response.await?.into_parts();
            let mut bytes = Vec::new();
            while let Some(chunk) = body.data().await {
                let chunk = chunk?;
                body.flow_control().release_capacity(chunk.len())?;
                bytes.extend(chunk);
            }
            let trailers = body.trailers().await?.unwrap_or(head.headers);
            if trailers.get("grpc-status").is_none_or(|status| status != "0") {
                anyhow::bail!("{:?}", trailers.get("grpc-message"));
            }
            Ok(R::decode(&bytes[5..])?)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let outcome = runtime.block_on(async { tokio::time::timeout(HUNG, exchange).await });
        outcome
            .unwrap_or_else(|_| panic!("the runtime hangs in {method}"))
            .map_err(|error| format!("{method}: {error}"))
    }

    pub fn on(&self, method: &str, id: &str) -> Result<(), String> {
        self.call(method, &Id { id: id.into() })
    }
}
