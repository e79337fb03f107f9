//! How many cores one lender lends, from samples of its use and its waiting. It recalls at once, and lends slowly.

use std::time::Duration;

use crate::engine::model::policy::Lend;
use crate::engine::model::{Time, Usage};
use crate::engine::sharing::meters::Load;

/// A lender has to need no more for this long before more is lent. Each recall doubles the time, so that a lender
/// with regular bursts soon lends nothing that it needs for them.
const SHORTEST_CALM: Duration = Duration::from_secs(5);
const LONGEST_CALM: Duration = Duration::from_secs(320);
/// After a longer gap between two samples, their average could hide a burst.
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// `all` lends every core while the lender uses less than this share of its CPUs, in thousandths.
const MOSTLY_IDLE: u64 = 500;
/// `spare` keeps the lender's use, and a buffer of a quarter of that or one CPU, whichever is more.
const LEAST_BUFFER_MILLIS: u64 = 1000;
/// A lender that waits for CPU for more than this share of the time, in thousandths, lends nothing.
const MOST_WAITING: u64 = 200;

/// What a lender could lend.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub lend: Lend,
    /// The size of its grant.
    pub cpus: usize,
    /// The sizes of the cores that may be lent, in the order in which they are.
    pub cores: Vec<usize>,
}

impl Offer {
    /// How many cores can be lent at this load.
    fn allows(&self, load: Load) -> usize {
        let capacity = self.cpus as u64 * 1000;
        if load.waited_millis.is_some_and(|waited| waited > MOST_WAITING) {
            return 0;
        }
        if self.lend == Lend::All && load.used_millis < capacity * MOSTLY_IDLE / 1000 {
            return self.cores.len();
        }
        let needed = load.used_millis + (load.used_millis / 4).max(LEAST_BUFFER_MILLIS);
        let mut spare = capacity.saturating_sub(needed) / 1000;
        let mut count = 0;
        for &threads in &self.cores {
            let Some(left) = spare.checked_sub(threads as u64) else { break };
            spare = left;
            count += 1;
        }
        count
    }
}

#[derive(Clone, Debug)]
pub struct Controller {
    offer: Offer,
    last: Option<(Time, Usage)>,
    lent: usize,
    backoff: Backoff,
    /// Since when the lender has been calm, and the least that it allowed in that time.
    calm_since: Time,
    least_allowed: usize,
}

/// What a lender's recalls have taught. It holds for as long as the lender runs, also while nobody borrows.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// How long the lender has to be calm for.
    calm_for: Duration,
    adjusted_at: Time,
}

impl Controller {
    pub fn new(offer: Offer, backoff: Option<Backoff>, now: Time) -> Self {
        let backoff = backoff.unwrap_or(Backoff { calm_for: SHORTEST_CALM, adjusted_at: now });
        Self { offer, last: None, lent: 0, backoff, calm_since: now, least_allowed: 0 }
    }

    pub fn backoff(&self) -> Backoff {
        self.backoff
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// How many of the offer's cores are lent.
    pub fn lent(&self) -> usize {
        self.lent
    }

    /// Takes the lender's counters, or `None` if they cannot be read. Returns its load since the last sample.
    pub(super) fn sample(&mut self, now: Time, usage: Option<Usage>) -> Option<Load> {
        let earlier = std::mem::replace(&mut self.last, usage.map(|usage| (now, usage)));
        let load = earlier.zip(usage).and_then(|((then, earlier), usage)| {
            let interval = now.checked_sub(then).filter(|interval| *interval <= LONGEST_GAP)?;
            Load::between(&earlier, &usage, interval)
        });
        let Some(load) = load else {
            self.lent = 0;
            self.begin_calm(now);
            return None;
        };

        let allowed = self.offer.allows(load);
        if allowed < self.lent {
            self.lent = allowed;
            // A ramp recalls core after core, and counts as one recall.
            if now.saturating_sub(self.backoff.adjusted_at) >= SHORTEST_CALM {
                self.backoff.calm_for = (self.backoff.calm_for * 2).min(LONGEST_CALM);
                self.backoff.adjusted_at = now;
            }
        }
        // More is lent only with a margin, so that a steady load near a threshold does not cross it all the time.
        let with_margin = Load { used_millis: load.used_millis + load.used_millis / 4, ..load };
        self.least_allowed = self.least_allowed.min(self.offer.allows(with_margin));
        if self.least_allowed <= self.lent {
            self.begin_calm(now);
        } else if now.saturating_sub(self.calm_since) >= self.backoff.calm_for {
            self.lent = self.least_allowed;
            self.begin_calm(now);
        }
        if now.saturating_sub(self.backoff.adjusted_at) >= 2 * LONGEST_CALM {
            self.backoff.calm_for = (self.backoff.calm_for / 2).max(SHORTEST_CALM);
            self.backoff.adjusted_at = now;
        }
        Some(load)
    }

    fn begin_calm(&mut self, now: Time) {
        self.calm_since = now;
        self.least_allowed = usize::MAX;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);

    fn offer(lend: Lend, cores: usize, threads: usize) -> Offer {
        Offer { lend, cpus: cores * threads, cores: vec![threads; cores] }
    }

    /// The cores that are lent after each sample. `counters` gives the total use at each step.
    fn run(offer: Offer, steps: u32, mut counters: impl FnMut(u32) -> Option<Usage>) -> Vec<usize> {
        let mut controller = Controller::new(offer, None, Time::ZERO);
        let sample = |step| {
            controller.sample(STEP * step, counters(step));
            controller.lent()
        };
        (0..steps).map(sample).collect()
    }

    /// As `run`, for a lender that uses this many CPUs at each second.
    fn trace(offer: Offer, seconds: u32, mut cpus: impl FnMut(f64) -> f64) -> Vec<usize> {
        let mut used = Duration::ZERO;
        run(offer, seconds * 10, |step| {
            used += STEP.mul_f64(cpus(f64::from(step) / 10.0));
            Some(Usage { used, waited: None })
        })
    }

    fn changes(lent: &[usize]) -> usize {
        lent.windows(2).filter(|pair| pair[0] != pair[1]).count()
    }

    #[test]
    fn a_steady_lender_lends_once_and_not_at_first() {
        for (lend, cpus, expected) in
            [(Lend::All, 1.2, 4), (Lend::Spare, 1.2, 2), (Lend::Spare, 0.0, 3), (Lend::All, 4.4, 0)]
        {
            let lent = trace(offer(lend, 4, 2), 120, |_| cpus);
            assert_eq!((lent[40], lent[60], lent[1199]), (0, expected, expected), "{lend} at {cpus}");
            assert!(changes(&lent) <= 1);
        }
    }

    #[test]
    fn noise_around_a_threshold_does_not_make_it_flap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for level in [0.3, 0.4, 0.45, 0.5, 0.55] {
            let lent = trace(offer(Lend::All, 1, 1), 3600, |_| level + (rng.f64() - 0.5) * 0.1);
            assert!(changes(&lent) <= 1, "{level}");
        }
    }

