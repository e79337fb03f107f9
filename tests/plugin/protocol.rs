//! The wire, and the ways in which runtimes differ from what one would expect.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use crate::support::corepin::Corepin;
use crate::support::host::Host;
use crate::support::machine::{Machine, W8};
use crate::support::nri::{self, Wire};
use crate::support::stand_in::{CONTAINERD, CONTAINERD_2_3, CONTAINERD_2_4, CRIO};
use crate::support::{assert_contains, burstable, corepin, guaranteed, until};

#[test]
fn one_reply_carries_500_updates() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "enforcement: updates");
    (0..500).for_each(|index| drop(host.start(&format!("web-{index}"), burstable(10))));
    host.start_corepin();
    assert_eq!(host.runtime.last_updates, 0, "nobody has to move yet");
    host.start("db", guaranteed(2000));
    assert_eq!(host.runtime.last_updates, 500);
    assert!((0..500).all(|index| host.cpus(&format!("web-{index}")) == "0-1,4-7"));
}

#[test]
fn a_reply_that_would_pass_4_mib_is_cut_and_the_rest_written() {
    let mut host = Host::before_corepin(CONTAINERD, Machine { cores: 1024, split: true, ..W8 }, "");
    let odd_cpus: Vec<String> = (1..2048).step_by(2).map(|cpu| cpu.to_string()).collect();
    host.corepin
        .configure(&format!("enforcement: updates\nreserved: {{strict: true, cpus: '{}'}}", odd_cpus.join(",")));
    (0..1000).for_each(|index| drop(host.start(&format!("web-{index}"), burstable(10))));
    host.start_corepin();
    assert!((1..1000).contains(&host.runtime.last_updates));
    assert!((0..1000).all(|index| host.cpus(&format!("web-{index}")).starts_with("0,2,4,")));
}

#[test]
fn the_mask_has_the_validation_hook_only_where_it_exists() {
    assert_eq!(Host::on(CONTAINERD, W8, "").runtime.events, 0x7fe);
    let mut host = Host::on(CONTAINERD_2_3, W8, "");
    assert_eq!(host.runtime.events, 0x3ffe);
    host.runtime.wire().begin("ValidateContainerAdjustment", Vec::new());
    assert_eq!(host.runtime.wire().finish(), Ok(Vec::new()), "an empty response accepts");
}

#[test]
fn an_unknown_method_is_unimplemented_and_an_empty_event_harmless() {
    let mut host = Host::new(W8, "");
    assert_eq!(host.runtime.wire().call::<()>("FromTheFuture", &()).unwrap_err().code, 12);
    for method in [
        "CreateContainer",
        "UpdateContainer",
        "StopContainer",
        "StateChange",
        "StartContainer",
        "RunPodSandbox",
        "StopPodSandbox",
    ] {
        host.runtime.wire().call::<()>(method, &()).unwrap();
    }
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
}

#[test]
fn a_split_synchronize_gets_updates_only_with_its_last_part() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.start("web", burstable(500));
    host.start("db", guaranteed(2000));
    host.corepin.start();
    host.runtime.register();
    assert_eq!(host.corepin.status()["state"], "connecting");
    // The containers come before their pods.
    let all = host.runtime.listing();
    let first = nri::Synchronize { containers: all.containers, pods: Vec::new(), more: true };
    assert_eq!(
        host.runtime.wire().call("Synchronize", &first),
        Ok(nri::Synchronized { updates: Vec::new(), more: true })
    );
    let last: nri::Synchronized =
        host.runtime.wire().call("Synchronize", &nri::Synchronize { pods: all.pods, ..Default::default() }).unwrap();
    host.runtime.apply(&last.updates, None);
    assert_eq!((last.more, host.cpus("db"), host.cpus("web")), (false, "2-3".into(), "0-1,4-7".into()));
}

#[test]
fn a_broken_frame_costs_the_connection_and_nothing_else() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    let oversized_frame = b"\0\0\0\x01\xff\xff\xff\xff";
    let oversized_message = b"\0\0\0\x01\0\0\0\x0a\x7f\0\0\0\0\0\0\x01\x01\0";
    for junk in [&oversized_frame[..], oversized_message, b""] {
        match junk {
            b"" => host.runtime.wire().begin("CreateContainer", vec![0x0a, 0xff, 0xff]),
            junk => host.runtime.wire().socket.write_all(junk).unwrap(),
        }
        host.runtime.wire().expect_hang_up();
        host.reconnect();
        assert_eq!((host.exclusive(), host.runtime.last_updates), ("2-3".into(), 0));
    }
}

