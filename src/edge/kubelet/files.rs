//! The files of the kubelet on this node, read again when they change.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::checkpoints::{self, CPU_MANAGER};
use super::{MAX_FILE_BYTES, Settings, drop_ins, interpret};
use crate::engine::{KubeletConfig, Reading};
use crate::util::files;
use crate::util::yaml::Problem;

/// kubelet makes these anew at each start. The last is in `/var/lib/kubelet` whatever its root directory is.
const MADE_AT_START: [&str; 3] = [CPU_MANAGER, "pod-resources/kubelet.sock", "device-plugins/kubelet.sock"];

/// Changes when the file or its permissions do. `None` for a missing file.
type Stamp = Option<[i64; 5]>;

pub struct KubeletFiles {
    root: PathBuf,
    config: Option<PathBuf>,
    drop_in_dir: Option<PathBuf>,
    flag_files: Vec<PathBuf>,
    start_stamps: [Stamp; 3],
    settings_stamps: Vec<(PathBuf, Stamp)>,
    /// One of these that is empty is taken to be half written.
    had_content: BTreeSet<PathBuf>,
}

impl KubeletFiles {
    /// The files that are named must exist. kubeadm's files in `root` are read if they do.
    pub fn new(root: &Path, config: Option<PathBuf>, drop_in_dir: Option<PathBuf>, flag_files: Vec<PathBuf>) -> Self {
        Self {
            root: root.to_owned(),
            config,
            drop_in_dir,
            flag_files,
            start_stamps: start_stamps(root),
            settings_stamps: Vec::new(),
            had_content: BTreeSet::new(),
        }
    }

    /// Whether kubelet may have restarted since the last call.
    pub fn saw_restart(&mut self) -> bool {
        let stamps = start_stamps(&self.root);
        std::mem::replace(&mut self.start_stamps, stamps) != stamps
    }

    /// Whether the policy in kubelet's state file is `static`. `None` while that is missing or half written.
    pub fn runs_static(&self) -> Option<bool> {
        checkpoints::is_static(&self.root.join(CPU_MANAGER))
    }

    /// `None` if no file has changed since the last call.
    pub fn read_if_changed(&mut self) -> Option<Reading<KubeletConfig>> {
        let mut paths = vec![self.config_file(), self.kubeadm_flags()];
        paths.extend(self.flag_files.iter().cloned());
        if let Some(dir) = &self.drop_in_dir {
            paths.push(dir.clone());
            paths.extend(drop_ins::list(dir).unwrap_or_default().drop_ins);
        }
        let stamps: Vec<_> = paths.into_iter().map(|path| (path.clone(), stamp(&path))).collect();
        if stamps == self.settings_stamps {
            return None;
        }
        self.settings_stamps = stamps;
        Some(match self.check_none_was_emptied().and_then(|()| self.read()) {
            Ok(Some(config)) => Reading::Known(config),
            Ok(None) => Reading::Absent,
            Err(why) => Reading::Failed(why.to_string()),
        })
    }

    fn config_file(&self) -> PathBuf {
        self.config.clone().unwrap_or_else(|| self.root.join("config.yaml"))
    }

    fn kubeadm_flags(&self) -> PathBuf {
        self.root.join("kubeadm-flags.env")
    }

    /// An empty drop-in or flag file is valid, but it is also what a program leaves for a moment as it rewrites one.
    fn check_none_was_emptied(&mut self) -> Result<()> {
        for (path, _) in &self.settings_stamps {
            let Some(metadata) = fs::metadata(path).ok().filter(fs::Metadata::is_file) else { continue };
            if metadata.len() > 0 {
                self.had_content.insert(path.clone());
            } else if self.had_content.contains(path) {
                return Err(Problem::new("it has become empty; if that is meant, put a # comment in it").in_file(path));
            }
        }
        Ok(())
    }

    /// `None` if the files are too few to tell what kubelet reserves.
    fn read(&self) -> Result<Option<KubeletConfig>> {
        let mut settings = Settings::default();
        let kubeadm_flags = Some(self.kubeadm_flags()).filter(|path| path.exists());
        for path in kubeadm_flags.iter().chain(&self.flag_files) {
            // Also takes the `config.yaml` of k3s and RKE2, which holds flags.
            settings.add_file(path, &read_text(path)?)?;
        }
        let config_file = self.config_file();
        if self.config.is_some() || config_file.exists() {
            settings.add_file(&config_file, &read_text(&config_file)?)?;
            settings.require_in(&config_file)?;
        }
        if let Some(dir) = &self.drop_in_dir {
            settings.add_drop_ins(dir)?;
        }
        let blamed = self.drop_in_dir.as_ref().filter(|_| !config_file.exists()).unwrap_or(&config_file);
        let config = interpret(&settings.merged()).map_err(|why| Problem::new(why).in_file(blamed))?;
        // Flags that are silent on CPUs prove nothing, unless they are all there is, as on MicroK8s.
        let has_only_flags = !self.flag_files.is_empty() && settings.require_any().is_ok();
        let is_complete = settings.has_configuration() || has_only_flags;
        Ok((is_complete || config != KubeletConfig::default()).then_some(config))
    }
}

