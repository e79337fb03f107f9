//! The kinds of core of a hybrid processor, fastest first. Which file shows them depends on the maker and the kernel.

use std::path::Path;

use super::{by_number, list};
use crate::engine::model::CpuSet;

/// Files that rate each CPU, with the percentage by which cores of one design can differ in them. Some of Intel's and
/// AMD's cores are allowed a much higher peak than their equals, so the peak frequency comes last.
const RATINGS: [(&str, u64); 4] = [
    ("cpu_capacity", 10),
    ("cpufreq/base_frequency", 10),
    ("acpi_cppc/nominal_perf", 10),
    ("cpufreq/cpuinfo_max_freq", 20),
];

/// Empty unless there are several kinds.
pub(super) fn read(root: &Path, online: &CpuSet) -> Vec<CpuSet> {
    let by_name = by_name(root, online);
    if by_name.len() > 1 {
        return by_name;
    }
    let mut by_ratings = RATINGS.into_iter().map(|(file, percent)| by_rating(root, online, file, percent));
    by_ratings.find(|kinds| kinds.len() > 1).unwrap_or_default()
}

/// Intel's kinds each have a folder, if the kernel has the driver for their performance counters.
fn by_name(root: &Path, online: &CpuSet) -> Vec<CpuSet> {
    let named = |name: &str| &list(&root.join("devices").join(name).join("cpus")).unwrap_or_default() & online;
    let low_power = named("cpu_lowpower");
    let efficient = &named("cpu_atom") - &low_power;
    let slower = &efficient | &low_power;
    let fast = named("cpu_core").non_empty().unwrap_or_else(|| online.clone());
    [&fast - &slower, efficient, low_power].into_iter().filter_map(CpuSet::non_empty).collect()
}

fn by_rating(root: &Path, online: &CpuSet, file: &str, percent: u64) -> Vec<CpuSet> {
    let ratings = by_number(online, |cpu| root.join(format!("devices/system/cpu/cpu{cpu}/{file}")));
    let mut kinds: Vec<CpuSet> = Vec::new();
    let mut lowest_of_kind = u64::MAX;
    for (rating, cpus) in ratings.into_iter().rev() {
        let Some(rating) = rating else { continue };
        match kinds.last_mut() {
            Some(kind) if rating >= lowest_of_kind => *kind |= &cpus,
            _ => {
                lowest_of_kind = rating - rating / (100 / percent);
                kinds.push(cpus);
            }
        }
    }
    kinds
}
