//! A cgroup's CPU counters.

use std::time::Duration;

/// Totals since the cgroup was made. Only the difference between two readings means anything.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// CPU time, summed over all CPUs.
    pub used: Duration,
    /// The time in which some of its tasks could have run but had no CPU. `None` where the kernel does not say.
    pub waited: Option<Duration>,
}
