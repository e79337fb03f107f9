//! A thread that does slow work on the latest value that it was given, so that the caller never waits.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

const RETRY_AFTER: Duration = Duration::from_secs(2);

pub trait Job<T>: Send + 'static {
    /// After an error it is run again with the same value, unless a newer one comes first.
    fn run(&mut self, value: &T) -> Result<()>;

    /// Whether the last run's result has been lost, as when its file was deleted. It is then run again.
    fn needs_rerun(&self) -> bool {
        false
    }
}

#[derive(Clone)]
pub struct Worker<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    next: Option<T>,
    running: bool,
    error: Option<String>,
}

impl<T> State<T> {
    fn has_work(&self) -> bool {
        self.running || self.next.is_some()
    }
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The next value, or `None` if none comes before it is time for a retry.
    fn wait_for_value(&self) -> Option<T> {
        let waited = self.changed.wait_timeout_while(self.lock(), RETRY_AFTER, |state| state.next.is_none());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.running = state.next.is_some();
        state.next.take()
    }

    fn work(&self, mut job: impl Job<T>) {
        let mut latest = None;
        let mut failed = false;
        loop {
            match self.wait_for_value() {
                Some(value) => latest = Some(value),
                None if failed || job.needs_rerun() => {}
                None => continue,
            }
            let Some(value) = &latest else { continue };
            self.lock().running = true;
            let error = job.run(value).err().map(|error| format!("{error:#}"));
            failed = error.is_some();
            let mut state = self.lock();
            state.running = false;
            state.error = error;
            self.changed.notify_all();
        }
    }
}

impl<T: Send + 'static> Worker<T> {
    pub fn spawn(name: &str, job: impl Job<T>) -> std::io::Result<Self> {
        let state = Mutex::new(State { next: None, running: false, error: None });
        let shared = Arc::new(Shared { state, changed: Condvar::new() });
        let worker = Self(shared.clone());
        std::thread::Builder::new().name(name.into()).spawn(move || shared.work(job))?;
        Ok(worker)
    }

    /// Replaces a value that is still waiting.
    pub fn post(&self, value: T) {
        self.0.lock().next = Some(value);
        self.0.changed.notify_all();
    }

    /// Why the last attempt failed, if it did.
    pub fn error(&self) -> Option<String> {
        self.0.lock().error.clone()
    }

    pub fn is_busy(&self) -> bool {
        self.0.lock().has_work()
    }

    /// Waits, for at most `timeout`, until the last value has been worked on.
    pub fn drain(&self, timeout: Duration) {
        drop(self.0.changed.wait_timeout_while(self.0.lock(), timeout, |state| state.has_work()));
    }
}
