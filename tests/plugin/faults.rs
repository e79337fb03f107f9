//! Things around corepin that break or stall. The stand-in gives up on a reply that never comes.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, require_sys_admin, until};

#[test]
fn a_damaged_or_newer_state_file_is_set_aside_whole() {
    for (content, why) in
        [("{\"version\": 1, \"contai", "it is damaged"), ("{\"version\": 9}", "version 9, from a newer release")]
    {
        let mut host = Host::new(W8, "");
        host.start("other", guaranteed(2000));
        assert_eq!(host.start("db", guaranteed(2000)), "4-5");
        host.delete("other");
        host.stop_corepin();
        put(host.corepin.path("state/state.json"), content);
        host.start_corepin();
        assert_eq!((host.exclusive(), host.runtime.last_updates), ("4-5".into(), 0));
        assert_contains(&host.corepin.told("StateSetAside"), why);
        until(1, || host.saved_state()["version"].clone());
        let files = fs::read_dir(host.corepin.path("state")).unwrap().map(|file| file.unwrap().path());
        let aside: Vec<_> = files
            .filter(|file| file.to_string_lossy().contains("aside"))
            .map(|file| fs::read_to_string(file).unwrap())
            .collect();
        assert_eq!(aside, [content]);
    }
}

#[test]
fn a_full_disk_is_reported_and_a_hanging_one_delays_nobody() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let temporary = host.corepin.path("state/state.tmp");
    fs::create_dir_all(temporary.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink("/dev/full", &temporary).unwrap();
    host.start_corepin();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    until(true, || host.corepin.trouble("StateUnavailable").contains("No space left on device"));

    // Opening a pipe that nobody reads never returns.
    fs::remove_file(&temporary).unwrap();
    nix::unistd::mkfifo(&temporary, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for _ in 0..20 {
        assert_eq!(host.start("cache", guaranteed(1000)), "1");
        std::thread::sleep(std::time::Duration::from_millis(5));
        host.delete("cache");
    }
    assert!(host.corepin.stop(Signal::SIGTERM).success());
}

#[test]
fn it_pins_without_a_state_directory() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.set("STATE_DIR", "/proc/corepin");
    host.start_corepin();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    until(true, || host.corepin.log().contains("cannot save /proc/corepin/state.json"));
}

#[test]
fn a_stalled_log_reader_costs_only_log_lines() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.serve_http();
    let (_never_read, mut pipe) = std::io::pipe().unwrap();
    // Full to the last byte, so that even a short line on stdout at exit would hang.
    let capacity = nix::fcntl::fcntl(&pipe, nix::fcntl::FcntlArg::F_GETPIPE_SZ).unwrap();
    pipe.write_all(&vec![0; capacity as usize]).unwrap();
    host.corepin.spawn(host.corepin.command(&["run"]).stdout(pipe.try_clone().unwrap()).stderr(pipe));
    host.reconnect();
    let greedy = host.runtime.prepare("greedy", &guaranteed(8000));
    (0..3000).for_each(|_| assert!(host.runtime.create("greedy", greedy.clone()).is_err()));
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    assert!(host.corepin.metric("corepin_log_lines_dropped_total") > 0.0);
    assert!(host.corepin.stop(Signal::SIGTERM).success());
}

fn with_api_server() -> (Host, TcpListener) {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = format!(
        "{{current-context: c, contexts: [{{name: c, context: {{cluster: k}}}}], clusters: [{{name: k, cluster: {{server: 'http://{}', insecure-skip-tls-verify: true}}}}]}}",
        server.local_addr().unwrap()
    );
    put(host.corepin.path("kubeconfig"), kubeconfig);
    host.corepin.set("KUBECONFIG", host.corepin.path("kubeconfig").to_str().unwrap());
    host.corepin.set("NODE_NAME", "n1");
    put(host.corepin.path("kubelet/config.yaml"), "cpuManagerPolicy: none");
    host.corepin.serve_http();
    (host, server)
}

#[test]
fn an_api_server_that_never_answers_costs_only_events() {
    let (mut host, _silent) = with_api_server();
    host.start_corepin();
    for _ in 0..300 {
        assert_eq!(host.start("db", guaranteed(2000)), "2-3");
        host.delete("db");
    }
    assert!(host.corepin.metric("corepin_events_dropped_total") > 0.0);
}

