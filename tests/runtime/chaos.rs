//! Many containers in parallel, while corepin and the runtime are killed, reloaded and tampered with.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, RwLock};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::corepin::Corepin;
use crate::support::node::{Container, Node, Pod, SLEEPER};
use crate::support::{best_effort, burstable, guaranteed, list, until};

const SHARED_WORKERS: usize = 4;
const LENDING: &str = "lending: all";

struct Chaos {
    node: Node,
    lifecycles_left: AtomicUsize,
    /// Odd from when a kill begins until corepin gets events again.
    outages: AtomicU64,
    /// Tampering waits while a pinned container starts, and the start has to undo what came before.
    starting: RwLock<()>,
    shared: Mutex<BTreeMap<String, Container>>,
    tally: Mutex<BTreeMap<&'static str, usize>>,
    failed: AtomicBool,
}

/// Ends the other threads when one panics.
struct Watch<'a>(&'a Chaos);

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.0.failed.fetch_or(std::thread::panicking(), SeqCst);
    }
}

impl Chaos {
    fn count(&self, what: &'static str) {
        *self.tally.lock().unwrap().entry(what).or_default() += 1;
    }

    fn goes_on(&self) -> bool {
        self.lifecycles_left.load(SeqCst) > 0 && !self.failed.load(SeqCst)
    }

    /// As kubelet does, nothing new is started until the last instance is gone.
    fn clear(&self, pod: &Pod) {
        use crate::support::cri::{Id, Pods};
        crate::messages! {
            Filter { "3" pod: String = (string), }
            List { "1" filter: Option<Filter> = (message, optional), }
        }
        until(Ok(0), || {
            let left: Vec<Id> = self
                .node
                .cri
                .call::<Pods>("ListContainers", &List { filter: Some(Filter { pod: pod.id.clone() }) })?
                .items;
            left.iter().try_for_each(|container| self.node.remove(&container.id))?;
            Ok::<_, String>(left.len())
        });
    }

    fn work(&self, pod: &Pod, seed: u64, lifecycle: impl Fn(&mut fastrand::Rng) -> Option<()>) {
        let (_watch, mut rng) = (Watch(self), fastrand::Rng::with_seed(seed));
        while self.goes_on() {
            if lifecycle(&mut rng).is_some() {
                let _ = self.lifecycles_left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
                self.count("lifecycles");
            }
            self.clear(pod);
        }
    }

    fn shared_lifecycle(&self, pod: &Pod, rng: &mut fastrand::Rng) -> Option<()> {
        let container = self.node.run_in(pod, if rng.u8(..5) == 0 { "true" } else { SLEEPER }).ok()?;
        self.shared.lock().unwrap().insert(container.id.clone(), container.clone());
        sleep(Duration::from_millis(rng.u64(..700)));
        self.shared.lock().unwrap().remove(&container.id);
        Some(())
    }

    fn pinned_lifecycle(&self, pod: &Pod, rng: &mut fastrand::Rng) -> Option<()> {
        let starting = self.starting.read().unwrap();
        let outages = self.outages.load(SeqCst);
        let pinned = self.node.run_in(pod, SLEEPER).ok()?;
        let cpuset = |other: &Container| {
            Some((other.id.clone(), self.node.try_cpuset(other).filter(|_| other.has_processes())?))
        };
        let neighbours: BTreeMap<_, _> = self.shared.lock().unwrap().values().filter_map(cpuset).collect();
        let grant = self.node.try_cpuset(&pinned)?;
        if outages % 2 == 1 || self.outages.load(SeqCst) != outages {
            return Some(());
        }
        assert_eq!(grant.len(), 1, "a container started unpinned while corepin was connected");
        assert!(
            neighbours.values().all(|cpus| cpus.is_disjoint(&grant)),
            "overlap at the start of {} on {grant:?}: {neighbours:?}",
            pinned.id
        );
        self.count("pinned starts checked for overlap");
        drop(starting);
        // Now and then it stays for long enough to lend.
        let longest = if rng.u8(..8) == 0 { 1200 } else { 60 };
        for _ in 0..rng.usize(..longest) {
            sleep(Duration::from_millis(10));
            assert!(self.node.try_cpuset(&pinned).is_none_or(|cpus| cpus == grant), "a grant moved");
        }
        assert!(pinned.try_first_cpus().is_none_or(|cpus| cpus == grant), "a workload began outside its grant");
        Some(())
    }

