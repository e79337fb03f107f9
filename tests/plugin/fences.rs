//! Fences around the host and kubelet's two classes of pods, and `smt: one-thread`.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::{CONTAINERD, CRIO};
use crate::support::{assert_contains, best_effort, burstable, guaranteed, until};

const HOST: [&str; 3] = ["system.slice", "user.slice", "init.scope"];

pub fn set_cpuset(host: &Host, cgroup: &str, cpus: &str) {
    put(host.corepin.path("cgroup").join(cgroup).join("cpuset.cpus"), cpus);
}

pub fn cpuset(host: &Host, cgroup: &str) -> String {
    fs::read_to_string(host.corepin.path("cgroup").join(cgroup).join("cpuset.cpus")).unwrap().trim().to_owned()
}

fn node(config: &str) -> Host {
    let mut host = Host::before_corepin(CONTAINERD, W8, config);
    host.corepin.set("AUDIT_INTERVAL", "0.2");
    HOST.iter().for_each(|cgroup| set_cpuset(&host, cgroup, ""));
    host.start_corepin();
    host.start("web", burstable(500));
    host.start("batch", best_effort());
    host
}

fn fences(host: &Host) -> String {
    let all = HOST.into_iter().chain(["kubepods/burstable", "kubepods/besteffort"]);
    all.map(|cgroup| cpuset(host, cgroup)).collect::<Vec<_>>().join(" | ")
}

const NONE: &str = " |  |  |  | ";

#[test]
fn fences_are_up_when_a_pinned_creation_is_answered_and_end_with_the_last_grant() {
    let mut host = node("");
    assert_eq!(fences(&host), NONE);
    let db = host.runtime.prepare("db", &guaranteed(2000));
    host.runtime.create("db", db).unwrap();
    assert_eq!(fences(&host), ["0-1,4-7"; 5].join(" | "));
    host.runtime.make_cgroup("db");
    host.runtime.start_hook("db");
    host.runtime.run("db");

    host.resize("db", 3000).unwrap();
    assert_eq!(fences(&host), ["0,4-7"; 5].join(" | "));
    assert_eq!(host.corepin.status()["troubles"], serde_json::json!([]));
    host.stop("db");
    assert_eq!(fences(&host), NONE);
    until(false, || host.corepin.path("corepin-fences.json").exists());
}

#[test]
fn the_administrators_cpuset_is_kept_to_and_comes_back_even_without_the_state_directory() {
    let mut host = node("unfenced: [init.scope]");
    set_cpuset(&host, "user.slice", "0-4");
    host.start("db", guaranteed(2000));
    assert_eq!(HOST.map(|cgroup| cpuset(&host, cgroup)), ["0-1,4-7", "0-1,4", ""]);
    set_cpuset(&host, "user.slice", "1-3,6-7");
    until("1,6-7", || cpuset(&host, "user.slice"));

    host.crash_and_lose_state();
    assert_eq!(cpuset(&host, "system.slice"), "0-1,4-7");
    host.runtime.exit("db");
    host.start_corepin();
    assert_eq!(HOST.map(|cgroup| cpuset(&host, cgroup)), ["", "1-3,6-7", ""]);
}

#[test]
fn the_host_keeps_two_cpus_and_that_is_reported() {
    let mut host = node("");
    assert_eq!(host.start("db", guaranteed(7000)), "1-7");
    assert_eq!(fences(&host), "0-1 | 0-1 | 0-1 | 0 | 0");
    assert_contains(&host.corepin.trouble("FenceIncomplete"), "it may run on the exclusive CPUs 1; reserve two CPUs");
}

#[test]
fn a_service_that_is_bound_to_exclusive_cpus_stays_on_them_and_is_named() {
    let mut host = node("");
    set_cpuset(&host, "system.slice/ovs.service", "2");
    put(host.corepin.path("cgroup/user.slice/rt.service/cgroup.procs"), "77\n78\n");
    put(host.corepin.path("proc/77/status"), "Cpus_allowed_list:\t3\n");
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    assert_eq!(HOST.map(|cgroup| cpuset(&host, cgroup)), ["0-2,4-7", "0-1,3-7", "0-1,4-7"]);
    let trouble = host.corepin.trouble("FenceIncomplete");
    assert_contains(&trouble, "/system.slice/ovs.service is bound to the exclusive CPUs 2");
    assert_contains(&trouble, "/user.slice/rt.service is bound to the exclusive CPUs 3");

    set_cpuset(&host, "system.slice/ovs.service", "0");
    until("0-1,4-7", || cpuset(&host, "system.slice"));
}

#[test]
fn a_burstable_pod_with_a_grant_is_let_through_its_own_fence_only() {
    let mut host = node("trustedNamespaces: [default]");
    host.start("db", guaranteed(2000));
    let opted_in = burstable(2000).annotated("pool.corepin.nri", "exclusive");
    assert_eq!(host.start("cache", opted_in), "4-5");
    assert_eq!(fences(&host), "0-1,6-7 | 0-1,6-7 | 0-1,6-7 | 0-1,4-7 | 0-1,6-7");
}

