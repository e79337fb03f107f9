//! A thread that does slow work on the latest value that it was given, so that the giver never waits.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Mailbox<T>(Arc<(Mutex<Slot<T>>, Condvar)>);

struct Slot<T> {
    next: Option<T>,
    busy: bool,
    error: Option<String>,
}

impl<T> Slot<T> {
    fn has_work(&self) -> bool {
        self.busy || self.next.is_some()
    }
}

impl<T: Send + 'static> Mailbox<T> {
    /// A value on which `work` fails is tried again, unless a newer one comes first.
    pub fn spawn(name: &str, mut work: impl FnMut(&T) -> Result<(), String> + Send + 'static) -> std::io::Result<Self> {
        let mailbox = Self(Arc::new((Mutex::new(Slot { next: None, busy: false, error: None }), Condvar::new())));
        let theirs = Self(mailbox.0.clone());
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let changed = &theirs.0.1;
            let mut failed = None;
            loop {
                let idle = |slot: &mut Slot<T>| slot.next.is_none();
                let mut slot = match failed {
                    Some(_) => {
                        changed
                            .wait_timeout_while(theirs.lock(), RETRY_AFTER, idle)
                            .unwrap_or_else(PoisonError::into_inner)
                            .0
                    }
                    None => changed.wait_while(theirs.lock(), idle).unwrap_or_else(PoisonError::into_inner),
                };
                let Some(value) = slot.next.take().or(failed.take()) else { continue };
                slot.busy = true;
                drop(slot);
                let error = work(&value).err();
                failed = error.is_some().then_some(value);
                let mut slot = theirs.lock();
                (slot.busy, slot.error) = (false, error);
                changed.notify_all();
            }
        })?;
        Ok(mailbox)
    }

    fn lock(&self) -> MutexGuard<'_, Slot<T>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn post(&self, value: T) {
        self.lock().next = Some(value);
        self.0.1.notify_all();
    }

    /// Why the last attempt failed, if it did.
    pub fn error(&self) -> Option<String> {
        self.lock().error.clone()
    }

    pub fn is_busy(&self) -> bool {
        self.lock().has_work()
    }

    /// Waits, for at most `patience`, until the last value has been worked on.
    pub fn drain(&self, patience: Duration) {
        drop(self.0.1.wait_timeout_while(self.lock(), patience, |slot| slot.has_work()));
    }
}
