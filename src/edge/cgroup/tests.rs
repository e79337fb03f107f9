use std::fs;

use super::*;
use crate::engine::model::{node_set, set};

struct Tree(tempfile::TempDir);

impl Tree {
    fn new(files: &[(&str, &str)]) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(path, text)| tree.put(path, text));
        tree
    }

    fn put(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn get(&self, path: &str) -> String {
        read(&self.0.path().join(path)).unwrap()
    }

    fn open(&self) -> CgroupFs {
        CgroupFs::new(self.0.path())
    }
}

fn path(path: &str) -> CgroupPath {
    CgroupPath::parse(path).unwrap()
}

fn change(cpus: &str) -> Change {
    Change { id: "c".into(), cpus: Some(set(cpus)), mems: None, quota: Some(Quota { micros: None, period: 100_000 }) }
}

#[test]
fn v1_has_a_hierarchy_for_each_controller() {
    let tree = Tree::new(&[("cpuset/p/c/cpuset.cpus", "0-7\n"), ("cpu,cpuacct/p/c/cpu.cfs_quota_us", "50000\n")]);
    let (mut cgroups, cgroup) = (tree.open(), path("/p/c"));
    assert_eq!((cgroups.cpus(&cgroup), cgroups.quota(&cgroup).unwrap().micros), (Ok(set("0-7")), Some(50_000)));
    cgroups.write(&cgroup, &change("2")).unwrap();
    assert_eq!([tree.get("cpuset/p/c/cpuset.cpus"), tree.get("cpu,cpuacct/p/c/cpu.cfs_quota_us")], ["2", "-1"]);
}

#[test]
fn the_pods_effective_cpuset_is_read_on_v1_too() {
    let tree =
        Tree::new(&[("cpuset/kubepods/cpuset.cpus", "0-7\n"), ("cpuset/kubepods/cpuset.effective_cpus", "0-3\n")]);
    let cpuset = tree.open().pods_cpuset(&path("/kubepods"));
    assert_eq!((cpuset.configured, cpuset.effective), (set("0-7"), Some(set("0-3"))));
}

#[test]
fn only_valid_partitions_that_do_not_hold_the_pods_are_listed() {
    let tree = Tree::new(&[
        ("kubepods/cpuset.cpus.partition", "root"),
        ("kubepods/cpuset.cpus.effective", "0-3"),
        ("kubepods/pod1/cpuset.cpus.exclusive", "4-5"),
        ("kubepods/pod1/a/cpuset.cpus.partition", "isolated"),
        ("kubepods/pod1/a/cpuset.cpus.exclusive.effective", "4"),
        ("kubepods/pod1/b/cpuset.cpus.partition", "root invalid (Parent is not a partition root)"),
        ("kubepods/pod1/b/cpuset.cpus.effective", "0-3"),
    ]);
    assert_eq!(tree.open().pods_cpuset(&path("/kubepods")).partitions, [(path("/kubepods/pod1/a"), set("4"))]);
}

/// Reported against crun: "no quota" became 1% on the scope, while the leaf looked right.
#[test]
fn under_crun_both_levels_are_read_and_written() {
    let files = [
        ("cpuset.cpus", "0-7"),
        ("cpu.max", "1000 100000"),
        ("container/cpuset.cpus", "2-3"),
        ("container/cpu.max", "max 100000"),
    ];
    let tree = Tree::new(&[]);
    files.iter().for_each(|(file, text)| tree.put(&format!("c.scope/{file}"), text));
    let (mut cgroups, cgroup) = (tree.open(), path("/c.scope"));
    assert_eq!((cgroups.cpus(&cgroup), cgroups.quota(&cgroup).unwrap().micros), (Ok(set("2-3")), Some(1000)));
    cgroups.write(&cgroup, &change("4")).unwrap();
    assert_eq!(files.map(|(file, _)| tree.get(&format!("c.scope/{file}"))), ["4", "max 100000", "4", "max 100000"]);
}

