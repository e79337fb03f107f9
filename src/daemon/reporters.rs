//! The four places where an operator hears of a notice: the log, the metrics, `status` and Kubernetes Events.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::Options;
use super::queries::Scraper;
use crate::edge::kube::Kube;
use crate::edge::log::{self, Log};
use crate::edge::metrics::Metrics;
use crate::edge::store::history::{self, HistoryStore};
use crate::engine::Output;
use crate::engine::model::{Kind, Notice, Time, Trouble, TroubleKind};
use crate::engine::report::Item;
use crate::engine::report::history::History;

/// The history is written whole, and a busy node adds to it many times a second.
const SAVE_HISTORY_EVERY: Duration = Duration::from_secs(5);

pub struct Reporters {
    pub metrics: Metrics,
    /// With `--container-metrics`, from the first scrape.
    pub scraper: Option<Scraper>,
    pub log: Log,
    pub kube: Option<Kube>,
    history: History,
    history_store: HistoryStore,
    history_is_saved: bool,
    next_history_save: Instant,
    /// The present troubles, and since when.
    troubles: BTreeMap<Trouble, Time>,
}

impl Reporters {
    pub fn new(log: Log, kube: Option<Kube>, options: &Options) -> Self {
        let state_dir = &options.paths.state.state_dir;
        let mut reporters = Self {
            metrics: Metrics::new(),
            scraper: None,
            log,
            kube,
            history: History::default(),
            history_store: HistoryStore::start(state_dir),
            history_is_saved: true,
            next_history_save: Instant::now(),
            troubles: BTreeMap::new(),
        };
        match history::load(state_dir) {
            Ok(saved) => reporters.history = History::restore(&saved),
            Err(message) => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                reporters.notify(now, &Notice::node(Kind::StateSetAside, message.to_string()));
            }
        }
        reporters
    }

    /// Has the history written, unless that was done only just now. The next audit then brings another call.
    pub fn save(&mut self) {
        if Instant::now() >= self.next_history_save {
            self.save_history();
        }
    }

    /// Waits until all of the history is written.
    pub fn finish(&mut self, timeout: Duration) {
        self.save_history();
        self.history_store.finish(timeout);
    }

    pub fn save_history(&mut self) {
        if !self.history_is_saved {
            self.history_store.save(self.history.items());
            self.history_is_saved = true;
            self.next_history_save = Instant::now() + SAVE_HISTORY_EVERY;
        }
    }

    pub fn notify(&mut self, now: Time, notice: &Notice) {
        log::notice(notice);
        self.metrics.notice(notice);
        self.history.record(now, notice);
        self.history_is_saved = false;
        if let Some(kube) = &mut self.kube {
            kube.event(now, notice);
        }
    }

    pub fn output(&mut self, now: Time, output: &Output) {
        for notice in &output.notices {
            self.notify(now, notice);
        }
        if let Some(pinning) = &output.pinning {
            self.metrics.pinning(pinning);
        }
        let in_reply = output.reply.as_ref().map_or(0, |reply| reply.updates.len());
        self.metrics.updates_sent.inc_by((in_reply + output.unsolicited.len()) as u64);
    }

    /// Takes the troubles that the node has now, and reports those that have begun, changed or ended.
    pub fn set_troubles(&mut self, now: Time, mut troubles: Vec<Trouble>) {
        // The history is lost for the same reason as the state file, which matters more.
        if !troubles.iter().any(|trouble| trouble.kind == TroubleKind::StateUnavailable) {
            troubles.extend(self.history_store.trouble().map(|why| Trouble::new(TroubleKind::StateUnavailable, why)));
        }
        let before = std::mem::take(&mut self.troubles);
        for trouble in troubles {
            if !before.contains_key(&trouble) && !self.troubles.contains_key(&trouble) {
                self.notify(now, &trouble.notice());
            }
            let since = before.get(&trouble).copied().unwrap_or(now);
            self.troubles.insert(trouble, since);
        }
        for ended in before.keys().filter(|old| self.troubles.keys().all(|present| present.kind != old.kind)) {
            tracing::info!(kind = ended.kind.name(), "the trouble is over");
        }
    }

    pub fn trouble_items(&self) -> Vec<Item> {
        self.troubles.iter().map(|(trouble, since)| Item::new(*since, &trouble.notice())).collect()
    }

    pub fn history_items(&self) -> Vec<Item> {
        self.history.items()
    }
}
