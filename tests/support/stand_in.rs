//! A stand-in runtime: keeps records and a tree of cgroup files, and tells corepin what a real one would.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use super::machine::put;
use super::nri::{self, Cpu, Lifecycle, Update, Wire};
use super::{Ask, split_name, until};

#[derive(Clone, Copy)]
pub struct Flavour {
    pub name: &'static str,
    pub version: &'static str,
    /// With it come the dedicated RPCs.
    pub nri_version: &'static str,
    pub systemd: bool,
}

pub const CONTAINERD: Flavour = Flavour { name: "containerd", version: "v2.1.9", nri_version: "", systemd: false };
pub const CONTAINERD_2_3: Flavour = Flavour { version: "v2.3.4", nri_version: "v0.12.0", ..CONTAINERD };
pub const CONTAINERD_2_4: Flavour = Flavour { version: "v2.4.0", nri_version: "v0.12.1", ..CONTAINERD };
pub const CRIO: Flavour = Flavour { name: "cri-o", version: "1.36.3", nri_version: "", systemd: true };

#[derive(Clone)]
pub struct Instance {
    pub pod: nri::Pod,
    pub container: nri::Container,
    /// The runtime's record.
    pub cpu: Cpu,
    pub cpu_at_creation: Cpu,
    pub memory: i64,
    /// The limit of memory and swap together.
    pub swap: Option<i64>,
    pub hugepages: Vec<nri::HugepageLimit>,
    pub cgroup: PathBuf,
    pub updates: usize,
}

impl Instance {
    /// Gives its pod a pause container, under the cgroupfs driver.
    pub fn with_pause(mut self) -> Self {
        put(self.pause_cgroup().join("cpuset.cpus"), "");
        let linux = self.pod.linux.as_mut().unwrap();
        linux.cgroups_path = format!("{}/{}", linux.cgroup_parent, self.pod.id);
        self
    }

    pub fn pause_cgroup(&self) -> PathBuf {
        self.cgroup.with_file_name(&self.pod.id)
    }

    pub fn request(&self) -> Lifecycle {
        let mut container = self.container.clone();
        container.linux.as_mut().unwrap().resources =
            Some(nri::Resources { hugepages: self.hugepages.clone(), ..self.resources(self.cpu.clone()) });
        Lifecycle { pod: Some(self.pod.clone()), container: Some(container), resources: None }
    }

    /// With a `hostPath` volume at the same path as on the host, as containerd lists one.
    pub fn with_volume(mut self, path: &str, options: &[&str]) -> Self {
        let options = options.iter().map(|option| option.to_string()).collect();
        let mount = nri::Mount { destination: path.into(), kind: "bind".into(), source: path.into(), options };
        self.container.mounts.push(mount);
        self
    }

    pub fn mount(&self, destination: &str) -> Option<&nri::Mount> {
        self.container.mounts.iter().find(|mount| mount.destination == destination)
    }

    fn resources(&self, cpu: Cpu) -> nri::Resources {
        nri::Resources { memory: Some(nri::Memory { limit: Some(self.memory), swap: self.swap }), ..resources(cpu) }
    }

    fn write_cgroup(&self, cpu: &Cpu) {
        let quota = cpu.quota.map(|quota| if quota > 0 { format!("{quota} 100000") } else { "max 100000".into() });
        let lists = [("cpuset.cpus", &cpu.cpus), ("cpuset.mems", &cpu.mems)]
            .map(|(file, list)| (file, Some(list.clone()).filter(|list| !list.is_empty())));
        let weight = cpu.shares.map(|shares| (1 + (shares - 2) * 9999 / 262_142).to_string());
        for (file, value) in lists.into_iter().chain([("cpu.max", quota), ("cpu.weight", weight)]) {
            if value.is_some() || !self.cgroup.join(file).exists() {
                put(self.cgroup.join(file), value.unwrap_or_default());
            }
        }
    }
}

fn resources(cpu: Cpu) -> nri::Resources {
    nri::Resources { cpu: Some(cpu), ..Default::default() }
}

pub fn cpu_of(ask: &Ask) -> Cpu {
    Cpu { shares: Some(ask.shares() as u64), quota: Some(ask.quota()), period: Some(100_000), ..Cpu::default() }
}

