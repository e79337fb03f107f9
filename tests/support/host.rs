//! The real binary on a made-up machine with a stand-in runtime, so that a test reads as a scenario.

use std::fs;

use nix::sys::signal::Signal;

use super::corepin::Corepin;
use super::machine::{Machine, put};
use super::stand_in::{CONTAINERD, Flavour, Instance, StandIn, cpu_of};
use super::{Ask, Cpus, cpus, guaranteed, list, until};

pub struct Host {
    pub corepin: Corepin,
    pub runtime: StandIn,
    online: Cpus,
}

impl Host {
    pub fn new(machine: Machine, config: &str) -> Self {
        Self::on(CONTAINERD, machine, config)
    }

    pub fn on(flavour: Flavour, machine: Machine, config: &str) -> Self {
        let mut host = Self::before_corepin(flavour, machine, config);
        host.start_corepin();
        host
    }

    pub fn before_corepin(flavour: Flavour, machine: Machine, config: &str) -> Self {
        let mut corepin = Corepin::new();
        machine.write(&corepin.path("sys"));
        corepin.configure(config);
        let runtime = StandIn::new(flavour, corepin.path("nri.sock"), corepin.path("cgroup"));
        Self { corepin, runtime, online: machine.all() }
    }

    pub fn start_corepin(&mut self) {
        self.corepin.start();
        self.reconnect();
    }

    pub fn reconnect(&mut self) {
        self.runtime.wire = None;
        self.runtime.register();
        self.runtime.synchronize();
    }

    pub fn stop_corepin(&mut self) {
        assert!(self.corepin.stop(Signal::SIGTERM).success());
        self.runtime.wire = None;
    }

    pub fn restart_corepin(&mut self) {
        self.stop_corepin();
        self.start_corepin();
    }

    pub fn crash_and_lose_state(&mut self) {
        self.corepin.stop(Signal::SIGKILL);
        self.runtime.wire = None;
        fs::remove_dir_all(self.corepin.path("state")).unwrap();
    }

    /// Makes the containers look as if an earlier release had created them.
    pub fn remove_corepins_annotations(&mut self) {
        for instance in self.runtime.instances.values_mut() {
            instance.container.annotations.retain(|key, _| !key.contains("corepin"));
        }
    }

    /// kubelet gives the pod's cgroup the weight of its present request.
    pub fn set_pod_weight(&self, name: &str, millis: u64) {
        self.tamper(name, "../cpu.weight", &(1 + (millis * 1024 / 1000 - 2) * 9999 / 262_142).to_string());
    }

    /// Saves a configuration and waits until it is in force.
    pub fn reload(&mut self, config: &str) {
        self.corepin.configure(config);
        until(true, || self.saved_state()["lastGoodConfig"] == config);
    }

    pub fn saved_state(&self) -> serde_json::Value {
        serde_json::from_slice(&fs::read(self.corepin.path("state/state.json")).unwrap_or_default()).unwrap_or_default()
    }

    pub fn set_online(&mut self, online: &str) {
        self.online = cpus(online);
        put(self.corepin.path("sys/devices/system/cpu/online"), online);
    }

    pub fn set_kubelet_policy(&self, policy: &str) {
        put(self.corepin.path("kubelet/cpu_manager_state"), format!(r#"{{"policyName":"{policy}","checksum":1}}"#));
    }

    /// Creates and starts a container, and returns the CPUs that it runs on.
    #[track_caller]
    pub fn start(&mut self, name: &str, ask: Ask) -> String {
        self.try_start(name, ask).unwrap()
    }

    pub fn try_start(&mut self, name: &str, ask: Ask) -> Result<String, String> {
        let instance = self.runtime.prepare(name, &ask);
        self.launch(name, instance)
    }

    pub fn launch(&mut self, name: &str, instance: Instance) -> Result<String, String> {
        self.runtime.create(name, instance)?;
        self.runtime.make_cgroup(name);
        self.runtime.start_hook(name);
        self.runtime.run(name);
        Ok(self.cpus(name))
    }

    pub fn stop(&mut self, name: &str) -> Instance {
        let instance = self.runtime.exit(name);
        self.runtime.report_stop(&instance);
        instance
    }

    pub fn delete(&mut self, name: &str) {
        let stopped = self.stop(name);
        self.runtime.pods.remove(&stopped.pod.id);
        let request = stopped.request();
        self.runtime.notify(2, "StopPodSandbox", super::nri::Lifecycle { container: None, ..request.clone() });
        self.runtime.notify(11, "RemoveContainer", request);
    }

    pub fn resize(&mut self, name: &str, millis: i64) -> Result<String, String> {
        self.runtime.begin_resize(name, cpu_of(&guaranteed(millis)))?;
        self.runtime.confirm_resize(name);
        Ok(self.cpus(name))
    }

    pub fn file(&self, name: &str, file: &str) -> String {
        // corepin truncates and then writes, which a real cgroup file would not show.
        let read = || fs::read_to_string(self.runtime.instances[name].cgroup.join(file)).unwrap();
        let text = Some(read()).filter(|text| !text.is_empty()).unwrap_or_else(|| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            read()
        });
        text.trim().to_owned()
    }

    pub fn tamper(&self, name: &str, file: &str, value: &str) {
        put(self.runtime.instances[name].cgroup.join(file), value);
    }

    /// By its cgroup, not by corepin's word.
    pub fn cpus(&self, name: &str) -> String {
        Some(self.file(name, "cpuset.cpus")).filter(|cpus| !cpus.is_empty()).unwrap_or_else(|| list(&self.online))
    }

    pub fn quota(&self, name: &str) -> String {
        self.file(name, "cpu.max").replace(" 100000", "")
    }

    pub fn pod_quota(&self, name: &str) -> String {
        self.file(name, "../cpu.max").replace(" 100000", "")
    }

    pub fn updates(&self, name: &str) -> usize {
        self.runtime.instances[name].updates
    }

    pub fn exclusive(&self) -> String {
        self.corepin.status()["pools"]["exclusive"].as_str().unwrap().to_owned()
    }
}
