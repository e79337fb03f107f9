//! The containers that were refused for lack of CPUs. kubelet asks again every few seconds, in no order, so
//! corepin remembers who asked first.

use std::time::Duration;

use crate::engine::model::{Container, Pod, Time};

/// kubelet retries a failed creation after 10 to 15 s. A container that stays away for this long has given up.
const GIVES_UP_AFTER: Duration = Duration::from_secs(60);
/// More pods than kubelet runs. Later ones are still refused and retried, only not in order.
const MAX_WAITING: usize = 500;

#[derive(Clone, Debug)]
pub struct Waiting {
    /// As it asked last. Each attempt has a new id.
    pub container: Container,
    /// How many exclusive CPUs it asks for.
    pub count: usize,
    /// When it first asked.
    pub since: Time,
    pub last_asked: Time,
    /// Another pod was sent to the same CPUs, because the scheduler counts those with and without a claim apart.
    pub has_lost_a_race: bool,
}

/// Invariant: a container is here at most once, behind all that first asked before it.
#[derive(Clone, Default)]
pub struct Queue(Vec<Waiting>);

impl Waiting {
    fn is_asking(&self, now: Time) -> bool {
        now.saturating_sub(self.last_asked) < GIVES_UP_AFTER
    }

    fn is(&self, container: &Container) -> bool {
        self.container.pod.uid == container.pod.uid && self.container.name == container.name
    }
}

impl Queue {
    pub fn iter(&self) -> impl Iterator<Item = &Waiting> {
        self.0.iter()
    }

    /// Those that first asked before `container` did, and have not given up.
    pub(super) fn ahead_of(&self, container: &Container, now: Time) -> impl Iterator<Item = &Waiting> {
        self.0.iter().take_while(|waiting| !waiting.is(container)).filter(move |waiting| waiting.is_asking(now))
    }

    /// Notes a refusal. A container that is here already keeps its place.
    pub(super) fn refused(&mut self, container: &Container, count: usize, has_lost_a_race: bool, now: Time) {
        let waiting = Waiting { container: container.clone(), count, since: now, last_asked: now, has_lost_a_race };
        if let Some(earlier) = self.0.iter_mut().find(|other| other.is(container)) {
            let has_lost_a_race = earlier.has_lost_a_race || has_lost_a_race;
            *earlier = Waiting { since: earlier.since, has_lost_a_race, ..waiting };
        } else if self.0.len() < MAX_WAITING {
            self.0.push(waiting);
        }
    }

    pub(super) fn remove(&mut self, container: &Container) {
        self.0.retain(|waiting| !waiting.is(container));
    }

    pub(super) fn remove_pods(&mut self, gone: impl Fn(&Pod) -> bool) {
        self.0.retain(|waiting| !gone(&waiting.container.pod));
    }

    pub(super) fn expire(&mut self, now: Time) {
        self.0.retain(|waiting| waiting.is_asking(now));
    }
}
