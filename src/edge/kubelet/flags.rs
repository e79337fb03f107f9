//! kubelet's flags that bear on CPUs, and how they override its configuration.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use crate::util::{text, yaml};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Word,
    Cpus,
    List,
    /// `a=1,b=2`. The flag discards the configuration's map, and its repeats add up.
    Map,
    /// `A=true,B=false`, merged into the configuration's.
    Gates,
}

pub struct Setting {
    pub flag: &'static str,
    /// In a KubeletConfiguration.
    pub key: &'static str,
    pub form: Form,
}

/// Everything that corepin reads of kubelet's settings.
pub const SETTINGS: &[Setting] = &[
    setting("reserved-cpus", "reservedSystemCPUs", Form::Cpus),
    setting("kube-reserved", "kubeReserved", Form::Map),
    setting("system-reserved", "systemReserved", Form::Map),
    setting("cpu-manager-policy", "cpuManagerPolicy", Form::Word),
    setting("cpu-manager-policy-options", "cpuManagerPolicyOptions", Form::Map),
    setting("cpu-manager-reconcile-period", "cpuManagerReconcilePeriod", Form::Word),
    setting("topology-manager-policy", "topologyManagerPolicy", Form::Word),
    setting("topology-manager-policy-options", "topologyManagerPolicyOptions", Form::Map),
    setting("topology-manager-scope", "topologyManagerScope", Form::Word),
    setting("memory-manager-policy", "memoryManagerPolicy", Form::Word),
    setting("reserved-memory", "reservedMemory", Form::List),
    setting("feature-gates", "featureGates", Form::Gates),
];

const fn setting(flag: &'static str, key: &'static str, form: Form) -> Setting {
    Setting { flag, key, form }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Flag {
    /// Without dashes in front.
    pub name: String,
    pub value: String,
}

impl Flag {
    /// Fails where kubelet would not start.
    pub fn new(name: &str, value: Option<&str>) -> Result<Self> {
        // kubelet takes underscores for dashes.
        let name = name.trim().trim_start_matches('-').replace('_', "-");
        let flag = Self { name, value: value.unwrap_or_default().trim().to_owned() };
        let Some(setting) = flag.setting() else {
            return match SETTINGS.iter().find(|setting| yaml::is_typo_of(&flag.name, setting.flag)) {
                Some(meant) => {
                    Err(anyhow!("kubelet has no flag --{}; did you mean --{}?", text::excerpt(&flag.name), meant.flag))
                }
                None => Ok(flag),
            };
        };
        let (name, typed) = (setting.flag, text::excerpt(&flag.value));
        if value.is_none() {
            bail!("--{name} has no value; write --{name}=VALUE");
        }
        if flag.value.contains('$') {
            bail!("--{name} is \"{typed}\", which has a variable in it; write its value there");
        }
        if matches!(setting.form, Form::Map | Form::Gates) && flag.items().any(|item| !item.contains('=')) {
            bail!("--{name} is \"{typed}\"; write NAME=VALUE pairs with commas between them");
        }
        Ok(flag)
    }

    /// `None` for the many flags that do not bear on CPUs.
    pub fn setting(&self) -> Option<&'static Setting> {
        SETTINGS.iter().find(|setting| setting.flag == self.name)
    }

    fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').filter(|item| !item.trim().is_empty())
    }
}

/// The words of a command line. Each flag is `--name=value` or `--name value`.
pub fn from_words(words: &[String]) -> Result<Vec<Flag>> {
    let mut flags: Vec<Flag> = Vec::new();
    let mut words = words.iter().peekable();
    while let Some(word) = words.next() {
        if word.starts_with(|c| matches!(c, '\u{2010}'..='\u{201f}' | '\u{2212}')) {
            bail!("\"{}\" starts with a typographic dash or quote; type a plain one", text::excerpt(word));
        }
        if word.starts_with('-') {
            flags.push(match word.split_once('=') {
                Some((name, value)) => Flag::new(name, Some(value))?,
                None => Flag::new(word, words.next_if(|next| !next.starts_with('-')).map(String::as_str))?,
            });
        } else if let Some(setting) = flags.last().and_then(Flag::setting)
            && !word.starts_with('$')
        {
            // As in `--reserved-cpus=0, 1`, where the 1 would be lost.
            bail!("\"{}\" stands alone after --{}; remove the space", text::excerpt(word), setting.flag);
        }
    }
    Ok(flags)
}

/// Flags inside a YAML file: a map, or a list of `name=value` or of `{name, value}`, with or without dashes.
pub fn from_yaml(node: &Value) -> Result<Vec<Flag>> {
    let lists: Result<Vec<Vec<Flag>>> = match node {
        Value::Array(items) => items.iter().map(list_item).collect(),
        Value::Object(map) => map.iter().map(|(name, value)| with_values(name, value)).collect(),
        single => return list_item(single),
    };
    Ok(lists?.concat())
}

fn list_item(item: &Value) -> Result<Vec<Flag>> {
    if let Some(name) = item["name"].as_str() {
        return with_values(name, &item["value"]);
    }
    match item.as_str().map(str::trim) {
        // EKS puts its list on a command line, so one item can hold several words.
        Some(line) if line.starts_with('-') => from_words(&super::flag_files::words(line)?),
        Some(pair) => {
            let (name, value) = pair.split_once(['=', ' ']).map_or((pair, None), |(name, value)| (name, Some(value)));
            Ok(vec![Flag::new(name, value)?])
        }
        None => Err(anyhow!("{} is not a flag; write it like reserved-cpus=0-1", text::excerpt(&item.to_string()))),
    }
}

/// A list of values repeats the flag.
fn with_values(name: &str, value: &Value) -> Result<Vec<Flag>> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let flag = |value: &Value| match value {
        Value::Null => Flag::new(name, None),
        Value::String(text) => Flag::new(name, Some(text)),
        other => Flag::new(name, Some(&other.to_string())),
    };
    values.iter().map(flag).collect()
}

/// `config` is a KubeletConfiguration, and `flags` the whole command line.
pub fn apply<'a>(config: &mut Value, flags: impl IntoIterator<Item = &'a Flag>) {
    let mut seen = BTreeSet::new();
    for flag in flags {
        let Some(setting) = flag.setting() else { continue };
        let is_first = seen.insert(setting.key);
        let slot = &mut config[setting.key];
        match setting.form {
            Form::Word | Form::Cpus => *slot = json!(flag.value),
            Form::List => *slot = flag.items().collect(),
            Form::Map | Form::Gates => {
                if !slot.is_object() || (is_first && setting.form == Form::Map) {
                    *slot = json!({});
                }
                for (name, value) in flag.items().filter_map(|item| item.split_once('=')) {
                    slot[name.trim()] = json!(value.trim());
                }
            }
        }
    }
}

/// In the spellings that kubelet takes for an option or a feature gate.
pub fn boolean(value: &Value) -> Option<bool> {
    let word = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    match word.trim() {
        "true" | "t" | "1" => Some(true),
        "false" | "f" | "0" => Some(false),
        _ => None,
    }
}
