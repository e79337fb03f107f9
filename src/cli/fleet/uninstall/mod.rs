//! `kubectl corepin uninstall`.
//!
//! It turns corepin's DaemonSets into ones that run `corepin uninstall`. So each node cleans itself, with the mounts
//! that its corepin had, and a node that is down does so when it is back. Then the objects and the release go.

mod daemonset;
mod nodes;
mod objects;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use daemonset::DaemonSet;
use nodes::Progress;

use super::kubectl::{Kubectl, scope};
use crate::cli::{note, print};
use crate::util::text;

const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The Helm release; needed only if there are several
    release: Option<String>,
    /// How long to wait for the nodes
    #[arg(long, default_value = "300", value_name = "SECONDS")]
    timeout: u32,
    /// Remove the release even if some nodes could not be cleaned
    #[arg(long)]
    force: bool,
    /// Say what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first, as it does on a terminal
    #[arg(short, long)]
    yes: bool,
}

struct Release {
    namespace: String,
    name: String,
    daemonsets: Vec<DaemonSet>,
    /// No other release needs what they share.
    is_last: bool,
}

/// Returns false if a node could not be cleaned.
pub fn run(kubectl: &Kubectl, args: &Args) -> Result<bool> {
    let release = Release::find(kubectl, args.release.as_deref())?;
    if release.is_helms() {
        // Before anything is changed.
        let mut helm = kubectl.helm();
        let status = helm.args(["status", &release.name, &scope(Some(&release.namespace))]).output();
        let status = status.context("cannot run helm, which installed corepin; put it on your PATH")?;
        ensure!(status.status.success(), "helm status failed: {}", String::from_utf8_lossy(&status.stderr).trim());
    }
    let mut progress = Progress::before(kubectl, &release)?;
    let (nodes, cluster) = (text::count(progress.nodes().count(), "node"), kubectl.cluster()?);
    print(&format!("This unpins every container on {nodes} of {cluster}, and removes the release {release}.\n"))?;
    if args.dry_run {
        return print("Nothing was changed, because of --dry-run.\n").map(|()| true);
    }
    if !args.yes && io::stdin().is_terminal() {
        confirm()?;
    }
    note(&format!("Cleaning the nodes of the release {release}."));
    for daemonset in &release.daemonsets {
        daemonset.start_cleaning(kubectl)?;
    }
    let deadline = Instant::now() + Duration::from_secs(args.timeout.into());
    while !release.has_rolled_out(kubectl)? && Instant::now() < deadline {
        std::thread::sleep(POLL_INTERVAL);
    }
    progress.update(kubectl, &release)?;

    let not_cleaned = progress.not_cleaned();
    print(&format!("Cleaned {}.\n", text::count(progress.nodes().count() - not_cleaned.len(), "node")))?;
    for (node, why) in &not_cleaned {
        print(&format!("NOT cleaned: {node}: {why}\n"))?;
    }
    if !not_cleaned.is_empty() && !args.force {
        print(
            "The release stays installed and pins nothing. A node that comes back cleans itself; then run this again.\n\
             With --force it is removed anyway, and `corepin uninstall` on such a node cleans that one.\n",
        )?;
        return Ok(false);
    }
    objects::remove(kubectl, &release, &progress.nodes().collect())?;
    release.remove(kubectl)?;
    print(&format!("Removed the release {release}.\n"))?;
    Ok(not_cleaned.is_empty())
}

fn confirm() -> Result<()> {
    note("Go on? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
    Ok(())
}

impl Release {
    fn find(kubectl: &Kubectl, name: Option<&str>) -> Result<Self> {
        let all = DaemonSet::list(kubectl)?;
        let is_meant = |daemonset: &DaemonSet| {
            name.is_none_or(|name| name == daemonset.release())
                && kubectl.namespace.as_ref().is_none_or(|namespace| namespace == daemonset.namespace())
        };
        let mut present: Vec<String> = all.iter().map(|it| format!("{} -n {}", it.release(), it.namespace())).collect();
        present.sort();
        present.dedup();
        let present = present.join(", ");
        let (daemonsets, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_meant);
        let Some(first) = daemonsets.first() else {
            ensure!(!others.is_empty(), "no DaemonSet has the label app.kubernetes.io/name=corepin; is it installed?");
            bail!("there is no such release of corepin; there is: {present}");
        };
        let (namespace, name) = (first.namespace().to_owned(), first.release().to_owned());
        if daemonsets.iter().any(|other| other.namespace() != namespace || other.release() != name) {
            bail!("corepin is installed several times; name one release: {present}");
        }
        Ok(Self { namespace, name, daemonsets, is_last: others.is_empty() })
    }

    fn is_helms(&self) -> bool {
        self.daemonsets.iter().any(DaemonSet::is_helms)
    }

    fn has_rolled_out(&self, kubectl: &Kubectl) -> Result<bool> {
        let is_ours = |it: &&DaemonSet| it.namespace() == self.namespace && it.release() == self.name;
        Ok(DaemonSet::list(kubectl)?.iter().filter(is_ours).all(DaemonSet::has_cleaned))
    }

    fn remove(&self, kubectl: &Kubectl) -> Result<()> {
        let in_namespace = scope(Some(&self.namespace));
        if self.is_helms() {
            let output = kubectl.helm().args(["uninstall", &self.name, &in_namespace]).output()?;
            ensure!(
                output.status.success(),
                "helm uninstall failed: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
        } else {
            objects::remove_manifest(kubectl, self)?;
        }
        if self.is_last {
            kubectl.text(&["delete", "customresourcedefinition", objects::CPUMAP_CRD, "--ignore-not-found"])?;
        } else if !objects::has_crd(kubectl, objects::CPUMAP_CRD)? {
            note("The CpuMap's CRD went with this release. Run helm upgrade on another one to install it again.");
        }
        Ok(())
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {}", self.name, self.namespace)
    }
}