fn stamp(path: &Path) -> Stamp {
    fs::metadata(path).ok().map(|m| [m.ino() as i64, m.size() as i64, m.mtime(), m.mtime_nsec(), m.mode().into()])
}

fn start_stamps(root: &Path) -> [Stamp; 3] {
    MADE_AT_START.map(|name| stamp(&root.join(name)))
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    files::read_text(path, MAX_FILE_BYTES)
        .map_err(|error| Problem::new(format!("cannot be read: {error}")).in_file(path))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::ledger::Reservation;
    use crate::engine::model::set;

    fn with_files<T>(files: &[(&str, &str)], look: impl FnOnce(KubeletFiles) -> T) -> T {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        look(KubeletFiles::new(dir.path(), None, None, Vec::new()))
    }

    fn read(files: &[(&str, &str)]) -> Result<KubeletConfig> {
        with_files(files, |files| files.read()).map(Option::unwrap)
    }

    #[test]
    fn amounts_add_up_and_round_up() {
        let config = read(&[("config.yaml", "kubeReserved: {cpu: 700m}\nsystemReserved: {cpu: 1, memory: 1Gi}\n")]);
        let reserved = config.unwrap().reserved;
        assert_eq!((reserved.millis, reserved.reservation()), (1700, Some(Reservation::Count(2))));
    }

    #[test]
    fn a_list_wins_over_amounts_and_a_flag_over_the_file() {
        let reservation = |files: &[_]| read(files).unwrap().reserved.reservation();
        let config = ("config.yaml", "reservedSystemCPUs: 3\nkubeReserved: {cpu: 2}\n");
        assert_eq!(reservation(&[config]), Some(Reservation::Cpus(set("3"))));
        let flags = ("kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=\"--reserved-cpus=0,4 --v=2\"\n");
        assert_eq!(reservation(&[config, flags]), Some(Reservation::Cpus(set("0,4"))));
        let flags = ("kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=\"--kube-reserved memory=1Gi,cpu=3\"\n");
        assert_eq!(reservation(&[flags]), Some(Reservation::Count(3)));
    }

    #[test]
    fn flags_follow_kubelets_rules() {
        let config = ("config.yaml", "cpuManagerPolicy: none\nkubeReserved: {cpu: 1}\nkubeReserved: {cpu: 2}\n");
        let with = |flags: &str| read(&[config, ("kubeadm-flags.env", &format!("KUBELET_KUBEADM_ARGS=\"{flags}\"\n"))]);
        let millis = |flags| with(flags).unwrap().reserved.millis;
        assert_eq!(millis(""), 2000);
        assert_eq!(millis("--kube-reserved=memory=1Gi"), 0);
        assert_eq!(millis("--kube-reserved=cpu=3 --kube-reserved=memory=1Gi"), 3000);
        assert_eq!(millis("--reserved-cpus= --v=2"), 2000);
        assert!(with("--cpu-manager-policy=static").unwrap().is_static);
        assert!(with("--kube-reserved=3").unwrap_err().to_string().contains("kubeadm-flags.env: --kube-reserved"));
    }

    #[test]
    fn a_configuration_that_is_being_written_says_nothing_about_the_policy() {
        assert!(read(&[("config.yaml", "")]).is_err());
    }

    #[test]
    fn kubeadms_flags_without_its_configuration_do_not_show_that_nothing_is_reserved() {
        let flags = ("kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=\"--v=2\"\n");
        assert_eq!(with_files(&[flags], |files| files.read()).unwrap(), None);
    }

    #[test]
    fn the_policy_comes_from_the_state_file() {
        let runs_static = |text| with_files(&[(CPU_MANAGER, text)], |files| files.runs_static());
        assert_eq!(runs_static(r#"{"policyName":"static"}"#), Some(true));
        assert_eq!(runs_static(r#"{"policyName":"none"}"#), Some(false));
        assert_eq!(runs_static(r#"{"policyN"#), None);
    }

    #[test]
    fn a_broken_configuration_is_reported() {
        let why = read(&[("config.yaml", "kubeReserved: {cpu: lots}\n")]).unwrap_err();
        assert!(why.to_string().ends_with("config.yaml: kubeReserved.cpu is not a quantity such as 500m"));
    }
}