fn merge(into: &mut Cpu, from: &Cpu) {
    let list = |new: &String, old: &String| if new.is_empty() { old } else { new }.clone();
    *into = Cpu {
        shares: from.shares.or(into.shares),
        quota: from.quota.or(into.quota),
        period: from.period.or(into.period),
        cpus: list(&from.cpus, &into.cpus),
        mems: list(&from.mems, &into.mems),
    };
}

pub struct StandIn {
    pub flavour: Flavour,
    socket: PathBuf,
    listener: Option<UnixListener>,
    pub wire: Option<Wire>,
    pub events: i32,
    cgroup_root: PathBuf,
    /// Live containers, by the name that the test gave them.
    pub instances: BTreeMap<String, Instance>,
    /// The pods that have had a container and are not removed, by sandbox id. Stopped ones are listed too.
    pub pods: BTreeMap<String, nri::Pod>,
    restarts: BTreeMap<String, u32>,
    serial: usize,
    /// How many updates the last reply carried.
    pub last_updates: usize,
}

impl StandIn {
    pub fn new(flavour: Flavour, socket: PathBuf, cgroup_root: PathBuf) -> Self {
        put(cgroup_root.join("cgroup.controllers"), "cpuset cpu");
        let (instances, pods, restarts) = Default::default();
        Self {
            flavour,
            socket,
            listener: None,
            wire: None,
            events: 0,
            cgroup_root,
            instances,
            pods,
            restarts,
            serial: 0,
            last_updates: 0,
        }
    }

    pub fn wire(&mut self) -> &mut Wire {
        self.wire.as_mut().expect("corepin is not connected")
    }

    /// Takes corepin's connection as far as Configure.
    pub fn register(&mut self) {
        let listener = self.listener.get_or_insert_with(|| {
            let _ = fs::remove_file(&self.socket);
            UnixListener::bind(&self.socket).unwrap()
        });
        listener.set_nonblocking(true).unwrap();
        let mut socket = None;
        until(true, || {
            socket = listener.accept().ok();
            socket.is_some()
        });
        self.greet(Wire::new(socket.unwrap().0), "").unwrap();
    }

    /// Configure comes before the registration is answered, as it can with a real runtime.
    pub fn greet(&mut self, mut wire: Wire, config: &str) -> Result<nri::Register, nri::Status> {
        let (stream, registration) = wire.next_call::<nri::Register>("RegisterPlugin");
        assert!(registration.index.len() == 2 && registration.index.bytes().all(|digit| digit.is_ascii_digit()));
        let Flavour { name, version, nri_version, .. } = self.flavour;
        let configure = nri::Configure {
            config: config.into(),
            name: name.into(),
            version: version.into(),
            nri_version: nri_version.into(),
        };
        self.events = wire.call::<nri::Configured>("Configure", &configure)?.events;
        wire.answer(stream, nri::Status::default());
        self.wire = Some(wire);
        Ok(registration)
    }

    pub fn listing(&self) -> nri::Synchronize {
        let containers = self.instances.values().filter_map(|instance| instance.request().container).collect();
        nri::Synchronize { pods: self.pods.values().cloned().collect(), containers, more: false }
    }

    pub fn synchronize(&mut self) {
        let listing = self.listing();
        let reply: nri::Synchronized = self.wire().call("Synchronize", &listing).unwrap();
        self.apply(&reply.updates, None);
    }

    /// The runtime restarts: it makes a new socket, and CRI-O goes back to creation values.
    pub fn restart(&mut self) {
        (self.wire, self.listener) = (None, None);
        for instance in self.instances.values_mut().filter(|_| self.flavour.name == "cri-o") {
            instance.cpu = instance.cpu_at_creation.clone();
        }
    }

