//! What an operator sees.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::corepin::{Corepin, outcome};
use crate::support::host::Host;
use crate::support::machine::{D16, Machine, W8, put};
use crate::support::stand_in::{CONTAINERD, Flavour};
use crate::support::{assert_contains, burstable, guaranteed};

fn walk_through() -> Host {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.serve_http();
    host.start_corepin();
    host.start("db", guaranteed(2000));
    host.start("web", burstable(500));
    host.start("cache", guaranteed(1000));
    host
}

#[test]
#[ignore = "needs sysfs captures: set COREPIN_TOPOLOGIES and run hack/test"]
fn topology_agrees_with_every_capture() {
    let captures = std::env::var_os("COREPIN_TOPOLOGIES").expect("COREPIN_TOPOLOGIES must name the sysfs captures");
    let captures: Vec<_> =
        std::fs::read_dir(captures).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!captures.is_empty());
    for capture in captures {
        let corepin = Corepin::new();
        assert!(
            Command::new("tar")
                .arg("-xzf")
                .arg(capture.join("sysfs.tar.gz"))
                .arg("-C")
                .arg(corepin.path(""))
                .status()
                .unwrap()
                .success()
        );
        let mut expected: Value =
            serde_json::from_slice(&std::fs::read(capture.join("expected.json")).unwrap()).unwrap();
        expected.as_object_mut().unwrap().remove("note");
        let mut read: Value = serde_json::from_str(&corepin.run(&["topology", "-o", "json"]).stdout).unwrap();
        let movable_only = match capture.file_name().unwrap().to_str().unwrap() {
            "power9-gpu-nodes" => Some("250-255".into()),
            "xeon-memoryless-nodes" => Some("7,10".into()),
            "xeon-snc2-pmem" => Some("4-7".into()),
            _ => None,
        };
        assert_eq!(read.as_object_mut().unwrap().remove("movable_only_nodes"), movable_only, "{}", capture.display());
        read.as_object_mut()
            .unwrap()
            .retain(|key, _| !["offline", "isolated", "distances", "memory_bytes"].contains(&&**key));
        assert_eq!(read, expected, "{}", capture.display());
        let walk_through = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/walk-through.yaml");
        put(corepin.path("defaults.yaml"), "");
        let drawn = corepin.run(&[
            "simulate",
            walk_through,
            "--sysfs",
            corepin.path("sys").to_str().unwrap(),
            "--config",
            corepin.path("defaults.yaml").to_str().unwrap(),
        ]);
        assert!(
            drawn.code == 0 && drawn.stdout.lines().all(|line| line.len() <= 80),
            "{}{}",
            drawn.stdout,
            drawn.stderr
        );
    }
}

#[test]
fn status_draws_the_machine() {
    let host = walk_through();
    put(host.runtime.instances["web"].cgroup.join("cpu.stat"), "nr_periods 9\nnr_throttled 7\n");
    let screen = host.corepin.run(&["status"]).stdout;
    let expected = "
node 0 [0 1  2 3  4 5  6 7]
        # a  b b  . .  . .
       a pinned   . shared   # reserved   [ ] one cache

exclusive  1-3 (3 CPUs)
shared     0,4-7 (5 CPUs)
reserved   0 (1 CPU)
grantable  4-7 (4 CPUs)

   NAMESPACE/POD/CONTAINER  POOL    CPUS   NODES  ALIGN  THR  RST
a  default/cache/app        pinned  1      0      cache  -    0
b  default/db/app           pinned  2-3    0      cache  -    0
.  default/web/app          shared  0,4-7  -      -      7    0
";
    assert!(screen.contains(expected), "{screen}");
}

#[test]
fn every_screen_fits_80_columns_at_512_cpus_and_names_cannot_inject_escapes() {
    let mut host = Host::new(Machine { nodes: 4, cores: 64, ..D16 }, "");
    let evil = format!("evil\x1b[2J\n{}", "x".repeat(40));
    host.start(&evil, guaranteed(100_000));
    (0..30).for_each(|index| {
        drop(host.start(
            &format!("a-rather-long-deployment-name-5d8f7c9b4-{index}"),
            guaranteed(1000 * (index % 4) + 500 * (index % 2)),
        ))
    });
    let _ = host.try_start("greedy", guaranteed(600_000));
    let explained = format!("default/{evil}");
    for arguments in [&["status"][..], &["explain", &explained], &["topology"], &["verify"]] {
        let screen = host.corepin.run(arguments).stdout;
        assert!(
            !screen.is_empty() && !screen.contains('\x1b') && screen.lines().all(|line| line.len() <= 80),
            "{screen}"
        );
    }
    assert!(!host.corepin.log().contains('\x1b'));
}

