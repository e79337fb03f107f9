//! A real runtime, driven through CRI and observed through the kernel's files.
//!
//! `hack/with-containerd` and `hack/with-crio` set the `COREPIN_TEST_*` variables; CONTRIBUTING.md lists them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::unistd::Pid;

use super::corepin::Corepin;
use super::cri::{self, Cri};
use super::{Ask, Cpus, cpus, until};

pub fn variable(name: &str) -> String {
    std::env::var(format!("COREPIN_TEST_{name}"))
        .unwrap_or_else(|_| panic!("COREPIN_TEST_{name} is not set; run this through hack/test"))
}

/// A workload whose first act is to say where it may run.
pub const SLEEPER: &str = "grep Cpus_allowed_list /proc/self/status; exec sleep 100000";

pub struct Node {
    pub cri: Cri,
    pub online: Cpus,
    pub runtime: cri::Version,
    logs: tempfile::TempDir,
    pods: Mutex<Vec<String>>,
    serial: AtomicU32,
}

#[derive(Clone)]
pub struct Pod {
    pub id: String,
    pub config: cri::PodConfig,
    ask: Ask,
}

#[derive(Clone)]
pub struct Container {
    pub id: String,
    pub pod: Pod,
    log: PathBuf,
}

fn resources(ask: &Ask) -> Option<cri::Resources> {
    let memory_and_swap = ask.swap.map_or(0, |swap| ask.memory + swap);
    Some(cri::Resources {
        period: 100_000,
        quota: ask.quota(),
        shares: ask.shares(),
        memory: ask.memory,
        memory_and_swap,
    })
}

/// The node's network, which needs no CNI, and a PID namespace for each container.
const NAMESPACES: Option<cri::Namespaces> = Some(cri::Namespaces { network: 2, pid: 1 });

pub fn is_unified() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

impl Node {
    pub fn new() -> Self {
        let cri = Cri(variable("CRI_SOCKET").into());
        until(true, || cri.call::<cri::Pods>("ListPodSandbox", &()).is_ok());
        let online = cpus(&fs::read_to_string("/sys/devices/system/cpu/online").unwrap());
        assert!(online.len() >= 2, "this needs two CPUs: one to reserve and one to grant");
        let runtime = cri.call("Version", &()).unwrap();
        Self {
            cri,
            online,
            runtime,
            logs: tempfile::tempdir().unwrap(),
            pods: Mutex::default(),
            serial: AtomicU32::new(0),
        }
    }

    /// A corepin for this node, not yet started.
    pub fn corepin(&self, config: &str) -> Corepin {
        let mut corepin = Corepin::new();
        for (name, value) in [
            ("SOCKET", &*variable("NRI_SOCKET")),
            ("SYSFS", "/sys"),
            ("CGROUP_ROOT", "/sys/fs/cgroup"),
            ("PROC_ROOT", "/proc"),
        ] {
            corepin.set(name, value);
        }
        // On cgroup v2 the default would confine the machine that runs these tests.
        corepin.always_configured = "fences: pods\n";
        corepin.configure(config);
        corepin
    }

    pub fn started_corepin(&self, config: &str) -> Corepin {
        let mut corepin = self.corepin(config);
        corepin.start();
        self.await_plugin(&corepin);
        corepin
    }

    /// Returns once the runtime sends corepin its events. Nothing announces that, and it comes only
    /// after the updates of the Synchronize have been applied.
    pub fn await_plugin(&self, corepin: &Corepin) {
        until("active", || corepin.status()["state"].clone());
        let pod = self.pod("probe", &super::burstable(10));
        until(true, || {
            let probe = self.create(&pod, &["true"]).unwrap();
            let seen =
                corepin.status()["containers"].as_array().unwrap().iter().any(|container| container["id"] == *probe.id);
            self.remove(&probe.id).unwrap();
            seen
        });
        self.delete(&pod).unwrap();
    }

    /// Kills the runtime, whose supervisor starts it again.
    pub fn kill_runtime(&self) {
        assert!(Command::new("sh").args(["-c", &variable("KILL_RUNTIME")]).status().unwrap().success());
        std::thread::sleep(std::time::Duration::from_millis(50));
        until(true, || self.cri.call::<cri::Pods>("ListPodSandbox", &()).is_ok());
    }

