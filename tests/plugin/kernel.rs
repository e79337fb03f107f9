//! What the kernel does behind the plain files: effective cpusets, threads' own masks, and kinds of memory.

use std::fs;
use std::path::Path;

use crate::support::host::Host;
use crate::support::machine::{D16, Machine, W8, put};
use crate::support::nri::HugepageLimit;
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, burstable, guaranteed, until};

fn put_cgroup(host: &Host, file: &str, text: &str) {
    put(host.corepin.path("cgroup").join(file), text);
}

/// With one thread for each of `masks`.
fn put_process(host: &Host, pid: u32, name: &str, cgroup: &Path, masks: &[&str]) {
    let dir = host.corepin.path(&format!("proc/{pid}"));
    let _ = fs::remove_dir_all(&dir);
    put(dir.join("stat"), format!("{pid} ({name}) S 1 1 1 0 -1 4194560 0"));
    put(dir.join("cgroup"), format!("0::{}\n", cgroup.display()));
    for (thread, mask) in masks.iter().enumerate() {
        put(dir.join(format!("task/{thread}/status")), format!("Cpus_allowed_list:\t{mask}\n"));
    }
}

#[test]
fn somebody_elses_partition_is_left_out_and_named() {
    let mut host = Host::new(W8, "");
    put_cgroup(&host, "kubepods/cpuset.cpus.effective", "0-1,4-7");
    put_cgroup(&host, "rt.slice/cpuset.cpus.partition", "isolated");
    put_cgroup(&host, "rt.slice/cpuset.cpus.effective", "2-3");
    assert_eq!([host.start("db", guaranteed(2000)), host.start("web", burstable(500))], ["4-5", "0-1,6-7"]);
    let trouble = host.corepin.trouble("CpusUnavailable");
    assert_contains(&trouble, "CPUs 2-3 are online but in the cpuset partition /rt.slice, which is not corepin's");
    assert!(!trouble.contains("restart kubelet"), "{trouble}");
}

#[test]
fn a_limit_from_outside_the_node_is_obeyed_at_once_and_reported() {
    let mut host = Host::new(W8, "");
    put_cgroup(&host, "kubepods/cpuset.cpus.effective", "4-7");
    assert_eq!(host.start("db", guaranteed(2000)), "6-7");
    until(true, || host.corepin.trouble("CpusUnavailable").contains("CPUs 0-3 are online but not in the effective"));
}

#[test]
fn an_ancestors_cpuset_is_named() {
    let mut host = Host::new(W8, "");
    put_cgroup(&host, "outer/cpuset.cpus", "0-3");
    put_cgroup(&host, "outer/kubepods/cpuset.cpus.effective", "0-3");
    let mut web = host.runtime.prepare("web", &burstable(500));
    web.pod.linux.as_mut().unwrap().cgroup_parent.insert_str(0, "/outer");
    assert_eq!(host.launch("web", web).unwrap(), "0-3");
    assert_contains(&host.corepin.trouble("CpusUnavailable"), "CPUs 4-7 are online but not in the cpuset of /outer");
}

#[test]
fn corepins_own_partition_stays_in_the_machine_through_restarts_and_its_end() {
    let mut host = Host::new(W8, "partitions: root");
    assert_eq!([host.start("db", guaranteed(2000)), host.start("web", burstable(500))], ["2-3", "0-1,4-7"]);
    // As the kernel shows a partition.
    host.stop_corepin();
    for level in ["", "../", "../../"] {
        fs::write(host.runtime.instances["db"].cgroup.join(format!("{level}cpuset.cpus.exclusive")), "2-3").unwrap();
    }
    host.tamper("db", "cpuset.cpus.partition", "root");
    host.tamper("db", "cpuset.cpus.exclusive.effective", "2-3");
    put_cgroup(&host, "kubepods/cpuset.cpus.effective", "0-1,4-7");
    let check = |host: &Host| {
        assert_eq!(host.corepin.status()["pools"]["machine"], "0-7");
        assert_eq!([host.cpus("db"), host.corepin.trouble("CpusUnavailable")], ["2-3", ""]);
    };
    host.start_corepin();
    check(&host);
    host.crash_and_lose_state();
    host.start_corepin();
    check(&host);

    // The cgroup is gone, and the kernel has yet to give its CPUs back. The new huge pages make corepin look.
    host.stop("db");
    put(host.corepin.path("sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages"), "1");
    host.start("db", guaranteed(2000));
    put_cgroup(&host, "kubepods/cpuset.cpus.effective", "0-7");
    check(&host);
}

