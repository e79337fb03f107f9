//! NRI's Plugin service: decodes each request, asks the daemon, and encodes its answer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use protobuf::Message as _;
use tokio::sync::{mpsc, oneshot};
use ttrpc::asynchronous::{MethodHandler, Service, TtrpcContext};
use ttrpc::{Code, Request, Response};

use super::convert::{self, Sandbox, UnmatchedContainer};
use super::{Call, Message, Peer, reply, wire};
use crate::engine::ledger::MAX_CONTAINERS;
use crate::engine::model::{Millicores, SandboxId};
use crate::engine::{Event, Listing, Reply};

const SERVICE: &str = "nri.pkg.api.v1alpha1.Plugin";
/// Pods and containers in one Synchronize, all parts together. Stopped pods are listed too.
const MAX_LISTED: usize = 10 * MAX_CONTAINERS;
const CONTAINER_STOPPED: i32 = 4;
/// Its bit in the mask of events.
const CREATE_CONTAINER: i32 = 0x8;

/// Events that arrive through StateChange, by their number there, or since NRI 0.12 as RPCs of their own.
const NOTIFICATIONS: [(i32, &str); 9] = [
    (1, "RunPodSandbox"),
    (2, "StopPodSandbox"),
    (3, "RemovePodSandbox"),
    (5, "PostCreateContainer"),
    (6, "StartContainer"),
    (7, "PostStartContainer"),
    (9, "PostUpdateContainer"),
    (11, "RemoveContainer"),
    (13, "PostUpdatePodSandbox"),
];
const REQUESTS: [&str; 9] = [
    "Configure",
    "Synchronize",
    "CreateContainer",
    "UpdateContainer",
    "StopContainer",
    "StateChange",
    "UpdatePodSandbox",
    "ValidateContainerAdjustment",
    "Shutdown",
];

enum Failure {
    /// The runtime is told, and fails the operation.
    Refused(String),
    /// The connection is dropped, and the runtime carries on without corepin.
    Broken(String),
}

impl From<protobuf::Error> for Failure {
    fn from(error: protobuf::Error) -> Self {
        Self::Broken(format!("cannot decode a request: {error}"))
    }
}

struct Plugin {
    daemon: mpsc::Sender<Message>,
    broken: mpsc::Sender<String>,
    only_creations: bool,
    listed: Mutex<Listed>,
}

/// The parts of a Synchronize so far.
#[derive(Default)]
struct Listed {
    pods: HashMap<SandboxId, Sandbox>,
    containers: Vec<UnmatchedContainer>,
}

struct Method {
    name: &'static str,
    plugin: Arc<Plugin>,
}

/// Methods that are not in the map answer UNIMPLEMENTED, which runtimes depend on.
pub fn services(
    daemon: mpsc::Sender<Message>,
    broken: mpsc::Sender<String>,
    only_creations: bool,
) -> HashMap<String, Service> {
    let plugin = Arc::new(Plugin { daemon, broken, only_creations, listed: Mutex::default() });
    let method = |name: &'static str| -> (String, Box<dyn MethodHandler + Send + Sync>) {
        (name.to_owned(), Box::new(Method { name, plugin: plugin.clone() }))
    };
    let methods = REQUESTS.into_iter().chain(NOTIFICATIONS.map(|(_, name)| name)).map(method).collect();
    HashMap::from([(SERVICE.to_owned(), Service { methods, streams: HashMap::new() })])
}

#[async_trait::async_trait]
impl MethodHandler for Method {
    async fn handler(&self, _: TtrpcContext, request: Request) -> ttrpc::Result<Response> {
        let mut response = Response::new();
        match self.plugin.serve(self.name, request.payload).await {
            Ok(payload) => {
                response.set_status(ttrpc::get_status(Code::OK, ""));
                response.payload = payload;
            }
            Err(Failure::Refused(why)) => response.set_status(ttrpc::get_status(Code::RESOURCE_EXHAUSTED, why)),
            Err(Failure::Broken(why)) => {
                // An error status would fail somebody's container, so say nothing until the connection is gone.
                let _ = self.plugin.broken.try_send(why);
                self.plugin.broken.closed().await;
                return Err(ttrpc::Error::LocalClosed);
            }
        }
        Ok(response)
    }
}

