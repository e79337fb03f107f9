//! Whatever sysfs holds, every online CPU ends up in exactly one core, and placement can index it.
#![no_main]

use std::fs;

use corepin::internals::{CpuSet, Layout, Sysfs};

const FILES: [&str; 18] = [
    "cpu/online",
    "cpu/isolated",
    "cpu/cpu0/topology/core_cpus_list",
    "cpu/cpu1/topology/thread_siblings",
    "cpu/cpu0/topology/package_cpus",
    "cpu/cpu0/cache/index0/shared_cpu_list",
    "cpu/cpu2/cache/index3/shared_cpu_map",
    "cpu/cpu0/cpu_capacity",
    "cpu/cpu1/cpu_capacity",
    "../cpu_atom/cpus",
    "node/has_memory",
    "node/possible",
    "node/node0/cpulist",
    "node/node0/distance",
    "node/node0/meminfo",
    "node/node5/cpumap",
    "node/node5/distance",
    "node/node5/hugepages/hugepages-2048kB/nr_hugepages",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = tempfile::tempdir().unwrap();
    for (file, content) in FILES.iter().zip(bytes.split(|byte| *byte == b'|')) {
        let path = root.path().join("devices/system").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    if let Ok(topology) = Sysfs::new(root.path()).topology() {
        let online = topology.online.clone();
        assert_eq!(topology.cores.iter().collect::<CpuSet>(), online);
        assert_eq!(topology.cores.iter().map(CpuSet::len).sum::<usize>(), online.len());
        assert_eq!(Layout::new(topology).span(&online, &online).split_cores, 0);
    }
});
