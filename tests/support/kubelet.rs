//! A stand-in for kubelet's podresources socket, under the `none` policy.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use bytes::Bytes;
use h2::server::SendResponse;
use prost::Message;
use tokio::sync::oneshot;

use super::grpc::framed;

// The fields named `future` stand for those that a later kubelet adds.
crate::messages! {
    Pods { "1" pods: Vec<Pod> = (message, repeated), "90" future: String = (string), }
    Pod { "1" name: String = (string), "2" namespace: String = (string), "3" containers: Vec<Container> = (message, repeated), "4" cpu_ids: Vec<i64> = (int64, repeated), "91" future: u64 = (fixed64), }
    Container { "1" name: String = (string), "2" devices: Vec<Devices> = (message, repeated), "3" cpu_ids: Vec<i64> = (int64, repeated), "4" memory: Vec<Memory> = (message, repeated), "92" future: i64 = (int64), }
    Devices { "1" resource: String = (string), "2" ids: Vec<String> = (string, repeated), }
    Allocatable { "1" devices: Vec<Devices> = (message, repeated), "2" cpu_ids: Vec<i64> = (int64, repeated), "3" memory: Vec<Memory> = (message, repeated), }
    Memory { "1" kind: String = (string), "2" size: u64 = (uint64), "3" topology: Option<Topology> = (message, optional), }
    Topology { "1" nodes: Vec<NumaNode> = (message, repeated), }
    NumaNode { "1" id: i64 = (int64), }
    Get { "1" name: String = (string), "2" namespace: String = (string), }
}

#[derive(Default)]
pub struct State {
    pub pods: Pods,
    pub allocatable: Allocatable,
    /// It takes calls, and answers none.
    pub hangs: bool,
    /// When each call came.
    pub calls: Vec<Instant>,
}

/// It serves until it is dropped.
pub struct Kubelet {
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Kubelet {
    pub fn start(socket: &Path, state: Arc<Mutex<State>>) -> Self {
        fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let _ = fs::remove_file(socket);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(async { tokio::net::UnixListener::bind(socket).unwrap() });
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, state.clone()));
            }
        });
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || drop(runtime.block_on(stopped)));
        Self { running: Some((stop, thread)) }
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn serve(client: tokio::net::UnixStream, state: Arc<Mutex<State>>) -> anyhow::Result<()> {
    let mut connection = h2::server::handshake(client).await?;
    while let Some(call) = connection.accept().await {
        let (request, response) = call?;
        tokio::spawn(respond(request, response, state.clone()));
    }
    Ok(())
}

async fn respond(
    mut request: http::Request<h2::RecvStream>,
    mut response: SendResponse<Bytes>,
    state: Arc<Mutex<State>>,
) -> anyhow::Result<()> {
    let mut bytes = Vec::new();
    while let Some(chunk) = request.body_mut().data().await {
        bytes.extend(chunk?);
    }
    let Some(answer) = answer(&mut state.lock().unwrap(), request.uri().path(), &bytes[5..]) else {
        return std::future::pending().await;
    };
    let head = http::Response::builder().header("content-type", "application/grpc");
    match answer {
        Ok(message) => {
            let mut body = response.send_response(head.body(())?, false)?;
            body.send_data(framed(&message), false)?;
            body.send_trailers([("grpc-status".parse()?, 0.into())].into_iter().collect())?;
        }
        Err(why) => {
            response.send_response(head.header("grpc-status", 2).header("grpc-message", why).body(())?, true)?;
        }
    }
    Ok(())
}

fn answer(state: &mut State, path: &str, request: &[u8]) -> Option<Result<Vec<u8>, String>> {
    state.calls.push(Instant::now());
    if state.hangs {
        return None;
    }
    Some(match path {
        "/v1.PodResourcesLister/List" | "/v1alpha1.PodResourcesLister/List" => Ok(state.pods.encode_to_vec()),
        "/v1.PodResourcesLister/GetAllocatableResources" => Ok(state.allocatable.encode_to_vec()),
        "/v1.PodResourcesLister/Get" => {
            let Get { name, namespace } = Get::decode(request).unwrap();
            let pod = state.pods.pods.iter().find(|pod| pod.name == name && pod.namespace == namespace);
            let found = pod.map(|pod| Pods { pods: vec![pod.clone()], ..Pods::default() }.encode_to_vec());
            found.ok_or(format!("pod {name} in namespace {namespace} not found"))
        }
        _ => panic!("kubelet has no method {path}"),
    })
}
