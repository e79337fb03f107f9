//! The four places where an operator hears of a notice: the log, the metrics, `status` and Kubernetes Events.

use std::collections::BTreeMap;

use crate::edge::kube::Kube;
use crate::edge::log::{self, Log};
use crate::edge::metrics::Metrics;
use crate::engine::Output;
use crate::engine::history::History;
use crate::engine::model::{Kind, Notice, Time};
use crate::engine::report::Item;

pub struct Reporters {
    pub metrics: Metrics,
    pub log: Log,
    pub kube: Option<Kube>,
    history: History,
    /// The present troubles, and since when.
    troubles: BTreeMap<Kind, (Time, Notice)>,
}

impl Reporters {
    pub fn new(log: Log, kube: Option<Kube>, _options: &super::Options) -> Self {
        Self { metrics: Metrics::new(), log, history: History::default(), kube, troubles: BTreeMap::new() }
    }

    pub fn save(&mut self) {}

    pub fn finish(&self, _timeout: std::time::Duration) {}

    pub fn notify(&mut self, now: Time, notice: &Notice) {
        log::notice(notice);
        self.metrics.notice(notice);
        self.history.record(now, notice);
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
    pub fn set_troubles(&mut self, now: Time, troubles: Vec<Notice>) {
        let mut before = std::mem::take(&mut self.troubles);
        for trouble in troubles {
            let since = match before.remove(&trouble.kind) {
                Some((since, known)) if known == trouble => since,
                _ => {
                    self.notify(now, &trouble);
                    now
                }
            };
            self.troubles.insert(trouble.kind, (since, trouble));
        }
        for kind in before.keys() {
            tracing::info!(kind = kind.name(), "the trouble is over");
        }
    }

    pub fn troubles(&self) -> impl Iterator<Item = &Notice> {
        self.troubles.values().map(|(_, trouble)| trouble)
    }

    pub fn trouble_items(&self) -> Vec<Item> {
        self.troubles.values().map(|(since, trouble)| Item::new(*since, trouble)).collect()
    }

    pub fn history_items(&self) -> Vec<Item> {
        self.history.items()
    }
}