    pub fn pod(&self, name: &str, ask: &Ask) -> Pod {
        self.edited_pod(name, ask, |_| {})
    }

    pub fn edited_pod(&self, name: &str, ask: &Ask, edit: impl FnOnce(&mut cri::PodConfig)) -> Pod {
        let uid = format!(
            "{}x{}",
            self.logs.path().file_name().unwrap().to_string_lossy().replace('.', ""),
            self.serial.fetch_add(1, Ordering::Relaxed)
        );
        let mut config = cri::PodConfig {
            log_directory: self.logs.path().to_string_lossy().into(),
            labels: ask.labels.iter().cloned().collect(),
            annotations: ask.annotations.iter().cloned().collect(),
            linux: Some(cri::LinuxPod {
                cgroup_parent: format!("/{}/{}", variable("CGROUP"), ask.pod_cgroup(&uid)),
                security: Some(cri::PodSecurity { namespaces: NAMESPACES }),
                resources: resources(ask),
            }),
            metadata: Some(cri::PodMetadata { name: name.into(), uid, namespace: ask.namespace.into() }),
        };
        edit(&mut config);
        let request = cri::RunPod { config: Some(config.clone()), handler: ask.handler.into() };
        let id = self.cri.call::<cri::Id>("RunPodSandbox", &request).unwrap().id;
        self.pods.lock().unwrap().push(id.clone());
        Pod { id, config, ask: ask.clone() }
    }

    pub fn create(&self, pod: &Pod, command: &[&str]) -> Result<Container, String> {
        self.create_named(pod, "app", command)
    }

    pub fn create_named(&self, pod: &Pod, name: &str, command: &[&str]) -> Result<Container, String> {
        let attempt = self.serial.fetch_add(1, Ordering::Relaxed);
        let config = cri::ContainerConfig {
            metadata: Some(cri::ContainerMetadata { name: name.into(), attempt }),
            image: Some(cri::Id { id: variable("IMAGE") }),
            command: command.iter().map(|word| word.to_string()).collect(),
            labels: [("io.kubernetes.container.name".into(), name.into())].into(),
            annotations: Default::default(),
            log_path: format!("{attempt}.log"),
            linux: Some(cri::LinuxContainer {
                resources: resources(&pod.ask),
                security: Some(cri::ContainerSecurity { namespaces: NAMESPACES, user: pod.ask.user }),
            }),
        };
        let log = self.logs.path().join(&config.log_path);
        let request = cri::Create { pod: pod.id.clone(), config: Some(config), pod_config: Some(pod.config.clone()) };
        Ok(Container { id: self.cri.call::<cri::Id>("CreateContainer", &request)?.id, pod: pod.clone(), log })
    }

    pub fn run_in(&self, pod: &Pod, script: &str) -> Result<Container, String> {
        let container = self.create(pod, &["sh", "-c", script])?;
        self.cri.on("StartContainer", &container.id).map(|()| container)
    }

    /// A pod with one sleeping container.
    pub fn start(&self, name: &str, ask: Ask) -> Container {
        self.run_in(&self.pod(name, &ask), SLEEPER).unwrap()
    }

    pub fn stop(&self, container: &Container) {
        self.cri.on("StopContainer", &container.id).unwrap();
    }

    /// Stops it first, because CRI-O's removal would wait out a grace period.
    pub fn remove(&self, id: &str) -> Result<(), String> {
        self.cri.on("StopContainer", id).and_then(|()| self.cri.on("RemoveContainer", id))
    }

    pub fn delete(&self, pod: &Pod) -> Result<(), String> {
        // containerd can fail it when the sandbox exits under its hands; kubelet tries again too.
        self.cri.on("StopPodSandbox", &pod.id).or_else(|_| self.cri.on("StopPodSandbox", &pod.id))?;
        self.cri.on("RemovePodSandbox", &pod.id)?;
        self.pods.lock().unwrap().retain(|id| *id != pod.id);
        Ok(())
    }

    pub fn resize(&self, container: &Container, ask: &Ask) -> Result<(), String> {
        self.cri.call("UpdateContainerResources", &cri::Resize { id: container.id.clone(), resources: resources(ask) })
    }

