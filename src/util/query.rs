//! Questions for the daemon from the admin socket and from HTTP.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};

/// Per listener. More wait in the kernel's queue.
const MAX_CLIENTS: usize = 64;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Metrics,
    Alive,
    Ready,
    Status,
    UnpinAll,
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

/// Runs each client's conversation in a task of its own, bounded in number and in time.
pub async fn serve_clients<A, C>(mut accept: impl FnMut() -> A)
where
    A: Future<Output = io::Result<C>>,
    C: Future<Output = ()> + Send + 'static,
{
    let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        match accept().await {
            Ok(conversation) => drop(tokio::spawn(async move {
                let _ = tokio::time::timeout(CLIENT_TIMEOUT, conversation).await;
                drop(seat);
            })),
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}