#[test]
fn a_hot_added_cpu_is_used_once_the_effective_cpuset_has_it() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.set("AUDIT_INTERVAL", "3600");
    host.set_online("0-5");
    put_cgroup(&host, "kubepods/cpuset.cpus.effective", "0-5");
    host.start_corepin();
    host.start("db", guaranteed(2000));
    host.set_online("0-7");
    assert_eq!(host.start("web", burstable(500)), "0-1,4-5");
    put_cgroup(&host, "kubepods/cpuset.cpus.effective", "0-7");
    until("0-1,4-7", || host.cpus("web"));
    assert_eq!(host.cpus("db"), "2-3");
}

#[test]
fn verify_compares_the_effective_cpuset() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    host.tamper("db", "cpuset.cpus.effective", "2-3");
    assert_eq!(host.corepin.run(&["verify"]).code, 0);
    host.tamper("db", "cpuset.cpus.effective", "2");
    let verdict = host.corepin.run(&["verify"]);
    assert_eq!(verdict.code, 1);
    assert_contains(&verdict.stdout, "default/db/app: its effective cpuset is 2, and the ledger says 2-3");
}

#[test]
fn verify_tells_a_stale_affinity_from_deliberate_pinning() {
    let mut host = Host::new(W8, "");
    assert_eq!([host.start("db", guaranteed(4000)), host.start("web", burstable(500))], ["2-5", "0-1,6-7"]);
    let verify = |name: &str, masks: &[&str]| {
        put_process(&host, 7, name, &host.runtime.instances[name].cgroup, masks);
        let verdict = host.corepin.run(&["verify"]);
        (verdict.code, verdict.stdout)
    };
    for masks in [&["2", "3", "4", "5"][..], &["2-5", "3"], &["2-3", "4", "5"]] {
        let (code, screen) = verify("db", masks);
        assert!(code == 0 && !screen.contains("note"), "{screen}");
    }
    for (name, masks, wanted_code, wanted) in [
        ("db", &["2", "3"][..], 0, "note default/db/app: it pins each thread to one CPU, and none to CPUs 4-5"),
        ("db", &["2-3", "2-3"], 1, "keeps it on CPUs 2-3 out of 2-5, and no thread can use CPUs 4-5"),
        ("web", &["0"], 1, "MISMATCH default/web/app: the affinity of process 7 (web) keeps it on CPUs 0 out of"),
    ] {
        let (code, screen) = verify(name, masks);
        assert_eq!(code, wanted_code, "{screen}");
        assert_contains(&screen, wanted);
    }
}

#[test]
fn doctor_warns_of_the_runtimes_affinity_but_not_of_its_cpuset_or_isolcpus() {
    let host = Host::before_corepin(CONTAINERD, Machine { isolated: "6-7", ..W8 }, "");
    let doctor = |mask| {
        put_process(&host, 9, "containerd", Path::new("/../system.slice/containerd.service"), &[mask]);
        host.corepin.run(&["doctor"]).stdout
    };
    assert!(!doctor("0-5").contains("affinity"));
    assert_contains(&doctor("0-1"), "warn affinity containerd (process 9) has the CPU affinity 0-1");
    put_cgroup(&host, "system.slice/containerd.service/cpuset.cpus.effective", "0-1");
    assert!(!doctor("0-1").contains("affinity"));
}

