//! The kernel's hexadecimal CPU masks.

use std::io;
use std::path::Path;

use crate::engine::model::CpuSet;
use crate::util::files;

pub fn read(file: &Path) -> io::Result<CpuSet> {
    CpuSet::from_mask(&files::read_value(file)?).map_err(io::Error::other)
}

pub fn write(file: &Path, cpus: &CpuSet) -> io::Result<()> {
    std::fs::write(file, format(cpus))
}

/// Groups of 32 bits, the highest first. The kernel refuses more groups than the machine has CPUs for.
fn format(cpus: &CpuSet) -> String {
    let mut groups = vec![0u32; cpus.iter().last().unwrap_or(0) / 32 + 1];
    for cpu in cpus.iter() {
        groups[cpu / 32] |= 1 << (cpu % 32);
    }
    groups.iter().rev().map(|group| format!("{group:08x}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    #[test]
    fn a_mask_has_as_many_groups_as_it_needs() {
        assert_eq!(format(&set("0-1,4-7")), "000000f3");
        assert_eq!(format(&set("31,64")), "00000001,00000000,80000000");
    }
}
