//! `corepin config`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::chart_values;
use crate::edge::sysfs::Sysfs;
use crate::edge::{config, kubelet};
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Policy;
use crate::paths::SysfsRoot;
use crate::util::yaml::Problem;
use crate::util::{files, text};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Validate a configuration, and check its reservation against a machine
    #[command(
        after_help = "Examples:\n  corepin config check config.yaml\n  corepin config check --any-machine config.yaml\n  \
                      corepin config check --any-machine --values values.yaml"
    )]
    Check {
        /// A YAML or JSON file, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        sys: SysfsRoot,
        /// Skip the check against a machine, for a file that is meant for other nodes
        #[arg(long)]
        any_machine: bool,
        /// The file has the Helm chart's values: check its config, and that of each node group
        #[arg(long)]
        values: bool,
        /// The node group that the machine is in [default: none]
        #[arg(long, value_name = "NAME", requires = "values")]
        group: Option<String>,
    },
    /// Print the configuration's JSON Schema, for editors
    Schema,
    /// Translate kubelet's settings; what cannot be carried over is named on stderr
    #[command(after_help = "Examples:
  corepin config from-kubelet /var/lib/kubelet/config.yaml > config.yaml
  corepin config from-kubelet config.yaml kubelet.conf.d/ kubeadm-flags.env
  corepin config from-kubelet /etc/rancher/k3s/config.yaml

Several inputs are merged as kubelet merges them: files, then drop-ins, then flags.")]
    FromKubelet {
        /// kubelet's or a distribution's configuration, a drop-in folder, a file of flags, or - for standard input
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Which one to take from a file that has several, such as k0s's worker profiles
        #[arg(long, value_name = "NAME")]
        profile: Option<String>,
    },
}

/// Reads a file, a pipe, or standard input for `-`.
pub fn read_text(file: &Path, limit: usize) -> Result<String> {
    let bytes = match file.as_os_str() == "-" {
        true => files::read_limited(std::io::stdin(), limit),
        false => std::fs::File::open(file).and_then(|file| files::read_limited(file, limit)),
    };
    let text = bytes.and_then(|bytes| files::decode(&bytes).map(str::to_owned));
    text.map_err(|error| Problem::new(format!("cannot be read: {error}")).in_file(file))
}

pub fn load(file: &Path, online: Option<&CpuSet>) -> Result<Policy> {
    let policy = config::parse(&read_text(file, config::MAX_CONFIG_BYTES)?, online);
    Ok(policy.map_err(|problem| problem.in_file(file))?.unwrap_or_else(|| {
        super::note("note: the configuration is empty, which a reload rejects; for the defaults, write version: 1");
        Policy::default()
    }))
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Check { file, sys, any_machine, values, group } => {
            let topology = (!any_machine).then(|| Sysfs::new(&sys.sysfs).topology()).transpose()?;
            let online = topology.as_ref().map(|topology| &topology.online);
            let policy =
                if values { chart_values::load(&file, group.as_deref(), online)? } else { load(&file, online)? };
            let verdict = match (values, group) {
                (false, _) => "the configuration is valid, and means".to_owned(),
                (true, None) => "every configuration is valid, and that of the nodes in no group means".to_owned(),
                (true, Some(group)) => {
                    format!("every configuration is valid, and that of the group {} means", text::name(&group))
                }
            };
            super::print(&format!("# ok: {verdict}\n{}", serde_saphyr::to_string(&policy)?))
        }
        Command::Schema => {
            // Without references, so that it can be embedded in the chart's schema.
            let settings =
                schemars::generate::SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
            let schema = settings.into_generator().into_root_schema_for::<Policy>();
            super::print(&(serde_json::to_string_pretty(&schema)? + "\n"))
        }
        Command::FromKubelet { files, profile } => from_kubelet(&files, profile),
    }
}

fn from_kubelet(files: &[PathBuf], profile: Option<String>) -> Result<()> {
    let mut settings = kubelet::Settings::for_profile(profile);
    for file in files {
        let added = if file.is_dir() {
            settings.add_drop_ins(file)
        } else {
            settings.add_file(file, &read_text(file, kubelet::MAX_FILE_BYTES)?)
        };
        added.map_err(anyhow::Error::msg)?;
    }
    settings.require_any().map_err(anyhow::Error::msg)?;
    let translation = kubelet::translate(&settings.merged()).map_err(|why| {
        let names: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
        anyhow!("{}: {why}", text::bounded(&names.join(" + "), 1024))
    })?;
    for note in settings.notes().iter().chain(&translation.notes) {
        super::note(&format!("note: {note}"));
    }
    super::print(&serde_saphyr::to_string(&translation.config)?)
}
