//! Reads CpuMaps.

use anyhow::{Context, Result};
use serde_json::Value;

use super::kubectl::Kubectl;
use crate::engine::report::Report;
use crate::engine::report::cpumap::{CPUMAPS, CpuMap};
use crate::util::text;

const REMEDY: &str = "that needs the chart's cpuMap.enabled, and its viewer role";
const PAGE_SIZE: usize = 500;

/// Calls `visit` with each node's name and CpuMap, so that a large cluster's are never in memory at once.
pub fn for_each(kubectl: &Kubectl, mut visit: impl FnMut(String, serde_json::Result<CpuMap>)) -> Result<()> {
    let mut position = String::new();
    loop {
        let url = format!("{CPUMAPS}?limit={PAGE_SIZE}&continue={position}");
        let mut page =
            kubectl.json(&["get", "--raw", &url]).with_context(|| format!("cannot list CpuMaps ({REMEDY})"))?;
        position = page["metadata"]["continue"].as_str().unwrap_or_default().to_owned();
        for object in page.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten() {
            visit(text::name(object["metadata"]["name"].as_str().unwrap_or_default()), CpuMap::read(object.take()));
        }
        if position.is_empty() {
            return Ok(());
        }
    }
}

/// The nodes that have a CpuMap. None if there are no CpuMaps, or the user may not list them.
pub fn nodes(kubectl: &Kubectl) -> Vec<String> {
    kubectl.names_if_allowed(&["cpumaps.corepin.nri"]).unwrap_or_default()
}

pub fn get(kubectl: &Kubectl, node: &str) -> Result<CpuMap> {
    let object = kubectl.json(&["get", "--raw", &format!("{CPUMAPS}/{node}")]);
    let object = object.with_context(|| format!("cannot get the CpuMap of {node} ({REMEDY})"))?;
    CpuMap::read(object).with_context(|| format!("the CpuMap of {node} is malformed, or from another release"))
}

pub fn report(cpumap: CpuMap, node: &str) -> Result<Report> {
    cpumap.into_report(node).with_context(|| format!("the CpuMap of {node} is malformed, or from another release"))
}

/// Says on stderr what an answer from this CpuMap lacks.
pub fn note_limits(cpumap: &CpuMap) {
    let unlisted = match cpumap.unlisted {
        0 => String::new(),
        count => format!(" It leaves out {}.", text::count(count, "shared container")),
    };
    crate::cli::note(&format!("From the CpuMap, which has no history and can be a minute behind.{unlisted}"));
}
