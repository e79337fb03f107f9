//! `corepin simulate` on manifests as people keep them.

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::corepin::{Corepin, Outcome};
use crate::support::machine::put;

fn simulate(text: &str) -> Outcome {
    simulate_with(text, &["--shape", "cores=8,threads=2", "-o", "json"])
}

fn simulate_with(text: &str, flags: &[&str]) -> Outcome {
    let corepin = Corepin::new();
    put(corepin.path("pods.yaml"), text);
    corepin.run(&[&["simulate", corepin.path("pods.yaml").to_str().unwrap()], flags].concat())
}

fn json_of(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{}", outcome.stderr))
}

/// `pod/container=cpus` at the end.
fn result(text: &str) -> String {
    steps(&simulate(text)).pop().unwrap()
}

/// A pod's `spec` for two exclusive CPUs.
const TWO_CPUS: &str = "{containers: [{name: app, resources: {limits: {cpu: 2, memory: 1Gi}}}]}";

/// `pod/container=cpus` after each step.
fn steps(outcome: &Outcome) -> Vec<String> {
    let simulation = json_of(outcome);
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
        (limited("{limit: {cpu: 1}}"), "unknown key \"limit\" under resources; did you mean \"limits\"?"),
        (limited("{limits: {CPU: 1}}"), "unknown key \"CPU\" under limits; did you mean \"cpu\"?"),
        (limited("{}").replace("resources", "resource"), "did you mean \"resources\"?"),
        (limited("null, limits: {cpu: 1}"), "limits belongs under resources"),
        (limited("{}").replace("Pod", "pod"), "pod db: unknown kind; did you mean \"Pod\"?"),
        (limited("{}").replace("kind", "Kind"), "did you mean \"kind\"?"),
        (format!("kind: Deploymnet\nspec: {{template: {{spec: {TWO_CPUS}}}}}"), "did you mean \"Deployment\"?"),
        (
            format!("kind: Deployment\nspec: {{replica: 2, template: {{spec: {TWO_CPUS}}}}}"),
            "did you mean \"replicas\"?",
        ),
        ("kind: Senario\nsteps: [{stop: db}]".into(), "did you mean \"Scenario\"?"),
        (
            "steps: [{start: {name: db, cpu: 2, deviceNodes: 3}}]".into(),
            "devices on NUMA nodes 3, but the machine has 0",
        ),
    ] {
        let outcome = simulate(&input);
        assert_eq!(outcome.code, 1, "{input}");
        assert_contains(&outcome.stderr, message);
    }
}

#[test]
fn kubectl_get_all_counts_each_pod_once() {
    let dump = include_str!("../data/manifests/get-all.yaml");
    assert_eq!(result(dump), "web-6d9f-x2k4q/app=2-3");
    let (without_the_replica_set, _) = dump.split_once("- apiVersion: apps/v1\n  kind: ReplicaSet").unwrap();
    assert_eq!(result(without_the_replica_set), "web-6d9f-x2k4q/app=2-3");
}

#[test]
fn a_pod_that_owns_pods_runs_too() {
    let owned = "{name: executor, ownerReferences: [{kind: Pod, name: driver}]}";
    let pods = format!(
        "[{{kind: Pod, metadata: {{name: driver}}, spec: {TWO_CPUS}}}, {{kind: Pod, metadata: {owned}, spec: {TWO_CPUS}}}]"
    );
    assert_eq!(result(&pods), "driver/app=2-3 executor/app=4-5");
}

#[test]
fn jobs_count_the_pods_that_run_at_once() {
    let job = |name: &str, spec: &str, status: &str| {
        format!(
            "---\nkind: Job\nmetadata: {{name: {name}}}\nspec: {{{spec}, template: {{spec: {TWO_CPUS}}}}}\nstatus: {status}\n"
        )
    };
    let manifests = [
        job("few", "parallelism: 5, completions: 2", "{}"),
        job("paused", "suspend: true", "{}"),
        job("done", "parallelism: 1", "{conditions: [{type: Complete, status: 'True'}]}"),
        job("few", "replicas: 1", "{}").replace("Job", "Deployment"),
    ];
    assert_eq!(result(&manifests.concat()), "few-0/app=2-3 few-1/app=4-5 few-0-deployment/app=6-7");
}

