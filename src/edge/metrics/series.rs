//! Metrics whose values are worked out anew for each scrape.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub type Labels = Vec<(&'static str, String)>;

pub fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

/// Gauges of things that are counted, which are written without a fraction.
pub fn counts(registry: &mut Registry, name: &str, help: &str, values: Vec<(Labels, usize)>) {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value as i64);
    }
    registry.register(name, help, family);
}

pub fn gauges(registry: &mut Registry, name: &str, help: &str, values: Vec<(Labels, f64)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    registry.register(name, help, family);
}

pub fn counters(registry: &mut Registry, name: &str, help: &str, values: Vec<(Labels, f64)>) {
    let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
    // A pod can briefly run beside its successor of the same name. Adding the two would make the counter jump.
    for (labels, value) in BTreeMap::from_iter(values) {
        family.get_or_create(&labels).inc_by(value);
    }
    registry.register(name, help, family);
}

pub fn single<T>(value: T) -> Vec<(Labels, T)> {
    vec![(Labels::new(), value)]
}

pub fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = prometheus_client::encoding::prometheus_text::encode(&mut text, registry);
    text
}
