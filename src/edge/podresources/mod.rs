//! The edge that serves kubelet's podresources API with corepin's CPUs in it. gRPC types stop here.
//!
//! Each call goes on to kubelet, which knows the pods, devices and memory. All of it runs on a thread of its own, from
//! a copy of the grants, so that neither a client nor kubelet can hold up a reply to the runtime.

mod answers;
mod kubelet;
mod service;
include!(concat!(env!("OUT_DIR"), "/podresources_wire.rs"));

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, thread};

use anyhow::{Result, ensure};
use kubelet::Kubelet;
use service::Service;
use tokio::sync::watch;

use crate::engine::outputs::podresources::CpuIds;
use crate::util::fault::Fault;
use crate::util::grpc;

/// kubelet's name for its socket, which clients with a fixed path look for.
pub const SOCKET_NAME: &str = "kubelet.sock";

pub struct PodResources {
    cpu_ids: watch::Sender<Option<Arc<CpuIds>>>,
    troubles: Vec<Fault>,
}

impl PodResources {
    /// Serves on each of `sockets`. One that cannot be made is a trouble, and is tried again.
    pub fn start(mut sockets: Vec<PathBuf>, kubelet_dir: &Path) -> Result<Self> {
        let kubelet_socket = std::path::absolute(kubelet_dir)?.join("pod-resources").join(SOCKET_NAME);
        ensure!(
            !sockets.iter().any(|socket| is_same_place(socket, &kubelet_socket)),
            "--podresources-socket names kubelet's own socket, {}, which corepin has to ask; choose another path",
            kubelet_socket.display()
        );
        sockets.dedup_by(|a, b| is_same_place(a, b));

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let entered = runtime.enter();
        let mut troubles = Vec::new();
        let kubelet_trouble = Fault::default();
        let kubelet = Arc::new(Kubelet::new(kubelet_socket, kubelet_trouble.clone())?);
        let (cpu_ids, receiver) = watch::channel(None);
        let service = Service { kubelet: kubelet.clone(), cpu_ids: receiver };
        for path in sockets {
            let trouble = Fault::default();
            runtime.spawn(grpc::serve(path, service.clone(), trouble.clone()));
            troubles.push(trouble);
        }
        troubles.push(kubelet_trouble);
        drop(entered);
        thread::Builder::new().name("podresources".into()).spawn(move || runtime.block_on(kubelet.watch()))?;
        Ok(Self { cpu_ids, troubles })
    }

    pub fn publish(&self, cpu_ids: CpuIds) {
        self.cpu_ids.send_replace(Some(Arc::new(cpu_ids)));
    }

    pub fn trouble(&self) -> Option<String> {
        self.troubles.iter().find_map(Fault::get)
    }
}

/// The sockets themselves need not exist.
fn is_same_place(a: &Path, b: &Path) -> bool {
    let resolved = |path: &Path| Some(fs::canonicalize(path.parent()?).ok()?.join(path.file_name()?));
    a == b || resolved(a).is_some_and(|a| Some(a) == resolved(b))
}
