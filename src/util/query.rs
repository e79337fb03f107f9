//! Questions for the daemon from the admin socket and from HTTP.

use tokio::sync::{mpsc, oneshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Metrics,
    Alive,
    Ready,
    Status,
    UnpinAll,
    /// corepin's pod is about to be stopped. Is another meant to follow it?
    Fate,
    /// Take away what the release that follows does not know of.
    Downgrade,
    /// Undo everything, and delete corepin's files.
    Uninstall,
}

pub struct Query {
    pub question: Question,
    /// `Err` is a "no", with its reason.
    pub answer: oneshot::Sender<Result<String, String>>,
}

#[derive(Clone)]
pub struct Asker(pub mpsc::Sender<Query>);

impl Asker {
    pub async fn ask(&self, question: Question) -> Result<String, String> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send(Query { question, answer }).await;
        answered.await.unwrap_or_else(|_| Err("corepin is stopping".into()))
    }
}
