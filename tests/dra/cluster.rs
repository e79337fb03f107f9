//! The control plane that `KUBECONFIG` names, with blocking calls.

use std::sync::mpsc;

use futures::StreamExt;
use kube::Client;
use kube::api::WatchEvent;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

pub const PODS: &str = "/api/v1/namespaces/default/pods";

pub struct Cluster {
    runtime: Runtime,
    client: Client,
}

impl Cluster {
    pub fn connect() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        Self { client: runtime.block_on(Client::try_default()).unwrap(), runtime }
    }

    fn send(&self, method: &str, path: &str, body: Vec<u8>) -> Value {
        let request = http::Request::builder().method(method).uri(path).header("content-type", "application/json");
        let answer = self.runtime.block_on(self.client.request(request.body(body).unwrap()));
        answer.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, Vec::new())
    }

    pub fn create(&self, path: &str, object: Value) {
        self.send("POST", path, object.to_string().into_bytes());
    }

    pub fn delete(&self, path: &str) {
        self.send("DELETE", &format!("{path}?gracePeriodSeconds=0"), Vec::new());
    }

    /// Each pod whenever it changes.
    pub fn watch_pods() -> mpsc::Receiver<Value> {
        let (changed, changes) = mpsc::channel();
        std::thread::spawn(move || {
            let Self { runtime, client } = Self::connect();
            runtime.block_on(async {
                let request = http::Request::get(format!("{PODS}?watch=true")).body(Vec::new()).unwrap();
                let mut events = std::pin::pin!(client.request_events(request).await.unwrap());
                while let Some(Ok(event)) = events.next().await {
                    if let WatchEvent::Added(pod) | WatchEvent::Modified(pod) = event {
                        let _ = changed.send(pod);
                    }
                }
            });
        });
        changes
    }
}
