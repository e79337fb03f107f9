//! When the engine next wants an input, if none comes by itself.

use std::time::Duration;

use super::model::Time;
use super::{Event, Input, Observed};

/// How soon an audit follows a change that others finish after the reply. kubelet, for one, lowers a pod's quota
/// only after its containers have been resized.
const AUDIT_SOON: Duration = Duration::from_secs(1);
/// A lender that turns busy shows it in the next sample, or in the one after.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Schedule {
    audit_interval: Duration,
    pub next_audit: Time,
    pub next_sample: Time,
}

impl Schedule {
    pub fn new(audit_interval: Duration) -> Self {
        Self { audit_interval, next_audit: Time::ZERO, next_sample: Time::ZERO }
    }

    /// After an input. `wanted` are the times by which deciding and enforcing want an audit.
    pub fn update(&mut self, now: Time, observed: &Observed, wanted: [Option<Time>; 2]) {
        if observed.is_audit {
            self.next_audit = now + self.audit_interval;
        } else if observed.survey.is_some() {
            self.next_audit = now + AUDIT_SOON.min(self.audit_interval);
        }
        if observed.lender_usage.is_some() {
            self.next_sample = now + SAMPLE_INTERVAL;
        }
        let follows_a_resize = matches!(observed.input, Input::Event(Event::PostResize(_) | Event::PostResizePod(_)));
        let times = wanted.into_iter().chain([follows_a_resize.then_some(now + AUDIT_SOON)]);
        self.next_audit = times.flatten().fold(self.next_audit, Time::min);
    }
}
