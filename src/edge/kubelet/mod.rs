//! The edge that reads kubelet's files: its CPU manager policy and what it reserves.

mod drop_ins;
mod flag_files;
mod flags;
mod settings;
mod shapes;
mod translate;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
pub use settings::Settings;
pub use translate::translate;

use crate::engine::ledger::Reservation;
use crate::engine::model::CpuSet;
use crate::util::{files, quantity, yaml};

pub const MAX_FILE_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kubelet {
    /// By its state file, which is what it runs with. `None` while that is missing.
    pub runs_static: Option<bool>,
    /// By its configuration, which it may not have been restarted with. `None` without one.
    pub configured_static: Option<bool>,
    pub reservation: Option<Reservation>,
    /// What it keeps back from the node's allocatable CPUs.
    pub reserved_millis: u64,
    /// Why its configuration could not be understood.
    pub problem: Option<String>,
}

pub struct KubeletFiles {
    /// The state file, the configuration and kubeadm's flags.
    paths: [PathBuf; 3],
    stamps: Option<[Option<[i64; 4]>; 3]>,
}

impl KubeletFiles {
    pub fn new(dir: &Path, config: Option<&Path>) -> Self {
        let config = config.map_or_else(|| dir.join("config.yaml"), Path::to_owned);
        Self { paths: [dir.join("cpu_manager_state"), config, dir.join("kubeadm-flags.env")], stamps: None }
    }

    /// `None` if no file has changed since the last call.
    pub fn read_if_changed(&mut self) -> Option<Kubelet> {
        let stamp = |path: &PathBuf| {
            fs::metadata(path).ok().map(|m| [m.ino() as i64, m.size() as i64, m.mtime(), m.mtime_nsec()])
        };
        let stamps = Some(self.paths.each_ref().map(stamp));
        (std::mem::replace(&mut self.stamps, stamps) != stamps).then(|| self.read())
    }

    pub fn read(&self) -> Kubelet {
        let [state, config, flags] =
            self.paths.each_ref().map(|path| files::decode(&files::read(path, MAX_FILE_BYTES).ok()?).ok());
        let state = state.and_then(|text| serde_json::from_str::<Value>(&text).ok());
        let mut settings = Settings::default();
        let mut problem = flags.and_then(|text| settings.add_flag_file(&self.paths[2], &text).err());
        if let Some(text) = config {
            let added = settings.add_file(&self.paths[1], &text);
            problem = added.and_then(|()| settings.require_in(&self.paths[1])).err().or(problem);
        }
        let config = settings.merged();
        let configured = settings.has_configuration() || !config["cpuManagerPolicy"].is_null();
        let (reservation, reserved_millis) = reservation(&config).unwrap_or_else(|why| {
            problem = Some(yaml::Problem::new(why).in_file(&self.paths[1]));
            (None, 0)
        });
        Kubelet {
            runs_static: state.and_then(|state| Some(state["policyName"].as_str()? == "static")),
            configured_static: configured.then(|| config["cpuManagerPolicy"] == "static"),
            reservation,
            reserved_millis,
            problem,
        }
    }
}

fn reservation(config: &Value) -> Result<(Option<Reservation>, u64), String> {
    let listed: Option<CpuSet> = serde_json::from_value(config["reservedSystemCPUs"].clone())
        .map_err(|why| format!("reservedSystemCPUs: {why}"))?;
    if let Some(cpus) = listed.and_then(CpuSet::non_empty) {
        let millis = cpus.len() as u64 * 1000;
        return Ok((Some(Reservation::Cpus(cpus)), millis));
    }
    let mut millis = 0u64;
    for key in ["kubeReserved", "systemReserved"].into_iter().filter(|key| !config[key]["cpu"].is_null()) {
        let amount =
            quantity::millis(&config[key]["cpu"]).ok_or(format!("{key}.cpu is not a quantity such as 500m"))?;
        millis = millis.saturating_add(amount);
    }
    let count = usize::try_from(millis.div_ceil(1000)).unwrap_or(usize::MAX);
    Ok(((count > 0).then_some(Reservation::Count(count)), millis))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    fn read(files: &[(&str, &str)]) -> Kubelet {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        KubeletFiles::new(dir.path(), None).read()
    }

    #[test]
    fn amounts_add_up_and_round_up() {
        let kubelet = read(&[("config.yaml", "kubeReserved: {cpu: 700m}\nsystemReserved: {cpu: 1, memory: 1Gi}\n")]);
        assert_eq!((kubelet.reservation, kubelet.reserved_millis), (Some(Reservation::Count(2)), 1700));
    }

    #[test]
    fn a_list_wins_over_amounts_and_a_flag_over_the_file() {
        let config = ("config.yaml", "reservedSystemCPUs: 3\nkubeReserved: {cpu: 2}\n");
        assert_eq!(read(&[config]).reservation, Some(Reservation::Cpus(set("3"))));
        let flags = ("kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=\"--reserved-cpus=0,4 --v=2\"\n");
        assert_eq!(read(&[config, flags]).reservation, Some(Reservation::Cpus(set("0,4"))));
        let flags = ("kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=\"--kube-reserved memory=1Gi,cpu=3\"\n");
        assert_eq!(read(&[flags]).reservation, Some(Reservation::Count(3)));
    }

    #[test]
    fn flags_follow_kubelets_rules() {
        let config = ("config.yaml", "cpuManagerPolicy: none\nkubeReserved: {cpu: 1}\nkubeReserved: {cpu: 2}\n");
        let with = |flags: &str| read(&[config, ("kubeadm-flags.env", &format!("KUBELET_KUBEADM_ARGS=\"{flags}\"\n"))]);
        assert_eq!(with("").reserved_millis, 2000);
        assert_eq!(with("--kube-reserved=memory=1Gi").reserved_millis, 0);
        assert_eq!(with("--kube-reserved=cpu=3 --kube-reserved=memory=1Gi").reserved_millis, 3000);
        assert_eq!(with("--reserved-cpus= --v=2").reserved_millis, 2000);
        assert_eq!(with("--cpu-manager-policy=static").configured_static, Some(true));
        assert!(with("--kube-reserved=3").problem.unwrap().contains("kubeadm-flags.env: --kube-reserved"));
    }

    #[test]
    fn a_configuration_that_is_being_written_says_nothing_about_the_policy() {
        let kubelet = read(&[("config.yaml", "")]);
        assert_eq!(kubelet.configured_static, None);
        assert!(kubelet.problem.is_some());
    }

    #[test]
    fn the_policy_comes_from_the_state_file() {
        assert_eq!(read(&[("cpu_manager_state", r#"{"policyName":"static"}"#)]).runs_static, Some(true));
        assert_eq!(read(&[("cpu_manager_state", r#"{"policyName":"none"}"#)]).runs_static, Some(false));
        assert_eq!(read(&[("cpu_manager_state", r#"{"policyN"#)]), Kubelet::default());
    }

    #[test]
    fn a_broken_configuration_is_reported_and_reserves_nothing() {
        let kubelet = read(&[("config.yaml", "kubeReserved: {cpu: lots}\n")]);
        assert_eq!(kubelet.reservation, None);
        assert!(kubelet.problem.unwrap().ends_with("config.yaml: kubeReserved.cpu is not a quantity such as 500m"));
    }
}
