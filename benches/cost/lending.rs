//! How soon a loan is recalled, and what watching the owners costs.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use crate::support::host::Host;
use crate::support::machine::put;
use crate::support::node::Node;
use crate::support::{best_effort, guaranteed, until};
use crate::wire::CPUS_512;
use crate::{Samples, idle};

const RECALLS: usize = 200;
const OWNERS: usize = 32;
const BORROWERS: usize = 100;
const WATCH: Duration = Duration::from_secs(20);

/// On a real containerd. The owner is a busy loop that is stopped, and turns busy with SIGCONT.
pub fn recall() {
    let node = Node::new();
    let mut corepin = node.started_corepin("lending: all");
    let owner = node.run_in(&node.pod("owner", &guaranteed(1000)), "while :; do :; done").unwrap();
    let borrower = node.start("batch", best_effort());
    let pid = owner.main_process();
    let (mut samples, mut rng) = (Samples::default(), fastrand::Rng::with_seed(1));
    for _ in 0..RECALLS {
        kill(pid, Signal::SIGSTOP).unwrap();
        until(node.online.clone(), || node.cpuset(&borrower));
        // At any point between two of corepin's readings.
        std::thread::sleep(Duration::from_millis(rng.u64(200..300)));
        samples.time(|| {
            kill(pid, Signal::SIGCONT).unwrap();
            while node.cpuset(&borrower) == node.online {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        // A restart forgets the recall, which would double the wait for the next loan.
        corepin.stop(Signal::SIGTERM);
        corepin.start();
        node.await_plugin(&corepin);
    }
    println!(
        "From an owner turning busy until its borrower has left: {samples}, p99 {:.0} ms, at most {:.0} ms in {RECALLS} recalls.\n",
        samples.quantile(0.99),
        samples.quantile(1.0)
    );
}

/// On the stand-in runtime, since no machine at hand has CPUs for so many owners.
pub fn cost() {
    println!("| {OWNERS} owners, {BORROWERS} borrowers | corepin's share of one CPU | Ratio |\n|---|--:|--:|");
    let mut baseline = None;
    for lending in ["none", "all"] {
        let mut host = Host::new(CPUS_512, &format!("lending: {lending}"));
        (0..OWNERS).for_each(|index| _ = host.start(&format!("owner-{index}"), guaranteed(4000)));
        (0..BORROWERS).for_each(|index| _ = host.start(&format!("batch-{index}"), best_effort()));
        for instance in host.runtime.instances.values() {
            put(instance.cgroup.join("cpu.stat"), "usage_usec 0\nuser_usec 0\nsystem_usec 0\n");
            put(instance.cgroup.join("cpu.pressure"), "some avg10=0.00 avg60=0.00 avg300=0.00 total=0\n");
        }
        until(lending == "all", || host.cpus("batch-0") == "0-511");
        let (began, before) = (Instant::now(), idle::usage(&host.corepin).cpu_nanos);
        std::thread::sleep(WATCH);
        let percent = (idle::usage(&host.corepin).cpu_nanos - before) / began.elapsed().as_nanos() as f64 * 100.0;
        println!("| `lending: {lending}` | {percent:.2}% | {:.1} |", percent / *baseline.get_or_insert(percent));
    }
    println!();
}
