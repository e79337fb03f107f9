//! `top`, the metrics for each container, the history, and `status` and `explain` where they are hardest to draw.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::host::Host;
use crate::support::machine::{D16, Machine, W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, until};

/// db has CPUs 2-3, and web the other six.
fn db_and_web() -> Host {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.serve_http();
    host.corepin.set("CONTAINER_METRICS", "true");
    host.start_corepin();
    host.start("db", guaranteed(2000));
    host.start("web", burstable(500));
    host
}

/// Sets the totals of a container, in seconds and periods.
fn set_counters(host: &Host, name: &str, used: u64, waited: Option<u64>, throttled: u64) {
    let stats = format!("usage_usec {used}000000\nnr_periods {}\nnr_throttled {throttled}\n", throttled * 4);
    host.tamper(name, "cpu.stat", &stats);
    if let Some(waited) = waited {
        host.tamper(name, "cpu.pressure", &format!("some avg10=0.00 total={waited}000000\nfull avg10=0.00 total=0\n"));
    }
}

/// Sets the totals of every CPU, in seconds.
fn set_cpu_times(host: &Host, busy: u64, idle: u64) {
    let line = |cpu| format!("cpu{cpu} {} 0 0 {} 0 0 0 0 0 0\n", busy * 100, idle * 100);
    put(host.corepin.path("proc/stat"), (0..8).map(line).collect::<String>());
}

#[test]
fn top_shows_what_it_cannot_read_as_unknown() {
    let host = db_and_web();
    set_counters(&host, "db", 5, None, 0);
    let screen = host.corepin.run(&["top", "--interval", "0.2"]).stdout;
    for part in ["shared 6 0.50 ? ? ?", "default/db/app 2 0.00 2.00 ? 0%", "default/web/app shared 0.50 ? ? ?", "(PSI)"]
    {
        assert_contains(&screen, part);
    }
    let load: Value = serde_json::from_str(&host.corepin.run(&["top", "--interval=0.2", "-ojson"]).stdout).unwrap();
    let db = &load["containers"][0];
    assert_eq!(json!([db["heldCpus"], db["usedCpus"], db["idleCpus"], db["waiting"]]), json!([2.0, 0.0, 2.0, null]));
    assert_eq!(load["pools"][1]["starving"], Value::Null);
    assert_eq!(host.corepin.run(&["top", "--interval", "0"]).code, 2);
}

#[test]
fn top_calls_a_pool_starving_when_it_is_full_and_its_containers_wait() {
    let host = db_and_web();
    let arguments = ["top", "--watch", "--interval", "0.2", "-o", "json"];
    let mut top = host.corepin.command(&arguments).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(top.stdout.take().unwrap()).lines();
    let (mut round, mut idle, mut waited) = (0, 0, 0);
    // Each round adds the same to the counters, so the ratios do not depend on when top reads them.
    for (idle_gain, waited_gain, expected) in [
        (1, 9, json!([0.5, 3.0, false, false, 0.25])),
        (0, 0, json!([1.0, 6.0, true, false, 0.25])),
        (0, 9, json!([1.0, 6.0, true, true, 0.25])),
    ] {
        until(expected, || {
            (round, idle, waited) = (round + 1, idle + idle_gain, waited + waited_gain);
            set_counters(&host, "web", round, Some(waited), round);
            set_cpu_times(&host, round, idle);
            let load: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
            let (pool, web) = (&load["pools"][1], &load["containers"][1]);
            json!([pool["busy"], pool["usedCpus"], pool["full"], pool["starving"], web["throttled"]])
        });
    }
    top.kill().and_then(|()| top.wait()).unwrap();
}

