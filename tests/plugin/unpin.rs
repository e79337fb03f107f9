//! `unpin-all` undoes what corepin did and nothing else, and says so only if it has.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, until};

#[test]
fn partitions_that_are_not_corepins_stay() {
    for (config, made_by_others) in [("", "db"), ("partitions: root", "web")] {
        let mut host = Host::before_corepin(CONTAINERD, W8, config);
        host.start("web", burstable(500));
        host.start("db", guaranteed(2000));
        let levels = ["", "../", "../../", "../../../"];
        for (name, depth) in [("db", 3), ("web", 4)] {
            for level in &levels[..depth] {
                host.tamper(name, &format!("{level}cpuset.cpus.exclusive"), "\n");
                host.tamper(name, &format!("{level}cpuset.cpus.partition"), "member");
            }
        }
        let depth = if made_by_others == "db" { 3 } else { 4 };
        let lists = levels[..depth].iter().map(|level| format!("{level}cpuset.cpus.exclusive"));
        for list in lists.clone() {
            host.tamper(made_by_others, &list, "7");
        }
        host.tamper(made_by_others, "cpuset.cpus.partition", "isolated");
        host.start_corepin();
        if !config.is_empty() {
            until("2-3,7", || host.file("db", "../../cpuset.cpus.exclusive"));
        }

        assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
        assert_eq!(host.file(made_by_others, "cpuset.cpus.partition"), "isolated");
        for list in lists {
            assert_eq!(host.file(made_by_others, &list), "7");
        }
    }
}

#[test]
fn it_fails_when_it_cannot_reach_the_cgroups() {
    for (root, cause) in
        [("nowhere", "no cgroups are mounted"), ("elsewhere", "cannot find the cgroups of 1 container")]
    {
        let mut host = Host::before_corepin(CONTAINERD, W8, "");
        put(host.corepin.path("elsewhere/cgroup.controllers"), "cpuset cpu");
        host.corepin.set("CGROUP_ROOT", host.corepin.path(root).to_str().unwrap());
        host.start_corepin();
        host.start("db", guaranteed(2000));
        let outcome = host.corepin.run(&["unpin-all"]);
        assert_eq!((outcome.code, &*outcome.stdout, host.cpus("db")), (1, "", "2-3".into()));
        assert_contains(&outcome.stderr, cause);
    }
}

#[test]
fn without_a_running_corepin_it_fails_too_when_a_pods_quota_is_out_of_reach() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    host.stop_corepin();
    host.corepin.set("CGROUP_ROOT", "/nonexistent");
    host.corepin.spawn(host.corepin.command(&["unpin-all"]).stderr(Stdio::null()));
    host.reconnect();
    assert_eq!((host.corepin.wait().code(), host.pod_quota("db")), (Some(1), "max".into()));
}

fn uninstall(host: &mut Host) {
    host.corepin.spawn(host.corepin.command(&["uninstall"]).stdout(Stdio::null()).stderr(Stdio::null()));
}

fn files_in(dir: PathBuf) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn uninstall_leaves_no_pin_quota_steered_interrupt_or_file_even_with_a_bad_configuration() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "interrupts: steer");
    let interrupt = host.corepin.path("proc/irq/24/smp_affinity_list");
    put(&interrupt, "0-7");
    host.start_corepin();
    host.start("web", burstable(500));
    host.start("db", guaranteed(2000));
    until("0-1,4-7", || fs::read_to_string(&interrupt).unwrap());
    assert_contains(&host.corepin.run(&["uninstall", "--files-only"]).stderr, "have not been given back");
    host.stop_corepin();

    host.corepin.configure("no: such key");
    put(host.corepin.path("state/state.json.aside-1"), "");
    uninstall(&mut host);
    host.reconnect();
    assert!(host.corepin.wait().success());
    assert_eq!([host.cpus("db"), host.cpus("web"), fs::read_to_string(&interrupt).unwrap()], ["0-7"; 3]);
    assert_eq!([host.quota("db"), host.pod_quota("db")], ["200000"; 2]);
    assert!(!host.corepin.path("state").exists() && !host.corepin.path("nri.sock.corepin-lock").exists());
}

#[test]
fn uninstall_leaves_kubelets_pins_and_other_peoples_files() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    let refusal = host.corepin.run(&["uninstall", "--files-only"]);
    assert_eq!(refusal.code, 1);
    assert_contains(&refusal.stderr, "stop it first");
    host.stop_corepin();

    host.set_kubelet_policy("static");
    put(host.corepin.path("state/state.db"), "");
    uninstall(&mut host);
    assert!(host.corepin.wait().success());
    assert_eq!((host.cpus("db"), files_in(host.corepin.path("state"))), ("2-3".into(), vec!["state.db".into()]));
}
