//! The tables of `docs/reference` that are made from what the binary says.

#[path = "../../src/util/manual.rs"]
mod manual;

use std::collections::{BTreeMap, BTreeSet};

use manual::assert_table;
use serde_json::Value;

use crate::support::corepin::Corepin;
use crate::support::host::Host;
use crate::support::machine::{W8, put};
use crate::support::stand_in::CONTAINERD;
use crate::support::{burstable, guaranteed, until};

fn code(value: &Value) -> String {
    format!("`{}`", value.as_str().map_or(value.to_string(), String::from))
}

fn key_rows(prefix: &str, schema: &Value, rows: &mut Vec<Vec<String>>) {
    for (name, key) in schema["properties"].as_object().unwrap() {
        if key["properties"].is_object() {
            key_rows(&format!("{prefix}{name}."), key, rows);
            continue;
        }
        let choices = key["oneOf"].as_array().into_iter().flatten().map(|choice| &choice["const"]);
        let others: Vec<String> = choices.filter(|choice| **choice != key["default"]).map(code).collect();
        let default = if key["default"].is_null() { String::new() } else { code(&key["default"]) };
        rows.push(vec![
            format!("`{prefix}{name}`"),
            default,
            others.join(", "),
            key["description"].as_str().unwrap().into(),
        ]);
    }
}

#[test]
fn the_reference_is_current_on_the_configuration() {
    let schema: Value = serde_json::from_str(&Corepin::new().run(&["config", "schema"]).stdout).unwrap();
    let mut rows = Vec::new();
    key_rows("", &schema, &mut rows);
    assert_table("configuration.md", "keys", &["Key", "Default", "Other values", "Meaning"], &rows);
}

/// A row for each metric of a node that has a lender and a borrower, and whose counters can all be read.
fn metric_rows(container_metrics: bool) -> BTreeMap<String, Vec<String>> {
    let mut host = Host::before_corepin(CONTAINERD, W8, "lending: all");
    host.corepin.serve_http();
    host.corepin.set("CONTAINER_METRICS", &container_metrics.to_string());
    host.start_corepin();
    for (name, ask) in [("db", guaranteed(2000)), ("web", burstable(500))] {
        host.start(name, ask);
        host.tamper(name, "cpu.stat", "usage_usec 1\nnr_periods 1\nnr_throttled 0\n");
        host.tamper(name, "cpu.pressure", "some avg10=0.00 total=1\n");
    }
    let mut batch = host.runtime.prepare("batch", &burstable(0));
    let parent = &mut batch.pod.linux.as_mut().unwrap().cgroup_parent;
    *parent = parent.replace("burstable", "besteffort");
    host.launch("batch", batch).unwrap();
    put(host.corepin.path("proc/stat"), String::from_iter((0..8).map(|cpu| format!("cpu{cpu} 1 0 0 1 0 0 0 0 0 0\n"))));

    until("2-3", || host.corepin.status()["pools"]["lent"].clone());
    let scrape = host.corepin.get("/metrics").1;
    let mut rows = BTreeMap::new();
    for metric in scrape.split("# HELP ").skip(1) {
        let mut lines = metric.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let pairs = lines.filter_map(|series| series.split_once('{')).flat_map(|(_, labels)| labels.split(','));
        let labels: BTreeSet<&str> = pairs.filter_map(|pair| Some(pair.split_once('=')?.0)).collect();
        let labels = Vec::from_iter(labels.iter().filter(|label| **label != "le").map(|label| format!("`{label}`")));
        rows.insert(name.into(), vec![format!("`{name}`"), kind.into(), labels.join(", "), help.into()]);
    }
    rows
}

#[test]
fn the_reference_is_current_on_the_metrics() {
    let headings = ["Name", "Type", "Labels", "Meaning"];
    let (always, mut optional) = (metric_rows(false), metric_rows(true));
    optional.retain(|name, _| !always.contains_key(name));
    assert_table("metrics.md", "metrics", &headings, &Vec::from_iter(always.into_values()));
    assert_table("metrics.md", "container metrics", &headings, &Vec::from_iter(optional.into_values()));
}