#[test]
fn container_metrics_follow_the_kernels_counters_through_a_change_of_the_pools() {
    let mut host = db_and_web();
    let db = |name: &str, more: &str| {
        format!("corepin_container_{name}{{namespace=\"default\",pod=\"db\",container=\"app\"{more}}}")
    };
    let (busy, waited) = (
        "corepin_pool_cpu_seconds_total{pool=\"shared\",mode=\"busy\"}",
        "corepin_pool_waited_seconds_total{pool=\"shared\"}",
    );
    let unread = host.corepin.get("/metrics").1;
    assert!(!unread.contains(&db("used_seconds_total", "")) && !unread.contains(busy) && !unread.contains(waited));

    set_counters(&host, "db", 7, Some(1), 3);
    set_counters(&host, "web", 50, Some(20), 0);
    set_cpu_times(&host, 100, 100);
    for (series, value) in [
        (db("held_cpus", ",pool=\"exclusive\""), 2.0),
        (db("used_seconds_total", ""), 7.0),
        (db("waited_seconds_total", ""), 1.0),
        (db("throttled_periods_total", ",quota=\"container\""), 3.0),
        (busy.into(), 0.0),
    ] {
        assert_eq!(host.corepin.metric(&series), value, "{series}");
    }
    set_counters(&host, "web", 60, Some(24), 0);
    set_cpu_times(&host, 110, 100);
    assert_eq!([busy, waited].map(|series| host.corepin.metric(series)), [60.0, 4.0]);

    let text = host.corepin.get("/metrics").1;
    assert!(!text.contains("pod=\"web\""), "only pinned containers have series of their own");

    // The pool loses a container and gains two CPUs, and its counters go on from where they were.
    host.delete("web");
    host.delete("db");
    set_cpu_times(&host, 111, 100);
    assert_eq!([busy, waited].map(|series| host.corepin.metric(series)), [68.0, 4.0]);
    assert!(!host.corepin.get("/metrics").1.contains("pod=\"db\""));
}

#[test]
fn a_pods_name_stays_inside_its_label() {
    let mut host = db_and_web();
    host.start("a\"} 1\\", guaranteed(1000));
    assert_contains(&host.corepin.get("/metrics").1, r#"pod="a\"} 1\\",container="app",pool="exclusive"} 1.0"#);
}

#[test]
fn a_scrape_that_is_stuck_on_a_cgroup_holds_up_no_reply() {
    let mut host = db_and_web();
    let stats = host.runtime.instances["db"].cgroup.join("../cpu.stat");
    nix::unistd::mkfifo(&stats, nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::thread::scope(|scope| {
        let scrape = scope.spawn(|| host.corepin.get("/metrics").0);
        // This returns once corepin has opened the other end. Its read then lasts until the pipe is closed.
        let pipe = fs::File::options().write(true).open(&stats).unwrap();
        let instance = host.runtime.prepare("cache", &guaranteed(1000));
        host.runtime.create("cache", instance).unwrap();
        assert_eq!(host.runtime.instances["cache"].cpu.cpus, "1");
        assert!(!scrape.is_finished());
        drop(pipe);
        assert_eq!(scrape.join().unwrap(), 200);
    });
}

#[test]
fn history_outlives_a_restart_and_a_kill() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.set("AUDIT_INTERVAL", "0.2");
    host.start_corepin();
    host.start("db", guaranteed(2000));
    host.delete("db");
    host.restart_corepin();
    assert_contains(&host.corepin.run(&["explain", "db"]).stdout, "on exclusive CPUs 2-3");

    host.try_start("greedy", guaranteed(8000)).unwrap_err();
    let file = host.corepin.path("state/history.json");
    until(true, || fs::read_to_string(&file).unwrap().contains("greedy"));
    host.corepin.stop(Signal::SIGKILL);
    host.start_corepin();
    assert_contains(&host.corepin.run(&["explain", "greedy"]).stdout, "Refused: app: asked for 8");
}

#[test]
fn a_damaged_history_is_set_aside_and_an_edited_one_is_bounded_and_made_safe() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let file = host.corepin.path("state/history.json");
    for (damaged, why) in
        [("{\"version\": 1, \"ite", "it is damaged"), ("{\"version\": 2, \"items\": []}", "version 2")]
    {
        put(&file, damaged);
        host.start_corepin();
        assert_contains(&host.corepin.told("StateSetAside"), why);
        assert_eq!(fs::read_to_string(file.with_extension("json.aside")).unwrap(), damaged);
        host.stop_corepin();
    }
    let item = json!({"kind": "Moved", "message": "\x1b[2J", "count": u64::MAX, "time": u64::MAX});
    put(&file, json!({"version": 1, "items": vec![item; 2000]}).to_string());
    host.start_corepin();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    assert_eq!(host.corepin.status()["history"].as_array().unwrap().len(), 500);
    assert!(host.corepin.told("Moved").starts_with("\\u{1b}[2J"));
}

#[test]
fn a_history_that_cannot_be_saved_is_a_trouble_until_it_can() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    let obstacle = host.corepin.path("state/history.tmp");
    fs::create_dir_all(&obstacle).unwrap();
    host.start_corepin();
    assert_eq!(host.start("db", guaranteed(2000)), "2-3");
    until(true, || host.corepin.trouble("StateUnavailable").contains("history.json"));
    fs::remove_dir(obstacle).unwrap();
    until("", || host.corepin.trouble("StateUnavailable"));
}

