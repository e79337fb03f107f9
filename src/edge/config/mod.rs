//! The edge that reads the configuration file.

#[cfg(test)]
mod tests;
#[cfg(target_os = "linux")]
mod watch;
#[cfg(target_os = "linux")]
mod writers;

use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::Spanned;
#[cfg(target_os = "linux")]
pub use watch::Watch;

use crate::engine::ledger::check_reservation;
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Policy;
use crate::util::files;
use crate::util::yaml::{self, Problem};

pub const MAX_CONFIG_BYTES: usize = 256 << 10;

pub fn read(path: &Path) -> Result<String, Problem> {
    files::read_text(path, MAX_CONFIG_BYTES).map_err(|error| Problem::new(format!("cannot be read: {error}")))
}

/// The keys whose values are checked after parsing, to tell where they stand.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Lines {
    version: Option<Spanned<IgnoredAny>>,
    reserved: Option<ReservedLines>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReservedLines {
    cpus: Option<Spanned<IgnoredAny>>,
    count: Option<Spanned<IgnoredAny>>,
}

/// Returns `None` for a file without a document. With `online`, the reservation must fit that machine.
pub fn parse(text: &str, online: Option<&CpuSet>) -> Result<Option<Policy>, Problem> {
    let lines = yaml::documents::<Lines>(text).ok().and_then(|mut all| all.pop()).unwrap_or_default();
    let at = |key: Option<&Spanned<IgnoredAny>>, message: String| Problem {
        line: key.map(|key| key.referenced.line()),
        message,
    };
    let mut policies = yaml::documents::<Policy>(text)?;
    if policies.len() > 1 {
        return Err(Problem::new(format!("it holds {} YAML documents; merge them into one", policies.len())));
    }
    let Some(policy) = policies.pop() else { return Ok(None) };
    if let Some(version) = policy.version.filter(|version| *version != 1) {
        return Err(at(
            lines.version.as_ref(),
            format!("version {version} is not known to this release; write version: 1"),
        ));
    }
    let reserved = &policy.reserved;
    let checked = match (&reserved.cpus, reserved.count) {
        (Some(_), Some(_)) => Err("reserved has both cpus and count; keep one".to_owned()),
        (Some(cpus), _) if cpus.is_empty() => {
            Err("reserved.cpus is empty; name at least one CPU, or remove the key".into())
        }
        (_, Some(0)) => Err("reserved.count is 0; reserve at least 1, or remove the key".into()),
        _ => online.map_or(Ok(()), |online| check_reservation(reserved, online)),
    };
    let key = lines.reserved.as_ref().and_then(|reserved| reserved.count.as_ref().or(reserved.cpus.as_ref()));
    checked.map_err(|message| at(key, message))?;
    Ok(Some(policy))
}
