//! Inputs from the container runtime.

use super::{Daemon, Exit, Goal};
use crate::edge::config;
use crate::edge::nri::{self, Call, Message, Peer};
use crate::engine::{Event, Input, Refused, Reply};
use crate::util::files;

impl Daemon {
    pub(super) fn on_message(&mut self, message: Message) {
        match message {
            Message::Call(call) => self.on_call(*call),
            Message::Configure { peer, config, answer } => {
                self.on_connected(peer);
                let _ = answer.send(self.configure(&config));
            }
            Message::CallReturned { succeeded } => drop(self.handle(Input::CallReturned { succeeded })),
            Message::Down(why) => self.on_disconnected(why),
        }
    }

    fn on_call(&mut self, Call { method, received, event, answer }: Call) {
        // A cpuset that names an offline CPU fails the container, so this cannot wait for the next poll.
        // Nor can a kubelet that has just started with its static policy, if CPUs are about to be granted.
        if matches!(event, Event::Synchronize(_) | Event::Create(_) | Event::Resize(..)) {
            self.follow_kubelet();
        }
        self.follow_hotplug();
        let is_synchronize = matches!(event, Event::Synchronize(_));
        let _ = answer.send(self.answer_event(event).map_err(|refusal| format!("corepin: {refusal}")));
        self.reporters.metrics.replied(method, received.elapsed());
        if is_synchronize {
            self.down = None;
            tracing::info!(containers = self.engine.container_count(), "synchronized");
        }
    }

    fn answer_event(&mut self, event: Event) -> Result<Reply, Refused> {
        let id = event.container().map(|container| container.id.clone()).unwrap_or_default();
        let mut reply = self.handle(Input::Event(event))?;
        // Network plugins ask for a container's CPUs as soon as it has been created.
        self.mounts.publish_cpu_ids(&self.engine);
        if reply.awaits_mounted_files {
            for (source, why) in self.mounts.write_before_reply(&self.engine, &mut reply.mounts) {
                let _ = self.handle(Input::MountFailed { id: id.clone(), source, why });
            }
        }
        Ok(reply)
    }

    fn on_connected(&mut self, peer: Peer) {
        tracing::info!(runtime = %peer, "registered");
        if let Some(fault) = peer.known_fault() {
            tracing::warn!(runtime = %peer, "this runtime is older than corepin supports: {fault}");
        }
        self.reporters.metrics.connections.inc();
        self.boot.connected(&peer);
        let _ = self.handle(Input::Connected(peer.quirks()));
        self.peer = Some(peer);
    }

    fn on_disconnected(&mut self, why: String) {
        if self.peer.take().is_some() {
            let _ = self.handle(Input::Disconnected);
        }
        if self.goal == Goal::UnpinAll {
            self.exit = Some(Exit::Failed(anyhow::anyhow!("cannot reach the runtime: {why}")));
        } else if nri::launched_by_runtime() {
            // Only the runtime can start the next instance.
            self.exit = Some(Exit::Done);
        }
        self.down = Some(why);
        self.review_troubles();
    }

    /// Takes the configuration that a runtime hands to a plugin that it has launched itself.
    fn configure(&mut self, bytes: &[u8]) -> Result<(), String> {
        if bytes.is_empty() || self.settings.path.is_some() {
            return Ok(());
        }
        let Err(why) = self.apply_configuration(bytes) else { return Ok(()) };
        let why = format!("corepin's file in the runtime's NRI configuration directory: {why}");
        tracing::error!("{why}");
        Err(why)
    }

    fn apply_configuration(&mut self, bytes: &[u8]) -> Result<(), String> {
        let bytes = files::read_limited(bytes, config::MAX_CONFIG_BYTES).map_err(|error| error.to_string())?;
        let online = self.engine.online_cpus();
        let policy = config::parse(files::decode(&bytes).map_err(|error| error.to_string())?, Some(online))
            .map_err(|problem| problem.to_string())?;
        self.handle(Input::Reload(policy.unwrap_or_default())).map(drop).map_err(|why| why.to_string())
    }
}