#[test]
fn an_operators_templates_count_and_a_limit_range_fills_them_in() {
    let manifests = include_str!("../data/manifests/ray.yaml");
    let outcome = simulate(manifests);
    assert_eq!(steps(&outcome), ["ray-0/head=1 ray-1/worker=2-5 ray-2/worker=6-9"]);
    assert_contains(&outcome.stderr, "counted from their pod templates: RayCluster ray (3 pods)");
    assert_eq!(result(&manifests.replace("replicas: 2", "replicas: '2'")), steps(&outcome)[0]);

    let elsewhere = manifests.replace("name: defaults", "{name: defaults, namespace: other}");
    assert_eq!(result(&elsewhere), "ray-0/head=0-15 ray-1/worker=0-15 ray-2/worker=0-15");
    let capped = simulate(&manifests.replace("default:", "max:"));
    assert_contains(&capped.stderr, "its cpu limit is above the max of LimitRange defaults");
}

#[test]
fn a_custom_kind_is_not_taken_for_the_built_in_one() {
    let tasks = format!("[{{replicas: 2, template: {{spec: {TWO_CPUS}}}}}]");
    let outcome = simulate(&format!(
        "apiVersion: batch.volcano.sh/v1alpha1\nkind: Job\nmetadata: {{name: mpi}}\nspec: {{tasks: {tasks}}}\n---\n\
         apiVersion: monitoring.coreos.com/v1\nkind: Prometheus\nmetadata: {{name: main}}\nspec: {{replicas: 2}}"
    ));
    assert_eq!(steps(&outcome), ["mpi-0/app=2-3 mpi-1/app=4-5"]);
    assert_contains(&outcome.stderr, "skipped, as they have no pod template: Prometheus main");
}

#[test]
fn a_pods_missing_request_is_that_of_its_containers_or_else_its_limit() {
    let pod = |resources: &str| {
        let limits = "{limits: {cpu: 4, memory: 1Gi}}";
        format!(
            "kind: Pod\nmetadata: {{name: db}}\nspec: {{resources: {limits}, containers: [{{name: app, resources: {resources}}}]}}"
        )
    };
    assert_eq!(result(&pod("{}")), "db/app=2-5");
    // The pod then requests 2 of its 4, and is Burstable.
    assert_eq!(result(&pod("{requests: {cpu: 2}}")), "db/app=0-15");
    assert_contains(&simulate(&pod("{requests: {cpu: 5}}")).stderr, "its containers request more cpu than the pod has");
}

#[test]
fn it_ends_with_what_fits_what_is_refused_and_the_room() {
    let scenario = "shape: sockets=2,cores=4,threads=2\nsteps:\n- start: {name: db, cpu: 6, replicas: 3}\n- start: {name: web, cpu: 500m}";
    let outcome = simulate_with(scenario, &["-o", "json"]);
    let summary = &json_of(&outcome)["summary"];
    assert_eq!(summary["fits"], json!({ "pods": 3, "pinnedContainers": 2, "sharedContainers": 1 }));
    assert_eq!([&summary["refused"][0]["pod"], &summary["refused"][0]["step"]], [&json!("db-2"), &json!(1)]);
    let nodes = json!([{ "id": 0, "cpus": "1", "count": 1 }, { "id": 1, "cpus": "14-15", "count": 2 }]);
    let memory = json!([{ "resource": "memory", "requestedBytes": 512 << 20, "machineBytes": 128u64 << 30 }]);
    assert_eq!(
        summary["room"],
        json!({
            "cpus": "1,14-15", "count": 3, "nodes": nodes, "requestedMillis": 18500, "allocatableMillis": 15000,
            "memory": memory,
        })
    );

    let failing = simulate_with(scenario, &["--fail-on-refusal"]);
    let passing = simulate_with(&scenario.replace("replicas: 3", "replicas: 2"), &["--fail-on-refusal"]);
    assert_eq!([outcome.code, failing.code, passing.code], [0, 1, 0]);
    let reason = summary["refused"][0]["reason"].as_str().unwrap();
    assert_contains(
        &failing.stdout,
        &format!(
            "fits 3 pods; 2 pinned containers and 1 shared; but the scheduler would not put them all on this node refused default/db-2/app at step 1: {reason} \
             room 3 CPUs can still be granted: 1 on node 0, 2 on node 1 the pods request 18.5 of 15 allocatable CPUs"
        ),
    );
}

