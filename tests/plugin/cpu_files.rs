//! The annotation `cpu-files`, and the directory that it mounts.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::stat::Mode;

use crate::support::host::Host;
use crate::support::machine::{D16, W8, put};
use crate::support::stand_in::{CONTAINERD, cpu_of};
use crate::support::{Ask, assert_contains, burstable, guaranteed, until};

fn asking(ask: Ask) -> Ask {
    ask.annotated("cpu-files.corepin.nri", "true")
}

/// The host's side of the container's `/run/corepin`.
fn mounted(host: &Host, name: &str) -> Option<PathBuf> {
    host.runtime.instances[name].mount("/run/corepin").map(|mount| mount.source.clone().into())
}

/// `exclusive|shared|numa-nodes`
fn lists(dir: &Path) -> String {
    let read = |name| fs::read_to_string(dir.join(name)).unwrap().strip_suffix('\n').unwrap().to_owned();
    ["exclusive", "shared", "numa-nodes"].map(read).join("|")
}

fn start(host: &mut Host, name: &str, ask: Ask) -> PathBuf {
    host.start(name, asking(ask));
    mounted(host, name).unwrap()
}

#[test]
fn without_the_annotation_there_is_no_mount_directory_or_thread() {
    let mut host = Host::new(W8, "");
    host.start("db", guaranteed(2000));
    host.start("web", burstable(500).annotated("cpu-files.corepin.nri", "false"));
    host.start("pod/other", burstable(500).annotated("cpu-files.corepin.nri/container.app", "true"));
    until(true, || host.saved_state().to_string().contains("2-3"));
    assert!(host.runtime.instances.values().all(|instance| instance.container.mounts.is_empty()));
    assert!(!host.corepin.path("corepin-mounts").exists());
    assert!(!host.corepin.threads().iter().any(|name| name == "mounts" || name == "podresources"));
}

#[test]
fn the_files_are_there_at_the_reply_for_any_user_and_hold_only_the_containers_own_cpus() {
    let mut host = Host::new(D16, "");
    let web = start(&mut host, "web", burstable(500));
    assert_eq!(lists(&web), "|0-15|0-1");
    let instance = host.runtime.prepare("db", &asking(guaranteed(8000)));
    host.runtime.create("db", instance).unwrap();
    let db = mounted(&host, "db").unwrap();
    assert_eq!((lists(&db), lists(&web)), ("4-7,12-15||1".into(), "|0-3,8-11|0".into()));

    assert!(host.runtime.instances["db"].mount("/run/corepin").unwrap().options.contains(&"ro".into()));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let modes: Vec<u32> = fs::read_dir(&db).unwrap().map(|file| mode(&file.unwrap().path())).collect();
    assert_eq!((mode(&host.corepin.path("corepin-mounts")), mode(&db), modes), (0o700, 0o755, vec![0o644; 3]));

    host.stop("db");
    until("|0-15|0-1", || lists(&web));
    until(false, || db.exists());
}

#[test]
fn a_cpu_is_listed_only_while_the_cgroup_has_it() {
    let mut host = Host::new(W8, "");
    let db = start(&mut host, "db", guaranteed(2000));
    host.runtime.begin_resize("db", cpu_of(&guaranteed(4000))).unwrap();
    assert_eq!(lists(&db), "2-3||0");
    host.runtime.confirm_resize("db");
    until(format!("{}||0", host.cpus("db")), || lists(&db));
    assert_eq!(host.cpus("db"), "2-5");

    host.runtime.begin_resize("db", cpu_of(&guaranteed(1000))).unwrap();
    assert_eq!(lists(&db), format!("{}||0", host.cpus("db")));
    host.runtime.confirm_resize("db");
    host.resize("db", 1500).unwrap();
    until("|0-7|0", || lists(&db));
    assert_eq!(host.resize("db", 2000).unwrap() + "||0", lists(&db));
}

#[test]
fn the_files_follow_a_reload_hotplug_and_unpin_all() {
    let mut host = Host::new(W8, "");
    let web = start(&mut host, "web", burstable(500));
    let db = start(&mut host, "db", guaranteed(2000));
    host.reload("reserved: {cpus: '0', strict: true}");
    until("|1,4-7|0", || lists(&web));
    host.set_online("0-1,4-7");
    until("4-5||0", || lists(&db));
    assert_eq!(host.corepin.run(&["unpin-all"]).code, 0);
    until("|0-1,4-7|0", || lists(&db));
}

#[test]
fn a_tight_reader_sees_only_whole_lists_through_resizes_restarts_and_a_lost_state_directory() {
    let mut host = Host::new(W8, "");
    let db = start(&mut host, "db", guaranteed(2000));
    let inode = fs::metadata(&db).unwrap().ino();
    let is_done = AtomicBool::new(false);
    let seen = std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut seen = BTreeSet::new();
            while !is_done.load(Ordering::Relaxed) {
                seen.insert(fs::read_to_string(db.join("exclusive")).unwrap_or_else(|error| error.to_string()));
            }
            seen
        });
        let work = scope.spawn(|| {
            for round in 0..40 {
                for millis in [4000, 2000] {
                    let cpus = host.resize("db", millis).unwrap();
                    until(format!("{cpus}||0"), || lists(&db));
                }
                if round % 20 == 0 {
                    host.restart_corepin();
                    host.crash_and_lose_state();
                    host.start_corepin();
                }
            }
        });
        let outcome = work.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
        reader.join().unwrap()
    });
    assert_eq!(Vec::from_iter(seen), ["2-3\n", "2-5\n"]);
    assert_eq!(fs::metadata(&db).unwrap().ino(), inode, "a mount would have stayed on the old directory");
    assert_eq!(host.corepin.told("CpuFilesUnavailable"), "");

    fs::remove_file(db.join("shared")).unwrap();
    until(true, || db.join("shared").exists());
}

