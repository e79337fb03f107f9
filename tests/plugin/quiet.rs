//! Interrupts, workqueues and wake latency, on a made-up `/proc` and `/sys`; and what `verify` says of them.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::{CONTAINERD, Flavour};
use crate::support::{Ask, assert_contains, burstable, guaranteed, until};

const STEER: &str = "{interrupts: steer, workqueues: steer, trustedNamespaces: [default]}";
const TRUSTED: &str = "trustedNamespaces: [default]";
const DEFAULT_AFFINITY: &str = "proc/irq/default_smp_affinity";
const WORKQUEUES: &str = "sys/devices/virtual/workqueue/cpumask";
const IRQ_24: &str = "proc/irq/24/smp_affinity_list";
const AS_FOUND: [&str; 4] = ["0-7", "000000ff", "000000ff", "0 0 0 0 0 0 0 0"];
const QUIET: [&str; 4] = ["0-1,4-7", "000000f3", "000000f3", "0 0 20 20 0 0 0 0"];

fn latency_file(cpu: usize) -> String {
    format!("sys/devices/system/cpu/cpu{cpu}/power/pm_qos_resume_latency_us")
}

fn set(host: &Host, file: &str, text: &str) {
    put(host.corepin.path(file), text);
}

fn get(host: &Host, file: &str) -> String {
    fs::read_to_string(host.corepin.path(file)).unwrap_or_default()
}

fn latencies(host: &Host) -> String {
    (0..8).map(|cpu| get(host, &latency_file(cpu))).collect::<Vec<_>>().join(" ")
}

fn settings(host: &Host) -> [String; 4] {
    [get(host, IRQ_24), get(host, DEFAULT_AFFINITY), get(host, WORKQUEUES), latencies(host)]
}

fn journals(host: &Host) -> Vec<&'static str> {
    let all = ["interrupts.json", "irqbalance.json", "workqueues.json", "wake-latency.json"];
    all.into_iter().filter(|name| host.corepin.path("state").join(name).exists()).collect()
}

fn before_corepin(flavour: Flavour, config: &str) -> Host {
    let host = Host::before_corepin(flavour, W8, config);
    set(&host, IRQ_24, AS_FOUND[0]);
    set(&host, DEFAULT_AFFINITY, AS_FOUND[1]);
    set(&host, WORKQUEUES, AS_FOUND[2]);
    (0..8).for_each(|cpu| set(&host, &latency_file(cpu), "0"));
    host
}

fn node(config: &str) -> Host {
    let mut host = before_corepin(CONTAINERD, config);
    host.start_corepin();
    host
}

fn quick(millis: i64, micros: &str) -> Ask {
    guaranteed(millis).annotated("wake-latency.corepin.nri", micros)
}

fn quiet_node() -> Host {
    let mut host = node(STEER);
    host.start("db", quick(2000, "20"));
    until(QUIET, || settings(&host));
    host
}

#[test]
fn the_host_is_given_back_when_the_container_stops() {
    let mut host = quiet_node();
    assert_eq!(journals(&host), ["interrupts.json", "workqueues.json", "wake-latency.json"]);
    host.stop_corepin();
    assert_eq!(settings(&host), QUIET, "an upgrade must not disturb a pinned container");
    host.start_corepin();
    host.delete("db");
    until(AS_FOUND, || settings(&host));
    until(0, || journals(&host).len());
}

#[test]
fn the_host_is_given_back_after_a_crash_whatever_the_configuration_is_then() {
    let mut host = quiet_node();
    host.corepin.stop(Signal::SIGKILL);
    host.corepin.configure("");
    host.start_corepin();
    until(AS_FOUND, || settings(&host));
}

#[test]
fn unpin_all_gives_the_host_back() {
    let host = quiet_node();
    assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
    assert_eq!(settings(&host), AS_FOUND);
}

#[test]
fn unpin_all_fails_if_something_cannot_be_given_back() {
    let host = quiet_node();
    fs::remove_file(host.corepin.path(WORKQUEUES)).unwrap();
    let failed = host.corepin.run(&["unpin-all"]);
    assert_eq!(failed.code, 1);
    assert_contains(&failed.stderr, "recorded in workqueues.json");
}

