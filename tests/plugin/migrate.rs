//! `corepin migrate`, with a script in the place of systemd and kubelet. `hack/e2e-migrate` has the real ones.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::corepin::{Outcome, outcome};
use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::{CONTAINERD, CRIO, Flavour};
use crate::support::{assert_contains, burstable, guaranteed, until};

const CONFIG: &str = "kind: KubeletConfiguration
healthzPort: 0
# Pinned for the database.
cpuManagerPolicy: static
cpuManagerPolicyOptions:
  full-pcpus-only: \"true\"
topologyManagerPolicy: single-numa-node
";
const MIGRATED: &str = "kind: KubeletConfiguration
healthzPort: 0
# Pinned for the database.
cpuManagerPolicy: none
topologyManagerPolicy: single-numa-node
";
const DROP_IN: &str = "kind: KubeletConfiguration\nmemoryManagerPolicy: Static\n";
const FLAGS: &str = "KUBELET_EXTRA_ARGS=--cpu-manager-policy=static --v=2\n";
const FILES: [&str; 5] = [
    "kubelet/config.yaml",
    "kubelet.d/memory.conf",
    "default",
    "kubelet/cpu_manager_state",
    "kubelet/memory_manager_state",
];

/// Like the real one, this kubelet does not start while a state file names another policy than its settings.
/// A file `on-VERB` is run once, before that verb.
const SYSTEMCTL: &str = r#"#!/bin/sh
cd "$(dirname "$0")/.."
if [ -e "on-$1" ]; then mv "on-$1" hook && . ./hook; fi
start() {
  cpu=none memory=None
  ! grep -q static kubelet/config.yaml default || cpu=static
  ! grep -q Static kubelet.d/memory.conf || memory=Static
  [ $cpu = static ] || [ ! -e broken ] || return
  for state in cpu:$cpu memory:$memory; do
    file=kubelet/${state%:*}_manager_state
    [ -e $file ] || echo "{\"policyName\":\"${state#*:}\"}" >$file
    grep -q "\"${state#*:}\"" $file || return
  done
  echo 70 >pid
}
case $1 in
  show) printf 'LoadState=loaded\nMainPID=%s\nEnvironmentFiles=%s/default (ignore_errors=yes)\n' "$(cat pid)" "$PWD" ;;
  stop) echo 0 >pid ;;
  start) start ;;
esac
exit 0
"#;

/// kubelet has pinned `db` to CPUs 6-7, which corepin would not have chosen.
fn static_node(config: &str) -> Host {
    static_node_on(CONTAINERD, config)
}

