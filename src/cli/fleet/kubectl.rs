//! Reaches the cluster by running kubectl, so that contexts, proxies and logins work exactly as they do there.

use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::util::text;

#[derive(clap::Args)]
pub struct Kubectl {
    /// For explain, the pod's namespace; otherwise corepin's [default: the context's; all]
    #[arg(short, long, global = true, value_parser = super::parse_name)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The user to act as
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
}

/// kubectl's flag for one namespace, or for all.
pub fn scope(namespace: Option<&str>) -> String {
    namespace.map_or("--all-namespaces".into(), |namespace| format!("--namespace={namespace}"))
}

impl Kubectl {
    pub fn command(&self) -> Command {
        self.program("kubectl", "--context", "--as")
    }

    pub fn helm(&self) -> Command {
        self.program("helm", "--kube-context", "--kube-as-user")
    }

    fn program(&self, name: &str, context_flag: &str, user_flag: &str) -> Command {
        let mut command = Command::new(name);
        if let Some(context) = &self.context {
            command.arg(context_flag).arg(context);
        }
        if let Some(file) = &self.kubeconfig {
            command.arg("--kubeconfig").arg(file);
        }
        if let Some(user) = &self.user {
            command.arg(user_flag).arg(user);
        }
        command
    }

    /// The context and its server's address.
    pub fn cluster(&self) -> Result<String> {
        let fields = "--output=jsonpath={.contexts[0].name} ({.clusters[0].cluster.server})";
        Ok(text::bounded(&self.text(&["config", "view", "--minify", fields])?, 300))
    }

    /// kubectl's errors and a login's prompts go straight to the terminal.
    fn output(&self, arguments: &[&str]) -> Result<Output> {
        let mut command = self.command();
        command.args(arguments).stdin(Stdio::inherit()).stderr(Stdio::inherit());
        command.output().context("cannot run kubectl; put it on your PATH")
    }

    pub fn text(&self, arguments: &[&str]) -> Result<String> {
        let output = self.output(arguments)?;
        ensure!(output.status.success(), "kubectl {} failed", arguments.first().unwrap_or(&""));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// `Null` if kubectl prints nothing, as with `--ignore-not-found`.
    pub fn json(&self, arguments: &[&str]) -> Result<Value> {
        let text = self.text(arguments)?;
        if text.is_empty() { Ok(Value::Null) } else { serde_json::from_str(&text).context("kubectl printed no JSON") }
    }

    /// One row for each object that `kubectl get ARGUMENTS` lists, with the values at these JSONPaths.
    pub fn rows<const N: usize>(&self, arguments: &[&str], paths: [&str; N]) -> Result<Vec<[String; N]>> {
        let cells = paths.map(|path| format!("{{{path}}}")).join(r#"{"\t"}"#);
        let output = format!(r#"--output=jsonpath={{range .items[*]}}{cells}{{"\n"}}{{end}}"#);
        let text = self.text(&[&["get"], arguments, &[&output]].concat())?;
        let row = |line: &str| {
            let mut cells = line.split('\t');
            std::array::from_fn(|_| cells.next().unwrap_or_default().to_owned())
        };
        Ok(text.lines().map(row).collect())
    }

    /// The names of what `kubectl get ARGUMENTS` lists, for an answer that can do without them. It prints no error.
    pub fn names_if_allowed(&self, arguments: &[&str]) -> Option<Vec<String>> {
        let mut command = self.command();
        command.arg("get").args(arguments).arg("--output=jsonpath={.items[*].metadata.name}");
        let output = command.output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).split_whitespace().map(str::to_owned).collect())
    }

    /// Asks `kubectl auth can-i`.
    pub fn may(&self, action: &[&str]) -> Result<bool> {
        let answer = self.output(&[&["auth", "can-i"], action].concat())?.stdout;
        if !answer.starts_with(b"yes") && !answer.starts_with(b"no") {
            bail!("kubectl cannot ask the cluster");
        }
        Ok(answer.starts_with(b"yes"))
    }
}