#[test]
fn nothing_is_changed_that_cannot_be_journalled() {
    let mut host = node(STEER);
    let blockers =
        ["interrupts", "workqueues", "wake-latency"].map(|name| host.corepin.path(&format!("state/{name}.tmp")));
    blockers.iter().for_each(|blocker| fs::create_dir(blocker).unwrap());
    host.start("db", quick(2000, "20"));
    for kind in ["InterruptsUnavailable", "WorkqueuesUnavailable", "WakeLatencyUnavailable"] {
        until(true, || host.corepin.trouble(kind).contains("cannot save"));
    }
    assert_eq!(settings(&host), AS_FOUND);
    blockers.iter().for_each(|blocker| fs::remove_dir(blocker).unwrap());
    until(QUIET, || settings(&host));
}

#[test]
fn with_the_defaults_there_is_no_change_and_no_thread() {
    let mut host = node("");
    host.start("db", quick(2000, "20"));
    until(true, || host.saved_state()["containers"].as_object().is_some_and(|saved| !saved.is_empty()));
    let threads = fs::read_dir(format!("/proc/{}/task", host.corepin.pid())).unwrap();
    let names: String =
        threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("comm")).unwrap()).collect();
    assert!(!["interrupts", "workqueues", "wake"].iter().any(|name| names.contains(name)), "{names}");
    assert_eq!(settings(&host), AS_FOUND);
}

#[test]
fn an_interrupt_that_appears_meanwhile_gets_the_old_default_and_no_other_does() {
    let mut host = before_corepin(CONTAINERD, STEER);
    let (narrow, new) = ("proc/irq/25/smp_affinity_list", "proc/irq/26/smp_affinity_list");
    set(&host, narrow, "0-1,4-7");
    host.start_corepin();
    host.start("db", quick(2000, "20"));
    until(QUIET, || settings(&host));
    host.stop_corepin();
    set(&host, new, "0-1,4-7");
    host.start_corepin();
    host.delete("db");
    until(0, || journals(&host).len());
    assert_eq!([get(&host, narrow), get(&host, new)], ["0-1,4-7", "0-7"]);
}

#[test]
fn the_released_journal_is_read_and_a_damaged_one_is_set_aside() {
    let mut host = before_corepin(CONTAINERD, "");
    set(&host, "proc/sys/kernel/random/boot_id", "b1\n");
    set(&host, IRQ_24, "0-1,4-7");
    let released = r#"{"version":1,"bootId":"b1","moved":{"24":{"original":"0-7","ours":["0-7","0-1,4-7"]}}}"#;
    set(&host, "state/interrupts.json", released);
    set(&host, "state/workqueues.json", "{");
    let of_another_boot = r#"{"version":1,"bootId":"b0","cpus":{"2":{"original":7,"ours":[7,null]}}}"#;
    set(&host, "state/wake-latency.json", of_another_boot);
    host.start_corepin();
    until(0, || journals(&host).len());
    assert_eq!(settings(&host), AS_FOUND);
    assert_eq!(get(&host, "state/workqueues.json.aside"), "{");
    assert_contains(&host.corepin.told("StateSetAside"), "workqueues.json cannot be used");
}

#[test]
fn what_an_administrator_set_is_kept() {
    let mut host = before_corepin(CONTAINERD, STEER);
    set(&host, &latency_file(2), "5");
    set(&host, &latency_file(3), "100");
    host.start_corepin();
    host.start("db", quick(2000, "20"));
    host.start("poller", quick(1000, "0"));
    until("0 n/a 5 20 0 0 0 0", || latencies(&host));
    until("000000f1", || get(&host, WORKQUEUES));
    host.stop_corepin();
    set(&host, WORKQUEUES, "00000007");
    host.start_corepin();
    until("00000001", || get(&host, WORKQUEUES));
    host.delete("db");
    host.delete("poller");
    until("0 0 5 100 0 0 0 0", || latencies(&host));
    until("00000007", || get(&host, WORKQUEUES));
}