#[test]
fn fences_follow_a_reload_and_hotplug_and_end_at_unpin_all() {
    let mut host = node("");
    host.start("db", guaranteed(2000));
    host.reload("fences: pods");
    assert_eq!(fences(&host), " |  |  | 0-1,4-7 | 0-1,4-7");
    host.reload("fences: none");
    assert_eq!(fences(&host), NONE);
    host.reload("fences: all");
    host.set_online("0-6");
    until(["0-1,4-6"; 5].join(" | "), || fences(&host));
    assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
    assert_eq!(fences(&host), NONE);
}

#[test]
fn deleting_only_the_files_is_refused_while_a_fence_stands() {
    let mut host = node("");
    host.start("db", guaranteed(2000));
    host.corepin.stop(Signal::SIGKILL);
    assert_contains(&host.corepin.run(&["uninstall", "--files-only"]).stderr, "is still fenced");
    assert!(host.corepin.path("corepin-fences.json").exists());
}

#[test]
fn kubelets_slices_are_found_under_the_systemd_driver() {
    let mut host = Host::on(CRIO, W8, "");
    host.start("web", burstable(500));
    host.start("db", guaranteed(2000));
    assert_eq!(cpuset(&host, "kubepods.slice/kubepods-burstable.slice"), "0-1,4-7");
}

#[test]
fn a_fence_that_could_not_be_undone_is_not_made() {
    let mut host = node("");
    fs::create_dir(host.corepin.path("corepin-fences.tmp")).unwrap();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    assert_eq!(fences(&host), NONE);
    assert_contains(&host.corepin.trouble("FencesUnavailable"), "cannot save");
    fs::remove_dir(host.corepin.path("corepin-fences.tmp")).unwrap();
    until("0-1,4-7", || cpuset(&host, "system.slice"));
}

#[test]
fn on_cgroup_v1_there_are_none_and_that_is_no_trouble() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    fs::create_dir(host.corepin.path("cgroup/cpuset")).unwrap();
    host.start_corepin();
    let status = host.corepin.run(&["status"]);
    assert_contains(&status.stdout, "fences none (they need a writable cgroup v2)");
    assert_eq!(status.code, 0);
}

#[test]
fn top_and_verify_name_who_else_has_run_on_a_pinned_containers_cpus() {
    let mut host = node("");
    host.start("db", guaranteed(2000));
    let own = host.runtime.instances["db"].cgroup.display().to_string();
    let threads = [(1, "db", 2, &*own), (2, "backup", 3, "/system.slice"), (3, "sshd", 5, "/system.slice")];
    let run_for = |millis: u64| {
        for (pid, name, cpu, cgroup) in threads {
            let dir = host.corepin.path(&format!("proc/{pid}/task/{pid}"));
            put(dir.join("stat"), format!("{pid} ({name}) S {}{cpu} 0", "0 ".repeat(35)));
            put(dir.join("cgroup"), format!("0::{cgroup}"));
            put(dir.join("../../comm"), name);
            put(dir.join("schedstat"), format!("{} 0 0", millis * 1_000_000));
        }
    };
    run_for(0);
    for arguments in [&["top", "--once", "--interval", "0.5"][..], &["verify"]] {
        let mut command = host.corepin.command(arguments).stdout(std::process::Stdio::piped()).spawn().unwrap();
        let mut millis = 0;
        while command.try_wait().unwrap().is_none() {
            millis += 1;
            run_for(millis);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        let text = String::from_utf8(command.wait_with_output().unwrap().stdout).unwrap();
        assert_contains(&text, "these also ran on its CPUs: backup (");
        assert!(!text.contains("sshd") && !text.contains("db ("), "{text}");
        run_for(0);
    }
}

#[test]
fn one_thread_holds_whole_cores_and_runs_on_one_thread_of_each_through_a_reload_and_a_crash() {
    let mut host = node("placement: {smt: one-thread}");
    assert_eq!(host.start("db", guaranteed(4000)), "2,4");
    assert!(host.runtime.instances["db"].container.env.contains(&"COREPIN_CPUS=2,4".into()));
    assert_eq!([host.exclusive(), host.cpus("web"), cpuset(&host, "system.slice")], ["2-5", "0-1,6-7", "0-1,6-7"]);
    assert_contains(&host.try_start("odd", guaranteed(1000)).unwrap_err(), "in whole cores of 2 threads");

    host.crash_and_lose_state();
    host.start_corepin();
    assert_eq!([host.exclusive(), host.cpus("db")], ["2-5", "2,4"]);
    assert_eq!(host.resize("db", 2000).unwrap(), "2");
    host.reload("version: 1");
    host.restart_corepin();
    assert_eq!([host.exclusive(), host.cpus("db")], ["2-3", "2"]);
    assert_eq!(host.start("cache", guaranteed(2000).annotated("smt.corepin.nri", "one-thread")), "4");
    assert_eq!(host.corepin.run(&["verify"]).code, 0);
}
