//! Finds the files that this node's kubelet gets its settings from, by its command line and its systemd unit.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::files::read_text;
use super::flag_files::{self, Group};
use super::flags::{self, Flag};
use super::{Settings, drop_ins};
use crate::util::yaml::Problem;
use crate::util::{files, text};

const HEALTHZ_PORT: u16 = 10248;

/// Where kubelet's files are. Its own flags override the first three.
pub struct Locations {
    pub root: PathBuf,
    pub config: Option<PathBuf>,
    pub drop_in_dir: Option<PathBuf>,
    /// Weakest first. Those that do not exist are passed over, as systemd does.
    pub flag_files: Vec<PathBuf>,
}

pub struct Installation {
    pub root: PathBuf,
    /// The configuration and its drop-ins, each with its text.
    pub config_files: Vec<(PathBuf, String)>,
    pub flag_files: Vec<(PathBuf, String)>,
    pub flags: Vec<Flag>,
    /// The KubeletConfiguration that all of these add up to.
    pub settings: Value,
}

impl Installation {
    /// `process` is kubelet's folder in `/proc`, if it runs.
    pub fn find(process: Option<&Path>, locations: Locations) -> Result<Self> {
        let mut flag_files = Vec::new();
        for path in locations.flag_files.into_iter().filter(|path| path.exists()) {
            if flag_files.iter().all(|(known, _)| *known != path) {
                let text = read_text(&path)?;
                flag_files.push((path, text));
            }
        }
        let flags = match process.and_then(command_line) {
            Some(words) => flags::from_words(&words).map_err(|why| anyhow!("kubelet's command line: {why}"))?,
            None => flags_in(&flag_files)?,
        };
        let path = |name| match last_value(&flags, name) {
            Some(path) if !path.starts_with('/') || path.contains('$') => Err(anyhow!(
                "kubelet's --{name} is \"{}\", which does not say where that is; write an absolute path there",
                text::name(path)
            )),
            path => Ok(path.map(PathBuf::from)),
        };
        let root = path("root-dir")?.unwrap_or(locations.root);
        let kubeadms = Some(root.join("config.yaml")).filter(|file| process.is_none() && file.exists());
        let config = path("config")?.or(locations.config).or(kubeadms);
        let drop_in_dir = path("config-dir")?.or(locations.drop_in_dir);

        let mut merged = Settings::default();
        let mut config_files = Vec::new();
        if let Some(path) = config {
            let text = read_text(&path)?;
            merged.add_file(&path, &text)?;
            config_files.push((path, text));
        }
        if let Some(dir) = &drop_in_dir {
            merged.add_drop_ins(dir)?;
            for path in drop_ins::list(dir).unwrap_or_default().drop_ins {
                let text = read_text(&path)?;
                config_files.push((path, text));
            }
        }
        let mut settings = merged.merged();
        flags::apply(&mut settings, &flags);
        Ok(Self { root, config_files, flag_files, flags, settings })
    }

    /// `None` if kubelet serves no `/healthz`.
    pub fn healthz(&self) -> Option<SocketAddr> {
        let port = last_value(&self.flags, "healthz-port").and_then(|port| port.parse().ok());
        let port = port.or_else(|| self.settings["healthzPort"].as_u64()?.try_into().ok()).unwrap_or(HEALTHZ_PORT);
        let address = last_value(&self.flags, "healthz-bind-address").or(self.settings["healthzBindAddress"].as_str());
        let address = address.and_then(|address| address.parse::<IpAddr>().ok()).filter(|ip| !ip.is_unspecified());
        (port != 0).then(|| SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port))
    }
}

fn last_value<'a>(flags: &'a [Flag], name: &str) -> Option<&'a str> {
    flags.iter().rfind(|flag| flag.name == name).map(|flag| flag.value.as_str()).filter(|value| !value.is_empty())
}

/// The arguments. `None` if the process has just exited.
fn command_line(process: &Path) -> Option<Vec<String>> {
    let line = files::read_value(&process.join("cmdline")).ok().filter(|line| !line.is_empty())?;
    Some(line.split('\0').skip(1).map(str::to_owned).collect())
}

/// For a kubelet that does not run. A variable that a later file sets again loses its flags.
fn flags_in(flag_files: &[(PathBuf, String)]) -> Result<Vec<Flag>> {
    let mut groups: Vec<Group> = Vec::new();
    for (path, text) in flag_files {
        for group in flag_files::parse(text).map_err(|why| Problem::new(why).in_file(path))? {
            groups.retain(|earlier| earlier.variable.is_none() || earlier.variable != group.variable);
            groups.push(group);
        }
    }
    Ok(groups.into_iter().flat_map(|group| group.flags).collect())
}
