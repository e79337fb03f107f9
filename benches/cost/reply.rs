//! The reply to a pinned create, against the cgroup writes that it cannot do without.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use prost::Message;

use crate::Samples;
use crate::support::host::Host;
use crate::support::nri::Created;
use crate::support::{burstable, cpus, guaranteed, list};
use crate::wire::{self, CPUS_512};

const NEIGHBOURS: usize = 250;
const TURNS: usize = 200;

pub fn run() {
    let mut host = Host::new(CPUS_512, "");
    let mut files = Vec::new();
    for index in 0..NEIGHBOURS {
        let name = format!("web-{index}");
        let instance = wire::prepare(&mut host, &name, &burstable(100));
        files.push(instance.cgroup.join("cpuset.cpus"));
        host.launch(&name, instance).unwrap();
    }

    let whole_pool = list(&CPUS_512.all());
    let mut replies = Samples::default();
    let mut bare_writes = Samples::default();
    for turn in 0..TURNS {
        let smaller_pool = create_and_delete(&mut host, &format!("pinned-{turn}"), &files, &mut replies);
        // Or the next create would have nothing to write.
        assert_all_hold(&read_all(&files), &whole_pool, "after the stop");

        bare_writes.time(|| write_all(&files, &smaller_pool));
        write_all(&files, &whole_pool);
    }

    let cpu_count = CPUS_512.all().len();
    println!("| CPUs | Neighbours | Bare cgroup writes | Reply to a pinned create | Ratio |");
    println!("|--:|--:|--:|--:|--:|");
    println!("| {cpu_count} | {NEIGHBOURS} | {bare_writes} | {replies} | {:.2} |", replies.ratio_to(&bare_writes));
    println!();
}

/// Times the create, and returns the cpuset that it left to the neighbours.
fn create_and_delete(host: &mut Host, name: &str, files: &[PathBuf], replies: &mut Samples) -> String {
    let instance = wire::prepare(host, name, &guaranteed(4000));
    let (reply, time) = wire::exchange(host, "CreateContainer", &instance.request());
    // corepin is paused while the files are read, so that writes after the reply do not pass for writes before it.
    host.corepin.signal(Signal::SIGSTOP);
    let at_reply = read_all(files);
    host.corepin.signal(Signal::SIGCONT);
    replies.add(time);

    let reply = Created::decode(&*reply).unwrap();
    let grant = cpus(&reply.adjust.unwrap().linux.unwrap().resources.unwrap().cpu.unwrap().cpus);
    assert_eq!(grant.len(), 4);
    let smaller_pool = list(&(&CPUS_512.all() - &grant));
    assert_all_hold(&at_reply, &smaller_pool, "when the create was answered");

    host.runtime.apply(&reply.updates, None);
    host.runtime.instances.insert(name.into(), instance);
    host.delete(name);
    smaller_pool
}

fn write_all(files: &[PathBuf], cpuset: &str) {
    for file in files {
        fs::write(file, cpuset).unwrap();
    }
}

fn read_all(files: &[PathBuf]) -> Vec<String> {
    files.iter().map(|file| fs::read_to_string(file).unwrap()).collect()
}

fn assert_all_hold(cpusets: &[String], wanted: &str, when: &str) {
    for cpuset in cpusets {
        assert_eq!(cpuset.trim(), wanted, "a neighbour's cpuset {when}");
    }
}
