//! The model's kubelet: it makes pods and their cgroups, starts and resizes containers, and deletes pods.

use std::collections::{BTreeMap, BTreeSet};

use super::areas::{Area, Sight};
use super::node::Weights;
use super::pools::wanted_cpus;
use super::runtime::{Instance, Stage};
use super::sandboxes::is_virtual_machine;
use super::world::World;
use crate::engine::model::{
    CgroupPath, Claim, Container, ContainerId, DEFAULT_PERIOD, Device, Millicores, Pod, PodUid, Qos, Resources,
    shares_of,
};
use crate::engine::{Checkpoint, Event};

const SIZES: [u64; 8] = [500, 1000, 1000, 1500, 2000, 2000, 3000, 4000];
/// With 450m, a pod of 2 + 2 has the weight that the quadratic formula gives each of the two.
const SIDECAR_SIZES: [u64; 6] = [5, 200, 200, 450, 450, 1000];
const POD_SLOTS: usize = 7;
const GUARANTEED_SLOTS: usize = 5;
/// It comes after the others, and only on a node that may lend.
const BEST_EFFORT_SLOT: usize = POD_SLOTS;

pub struct ModelPod {
    pub pod: Pod,
    /// What each container is started with next, by name.
    pub specs: BTreeMap<String, Container>,
    /// Every container that it has had.
    pub instances: Vec<ContainerId>,
    /// Its request, if it has pod-level resources.
    pub pod_level: Option<u64>,
    /// The names of the containers that have the pod's limit, and so share the pod-level grant.
    pub inheritors: BTreeSet<String>,
    /// The quota that kubelet wrote to the pod's cgroup last.
    pub quota: u64,
    /// corepin crashed with the quota removed and not saved, so it can know the value only from the pod's weight.
    pub quota_is_lost: bool,
    /// Neither the state file nor the runtime has corepin's note of a container that has only a request. With the
    /// quota removed, there may be nothing left to show that its limit is the pod's.
    pub limit_is_lost: bool,
    pub was_resized: bool,
    pub claim: Option<Claim>,
}

impl ModelPod {
    pub fn cgroup(&self) -> &CgroupPath {
        self.pod.cgroup.as_ref().unwrap()
    }
}

fn cpu(request: u64, limit: u64) -> Resources {
    Resources {
        shares: shares_of(Millicores(request)),
        quota: Some((limit * 100).max(1000)),
        period: DEFAULT_PERIOD,
        ..Resources::default()
    }
}

impl World {
    fn random_resources(&mut self, qos: Qos, name: &str) -> Resources {
        if qos == Qos::BestEffort {
            return Resources { shares: 2, ..Resources::default() };
        }
        let sizes: &[u64] = if name == "sidecar" { &SIDECAR_SIZES } else { &SIZES };
        let request = *self.rng.choice(sizes).unwrap();
        let limit = if qos == Qos::Guaranteed { request } else { request + self.rng.u64(..3) * 1000 };
        cpu(request, limit)
    }

    /// A container of a pod that requests `pod_millis` as a whole, of which the others have `left` unclaimed.
    /// It has resources of its own, only a request, or nothing.
    fn random_part_of(&mut self, pod_millis: u64, left: &mut u64) -> Resources {
        let request = self.rng.choice([500, 1000, 1000, 2000, 3000]).unwrap();
        if request > *left || request == pod_millis || self.chance(35) {
            return cpu(pod_millis, pod_millis);
        }
        *left -= request;
        if request == 500 || self.chance(30) { cpu(request, pod_millis) } else { cpu(request, request) }
    }

