//! Reads the CPUs that the kernel really gives a cgroup, and what takes CPUs away from the pods.

use std::path::Path;

use super::file::read_list;
use super::{CgroupFs, children, children_at, crun_leaf, read};
use crate::engine::model::{CgroupPath, CpuSet, PodsCpuset};

/// `None` if the file is missing or lists nothing.
fn listed(dir: &Path, file: &str) -> Option<CpuSet> {
    read_list(&dir.join(file)).ok()?.non_empty()
}

impl CgroupFs {
    /// `cpuset.cpus` is what was requested. An ancestor's cpuset or a partition elsewhere can narrow it to this.
    pub fn effective_cpus(&self, cgroup: &CgroupPath) -> Option<CpuSet> {
        let file = if self.unified { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
        let dir = self.cpuset_root.join(cgroup.as_str());
        crun_leaf(&dir).and_then(|leaf| listed(&leaf, file)).or_else(|| listed(&dir, file))
    }

    pub(super) fn read_pods_cpuset(&self, root: &CgroupPath) -> PodsCpuset {
        let configured = |cgroup: &CgroupPath| listed(&self.cpuset_root.join(cgroup.as_str()), "cpuset.cpus");
        let ancestors = std::iter::successors(root.parent(), CgroupPath::parent);
        PodsCpuset {
            configured: configured(root).unwrap_or_default(),
            effective: self.effective_cpus(root),
            ancestors: ancestors.filter_map(|cgroup| configured(&cgroup).map(|cpus| (cgroup, cpus))).collect(),
            partitions: if self.unified { self.find_partitions(root) } else { Vec::new() },
            ..PodsCpuset::default()
        }
    }

    /// The valid partitions, other than `root` and its ancestors.
    fn find_partitions(&self, root: &CgroupPath) -> Vec<(CgroupPath, CpuSet)> {
        let mut pending = children_at(&self.cpuset_root, "");
        let mut partitions = Vec::new();
        while let Some(cgroup) = pending.pop() {
            let dir = self.cpuset_root.join(cgroup.as_str());
            let is_partition =
                read(&dir.join("cpuset.cpus.partition")).is_ok_and(|state| state == "root" || state == "isolated");
            let holds_the_pods = Path::new(root.as_str()).starts_with(cgroup.as_str());
            if is_partition && !holds_the_pods {
                // Older kernels have only the second file.
                let cpus = listed(&dir, "cpuset.cpus.exclusive.effective");
                let cpus = cpus.or_else(|| listed(&dir, "cpuset.cpus.effective"));
                partitions.extend(cpus.map(|cpus| (cgroup, cpus)));
            } else if is_partition || listed(&dir, "cpuset.cpus.exclusive").is_some() {
                // Below any other cgroup there can be no partition.
                pending.extend(children(&self.cpuset_root, &cgroup));
            }
        }
        partitions.sort_by(|a, b| a.0.cmp(&b.0));
        partitions
    }
}
