//! `corepin config`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use crate::daemon::SysfsRoot;
use crate::edge::sysfs::Sysfs;
use crate::edge::{config, kubelet};
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Policy;
use crate::util::files;
use crate::util::yaml::Problem;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Validate a configuration, and check its reservation against a machine
    #[command(
        after_help = "Examples:\n  corepin config check config.yaml\n  corepin config check --any-machine config.yaml"
    )]
    Check {
        /// A YAML or JSON file, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        sys: SysfsRoot,
        /// Skip the check against a machine, for a file that is meant for other nodes
        #[arg(long)]
        any_machine: bool,
    },
    /// Print the configuration's JSON Schema, for editors
    Schema,
    /// Translate a KubeletConfiguration; what cannot be carried over is named on stderr
    #[command(after_help = "Example:\n  corepin config from-kubelet /var/lib/kubelet/config.yaml > config.yaml")]
    FromKubelet {
        /// kubelet's configuration, or - for standard input
        file: PathBuf,
    },
}

/// Reads a file, a pipe, or standard input for `-`.
pub fn read_text(file: &Path, limit: usize) -> Result<String> {
    let bytes = match file.as_os_str() == "-" {
        true => files::read_limited(std::io::stdin(), limit),
        false => std::fs::File::open(file).and_then(|file| files::read_limited(file, limit)),
    };
    let text = bytes.map_err(|error| format!("cannot be read: {error}")).and_then(|bytes| files::decode(&bytes));
    text.map_err(|why| anyhow!(Problem::new(why).in_file(file)))
}

pub fn load(file: &Path, online: Option<&CpuSet>) -> Result<Policy> {
    let policy = config::parse(&read_text(file, config::MAX_CONFIG_BYTES)?, online);
    Ok(policy.map_err(|problem| anyhow!(problem.in_file(file)))?.unwrap_or_else(|| {
        super::note("note: the configuration is empty, which a reload rejects; for the defaults, write version: 1");
        Policy::default()
    }))
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Check { file, sys, any_machine } => {
            let topology = (!any_machine).then(|| Sysfs::new(&sys.sysfs).topology()).transpose()?;
            let policy = load(&file, topology.as_ref().map(|topology| &topology.online))?;
            super::print(&format!("# ok: the configuration is valid, and means\n{}", serde_saphyr::to_string(&policy)?))
        }
        Command::Schema => {
            // Without references, so that it can be embedded in the chart's schema.
            let settings =
                schemars::generate::SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
            let schema = settings.into_generator().into_root_schema_for::<Policy>();
            super::print(&(serde_json::to_string_pretty(&schema)? + "\n"))
        }
        Command::FromKubelet { file } => {
            let parsed = kubelet::parse(&read_text(&file, kubelet::MAX_FILE_BYTES)?);
            let translation = parsed.and_then(|config| kubelet::translate(&config).map_err(Problem::new));
            let translation = translation.map_err(|problem| anyhow!(problem.in_file(&file)))?;
            translation.notes.iter().for_each(|note| super::note(&format!("note: {note}")));
            super::print(&serde_saphyr::to_string(&translation.config)?)
        }
    }
}
