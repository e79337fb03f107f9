//! The real binary, with a directory of its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::machine::put;

pub fn binary() -> PathBuf {
    std::env::var_os("COREPIN_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_corepin").into()).into()
}

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn outcome(command: &mut Command) -> Outcome {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome {
        code: output.status.code().expect("corepin was killed"),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

pub struct Corepin {
    dir: tempfile::TempDir,
    pub environment: Vec<(String, String)>,
    /// Lines that begin each configuration.
    pub always_configured: &'static str,
    child: Option<Child>,
    http: Option<String>,
}

impl Corepin {
    /// Every path points into its directory until `set` says otherwise.
    pub fn new() -> Self {
        let mut corepin = Self {
            dir: tempfile::tempdir().unwrap(),
            environment: Vec::new(),
            always_configured: "",
            child: None,
            http: None,
        };
        let paths = [
            ("SOCKET", "nri.sock"),
            ("STATE_DIR", "state"),
            ("SYSFS", "sys"),
            ("CGROUP_ROOT", "cgroup"),
            ("KUBELET_DIR", "kubelet"),
            ("PROC_ROOT", "proc"),
            ("SYSTEMD_SOCKET", "systemd"),
        ];
        paths.iter().for_each(|(name, path)| corepin.set(name, &corepin.path(path).to_string_lossy()));
        corepin.set("HTTP_LISTEN", "off");
        corepin
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.environment.push((format!("COREPIN_{name}"), value.into()));
    }

    pub fn configure(&mut self, config: &str) {
        let config = if config.is_empty() { "version: 1" } else { config };
        put(self.path("etc/config.yaml"), [self.always_configured, config].concat());
        let path = self.path("etc/config.yaml").to_string_lossy().into_owned();
        self.environment.retain(|(name, _)| name != "COREPIN_CONFIG");
        self.set("CONFIG", &path);
    }

    pub fn serve_http(&mut self) {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        self.set("HTTP_LISTEN", &address);
        self.http = Some(address);
    }

    pub fn http_address(&self) -> &str {
        self.http.as_ref().unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command.args(arguments).env_clear().envs(self.environment.iter().cloned());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        outcome(&mut self.command(arguments))
    }

    pub fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        self.spawn(self.command(&["run"]).stderr(log));
    }

    pub fn spawn(&mut self, command: &mut Command) {
        assert!(self.child.is_none(), "corepin is already running");
        self.child = Some(command.spawn().unwrap());
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.take().unwrap().wait().unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// `Null` while it does not answer.
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run(&["status", "-o", "json"]).stdout).unwrap_or_default()
    }

    /// The messages of one kind in the history.
    pub fn told(&self, kind: &str) -> String {
        self.messages("history", kind)
    }

    pub fn trouble(&self, kind: &str) -> String {
        self.messages("troubles", kind)
    }

    fn messages(&self, key: &str, kind: &str) -> String {
        let status = self.status();
        let items = status[key].as_array().into_iter().flatten().filter(|item| item["kind"] == kind);
        items.map(|item| item["message"].as_str().unwrap()).collect::<Vec<_>>().join("\n")
    }

    /// The status code, or 0 if nothing listens, and the body.
    pub fn get(&self, path: &str) -> (u16, String) {
        let Ok(mut stream) = TcpStream::connect(self.http.as_ref().unwrap()) else { return (0, String::new()) };
        let mut response = String::new();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    pub fn metric(&self, series: &str) -> f64 {
        let (_, text) = self.get("/metrics");
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.trim_start_matches("{}").strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in:\n{text}")).parse().unwrap()
    }

    /// The names of its threads.
    pub fn threads(&self) -> Vec<String> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let names = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
        names.map(|name| name.trim().to_owned()).collect()
    }

    /// A line of `/proc/PID/status`.
    pub fn process_field(&self, name: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim().to_owned()
    }
}

impl Drop for Corepin {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("the end of corepin's log:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
