//! The edge that reads kubelet's files: its CPU manager policy and what it reserves.

pub mod checkpoints;
mod drop_ins;
mod files;
pub mod flag_files;
pub mod flags;
pub mod installation;
mod performance_profile;
mod settings;
mod shapes;
mod translate;

use anyhow::{Context, Result, anyhow};
pub use files::KubeletFiles;
use serde_json::Value;
pub use settings::Settings;
pub use translate::translate;

use crate::engine::model::CpuSet;
use crate::engine::{KubeletConfig, KubeletReserved};
use crate::util::quantity;

pub const MAX_FILE_BYTES: usize = 4 << 20;

/// What corepin needs of a whole KubeletConfiguration.
pub fn interpret(config: &Value) -> Result<KubeletConfig> {
    Ok(KubeletConfig { is_static: config["cpuManagerPolicy"] == "static", reserved: reserved(config)? })
}

fn reserved(config: &Value) -> Result<KubeletReserved> {
    let listed: Option<CpuSet> = serde_json::from_value(config["reservedSystemCPUs"].clone())
        .map_err(|why| anyhow!("reservedSystemCPUs: {why}"))?;
    if let Some(cpus) = listed.and_then(CpuSet::non_empty) {
        return Ok(KubeletReserved { millis: cpus.len() as u64 * 1000, cpus: Some(cpus) });
    }
    let mut millis = 0u64;
    for key in ["kubeReserved", "systemReserved"].into_iter().filter(|key| !config[key]["cpu"].is_null()) {
        let amount = quantity::millis(&config[key]["cpu"])
            .with_context(|| format!("{key}.cpu is not a quantity such as 500m"))?;
        millis = millis.saturating_add(amount);
    }
    Ok(KubeletReserved { millis, cpus: None })
}