#[test]
fn a_pod_follows_the_devices_that_it_is_given() {
    let on_two_nodes = |text: &str, flags: &[&str]| {
        simulate_with(text, &[&["--shape", "sockets=2,cores=4,threads=2", "-o", "json"], flags].concat())
    };
    let spec = TWO_CPUS.replace("cpu: 2", "cpu: 2, nvidia.com/gpu: 1");
    let job = format!("kind: Job\nmetadata: {{name: trainer}}\nspec: {{template: {{spec: {spec}}}}}");
    let unplaced = on_two_nodes(&job, &[]);
    assert_eq!(steps(&unplaced), ["trainer-0/app=2-3"]);
    assert_contains(&unplaced.stderr, "placed without regard to their devices: default/trainer-0");
    for given in ["trainer=1", "default/trainer-0=1"] {
        assert_eq!(steps(&on_two_nodes(&job, &["--device-nodes", given])), ["trainer-0/app=8-9"]);
    }
    assert_contains(&on_two_nodes(&job, &["--device-nodes", "traner=1"]).stderr, "did you mean trainer?");
    assert_eq!(steps(&on_two_nodes("steps: [{start: {name: db, cpu: 2, deviceNodes: 1}}]", &[])), ["db/app=8-9"]);
    let eight_cpus = |devices: &str| format!("steps: [{{start: {{name: db, cpu: 8{devices}}}}}]");
    for (devices, flags) in [
        ("", &["--device-nodes", "db=0,1,1,1"][..]),
        (", deviceNodes: [0, 1, 1, 1]", &[]),
        (", deviceNodes: '0-1,1,1'", &[]),
    ] {
        assert_eq!(steps(&on_two_nodes(&eight_cpus(devices), flags)), ["db/app=2-3,8-13"]);
    }
}

#[test]
fn a_long_run_lists_its_containers_once_unless_asked() {
    let pod = |index| format!("---\nkind: Pod\nmetadata: {{name: p{index}}}\nspec: {{containers: [{{name: app}}]}}\n");
    let listed = |pods: usize, flags: &[&str]| {
        let manifests: String = (0..pods).map(pod).collect();
        let simulation = json_of(&simulate_with(&manifests, &[&["--shape", "cores=4", "-o", "json"], flags].concat()));
        let steps = simulation["steps"].as_array().unwrap();
        assert!(steps.iter().all(|step| step["status"]["history"].as_array().unwrap().len() == 1));
        steps.iter().filter_map(|step| step["status"]["containers"].as_array()).map(Vec::len).collect::<Vec<_>>()
    };
    assert_eq!(listed(50, &[]), Vec::from_iter(1..=50));
    assert_eq!(listed(51, &[]), [51]);
    assert_eq!(listed(51, &["--every-step"]), Vec::from_iter(1..=51));
}

#[test]
fn a_run_that_only_starts_pods_gives_the_same_steps_as_one_that_goes_on() {
    let start = |index: usize| format!("- start: {{name: p{index}, cpu: {}}}\n", ["50m", "1", "300m", "2"][index % 4]);
    let starts = format!("kind: Scenario\nsteps:\n{}", (0..40).map(start).collect::<String>());
    let [short, long] = [starts.clone(), starts + "- stop: p0\n"].map(|scenario| json_of(&simulate(&scenario)));
    assert_eq!(short["summary"]["fits"], json!({"pods": 30, "pinnedContainers": 10, "sharedContainers": 20}));
    assert_eq!(short["steps"].as_array().unwrap()[..], long["steps"].as_array().unwrap()[..40]);
}

