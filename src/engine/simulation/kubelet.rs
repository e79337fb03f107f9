//! The model's kubelet: it makes pods and their cgroups, starts and resizes containers, and deletes pods.

use std::collections::BTreeMap;

use super::pools::wanted_cpus;
use super::runtime::{Instance, Stage};
use super::world::World;
use crate::engine::Event;
use crate::engine::model::{CgroupPath, Container, DEFAULT_PERIOD, Device, Id, Pod, Qos, Resources, shares_of_millis};

const SIZES: [u64; 8] = [500, 1000, 1000, 1500, 2000, 2000, 3000, 4000];
const POD_SLOTS: usize = 7;
const GUARANTEED_SLOTS: usize = 5;
/// It comes after the others, and only on a node that may lend.
const BEST_EFFORT_SLOT: usize = POD_SLOTS;

pub struct ModelPod {
    pub pod: Pod,
    /// What each container is started with next, by name.
    pub specs: BTreeMap<String, Container>,
    /// Its request, if it has pod-level resources.
    pub pod_level: Option<u64>,
    /// The quota that kubelet wrote to the pod's cgroup last.
    pub quota: u64,
    /// corepin crashed with the quota removed and not saved, so it cannot know the value.
    pub quota_is_lost: bool,
    /// corepin lost its note of a container that has only a request. With the quota removed, there may be nothing
    /// left to show that its limit is the pod's.
    pub limit_is_lost: bool,
}

impl ModelPod {
    pub fn cgroup(&self) -> &CgroupPath {
        self.pod.cgroup.as_ref().unwrap()
    }
}

fn cpu(request: u64, limit: u64) -> Resources {
    Resources {
        shares: shares_of_millis(request),
        quota: Some(limit * 100),
        period: DEFAULT_PERIOD,
        ..Resources::default()
    }
}

impl World {
    fn random_resources(&mut self, qos: Qos) -> Resources {
        if qos == Qos::BestEffort {
            return Resources { shares: 2, ..Resources::default() };
        }
        let request = self.rng.choice(SIZES).unwrap();
        let limit = if qos == Qos::Guaranteed { request } else { request + self.rng.u64(..3) * 1000 };
        cpu(request, limit)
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
        let uid: Id = format!("pod{slot}x{}", self.serial).into();
        let mut resources = [("app", self.random_resources(qos)), ("sidecar", self.random_resources(qos))];
        let mut millis = resources.iter().map(|(_, resources)| resources.millis()).sum();
        let pod_level = (qos == Qos::Guaranteed && self.chance(25)).then(|| self.rng.u64(2..=4) * 1000);
        if let Some(request) = pod_level {
            // The sidecar has no resources of its own, and the app all, only a request, or none.
            millis = request;
            let own = self.rng.u64(1..=request / 1000) * 1000;
            let app =
                self.rng.choice([cpu(own, own), cpu(own, own), cpu(own, request), cpu(request, request)]).unwrap();
            resources = [("app", app), ("sidecar", cpu(request, request))];
        }
        let pod = Pod {
            sandbox: uid.clone(),
            name: uid.to_string(),
            namespace: self.random_namespace(),
            qos: Some(qos),
            cgroup: CgroupPath::parse(&format!("/{parent}/{uid}")),
            millis,
            uid,
            ..Pod::default()
        };
        let mut specs = BTreeMap::new();
        for (name, resources) in resources {
            let mut spec = Container { name: name.into(), pod: pod.clone(), resources, ..Container::default() };
            if self.chance(30) {
                spec.devices.push(Device::IommuGroup(self.rng.u32(..2)));
            }
            if self.has_more_pools {
                spec.annotations = self.random_annotations(&pod, pod_level.is_some());
            }
            specs.insert(name.to_owned(), spec);
        }
        self.pods
            .insert(slot, ModelPod { pod, specs, pod_level, quota: 0, quota_is_lost: false, limit_is_lost: false });
        self.write_pod_quota(slot, 0);
    }

    /// Sets the pod's quota to the sum of its containers' limits, or to `at_least`.
    fn write_pod_quota(&mut self, slot: usize, at_least: u64) {
        let pod = self.pods.get_mut(&slot).unwrap();
        let limits: u64 = pod.specs.values().filter_map(|spec| spec.resources.quota).sum();
        let requests: u64 = pod.specs.values().map(|spec| spec.resources.millis()).sum();
        let quota = pod.pod_level.map_or(limits.max(at_least), |millis| millis * 100);
        let path = pod.cgroup().clone();
        let cgroup = self.cgroups.files.entry(path).or_default();
        cgroup.shares = shares_of_millis(pod.pod_level.unwrap_or(requests));
        if quota != pod.quota {
            pod.quota = quota;
            pod.quota_is_lost = false;
            cgroup.quota = Some(quota);
        }
    }

    fn slot_of(&self, id: &Id) -> usize {
        let uid = &self.instances[id].spec.pod.uid;
        *self.pods.iter().find(|(_, pod)| pod.pod.uid == *uid).unwrap().0
    }

