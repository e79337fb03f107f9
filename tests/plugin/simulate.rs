//! `corepin simulate` on manifests as people keep them.

use serde_json::Value;

use crate::support::assert_contains;
use crate::support::corepin::{Corepin, Outcome};
use crate::support::machine::put;

fn simulate(text: &str) -> Outcome {
    let corepin = Corepin::new();
    put(corepin.path("pods.yaml"), text);
    corepin.run(&[
        "simulate",
        "--shape",
        "cores=8,threads=2",
        "-o",
        "json",
        corepin.path("pods.yaml").to_str().unwrap(),
    ])
}

/// `pod/container=cpus` after each step.
fn steps(outcome: &Outcome) -> Vec<String> {
    let simulation: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{}", outcome.stderr));
    let describe = |container: &Value| {
        format!("{}/{}={}", container["pod"], container["container"], container["cpus"]).replace('"', "")
    };
    let step = |step: &Value| {
        step["status"]["containers"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>().join(" ")
    };
    simulation["steps"].as_array().unwrap().iter().map(step).collect()
}

fn example(name: &str, flags: &[&str]) -> Vec<String> {
    let file = format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"));
    steps(&Corepin::new().run(&[&["simulate", "-o", "json", &file], flags].concat()))
}

#[test]
fn the_shipped_walk_through_is_the_walk_through() {
    let roomy = "db/app=2-3 web-0/app=0-1,4-7 web-1/app=0-1,4-7";
    assert_eq!(
        example("walk-through.yaml", &[]),
        ["db/app=2-3", roomy, "cache/app=1 db/app=2-3 web-0/app=0,4-7 web-1/app=0,4-7", roomy]
    );
}

#[test]
fn the_other_examples_do_what_their_docs_say() {
    assert_eq!(example("pod.yaml", &["--shape", "cores=2"]), ["pinned/app=1"]);
    assert_eq!(example("ranking.yaml", &[]).pop().unwrap(), "small/app=2-5 large/app=8-15 medium/app=16-21");
}

#[test]
fn every_spelling_of_a_manifest_gives_the_same() {
    let pod = |cpu: &str| {
        format!(
            "kind: Pod\nmetadata: {{name: db}}\nspec:\n  containers:\n  - name: app\n    resources: {{limits: {{cpu: {cpu}, memory: 1Gi}}}}\n"
        )
    };
    let json = r#"{"kind": "PodList", "items": [{"metadata": {"name": "db"}, "spec": {"containers": [{"name": "app",
        "resources": {"requests": {"cpu": "2", "memory": "1024Mi"}, "limits": {"cpu": 2, "memory": "1Gi"}}}]}}]}"#;
    let saved_on_windows =
        format!("\u{feff}---\r\n# db\r\nkind: Service\r\n---\r\n{}---\r\n", pod("2").replace('\n', "\r\n"));
    for manifest in [pod("2"), pod("\"2\""), pod("2.0"), pod("2000m"), json.into(), saved_on_windows] {
        assert_eq!(steps(&simulate(&manifest)), ["db/app=2-3"], "{manifest}");
    }
}

#[test]
fn workloads_init_containers_and_sidecars_are_played_as_kubelet_would() {
    let manifest = "
kind: List
items:
- {kind: ConfigMap, metadata: {name: settings}}
- kind: StatefulSet
  metadata: {name: db}
  spec:
    replicas: 2
    template:
      spec:
        initContainers:
        - {name: init, resources: {limits: {cpu: 8, memory: 1Gi}}}
        - {name: proxy, restartPolicy: Always, resources: {limits: {cpu: 1, memory: 1Gi}}}
        containers: [{name: app, resources: {limits: {cpu: 2, memory: 1Gi}}}]
---
kind: Job
metadata: {name: batch}
spec: {template: {spec: {containers: [{name: app, resources: {limits: {cpu: 2}}}]}}}
";
    let outcome = simulate(manifest);
    assert_eq!(steps(&outcome)[1], "db-0/proxy=1 db-0/app=2-3 db-1/proxy=4 db-1/app=6-7 batch-0/app=0,5,8-15");
    assert_contains(&outcome.stderr, "skipped, as they make no running pods: ConfigMap settings");
}

#[test]
fn a_scenario_resizes_restarts_and_unplugs() {
    let scenario = "steps:\n- start: {name: db, cpu: 2}\n- resize: {name: db, cpu: 4}\n- restart: db\n- offline: 4-5\n- resize: {name: db, cpu: 500m}\n- online: 4-5\n";
    assert_eq!(
        steps(&simulate(scenario)),
        ["2-3", "2-5", "2-5", "2-3,6-7", "0-3,6-15", "0-15"].map(|cpus| format!("db/app={cpus}"))
    );
}

#[test]
fn what_is_ambiguous_or_wrong_is_named() {
    let limited = |limits: &str| {
        format!("{{kind: Pod, metadata: {{name: db}}, spec: {{containers: [{{name: app, resources: {limits}}}]}}}}")
    };
    for (input, message) in [
        (
            limited("{limits: {cpu: '1,5'}}"),
            "Pod db: container app: limits.cpu is \"1,5\", which is not a quantity; write it like 2 or 500m",
        ),
        (limited("{limits: {cpu: 1}, requests: {cpu: 2}}"), "requests.cpu is above limits.cpu"),
        (
            "kind: Deployment\nspec: {replicas: 99999999, template: {spec: {containers: [{name: a}]}}}".into(),
            "must be from 0 to 10000",
        ),
        ("steps:\n- strat: {name: db, cpu: 2}".into(), "pods.yaml:2: unknown value \"strat\"; did you mean \"start\"?"),
        (
            "steps:\n- start: {name: redis, cpu: 2}\n- stop: reddis".into(),
            "step 2: no pod named reddis has been started; did you mean redis?",
        ),
        ("kind: Service".into(), "found 0 pods or steps"),
    ] {
        let outcome = simulate(&input);
        assert_eq!(outcome.code, 1, "{input}");
        assert_contains(&outcome.stderr, message);
    }
}
