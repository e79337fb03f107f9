//! kubelet's side of plugin registration and of the DRA API.

use std::collections::BTreeMap;

use prost::Message;

use super::corepin::Corepin;
use super::grpc;

crate::messages! {
    PluginInfo { "1" kind: String = (string), "2" name: String = (string), "3" endpoint: String = (string), "4" versions: Vec<String> = (string, repeated), }
    RegistrationStatus { "1" registered: bool = (bool), "2" error: String = (string), }
    Claims { "1" claims: Vec<Claim> = (message, repeated), }
    Claim { "1" namespace: String = (string), "2" uid: String = (string), "3" name: String = (string), }
    Results { "1" claims: BTreeMap<String, Prepared> = (btree_map = "string, message"), }
    Prepared { "1" devices: Vec<Device> = (message, repeated), "2" error: String = (string), }
    Device { "2" pool: String = (string), "3" name: String = (string), "4" cdi_ids: Vec<String> = (string, repeated), }
}

pub const REGISTRATION_SOCKET: &str = "kubelet/plugins_registry/cpu.corepin.nri-reg.sock";

pub fn registration(corepin: &Corepin, method: &str, request: &impl Message) -> Result<Vec<u8>, String> {
    let method = format!("pluginregistration.Registration/{method}");
    grpc::call(&corepin.path(REGISTRATION_SOCKET), &method, &request.encode_to_vec())
}

pub fn info(corepin: &Corepin) -> Option<PluginInfo> {
    Some(PluginInfo::decode(&*registration(corepin, "GetInfo", &()).ok()?).unwrap())
}

/// The claim is in the namespace `default`.
fn call(corepin: &Corepin, method: &str, name: &str, uid: &str) -> Result<(), String> {
    super::until(true, || info(corepin).is_some());
    let request = Claims { claims: vec![Claim { namespace: "default".into(), uid: uid.into(), name: name.into() }] };
    let method = format!("k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}");
    let response = grpc::call(info(corepin).unwrap().endpoint.as_ref(), &method, &request.encode_to_vec())?;
    let error = Results::decode(&*response).unwrap().claims[uid].error.clone();
    if error.is_empty() { Ok(()) } else { Err(error) }
}

pub fn prepare(corepin: &Corepin, name: &str, uid: &str) -> Result<(), String> {
    call(corepin, "NodePrepareResources", name, uid)
}

pub fn unprepare(corepin: &Corepin, name: &str, uid: &str) {
    call(corepin, "NodeUnprepareResources", name, uid).unwrap();
}
