//! Just enough of a CRI client to play kubelet.

use std::path::PathBuf;

use prost::Message;

use super::grpc;
use super::nri::Map;

crate::messages! {
    Id { "1" id: String = (string), }
    Pods { "1" items: Vec<Id> = (message, repeated), }
    Version { "2" name: String = (string), "3" version: String = (string), }
    RunPod { "1" config: Option<PodConfig> = (message, optional), "2" handler: String = (string), }
    PodConfig { "1" metadata: Option<PodMetadata> = (message, optional), "3" log_directory: String = (string), "6" labels: Map = (btree_map = "string, string"), "7" annotations: Map = (btree_map = "string, string"), "8" linux: Option<LinuxPod> = (message, optional), }
    PodMetadata { "1" name: String = (string), "2" uid: String = (string), "3" namespace: String = (string), }
    LinuxPod { "1" cgroup_parent: String = (string), "2" security: Option<PodSecurity> = (message, optional), "5" resources: Option<Resources> = (message, optional), }
    PodSecurity { "1" namespaces: Option<Namespaces> = (message, optional), }
    Namespaces { "1" network: i32 = (int32), "2" pid: i32 = (int32), }
    Create { "1" pod: String = (string), "2" config: Option<ContainerConfig> = (message, optional), "3" pod_config: Option<PodConfig> = (message, optional), }
    ContainerConfig { "1" metadata: Option<ContainerMetadata> = (message, optional), "2" image: Option<Id> = (message, optional), "3" command: Vec<String> = (string, repeated), "9" labels: Map = (btree_map = "string, string"), "10" annotations: Map = (btree_map = "string, string"), "11" log_path: String = (string), "15" linux: Option<LinuxContainer> = (message, optional), }
    ContainerMetadata { "1" name: String = (string), "2" attempt: u32 = (uint32), }
    LinuxContainer { "1" resources: Option<Resources> = (message, optional), "2" security: Option<ContainerSecurity> = (message, optional), }
    ContainerSecurity { "3" namespaces: Option<Namespaces> = (message, optional), "5" user: Option<i64> = (message, optional), }
    Resources { "1" period: i64 = (int64), "2" quota: i64 = (int64), "3" shares: i64 = (int64), "4" memory: i64 = (int64), "10" memory_and_swap: i64 = (int64), }
    Resize { "1" id: String = (string), "2" resources: Option<Resources> = (message, optional), }
    Exec { "1" id: String = (string), "2" command: Vec<String> = (string, repeated), }
    Output { "1" stdout: String = (string), }
}

#[derive(Clone)]
pub struct Cri(pub PathBuf);

impl Cri {
    pub fn call<R: Message + Default>(&self, method: &str, request: &impl Message) -> Result<R, String> {
        let answer = grpc::call(&self.0, &format!("runtime.v1.RuntimeService/{method}"), &request.encode_to_vec());
        answer.map(|bytes| R::decode(&*bytes).unwrap()).map_err(|error| format!("{method}: {error}"))
    }

    pub fn on(&self, method: &str, id: &str) -> Result<(), String> {
        self.call(method, &Id { id: id.into() })
    }
}
