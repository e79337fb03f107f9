//! Calls to kubelet, at a pace that leaves most of its rate limit to other clients.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use hyper::http::uri::PathAndQuery;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use super::answers::Method;
use crate::util::fault::Fault;
use crate::util::grpc::Raw;

/// kubelet allows all of its clients together 100 calls a second. This takes at most 25 of them.
const GAP: Duration = Duration::from_millis(40);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a call may wait for its turn.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// What kubelet's own client library accepts.
const MAX_ANSWER_BYTES: usize = 16 << 20;

pub struct Kubelet {
    socket: PathBuf,
    /// The lock is fair, and is held for the whole of a call.
    line: Mutex<Connection>,
    trouble: Fault,
}

struct Connection {
    /// It connects when it is used, also after kubelet has restarted.
    client: Grpc<Channel>,
    next_call: Instant,
    /// The last answer to each method that takes no arguments, and when it was asked for.
    latest: BTreeMap<Method, (Instant, Result<Bytes, Status>)>,
}

impl Kubelet {
    pub fn new(socket: PathBuf, trouble: Fault) -> anyhow::Result<Self> {
        let path = socket.to_str().context("the path of --kubelet-dir is not valid UTF-8")?;
        let channel = Endpoint::from_shared(format!("unix://{path}"))?.connect_lazy();
        let client = Grpc::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
        let line = Mutex::new(Connection { client, next_call: Instant::now(), latest: BTreeMap::new() });
        Ok(Self { socket, line, trouble })
    }

    /// Asks kubelet at the start and for as long as it does not answer, so that the trouble is known without a client.
    pub async fn watch(&self) {
        loop {
            let _ = self.call(Method::GetAllocatableResources, Bytes::new()).await;
            sleep(PROBE_INTERVAL).await;
            while self.trouble.get().is_none() {
                sleep(PROBE_INTERVAL).await;
            }
        }
    }

    /// Calls that wait together share one answer. It is never older than the call, as a cached one would be.
    pub async fn call(&self, method: Method, request: Bytes) -> Result<Bytes, Status> {
        let arrived = Instant::now();
        let Ok(mut line) = timeout(QUEUE_TIMEOUT, self.line.lock()).await else {
            return Err(Status::resource_exhausted("corepin: too many calls are waiting for kubelet; try again"));
        };
        let can_share = request.is_empty();
        if can_share
            && let Some((asked, answer)) = line.latest.get(&method)
            && *asked > arrived
        {
            return answer.clone();
        }
        sleep_until(line.next_call).await;
        let asked = Instant::now();
        line.next_call = asked + GAP;
        let answer = self.ask(&mut line.client, method, request).await;
        if can_share {
            line.latest.insert(method, (asked, answer.clone()));
        }
        answer
    }

    async fn ask(&self, client: &mut Grpc<Channel>, method: Method, request: Bytes) -> Result<Bytes, Status> {
        let exchange = async {
            client.ready().await.map_err(|error| Status::from_error(error.into()))?;
            client.unary(Request::new(request), PathAndQuery::from_static(method.path()), Raw).await
        };
        let failure = match timeout(ANSWER_TIMEOUT, exchange).await {
            Err(_) => format!("no answer in {} s", ANSWER_TIMEOUT.as_secs()),
            // A status that kubelet sent has no source. One with a source stands for a broken connection.
            Ok(Err(status)) if status.source().is_some() => anyhow::Error::new(status).root_cause().to_string(),
            Ok(answer) => {
                self.trouble.set(None);
                return answer.map(tonic::Response::into_inner);
            }
        };
        let socket = self.socket.display();
        let why = format!("cannot ask kubelet at {socket}: {failure}; check that it runs, and --kubelet-dir");
        self.trouble.set(Some(why.clone()));
        Err(Status::unavailable(format!("corepin: {why}")))
    }
}
