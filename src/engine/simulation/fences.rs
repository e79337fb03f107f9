//! The host's cgroups and kubelet's two: what the administrator and systemd do to them, and what must hold.

use super::areas::{Area, Sight};
use super::node::Cgroup;
use super::world::World;
use crate::engine::model::policy::{Fences, Policy};
use crate::engine::model::{CgroupPath, CpuSet, Qos, TroubleKind};

const SYSTEM: &str = "/system.slice";
/// The administrator may limit this one.
const USER: &str = "/user.slice";
/// The administrator may bind this one to a CPU.
const SERVICE: &str = "/system.slice/bound.service";
const BURSTABLE: &str = "/kubepods/burstable";
const BEST_EFFORT: &str = "/kubepods/besteffort";

fn path(name: &str) -> CgroupPath {
    CgroupPath::parse(name).unwrap()
}

impl World {
    pub fn make_host_cgroups(&mut self) {
        self.cgroups.can_fence = self.has(Area::Fences);
        self.cgroups.refuses_empty_cpusets = self.chance(50);
        for name in [SYSTEM, USER] {
            self.cgroups.files.insert(path(name), Cgroup::default());
        }
        if self.chance(25) {
            let cpus = self.random_cpu();
            self.cgroups.files.insert(path(SERVICE), Cgroup { cpus, ..Cgroup::default() });
        }
    }

    pub fn add_fences_to(&mut self, policy: &mut Policy) {
        if self.chance(25) {
            policy.fences = self.any();
        }
    }

    /// Either a `daemon-reload`, or the administrator sets `AllowedCPUs`.
    pub fn change_the_host(&mut self) {
        self.tell_systemd();
        if self.chance(30) && self.cgroups.for_systemd.is_empty() {
            let cpus = &(&self.random_cpu() | &self.random_cpu()) | &self.random_cpu();
            // A value that corepin has just written itself cannot be told from its own.
            let saved = self.cgroups.saved_fences.get(&path(USER));
            if saved.is_some_and(|saved| saved.written.contains(&cpus)) || cpus.len() == self.machine.online.len() {
                return;
            }
            self.trace(|| format!("the administrator allows user.slice {cpus}"));
            self.allowed_to_users = cpus.clone();
            self.cgroups.properties.insert(path(USER), cpus.clone());
            self.cgroups.files.get_mut(&path(USER)).unwrap().cpus = cpus;
            self.host_is_disturbed = true;
        } else if self.has(Area::Systemd) {
            self.trace(|| "daemon-reload".into());
            for name in [SYSTEM, USER, BURSTABLE, BEST_EFFORT] {
                let property = self.cgroups.properties.get(&path(name)).cloned().unwrap_or_default();
                self.cgroups.set_by_systemd(&path(name), property);
            }
        }
    }

    /// What the kernel lets the cgroup use. On v2 that is its own CPUs within its parent's, or else all of its parent's.
    pub fn effective_cpus(&self, cgroup: &CgroupPath) -> CpuSet {
        let of_parent = cgroup
            .parent()
            .filter(|_| self.cgroups.can_fence)
            .map_or_else(|| self.online(), |parent| self.effective_cpus(&parent));
        let own = self.cgroups.files.get(cgroup).map(|files| &files.cpus & &of_parent);
        own.and_then(CpuSet::non_empty).unwrap_or(of_parent)
    }

    fn fences(&self) -> Fences {
        match self.policy.fences {
            _ if !self.has(Area::Fences) => Fences::None,
            Fences::All if self.cgroups.is_old_kernel => Fences::Pods,
            setting => setting,
        }
    }

    /// Promise 1, for the host and for whatever would start without a cpuset.
    pub fn check_fences_around(&mut self, grant: &CpuSet, qos: Option<Qos>) {
        if self.fences() == Fences::None {
            return;
        }
        let lent = self.sharing().lending.lent();
        let in_best_effort = &self.effective_cpus(&path(BEST_EFFORT)) - lent;
        assert!(!in_best_effort.intersects(grant), "promise 1: a new BestEffort container could run on {grant}");
        let in_burstable = self.effective_cpus(&path(BURSTABLE));
        assert_eq!(
            in_burstable.intersects(grant),
            qos == Some(Qos::Burstable),
            "promise 1: {grant} and {in_burstable}"
        );
        if self.fences() != Fences::All || self.host_is_disturbed {
            return;
        }
        let troubles = self.engine.as_ref().unwrap().troubles(&self.cgroups);
        let is_reported = troubles.iter().any(|trouble| trouble.kind == TroubleKind::FenceIncomplete);
        for name in [SYSTEM, USER] {
            let cpus = self.effective_cpus(&path(name));
            let is_bound = name == SYSTEM && self.cgroups.files.contains_key(&path(SERVICE));
            let needs_them = (&cpus - &self.machine.isolated).len() <= 2 || is_bound;
            assert!(!cpus.intersects(grant) || (needs_them && is_reported), "promise 1: {name} has {cpus} of {grant}");
        }
        self.sights.insert(if is_reported { Sight::GapInAFence } else { Sight::Fence });
    }

    /// The host has all that is its own and no grant's, and never too little.
    pub fn check_fences_at_rest(&mut self) {
        self.host_is_disturbed = false;
        let exclusive = self.ledger().unwrap().containers.exclusive().clone();
        let of_users = (&self.allowed_to_users & &self.online()).non_empty().unwrap_or_else(|| self.online());
        for (name, allowed) in [(SYSTEM, self.online()), (USER, of_users)] {
            let cpus = self.effective_cpus(&path(name));
            let is_its_own = (&allowed - &exclusive).is_subset(&cpus) && cpus.is_subset(&allowed);
            assert!(is_its_own, "promise 6: {name} has {cpus} of {allowed}, beside the exclusive {exclusive}");
            let fewest = if self.online().len() >= 3 { (&allowed - &self.machine.isolated).len().min(2) } else { 1 };
            assert!(cpus.len() >= fewest, "promise 6: {name} is starved on {cpus}");
        }
        if let Some(service) = self.cgroups.files.get(&path(SERVICE)).filter(|it| it.cpus.is_subset(&self.online())) {
            assert_eq!(self.effective_cpus(&path(SERVICE)), service.cpus, "promise 6: a service has been moved");
        }
        if exclusive.is_empty() || self.fences() == Fences::None {
            self.check_no_fence_is_left();
        }
        let pinned: Vec<_> =
            self.running().filter_map(|one| Some((self.grant_of(&one.spec.id)?, one.spec.pod.qos))).collect();
        for (grant, qos) in pinned {
            self.check_fences_around(&grant, qos);
        }
    }

    /// Promise 5: each cgroup, and systemd's word for it, is as corepin found it.
    pub fn check_no_fence_is_left(&self) {
        for name in [SYSTEM, USER, BURSTABLE, BEST_EFFORT] {
            let original = if name == USER { self.allowed_to_users.clone() } else { CpuSet::new() };
            let cpus = &self.cgroups.files[&path(name)].cpus;
            assert!(*cpus == original || (original.is_empty() && *cpus == self.machine.online), "{name} has {cpus}");
            let property = self.cgroups.properties.get(&path(name)).cloned().unwrap_or_default();
            assert!(property == original || !self.has(Area::Systemd), "systemd has {property} for {name}");
        }
    }
}
