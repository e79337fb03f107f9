//! The ledger alone: no cgroups, no runtime and no words.

use super::*;
use crate::engine::model::{Container, Millicores, Phase, Shape, set};
use crate::engine::tests::model_node::{guaranteed, policy};

pub fn ledger(shape: &str, config: &str) -> Ledger {
    Ledger::new(shape.parse::<Shape>().unwrap().build(), policy(config))
}

/// Returns the pods that have changed.
pub fn start(ledger: &mut Ledger, container: Container) -> BTreeSet<PodUid> {
    let id = container.id.clone();
    ledger.create(container).unwrap();
    ledger.advance(&id, Phase::Running);
    ledger.rebalance()
}

/// A container of the pod `db`, which requests 4 CPUs as a whole.
fn part(name: &str, millis: u64) -> Container {
    let mut container = Container { id: name.into(), name: name.into(), ..guaranteed("db", millis) };
    container.pod.request = Millicores(4000);
    container
}

fn cpus(ledger: &Ledger, id: &str) -> String {
    ledger.containers.granted(ledger.containers.get(&id.into()).unwrap()).to_string()
}

#[test]
fn a_pod_level_grant_has_one_holder_and_lasts_as_long_as_any_of_its_containers() {
    let mut ledger = ledger("cores=8", "{}");
    for name in ["a", "b"] {
        start(&mut ledger, part(name, 4000));
    }
    let of_pod =
        |ledger: &Ledger| ledger.containers.grant_of(&Holder::Pod("db".into())).map(|grant| grant.cpus.clone());
    assert_eq!(of_pod(&ledger), Some(set("1-4")));

    ledger.take_events();
    start(&mut ledger, part("app", 3000));
    assert_eq!(["a", "b", "app"].map(|id| cpus(&ledger, id)), ["4", "4", "1-3"]);
    let lost =
        |id: &str| LedgerEvent::Assigned { id: id.into(), cause: Cause::LostToSibling(set("1-3"), "app".into()) };
    assert_eq!(ledger.take_events()[..2], [lost("a"), lost("b")]);

    ledger.end(&"a".into(), End::Stopped);
    assert_eq!(of_pod(&ledger), Some(set("4")));
    ledger.end(&"b".into(), End::Stopped);
    assert_eq!((of_pod(&ledger), ledger.containers.exclusive()), (None, &set("1-3")));
}

#[test]
fn a_shrink_frees_its_cpus_only_when_it_is_confirmed_and_a_failed_one_gives_them_back() {
    for (applied, exclusive) in [(true, "1-2"), (false, "1-4")] {
        let mut ledger = ledger("cores=8", "{}");
        start(&mut ledger, guaranteed("db", 4000));
        ledger.begin_resize(&"db".into(), &guaranteed("db", 2000).resources).unwrap();
        assert_eq!((cpus(&ledger, "db").as_str(), ledger.containers.exclusive()), ("1-2", &set("1-4")));
        ledger.end_resize(&"db".into(), applied);
        assert_eq!((cpus(&ledger, "db").as_str(), ledger.containers.exclusive()), (exclusive, &set(exclusive)));
    }
}

#[test]
fn a_refusal_is_a_value_and_leaves_only_a_place_in_the_queue() {
    let mut ledger = ledger("cores=4", "{}");
    let Err(Refusal::Shortage(shortage)) = ledger.create(guaranteed("big", 4000)) else { panic!("it was admitted") };
    assert_eq!((shortage.wanted, ledger.containers.count(), ledger.queue.iter().count()), (4, 0, 1));
}
