//! Carries DRA claims from kubelet and the API server to the engine, and the engine's capacity back.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::{Daemon, Options};
use crate::edge::dra::{Driver, Server};
use crate::edge::kube::{ClaimReader, Kube};
use crate::edge::store::Saving;
use crate::engine::Input;
use crate::engine::model::{Claim, ClaimName, ClaimUid, Kind, Notice, Time};
use crate::util::text;

const VERIFY_EVERY: Duration = Duration::from_secs(60);
/// A disk that is slower than this does not keep a pod from starting.
const WAIT_FOR_DISK: Duration = Duration::from_secs(2);

pub enum Message {
    /// The answer tells when the state file has the result.
    Apply(Box<Input>, oneshot::Sender<Saving>),
    Rejected(String),
}

pub struct Dra {
    server: Server,
    claims: Claims,
    verify_at: Time,
}

/// Each call runs as a task of its own, so that the runtime never waits for the API server or the disk.
#[derive(Clone)]
struct Claims {
    reader: ClaimReader,
    to_daemon: mpsc::Sender<Message>,
}

impl Dra {
    /// `None` without `--dra`.
    pub fn new(
        options: &Options,
        kube: Option<&Kube>,
        to_daemon: mpsc::Sender<Message>,
    ) -> anyhow::Result<Option<Self>> {
        let Some(kube) = kube.filter(|_| options.dra) else { return Ok(None) };
        let claims = Claims { reader: kube.claim_reader(), to_daemon };
        Ok(Some(Self { server: Server::new(&options.paths.kubelet_dir)?, claims, verify_at: Time::ZERO }))
    }

    pub fn trouble(&self) -> Option<String> {
        self.server.trouble()
    }

    pub fn finish(&self) {
        self.server.remove_sockets();
    }
}

impl Claims {
    async fn apply(&self, input: Input) -> Result<(), String> {
        let (asker, answer) = oneshot::channel();
        let _ = self.to_daemon.send(Message::Apply(Box::new(input), asker)).await;
        answer.await.map_err(|_| "corepin is stopping")?.wait(WAIT_FOR_DISK).await;
        Ok(())
    }

    async fn verify(self, claim: Claim) {
        if self.reader.has_ended(&claim).await {
            let _ = self.unprepare(claim.id.uid).await;
        }
    }
}

impl Driver for Claims {
    async fn prepare(&self, id: ClaimName) -> Result<(), String> {
        let why = match self.reader.read(&id).await {
            Ok(claim) => return self.apply(Input::Prepare(claim)).await,
            Err(why) => why,
        };
        let why = format!("cannot prepare the claim {}/{}: {why}", text::name(&id.namespace), text::name(&id.name));
        let _ = self.to_daemon.send(Message::Rejected(why.clone())).await;
        Err(format!("corepin {why}"))
    }

    async fn unprepare(&self, uid: ClaimUid) -> Result<(), String> {
        self.apply(Input::Unprepare(uid)).await
    }
}

impl Daemon {
    pub(super) fn on_claim(&mut self, message: Message) {
        match message {
            Message::Apply(input, answer) => {
                let _ = self.handle(*input);
                self.save();
                let _ = answer.send(self.store.saving());
            }
            Message::Rejected(why) => self.reporters.notify(self.clock.now(), &Notice::node(Kind::ClaimRejected, why)),
        }
    }

    /// kubelet hears of the driver only once corepin could pin the pods that it starts.
    pub(super) fn publish_capacity(&mut self) {
        let (Some(dra), Some(kube)) = (&mut self.dra, &self.reporters.kube) else { return };
        let Some(capacity) = self.engine.capacity() else { return };
        if !dra.server.is_serving() {
            dra.server.serve(dra.claims.clone());
        }
        kube.publish_capacity(capacity);
    }

    pub(super) fn verify_claims(&mut self, now: Time) {
        let Some(dra) = self.dra.as_mut().filter(|dra| now >= dra.verify_at) else { return };
        dra.verify_at = now + VERIFY_EVERY;
        for claim in self.engine.claims_to_verify(now) {
            tokio::spawn(dra.claims.clone().verify(claim));
        }
    }
}
