//! `unpin-all` undoes what corepin did and nothing else, and says so only if it has.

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
    host.corepin.spawn(host.corepin.command(&["unpin-all"]).stderr(std::process::Stdio::null()));
    host.reconnect();
    assert_eq!((host.corepin.wait().code(), host.pod_quota("db")), (Some(1), "max".into()));
}