#[test]
fn a_missing_kernel_file_is_a_trouble_and_stops_nothing_else() {
    let mut host = node(STEER);
    fs::remove_file(host.corepin.path(WORKQUEUES)).unwrap();
    fs::remove_file(host.corepin.path(&latency_file(2))).unwrap();
    host.start("db", quick(2000, "20"));
    until(true, || host.corepin.trouble("WorkqueuesUnavailable").contains("workqueue/cpumask"));
    until(true, || host.corepin.trouble("WakeLatencyUnavailable").contains("CONFIG_PM"));
    until(["0-1,4-7", "20"], || [get(&host, IRQ_24), get(&host, &latency_file(3))]);
    host.delete("db");
    until(true, || host.corepin.status()["troubles"].as_array().unwrap().iter().all(|t| t["kind"] == "KubeletUnknown"));
}

#[test]
fn an_annotation_without_effect_is_reported_with_the_reason() {
    let mut host = node(TRUSTED);
    host.start("web", burstable(500).annotated("wake-latency.corepin.nri", "5"));
    host.start("odd", quick(2000, "soon"));
    host.reload("version: 1");
    host.start("guest", quick(2000, "20"));
    let told = host.corepin.told("AnnotationIgnored");
    for reason in [
        "\"5\" is ignored: it applies only to containers with exclusive CPUs",
        "\"soon\" is ignored",
        "\"20\" is ignored: the namespace is not in trustedNamespaces",
    ] {
        assert_contains(&told, reason);
    }
}

/// Answers as irqbalance does, and keeps the commands that changed its ban.
fn irqbalance(host: &Host, pid: u32, own_ban: &'static str) -> Arc<Mutex<Vec<String>>> {
    let dir = host.corepin.path(&format!("proc/{pid}/root/run/irqbalance"));
    fs::create_dir_all(&dir).unwrap();
    let listener = UnixListener::bind(dir.join(format!("irqbalance{pid}.sock"))).unwrap();
    let commands = Arc::new(Mutex::new(Vec::new()));
    let heard = commands.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut buffer = [0; 500];
            let length = client.read(&mut buffer).unwrap_or(0);
            match String::from_utf8_lossy(&buffer[..length]).strip_prefix("settings cpus ") {
                Some(cpus) => {
                    heard.lock().unwrap().push(cpus.strip_suffix(' ').expect("irqbalance 1.8 needs it").to_owned())
                }
                None => drop(write!(client, "SLEEP 10 BANNED {own_ban}")),
            }
        }
    });
    name_irqbalance(host, pid, "Uid:\t0\t0\t0\t0\nNSpid:\t1\n");
    commands
}

fn name_irqbalance(host: &Host, pid: u32, status: &str) {
    set(host, &format!("proc/{pid}/status"), status);
    set(host, &format!("proc/{pid}/comm"), "irqbalance\n");
}

#[test]
fn irqbalance_is_banned_from_exclusive_cpus_through_restarts_of_both() {
    let last = |commands: &Mutex<Vec<String>>| commands.lock().unwrap().last().cloned().unwrap_or_default();
    let mut host = node(STEER);
    let first = irqbalance(&host, 50, "00000080");
    host.start("db", guaranteed(2000));
    until("2-3,7", || last(&first));

    fs::remove_dir_all(host.corepin.path("proc/50")).unwrap();
    let second = irqbalance(&host, 51, "00000040");
    until("2-3,6", || last(&second));

    host.corepin.stop(Signal::SIGKILL);
    host.corepin.configure("");
    host.start_corepin();
    until("NULL", || last(&second));
    until(0, || journals(&host).len());
}

#[test]
fn an_irqbalance_without_a_socket_is_a_trouble_but_a_namesake_is_not() {
    let mut host = node(STEER);
    name_irqbalance(&host, 40, "Uid:\t1000\t1000\t1000\t1000\nNSpid:\t40\n");
    name_irqbalance(&host, 41, "Uid:\t0\t0\t0\t0\nNSpid:\t41\t1\n");
    name_irqbalance(&host, 50, "Uid:\t0\t0\t0\t0\nNSpid:\t50\n");
    host.start("db", quick(2000, "20"));
    until(true, || host.corepin.trouble("InterruptsUnavailable").contains("irqbalance (process 50) cannot be told"));
    assert_eq!(get(&host, IRQ_24), QUIET[0]);
    fs::remove_dir_all(host.corepin.path("proc/50")).unwrap();
    until("", || host.corepin.trouble("InterruptsUnavailable"));
}

