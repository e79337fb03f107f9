//! `corepin config from-kubelet` on the files in which people keep kubelet's settings.

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::corepin::{Corepin, Outcome, outcome};
use crate::support::machine::put;

fn sample(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/data/kubelet/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn run(files: &[(&str, &str)], arguments: &[&str]) -> Outcome {
    let corepin = Corepin::new();
    files.iter().for_each(|(name, text)| put(corepin.path(name), text));
    outcome(corepin.command(&["config", "from-kubelet"]).args(arguments).current_dir(corepin.path("")))
}

fn translate(text: &str) -> Outcome {
    run(&[("input", text)], &["input"])
}

#[track_caller]
fn config(outcome: &Outcome) -> Value {
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    serde_saphyr::from_str(&outcome.stdout).unwrap()
}

#[test]
fn every_shape_gives_the_same_however_it_was_saved() {
    let placement = json!({ "smt": "whole-cores", "numa": "restricted" });
    let wanted = json!({ "version": 1, "reserved": { "cpus": "2-3" }, "placement": placement });
    for name in [
        "config.yaml",
        "kubeadm-v1beta3.yaml",
        "kubeadm-v1beta4.yaml",
        "configmap.yaml",
        "configz.json",
        "eks.yaml",
        "openshift.yaml",
        "talos-machine.yaml",
        "talos-kubelet.yaml",
        "k3s.yaml",
        "k0s.yaml",
        "kubeadm-flags.env",
        "microk8s-args",
        "systemd.conf",
    ] {
        let text = sample(name);
        let on_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for saved in [&text, text.trim_end(), &on_windows] {
            assert_eq!(config(&translate(saved)), wanted, "{name}");
        }
    }
}

#[test]
fn gke_and_a_performance_profile_bring_their_memory_policy() {
    let gke = translate(&sample("gke.yaml"));
    let placement = json!({ "numa": "restricted", "scope": "pod" });
    assert_eq!(config(&gke), json!({ "version": 1, "memory": "local", "placement": placement }));
    assert_contains(&gke.stderr, "set it to None and delete memory_manager_state");

    let placement = json!({ "numa": "single-numa-node", "scope": "pod", "smt": "whole-cores" });
    assert_eq!(
        config(&translate(&sample("performance-profile.yaml"))),
        json!({ "version": 1, "memory": "local", "placement": placement, "reserved": { "cpus": "0-3" } })
    );
}

#[test]
fn flags_are_read_in_every_spelling() {
    for text in [
        "kubelet-arg: [reserved-cpus=2-3]",
        "kubelet-arg+: ['--reserved-cpus=2-3']",
        "kubelet-arg: reserved-cpus=2,3",
        "# --reserved-cpus=0\r--v=2\r--reserved-cpus=2-3\r",
        "SITE=\u{6771}\u{4eac}\nARGS=--reserved-cpus=2-3",
        "export KUBELET_EXTRA_ARGS='--reserved_cpus 2-3' # not --reserved-cpus=0",
        "KUBELET_FLAGS=--v=2 --reserved-cpus=2-3 --fail-swap-on\nKUBELET_NODE_LABELS=a=b",
        "KUBELET_EXTRA_ARGS=--topology-manager-scope=pod\nKUBELET_EXTRA_ARGS=\"--v=2\n  --reserved-cpus=\\\"2-3\\\"\"",
        "reservedSystemCPUs: 0\nreservedSystemCPUs: 2-3\n",
    ] {
        assert_eq!(config(&translate(text)), json!({ "version": 1, "reserved": { "cpus": "2-3" } }), "{text}");
    }
}

#[test]
fn drop_ins_are_merge_patches_in_lexical_order() {
    let files = [
        (
            "config.yaml",
            "kubeReserved: {cpu: 1}\nsystemReserved: {cpu: 1}\nreservedSystemCPUs: 0\nreservedMemory: [{}]",
        ),
        ("d/10-a.conf", "kubeReserved: {memory: 1Gi}\nsystemReserved: {cpu: 9}\nreservedMemory: []"),
        ("d/20/b.conf", "systemReserved: {cpu: 5}\nreservedSystemCPUs: null"),
        ("d/9-c.conf", "systemReserved: {cpu: 2}"),
        ("d/99.yaml", "reservedSystemCPUs: 7"),
    ];
    for order in [["config.yaml", "d"], ["d", "config.yaml"]] {
        let merged = run(&files, &order);
        assert_eq!(config(&merged)["reserved"], json!({ "count": 3 }));
        assert_contains(&merged.stderr, "d/99.yaml: ignored, as kubelet reads only *.conf");
        assert!(!merged.stderr.contains("reservedMemory"));
    }
}

#[test]
fn flags_win_and_merge_as_in_kubelet() {
    let file = "kubeReserved: {cpu: 4}\ncpuManagerPolicyOptions: {full-pcpus-only: 'true'}\n\
                featureGates: {DisableCPUQuotaWithExclusiveCPUs: false}";
    let flags = "KUBELET_KUBEADM_ARGS='--system-reserved=cpu=9 --kube-reserved=memory=1Gi --feature-gates=Other=true \
                 --cpu-manager-policy-options=strict-cpu-reservation=true --memory-manager-policy=Static'";
    let extra = "KUBELET_EXTRA_ARGS=--system-reserved=cpu=2 --system-reserved=memory=1Gi";
    assert_eq!(
        config(&run(&[("file", file), ("flags", flags), ("extra", extra)], &["extra", "flags", "file"])),
        json!({ "version": 1, "reserved": { "count": 2, "strict": true }, "quota": "keep", "memory": "local" })
    );
}

#[test]
fn a_later_k3s_file_replaces_the_arguments_unless_it_has_a_plus() {
    let count = |key: &str| {
        let later = format!("{key}: [system-reserved=cpu=2]");
        config(&run(&[("a", "kubelet-arg: [kube-reserved=cpu=1]"), ("b", &later)], &["a", "b"]))["reserved"].clone()
    };
    assert_eq!([count("kubelet-arg"), count("kubelet-arg+")], [json!({ "count": 2 }), json!({ "count": 3 })]);
}

#[test]
fn one_of_several_profiles_has_to_be_chosen() {
    let text = sample("k0s.yaml") + "    - {name: small, values: {reservedSystemCPUs: 1}}\n";
    let with = |arguments: &[&str]| run(&[("k0s", &text)], &[&["k0s"], arguments].concat());
    assert_contains(&with(&[]).stderr, "choose with --profile from: pinned, small");
    assert_contains(&with(&["--profile", "big"]).stderr, "it has no profile \"big\"");
    assert_eq!(config(&with(&["--profile", "small"])), json!({ "version": 1, "reserved": { "cpus": "1" } }));
}

#[test]
fn what_is_passed_over_is_named() {
    for (text, note) in [
        ("kind: KubeletConfiguration\nmaxPods: 250", "corepin's defaults apply"),
        ("kind: KubeletConfiguration\nreservedSystemCpus: 1", "did you mean \"reservedSystemCPUs\"?"),
        ("memoryManagerPolicy: static", "the memory manager policy \"static\" is not known"),
        ("--config=/etc/kubelet.yaml", "kubelet also reads /etc/kubelet.yaml; give that as well"),
    ] {
        let translated = translate(text);
        assert_eq!(config(&translated), json!({ "version": 1 }));
        assert_contains(&translated.stderr, note);
    }
    let beside_an_empty_file = run(&[("a", "reservedSystemCPUs: 1"), ("b", "KUBELET_EXTRA_ARGS=\n")], &["a", "b"]);
    assert_eq!(config(&beside_an_empty_file)["reserved"]["cpus"], "1");
    assert_contains(&beside_an_empty_file.stderr, "b: no kubelet settings found: it holds no --flags");
}

#[test]
fn there_is_no_empty_success() {
    for (text, message) in [
        ("", "input: no kubelet settings found: it is empty"),
        ("{}", "it has no kind"),
        ("nodeRegistration: {}\n---\nkind: KubeletConfiguration", "it has no kind"),
        ("token: abc\nserver: x", "none of its keys (server, token) is one that corepin reads"),
        ("hello", "neither a map of keys nor a file of --flags"),
        ("kind: Config", "it is a kubeconfig"),
        ("kind: Pod", "its kind is Pod"),
        ("kind: KubeletConfigration", "did you mean \"KubeletConfiguration\"?"),
        ("kubelet-args: [reserved-cpus=1]", "unknown key \"kubelet-args\"; did you mean \"kubelet-arg\"?"),
        ("kubelet-arg: [reserved-cpu=1]", "did you mean --reserved-cpus?"),
        ("kubelet-arg: [reserved-cpus=2,3]", "under kubelet-arg: 3 is not a flag"),
        ("machine: {type: worker}", "with nothing under machine.kubelet.extraConfig or machine.kubelet.extraArgs"),
        ("kubeReserved: cpu=1", "kubeReserved is \"cpu=1\"; write it as a map"),
        ("cpuManagerPolicyOptions: {full-pcpus-only: no}", "write \"true\" or \"false\""),
        ("--reserved-cpus=0, 1", "\"1\" stands alone after --reserved-cpus"),
        ("--system-reserved=cpu=${CPU}", "has a variable in it"),
        ("A=\"--reserved-cpus=1", "is never closed"),
        ("A=\u{201c}--reserved-cpus=1\u{201d}", "typographic dash or quote"),
    ] {
        let refused = translate(text);
        assert_eq!((refused.code, &*refused.stdout), (1, ""), "{text}");
        assert_contains(&refused.stderr, message);
    }
    assert_contains(&run(&[("d/a.yaml", "reservedSystemCPUs: 1")], &["d"]).stderr, "it has no *.conf");
}

#[test]
fn every_list_of_cpus_in_a_performance_profile_is_carried_over_or_named() {
    let cpu = "{reserved: 0-1, isolated: 8-15, shared: 2-3, ovsDpdk: '6', offlined: 16-17, later: '7'}";
    let outcome = translate(&format!("kind: PerformanceProfile\nspec: {{cpu: {cpu}}}"));
    assert_eq!(config(&outcome)["reserved"]["cpus"], "0-3,6");
    for key in ["shared", "ovsDpdk", "offlined", "later"] {
        assert_contains(&outcome.stderr, &format!("spec.cpu.{key} "));
    }
}

#[test]
fn eks_files_are_read_or_the_message_says_which_part_to_give() {
    let eksctl = |groups: &str| translate(&format!("kind: ClusterConfig\nmetadata: {{name: c}}\n{groups}"));
    let read = eksctl("nodeGroups: [{name: a, kubeletExtraConfig: {reservedSystemCPUs: 2-3}}]");
    assert_eq!(config(&read)["reserved"]["cpus"], "2-3");
    let mime = "MIME-Version: 1.0\r\nContent-Type: multipart/mixed; boundary=\"B\"\r\n\r\n--B\r\n";
    for (outcome, advice) in [
        (eksctl("managedNodeGroups: [{name: a}]"), "nothing under nodeGroups[].kubeletExtraConfig"),
        (eksctl("managedNodeGroups: [{name: a, overrideBootstrapCommand: 'kubelet: {}'}]"), "give its NodeConfig"),
        (translate(mime), "the part of type application/node.eks.aws"),
        (translate("#!/bin/bash\nA=1\n/etc/eks/bootstrap.sh c --kubelet-extra-args '--v=2'"), "it is a script"),
    ] {
        assert_eq!(outcome.code, 1, "{advice}");
        assert_contains(&outcome.stderr, advice);
    }
}