/// The memory nodes of a container that fits only on node 1, where the nodes' files are as given.
fn mems_on_node_1(files: &[(&str, &str)]) -> String {
    let mut host = Host::before_corepin(CONTAINERD, D16, "memory: local");
    for (file, text) in files {
        put(host.corepin.path("sys/devices/system/node").join(file), text);
    }
    host.start_corepin();
    assert_eq!(host.start("db", guaranteed(8000)), "4-7,12-15");
    host.file("db", "cpuset.mems")
}

#[test]
fn movable_memory_is_never_a_containers_only_memory() {
    let memoryless_beside_pmem = [
        ("node1/meminfo", "Node 1 MemTotal: 0 kB"),
        ("node1/distance", "21 10 17"),
        ("node2/meminfo", "Node 2 MemTotal: 130023424 kB"),
        ("has_memory", "0,2"),
        ("has_normal_memory", "0"),
    ];
    assert_eq!(mems_on_node_1(&memoryless_beside_pmem), "0");
    assert_eq!(mems_on_node_1(&[("has_memory", "0-1"), ("has_normal_memory", "0")]), "0-1");
}

#[test]
fn a_nodes_meminfo_outranks_has_normal_memory() {
    assert_eq!(mems_on_node_1(&[("has_normal_memory", "0")]), "0-1", "it has memory, but maybe no normal memory");
    assert_eq!(mems_on_node_1(&[("has_normal_memory", "0-1"), ("node1/meminfo", "Node 1 MemTotal: 0 kB")]), "0");
    assert_eq!(mems_on_node_1(&[("has_normal_memory", "0-1")]), "1");
}

/// Reported against kubelet, which counts huge pages only when it starts.
#[test]
fn huge_pages_count_as_soon_as_they_are_allocated() {
    let mut host = Host::before_corepin(CONTAINERD, D16, "memory: local");
    let pool = host.corepin.path("sys/devices/system/node/node1/hugepages/hugepages-1048576kB/nr_hugepages");
    put(&pool, "0");
    host.start_corepin();
    assert_eq!(host.start("before", guaranteed(2000)), "1,9");
    put(&pool, "4");
    let mut dpdk = host.runtime.prepare("dpdk", &guaranteed(2000));
    dpdk.hugepages = vec![HugepageLimit { page_size: "1GB".into(), limit: 2 << 30 }];
    assert_eq!([host.launch("dpdk", dpdk).unwrap(), host.file("dpdk", "cpuset.mems")], ["4,12", "1"]);
    assert_eq!([host.cpus("before"), host.corepin.told("MachineChanged")], ["1,9", ""]);
}

#[test]
fn a_request_that_shares_cannot_show_is_said_to_be_unknown() {
    let mut host = Host::new(Machine { cores: 160, ..W8 }, "");
    assert_eq!(host.start("with-quota", guaranteed(300_000)), "2-301");
    assert!(!host.corepin.told("Pinned").contains("unknown"));
    host.delete("with-quota");
    let mut without_quota = host.runtime.prepare("big", &guaranteed(300_000));
    without_quota.cpu.quota = None;
    assert_eq!(host.launch("big", without_quota).unwrap(), "2-257");
    assert_contains(&host.corepin.told("Pinned"), "whether it asked for more than 256 CPUs is unknown");
}

#[test]
fn two_partitions_of_others_are_each_reported_once() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.set("AUDIT_INTERVAL", "0.1");
    put_cgroup(&host, "kubepods/cpuset.cpus.effective", "0-3");
    for (slice, cpus) in [("a.slice", "4-5"), ("b.slice", "6-7")] {
        put_cgroup(&host, &format!("{slice}/cpuset.cpus.partition"), "isolated");
        put_cgroup(&host, &format!("{slice}/cpuset.cpus.effective"), cpus);
    }
    host.start_corepin();
    for number in 0..5 {
        host.start(&format!("web-{number}"), burstable(100));
        std::thread::sleep(std::time::Duration::from_millis(300));
    }
    let history = host.corepin.status()["history"].take();
    let told = history.as_array().unwrap().iter().filter(|item| item["kind"] == "CpusUnavailable");
    assert_eq!(told.map(|item| &item["count"]).collect::<Vec<_>>(), [1, 1]);
}