    #[test]
    fn the_first_busy_sample_recalls() {
        let lent = trace(offer(Lend::All, 2, 2), 30, |second| if second < 20.0 { 0.5 } else { 4.0 });
        assert_eq!((lent[199], lent[200]), (2, 0));
    }

    #[test]
    fn regular_bursts_soon_end_the_lending_of_what_they_need() {
        let lent = trace(offer(Lend::Spare, 8, 1), 600, |second| if second % 30.0 < 1.0 { 4.0 } else { 0.2 });
        assert!(lent[..300].contains(&6));
        assert!(lent[1500..].iter().all(|&cores| (2..=3).contains(&cores)), "{:?}", &lent[1500..]);
    }

    #[test]
    fn it_follows_a_day_without_ever_lending_what_is_in_use() {
        const DAY: f64 = 86_400.0;
        let cpus = |second: f64| 7.5 - 7.0 * (second / DAY * std::f64::consts::TAU).cos();
        let lent = trace(offer(Lend::Spare, 8, 2), DAY as u32, cpus);
        for (step, cores) in lent.iter().enumerate() {
            assert!((16 - 2 * cores) as f64 >= cpus(step as f64 / 10.0) + 0.99, "at step {step}");
        }
        assert_eq!((lent[600], lent[lent.len() / 2], lent[lent.len() - 1]), (7, 0, 7));
        assert!(changes(&lent) <= 16, "{}", changes(&lent));
    }

    #[test]
    fn a_poller_lends_nothing() {
        for lend in [Lend::Spare, Lend::All] {
            assert!(trace(offer(lend, 2, 1), 600, |_| 2.0).iter().all(|&cores| cores == 0));
            assert!(trace(offer(lend, 1, 1), 600, |_| 1.0).iter().all(|&cores| cores == 0));
        }
    }

    #[test]
    fn an_lender_that_waits_gets_its_cores_back_however_little_it_uses() {
        let lent = run(offer(Lend::All, 2, 1), 120, |step| {
            Some(Usage { used: Duration::ZERO, waited: Some(STEP / 2 * step.saturating_sub(99)) })
        });
        assert_eq!((lent[99], lent[100]), (2, 0));
    }

    #[test]
    fn counters_that_vanish_or_jump_recall_and_the_lender_has_to_be_calm_anew() {
        let idle = |seconds| Some(Usage { used: Duration::from_secs(seconds), waited: None });
        for (odd, afterwards) in [(None, idle(100)), (idle(0), idle(0)), (idle(u64::MAX), idle(u64::MAX))] {
            let counters = |step| match step {
                ..100 => idle(100),
                100 => odd,
                _ => afterwards,
            };
            let lent = run(offer(Lend::All, 2, 1), 300, counters);
            assert_eq!((lent[99], lent[100], lent[140], lent[299]), (2, 0, 0, 2), "{odd:?}");
        }
        assert!(run(offer(Lend::All, 2, 1), 300, |_| None).iter().all(|&cores| cores == 0));
    }

    #[test]
    fn a_long_gap_between_samples_recalls() {
        let mut controller = Controller::new(offer(Lend::All, 1, 1), None, Time::ZERO);
        (0..100).for_each(|step| _ = controller.sample(STEP * step, Some(Usage::default())));
        assert_eq!(controller.lent(), 1);
        controller.sample(STEP * 200, Some(Usage::default()));
        assert_eq!(controller.lent(), 0);
    }
}