#[test]
fn what_happened_while_corepin_was_down_is_made_up_for_or_reported() {
    let mut host = Host::new(W8, "");
    let web = start(&mut host, "web", burstable(500));
    let db = start(&mut host, "db", guaranteed(2000));
    host.stop_corepin();
    host.stop("db");
    host.start("late", asking(burstable(500)));
    host.start_corepin();
    until(false, || db.exists());
    until("|0-7|0", || lists(&web));
    let late = "corepin's /run/corepin is not mounted: the container was created while corepin could not add it; \
                restart the pod";
    until(late, || host.corepin.told("CpuFilesUnavailable"));

    // With no such container left, the next process still clears up.
    host.stop_corepin();
    host.stop("web");
    host.stop("late");
    host.start_corepin();
    until(0, || fs::read_dir(web.parent().unwrap()).unwrap().count());
}

#[test]
fn a_mount_that_would_fail_or_leak_is_left_out_and_the_container_runs() {
    let mut host = Host::new(W8, "");
    let cases = [
        ("/run", "ro", "the volume at /run is read-only"),
        ("/var/run/", "ro", "the volume at /var/run/ is read-only"),
        ("/run", "rshared", "the volume at /run is Bidirectional"),
        ("/run/corepin/token", "rw", "the container has a volume at /run/corepin/token"),
    ];
    for (index, (volume, option, why)) in cases.into_iter().enumerate() {
        let name = format!("pod-{index}");
        let instance = host.runtime.prepare(&name, &asking(burstable(100))).with_volume(volume, &["rbind", option]);
        host.launch(&name, instance).unwrap();
        assert_eq!(host.runtime.instances[&name].container.mounts.len(), 1);
        until(true, || host.corepin.told("CpuFilesUnavailable").contains(why));
    }
    let instance = host.runtime.prepare("fine", &asking(burstable(100))).with_volume("/run", &["rbind", "rw"]);
    host.launch("fine", instance).unwrap();
    assert!(mounted(&host, "fine").is_some());

    let mut instance = host.runtime.prepare("odd", &asking(burstable(100)));
    instance.container.id = "../../escaped".into();
    host.launch("odd", instance).unwrap();
    until(true, || host.corepin.told("CpuFilesUnavailable").contains("\"../../escaped\" cannot name a directory"));
    assert!(mounted(&host, "odd").is_none() && !host.corepin.path("escaped").exists());

    host.start("sandboxed", asking(burstable(100)).under("kata"));
    until(true, || host.corepin.told("CpuFilesUnavailable").contains("other numbers inside a sandbox"));
    assert_eq!(mounted(&host, "sandboxed"), None);
}

#[test]
fn a_container_that_is_created_on_standby_has_empty_files_until_the_takeover() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.set_kubelet_policy("static");
    host.start_corepin();
    host.start("db", asking(guaranteed(2000)));
    let dir = mounted(&host, "db").unwrap();
    assert_eq!(lists(&dir), "||");
    host.set_kubelet_policy("none");
    until("2-3||0", || lists(&dir));
    assert_eq!(host.corepin.told("CpuFilesUnavailable"), "");
}

#[test]
fn a_directory_that_cannot_be_written_costs_only_the_mount() {
    let mut host = Host::new(W8, "");
    let root = host.corepin.path("corepin-mounts");
    put(&root, "in the way");
    assert_eq!(host.start("db", asking(guaranteed(2000))), "2-3");
    assert_eq!(mounted(&host, "db"), None);
    assert_contains(&host.corepin.trouble("CpuFilesUnavailable"), "cannot write in");
    until(true, || host.corepin.told("CpuFilesUnavailable").contains("/run/corepin is not mounted: cannot write in"));

    fs::remove_file(&root).unwrap();
    until("", || host.corepin.trouble("CpuFilesUnavailable"));
    assert_eq!(lists(&start(&mut host, "next", guaranteed(2000))), "4-5||0");
}

#[test]
fn a_file_system_that_hangs_costs_only_the_mount() {
    let mut host = Host::new(W8, "");
    // Opening a pipe to write blocks until it has a reader.
    let pipe = host.corepin.path("corepin-mounts/unfinished");
    fs::create_dir(pipe.parent().unwrap()).unwrap();
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    assert_eq!(host.start("db", asking(guaranteed(2000))), "2-3");
    assert_eq!(host.start("cache", asking(guaranteed(2000))), "4-5");
    assert_eq!((mounted(&host, "db"), mounted(&host, "cache")), (None, None));
    assert_contains(&host.corepin.trouble("CpuFilesUnavailable"), "takes too long");

    fs::read(&pipe).unwrap();
    until("", || host.corepin.trouble("CpuFilesUnavailable"));
    assert_eq!(lists(&start(&mut host, "next", guaranteed(2000))), "6-7||0");
}
