//! Requests and limits, with the defaults that the API server fills in.

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use crate::util::{quantity, text};

/// In thousandths of a CPU or of a byte.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub request: Option<u64>,
    pub limit: Option<u64>,
}

/// What a LimitRange says about one resource of every container in its namespace.
pub struct LimitRange {
    name: String,
    pub namespace: String,
    resource: &'static str,
    default: Amount,
    min: Option<u64>,
    max: Option<u64>,
}

fn read_quantity(object: &Value, side: &str, resource: &str) -> Result<Option<u64>> {
    let value = &object[side][resource];
    if value.is_null() {
        return Ok(None);
    }
    quantity::millis(value).map(Some).with_context(|| {
        let example = if resource == "cpu" { "2 or 500m" } else { "512Mi or 2Gi" };
        let (resource, value) = (text::excerpt(resource), text::excerpt(&value.to_string()));
        format!("{side}.{resource} is {value}, which is not a quantity; write it like {example}")
    })
}

/// The API server rejects these mistakes. Passed over, they would turn a Guaranteed pod into a shared one.
pub fn check_keys(resources: &Value) -> Result<()> {
    const SIDES: [&str; 3] = ["limits", "requests", "claims"];
    const BUILT_IN: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
    let unknown = |typed: &str, place: &str, valid: [&str; 3]| {
        let guess = text::nearest(typed, valid).map(|key| format!(" did you mean \"{key}\"?")).unwrap_or_default();
        anyhow!("unknown key \"{}\" under {place};{guess} valid here: {}", text::excerpt(typed), valid.join(", "))
    };
    for (side, amounts) in entries(resources, "resources")? {
        if !SIDES.contains(&side.as_str()) {
            return Err(unknown(side, "resources", SIDES));
        }
        if side == "claims" {
            continue;
        }
        for (name, _) in entries(amounts, side)? {
            if !BUILT_IN.contains(&name.as_str()) && !name.contains('/') && !name.starts_with("hugepages-") {
                return Err(unknown(name, side, BUILT_IN));
            }
        }
    }
    Ok(())
}

fn entries<'a>(map: &'a Value, name: &str) -> Result<impl Iterator<Item = (&'a String, &'a Value)> + use<'a>> {
    if !map.is_object() && !map.is_null() {
        bail!("{name} is {}; write a `key: value` on each line below it", text::excerpt(&map.to_string()));
    }
    Ok(map.as_object().into_iter().flatten())
}

/// A device plugin's resource, such as `nvidia.com/gpu`, or a DRA claim.
pub fn asks_for_devices(resources: &Value) -> bool {
    let mut limits = resources["limits"].as_object().into_iter().flatten();
    limits.any(|(name, count)| name.contains('/') && quantity::millis(count) != Some(0))
        || resources["claims"].as_array().is_some_and(|claims| !claims.is_empty())
}

/// Such as `nvidia.com/gpu`, `nvidia.com/mig-1g.5gb` or `gpu.intel.com/i915`.
pub fn asks_for_gpus(resources: &Value) -> bool {
    let mut names = resources["limits"].as_object().into_iter().flatten().map(|(name, _)| name);
    names.any(|name| name.contains("gpu") || name.starts_with("nvidia.com/mig-"))
}

impl Amount {
    fn as_written(resources: &Value, name: &str) -> Result<Self> {
        let (request, limit) = (read_quantity(resources, "requests", name)?, read_quantity(resources, "limits", name)?);
        let amount = Self { request, limit };
        if amount.request_exceeds_limit() {
            bail!("requests.{name} is above limits.{name}; lower the one or raise the other");
        }
        Ok(amount)
    }

    /// A missing request is the container's own limit. Only then do the LimitRanges fill in what is still missing.
    pub fn of_container(resources: &Value, name: &str, ranges: &[&LimitRange]) -> Result<Self> {
        let mut amount = Self::as_written(resources, name)?;
        amount.request = amount.request.or(amount.limit);
        let ranges = || ranges.iter().filter(|range| range.resource == name);
        for range in ranges() {
            amount.request = amount.request.or(range.default.request);
            amount.limit = amount.limit.or(range.default.limit);
        }
        ranges().try_for_each(|range| range.admit(amount))?;
        Ok(amount)
    }

    /// `spec.resources`. Where it has limits, a missing request is what the containers request together, or else
    /// the limit.
    pub fn of_pod(resources: &Value, name: &str, of_containers: Option<u64>) -> Result<Self> {
        let mut amount = Self::as_written(resources, name)?;
        if resources["limits"].as_object().is_some_and(|limits| !limits.is_empty()) {
            amount.request = amount.request.or(of_containers).or(amount.limit);
        }
        if amount.request_exceeds_limit() || amount.request.is_some_and(|request| Some(request) < of_containers) {
            bail!("its containers request more {name} than the pod has; raise the pod's");
        }
        Ok(amount)
    }

    fn request_exceeds_limit(self) -> bool {
        self.limit.is_some() && self.request > self.limit
    }

    /// For the QoS class, zero is the same as not set.
    pub fn is_set(self) -> bool {
        self.request > Some(0) || self.limit > Some(0)
    }

    pub fn is_guaranteed(self) -> bool {
        self.limit > Some(0) && self.request == self.limit
    }
}

impl LimitRange {
    pub fn read(object: &Value, namespace: &str, name: &str) -> Result<Vec<Self>> {
        let items = object["spec"]["limits"].as_array().context("it has no list at spec.limits")?;
        let mut ranges = Vec::new();
        for item in items.iter().filter(|item| item["type"] == "Container") {
            for resource in ["cpu", "memory"] {
                let read = |side| read_quantity(item, side, resource);
                let (min, max) = (read("min")?, read("max")?);
                let limit = read("default")?.or(max);
                let default = Amount { request: read("defaultRequest")?.or(limit).or(min), limit };
                ranges.push(Self { name: name.into(), namespace: namespace.into(), resource, default, min, max });
            }
        }
        Ok(ranges)
    }

    fn admit(&self, amount: Amount) -> Result<()> {
        let fault = if amount.request_exceeds_limit() {
            "request is above the default limit"
        } else if amount.request < self.min {
            "request is below the min"
        } else if self.max.is_some() && amount.limit > self.max {
            "limit is above the max"
        } else {
            return Ok(());
        };
        let Self { resource, name, .. } = self;
        Err(anyhow!("its {resource} {fault} of LimitRange {name}, so Kubernetes would reject the pod; change either"))
    }
}