impl Plugin {
    async fn serve(&self, method: &'static str, payload: Vec<u8>) -> Result<Vec<u8>, Failure> {
        let received = Instant::now();
        let ask = |method, event| self.ask(method, received, event);
        Ok(match method {
            "Configure" => {
                self.configure(wire::ConfigureRequest::parse_from_bytes(&payload)?).await?.write_to_bytes()?
            }
            "Synchronize" => match self.add_part(wire::SynchronizeRequest::parse_from_bytes(&payload)?)? {
                Some(event) => reply::synchronized(&ask(method, event).await?)?,
                None => wire::SynchronizeResponse { more: true, ..Default::default() }.write_to_bytes()?,
            },
            "CreateContainer" => {
                let request = wire::LifecycleRequest::parse_from_bytes(&payload)?;
                if request.container.id.is_empty() {
                    return Ok(Vec::new());
                }
                let event = Event::Create(convert::container(&request.pod, &request.container));
                reply::created(&ask(method, event).await?)?
            }
            "UpdateContainer" => {
                let request = wire::UpdateContainerRequest::parse_from_bytes(&payload)?;
                if request.container.id.is_empty() {
                    return Ok(Vec::new());
                }
                let asked = Box::new(convert::resources(&request.linux_resources));
                let event = Event::Resize(convert::container(&request.pod, &request.container), asked);
                reply::updates(&ask(method, event).await?.updates, Some(&request.container.id))?
            }
            "StopContainer" => {
                let request = wire::LifecycleRequest::parse_from_bytes(&payload)?;
                let event = Event::Stop(request.container.id.as_str().into());
                reply::updates(&ask(method, event).await?.updates, None)?
            }
            "UpdatePodSandbox" => {
                let request = wire::UpdatePodSandboxRequest::parse_from_bytes(&payload)?;
                let amount = convert::resources(&request.linux_resources).request();
                if amount > Millicores::ZERO {
                    ask(method, Event::ResizePod(convert::sandbox(&request.pod).pod.uid, amount)).await?;
                }
                Vec::new()
            }
            // An empty validation response accepts the adjustment.
            "ValidateContainerAdjustment" | "Shutdown" => Vec::new(),
            _ => {
                if let Some((method, event)) = notification(method, &payload)? {
                    ask(method, event).await?;
                }
                Vec::new()
            }
        })
    }

    async fn configure(&self, request: wire::ConfigureRequest) -> Result<wire::ConfigureResponse, Failure> {
        let peer = Peer {
            name: convert::name(&request.runtime_name),
            version: convert::name(&request.runtime_version),
            nri_version: convert::name(&request.nri_version),
        };
        let events = if self.only_creations { CREATE_CONTAINER } else { peer.event_mask() };
        self.send(|answer| Message::Configure { peer, config: request.config, answer }).await?;
        Ok(wire::ConfigureResponse { events, ..Default::default() })
    }

    /// Takes one part of a Synchronize, and returns the whole as an event once the last part has come.
    fn add_part(&self, part: wire::SynchronizeRequest) -> Result<Option<Event>, Failure> {
        let mut listed = self.listed.lock().unwrap_or_else(PoisonError::into_inner);
        let live: Vec<_> = part
            .containers
            .iter()
            .filter(|container| !container.id.is_empty() && container.state != CONTAINER_STOPPED)
            .collect();
        if listed.pods.len() + listed.containers.len() + part.pods.len() + live.len() > MAX_LISTED {
            return Err(Failure::Broken(format!("the runtime lists more than {MAX_LISTED} pods and containers")));
        }
        listed.containers.extend(live.into_iter().map(UnmatchedContainer::new));
        for pod in &part.pods {
            listed.pods.insert(pod.id.as_str().into(), convert::sandbox(pod));
        }
        if part.more {
            return Ok(None);
        }
        let Listed { pods, containers } = std::mem::take(&mut *listed);
        let matched = containers.into_iter().map(|container| {
            let pod = pods.get(&container.sandbox);
            container.with_pod(pod)
        });
        let containers = matched.collect();
        let pods = pods.into_values().map(|sandbox| sandbox.pod).collect();
        Ok(Some(Event::Synchronize(Listing { pods, containers })))
    }

    async fn ask(&self, method: &'static str, received: Instant, event: Event) -> Result<Reply, Failure> {
        self.send(|answer| Message::Call(Box::new(Call { method, received, event, answer }))).await
    }

    async fn send<T>(&self, message: impl FnOnce(oneshot::Sender<Result<T, String>>) -> Message) -> Result<T, Failure> {
        let (answer, answered) = oneshot::channel();
        let _ = self.daemon.send(message(answer)).await;
        answered.await.map_err(|_| Failure::Broken("corepin is stopping".into()))?.map_err(Failure::Refused)
    }
}

fn notification(method: &'static str, payload: &[u8]) -> Result<Option<(&'static str, Event)>, Failure> {
    let (method, pod, container) = if method == "StateChange" {
        let change = wire::StateChangeEvent::parse_from_bytes(payload)?;
        let method = NOTIFICATIONS.iter().find(|(number, _)| *number == change.event).map_or("", |(_, name)| name);
        (method, change.pod, change.container)
    } else {
        let request = wire::LifecycleRequest::parse_from_bytes(payload)?;
        (method, request.pod, request.container)
    };
    let converted = || convert::container(&pod, &container);
    let event = match method {
        "StopPodSandbox" | "RemovePodSandbox" if !pod.id.is_empty() => {
            Event::StopPod(convert::sandbox(&pod).pod.uid, pod.id.as_str().into())
        }
        "PostUpdatePodSandbox" if !pod.id.is_empty() => Event::PostResizePod(convert::sandbox(&pod).pod.uid),
        _ if container.id.is_empty() => return Ok(None),
        "PostCreateContainer" => Event::PostCreate(converted()),
        "StartContainer" => Event::Start(converted()),
        "PostStartContainer" => Event::PostStart(converted()),
        "PostUpdateContainer" => Event::PostResize(converted()),
        "RemoveContainer" => Event::Remove(container.id.as_str().into()),
        _ => return Ok(None),
    };
    Ok(Some((method, event)))
}