#[test]
fn colour_can_be_forced_and_forbidden_and_a_closed_pipe_is_quiet() {
    let host = walk_through();
    let coloured = |variables: &[(&str, &str)]| {
        outcome(host.corepin.command(&["status"]).envs(variables.iter().copied())).stdout.contains('\x1b')
    };
    assert!(coloured(&[("CLICOLOR_FORCE", "1")]) && !coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]));
    for arguments in [&["status"][..], &["completions", "bash"], &["config", "schema"]] {
        let closed = std::io::pipe().unwrap().1;
        let piped = outcome(host.corepin.command(arguments).stdout(closed));
        assert_eq!((piped.code, &*piped.stderr), (0, ""));
    }
}

#[test]
fn watch_prints_a_line_for_each_change() {
    let mut host = walk_through();
    let mut watcher =
        host.corepin.command(&["status", "--watch", "-o", "json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut pools = BufReader::new(watcher.stdout.take().unwrap())
        .lines()
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["pools"]["exclusive"].clone());
    let first = pools.next();
    host.stop("cache");
    let second = pools.next();
    watcher.kill().and_then(|()| watcher.wait()).unwrap();
    assert_eq!([first, second], [Some("1-3".into()), Some("2-3".into())]);
}

#[test]
fn explain_gives_reasons_remedies_and_history() {
    let mut host = walk_through();
    let explain = |host: &Host, pod| host.corepin.run(&["explain", pod]);
    assert_contains(
        &explain(&host, "default/web").stdout,
        "app: shared, on CPUs 0,4-7 why the pod is Burstable to pin it give every container",
    );
    host.stop("db");
    host.start("db", guaranteed(2000));
    assert_contains(
        &explain(&host, "db").stdout,
        "these CPUs its previous instance had them spans NUMA node 0 (the fewest possible)",
    );
    host.resize("db", 1500).unwrap();
    let screen = explain(&host, "db").stdout;
    [
        "1500m is not whole",
        "an in-place resize is enough",
        "app: restarted on exclusive CPUs 2-3",
        "resized from 2000m to 1500m",
    ]
    .iter()
    .for_each(|part| assert_contains(&screen, part));
    host.delete("cache");
    let mut recreated = host.runtime.prepare("cache", &guaranteed(1000));
    recreated.pod.uid = "another".into();
    host.launch("cache", recreated).unwrap();
    assert_contains(&explain(&host, "cache").stdout, "the pod was recreated");
    let unknown = explain(&host, "shop/web");
    assert_eq!(unknown.code, 1);
    assert_contains(&unknown.stderr, "did you mean default/web?");
}

#[test]
fn verify_compares_cgroups_and_threads_and_names_the_others() {
    let host = walk_through();
    let process = |pid: u32, name: &str, cgroup: &Path, allowed: &str| {
        let dir = host.corepin.path(&format!("proc/{pid}"));
        put(dir.join("stat"), format!("{pid} ({name}) S 1 1 1 0 -1 4194560 0"));
        put(dir.join("cgroup"), format!("0::{}\n", cgroup.display()));
        put(dir.join(format!("task/{pid}/status")), format!("Cpus_allowed_list:\t{allowed}\n"));
    };
    process(1, "init", Path::new("/init.scope"), "0-7");
    process(7, "db", &host.runtime.instances["db"].cgroup, "2");
    let agreed = host.corepin.run(&["verify"]);
    assert_eq!(agreed.code, 0);
    assert_contains(&agreed.stdout, "3 containers, 1 process note these may also run on the exclusive CPUs 1-3: init.");
    process(8, "web", &host.runtime.instances["web"].cgroup, "0-7");
    let mismatch = host.corepin.run(&["verify"]);
    assert_eq!(mismatch.code, 1);
    assert_contains(
        &mismatch.stdout,
        "default/web/app: process 8 (web) may run on CPUs 0-7, and the ledger says 0,4-7",
    );
}

#[test]
fn doctor_works_before_installation_and_gives_remedies() {
    let mut host = Host::before_corepin(Flavour { version: "1.7.20", ..CONTAINERD }, W8, "interrupts: steer");
    let without_nri = host.corepin.run(&["doctor"]);
    assert_eq!(without_nri.code, 1);
    assert_contains(&without_nri.stdout, "to enable NRI, set disable = false");
    assert_contains(&without_nri.stdout, "kubelet offers 8000m, and corepin can grant 7 CPUs");

    host.set_kubelet_policy("static");
    for (pid, name) in [(5, "irqbalance"), (6, "nri-resource-po")] {
        put(host.corepin.path(&format!("proc/{pid}/stat")), format!("{pid} ({name}) S 1 1 1 0 -1 0"));
        ["cgroup", "task/x"].iter().for_each(|file| put(host.corepin.path(&format!("proc/{pid}/{file}")), ""));
    }
    let listener = std::os::unix::net::UnixListener::bind(host.corepin.path("nri.sock")).unwrap();
    let doctor = host.corepin.command(&["doctor"]).stdout(Stdio::piped()).spawn().unwrap();
    let wire = crate::support::nri::Wire::new(listener.accept().unwrap().0);
    assert!(host.runtime.greet(wire, "").is_err(), "doctor must not stay registered");
    let screen = String::from_utf8(doctor.wait_with_output().unwrap().stdout).unwrap();
    for finding in [
        "containerd 1.7.20: a container that starts",
        "policy is static",
        "irqbalance",
        "an nri-plugins resource policy (process 6)",
    ] {
        assert_contains(&screen, finding);
    }
    assert!(!host.corepin.path("state").exists());
}

#[test]
fn metrics_count_what_happened() {
    let mut host = walk_through();
    host.try_start("greedy", guaranteed(8000)).unwrap_err();
    assert!(!host.corepin.get("/metrics").1.contains("pod="), "container metrics are off by default");
    for (series, value) in [
        ("corepin_pinning_requests_total", 3.0),
        ("corepin_pinning_errors_total", 1.0),
        ("corepin_refusals_total{reason=\"insufficient_cpus\"}", 1.0),
        ("corepin_grants_total{boundary=\"physical_cpu\",aligned=\"false\"}", 1.0),
        ("corepin_pool_cpus{pool=\"shared\",numa_node=\"0\"}", 5.0),
        ("corepin_updates_sent_total", 1.0),
        ("corepin_reply_duration_seconds_count{request=\"CreateContainer\"}", 4.0),
        ("corepin_standby", 0.0),
        ("corepin_pool_requested_cpus{pool=\"shared\"}", 0.5),
        ("corepin_largest_single_node_cpus", 4.0),
        ("corepin_waiting_containers", 1.0),
        ("corepin_waiting_cpus", 8.0),
    ] {
        assert_eq!(host.corepin.metric(series), value, "{series}");
    }
}

#[test]
fn json_logs_are_json() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.set("LOG_FORMAT", "json");
    host.start_corepin();
    host.start("db\"}", guaranteed(2000));
    host.stop_corepin();
    let lines: Vec<Value> = host.corepin.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["kind"] == "Pinned" && line["container"] == "default/db\"}/app"));
}

