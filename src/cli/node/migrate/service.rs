//! kubelet as a systemd service.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::util::text;

pub struct Service {
    pub unit: String,
}

/// What systemd says of the unit.
#[derive(Default)]
pub struct Unit {
    pub is_loaded: bool,
    /// `None` while it does not run.
    pub pid: Option<u32>,
    /// The unit file and its drop-ins. systemd has to be told when they change.
    pub unit_files: Vec<PathBuf>,
    pub environment_files: Vec<PathBuf>,
}

impl Service {
    pub fn describe(&self) -> Result<Unit> {
        let properties = "--property=LoadState,MainPID,FragmentPath,DropInPaths,EnvironmentFiles";
        let mut unit = Unit::default();
        for line in systemctl(&["show", properties, "--", &self.unit])?.lines() {
            match line.split_once('=').unwrap_or_default() {
                ("LoadState", state) => unit.is_loaded = state == "loaded",
                ("MainPID", pid) => unit.pid = pid.parse().ok().filter(|pid| *pid != 0),
                ("FragmentPath", path) if !path.is_empty() => unit.unit_files.insert(0, path.into()),
                ("DropInPaths", paths) => unit.unit_files.extend(paths.split_whitespace().map(PathBuf::from)),
                ("EnvironmentFiles", entry) if !entry.is_empty() => {
                    let path = entry.rsplit_once(" (ignore_errors=").map_or(entry, |(path, _)| path);
                    unit.environment_files.push(path.into());
                }
                _ => {}
            }
        }
        Ok(unit)
    }

    pub fn stop(&self) -> Result<()> {
        systemctl(&["stop", "--", &self.unit]).map(drop)
    }

    /// It does not wait for kubelet. `reload` is needed after a unit file has changed.
    pub fn start(&self, reload: bool) -> Result<()> {
        if reload {
            systemctl(&["daemon-reload"])?;
        }
        // After a crash loop systemd may refuse to start the unit. If that is not so, this has nothing to reset.
        let _ = systemctl(&["reset-failed", "--", &self.unit]);
        systemctl(&["start", "--no-block", "--", &self.unit]).map(drop)
    }
}

fn systemctl(arguments: &[&str]) -> Result<String> {
    let failure = |why: &str| anyhow!("systemctl {}: {}", arguments[0], text::bounded(why.trim(), 500));
    // In a process group of its own, so that Ctrl-C does not end it half-way.
    let output = Command::new("systemctl").args(arguments).stdin(Stdio::null()).process_group(0).output();
    let output = output.map_err(|error| failure(&error.to_string()))?;
    if !output.status.success() {
        return Err(failure(&format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr))));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Asks kubelet's `/healthz`, as kubeadm does.
pub fn is_healthy(address: SocketAddr) -> bool {
    let timeout = Duration::from_secs(5);
    let status_line = || {
        let mut stream = TcpStream::connect_timeout(&address, timeout)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
        let mut start = [0; 12];
        stream.read_exact(&mut start).map(|()| start)
    };
    status_line().is_ok_and(|start| start.ends_with(b" 200"))
}
