use std::os::unix::fs::symlink;

use super::*;
use crate::engine::Devices;
use crate::engine::model::{Device, Locality, node_set, set};

fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = dir
            .path()
            .join(if path.starts_with("cpu/") || path.starts_with("node/") { "devices/system" } else { "" })
            .join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    dir
}

fn read(files: &[(&str, &str)]) -> Topology {
    Sysfs::new(tree(files).path()).topology().unwrap()
}

#[test]
fn without_an_online_list_each_cpu_says_for_itself() {
    let topology =
        read(&[("cpu/cpu0/x", ""), ("cpu/cpu1/online", "0\n"), ("cpu/cpu2/online", "1\n"), ("cpu/cpufreq/x", "")]);
    assert_eq!((topology.online, topology.offline), (set("0,2"), set("1")));
    assert_eq!(
        (topology.cores, topology.llcs, topology.packages),
        (vec![set("0"), set("2")], vec![], vec![set("0,2")])
    );
}

#[test]
fn masks_nul_bytes_and_offline_siblings_are_taken_in_stride() {
    let topology = read(&[
        ("cpu/online", "0-2\n\0"),
        ("cpu/isolated", "   (null)\n"),
        ("cpu/cpu0/topology/thread_siblings", "00000000,00000005\n\0"),
        ("cpu/cpu1/topology/core_cpus_list", "1,3\n"),
        ("cpu/cpu0/cache/index0/level", "3"),
        ("cpu/cpu0/cache/index0/shared_cpu_map", "f"),
        ("cpu/cpu0/cache/index1/level", "4"),
        ("cpu/cpu0/cache/index1/type", "Instruction"),
    ]);
    assert_eq!(
        (topology.cores, topology.llcs, topology.isolated),
        (vec![set("0,2"), set("1")], vec![set("0-2")], set(""))
    );
}

/// Reported against kubelet: core ids repeat across sockets and dies.
#[test]
fn cores_come_from_sibling_lists_and_never_from_ids() {
    let files: Vec<(String, String)> = (0..16)
        .flat_map(|cpu| {
            [("core_id", (cpu % 4).to_string()), ("thread_siblings_list", format!("{},{}", cpu % 8, cpu % 8 + 8))]
                .map(|(file, text)| (format!("cpu/cpu{cpu}/topology/{file}"), text))
        })
        .chain([("node/node0/cpulist".to_owned(), "0-15".to_owned())])
        .collect();
    let topology = read(&files.iter().map(|(path, text)| (&**path, &**text)).collect::<Vec<_>>());
    assert_eq!((topology.cores.len(), &topology.cores[5]), (8, &set("5,13")));
}

/// Reported against kubelet: node ids are sparse, or do not start at 0.
#[test]
fn distances_are_matched_to_nodes_by_position() {
    let topology = read(&[
        ("cpu/online", "0-2"),
        ("node/possible", "0-15"),
        ("node/node0/cpulist", "0"),
        ("node/node0/distance", "10 40"),
        ("node/node0/meminfo", "\nNode 0 MemTotal:  0 kB\n"),
        ("node/node8/cpumap", "2"),
        ("node/node8/meminfo", "Node 8 MemTotal:  1024 kB\n"),
        ("node/node8/hugepages/hugepages-2048kB/nr_hugepages", "3\n"),
    ]);
    assert_eq!((topology.distance(0, 1), topology.distance(1, 0), topology.memory_nodes()), (40, 20, node_set("8")));
    assert_eq!(topology.nodes[1].hugepage_bytes[&(2 << 20)], 6 << 20);
    assert_eq!(topology.cpus_by_node(), [(Some(0), set("0")), (Some(8), set("1")), (None, set("2"))]);

    let only_node_1 = read(&[
        ("cpu/online", "0"),
        ("node/possible", "0-1"),
        ("node/node1/cpulist", "0"),
        ("node/node1/distance", "21 10"),
    ]);
    assert_eq!(only_node_1.nodes[0].distances, [10]);
}