#[test]
fn a_missing_socket_is_waited_for_and_liveness_does_not_depend_on_it() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.serve_http();
    host.corepin.start();
    until(true, || host.corepin.log().contains("to enable NRI, set disable = false"));
    assert_eq!((host.corepin.get("/healthz").0, host.corepin.get("/readyz").0), (200, 503));
    assert_eq!(host.corepin.metric("corepin_connected"), 0.0);
    host.reconnect();
    assert_eq!((host.corepin.get("/readyz").0, host.corepin.metric("corepin_connected")), (200, 1.0));
    assert_eq!(host.corepin.log().matches("to enable NRI").count(), 1);
}

#[test]
fn an_update_lost_at_start_is_repaired_before_the_workload_runs_and_sent_again() {
    let mut host = Host::new(W8, "");
    let web = host.runtime.prepare("web", &burstable(500));
    host.runtime.create("web", web).unwrap();
    host.runtime.make_cgroup("web");
    host.start("db", guaranteed(2000));
    assert_eq!(host.cpus("web"), "0-7", "the runtime has lost the update");
    host.runtime.start_hook("web");
    assert_eq!(host.cpus("web"), "0-1,4-7");
    host.runtime.run("web");
    host.start("next", burstable(500));
    host.start("after", burstable(500));
    assert_eq!(host.updates("web"), 2);
    assert_contains(&host.corepin.told("Repaired"), "the runtime lost an update");
}

#[test]
fn an_update_lost_behind_the_start_hook_is_made_good_before_a_pinned_start() {
    let mut host = Host::new(W8, "");
    let web = host.runtime.prepare("web", &burstable(500));
    host.runtime.create("web", web).unwrap();
    host.runtime.make_cgroup("web");
    host.runtime.start_hook("web");
    host.start("db", guaranteed(2000));
    assert_eq!(host.cpus("web"), "0-1,4-7");
}

#[test]
fn a_stop_may_overtake_the_post_start_and_a_create_the_stop() {
    let mut host = Host::new(W8, "");
    host.start("flash", guaranteed(6000));
    let flash = host.stop("flash");
    host.runtime.notify(7, "PostStartContainer", flash.request());
    host.runtime.report_stop(&flash);
    assert_eq!(host.exclusive(), "");

    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(6000));
    let old = host.runtime.instances.remove("db").unwrap();
    assert_eq!(host.start("db", guaranteed(6000)), "2-7");
    host.runtime.report_stop(&old);
    assert_eq!(host.exclusive(), "2-7");
}

#[test]
fn updates_of_a_create_that_failed_in_silence_are_sent_again() {
    let mut host = Host::on(CRIO, W8, "enforcement: updates");
    host.start("web", burstable(500));
    let doomed = host.runtime.prepare("db", &guaranteed(6000));
    host.runtime.wire().call::<nri::Created>("CreateContainer", &doomed.request()).unwrap();
    assert_eq!(host.start("db", guaranteed(6000)), "2-7");
    assert_eq!(host.runtime.instances["web"].cpu.cpus, "0-1");
}

#[test]
fn a_container_that_the_synchronize_missed_is_taken_in_at_its_start() {
    let mut host = Host::on(CRIO, W8, "");
    host.start("web", burstable(500));
    let wire = host.runtime.wire.take();
    let missed = host.runtime.prepare("db", &guaranteed(2000));
    host.runtime.create("db", missed).unwrap();
    host.runtime.make_cgroup("db");
    host.runtime.wire = wire;
    host.runtime.start_hook("db");
    assert_eq!([host.cpus("db"), host.cpus("web")], ["2-3", "0-1,4-7"]);
}

#[test]
fn stale_reports_after_a_restart_of_cri_o_move_nobody() {
    for loses_state in [false, true] {
        let mut host = Host::on(CRIO, W8, "");
        host.start("web", burstable(500));
        host.start("db", guaranteed(2000));
        assert_eq!(host.resize("db", 4000).unwrap(), "2-5");
        if loses_state {
            host.crash_and_lose_state()
        } else {
            host.stop_corepin()
        }
        host.runtime.restart();
        host.start_corepin();
        assert_eq!([host.cpus("db"), host.cpus("web"), host.exclusive()], ["2-5", "0-1,6-7", "2-5"]);
    }
}