    fn make_pod(&mut self, slot: usize) {
        let (qos, parent) = if slot < GUARANTEED_SLOTS {
            (Qos::Guaranteed, "kubepods")
        } else if slot == BEST_EFFORT_SLOT {
            (Qos::BestEffort, "kubepods/besteffort")
        } else {
            (Qos::Burstable, "kubepods/burstable")
        };
        self.serial += 1;
        let uid: PodUid = format!("pod{slot}x{}", self.serial).into();
        let pod_level = (qos == Qos::Guaranteed && self.chance(30)).then(|| self.rng.u64(2..=4) * 1000);
        let names = *self.rng.choice(&[&["app"][..], &["app", "sidecar"], &["app", "second", "sidecar"]]).unwrap();
        let mut left = pod_level.unwrap_or(0);
        let mut resources: Vec<(&str, Resources)> = Vec::new();
        for name in names {
            let own = match pod_level {
                Some(millis) => self.random_part_of(millis, &mut left),
                None if *name == "second" && self.chance(50) => resources[0].1.clone(),
                None => self.random_resources(qos, name),
            };
            resources.push((name, own));
        }
        let millis = pod_level.unwrap_or(resources.iter().map(|(_, resources)| resources.request().0).sum());
        let inheritors =
            resources.iter().filter(|(_, own)| pod_level.is_some() && own.limit().map(|limit| limit.0) == pod_level);
        let inheritors = inheritors.map(|(name, _)| name.to_string()).collect();
        let mut pod = Pod {
            sandbox: uid.to_string().into(),
            name: uid.to_string(),
            namespace: self.random_namespace(),
            qos: Some(qos),
            cgroup: CgroupPath::parse(&format!("/{parent}/{uid}")),
            request: Millicores(millis),
            uid,
            ..Pod::default()
        };
        self.choose_runtime(&mut pod, pod_level.is_some(), names.len());
        let mut specs = BTreeMap::new();
        for (name, resources) in resources {
            let mut spec = Container { name: name.into(), pod: pod.clone(), resources, ..Container::default() };
            if self.chance(30) {
                spec.devices.push(Device::IommuGroup(self.rng.u32(..2)));
            }
            if self.has(Area::MorePools) && pod.handler.is_empty() {
                spec.annotations = self.random_annotations(&pod, pod_level.is_some());
            }
            spec.has_hook_devices = self.has(Area::HookGpus) && pod.handler.is_empty() && self.chance(30);
            self.ask_for_outputs(&mut spec);
            specs.insert(name.to_owned(), spec);
        }
        let whole_cpus =
            pod_level.map_or(specs.values().filter_map(wanted_cpus).sum(), |millis| millis as usize / 1000);
        let pod = ModelPod {
            claim: self.claim_for(&pod.uid, whole_cpus),
            pod,
            specs,
            instances: Vec::new(),
            pod_level,
            inheritors,
            quota: 0,
            quota_is_lost: false,
            limit_is_lost: false,
            was_resized: false,
        };
        self.pods.insert(slot, pod);
        self.write_pod_quota(slot, 0);
    }

    /// Sets the pod's quota to the sum of its containers' limits, or to `at_least`.
    fn write_pod_quota(&mut self, slot: usize, at_least: u64) {
        self.tell_systemd();
        let pod = self.pods.get_mut(&slot).unwrap();
        // A container's quota is at least 1 ms, but the pod's comes from the limits themselves.
        let limit = |own: &Resources| own.quota.map(|quota| if quota == 1000 { own.request().0 * 100 } else { quota });
        let limits: u64 = pod.specs.values().filter_map(|spec| limit(&spec.resources)).sum();
        let requests: u64 = pod.specs.values().map(|spec| spec.resources.request().0).sum();
        let quota = pod.pod_level.map_or(limits.max(at_least), |millis| millis * 100);
        let path = pod.cgroup().clone();
        let cgroup = self.cgroups.files.entry(path).or_default();
        cgroup.shares = shares_of(Millicores(pod.pod_level.unwrap_or(requests)));
        if quota != pod.quota {
            pod.quota = quota;
            pod.quota_is_lost = false;
            cgroup.quota = Some(quota.max(1000));
        }
    }

    pub fn slot_of(&self, id: &ContainerId) -> usize {
        let uid = &self.instances[id].spec.pod.uid;
        *self.pods.iter().find(|(_, pod)| pod.pod.uid == *uid).unwrap().0
    }

    /// The request of the container's pod, if the container has none of its own and shares the pod-level grant.
    pub fn pod_level_request(&self, spec: &Container) -> Option<u64> {
        let pod = self.pods.values().find(|pod| pod.pod.uid == spec.pod.uid)?;
        pod.pod_level.filter(|_| pod.inheritors.contains(&spec.name))
    }

