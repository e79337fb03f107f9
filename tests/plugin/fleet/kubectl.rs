//! `kubectl corepin`, with a shell script in place of kubectl.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::corepin::{Outcome, binary, outcome};

/// It answers from the files in its directory, and its `exec` prints its arguments.
const KUBECTL: &str = r#"#!/bin/sh
cd "${0%/*}"
case "$*" in
  *can-i*) cat may ;;
  *"get pods"*nodeName=n1*) grep n1 pods ;;
  *"get pods"*nodeName=*) ;;
  *"get pods"*) cat pods ;;
  *"get nodes"*) cat cordoned ;;
  *"get cpumaps"*) cat cpumaps ;;
  *"get pod db"*) printf 'shop/db n1' ;;
  *continue=next) cat page2 ;;
  *continue=) cat page1 ;;
  *) echo "$*" && exit 3 ;;
esac
"#;

struct Workstation(tempfile::TempDir);

impl Workstation {
    fn new(may_exec: &str, nodes: &[&str]) -> Self {
        let workstation = Self(tempfile::tempdir().unwrap());
        workstation.put("may", may_exec);
        let pods: String = nodes.iter().map(|node| format!("kube-system\tcorepin-{node}\t{node}\tRunning\n")).collect();
        workstation.put("pods", &pods);
        workstation.put("script", KUBECTL);
        // A file that this process has had open for writing can be busy, if another test forks meanwhile.
        let dir = workstation.0.path();
        assert!(Command::new("install").args(["script", "kubectl"]).current_dir(dir).status().unwrap().success());
        symlink(binary(), dir.join("kubectl-corepin")).unwrap();
        workstation
    }

    fn put(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn run(&self, arguments: &str) -> Outcome {
        let dir = self.0.path();
        let mut command = Command::new(dir.join("kubectl-corepin"));
        outcome(command.args(arguments.split_whitespace()).env("PATH", format!("{}:/usr/bin:/bin", dir.display())))
    }
}

#[test]
fn released_invocations_run_in_the_pod_with_their_flags_and_its_exit_code() {
    let workstation = Workstation::new("yes", &["n1"]);
    for (typed, in_pod) in [
        ("status", "status"),
        ("status n1 --watch --all -o json", "status --watch --all -o json"),
        ("verify -ojson", "verify -ojson"),
        ("doctor n1 --config /c.yaml", "doctor --config /c.yaml"),
        ("topology n1", "topology"),
        ("unpin-all n1", "unpin-all"),
        ("explain db --output=json", "explain shop/db --output=json"),
        ("explain shop/db", "explain shop/db"),
    ] {
        let outcome = workstation.run(typed);
        let exec = format!("exec --namespace=kube-system corepin-n1 --container=corepin -- corepin {in_pod}\n");
        assert_eq!((outcome.code, outcome.stdout), (3, exec), "{typed}");
    }
    assert!(
        workstation
            .run("top --context prod n1 --kubeconfig k")
            .stdout
            .starts_with("--context prod --kubeconfig k exec")
    );
}

#[test]
fn mistakes_have_their_released_exit_codes() {
    let workstation = Workstation::new("yes", &["n1", "n2"]);
    for (typed, code, words) in [
        ("", 2, "Usage"),
        ("stat", 2, "status"),
        ("explain", 2, "POD"),
        ("status ../secrets", 2, "no Kubernetes object can have that name"),
        ("status n9", 1, "no corepin pod is running on n9"),
        ("verify", 1, "name one: kubectl corepin verify NODE"),
        ("help", 0, "uninstall"),
        ("--help", 0, "--context"),
    ] {
        let outcome = workstation.run(typed);
        assert_eq!(outcome.code, code, "{typed}");
        assert_contains(&(outcome.stdout + &outcome.stderr), words);
    }
}

#[test]
fn the_overview_reads_every_page_and_shows_up_missing_stale_and_malformed_cpumaps() {
    let workstation = Workstation::new("yes", &["n1", "n3", "n4"]);
    let cpumap = |node: &str, status: Value| json!({ "metadata": { "name": node }, "status": status });
    let active =
        json!({ "state": "active", "summary": { "freeCpus": 5, "exclusiveCpus": 2, "largestSingleNodeRequest": 3 } });
    let first = [cpumap("n1", active.clone()), cpumap("n2", active)];
    workstation.put("page1", &json!({ "metadata": { "continue": "next" }, "items": first }).to_string());
    workstation.put("page2", &json!({ "items": [cpumap("n3", json!({ "pools": 7 }))] }).to_string());
    let table = "n1 active 5 2 3 0 0 0 - n2 unknown 5 2 3 0 0 0 NoPod n3 unknown - - - - - - BadCpuMap n4 unknown - - - - - - NoCpuMap";
    assert_contains(&workstation.run("status").stdout, table);

    workstation.put("may", "no");
    let overview: Value = serde_json::from_str(&workstation.run("status -o json").stdout).unwrap();
    assert_eq!((overview["nodes"].as_array().unwrap().len(), &overview["nodes"][1]["troubles"]), (3, &json!([])));
}

fn with_two_active_nodes() -> Workstation {
    let workstation = Workstation::new("yes", &["n1", "n2"]);
    let status = json!({ "state": "active", "summary": { "freeCpus": 5, "exclusiveCpus": 0 } });
    let items = ["n1", "n2"].map(|node| json!({ "metadata": { "name": node }, "status": status }));
    workstation.put("page1", &json!({ "items": items }).to_string());
    workstation.put("cpumaps", "n1 n2");
    workstation.put("cordoned", "");
    workstation
}

#[test]
fn a_bare_status_shows_the_node_whose_pod_is_down_and_fails() {
    let workstation = with_two_active_nodes();
    assert_eq!(workstation.run("status").code, 0);
    for second_pod in ["", "kube-system\tp\tn2\tPending\n", "kube-system\tp\tn2\tRunning\tCrashLoopBackOff\n"] {
        workstation.put("pods", &format!("kube-system\tcorepin-n1\tn1\tRunning\n{second_pod}"));
        let status = workstation.run("status");
        assert_contains(&status.stdout, "Active on 1 of 2 nodes");
        assert_contains(&status.stdout, "n2: NoPod");
        assert_eq!(status.code, 1);
    }
}

#[test]
fn a_cordoned_node_has_no_free_capacity() {
    let workstation = with_two_active_nodes();
    assert_contains(&workstation.run("status").stdout, "with 10 CPUs free");
    workstation.put("cordoned", "n2");
    let status = workstation.run("status").stdout;
    assert_contains(&status, "n2 active,cordoned 5");
    assert_contains(&status, "with 5 CPUs free");
}