/// With one thread for each of `masks`.
fn put_task(host: &Host, pid: u32, name: &str, flags: u64, cgroup: &str, masks: &[&str]) {
    set(host, &format!("proc/{pid}/stat"), &format!("{pid} ({name}) S 1 1 1 0 -1 {flags} 0"));
    set(host, &format!("proc/{pid}/cgroup"), &format!("0::{cgroup}\n"));
    for (thread, mask) in masks.iter().enumerate() {
        set(host, &format!("proc/{pid}/task/{thread}/status"), &format!("Cpus_allowed_list:\t{mask}\n"));
    }
}

fn verdict(host: &Host) -> Value {
    serde_json::from_str(&host.corepin.run(&["verify", "-o", "json"]).stdout).unwrap()
}

/// Of the first pinned container.
fn noise(host: &Host) -> Vec<String> {
    let verdict = verdict(host);
    let line = |noise: &Value| format!("{} {} {}", noise["kind"], noise["cpus"], noise["names"]).replace('"', "");
    verdict["quiet"]["containers"][0]["noise"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn verify_names_what_can_still_run_on_a_pinned_cpu() {
    let mut host = node(TRUSTED);
    host.start("db", quick(2000, "20"));
    host.start("web", burstable(500));
    put_task(&host, 1, "init", 0, "/", &["0-7"]);
    put_task(&host, 2, "kswapd0", 0x20_0000, "/", &["0-2"]);
    put_task(&host, 3, "ksoftirqd/3", 0x420_0000, "/", &["3"]);
    put_task(&host, 4, "ksoftirqd/4", 0x420_0000, "/", &["4"]);
    put_task(&host, 5, "kworker/u16:1", 0x420_0020, "/", &["0-7"]);
    set(&host, "proc/irq/24/eth0/x", "");
    set(&host, "proc/irq/25/smp_affinity_list", "0-7");
    set(&host, "proc/irq/26/nvme0q2/x", "");
    set(&host, "proc/irq/26/smp_affinity_list", "2-3");
    set(&host, "proc/irq/26/effective_affinity_list", "3");
    let managed = host.corepin.path("proc/irq/26/smp_affinity_list");
    fs::set_permissions(managed, fs::Permissions::from_mode(0o444)).unwrap();
    set(&host, "sys/devices/system/cpu/nohz_full", "3-7");
    until(QUIET[3], || latencies(&host));
    assert_eq!(
        noise(&host),
        [
            "processes 2-3 [init]",
            "interrupts 2-3 [24 (eth0)]",
            "managedInterrupts 3 [26 (nvme0q2)]",
            "newInterrupts 2-3 []",
            "workqueues 2-3 []",
            "kernelThreads 2 [kswapd0]",
            "perCpuThreads 3 [ksoftirqd/3]",
            "timerTick 2 []",
        ]
    );
    let screen = host.corepin.run(&["verify"]);
    assert_eq!(screen.code, 0);
    assert_contains(&screen.stdout, "default/db/app 2-3 1 2 2 20 us");
    assert_contains(&screen.stdout, "Interrupts on CPUs 2-3 24 (eth0) -> set interrupts: steer");

    fs::remove_dir_all(host.corepin.path("proc/irq/26")).unwrap();
    host.reload(STEER);
    until(QUIET, || settings(&host));
    let left: Vec<String> = noise(&host).iter().map(|line| line.split(' ').next().unwrap().to_owned()).collect();
    assert_eq!(left, ["processes", "kernelThreads", "perCpuThreads", "timerTick"]);
}

#[test]
fn verify_says_what_it_cannot_see() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    let unknown = verdict(&host)["quiet"]["unknown"].to_string();
    ["interrupts: ", "kernel threads: ", "workqueues: "].iter().for_each(|what| assert_contains(&unknown, what));
}

#[test]
fn verify_takes_kubevirts_housekeeping_cgroup_for_no_drift() {
    let mut host = node("");
    assert_eq!(host.start("vm", guaranteed(4000)), "2-5");
    let cgroup = host.runtime.instances["vm"].cgroup.display().to_string();
    put_task(&host, 7, "qemu-kvm", 0, &format!("{cgroup}/housekeeping"), &["2", "4-5"]);
    assert_eq!(verdict(&host)["ok"], false);
    host.tamper("vm", "housekeeping/cpuset.cpus", "4-5");
    assert_eq!(verdict(&host)["ok"], true);
    put_task(&host, 7, "qemu-kvm", 0, &format!("{cgroup}/housekeeping"), &["2", "4-5", "3"]);
    assert_eq!(verdict(&host)["narrowAffinity"], json!([]));
}

#[test]
fn doctor_checks_what_is_turned_on() {
    let mut host = before_corepin(CONTAINERD, STEER);
    fs::remove_file(host.corepin.path(WORKQUEUES)).unwrap();
    name_irqbalance(&host, 50, "Uid:\t0\t0\t0\t0\n");
    let doctor = |host: &Host| host.corepin.run(&["doctor"]).stdout;
    for finding in
        ["ok interrupts", "warn interrupts irqbalance (process 50) cannot", "warn workqueues", "ok idle states"]
    {
        assert_contains(&doctor(&host), finding);
    }
    irqbalance(&host, 50, "0");
    assert_contains(&doctor(&host), "ok interrupts irqbalance (process 50) can be told");
    host.corepin.configure("");
    assert_contains(&doctor(&host), "note interrupts irqbalance is running");
    assert!(!doctor(&host).contains("workqueues"));
}

#[test]
fn verify_understands_mixed_containers_and_the_reserved_pool() {
    let mut host = node(TRUSTED);
    host.start("dpdk", guaranteed(2000).annotated("pool.corepin.nri", "mixed"));
    assert_eq!(host.start("agent", burstable(100).annotated("pool.corepin.nri", "reserved")), "0");
    let cgroup = host.runtime.instances["dpdk"].cgroup.display().to_string();
    put_task(&host, 1, "init", 0, "/", &["0-1"]);
    put_task(&host, 7, "testpmd", 0, &cgroup, &["2", "3", "0"]);
    put_task(&host, 8, "logger", 0, &cgroup, &["0-1"]);
    let seen = verdict(&host);
    let parts = ["ok", "exclusive", "others", "narrowAffinity"].map(|key| seen[key].clone());
    assert_eq!(parts, [json!(true), json!("2-3"), json!({}), json!([])]);
    put_task(&host, 7, "testpmd", 0, &cgroup, &["0-2", "2", "0"]);
    assert_contains(&verdict(&host)["mismatches"].to_string(), "no thread can use CPUs 3");
}

#[test]
fn verify_shows_a_loan_and_is_not_misled_when_it_changes() {
    let mut host = node("");
    host.start("db", guaranteed(2000));
    host.start("batch", burstable(500));
    let plain = host.corepin.status();
    let lending = |cpus: &str, borrowed: &str| {
        let mut report = plain.clone();
        report["containers"][1]["cpus"] = json!(cpus);
        report["containers"][1]["borrowed"] = json!(borrowed);
        report
    };
    host.stop_corepin();
    host.tamper("batch", "cpuset.cpus", "0-7");
    // The first two reports are out of date by the time that the cgroup is read.
    let reports = [plain.clone(), lending("0-2,4-7", "2"), lending("0-7", "2-3")];
    let _ = fs::remove_file(host.corepin.path("state/admin.sock"));
    let admin = UnixListener::bind(host.corepin.path("state/admin.sock")).unwrap();
    std::thread::spawn(move || {
        for (report, mut client) in reports.iter().zip(admin.incoming().flatten()) {
            assert!(client.read(&mut [0; 64]).unwrap() > 0);
            write!(client, "ok\n{report}").unwrap();
        }
    });
    let seen = verdict(&host);
    assert_eq!(seen["ok"], true);
    let borrowers = &seen["quiet"]["containers"][0]["noise"][0];
    assert_eq!([&borrowers["kind"], &borrowers["names"]], [&json!("borrowers"), &json!(["default/batch/app"])]);
}