    /// Notes the pods in which corepin `forgets` a container that has only a request.
    pub fn note_forgotten(&mut self, forgets: impl Fn(&Instance) -> bool) {
        for instance in self.instances.values().filter(|one| one.spec.noted_requester.is_none() && forgets(one)) {
            let resources = &instance.spec.resources;
            let has_only_a_request = resources.limit().map(|limit| limit.0) > Some(resources.request().0);
            if let Some(pod) = self.pods.values_mut().find(|pod| pod.pod.uid == instance.spec.pod.uid) {
                pod.limit_is_lost |= pod.pod_level.is_some() && has_only_a_request;
            }
        }
    }

    /// The exceptions that the manual lists for a lost state file. Then nothing shows whose request a container has:
    /// - in a pod with pod-level resources and without corepin's notes, that was resized or is not all running;
    /// - on CRI-O, which forgets resizes, in any resized pod without the notes;
    /// - on cgroup v2, in a resized pod with a sidecar that is too small to show in its weight.
    ///
    /// Nor can corepin read a virtual machine's size. After a resize only its state file can tell the size.
    pub fn drop_pods_that_nothing_explains(&mut self) {
        let Checkpoint { requesters: saved, containers, .. } = self.engine.as_ref().unwrap().checkpoint();
        let has_unknown_size = |one: &Instance| {
            let shares = one.spec.resources.shares;
            let was_resized = self.pods[&self.slot_of(&one.spec.id)].was_resized;
            let is_saved = containers.get(&one.spec.id).is_some_and(|saved| saved.shares == shares);
            is_virtual_machine(&one.spec) && was_resized && !is_saved
        };
        let is_unexplained_in_resize = |one: &Instance| {
            let uid = &one.spec.pod.uid;
            let is_saved = saved.get(uid).is_some_and(|names| names.contains_key(&one.spec.name));
            let pod = &self.pods[&self.slot_of(&one.spec.id)];
            let does_not_run = |other: &Instance| other.spec.pod.uid == *uid && other.stage != Stage::Running;
            let is_in_flux = pod.was_resized || self.instances.values().any(does_not_run);
            let is_between_sizes = self.outdated_pods.contains(uid)
                || (pod.pod_level.is_some() && is_in_flux)
                || (self.is_crio && pod.was_resized);
            one.spec.noted_requester.is_none() && !is_saved && is_between_sizes
        };
        let hides_a_tiny_sidecar = |one: &Instance| {
            let pod = &self.pods[&self.slot_of(&one.spec.id)];
            let is_tiny = pod.specs.values().any(|spec| spec.resources.request() < Millicores(26));
            let is_known =
                pod.specs.keys().all(|name| saved.get(&pod.pod.uid).is_some_and(|names| names.contains_key(name)));
            is_tiny && pod.was_resized && !is_known && !matches!(self.cgroups.weights, Weights::V1)
        };
        let slots: BTreeSet<usize> = self
            .ids(|one| hides_a_tiny_sidecar(one) || is_unexplained_in_resize(one) || has_unknown_size(one))
            .iter()
            .map(|id| self.slot_of(id))
            .collect();
        slots.into_iter().for_each(|slot| self.delete_pod(slot));
    }