    fn misbehave(&self, corepin: &mut Corepin, rng: &mut fastrand::Rng) {
        let roll = rng.u8(..10);
        match roll {
            ..3 => {
                self.outages.fetch_add(1, SeqCst);
                if roll == 0 {
                    self.node.kill_runtime();
                    self.count("kills of the runtime");
                } else {
                    corepin.stop(Signal::SIGKILL);
                    if roll == 1 {
                        fs::remove_dir_all(corepin.path("state")).unwrap();
                    }
                    sleep(Duration::from_millis(rng.u64(..300)));
                    // Without the state file there is no last good configuration to fall back on.
                    corepin.configure(LENDING);
                    corepin.start();
                    self.count("kills of corepin");
                }
                self.node.await_plugin(corepin);
                self.outages.fetch_add(1, SeqCst);
            }
            3..6 => {
                let configs = [
                    "enforcement: updates",
                    "enforcement: direct",
                    "enforcement: direct\npartitions: root",
                    "quota: keep",
                    "shared: {locality: numa}",
                    "quota: kep",
                ];
                // Turning partitions on for the first time registers corepin anew.
                let config = rng.choice(configs).unwrap();
                let reconnects = config.contains("partitions")
                    && corepin.status()["capabilities"].as_array().is_some_and(Vec::is_empty);
                self.outages.fetch_add(reconnects.into(), SeqCst);
                corepin.configure(&format!("{LENDING}\n{config}"));
                if reconnects {
                    until(true, || corepin.status()["capabilities"].as_array().is_some_and(|kept| !kept.is_empty()));
                    self.node.await_plugin(corepin);
                    self.outages.fetch_add(1, SeqCst);
                }
                self.count("reloads");
            }
            _ => {
                let _nobody_starts = self.starting.write().unwrap();
                if let Some(victim) = self.shared.lock().unwrap().values().next() {
                    let _ = fs::write(victim.cgroup("cpuset").join("cpuset.cpus"), list(&self.node.online));
                    self.count("cgroups tampered with");
                }
            }
        }
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/chaos"]
fn chaos() {
    let number = |name: &str, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (lifecycles, seed) = (number("COREPIN_CHAOS_LIFECYCLES", 100), number("COREPIN_CHAOS_SEED", 1) as u64);
    let chaos = Chaos {
        node: Node::new(),
        lifecycles_left: lifecycles.into(),
        outages: 0.into(),
        starting: RwLock::default(),
        shared: Mutex::default(),
        tally: Mutex::default(),
        failed: false.into(),
    };
    let node = &chaos.node;
    let mut corepin = node.started_corepin(LENDING);
    let witness = node.start("witness", burstable(100));
    let borrower = node.start("borrower", best_effort());
    chaos.shared.lock().unwrap().insert(borrower.id.clone(), borrower.clone());
    let pinned_pods: Vec<Pod> =
        (1..node.online.len().min(4)).map(|index| node.pod(&format!("pinned-{index}"), &guaranteed(1000))).collect();
    let shared_pods: Vec<Pod> =
        (0..SHARED_WORKERS).map(|index| node.pod(&format!("shared-{index}"), &burstable(100))).collect();

    std::thread::scope(|scope| {
        let (chaos, _watch, mut rng) = (&chaos, Watch(&chaos), fastrand::Rng::with_seed(seed));
        for pod in &pinned_pods {
            let seed = rng.u64(..);
            scope.spawn(move || chaos.work(pod, seed, |rng| chaos.pinned_lifecycle(pod, rng)));
        }
        for pod in &shared_pods {
            let seed = rng.u64(..);
            scope.spawn(move || chaos.work(pod, seed, |rng| chaos.shared_lifecycle(pod, rng)));
        }
        while chaos.goes_on() {
            sleep(Duration::from_millis(rng.u64(200..1500)));
            if rng.u8(..10) == 0 {
                // A reload or a kill ends every loan, so a loan needs a calm spell to begin.
                sleep(Duration::from_secs(7));
            }
            if corepin.status()["pools"]["lent"] != "" {
                chaos.count("faults during a loan");
            }
            chaos.misbehave(&mut corepin, &mut rng);
        }
    });

    // Nothing has leaked if the witness gets everything back, and one container can then have it all.
    pinned_pods.iter().for_each(|pod| node.delete(pod).unwrap());
    until(node.online.clone(), || node.cpuset(&witness));
    let last = node.start("last", guaranteed((node.online.len() as i64 - 1) * 1000));
    assert_eq!((node.allowed(&last).len(), node.allowed(&witness).len()), (node.online.len() - 1, 1));
    let tally = chaos.tally.lock().unwrap();
    println!("seed {seed}: {tally:#?}");
    assert!(tally.contains_key("pinned starts checked for overlap"));
}