#[test]
fn a_dump_with_many_values_is_read() {
    let fields: String = (0..1300).map(|index| format!("f{index}: {{}}, ")).collect();
    let pod = |index| {
        format!(
            "- {{kind: Pod, metadata: {{name: p{index}, managedFields: [{{{fields}}}]}}, spec: {{containers: [{{name: app}}]}}}}\n"
        )
    };
    let dump = format!("kind: List\nitems:\n{}", (0..100).map(pod).collect::<String>());
    assert_eq!(json_of(&simulate(&dump))["summary"]["fits"]["pods"], 100);
}

#[test]
fn a_pod_keeps_its_letter_from_step_to_step() {
    let steps =
        "- start: {name: db, cpu: 2}\n- start: {name: cache, cpu: 1}\n- stop: db\n- start: {name: feed, cpu: 2}";
    let screen = simulate_with(&format!("steps:\n{steps}"), &["--shape", "cores=4,threads=2"]).stdout;
    for (pod, letter, times) in [("db", "a", 2), ("cache", "b", 3), ("feed", "c", 1)] {
        assert_eq!(screen.matches(&format!(" {letter} {pod}/app  ")).count(), times, "{screen}");
    }
    assert_contains(&screen, "b default/cache/app pinned 1");
}

#[test]
fn a_refused_container_waits_and_starts_when_cpus_come_free() {
    let full = "steps:\n- start: {name: db, cpu: 12}\n- start: {name: late, cpu: 8}\n";
    let screen = simulate_with(full, &["--shape", "cores=8,threads=2"]).stdout;
    assert_contains(&screen, "IN ORDER ASKS FOR FIRST ASKED 1 default/late/app 8 CPUs");

    let outcome = simulate(&format!("{full}- resize: {{name: db, cpu: 10}}\n- stop: db"));
    assert_eq!(steps(&outcome)[2..], ["db/app=2-11", "late/app=2-9"]);
    let summary = &json_of(&outcome)["summary"];
    assert_eq!((summary["refused"].as_array().unwrap().len(), &summary["fits"]["pods"]), (1, &json!(1)));
}

#[test]
fn an_annotation_with_a_wrong_key_or_container_is_named_once() {
    let annotations = "{smt.corepin.nri/container.ap: whole-cores, nmua.corepin.nri: restricted}";
    for cpu in ["2", "500m"] {
        let outcome = simulate(&format!("steps: [{{start: {{name: db, cpu: {cpu}, annotations: {annotations}}}}}]"));
        let history = json_of(&outcome)["steps"][0]["status"]["history"].as_array().unwrap().clone();
        let ignored: Vec<&Value> = history.iter().filter(|item| item["kind"] == "AnnotationIgnored").collect();
        assert_eq!(ignored.len(), 2, "{history:?}");
        assert_contains(ignored[0]["message"].as_str().unwrap(), "the pod has no container ap; did you mean app?");
        assert_contains(ignored[1]["message"].as_str().unwrap(), "annotation nmua.corepin.nri");
    }
}

#[test]
fn a_run_that_only_starts_pods_adds_up_their_requests_in_homes_and_in_the_reserved_pool() {
    let starts = "- start: {name: dns, namespace: system, cpu: 600m, replicas: 2}\n- start: {name: db, cpu: 2}\n\
                  - start: {name: web, cpu: 1500m, replicas: 3}\n";
    for (locality, web) in [
        ("none", "web-0/app=0-1,4-15 web-1/app=0-1,4-15 web-2/app=0-1,4-15"),
        ("numa", "web-0/app=8-15 web-1/app=8-15 web-2/app=0-1,4-7"),
    ] {
        let config = format!("{{reserved: {{namespaces: [system]}}, shared: {{locality: {locality}}}}}");
        let scenario = format!("shape: sockets=2,cores=4,threads=2\nconfig: {config}\nsteps:\n{starts}");
        let [short, long] =
            [scenario.clone(), scenario + "- stop: db"].map(|text| simulate_with(&text, &["-o", "json"]));
        assert_eq!(steps(&short)[2], format!("db/app=2-3 {web} dns-0/app=0 dns-1/app=0"));
        let [short, long] = [short, long].map(|outcome| json_of(&outcome)["steps"].as_array().unwrap().clone());
        assert_eq!(short[0]["status"]["troubles"][0]["kind"], "ReservedPoolOverloaded");
        assert_eq!(short[..], long[..3]);
    }
}