#[test]
fn a_pod_cannot_forge_a_grant() {
    let mut host = Host::before_corepin(CRIO, W8, "");
    let mut forger = host.runtime.prepare("forger", &burstable(2000));
    forger.container.env = vec!["COREPIN_CPUS=2-3".into()];
    forger.cpu.cpus = "2-3".into();
    host.launch("forger", forger).unwrap();
    host.start_corepin();
    assert_eq!([host.exclusive(), host.cpus("forger")], ["", "0-7"]);
}

#[test]
fn unsolicited_updates_are_sent_where_they_are_safe_and_again_if_they_fail() {
    let mut host = Host::on(CONTAINERD_2_4, W8, "");
    host.start("web", burstable(500));
    host.reload("reserved: {cpus: 0-1, strict: true}");
    let (stream, _) = host.runtime.wire().next_call::<nri::Updates>("UpdateContainers");
    // The call waits for the runtime's lock, and replies must not wait for the call.
    assert_eq!(host.start("late", burstable(500)), "2-7");
    host.runtime.wire().answer(stream, nri::Status { code: 2, message: "no".into() });
    let (_, again) = host.runtime.wire().next_call::<nri::Updates>("UpdateContainers");
    host.runtime.apply(&again.updates, None);
    assert_eq!(host.runtime.instances["web"].cpu.cpus, "2-7");
}

#[test]
fn as_a_pre_installed_plugin_it_takes_descriptor_3_and_its_configuration_from_the_runtime() {
    for config in ["reserved: {cpus: 0-3}", "reserverd: {}"] {
        let mut host = Host::before_corepin(CONTAINERD, W8, "");
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut launch = Command::new("/bin/sh");
        launch
            .args(["-c", "exec \"$0\" 3<&0 </dev/null 2>/dev/null"])
            .arg(corepin::binary())
            .stdin(OwnedFd::from(theirs));
        launch.envs(host.corepin.environment.iter().filter(|(name, _)| name != "COREPIN_CONFIG").cloned());
        host.corepin.spawn(launch.envs([
            ("NRI_PLUGIN_NAME", "cpus"),
            ("NRI_PLUGIN_IDX", "07"),
            ("NRI_PLUGIN_SOCKET", "3"),
        ]));
        match host.runtime.greet(Wire::new(ours), config) {
            Ok(registration) => {
                assert_eq!((&*registration.name, &*registration.index), ("cpus", "07"));
                host.runtime.synchronize();
                assert_eq!(host.start("db", guaranteed(2000)), "4-5");
            }
            Err(status) => {
                assert_contains(&status.message, "line 1: unknown key \"reserverd\"; did you mean \"reserved\"?")
            }
        }
        assert_eq!(host.runtime.wire.take().is_some(), config.contains("cpus"));
        assert!(host.corepin.wait().success());
    }
}

#[test]
fn a_second_instance_waits_however_slowly_the_first_stops_and_finds_the_pins() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    let mut second = Corepin::new();
    second.environment = host.corepin.environment.clone();
    second.start();
    until(true, || second.log().contains("another corepin is already running"));
    std::thread::sleep(Duration::from_secs(4));
    assert_eq!(host.start("cache", guaranteed(2000)), "4-5");

    host.stop_corepin();
    assert_eq!([host.cpus("db"), host.quota("db")], ["2-3", "max"]);
    host.reconnect();
    assert_eq!(second.status()["pools"]["exclusive"], "2-5");
}

/// A runtime calls its plugins in the order of their indices.
#[test]
fn it_registers_last_so_that_it_sees_what_other_plugins_have_set() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let listener = std::os::unix::net::UnixListener::bind(host.corepin.path("nri.sock")).unwrap();
    host.corepin.start();
    assert_eq!(host.runtime.greet(Wire::new(listener.accept().unwrap().0), "").unwrap().index, "99");
}

#[test]
fn containers_past_the_limit_of_a_synchronize_are_kept_off_exclusive_cpus_and_reported() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "enforcement: updates");
    host.start("first", burstable(10));
    let mut listing = host.runtime.listing();
    let template = listing.containers[0].clone();
    for number in 0..10_005 {
        let mut container =
            nri::Container { id: format!("id-{number}"), name: format!("c{number}"), ..template.clone() };
        container.linux.as_mut().unwrap().cgroups_path.clear();
        listing.containers.push(container);
    }
    host.corepin.start();
    host.runtime.register();
    let reply: nri::Synchronized = host.runtime.wire().call("Synchronize", &listing).unwrap();
    assert_eq!(reply.updates.iter().filter(|update| update.cpu().cpus == "0").count(), 6);
    assert_contains(&host.corepin.trouble("TooManyContainers"), "6 ");
}
