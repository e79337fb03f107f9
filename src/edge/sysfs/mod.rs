//! Reads the machine from sysfs. Any one file may be missing, stale or padded; none is fatal.

mod devices;
mod kinds;
mod nodes;
mod nvidia;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
pub use devices::DeviceFiles;

use crate::engine::model::{CpuSet, MAX_CPUS, Topology};
use crate::util::files;

pub struct Sysfs {
    root: PathBuf,
}

impl Sysfs {
    /// `root` is a mounted sysfs or a copy of one; a folder that holds such a `sys` will do too.
    pub fn new(root: &Path) -> Self {
        let nested = root.join("sys");
        Self { root: if nested.join("devices").is_dir() { nested } else { root.to_owned() } }
    }

    /// The kernel's list of online CPUs: cheap enough to ask before every decision.
    pub fn online(&self) -> Option<CpuSet> {
        list(&self.root.join("devices/system/cpu/online"))?.non_empty()
    }

    pub fn topology(&self) -> Result<Topology> {
        let dir = self.root.join("devices/system/cpu");
        let cpu_dir = |cpu: usize| dir.join(format!("cpu{cpu}"));
        let present = numbered(&dir, "cpu");
        if present.last().is_some_and(|cpu| *cpu >= MAX_CPUS) {
            bail!("{} describes more than {MAX_CPUS} CPUs, which is the most that corepin supports", dir.display());
        }
        let present: CpuSet = present.into_iter().collect();
        let online = self.online().unwrap_or_else(|| {
            let offline = list(&dir.join("offline")).unwrap_or_default();
            let is_up = |cpu: &usize| text(&cpu_dir(*cpu).join("online")).is_none_or(|state| state != "0");
            (&present - &offline).iter().filter(is_up).collect()
        });
        if online.is_empty() {
            bail!("found no online CPU under {}; point --sysfs at a mounted sysfs or a copy of one", dir.display());
        }

        let siblings = |cpu: usize, names: [&str; 2]| {
            let dir = cpu_dir(cpu).join("topology");
            names.iter().find_map(|name| list_or_mask(&dir, &format!("{name}_list"), name))
        };
        let mut llcs = groups(&online, |cpu| last_level_cache(&cpu_dir(cpu)));
        if llcs.1 == 0 {
            llcs.0.clear();
        }
        let mut packages = groups(&online, |cpu| siblings(cpu, ["package_cpus", "core_siblings"]));
        if packages.1 == 0 {
            packages.0 =
                by_number(&online, |cpu| cpu_dir(cpu).join("topology/physical_package_id")).into_values().collect();
        }
        Ok(Topology {
            offline: &present - &online,
            isolated: &list(&dir.join("isolated")).unwrap_or_default() & &online,
            cores: groups(&online, |cpu| siblings(cpu, ["core_cpus", "thread_siblings"])).0,
            llcs: llcs.0,
            packages: packages.0,
            kinds: kinds::read(&self.root, &online),
            nodes: nodes::read(&self.root.join("devices/system/node"), &online),
            online,
        })
    }
}

/// Partitions `online` by what each CPU says of its group, and counts the groups that were described.
/// Where the files contradict each other the lower CPU wins, and a silent CPU stands alone.
fn groups(online: &CpuSet, group_of: impl Fn(usize) -> Option<CpuSet>) -> (Vec<CpuSet>, usize) {
    let mut rest = online.clone();
    let (mut groups, mut described) = (Vec::new(), 0);
    while let Some(cpu) = rest.first() {
        let named = group_of(cpu).filter(|group| group.contains(cpu));
        described += usize::from(named.is_some());
        let group = named.map_or_else(|| [cpu].into_iter().collect(), |group| &group & &rest);
        rest = &rest - &group;
        groups.push(group);
    }
    (groups, described)
}

fn by_number(online: &CpuSet, file_of: impl Fn(usize) -> PathBuf) -> BTreeMap<Option<u64>, CpuSet> {
    let mut groups = BTreeMap::<_, CpuSet>::new();
    online.iter().for_each(|cpu| groups.entry(number(&file_of(cpu))).or_default().insert(cpu));
    groups
}

fn last_level_cache(cpu_dir: &Path) -> Option<CpuSet> {
    let dir = cpu_dir.join("cache");
    let caches = numbered(&dir, "index").into_iter().map(|index| dir.join(format!("index{index}")));
    let holds_data = |cache: &PathBuf| text(&cache.join("type")).is_none_or(|kind| kind != "Instruction");
    let last = caches.filter(holds_data).max_by_key(|cache| number(&cache.join("level")))?;
    list_or_mask(&last, "shared_cpu_list", "shared_cpu_map")
}

/// The numbers N of the entries `<prefix>N` in `dir`, in order.
fn numbered(dir: &Path, prefix: &str) -> Vec<usize> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut ids: Vec<usize> =
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

fn text(path: &Path) -> Option<String> {
    files::read_value(path).ok()
}

fn number(path: &Path) -> Option<u64> {
    text(path)?.parse().ok()
}

fn list(path: &Path) -> Option<CpuSet> {
    text(path)?.parse().ok()
}

fn list_or_mask(dir: &Path, list_name: &str, mask_name: &str) -> Option<CpuSet> {
    let listed = list(&dir.join(list_name)).and_then(CpuSet::non_empty);
    listed.or_else(|| CpuSet::from_mask(&text(&dir.join(mask_name))?).ok()?.non_empty())
}
