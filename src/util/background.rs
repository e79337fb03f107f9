//! Reads something in a thread of its own, so that a file system or a driver that hangs cannot hold the caller up.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

/// A tenth of the runtime's deadline for a reply. A read normally takes microseconds.
const MAX_WAIT: Duration = Duration::from_millis(200);

pub struct Background<T> {
    requests: Sender<()>,
    results: Receiver<T>,
    /// A read has outlasted the wait for it.
    is_stalled: bool,
}

impl<T: Send + 'static> Background<T> {
    pub fn spawn(name: &str, mut read: impl FnMut() -> T + Send + 'static) -> std::io::Result<Self> {
        let (requests, requested) = mpsc::channel();
        let (done, results) = mpsc::channel();
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || while requested.recv().is_ok() && done.send(read()).is_ok() {})?;
        Ok(Self { requests, results, is_stalled: false })
    }

    /// `None` while a read hangs. It is waited for only once, and a later call returns its result.
    pub fn read(&mut self) -> Option<T> {
        let result = if self.is_stalled {
            self.results.try_recv().ok()
        } else {
            self.requests.send(()).ok()?;
            self.results.recv_timeout(MAX_WAIT).ok()
        };
        self.is_stalled = result.is_none();
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_hangs_is_left_behind_and_its_result_is_not_lost() {
        let (release, values) = mpsc::channel();
        let mut reader = Background::spawn("test", move || values.recv().unwrap()).unwrap();
        assert_eq!([reader.read(), reader.read()], [None, None]);
        for value in [1, 2] {
            release.send(value).unwrap();
            assert_eq!(std::iter::repeat_with(|| reader.read()).flatten().next(), Some(value));
        }
    }
}
