//! The connections of one listener, bounded in number and in time.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::task::JoinHandle;

const MAX_CLIENTS: usize = 64;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// For a listener whose `accept` fails, most likely for want of descriptors.
pub const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);

/// A task for each client, oldest first.
#[derive(Default)]
pub struct Clients(VecDeque<JoinHandle<()>>);

impl Clients {
    /// Serves a new client. At the limit the oldest is disconnected: a request takes milliseconds, so
    /// that one is idle or slow. Making the new one wait instead would let idle clients starve kubelet's probe.
    pub async fn add(&mut self, connection: impl Future + Send + 'static) {
        self.0.retain(|client| !client.is_finished());
        if self.0.len() >= MAX_CLIENTS
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
            // Its descriptor is closed once the task has ended.
            let _ = oldest.await;
        }
        self.0.push_back(tokio::spawn(async move {
            let _ = tokio::time::timeout(CLIENT_TIMEOUT, connection).await;
        }));
        // Let the clients run, or a backlog of connections would push one out before its request is read.
        tokio::task::yield_now().await;
    }
}
