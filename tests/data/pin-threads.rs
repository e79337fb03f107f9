//! A workload whose threads pin themselves, for `hack/lib/numa-mounts.sh`. It ends on a file that is missing or partial.
//!
//! `pin-threads follow` keeps a thread on each CPU in `/run/corepin/exclusive`, and the main thread on the shared ones.
//! `pin-threads vm` does as virt-launcher does: it reads its cpuset once, and pins a vCPU to each CPU but the last.

use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, fs, process};

const EXCLUSIVE: &str = "/run/corepin/exclusive";
const SHARED: &str = "/run/corepin/shared";
const PAUSE: Duration = Duration::from_millis(500);

unsafe extern "C" {
    fn sched_setaffinity(thread: i32, mask_bytes: usize, mask: *const u64) -> i32;
}

fn read_cpus(path: &str) -> Vec<usize> {
    let text = fs::read_to_string(path).expect(path);
    let list = text.strip_suffix('\n').expect("a partial file");
    let mut cpus = Vec::new();
    for range in list.split_terminator(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(low.parse::<usize>().unwrap()..=high.parse().unwrap());
    }
    cpus
}

/// It fails if a resize has taken the CPUs since they were read. The next round then mends that.
fn pin_this_thread(cpus: &[usize]) {
    let mask: u64 = cpus.iter().map(|cpu| 1 << cpu).sum();
    // SAFETY: the pointer is to as many bytes as the call is told.
    unsafe { sched_setaffinity(0, size_of_val(&mask), &mask) };
}

fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    thread::Builder::new().name(name).spawn(work).unwrap()
}

fn follow() {
    let mut workers: Vec<JoinHandle<()>> = Vec::new();
    loop {
        // Those past the end of the list have returned.
        workers.retain(|worker| !worker.is_finished());
        for index in workers.len()..read_cpus(EXCLUSIVE).len() {
            workers.push(spawn("hot".into(), move || {
                while let Some(cpu) = read_cpus(EXCLUSIVE).get(index) {
                    pin_this_thread(&[*cpu]);
                    thread::sleep(PAUSE);
                }
            }));
        }
        let shared = read_cpus(SHARED);
        pin_this_thread(&if shared.is_empty() { read_cpus(EXCLUSIVE) } else { shared });
        thread::sleep(PAUSE);
    }
}

fn virtual_machine() {
    let mut cpus = read_cpus("/sys/fs/cgroup/cpuset.cpus.effective");
    cpus.pop();
    for (index, cpu) in cpus.into_iter().enumerate() {
        spawn(format!("CPU {index}/KVM"), move || {
            pin_this_thread(&[cpu]);
            thread::sleep(Duration::MAX);
        });
    }
    thread::sleep(Duration::MAX);
}

fn main() {
    match env::args().nth(1).as_deref() {
        Some("follow") => follow(),
        Some("vm") => virtual_machine(),
        _ => process::exit(2),
    }
}
