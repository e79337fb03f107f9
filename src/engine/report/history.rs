//! The latest notices, for `status` and `explain`.

use std::collections::VecDeque;

use super::Item;
use crate::engine::model::{Notice, Subject, Time};
use crate::util::text;

const HISTORY_LENGTH: usize = 500;
const MESSAGE_LIMIT: usize = 2000;

#[derive(Default)]
pub struct History(VecDeque<Item>);

impl History {
    /// Takes what an earlier process saved. The file may have been edited, so its text is not trusted.
    pub fn restore(saved: &[Item]) -> Self {
        let latest = &saved[saved.len().saturating_sub(HISTORY_LENGTH)..];
        Self(latest.iter().map(sanitized).collect())
    }

    pub fn record(&mut self, now: Time, notice: &Notice) {
        let mut item = sanitized(&Item::new(now, notice));
        // A refused pod is retried for ever, and must not push everything else out.
        let last_of_subject = self.0.iter().rposition(|earlier| earlier.subject == item.subject);
        if let Some(earlier) = last_of_subject
            .filter(|&index| self.0[index].message == item.message)
            .and_then(|index| self.0.remove(index))
        {
            item.count = earlier.count.saturating_add(1);
        }
        if self.0.len() == HISTORY_LENGTH {
            self.0.pop_front();
        }
        self.0.push_back(item);
    }

    pub fn items(&self) -> Vec<Item> {
        self.0.iter().cloned().collect()
    }
}

fn sanitized(item: &Item) -> Item {
    let subject = item.subject.as_ref().map(|subject| Subject {
        namespace: text::name(&subject.namespace),
        pod: text::name(&subject.pod),
        uid: text::name(&subject.uid),
        container: text::name(&subject.container),
    });
    Item { kind: text::excerpt(&item.kind), subject, message: text::bounded(&item.message, MESSAGE_LIMIT), ..*item }
}
