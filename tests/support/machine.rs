//! A made-up sysfs.

use std::fs;
use std::path::Path;

use super::{Cpus, cpus, list};

#[derive(Clone, Copy)]
pub struct Machine {
    /// One socket, cache and 16 GiB each.
    pub nodes: usize,
    pub cores: usize,
    pub threads: usize,
    /// Siblings are n and n + all cores, not neighbours.
    pub split: bool,
    pub isolated: &'static str,
}

/// The walk-through's: siblings (0,1) (2,3) (4,5) (6,7).
pub const W8: Machine = Machine { nodes: 1, cores: 4, threads: 2, split: false, isolated: "" };
/// Siblings n and n+4.
pub const S8: Machine = Machine { split: true, ..W8 };
/// Node 0 is 0-3,8-11 and node 1 is 4-7,12-15; siblings n and n+8.
pub const D16: Machine = Machine { nodes: 2, ..S8 };

pub fn put(path: impl AsRef<Path>, text: impl AsRef<[u8]>) {
    let path = path.as_ref();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // Whole or not at all, as the kernel's files are.
    let temporary = path.with_extension("new");
    fs::write(&temporary, text).unwrap();
    fs::rename(temporary, path).unwrap();
}

impl Machine {
    pub fn all(&self) -> Cpus {
        (0..self.nodes * self.cores * self.threads).collect()
    }

    pub fn write(&self, sys: &Path) {
        let dir = sys.join("devices/system");
        let core =
            |core: usize| -> Cpus {
                (0..self.threads)
                    .map(|thread| {
                        if self.split { core + thread * self.nodes * self.cores } else { core * self.threads + thread }
                    })
                    .collect()
            };
        for node in 0..self.nodes {
            let cores = node * self.cores..(node + 1) * self.cores;
            let node_cpus = list(&cores.clone().flat_map(core).collect());
            for (siblings, cpu) in cores.flat_map(|index| core(index).into_iter().map(move |cpu| (index, cpu))) {
                let cpu = dir.join(format!("cpu/cpu{cpu}"));
                put(cpu.join("topology/core_cpus_list"), list(&core(siblings)));
                put(cpu.join("topology/package_cpus_list"), &node_cpus);
                put(cpu.join("cache/index3/shared_cpu_list"), &node_cpus);
            }
            let distances: Vec<&str> = (0..self.nodes).map(|other| if other == node { "10" } else { "21" }).collect();
            put(dir.join(format!("node/node{node}/cpulist")), &node_cpus);
            put(dir.join(format!("node/node{node}/distance")), distances.join(" "));
            put(dir.join(format!("node/node{node}/meminfo")), format!("Node {node} MemTotal: {} kB\n", 16 << 20));
        }
        put(dir.join("cpu/isolated"), list(&cpus(self.isolated)));
        put(dir.join("cpu/online"), list(&self.all()));
    }
}