fn static_node_on(flavour: Flavour, config: &str) -> Host {
    let mut host = Host::before_corepin(flavour, W8, config);
    for (name, ask, cpus) in [("db", guaranteed(2000), "6-7"), ("web", burstable(500), "0-5")] {
        host.start(name, ask);
        host.tamper(name, "cpuset.cpus", cpus);
    }
    let uid = &host.runtime.instances["db"].pod.uid;
    let state = json!({ "policyName": "static", "entries": { uid: { "app": "6-7" } } }).to_string();
    for (file, text) in FILES.into_iter().zip([CONFIG, DROP_IN, FLAGS, &state, r#"{"policyName":"Static"}"#]) {
        set(&host, file, text);
    }
    set(&host, "bin/systemctl", SYSTEMCTL);
    fs::set_permissions(host.corepin.path("bin/systemctl"), fs::Permissions::from_mode(0o755)).unwrap();
    set(&host, "pid", "70");
    set(&host, "proc/70/stat", "70 (kubelet) S 1 1 1 0 -1 0");
    ["cgroup", "task/x"].iter().for_each(|file| set(&host, &format!("proc/70/{file}"), ""));
    set_command_line(&host, "--cpu-manager-policy=static");
    host.start_corepin();
    until(true, || host.saved_state()["lastGoodConfig"].is_string());
    host
}

fn set_command_line(host: &Host, flag: &str) {
    let (config, drop_ins) = (host.corepin.path(FILES[0]), host.corepin.path("kubelet.d"));
    let line = format!("kubelet\0--config\0{}\0--config-dir={}\0{flag}\0", config.display(), drop_ins.display());
    set(host, "proc/70/cmdline", &line);
}

fn set(host: &Host, file: &str, text: &str) {
    put(host.corepin.path(file), text);
}

fn get(host: &Host, file: &str) -> String {
    fs::read_to_string(host.corepin.path(file)).unwrap_or_default()
}

fn kubelets_files(host: &Host) -> [String; 5] {
    FILES.map(|file| get(host, file))
}

fn command(host: &Host, flags: &[&str]) -> Command {
    let mut command = host.corepin.command(&["migrate"]);
    let drop_ins = host.corepin.path("kubelet.d");
    command.args(flags).arg("--kubelet-config-dir").arg(drop_ins);
    command.env("PATH", format!("{}:/usr/bin:/bin", host.corepin.path("bin").display()));
    command
}

fn migrate(host: &Host, flags: &[&str]) -> Outcome {
    outcome(&mut command(host, flags))
}

/// Has the run killed when it next calls `systemctl VERB`.
fn interrupt_at(host: &Host, verb: &str, flags: &[&str]) {
    set(host, &format!("on-{verb}"), "kill -9 $PPID; exit");
    assert_eq!(command(host, flags).output().unwrap().status.code(), None);
}

#[track_caller]
fn assert_migrates(host: &Host) {
    let applied = migrate(host, &["--apply"]);
    assert_eq!(applied.code, 0, "{}{}", applied.stdout, applied.stderr);
    assert_contains(&applied.stdout, "none moved or restarted: 1 pinned, 1 shared");
    assert_eq!([host.cpus("db"), host.cpus("web"), host.exclusive()], ["6-7", "0-5", "6-7"]);
    assert_eq!(
        kubelets_files(host)[..3],
        [MIGRATED, &DROP_IN.replace("Static", "None"), &FLAGS.replace("static", "none")]
    );
}

#[test]
fn it_prints_the_steps_and_changes_nothing() {
    let host = static_node("memory: local");
    let before = kubelets_files(&host);
    let printed = migrate(&host, &[]);
    assert_eq!(printed.code, 0);
    for part in [
        "set placement.numa: single-numa-node, placement.smt: whole-cores in corepin's configuration",
        "config.yaml: # set cpuManagerPolicy: none # remove cpuManagerPolicyOptions",
        "memory.conf: # set memoryManagerPolicy: None",
        "default: # set --cpu-manager-policy=none",
        &format!("rm {}", host.corepin.path(FILES[4]).display()),
        "the ConfigMap kubelet-config",
    ] {
        assert_contains(&printed.stdout, part);
    }
    let json: Value = serde_json::from_str(&migrate(&host, &["-o", "json"]).stdout).unwrap();
    assert_eq!((&json["canApply"], &json["steps"][1]["lines"]), (&json!(true), &json!(["systemctl stop kubelet"])));
    assert_eq!((kubelets_files(&host), get(&host, "pid")), (before, "70".into()));
}

#[test]
fn it_migrates_with_a_backup_and_keeps_links_and_modes() {
    let host = static_node("");
    let (link, target) = (host.corepin.path("default"), host.corepin.path("linked"));
    fs::rename(&link, &target).unwrap();
    std::os::unix::fs::symlink(&target, &link).unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    let before = kubelets_files(&host);
    assert_migrates(&host);
    assert!(link.is_symlink() && target.metadata().unwrap().permissions().mode() & 0o777 == 0o640);

    let mut entries = fs::read_dir(host.corepin.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let backup = entries.find(|path| path.to_string_lossy().contains("kubelet-backup-")).unwrap();
    let backed_up = |file| fs::read_to_string(format!("{}{}", backup.display(), host.corepin.path(file).display()));
    assert_eq!(FILES.map(|file| backed_up(file).unwrap()), before);

    set_command_line(&host, "--cpu-manager-policy=none");
    let again = migrate(&host, &["--apply"]);
    assert_eq!(again.code, 0);
    assert_contains(&again.stdout, "there is nothing to migrate");
}

#[test]
fn it_goes_on_after_interruptions() {
    let host = static_node("");
    interrupt_at(&host, "stop", &["--apply"]);
    interrupt_at(&host, "start", &["--apply"]);
    let printed = migrate(&host, &[]);
    assert_eq!(printed.code, 1);
    assert_contains(&printed.stdout, "an earlier run stopped at step 5");
    assert_migrates(&host);
}

#[test]
fn it_goes_back_if_kubelet_does_not_return_even_when_that_is_interrupted() {
    let host = static_node("");
    let before = kubelets_files(&host);
    set(&host, "broken", "");
    set(&host, "on-start", "echo 'kill -9 $PPID; exit' >on-start");
    assert_eq!(command(&host, &["--apply", "--timeout=1"]).output().unwrap().status.code(), None);
    let failed = migrate(&host, &["--apply"]);
    assert_eq!(failed.code, 1);
    assert_contains(&failed.stderr, "it does not run; kubelet runs with its old settings again");
    assert_eq!((kubelets_files(&host), get(&host, "pid")), (before, "70\n".into()));
    assert_eq!([host.cpus("db"), host.corepin.status()["state"].to_string()], ["6-7", "\"standby\""]);
}

#[test]
fn undo_restores_the_files_and_keeps_what_somebody_else_wrote() {
    let host = static_node("");
    let before = kubelets_files(&host);
    assert_contains(&migrate(&host, &["--undo"]).stderr, "no migration is unfinished");
    interrupt_at(&host, "start", &["--apply"]);
    set(&host, FILES[0], "maxPods: 9\n");
    let undone = migrate(&host, &["--undo"]);
    assert_eq!((undone.code, kubelets_files(&host)), (0, before));
    let kept = undone.stdout.split_whitespace().find(|word| word.ends_with(".changed")).unwrap();
    assert_eq!(fs::read_to_string(kept).unwrap(), "maxPods: 9\n");
}

#[test]
fn it_mends_a_kubelet_that_a_forgotten_state_file_keeps_from_starting() {
    let host = static_node("");
    for (file, text) in FILES.into_iter().zip([MIGRATED, &DROP_IN.replace("Static", "None"), "A=--v=2"]) {
        set(&host, file, text);
    }
    fs::remove_file(host.corepin.path(FILES[3])).unwrap();
    set(&host, "pid", "0");
    assert_eq!(migrate(&host, &["--apply"]).code, 0);
    assert_eq!([get(&host, "pid"), host.exclusive()], ["70\n", "6-7"]);
}

#[test]
fn a_container_that_moved_or_restarted_is_a_finding() {
    let mut host = static_node("");
    interrupt_at(&host, "start", &["--apply"]);
    host.tamper("db", "cpuset.cpus", "4-5");
    host.stop("web");
    host.start("web", burstable(500));
    let applied = migrate(&host, &["--apply"]);
    assert_eq!(applied.code, 1);
    assert_contains(&applied.stdout, "FAIL moved default/db/app: from CPUs 6-7 to 4-5");
    assert_contains(&applied.stdout, "FAIL restarted default/web/app");
}

#[test]
fn it_refuses_what_would_not_end_well() {
    let refuses = |host: &Host, why: &str| {
        let before = kubelets_files(host);
        let refused = migrate(host, &["--apply"]);
        assert_contains(&(refused.stdout + &refused.stderr), why);
        assert_eq!((refused.code, kubelets_files(host), get(host, "pid")), (1, before, "70".into()));
    };
    refuses(&static_node("reserved: {cpus: '0,7'}"), "reserved.cpus has CPUs 7");

    let mut host = static_node("");
    let lock = fs::File::create(host.corepin.path("state/migration.lock")).unwrap();
    lock.lock().unwrap();
    refuses(&host, "another corepin migrate is at work");
    lock.unlock().unwrap();

    set(&host, "state/migration.json", "{");
    refuses(&host, "migration.json is damaged");
    fs::remove_file(host.corepin.path("state/migration.json")).unwrap();

    set_command_line(&host, "--memory-manager-policy=Static");
    refuses(&host, "no file has the flags that must change (set --memory-manager-policy=None)");
    set_command_line(&host, "--v=2");

    set(&host, FILES[0], "{kind: KubeletConfiguration, cpuManagerPolicy: static}");
    refuses(&host, "its layout is one that corepin cannot edit safely");
    set(&host, FILES[0], CONFIG);

    host.stop_corepin();
    refuses(&host, "install it first");
    set(&host, "proc/1/root/x", "");
    refuses(&host, "run the command on the node");
}

#[test]
fn a_daemon_reload_is_not_risked_beside_a_gpu_from_a_hook() {
    let mut host = static_node_on(CRIO, "");
    let mut trainer = host.runtime.prepare("trainer", &burstable(500));
    trainer.container.env = vec!["NVIDIA_VISIBLE_DEVICES=all".into()];
    host.launch("trainer", trainer).unwrap();
    assert!(!migrate(&host, &[]).stdout.contains("daemon-reload"), "no unit has to change");

    set(&host, "default", "");
    let checked = migrate(&host, &["--apply"]);
    assert_eq!(checked.code, 1);
    assert_contains(&checked.stdout, "would close the GPUs or disks of default/trainer");
}