#[test]
fn status_at_384_cpus_has_whole_names_and_no_mark_twice() {
    let mut host = Host::new(Machine { nodes: 4, cores: 48, ..D16 }, "");
    let name = |index: usize| format!("payments-gateway-{index}-canary-eu-west-5d8f7c9b4-x2k4q");
    for index in 0..60 {
        host.start(&name(index), guaranteed(4000));
    }
    let screen = host.corepin.run(&["status"]).stdout;
    assert!(screen.lines().all(|line| line.len() <= 80), "{screen}");
    let (map, table) = screen.split_once("NAMESPACE/POD/CONTAINER").unwrap();
    let mut marks = BTreeSet::new();
    for index in 0..60 {
        let row = table.lines().find(|line| line.contains(&format!("default/{}/app", name(index)))).unwrap();
        let mark = row.split(' ').next().unwrap();
        assert!(marks.insert(mark), "{mark} is there twice in:\n{screen}");
        assert_eq!(map.matches(&mark.repeat(2)).count(), 2, "{mark} should have two cores in:\n{screen}");
    }
}

#[test]
fn status_and_explain_show_who_waits_and_in_which_order() {
    let mut host = db_and_web();
    host.try_start("first", guaranteed(7000)).unwrap_err();
    host.try_start("second", guaranteed(6000)).unwrap_err();
    let status = host.corepin.run(&["status"]).stdout;
    assert_contains(&status, "1 default/first/app 7 CPUs");
    assert_contains(&status, "2 default/second/app 6 CPUs");
    let explanation = host.corepin.run(&["explain", "second"]).stdout;
    assert_contains(&explanation, "app: refused, and waiting for 6 exclusive CPUs");
    assert_contains(&explanation, "after 1 container that asked earlier");
    assert_contains(&host.corepin.run(&["top", "--interval", "0.2"]).stdout, "2 containers, for 13 exclusive CPUs");
}

#[test]
fn explain_on_standby_shows_kubelets_cpus_and_what_corepin_would_do() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.set_kubelet_policy("static");
    host.start_corepin();
    host.start("db", guaranteed(2000));
    host.tamper("db", "cpuset.cpus.effective", "4-5");
    let db = host.corepin.run(&["explain", "db"]).stdout;
    assert_contains(&db, "kubelet's CPU manager policy is static");
    assert_contains(&db, "app: left to kubelet, on CPUs 4-5 later corepin pins it when it takes over");
    assert_contains(&host.corepin.run(&["status"]).stdout, "default/db/app kubelet 4-5");

    // A change of kubelet's policy would not pin this one.
    host.start("web", burstable(500));
    let web = host.corepin.run(&["explain", "web"]).stdout;
    assert_contains(&web, "app: left to kubelet later corepin will not pin it: the pod is Burstable to pin it give");
}

#[test]
fn every_view_shows_homes_the_reserved_pool_mixed_containers_and_room_to_grow() {
    let config = "{shared: {locality: numa}, trustedNamespaces: [default]}";
    let mut host = Host::before_corepin(CONTAINERD, Machine { split: false, ..D16 }, config);
    host.corepin.serve_http();
    host.start_corepin();
    let db = guaranteed(2000).annotated("grow-to.corepin.nri", "4").annotated("cpu-files.corepin.nri", "true");
    assert_eq!(host.start("db", db.annotated("nmua.corepin.nri", "restricted")), "2-3");
    host.start("dpdk", guaranteed(2500).annotated("pool.corepin.nri", "mixed"));
    assert_eq!(host.start("dns", burstable(100).annotated("pool.corepin.nri", "reserved")), "0");
    assert_eq!(host.start("web", burstable(500)), "8-15");

    let assert_shows = |arguments: &[&str], parts: &[&str]| {
        let screen = host.corepin.run(arguments).stdout;
        assert!(screen.lines().all(|line| line.len() <= 80), "{screen}");
        for part in parts {
            assert_contains(&screen, part);
        }
    };
    assert_shows(
        &["status"],
        &[
            "# . a a + + b b",
            "reserved 0 (1 CPU), the only ones for 1 container requesting 100m",
            "home 8-15 (8 CPUs), of 1 container requesting 500m",
            "grow-to 4, with room on 4-5; cpu-files",
            "default/dpdk/app mixed 6-7 0 cache - 0 also on the shared CPUs 0",
            "default/dns/app reserved 0",
            "default/web/app shared 8-15 1 home",
        ],
    );
    assert_shows(
        &["explain", "db"],
        &["would grow onto CPUs 4-5", "/run/corepin", "ignored annotation nmua.corepin.nri"],
    );
    assert_shows(&["explain", "dpdk"], &["mixed, on exclusive CPUs 6-7 and shared CPUs 0"]);
    assert_shows(&["explain", "dns"], &["in the reserved pool, on CPUs 0", "the annotation pool: reserved"]);
    assert_shows(&["explain", "web"], &["keeps it on shared CPUs of NUMA node 1, in 1 cache"]);
    assert_shows(
        &["top", "--interval", "0.2"],
        &["home 8-15 8 0.50", "reserved 1 0.10", "default/dpdk/app 2 ? ? ? ? also on", "default/dns/app reserved"],
    );
    for (series, value) in [
        ("corepin_containers{pool=\"mixed\"}", 1.0),
        ("corepin_containers{pool=\"reserved\"}", 1.0),
        ("corepin_feature_containers{feature=\"cpu_files\"}", 1.0),
        ("corepin_feature_containers{feature=\"grow_to\"}", 1.0),
        ("corepin_feature_containers{feature=\"home\"}", 1.0),
        ("corepin_growth_cpus", 2.0),
        ("corepin_fullest_home_ratio", 0.0625),
    ] {
        assert_eq!(host.corepin.metric(series), value, "{series}");
    }
}