#[test]
fn a_missing_controller_is_not_a_missing_container() {
    let tree = Tree::new(&[("c/cpu.max", "")]);
    assert!(matches!(tree.open().cpus(&path("/c")), Err(CgroupError::Failed(_))));
    assert_eq!(tree.open().cpus(&path("/gone")), Err(CgroupError::Missing));
    assert!(tree.open().obstacle().unwrap().contains("--cgroup-root"));
}

#[test]
fn either_version_tells_whether_a_cgroup_has_processes() {
    let v1 = Tree::new(&[("cpuset/tasks", ""), ("pids/a/pids.current", "10\n"), ("pids/b/pids.current", "0\n")]);
    let v2 =
        Tree::new(&[("a/cgroup.events", "populated 1\nfrozen 0\n"), ("b/cgroup.events", "populated 0\nfrozen 1\n")]);
    for tree in [v1, v2] {
        assert_eq!(
            ["/a", "/b", "/c"].map(|name| tree.open().is_populated(&path(name))),
            [Some(true), Some(false), None]
        );
    }
}

#[test]
fn on_v1_returned_cpus_reach_pods_but_no_container() {
    let cgroups = [
        "kubepods/pod1",
        "kubepods/burstable",
        "kubepods/burstable/pod2",
        "kubepods/pod1/c",
        "kubepods/burstable/pod2/c",
    ];
    let tree = Tree::new(&[]);
    cgroups.iter().for_each(|cgroup| tree.put(&format!("cpuset/{cgroup}/cpuset.cpus"), "0"));
    tree.open().widen_pods(&path("/kubepods"), &set("0-1"));
    assert_eq!(
        cgroups.map(|cgroup| tree.get(&format!("cpuset/{cgroup}/cpuset.cpus"))),
        ["0-1", "0-1", "0-1", "0", "0"]
    );
}

const CHAIN: [&str; 5] = ["kubepods", "kubepods/pod1", "kubepods/pod1/a", "kubepods/pod2", "kubepods/pod2/b"];

fn tree_without_partitions() -> Tree {
    let tree = Tree::new(&[]);
    for cgroup in CHAIN {
        tree.put(&format!("{cgroup}/cpuset.cpus.exclusive"), "");
        tree.put(&format!("{cgroup}/cpuset.cpus.partition"), "member");
    }
    tree
}

fn chain(tree: &Tree, file: &str) -> [String; 5] {
    CHAIN.map(|cgroup| tree.get(&format!("{cgroup}/cpuset.cpus.{file}")))
}

/// As a new process does it.
fn set_partitions(tree: &Tree, plan: &[(&str, &str, bool)]) {
    let partition = |&(cgroup, cpus, isolated)| Partition { cgroup: path(cgroup), cpus: set(cpus), isolated };
    tree.open().set_partitions(&path("/kubepods"), &plan.iter().map(partition).collect::<Vec<_>>()).unwrap();
}

#[test]
fn a_new_process_clears_the_whole_chain_that_a_crashed_one_left() {
    for first_has_exited in [false, true] {
        let tree = tree_without_partitions();
        set_partitions(&tree, &[(CHAIN[2], "2-3", false), (CHAIN[4], "5", true)]);
        assert_eq!(chain(&tree, "exclusive"), ["2-3,5", "2-3", "2-3", "5", "5"]);
        assert_eq!(chain(&tree, "partition"), ["member", "member", "root", "member", "isolated"]);
        if first_has_exited {
            tree.put("kubepods/pod1/a/cgroup.events", "populated 0\n");
            set_partitions(&tree, &[(CHAIN[4], "3,5", false)]);
        } else {
            set_partitions(&tree, &[(CHAIN[2], "", false), (CHAIN[4], "3,5", false)]);
        }
        assert_eq!(chain(&tree, "exclusive"), ["3,5", "", "", "3,5", "3,5"]);
        assert_eq!(chain(&tree, "partition"), ["member", "member", "member", "member", "root"]);
    }
}

#[test]
fn somebody_elses_partition_stays_while_ours_comes_and_goes() {
    let tree = tree_without_partitions();
    set_partitions(&tree, &[(CHAIN[2], "6-7", true)]);
    set_partitions(&tree, &[(CHAIN[4], "2", false)]);
    assert_eq!(chain(&tree, "exclusive"), ["2,6-7", "6-7", "6-7", "2", "2"]);
    set_partitions(&tree, &[(CHAIN[4], "", false)]);
    assert_eq!(chain(&tree, "exclusive"), ["6-7", "6-7", "6-7", "", ""]);
    assert_eq!(chain(&tree, "partition"), ["member", "member", "isolated", "member", "member"]);
}

