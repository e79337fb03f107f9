//! The latest notices, for `status` and `explain`.

use std::collections::VecDeque;

use super::model::{Notice, Time};
use super::report::Item;

const HISTORY_LENGTH: usize = 500;

#[derive(Default)]
pub struct History(VecDeque<Item>);

impl History {
    pub fn record(&mut self, now: Time, notice: &Notice) {
        let mut item = Item::new(now, notice);
        // A refused pod is retried for ever, and must not push everything else out.
        let last_of_subject = self.0.iter().rposition(|earlier| earlier.subject == item.subject);
        if let Some(earlier) = last_of_subject
            .filter(|&index| self.0[index].message == item.message)
            .and_then(|index| self.0.remove(index))
        {
            item.count += earlier.count;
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
