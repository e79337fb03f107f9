//! Homes alone, beside a ledger. `engine/tests/homes.rs` has them with cgroups and counters.

use super::*;
use crate::engine::ledger::End;
use crate::engine::ledger::tests::{ledger, start};
use crate::engine::tests::model_node::{guaranteed, pod};

#[test]
fn a_grant_that_makes_a_home_too_small_moves_its_container_and_says_so() {
    let (mut ledger, mut homes) = (ledger("sockets=2,cores=4", "shared: {locality: numa}"), Homes::default());
    let mut follow = |ledger: &Ledger, changed| homes.follow(ledger, &Meters::default(), &changed, Time::ZERO);
    let changed = start(&mut ledger, pod("web", Qos::Burstable, 500, 3000));
    assert_eq!(follow(&ledger, changed), [], "a first home is no change");
    let changed = start(&mut ledger, guaranteed("db", 3000));
    let moved = HomeChange { id: "web".into(), home: "4-7".parse().unwrap(), why: WhyMoved::TooSmall };
    assert_eq!(follow(&ledger, changed), [moved]);
}

#[test]
fn counting_only_the_changed_pods_leaves_no_home_too_small() {
    let mut ledger = ledger("sockets=2,nodes=2,cores=4", "shared: {locality: numa}");
    let (mut by_changes, mut by_all) = (Homes::default(), Homes::default());
    let mut rng = fastrand::Rng::with_seed(3);
    for number in 0..300 {
        let request = rng.u64(1..=20) * 100;
        let mut changed = start(&mut ledger, pod(&number.to_string(), Qos::Burstable, request, request * rng.u64(..4)));
        ledger.end(&rng.usize(..=number).to_string().into(), End::Stopped);
        changed.extend(ledger.rebalance());
        by_all.loads = None;
        for homes in [&mut by_changes, &mut by_all] {
            homes.follow(&ledger, &Meters::default(), &changed, Time::ZERO);
        }
        let loads = &by_changes.loads.as_ref().unwrap().0;
        assert_eq!(loads.request, by_all.loads.as_ref().unwrap().0.request);
        assert!(by_changes.members.values().all(|member| !loads.is_too_small(&member.home, &member.needs)), "{number}");
        assert!(by_changes.members.keys().eq(by_all.members.keys()));
    }
}