#[test]
fn events_are_posted_once_and_nothing_is_read_or_watched() {
    let (mut host, server) = with_api_server();
    let (seen, requests) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten().map(BufReader::new) {
            let head: Vec<String> =
                (&mut client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let mut body = vec![
                0;
                head.iter()
                    .find_map(|line| line.strip_prefix("content-length: "))
                    .map_or(0, |length| length.parse().unwrap())
            ];
            client.read_exact(&mut body).unwrap();
            client
                .get_mut()
                .write_all(b"HTTP/1.1 201 Created\r\ncontent-length: 2\r\nconnection: close\r\n\r\n{}")
                .unwrap();
            let event: Value = serde_json::from_slice(&body).unwrap();
            let _ = seen.send(
                format!("{} {} {} {}", head[0], event["type"], event["reason"], event["involvedObject"]["name"])
                    .replace('"', ""),
            );
        }
    });
    host.corepin.start();
    let next = || requests.recv_timeout(std::time::Duration::from_secs(30)).unwrap().replace("? HTTP/1.1", "");
    assert_eq!(next(), "POST /api/v1/namespaces/default/events Warning Disconnected n1");
    host.reconnect();
    host.start("web", burstable(500));
    (0..50).for_each(|_| drop(host.try_start("greedy", guaranteed(8000))));
    host.start("db", guaranteed(2000));
    host.corepin.configure("quota: kep");
    for expected in ["Warning Refused greedy", "Normal Pinned db", "Warning ConfigRejected n1"] {
        assert_eq!(next(), format!("POST /api/v1/namespaces/default/events {expected}"));
    }
}

#[test]
fn the_admin_socket_is_private_and_its_slow_clients_delay_nobody() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    (0..600).for_each(|index| drop(host.start(&format!("web-{index}"), burstable(10))));
    host.start_corepin();
    let socket = host.corepin.path("state/admin.sock");
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    // Half never finish asking, and half never read an answer that is too large for the socket's buffer.
    let client = |index: usize| {
        UnixStream::connect(&socket)
            .inspect(|mut client| client.write_all([&b"stat"[..], b"status\n"][index % 2]).unwrap())
    };
    let _clients: Vec<_> = (0..10).map(|index| client(index).unwrap()).collect();
    assert_eq!([host.start("db", guaranteed(2000)), host.exclusive()], ["2-3"; 2]);
}

#[test]
#[ignore = "needs CAP_SYS_ADMIN: run hack/test"]
fn with_sys_admin_every_thread_gives_up_its_capabilities_until_partitions_need_one() {
    require_sys_admin();
    let mut host = Host::new(W8, "");
    let permitted = |host: &Host| {
        let tasks = fs::read_dir(format!("/proc/{}/task", host.corepin.pid())).unwrap();
        let status = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        status
            .map(|status| u64::from_str_radix(&status.split_once("CapPrm:\t").unwrap().1[..16], 16).unwrap())
            .fold(0, |all, held| all | held)
    };
    assert_eq!(permitted(&host), 0);
    host.start("db", guaranteed(2000));
    host.corepin.configure("partitions: root");
    host.runtime.wire().expect_hang_up();
    host.reconnect();
    assert_eq!((permitted(&host), host.exclusive()), (1 << 21, "2-3".into()));
    assert_eq!(host.corepin.status()["capabilities"][0], "CAP_SYS_ADMIN");
    assert_eq!(host.corepin.process_field("Name"), "corepin");
}

#[test]
fn a_restart_without_the_cgroups_drops_no_grant() {
    let mut host = Host::new(W8, "");
    host.start("web", burstable(500));
    host.start("db", guaranteed(2000));
    host.corepin.set("CGROUP_ROOT", "/nonexistent");
    host.restart_corepin();
    assert_eq!([host.exclusive(), host.cpus("web")], ["2-3", "0-1,4-7"]);
}

#[test]
fn a_reservation_by_count_that_loses_a_cpu_waits_and_moves_nobody() {
    let mut host = Host::new(W8, "reserved: {count: 2}");
    assert_eq!([host.start("a", guaranteed(2000)), host.start("b", guaranteed(4000))], ["2-3", "4-7"]);
    host.set_online("0,2-7");
    until("only CPUs 0 are reserved, until more come free", || host.corepin.trouble("ReservationUnmet"));
    host.delete("b");
    assert_eq!((host.cpus("a"), host.corepin.status()["pools"]["reserved"].clone()), ("2-3".into(), "0,4".into()));
}

#[test]
fn hotplug_in_an_unconfirmed_resize_is_survived_and_a_short_grant_may_ask_for_less() {
    let mut host = Host::new(W8, "placement: {numa: restricted}");
    assert_eq!(host.start("db", guaranteed(6000)), "2-7");
    host.runtime.begin_resize("db", crate::support::stand_in::cpu_of(&guaranteed(6000))).unwrap();
    host.set_online("0-3");
    assert_contains(&host.resize("db", 7000).unwrap_err(), "asked for 7 exclusive CPUs, and");
    assert_eq!(host.resize("db", 5000).unwrap(), "2-3");
}
