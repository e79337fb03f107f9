//! Lending alone, beside a ledger. `engine/tests/lending.rs` has it with cgroups.

use super::*;
use crate::engine::ledger::tests::{ledger, start};
use crate::engine::model::{Usage, set};
use crate::engine::tests::model_node::{guaranteed, pod};

/// Samples an idle lender once a second, from second `from` to second `to`.
fn stay_idle(lending: &mut Lending, from: u64, to: u64) {
    for second in from..=to {
        lending.sample(&Readings::from([("db".into(), Usage::default())]), Time::from_secs(second));
    }
}

#[test]
fn an_idle_grant_is_lent_only_while_there_is_a_borrower_and_no_new_grant() {
    let mut ledger = ledger("cores=4,threads=2", "lending: all");
    let mut lending = Lending { is_possible: true, ..Lending::default() };
    start(&mut ledger, guaranteed("db", 2000));
    lending.follow(&ledger, Time::ZERO);
    assert_eq!(lending.lenders().count(), 0);

    start(&mut ledger, pod("batch", Qos::BestEffort, 0, 0));
    lending.follow(&ledger, Time::ZERO);
    stay_idle(&mut lending, 1, 8);
    assert_eq!(*lending.lent(), set("2-3"));

    start(&mut ledger, guaranteed("cache", 2000));
    lending.follow(&ledger, Time::from_secs(8));
    assert_eq!(*lending.lent(), set(""));
    stay_idle(&mut lending, 9, 9);
    assert_eq!(*lending.lent(), set("2-3"), "cache has no readings, and lends nothing");
}