    pub fn apply(&mut self, updates: &[Update], resized: Option<&str>) {
        self.last_updates = updates.len();
        let by_id: BTreeMap<&str, &Update> = updates.iter().map(|update| (&*update.id, update)).collect();
        assert_eq!(by_id.len(), updates.len(), "a container is named twice");
        for instance in self.instances.values_mut() {
            let Some(update) = by_id.get(&*instance.container.id) else { continue };
            assert!(
                update.ignore_failure || Some(&*update.id) == resized,
                "a bystander's failure would fail the request"
            );
            let cpu = update.cpu();
            assert!(
                cpu != Cpu::default() && cpu.shares.is_none() && cpu.quota.is_some() == cpu.period.is_some(),
                "{cpu:?}"
            );
            merge(&mut instance.cpu, &cpu);
            instance.updates += 1;
            if instance.container.state == 3 && instance.cgroup.exists() {
                instance.write_cgroup(if self.flavour.name == "cri-o" { &cpu } else { &instance.cpu });
            }
        }
    }

    pub fn notify(&mut self, event: i32, method: &str, request: Lifecycle) {
        let dedicated = !self.flavour.nri_version.is_empty();
        let Some(wire) = self.wire.as_mut().filter(|_| self.events >> (event - 1) & 1 == 1) else { return };
        let state_change = nri::StateChange { event, pod: request.pod.clone(), container: request.container.clone() };
        if dedicated { wire.call::<()>(method, &request) } else { wire.call("StateChange", &state_change) }.unwrap();
    }

