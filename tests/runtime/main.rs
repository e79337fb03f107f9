//! The real binary against a real runtime. The tests share the machine's CPUs, so run them one at a time.

mod affinity;
mod chaos;
mod cpu_files;
mod lending;
mod nested;
mod parking;
mod pause;
mod read_only;
mod sandboxes;
#[path = "../support/mod.rs"]
mod support;
mod swap;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::sys::signal::Signal;
use support::node::{Container, Node, SLEEPER, variable};
use support::{Cpus, assert_contains, burstable, guaranteed, list, until};

const MODES: [&str; 2] = ["enforcement: updates", "enforcement: direct"];

/// By the cgroup's file and by the process's own view.
#[track_caller]
fn assert_runs_on(node: &Node, container: &Container, cpus: &Cpus) {
    assert_eq!((&node.cpuset(container), &node.allowed(container)), (cpus, cpus));
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn pin_shrink_exit_grow() {
    for mode in MODES {
        let node = Node::new();
        let corepin = node.started_corepin(mode);
        let neighbour = node.start("neighbour", burstable(500));
        assert_runs_on(&node, &neighbour, &node.online);

        let pinned = node.start("pinned", guaranteed(1000));
        let grant = node.cpuset(&pinned);
        assert!(grant.len() == 1 && !grant.contains(&0), "{grant:?}");
        assert_eq!(pinned.first_cpus(), grant);
        assert_runs_on(&node, &pinned, &grant);
        assert_runs_on(&node, &neighbour, &(&node.online - &grant));
        assert_eq!((pinned.quota(), neighbour.quota()), (None, Some(50_000)));
        assert_eq!(node.exec(&pinned, "echo $COREPIN_CPUS"), list(&grant));
        assert_eq!(node.start("late", burstable(500)).first_cpus(), &node.online - &grant);
        assert_eq!(corepin.run(&["verify"]).code, 0);

        // It exits by itself: only the stop event tells.
        nix::sys::signal::kill(pinned.main_process(), Signal::SIGKILL).unwrap();
        until(node.online.clone(), || node.cpuset(&neighbour));
        assert_runs_on(&node, &neighbour, &node.online);
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_pinned_start_amid_a_burst_of_shared_ones() {
    for mode in MODES {
        let node = Node::new();
        let mut corepin = node.corepin(mode);
        // The audit must not be what puts it right.
        corepin.set("AUDIT_INTERVAL", "3600");
        corepin.start();
        node.await_plugin(&corepin);
        let pods: Vec<_> = (0..8).map(|index| node.pod(&format!("burst-{index}"), &burstable(100))).collect();
        let pinned_pod = node.pod("pinned", &guaranteed(1000));
        for round in 0..6 {
            let (pinned, burst) = std::thread::scope(|scope| {
                let burst: Vec<_> = pods.iter().map(|pod| scope.spawn(|| node.run_in(pod, SLEEPER).unwrap())).collect();
                std::thread::sleep(std::time::Duration::from_millis(20 + round * 40));
                (
                    node.run_in(&pinned_pod, SLEEPER).unwrap(),
                    burst.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>(),
                )
            });
            let grant = node.cpuset(&pinned);
            assert_eq!(grant.len(), 1);
            for container in &burst {
                assert_eq!(node.cpuset(container), &node.online - &grant, "{mode}, round {round}");
            }
            assert_runs_on(&node, &burst[0], &(&node.online - &grant));
            burst.iter().chain([&pinned]).for_each(|container| node.remove(&container.id).unwrap());
        }
        println!("{mode}: {} lost updates were repaired", corepin.log().matches("lost an update").count());
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn failed_and_refused_creates_leak_nothing() {
    let node = Node::new();
    let corepin = node.started_corepin("");
    let neighbour = node.start("neighbour", burstable(500));
    let everything = node.online.len() as i64 * 1000;

    let refusal = node.run_in(&node.pod("greedy", &guaranteed(everything)), SLEEPER).err().unwrap();
    assert_contains(
        &refusal,
        &format!("asked for {} exclusive CPUs, and {}", node.online.len(), node.online.len() - 1),
    );
    assert_runs_on(&node, &neighbour, &node.online);

    // Neither runtime reports this failure. kubelet's next attempt needs the same CPUs.
    let pod = node.pod("broken", &guaranteed(everything - 1000));
    assert!(
        node.create(&pod, &["/missing"]).and_then(|container| node.cri.on("StartContainer", &container.id)).is_err()
    );
    let retried = node.run_in(&pod, SLEEPER).unwrap();
    assert_eq!(node.cpuset(&retried).len(), node.online.len() - 1);
    node.stop(&retried);
    assert!(
        node.create(&pod, &["/missing"]).and_then(|container| node.cri.on("StartContainer", &container.id)).is_err()
    );
    node.delete(&pod).unwrap();
    until(node.online.clone(), || node.cpuset(&neighbour));
    assert_eq!(corepin.status()["pools"]["exclusive"], "");
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_restart_of_either_side_moves_nobody() {
    for mode in MODES {
        let node = Node::new();
        let mut corepin = node.started_corepin(mode);
        let neighbour = node.start("neighbour", burstable(500));
        let pinned = node.start("pinned", guaranteed(1000));
        let grant = node.cpuset(&pinned);
        let rest = &node.online - &grant;

        assert!(corepin.stop(Signal::SIGTERM).success());
        assert_runs_on(&node, &pinned, &grant);
        let stray = node.start("stray", burstable(500));
        assert_runs_on(&node, &stray, &node.online);
        fs::remove_dir_all(corepin.path("state")).unwrap();
        corepin.start();
        node.await_plugin(&corepin);
        [(&pinned, &grant), (&neighbour, &rest), (&stray, &rest)]
            .iter()
            .for_each(|(container, cpus)| assert_runs_on(&node, container, cpus));

        node.kill_runtime();
        node.await_plugin(&corepin);
        [(&pinned, &grant), (&neighbour, &rest), (&stray, &rest)]
            .iter()
            .for_each(|(container, cpus)| assert_runs_on(&node, container, cpus));
        node.stop(&pinned);
        until(node.online.clone(), || node.cpuset(&neighbour));
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn resize_moves_a_container_between_the_pools() {
    for mode in MODES {
        let node = Node::new();
        let mut corepin = node.started_corepin(mode);
        let neighbour = node.start("neighbour", burstable(500));
        let resized = node.start("resized", guaranteed(500));

        node.resize(&resized, &guaranteed(1000)).unwrap();
        let grant = node.cpuset(&resized);
        assert_eq!((grant.len(), resized.quota()), (1, None));
        assert_runs_on(&node, &neighbour, &(&node.online - &grant));
        // A resize of the neighbour must not bring back a cpuset that the runtime still has on record.
        node.resize(&neighbour, &burstable(600)).unwrap();
        assert_runs_on(&node, &neighbour, &(&node.online - &grant));
        node.resize(&resized, &guaranteed(1000).with_memory(128 << 20)).unwrap();
        assert_eq!(resized.quota(), None, "a memory-only resize brought the quota back");
        assert!(node.resize(&resized, &guaranteed(node.online.len() as i64 * 1000)).is_err());

        // CRI-O now reports the size at creation, and only the cgroup knows better.
        corepin.stop(Signal::SIGKILL);
        fs::remove_dir_all(corepin.path("state")).unwrap();
        node.kill_runtime();
        corepin.start();
        node.await_plugin(&corepin);
        assert_runs_on(&node, &resized, &grant);

        node.resize(&resized, &guaranteed(1500)).unwrap();
        assert_eq!(resized.quota(), Some(150_000));
        assert_runs_on(&node, &resized, &node.online);
        assert_runs_on(&node, &neighbour, &node.online);
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn a_reload_and_the_audit_need_no_reply() {
    let node = Node::new();
    let mut corepin = node.corepin("");
    corepin.set("AUDIT_INTERVAL", "0.3");
    corepin.start();
    node.await_plugin(&corepin);
    let neighbour = node.start("neighbour", burstable(500));
    corepin.configure("reserved: {cpus: 0, strict: true}");
    until(&node.online - &[0].into(), || node.cpuset(&neighbour));
    corepin.configure("version: 1");
    until(node.online.clone(), || node.cpuset(&neighbour));

    let pinned = node.start("pinned", guaranteed(1000));
    let grant = node.cpuset(&pinned);
    fs::write(pinned.cgroup("cpuset").join("cpuset.cpus"), list(&node.online)).unwrap();
    pinned.set_pod_quota(100_000);
    until((grant.clone(), None), || (node.cpuset(&pinned), pinned.pod_quota()));
    assert_runs_on(&node, &pinned, &grant);
    corepin.configure("quota: keep");
    until((Some(100_000), Some(100_000)), || (pinned.quota(), pinned.pod_quota()));
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn verify_sees_what_the_audit_has_not() {
    let node = Node::new();
    let mut corepin = node.corepin("");
    corepin.set("AUDIT_INTERVAL", "3600");
    corepin.start();
    node.await_plugin(&corepin);
    let (neighbour, _pinned) = (node.start("neighbour", burstable(500)), node.start("pinned", guaranteed(1000)));
    assert_contains(&corepin.run(&["verify"]).stdout, "may also run on the exclusive CPUs");
    // The one audit that follows a Synchronize may still undo the first attempts.
    until(1, || {
        fs::write(neighbour.cgroup("cpuset").join("cpuset.cpus"), list(&node.online)).unwrap();
        corepin.run(&["verify"]).code
    });
    let doctor = corepin.run(&["doctor"]);
    assert_contains(&doctor.stdout, &format!("{} {}", node.runtime.name, node.runtime.version));
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn unpin_all_works_with_and_without_a_running_corepin() {
    for running in [true, false] {
        let node = Node::new();
        let mut corepin = node.started_corepin("");
        let (neighbour, pinned) = (node.start("neighbour", burstable(500)), node.start("pinned", guaranteed(1000)));
        if !running {
            corepin.stop(Signal::SIGTERM);
        }
        let outcome = corepin.run(&["unpin-all"]);
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        assert_runs_on(&node, &pinned, &node.online);
        assert_runs_on(&node, &neighbour, &node.online);
        assert_eq!((pinned.quota(), pinned.pod_quota()), (Some(100_000), Some(100_000)));
    }
}

#[test]
#[ignore = "needs root and a real runtime: run hack/test"]
fn the_runtime_can_launch_it_as_a_pre_installed_plugin() {
    let node = Node::new();
    let corepin = node.corepin("");
    // The runtime passes no flags, and the defaults would touch the host.
    let settings = corepin
        .environment
        .iter()
        .filter(|(name, _)| name != "COREPIN_CONFIG")
        .map(|(name, value)| format!("{name}='{value}' "));
    let plugin = Path::new(&variable("PLUGIN_DIR")).join("40-corepin");
    fs::write(
        &plugin,
        format!("#!/bin/sh\n{}exec '{}'\n", settings.collect::<String>(), support::corepin::binary().display()),
    )
    .unwrap();
    fs::set_permissions(&plugin, fs::Permissions::from_mode(0o755)).unwrap();
    let config = format!("{}.d/corepin.conf", variable("PLUGIN_DIR"));
    fs::write(&config, "quota: keep").unwrap();
    node.kill_runtime();
    let pinned = node.run_in(&node.pod("pinned", &guaranteed(1000)), SLEEPER);
    [plugin.as_path(), config.as_ref()].iter().for_each(|file| fs::remove_file(file).unwrap());
    node.kill_runtime();

    let pinned = pinned.unwrap();
    assert_eq!((pinned.first_cpus().len(), pinned.quota()), (1, Some(100_000)));
    until(3, || corepin.run(&["status"]).code);
}