    /// Starts one of a pod's containers, but only once its last instance has exited.
    pub fn start_something(&mut self) {
        let slot = self.rng.usize(..POD_SLOTS + usize::from(self.has(Area::MorePools)));
        if !self.pods.contains_key(&slot) {
            self.make_pod(slot);
        }
        let names: Vec<String> = self.pods[&slot].specs.keys().cloned().collect();
        let name = self.rng.choice(&names).unwrap().as_str();
        let uid = self.pods[&slot].pod.uid.clone();
        let is_same = |instance: &&Instance| instance.spec.pod.uid == uid && instance.spec.name == name;
        if self.instances.values().filter(is_same).any(|instance| instance.stage != Stage::Exited) {
            return;
        }
        if self.pods[&slot].specs[name].restarts > 0 && self.chance(15) {
            self.resize_while_stopped(slot, name);
        }
        let mut spec = self.pods[&slot].specs[name].clone();
        self.serial += 1;
        spec.id = format!("c{}", self.serial).into();
        spec.cgroup = CgroupPath::parse(&format!("/{}/{}", self.pods[&slot].cgroup().as_str(), spec.id));
        self.trace(|| format!("{} is {}/{name}, {:?} {:?}", spec.id, spec.pod.uid, spec.resources, spec.devices));

        let is_shared = wanted_cpus(&spec).is_none() && self.pod_level_request(&spec).is_none();
        let id = spec.id.clone();
        self.pods.get_mut(&slot).unwrap().instances.push(id.clone());
        let pod_is_known = self.ledger().is_some_and(|ledger| {
            self.running()
                .any(|other| other.spec.pod.uid == spec.pod.uid && ledger.containers.get(&other.spec.id).is_some())
        });
        let is_latecomer = self.pod_level_request(&spec).is_some() && pod_is_known;
        let (has_room, claims) = (self.has_untouched_claim(&spec), self.claim_sizes());
        self.create(spec.clone(), is_shared || is_latecomer || has_room || spec.restarts > 0);
        self.check_claims_are_firm(&claims);
        if self.instances.contains_key(&id) {
            if self.connected {
                self.remembered.insert((uid, name.to_owned()));
            }
            self.pods.get_mut(&slot).unwrap().specs.get_mut(name).unwrap().restarts += 1;
        }
    }

    /// As under the resize policy `RestartContainer`. kubelet has been known to leave the pod's cgroup as it was.
    fn resize_while_stopped(&mut self, slot: usize, name: &str) {
        let pod = &self.pods[&slot];
        let (uid, qos) = (pod.pod.uid.clone(), pod.pod.qos.unwrap());
        let is_busy = self.instances.values().any(|one| one.spec.pod.uid == uid && one.resize.is_some());
        if pod.pod_level.is_some() || is_busy {
            return;
        }
        let resources = self.random_resources(qos, name);
        self.pods.get_mut(&slot).unwrap().was_resized = true;
        self.pods.get_mut(&slot).unwrap().specs.get_mut(name).unwrap().resources = resources;
        let is_remembered = self.connected && self.remembered.contains(&(uid.clone(), name.to_owned()));
        if is_remembered && self.chance(50) {
            self.outdated_pods.insert(uid);
        } else {
            self.write_pod_quota(slot, 0);
        }
    }

    /// kubelet raises the pod's cgroup, and then the containers that have the pod's limit, one at a time.
    fn grow_pod(&mut self, slot: usize) {
        let millis = self.pods[&slot].pod_level.unwrap() + self.rng.u64(1..=2) * 1000;
        let pod = self.pods.get_mut(&slot).unwrap();
        let before = pod.pod_level.replace(millis);
        for name in &pod.inheritors {
            let resources = &mut pod.specs.get_mut(name).unwrap().resources;
            let has_request = Some(resources.request().0) != before;
            *resources = cpu(if has_request { resources.request().0 } else { millis }, millis);
        }
        self.write_pod_quota(slot, 0);
        self.tell_of_pod_resize(slot, millis, false);
    }

    /// kubelet has just written the pod's cgroup. A quota that `was_removed` must not throttle the pod again.
    fn tell_of_pod_resize(&mut self, slot: usize, millis: u64, was_removed: bool) {
        if !self.has(Area::PodResizes) || !self.connected {
            return;
        }
        let (uid, cgroup) = (self.pods[&slot].pod.uid.clone(), self.pods[&slot].cgroup().clone());
        self.hook("resize-pod", &uid, Event::ResizePod(uid.clone(), Millicores(millis)));
        self.hook("post-resize-pod", &uid, Event::PostResizePod(uid.clone()));
        let has_lost_quota = |one: &Instance| self.cgroups.files[one.cgroup()].quota.is_none();
        let is_pinned = |one: &Instance| one.stage == Stage::Running && self.grant_of(&one.spec.id).is_some();
        let mut members = self.instances.values().filter(|one| one.spec.pod.uid == uid);
        if was_removed && members.all(|one| is_pinned(one) && has_lost_quota(one) && one.resize.is_none()) {
            assert_eq!(self.cgroups.files[&cgroup].quota, None, "a resize has brought the quota of {uid} back");
            self.sights.insert(Sight::PodQuotaRemovedAgain);
        }
    }

