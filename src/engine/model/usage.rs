//! A cgroup's CPU counters.

use std::time::Duration;

/// Since the cgroup was made or, from `since`, between two readings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub used: Duration,
    /// The time in which some thread was ready to run and had no CPU. Not every kernel measures it.
    pub waited: Option<Duration>,
}

impl Usage {
    /// `None` if the use has run backwards, which means that the cgroup is a new one.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let waited = self.waited.zip(earlier.waited).and_then(|(now, then)| now.checked_sub(then));
        Some(Self { used: self.used.checked_sub(earlier.used)?, waited })
    }
}