    /// A container that nobody has been told of yet.
    pub fn prepare(&mut self, name: &str, ask: &Ask) -> Instance {
        let (pod, container) = split_name(name);
        self.serial += 1;
        let (id, uid) = (
            format!("{:064x}", self.serial),
            format!("{:x}", pod.bytes().fold(7u64, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into()))),
        );
        let class = ask.class().map(|class| format!("-{class}")).unwrap_or_default();
        let slice = format!("kubepods{class}-pod{uid}.slice");
        let (cgroup_parent, cgroups_path, dir) = match self.flavour.systemd {
            true => {
                let parents = if ask.guaranteed {
                    "kubepods.slice".into()
                } else {
                    format!("kubepods.slice/kubepods{class}.slice")
                };
                (slice.clone(), format!("{slice}:crio:{id}"), format!("{parents}/{slice}/crio-{id}.scope"))
            }
            false => (
                format!("/{}", ask.pod_cgroup(&uid)),
                format!("/{}/{id}", ask.pod_cgroup(&uid)),
                format!("{}/{id}", ask.pod_cgroup(&uid)),
            ),
        };
        let of_pod = cpu_of(&Ask { millis: ask.pod_millis.unwrap_or(ask.millis), limit_millis: None, ..ask.clone() });
        let cgroup = self.cgroup_root.join(dir);
        let of_class = cgroup.ancestors().nth(2).unwrap().join("cpuset.cpus");
        if !ask.guaranteed && !of_class.exists() {
            put(of_class, "");
        }
        if !cgroup.with_file_name("cpu.max").exists() {
            put(cgroup.with_file_name("cpu.max"), format!("{} 100000", of_pod.quota.unwrap()));
        }
        let linux = Some(nri::LinuxPod { resources: Some(resources(of_pod)), cgroup_parent, ..Default::default() });
        let annotations = ask.annotations.iter().cloned().collect();
        let restarts = self.restarts.get(name).copied().unwrap_or(0);
        Instance {
            container: nri::Container {
                id,
                pod: format!("sandbox-{uid}"),
                name: container.into(),
                annotations: [("io.kubernetes.container.restartCount".into(), restarts.to_string())].into(),
                linux: Some(nri::LinuxContainer { cgroups_path, ..Default::default() }),
                ..Default::default()
            },
            pod: nri::Pod {
                id: format!("sandbox-{uid}"),
                name: pod.into(),
                uid,
                namespace: ask.namespace.into(),
                labels: ask.labels.iter().cloned().collect(),
                annotations,
                handler: ask.handler.into(),
                linux,
            },
            cpu: cpu_of(ask),
            cpu_at_creation: Cpu::default(),
            memory: ask.memory,
            swap: ask.swap.map(|swap| ask.memory + swap),
            hugepages: Vec::new(),
            cgroup,
            updates: 0,
        }
    }

    /// Without a connection the container is created as it is.
    pub fn create(&mut self, name: &str, mut instance: Instance) -> Result<(), String> {
        if let Some(wire) = &mut self.wire {
            let reply: nri::Created =
                wire.call("CreateContainer", &instance.request()).map_err(|status| status.message)?;
            assert!(
                reply.updates.iter().all(|update| update.id != instance.container.id),
                "an update names the new container"
            );
            self.apply(&reply.updates, None);
            if let Some(adjustment) = reply.adjust {
                if let Some(linux) = adjustment.linux {
                    merge(&mut instance.cpu, &linux.resources.unwrap().cpu.unwrap());
                }
                instance.container.annotations.extend(adjustment.annotations);
                for mount in adjustment.mounts {
                    let is_own = instance.container.mounts.iter().any(|own| own.source == mount.source);
                    assert!(is_own || fs::exists(&mount.source).unwrap(), "the container would fail on {mount:?}");
                    instance.container.mounts.retain(|own| own.destination != mount.destination);
                    instance.container.mounts.push(mount);
                }
                instance
                    .container
                    .env
                    .extend(adjustment.env.iter().map(|variable| format!("{}={}", variable.key, variable.value)));
            }
        }
        self.store(name, instance);
        Ok(())
    }

    /// The creation has succeeded.
    pub fn store(&mut self, name: &str, mut instance: Instance) {
        (instance.cpu_at_creation, instance.container.state) = (instance.cpu.clone(), 1);
        self.notify(5, "PostCreateContainer", instance.request());
        self.pods.insert(instance.pod.id.clone(), instance.pod.clone());
        self.instances.insert(name.into(), instance);
    }

    /// The OCI runtime makes the cgroup from the record. Later updates do not reach it until it runs.
    pub fn make_cgroup(&mut self, name: &str) {
        self.instances[name].write_cgroup(&self.instances[name].cpu);
    }

    pub fn start_hook(&mut self, name: &str) {
        self.notify(6, "StartContainer", self.instances[name].request());
    }

    pub fn run(&mut self, name: &str) {
        self.instances.get_mut(name).unwrap().container.state = 3;
        *self.restarts.entry(name.into()).or_default() += 1;
        self.notify(7, "PostStartContainer", self.instances[name].request());
    }

    /// The process and its cgroup go, and nobody is told yet.
    pub fn exit(&mut self, name: &str) -> Instance {
        let instance = self.instances.remove(name).unwrap();
        let _ = fs::remove_dir_all(&instance.cgroup);
        instance
    }

    pub fn report_stop(&mut self, instance: &Instance) {
        // containerd may send nothing of the pod.
        let request = Lifecycle { pod: None, ..instance.request() };
        if let Some(wire) = &mut self.wire {
            let reply: nri::Updates = wire.call("StopContainer", &request).unwrap();
            self.apply(&reply.updates, None);
        }
    }

    /// The hook and the runtime's own update, without the confirmation.
    pub fn begin_resize(&mut self, name: &str, asked: Cpu) -> Result<(), String> {
        let instance = &self.instances[name];
        let (id, request) = (
            instance.container.id.clone(),
            Lifecycle { resources: Some(instance.resources(asked.clone())), ..instance.request() },
        );
        let reply = self
            .wire
            .as_mut()
            .map(|wire| wire.call::<nri::Updates>("UpdateContainer", &request))
            .transpose()
            .map_err(|status| status.message)?;
        let instance = self.instances.get_mut(name).unwrap();
        merge(&mut instance.cpu, &asked);
        instance.write_cgroup(if self.flavour.name == "cri-o" { &asked } else { &instance.cpu });
        self.apply(&reply.unwrap_or_default().updates, Some(&id));
        Ok(())
    }

    /// kubelet's part in a resize of the pod itself, on a runtime that announces it.
    pub fn resize_pod(&mut self, name: &str, millis: i64) {
        let instance = &self.instances[name];
        let asked = Some(resources(cpu_of(&super::guaranteed(millis))));
        let request = Lifecycle { pod: Some(instance.pod.clone()), container: None, resources: asked };
        let pod_quota = instance.cgroup.with_file_name("cpu.max");
        if self.events & 0x800 != 0 {
            self.wire().call::<()>("UpdatePodSandbox", &request).unwrap();
        }
        put(pod_quota, format!("{} 100000", millis * 100));
        self.notify(13, "PostUpdatePodSandbox", request);
    }

    pub fn confirm_resize(&mut self, name: &str) {
        self.notify(9, "PostUpdateContainer", self.instances[name].request());
    }
}