#[test]
fn kinds_are_ordered_fastest_first() {
    let capacities =
        [("cpu/cpu0/cpu_capacity", "400"), ("cpu/cpu1/cpu_capacity", "1000"), ("cpu/cpu2/cpu_capacity", "1024")];
    assert_eq!(read(&capacities).kinds, [set("1-2"), set("0")]);
    assert_eq!(read(&capacities[1..]).kinds, []);
    assert_eq!(
        read(&[("cpu/online", "0-3"), ("devices/cpu_atom/cpus", "0-1"), ("devices/cpu_core/cpus", "2-3")]).kinds,
        [set("2-3"), set("0-1")]
    );
}

#[test]
fn kinds_are_found_in_whichever_file_shows_them() {
    assert_eq!(read(&[("cpu/online", "0-3"), ("devices/cpu_atom/cpus", "0-1")]).kinds, [set("2-3"), set("0-1")]);
    for file in ["cpufreq/base_frequency", "acpi_cppc/nominal_perf", "cpufreq/cpuinfo_max_freq"] {
        let paths = [0, 1, 2].map(|cpu| format!("cpu/cpu{cpu}/{file}"));
        let rated = |values: [&str; 3]| read(&[0, 1, 2].map(|cpu| (paths[cpu].as_str(), values[cpu]))).kinds;
        assert_eq!(rated(["3300", "4700", "4600"]), [set("1-2"), set("0")], "{file}");
        assert_eq!(rated(["4500", "4700", "4600"]), [], "{file}");
    }
}

#[test]
fn the_largest_machine_is_read_and_a_larger_or_absent_one_refused() {
    assert_eq!(read(&[("cpu/online", "0-8191")]).cores.len(), 8192);
    let error = |files| Sysfs::new(tree(files).path()).topology().unwrap_err().to_string();
    assert!(error(&[("cpu/cpu8192/online", "1")]).contains("more than 8192 CPUs"));
    assert!(error(&[]).contains("point --sysfs at"));
}

#[test]
fn devices_are_traced_to_their_node() {
    let dir = tree(&[
        ("devices/pci0/0000:3b:00.0/numa_node", "1\n"),
        ("devices/pci0/0000:3b:00.0/drm/card0/dev", ""),
        ("devices/pci0/0000:af:00.0/numa_node", "-1\n"),
        ("devices/virtual/misc/fuse/dev", ""),
        ("proc/driver/nvidia/gpus/0000:3b:00.0/information", "Model: x\nDevice Minor: \t 2\n"),
    ]);
    let root = dir.path();
    for (link, target) in [
        ("dev/char/226:0", "pci0/0000:3b:00.0/drm/card0"),
        ("dev/char/10:229", "virtual/misc/fuse"),
        ("bus/pci/devices/0000:3b:00.0", "pci0/0000:3b:00.0"),
        ("bus/pci/devices/0000:af:00.0", "pci0/0000:af:00.0"),
        ("kernel/iommu_groups/7/devices/0000:3b:00.0", "pci0/0000:3b:00.0"),
    ] {
        fs::create_dir_all(root.join(link).parent().unwrap()).unwrap();
        symlink(root.join("devices").join(target), root.join(link)).unwrap();
    }
    let locate = |device| DeviceFiles::new(&Sysfs::new(root), &root.join("proc")).locate(&[device]);
    let char = |major, minor| Device::Char { major, minor };
    for device in [char(226, 0), char(195, 2), Device::IommuGroup(7), Device::Pci("0000:3b:00.0".into())] {
        assert_eq!(Locality { kind: None, ..locate(device) }, Locality { kind: None, ..Locality::on([1]) });
    }
    assert_eq!((locate(char(10, 229)), locate(char(195, 255))), Default::default());
    assert!(locate(Device::Pci("0000:af:00.0".into())).unknown);
}