/// Docker in Docker: `all` has what its parent has, at two depths, and `narrow` was given `--cpuset-cpus`.
const NESTED: [(&str, &str); 6] = [
    ("c", "0-3"),
    ("c/all", "0-3"),
    ("c/all/all", "0-3"),
    ("c/all/narrow", "2-3"),
    ("c/all/narrow/one", "3"),
    ("c/new", ""),
];

fn nested_tree(file: &str) -> Tree {
    let tree = Tree::new(&[]);
    for (cgroup, list) in NESTED {
        tree.put(&format!("cpuset/{cgroup}/{file}"), list);
    }
    tree
}

#[test]
fn on_v1_child_cpusets_follow_the_container() {
    for (list, expected) in [
        ("0-2", ["0-2", "0-2", "0-2", "2", "2", ""]),
        ("0-7", ["0-7", "0-7", "0-7", "2-3", "3", ""]),
        ("4-5", ["4-5", "4-5", "4-5", "4-5", "4-5", ""]),
    ] {
        let only_cpus = Change { quota: None, ..change(list) };
        let only_mems = Change { cpus: None, mems: Some(node_set(list)), ..only_cpus.clone() };
        for (file, change) in [("cpuset.cpus", only_cpus), ("cpuset.mems", only_mems)] {
            let tree = nested_tree(file);
            tree.open().write(&path("/c"), &change).unwrap();
            assert_eq!(NESTED.map(|(cgroup, _)| tree.get(&format!("cpuset/{cgroup}/{file}"))), expected);
        }
    }
}

#[test]
fn on_v1_every_child_lies_within_its_parent_after_every_write() {
    for list in ["0-2", "0-7", "4-5", "1,3,6"] {
        let tree = nested_tree("cpuset.cpus");
        let holds = |cgroup: &str| set(&tree.get(&format!("cpuset/{cgroup}/cpuset.cpus")));
        for (dir, cpus) in cpuset::plan(&tree.0.path().join("cpuset/c"), "cpuset.cpus", &set(list), false).unwrap() {
            assert!(!cpus.is_empty());
            write(&dir.join("cpuset.cpus"), &cpus.to_string()).unwrap();
            for (child, _) in &NESTED[1..] {
                let parent = child.rsplit_once('/').unwrap().0;
                assert!(holds(child).is_subset(&holds(parent)), "{child}, on the way to {list}");
            }
        }
        assert_eq!(holds("c"), set(list));
    }
}

/// Gives the cgroup `container` CPU 1, and returns what its child of the name `container` then has.
fn child_after_a_write(container: &str, more: &[(&str, &str)]) -> String {
    let files = ["cpuset.cpus", "container/cpuset.cpus", "container/inner/cpuset.cpus"].map(|file| (file, "0-3"));
    let files: Vec<_> = files.iter().chain(more).map(|(file, text)| (format!("{container}/{file}"), *text)).collect();
    let tree = Tree::new(&files.iter().map(|(file, text)| (file.as_str(), *text)).collect::<Vec<_>>());
    tree.open().write(&path(&format!("/{container}")), &Change { quota: None, ..change("1") }).unwrap();
    assert_eq!([tree.get(&files[0].0), tree.get(&files[2].0)], ["1", "0-3"]);
    tree.get(&files[1].0)
}

#[test]
fn on_v2_only_cruns_leaf_is_written_below_the_container() {
    assert_eq!(child_after_a_write("crio-1.scope", &[]), "1");
    assert_eq!(child_after_a_write("crio-1.scope", &[("cgroup.procs", "7")]), "0-3", "crun leaves no process above");
    assert_eq!(child_after_a_write("crio-1.scope", &[("other/cpuset.cpus", "")]), "0-3", "its leaf has no sibling");
    assert_eq!(child_after_a_write("c", &[]), "0-3", "and it makes one only under systemd");
}
