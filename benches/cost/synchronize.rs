//! How the time of a Synchronize grows with the number of containers.

use std::time::Duration;

use prost::Message;

use crate::Samples;
use crate::support::host::Host;
use crate::support::machine::Machine;
use crate::support::nri::{Synchronize, Synchronized};
use crate::support::stand_in::CONTAINERD;
use crate::support::{Cpus, burstable, cpus, guaranteed};
use crate::wire::{self, CPUS_512, CPUS_8192};

const FEW: usize = 800;
const MANY: usize = 10 * FEW;
/// The sizes take turns, so that a slow minute hits them all.
const TURNS: usize = 5;
/// A runtime splits a listing that is past 4 MiB. This many containers are about 2 MiB.
const CONTAINERS_PER_MESSAGE: usize = 1250;

struct Case {
    machine: Machine,
    containers: usize,
    /// So many of the containers ask for a CPU of their own.
    pinned: usize,
    /// The containers were started while corepin was down, and have to be placed.
    placing: Samples,
    /// The containers already run on their CPUs.
    restart: Samples,
}

impl Case {
    fn new(machine: Machine, containers: usize, pinned: usize) -> Self {
        Self { machine, containers, pinned, placing: Samples::default(), restart: Samples::default() }
    }

    /// The cells that say what was measured.
    fn heading(&self) -> String {
        format!("{} | {} | {}", self.machine.all().len(), self.containers, self.pinned)
    }
}

pub fn run() {
    let mut few = Case::new(CPUS_8192, FEW, FEW);
    let mut many = Case::new(CPUS_8192, MANY, MANY);
    let mut ordinary = Case::new(CPUS_512, 250, 5);
    for _ in 0..TURNS {
        one_turn(&mut few);
        one_turn(&mut many);
        one_turn(&mut ordinary);
    }

    println!(
        "| CPUs | Containers | Pinned | Synchronize, already on their CPUs | Ratio | Synchronize, to be placed | Ratio |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    for case in [&few, &many] {
        let Case { restart, placing, .. } = case;
        let restart_ratio = restart.ratio_to(&few.restart);
        let placing_ratio = placing.ratio_to(&few.placing);
        println!("| {} | {restart} | {restart_ratio:.1} | {placing} | {placing_ratio:.1} |", case.heading());
    }
    println!("| {} | {} | - | {} | - |", ordinary.heading(), ordinary.restart, ordinary.placing);
    println!();
}

fn one_turn(case: &mut Case) {
    let mut host = Host::before_corepin(CONTAINERD, case.machine, "");
    let names: Vec<String> = (0..case.containers).map(|index| format!("app-{index}")).collect();
    for (index, name) in names.iter().enumerate() {
        let ask = if index < case.pinned { guaranteed(1000) } else { burstable(100) };
        let instance = wire::prepare(&mut host, name, &ask);
        // Not `Host::launch`, which waits for a cpuset that nobody writes while corepin is down.
        host.runtime.create(name, instance).unwrap();
        host.runtime.make_cgroup(name);
        host.runtime.run(name);
    }
    let pinned = &names[..case.pinned];

    case.placing.add(start_and_synchronize(&mut host));
    let placed = checked_grants(&host, pinned);

    host.stop_corepin();
    case.restart.add(start_and_synchronize(&mut host));
    assert!(checked_grants(&host, pinned) == placed, "the restart moved a container");
}

/// Returns the time of all the messages of the Synchronize together.
fn start_and_synchronize(host: &mut Host) -> Duration {
    host.corepin.start();
    host.runtime.register();
    let Synchronize { pods, containers, .. } = host.runtime.listing();
    let mut total = Duration::ZERO;
    for part in containers.chunks(CONTAINERS_PER_MESSAGE) {
        let message = Synchronize { pods: Vec::new(), containers: part.into(), more: true };
        let (_, time) = wire::exchange(host, "Synchronize", &message);
        total += time;
    }
    let last = Synchronize { pods, containers: Vec::new(), more: false };
    let (reply, time) = wire::exchange(host, "Synchronize", &last);
    host.runtime.apply(&Synchronized::decode(&*reply).unwrap().updates, None);
    total + time
}

/// Each container's CPU by its cgroup. Checks that all are pinned, so that no figure is that of doing nothing.
fn checked_grants(host: &Host, names: &[String]) -> Vec<usize> {
    let mut grants = Vec::new();
    for name in names {
        let cpuset = host.cpus(name);
        let Ok(cpu) = cpuset.parse() else { panic!("{name} runs on {cpuset}, not on one CPU") };
        grants.push(cpu);
    }
    let granted: Cpus = grants.iter().copied().collect();
    assert_eq!(granted.len(), names.len(), "containers share a CPU");
    assert!(cpus(&host.exclusive()) == granted, "corepin's exclusive pool is not what the cgroups hold");
    grants
}