#[test]
fn every_view_shows_what_is_lent_and_to_whom() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "lending: all");
    host.corepin.serve_http();
    host.corepin.set("CONTAINER_METRICS", "true");
    host.start_corepin();
    host.start("db", guaranteed(2000));
    let before = host.corepin.run(&["status"]).stdout;
    assert_contains(&before, "lent none; about 0s of CPU time reclaimed");
    assert_contains(&host.corepin.run(&["explain", "db"]).stdout, "lend all; nothing is lent now");

    set_counters(&host, "db", 1, None, 0);
    let mut batch = host.runtime.prepare("batch", &burstable(0));
    let parent = &mut batch.pod.linux.as_mut().unwrap().cgroup_parent;
    *parent = parent.replace("burstable", "besteffort");
    host.launch("batch", batch).unwrap();
    let (db, batch) = ("namespace=\"default\",pod=\"db\"", "namespace=\"default\",pod=\"batch\"");
    let summary = "lent 2-3 (2 CPUs), to default/batch/app; about";
    for (arguments, parts) in [
        (&["status"][..], &["# . ^ ^ . .", summary, "lends CPUs 2-3", "shared 0-1,4-7 - - - 0 borrows CPUs 2-3"][..]),
        (&["top", "--interval", "0.2"], &[summary, "lends CPUs 2-3", "borrows CPUs 2-3"]),
        (&["explain", "db"], &["CPUs 2-3 are lent to default/batch/app reclaimed about"]),
        (&["explain", "batch"], &["borrows CPUs 2-3, from default/db/app"]),
    ] {
        until("0-7", || host.cpus("batch"));
        let screen = host.corepin.run(arguments).stdout;
        parts.iter().for_each(|part| assert_contains(&screen, part));
    }
    assert_eq!(host.corepin.metric("corepin_lent_cpus"), 2.0);
    assert_eq!(host.corepin.metric(&format!("corepin_container_lent_cpus{{{db},container=\"app\"}}")), 2.0);
    assert_eq!(host.corepin.metric(&format!("corepin_container_borrowed_cpus{{{batch},container=\"app\"}}")), 2.0);
}

#[test]
fn status_fails_while_the_node_has_a_trouble_except_for_a_program_that_reads_the_json() {
    let host = &mut Host::new(W8, "");
    let codes = |host: &Host| [&["status"][..], &["status", "-o", "json"]].map(|words| host.corepin.run(words).code);
    assert_eq!(codes(host), [0, 0]);
    host.corepin.configure("reserved: {cpus: 0-63}");
    until([1, 0], || codes(host));
    host.reload("version: 1");
    until([0, 0], || codes(host));
    host.set_kubelet_policy("static");
    until([1, 0], || codes(host));
}

#[test]
fn containers_that_run_unpinned_or_without_their_variables_are_counted() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.serve_http();
    host.start("early", guaranteed(6000));
    host.start("too-many", guaranteed(6000));
    host.start_corepin();
    let counts =
        |host: &Host| ["unpinned", "incomplete"].map(|it| host.corepin.metric(&format!("corepin_{it}_containers")));
    until([1.0, 1.0], || counts(&host));
    host.delete("too-many");
    host.stop("early");
    host.start("early", guaranteed(6000));
    until([0.0, 0.0], || counts(&host));
}