#[test]
fn a_translated_kubelet_configuration_is_a_valid_one() {
    let corepin = Corepin::new();
    let (kubelet, ours) = (corepin.path("kubelet.yaml"), corepin.path("ours.yaml"));
    put(
        &kubelet,
        "kind: InitConfiguration\n---\nkind: KubeletConfiguration\nreservedSystemCPUs: 0\ncpuManagerPolicyOptions: {full-pcpus-only: 'true'}\nreservedMemory: [{}]\n",
    );
    let translated = corepin.run(&["config", "from-kubelet", kubelet.to_str().unwrap()]);
    assert_contains(&translated.stderr, "not carried over: reservedMemory");
    put(&ours, translated.stdout);
    assert_contains(
        &corepin.run(&["config", "check", "--any-machine", ours.to_str().unwrap()]).stdout,
        "smt: whole-cores",
    );
}

#[test]
fn a_check_of_values_says_whose_configuration_it_shows() {
    let (corepin, dir) = (Corepin::new(), tempfile::tempdir().unwrap());
    let values = dir.path().join("values.yaml");
    put(&values, "config: {}\nnodeGroups: [{name: db, nodeSelector: {db: 'yes'}, config: {quota: keep}}]");
    let check = ["config", "check", "--any-machine", "--values", values.to_str().unwrap()];

    let ungrouped = corepin.run(&check).stdout;
    assert_contains(&ungrouped, "every configuration is valid, and that of the nodes in no group means");
    assert_contains(&ungrouped, "quota: remove");
    let of_group = corepin.run(&[&check[..], &["--group", "db"]].concat()).stdout;
    assert_contains(&of_group, "that of the group db means");
    assert_contains(&of_group, "quota: keep");
}

#[test]
fn exit_codes_tell_usage_from_an_absent_daemon() {
    let corepin = Corepin::new();
    assert_eq!(
        [["--version"], ["stats"], ["status"], ["topology"]].map(|arguments| corepin.run(&arguments).code),
        [0, 2, 3, 1]
    );
}

#[test]
fn a_finding_sets_the_exit_code_without_a_reader_and_sends_no_escape_to_one() {
    let host = Host::before_corepin(CONTAINERD, W8, "");
    let mut doctor = host.corepin.command(&["doctor", "--socket", "missing/\x1b[2Jnri.sock"]);
    let shown = String::from_utf8(doctor.env("CLICOLOR_FORCE", "1").output().unwrap().stdout).unwrap();
    assert_contains(&shown, r"missing/\u{1b}[2Jnri.sock");
    assert!(!shown.contains("\x1b[2J"));
    let closed = std::io::pipe().unwrap().1;
    assert_eq!(doctor.stdout(closed).status().unwrap().code(), Some(1));
}