#[test]
fn an_annotation_that_ends_in_a_line_break_counts_as_it_does_on_a_node() {
    let metadata = "metadata:\n  name: db\n  annotations:\n    pool.corepin.nri: |\n      shared\n";
    assert_eq!(result(&format!("apiVersion: v1\nkind: Pod\n{metadata}spec: {TWO_CPUS}\n")), "db/app=0-15");
}

#[test]
fn a_leader_worker_set_is_its_replicas_times_its_size_and_other_counts_are_named() {
    let pod = "{spec: {containers: [{name: app}]}}";
    let pods = |kind: &str, spec: String| {
        let outcome = simulate(&format!("{{apiVersion: x.io/v1, kind: {kind}, metadata: {{name: a}}, spec: {spec}}}"));
        (json_of(&outcome)["summary"]["fits"]["pods"].clone(), outcome.stderr)
    };
    for leader in [String::new(), format!("leaderTemplate: {pod},")] {
        let spec = format!("{{replicas: 2, leaderWorkerTemplate: {{size: 3, {leader} workerTemplate: {pod}}}}}");
        assert_eq!(pods("LeaderWorkerSet", spec).0, 6);
    }
    let (count, notes) =
        pods("RayCluster", format!("{{groups: [{{replicas: 2, maxReplicas: 9, numOfHosts: 4, template: {pod}}}]}}"));
    assert_eq!((count, notes.contains("not understood")), (json!(8), false));
    let (_, notes) = pods("Database", format!("{{replicas: 2, shards: 3, template: {pod}}}"));
    assert_contains(&notes, "not understood, and may multiply the pods: shards in Database a");
}

#[test]
fn a_runtime_class_counts_as_on_a_node() {
    let pod = |class: &str| {
        let spec = TWO_CPUS.replacen('{', &format!("{{runtimeClassName: {class}, "), 1);
        format!("{{kind: Pod, metadata: {{name: a}}, spec: {spec}}}\n")
    };
    assert_eq!(result(&pod("gvisor")), "a/app=0-15");
    assert_eq!(result(&pod("untrusted")), "a/app=2-3");
    assert_contains(&simulate(&pod("untrusted")).stderr, "a handler of the same name: RuntimeClass untrusted");
    let class = "---\n{kind: RuntimeClass, metadata: {name: untrusted}, handler: runsc}";
    assert_eq!(result(&(pod("untrusted") + class)), "a/app=0-15");
}

#[test]
fn the_summary_says_when_memory_does_not_fit_or_spans_nodes() {
    let summary = |replicas: usize, config: &str| {
        let start = format!("{{start: {{name: db, cpu: 2, memory: 40Gi, replicas: {replicas}}}}}");
        let scenario = format!("{{kind: Scenario, shape: 'sockets=2,cores=8', config: {config}, steps: [{start}]}}");
        simulate_with(&scenario, &[]).stdout.rsplit_once("\nfits").unwrap().1.to_owned()
    };
    assert!(!summary(3, "{version: 1}").contains("scheduler"));
    assert_contains(&summary(4, "{version: 1}"), "but the scheduler would not put them all on this node");
    assert_contains(&summary(4, "{version: 1}"), "160 GiB of memory, and the machine has only 128 GiB");
    assert_contains(&summary(3, "{memory: local}"), "db-2/app: its memory spans NUMA nodes 0-1");
}
