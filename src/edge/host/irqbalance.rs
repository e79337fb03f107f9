//! Bans a running irqbalance from exclusive CPUs, through its control socket. It would otherwise undo the steering.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};

use super::journal::{self, Journal, Journals};
use crate::engine::model::CpuSet;
use crate::util::files;

/// A new irqbalance moves nothing in its first 10 s, so it is found in time.
const SEARCH_INTERVAL: Duration = Duration::from_secs(3);
/// Up to version 1.9.4 it reads 500 bytes of a command.
const MAX_LIST_BYTES: usize = 480;
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Entries {
    banned: Option<Instance>,
}

/// A ban ends with the process that was told of it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instance {
    pid: u32,
    /// What it avoided by itself: its `IRQBALANCE_BANNED_CPULIST`, or isolcpus and nohz_full.
    own_ban: CpuSet,
}

pub struct Irqbalance {
    proc_root: PathBuf,
    journal: Journal<Entries>,
    running: Option<u32>,
    /// It outlasts the journal's entry, because irqbalance goes on showing a ban for a while after it is lifted.
    instance: Option<Instance>,
    /// The ban that `running` was last sent.
    sent: Option<CpuSet>,
    searched_at: Cell<Option<Instant>>,
}

impl Irqbalance {
    pub fn new(proc_root: &Path, journals: &mut Journals) -> Self {
        let journal: Journal<Entries> = journals.open(journal::IRQBALANCE);
        let instance = journal.entries().banned.clone();
        let running = instance.as_ref().map(|instance| instance.pid);
        Self { proc_root: proc_root.to_owned(), journal, running, instance, sent: None, searched_at: Cell::new(None) }
    }

    /// Has irqbalance, if one runs, keep off `avoid` as well as off the CPUs that it avoids by itself.
    pub fn ban(&mut self, avoid: &CpuSet) -> Result<()> {
        if self.has_exited() {
            self.running = None;
            self.instance = None;
            self.sent = None;
            self.journal.save(Entries::default())?;
        }
        if avoid.is_empty() {
            return self.lift();
        }
        let is_new = self.is_search_due();
        if is_new {
            self.running = self.search();
        }
        let Some(pid) = self.running else { return Ok(()) };
        let instance = match &self.instance {
            Some(instance) => instance.clone(),
            None => match current_ban(&self.proc_root, pid) {
                Ok(own_ban) => self.instance.insert(Instance { pid, own_ban }).clone(),
                // It may only just have started, and makes its socket last.
                Err(error) if is_new && error.kind() == io::ErrorKind::NotFound => return Ok(()),
                Err(error) => return Err(trouble(pid, &error)),
            },
        };
        // The command replaces irqbalance's own ban.
        let ban = &instance.own_ban | avoid;
        self.journal.save(Entries { banned: Some(instance) })?;
        if self.sent.as_ref() != Some(&ban) {
            self.sent = None;
            ask(&self.proc_root, pid, &ban_command(&ban)).map_err(|error| trouble(pid, &error))?;
            self.sent = Some(ban);
        }
        Ok(())
    }

    fn lift(&mut self) -> Result<()> {
        self.sent = None;
        if let Some(Instance { pid, .. }) = self.journal.entries().banned {
            ask(&self.proc_root, pid, "settings cpus NULL ").map_err(|error| trouble(pid, &error))?;
        }
        self.journal.save(Entries::default())
    }

    /// Whether `ban` should be called again although the CPUs are the same.
    pub fn needs_attention(&self) -> bool {
        let is_untold = self.running.is_some() && self.sent.is_none();
        is_untold || self.has_exited() || self.journal.is_lost() || (self.is_search_due() && self.search().is_some())
    }

    /// It reads the name of every process, so one that finds nothing is not repeated at once.
    fn search(&self) -> Option<u32> {
        let found = find(&self.proc_root);
        self.searched_at.set(found.is_none().then(Instant::now));
        found
    }

    fn has_exited(&self) -> bool {
        self.running.is_some_and(|pid| !is_irqbalance(&self.proc_root, pid))
    }

    fn is_search_due(&self) -> bool {
        self.running.is_none() && self.searched_at.get().is_none_or(|then| then.elapsed() >= SEARCH_INTERVAL)
    }
}