    pub fn exec(&self, container: &Container, script: &str) -> String {
        let command = ["sh", "-c", script].map(String::from).to_vec();
        self.cri
            .call::<cri::Output>("ExecSync", &cri::Exec { id: container.id.clone(), command })
            .unwrap()
            .stdout
            .trim()
            .to_owned()
    }

    /// `Cpus_allowed_list` of the container's main process, read from inside it.
    pub fn allowed(&self, container: &Container) -> Cpus {
        cpus(self.exec(container, "grep Cpus_allowed_list /proc/1/status").rsplit('\t').next().unwrap())
    }

    /// `None` once the cgroup is gone.
    pub fn try_cpuset(&self, container: &Container) -> Option<Cpus> {
        let listed = cpus(&fs::read_to_string(container.cgroup("cpuset").join("cpuset.cpus")).ok()?);
        Some(if listed.is_empty() { self.online.clone() } else { listed })
    }

    pub fn cpuset(&self, container: &Container) -> Cpus {
        self.try_cpuset(container).expect("the container has no cgroup")
    }
}

impl Pod {
    pub fn cgroup(&self, controller: &str) -> PathBuf {
        let root = Path::new("/sys/fs/cgroup").join(if is_unified() { "" } else { controller });
        root.join(&self.config.linux.as_ref().unwrap().cgroup_parent[1..])
    }

    /// That of a container, or of the pause container, under either runtime's name for it.
    pub fn child_cgroup(&self, id: &str, controller: &str) -> PathBuf {
        let named_by_crio = self.cgroup(controller).join(format!("crio-{id}"));
        if named_by_crio.exists() { named_by_crio } else { self.cgroup(controller).join(id) }
    }

    /// As kubelet does.
    pub fn set_quota(&self, micros: u64) {
        fs::write(self.cgroup("cpu").join(quota_file()), micros.to_string()).unwrap();
    }

    pub fn quota(&self) -> Option<u64> {
        read_quota(&self.cgroup("cpu"))
    }
}

fn quota_file() -> &'static str {
    if is_unified() { "cpu.max" } else { "cpu.cfs_quota_us" }
}

fn read_quota(cgroup: &Path) -> Option<u64> {
    fs::read_to_string(cgroup.join(quota_file())).unwrap().split_whitespace().next().unwrap().parse().ok()
}

impl Container {
    pub fn cgroup(&self, controller: &str) -> PathBuf {
        self.pod.child_cgroup(&self.id, controller)
    }

    /// CRI-O keeps the cgroup of a container that has exited until the container is removed.
    pub fn has_processes(&self) -> bool {
        fs::read_to_string(self.cgroup("cpuset").join("cgroup.procs")).is_ok_and(|listed| !listed.is_empty())
    }

    /// The first process of its PID namespace. The cgroup also lists its children, and what `exec` has started.
    pub fn main_process(&self) -> Pid {
        let is_first = |pid: &&str| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
        };
        let listed = fs::read_to_string(self.cgroup("cpuset").join("cgroup.procs")).unwrap();
        Pid::from_raw(listed.lines().find(is_first).expect("the container has exited").parse().unwrap())
    }

    pub fn quota(&self) -> Option<u64> {
        read_quota(&self.cgroup("cpu"))
    }

    pub fn pod_quota(&self) -> Option<u64> {
        self.pod.quota()
    }

    /// As kubelet does.
    pub fn set_pod_quota(&self, micros: u64) {
        self.pod.set_quota(micros);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Where a `SLEEPER` could run when it began, once its log has the line.
    pub fn try_first_cpus(&self) -> Option<Cpus> {
        let log = self.log();
        Some(cpus(log.split_once("Cpus_allowed_list:")?.1.split_once('\n')?.0))
    }

    pub fn first_cpus(&self) -> Cpus {
        until(true, || self.try_first_cpus().is_some());
        self.try_first_cpus().unwrap()
    }
}

/// Removes only the pods that it made.
impl Drop for Node {
    fn drop(&mut self) {
        for id in self.pods.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner()) {
            let _ = self.cri.on("StopPodSandbox", id);
            let _ = self.cri.on("RemovePodSandbox", id);
        }
    }
}
