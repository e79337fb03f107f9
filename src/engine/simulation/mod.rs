//! The engine against a model runtime that has the faults of containerd and CRI-O.
//!
//! Each seed is one node's life. `COREPIN_SIMULATION_SEED` replays one with a trace.
//! `COREPIN_SIMULATION_EVENTS` sets how many events to run in all, and
//! `COREPIN_SIMULATION_FIRST_SEED` where to begin, so that a long run can be split.
//! `COREPIN_SIMULATION_FAILURES` is after how many failed seeds to stop. More than one show if there are other kinds.

mod areas;
mod claims;
mod fences;
mod handover;
mod kubelet;
pub(super) mod node;
mod outputs;
mod pools;
mod promises;
mod rest;
mod runtime;
mod sandboxes;
mod settings;
mod world;

use areas::{Area, Sight};
use strum::VariantArray;
use world::World;

const STEPS_PER_SEED: usize = 600;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

fn live(world: &mut World) {
    world.connect();
    if world.has(Area::Takeover) {
        world.live_under_kubelet();
    }
    for step in 1..=STEPS_PER_SEED {
        world.step();
        world.check();
        if step % 150 == 0 {
            world.come_to_rest();
        }
    }
    if world.has(Area::UnpinAll) {
        world.unpin_all();
    } else {
        world.make_lenders_busy();
    }
}

/// Seeds of the long run that have found a fault. They keep their meaning until the model draws its numbers otherwise.
#[test]
fn seeds_that_found_faults_pass() {
    for seed in [3149, 3554, 4906, 5989, 7478, 10358, 10921, 18708, 20036, 33163, 40811, 42779] {
        live(&mut World::new(seed, false));
    }
}

/// Few seeds have a late write by systemd that matters (916), or a requester that only its cpuset shows (9300).
/// `hack/plant-faults` fails if these stop doing so.
#[test]
fn seeds_with_rare_cases_pass() {
    for seed in [916, 9300] {
        live(&mut World::new(seed, false));
    }
}

#[test]
fn the_promises_hold_under_faults() {
    let replay = variable("COREPIN_SIMULATION_SEED");
    let goal = variable("COREPIN_SIMULATION_EVENTS").unwrap_or(60_000);
    let most_failures = variable("COREPIN_SIMULATION_FAILURES").unwrap_or(1);
    let (mut events, mut pinned_starts, mut failures) = (0, 0, 0);
    let mut seen = std::collections::BTreeMap::new();
    let first_seed = replay.or(variable("COREPIN_SIMULATION_FIRST_SEED")).unwrap_or(0);
    for seed in first_seed.. {
        let mut world = World::new(seed, replay.is_some());
        let life = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| live(&mut world)));
        if life.is_err() {
            println!("replay it with: COREPIN_SIMULATION_SEED={seed} cargo test --lib under_faults");
            failures += 1;
        }
        events += world.events;
        pinned_starts += world.pinned_starts;
        for sight in &world.sights {
            *seen.entry(*sight).or_insert(0) += 1;
        }
        if replay.is_some() || events >= goal || failures == most_failures {
            println!(
                "{events} events and {pinned_starts} pinned starts, up to seed {seed}; seeds with each of {seen:?}"
            );
            break;
        }
    }
    assert_eq!(failures, 0, "a promise was broken");
    assert!(replay.is_some() || pinned_starts > events / 100, "the simulation hardly pins anything");
    assert!(replay.is_some() || seen.len() == Sight::VARIANTS.len(), "of {:?} it saw only {seen:?}", Sight::VARIANTS);
}