    /// The request of the container's pod, if the container has none of its own and shares the pod-level grant.
    pub fn pod_level_request(&self, spec: &Container) -> Option<u64> {
        let pod = self.pods.values().find(|pod| pod.pod.uid == spec.pod.uid)?;
        pod.pod_level.filter(|millis| spec.resources.quota == Some(millis * 100))
    }

    /// Notes the pods in which corepin `forgets` a container that has only a request.
    pub fn note_lost_limits(&mut self, forgets: impl Fn(&Instance) -> bool) {
        for instance in self.instances.values().filter(|instance| forgets(instance)) {
            let resources = &instance.spec.resources;
            let has_only_a_request = resources.limit().millis() > Some(resources.millis());
            if let Some(pod) = self.pods.values_mut().find(|pod| pod.pod.uid == instance.spec.pod.uid) {
                pod.limit_is_lost |= pod.pod_level.is_some() && has_only_a_request;
            }
        }
    }

    /// Starts one of a pod's containers, but only once its last instance has exited.
    pub fn start_something(&mut self) {
        let slot = self.rng.usize(..POD_SLOTS + usize::from(self.has_more_pools));
        if !self.pods.contains_key(&slot) {
            self.make_pod(slot);
        }
        let name = if self.chance(25) { "sidecar" } else { "app" };
        let mut spec = self.pods[&slot].specs[name].clone();
        let is_same = |instance: &&Instance| instance.spec.pod.uid == spec.pod.uid && instance.spec.name == name;
        if self.instances.values().filter(is_same).any(|instance| instance.stage != Stage::Exited) {
            return;
        }
        self.serial += 1;
        spec.id = format!("c{}", self.serial).into();
        spec.cgroup = CgroupPath::parse(&format!("/{}/{}", self.pods[&slot].cgroup().as_str(), spec.id));
        self.trace(|| format!("{} is {}/{name}, {:?} {:?}", spec.id, spec.pod.uid, spec.resources, spec.devices));

        let is_shared = wanted_cpus(&spec).is_none();
        let id = spec.id.clone();
        let pod_is_known = self.ledger().is_some_and(|ledger| {
            self.running().any(|other| other.spec.pod.uid == spec.pod.uid && ledger.get(&other.spec.id).is_some())
        });
        let is_latecomer = self.pod_level_request(&spec).is_some() && pod_is_known;
        self.create(spec.clone(), is_shared || is_latecomer || spec.restarts > 0);
        if self.instances.contains_key(&id) {
            self.pods.get_mut(&slot).unwrap().specs.get_mut(name).unwrap().restarts += 1;
        }
    }

    pub fn resize_something(&mut self, id: &Id) {
        let spec = self.instances[id].spec.clone();
        let qos = spec.pod.qos.unwrap();
        if qos == Qos::BestEffort {
            return;
        }
        let only_memory = self.chance(20) || self.pods[&self.slot_of(id)].pod_level.is_some();
        let mut asked = if only_memory { spec.resources.clone() } else { self.random_resources(qos) };
        if qos == Qos::Burstable && self.chance(50) {
            // Only the limit changes.
            asked.quota = asked.quota.max(Some(spec.resources.millis() * 100));
            asked.shares = spec.resources.shares;
        }
        // kubelet raises the pod's quota and weight before the container's, and lowers it afterwards.
        let slot = self.slot_of(id);
        let growth = asked.quota.unwrap().saturating_sub(spec.resources.quota.unwrap());
        let pod_cgroup = self.pods[&slot].cgroup().clone();
        let shares = self.cgroups.files[&pod_cgroup].shares + asked.shares.saturating_sub(spec.resources.shares);
        self.write_pod_quota(slot, self.pods[&slot].quota + growth);
        self.cgroups.files.get_mut(&pod_cgroup).unwrap().shares = shares;
        self.begin_resize(id, asked);
    }

    /// The runtime has told kubelet that the resize is done.
    pub fn resized(&mut self, id: &Id) {
        let slot = self.slot_of(id);
        let spec = self.instances[id].spec.clone();
        self.pods.get_mut(&slot).unwrap().specs.get_mut(&spec.name).unwrap().resources = spec.resources;
        let another_is_resizing =
            self.instances.values().any(|other| other.spec.pod.uid == spec.pod.uid && other.resize.is_some());
        if !another_is_resizing {
            self.write_pod_quota(slot, 0);
        }
    }

    pub fn delete_pod(&mut self, member: &Id) {
        let slot = self.slot_of(member);
        let ModelPod { pod, .. } = self.pods.remove(&slot).unwrap();
        for id in self.ids(|instance| instance.spec.pod.uid == pod.uid) {
            self.exit(&id);
            self.send_stop(&id);
            self.remove(&id);
        }
        self.expected_restarts.retain(|(uid, _), _| *uid != pod.uid);
        self.cgroups.remove(pod.cgroup.as_ref().unwrap());
        // containerd sends nothing for a pod that is older than its last restart, and lists it for a while.
        if self.chance(70) {
            self.hook("stop-pod", &pod.uid, Event::StopPod(pod.uid.clone()));
        }
        if self.chance(50) {
            self.stopped_pods.push(pod);
        }
    }
}