    /// Whether kubelet has yet to give some container of the pod the pod's new limit.
    pub fn is_growing(&self, uid: &PodUid) -> bool {
        let lags = |one: &Instance| {
            self.pod_level_request(&one.spec)
                .is_some_and(|millis| one.spec.resources.limit().map(|limit| limit.0) != Some(millis))
        };
        self.instances.values().any(|one| one.spec.pod.uid == *uid && one.stage != Stage::Exited && lags(one))
    }

    pub fn resize_something(&mut self, id: &ContainerId) {
        let spec = self.instances[id].spec.clone();
        let qos = spec.pod.qos.unwrap();
        if qos == Qos::BestEffort {
            return;
        }
        let slot = self.slot_of(id);
        self.pods.get_mut(&slot).unwrap().was_resized = true;
        if let Some(millis) = self.pods[&slot].pod_level {
            if millis < 6000 && !self.is_growing(&spec.pod.uid) && self.chance(30) {
                self.grow_pod(slot);
            }
            let asked = self.pods[&slot].specs[&spec.name].resources.clone();
            return self.begin_resize(id, asked);
        }
        let mut asked = if self.chance(20) { spec.resources.clone() } else { self.random_resources(qos, &spec.name) };
        if qos == Qos::Burstable && self.chance(50) {
            // Only the limit changes.
            asked.quota = asked.quota.max(Some(spec.resources.request().0 * 100));
            asked.shares = spec.resources.shares;
        }
        // kubelet raises the pod's quota and weight before the container's, and lowers it afterwards.
        if self.outdated_pods.remove(&spec.pod.uid) {
            self.write_pod_quota(slot, 0);
        }
        let growth = asked.quota.unwrap().saturating_sub(spec.resources.quota.unwrap());
        let pod_cgroup = self.pods[&slot].cgroup().clone();
        let shares = self.cgroups.files[&pod_cgroup].shares + asked.shares.saturating_sub(spec.resources.shares);
        let was_removed = self.cgroups.files[&pod_cgroup].quota.is_none();
        self.write_pod_quota(slot, self.pods[&slot].quota + growth);
        self.cgroups.files.get_mut(&pod_cgroup).unwrap().shares = shares;
        if growth > 0 {
            self.tell_of_pod_resize(slot, Resources { shares, ..Resources::default() }.request().0, was_removed);
        }
        self.begin_resize(id, asked);
    }

    /// The runtime has told kubelet that the resize is done.
    pub fn resized(&mut self, id: &ContainerId) {
        let slot = self.slot_of(id);
        let spec = self.instances[id].spec.clone();
        if self.pods[&slot].pod_level.is_some() {
            return;
        }
        self.pods.get_mut(&slot).unwrap().specs.get_mut(&spec.name).unwrap().resources = spec.resources;
        let another_is_resizing =
            self.instances.values().any(|other| other.spec.pod.uid == spec.pod.uid && other.resize.is_some());
        if !another_is_resizing {
            self.write_pod_quota(slot, 0);
        }
    }

    pub fn delete_pod(&mut self, slot: usize) {
        let ModelPod { pod, claim, .. } = self.pods.remove(&slot).unwrap();
        for id in self.ids(|instance| instance.spec.pod.uid == pod.uid) {
            self.exit(&id);
            self.send_stop(&id);
            self.remove(&id);
        }
        self.expected_restarts.retain(|(uid, _), _| *uid != pod.uid);
        pod.cgroup.iter().chain(&pod.pause_cgroup).for_each(|cgroup| self.cgroups.remove(cgroup));
        // containerd sends nothing for a pod that is older than its last restart, and lists it for a while.
        if self.chance(70) {
            self.hook("stop-pod", &pod.uid, Event::StopPod(pod.uid.clone(), pod.sandbox.clone()));
        }
        if let Some(claim) = claim {
            self.end_claim(claim);
        }
        if self.chance(50) {
            self.stopped_pods.push(pod);
        }
    }
}