/// A list that is too long is shortened by banning the highest CPUs between its entries too.
fn ban_command(ban: &CpuSet) -> String {
    let mut list = ban.to_string();
    if list.len() > MAX_LIST_BYTES {
        let last = list.rsplit([',', '-']).next().unwrap_or_default();
        let kept = &list[..list[..MAX_LIST_BYTES - last.len()].rfind([',', '-']).unwrap_or(0)];
        let (earlier, entry) = kept.rsplit_once(',').unwrap_or_default();
        list = format!("{earlier},{}-{last}", entry.split('-').next().unwrap_or_default());
    }
    // Versions 1.7 and 1.8 read past the end of the list unless a space follows it.
    format!("settings cpus {list} ")
}

/// The process id of the host's irqbalance.
pub fn find(proc_root: &Path) -> Option<u32> {
    let entries = std::fs::read_dir(proc_root).ok()?.flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(|pid| is_irqbalance(proc_root, *pid))
}

/// Any process can take that name, so it must also be root's and outside of containers.
fn is_irqbalance(proc_root: &Path, pid: u32) -> bool {
    let read = |file| files::read_value(&proc_root.join(format!("{pid}/{file}"))).unwrap_or_default();
    if read("comm") != "irqbalance" {
        return false;
    }
    let status = read("status");
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().split_whitespace();
    field("Uid:").next() == Some("0") && field("NSpid:").count() <= 1 && field("State:").next() != Some("Z")
}

/// The CPUs that irqbalance avoided at its last pass.
pub fn current_ban(proc_root: &Path, pid: u32) -> io::Result<CpuSet> {
    let setup = ask(proc_root, pid, "setup")?;
    let mask = setup.rsplit_once("BANNED ").and_then(|(_, mask)| CpuSet::from_mask(mask).ok());
    mask.ok_or_else(|| io::Error::other("it does not say which CPUs it avoids"))
}

fn trouble(pid: u32, error: &io::Error) -> anyhow::Error {
    let (message, remedy) = failure(pid, error);
    anyhow!("{message}; {remedy}")
}

/// What is wrong, and the remedy.
pub fn failure(pid: u32, error: &io::Error) -> (String, String) {
    let remedy = match error.kind() {
        io::ErrorKind::NotFound => "use a build with the control socket, and let it make /run/irqbalance",
        io::ErrorKind::PermissionDenied => "have it drop its capabilities (CapabilityBoundingSet= in its unit)",
        _ => "restart it",
    };
    let message = format!("irqbalance (process {pid}) cannot be told which CPUs to avoid, and may undo the steering");
    (format!("{message}: {error}"), format!("{remedy}, or stop it"))
}

/// It takes one command for each connection, and closes that when it is done.
fn ask(proc_root: &Path, pid: u32, command: &str) -> io::Result<String> {
    let socket = format!("/run/irqbalance/irqbalance{pid}.sock");
    // Through the process's own root, a pod needs no mount. A mounted /run/irqbalance would go dead at a restart,
    // since systemd makes that directory anew.
    let mut stream = match connect(&proc_root.join(format!("{pid}/root{socket}"))) {
        // That way is closed if irqbalance keeps capabilities. Outside a pod there is the plain one.
        Err(denied) if denied.kind() == io::ErrorKind::PermissionDenied => {
            connect(Path::new(&socket)).map_err(|_| denied)?
        }
        stream => stream?,
    };
    stream.write_all(command.as_bytes())?;
    Ok(String::from_utf8_lossy(&files::read_limited(stream, 1 << 20)?).into_owned())
}

/// The time limit is set first: connecting to a process that hangs would otherwise block for ever.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ban_fits_in_one_read_and_still_has_every_cpu() {
        assert_eq!(ban_command(&"2-3,7".parse().unwrap()), "settings cpus 2-3,7 ");
        for (count, width) in [(300, 1), (1024, 1), (1024, 2), (8192, 3)] {
            let ban: CpuSet = (2..count).filter(|cpu| cpu % (width + 1) < width).collect();
            let command = ban_command(&ban);
            let sent: CpuSet = command.strip_prefix("settings cpus ").unwrap().trim_end().parse().unwrap();
            assert!(command.len() < 500 && ban.is_subset(&sent) && !sent.contains(0), "{command}");
        }
    }
}
